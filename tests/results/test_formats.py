import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dop_rt.results import ResultsReader
from dop_rt.results.formats import CsvFormat, JsonLinesFormat, TableFormat

TEXT_STRATEGY = st.text(min_size=1) | st.sampled_from(
    ["=1+1", " =a", "\t=a", "'a", "\udcff", "\\theta", 'a", "b', "a; b", "\x7f"]
)


def make_multi_label_row(path, labels):
    top = [{"label": label, "score": 0.75} for label in labels]
    row = {"path": path, "label": labels[0], "labels": labels, "score": 0.75, "cosine": -0.1, "top": top}
    return row | {"style": None, "views": 1, "backbone": "b", "run": "r1", "file": "/" + path}


@pytest.mark.parametrize("row_format", [JsonLinesFormat(), CsvFormat(3, multi_label=True)], ids=["jsonl", "csv"])
@settings(derandomize=True, deadline=None)
@given(path=TEXT_STRATEGY, labels=st.lists(TEXT_STRATEGY.filter(str.strip), min_size=1, max_size=3))
def test_format_row_round_trips_any_text_on_one_line_without_formulas(row_format, tmp_path_factory, path, labels):
    line = row_format.format_row(make_multi_label_row(path, labels))
    assert len(line.splitlines()) == 1
    if isinstance(row_format, CsvFormat):
        (cells,) = csv.reader(io.StringIO(line))
        assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in cells if cell != "-0.1")
        assert json.loads(cells[-5]) == labels
    results_path = tmp_path_factory.getbasetemp() / "rows"
    results_path.write_bytes((row_format.header + line).encode())
    assert list(ResultsReader(results_path)) == [make_multi_label_row(path, labels)]


def test_csv_header_appends_new_columns_after_version_1_columns():
    version_1_header = "path,label,score,cosine,style,views,backbone,error,run,label_2,score_2"
    assert CsvFormat(2).header == version_1_header + ",best,file,content,stamp,label_checksum\r\n"


def test_table_shows_every_label_above_threshold():
    table = TableFormat(["dog", "cat"], show_runners_up=True, multi_label=True)
    row = make_multi_label_row("a.png", ["dog", "cat"])
    assert table.header.split() == ["labels", "score", "views", "path"]
    assert table.format_row(row).split() == ["dog;", "cat", "0.750", "1", "a.png"]
    assert table.format_row(row | {"labels": ["dog"]}).endswith("a.png  (then cat 0.750)\n")
    assert table.format_row(row | {"labels": [], "label": None}).startswith("(none of these)  0.750")
