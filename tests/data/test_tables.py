import csv
import io
from itertools import chain, islice, repeat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dop_rt import DopError
from dop_rt.data.tables import parse_table, read_table

COLUMNS = ("path", "label")


@pytest.fixture
def parse_text(tmp_path):
    def write_and_read(text, encoding="utf-8"):
        (tmp_path / "table.csv").write_bytes(text.encode(encoding))
        table = read_table(tmp_path / "table.csv", COLUMNS)
        return table.separator, table.header, list(table.rows)

    return write_and_read


@pytest.mark.parametrize(
    ("text", "separator", "line_numbers"),
    [
        ('path,label\na,"x, y"\nb,', ",", (2, 3)),
        ("\ufeffPath;LABEL \r\na;x, y\r\n;\r\n\r\nb\r\n", ";", (2, 5)),
        ("Results, May\r\rpath\tlabel\ra\tx, y\rb\t\r", "\t", (4, 5)),
        ("Label;\n;\npath;label\na;x, y\nb;\n", ";", (4, 5)),
        ("sep=|\npath|label\na|x, y\nb|\n", "|", (3, 4)),
        ('"path", "label"\n"a", "x, y"\n"b", ""\n', ",", (2, 3)),
    ],
)
def test_read_table_detects_separator_and_header(parse_text, text, separator, line_numbers):
    expected_rows = list(zip(line_numbers, [["a", "x, y"], ["b", ""]], strict=True))
    assert parse_text(text) == (separator, ["path", "label"], expected_rows)


@pytest.mark.parametrize("text", ["label\ndog\nx, y\n", 'label\ndog\n"x, y"\n', "\ndog\nx, y\n"])
def test_read_table_keeps_commas_in_single_column(parse_text, text):
    assert parse_text(text)[2] == [(2, ["dog"]), (3, ["x, y"])]


def test_read_table_returns_all_rows_without_header(parse_text):
    assert parse_text("1;a, b\n2;c, d\n") == (";", [], [(1, ["1", "a, b"]), (2, ["2", "c, d"])])


def test_read_table_reports_invalid_quoting_and_encoding(parse_text):
    with pytest.raises(DopError, match=r"line 3: .* quotes"):
        parse_text('path,label\na,x\nb,"y\nc,z\n')
    for encoding in ("utf-16-le", "cp1252"):
        with pytest.raises(DopError, match="not UTF-8"):
            parse_text("path,label\né,x\n", encoding)


def test_parse_table_reads_rows_lazily():
    table = parse_table(chain(["path,label\n"], repeat("a,x\n")), COLUMNS, "endless")
    assert next(islice(table.rows, 998, None)) == (1000, ["a", "x"])


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(",;\t|"), st.lists(st.lists(st.text('a ,;\t|"\n'), min_size=2, max_size=2), max_size=6))
def test_parse_table_round_trips_csv_writer_output(separator, rows):
    file = io.StringIO(newline="")
    csv.writer(file, delimiter=separator).writerows([COLUMNS, *rows])
    file.seek(0)
    assert [cells for _, cells in parse_table(file, COLUMNS, "").rows] == [row for row in rows if "".join(row).strip()]
