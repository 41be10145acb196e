import subprocess
import sys
from pathlib import Path

import pytest

from dop_rt import DopError
from dop_rt.results import ResultsReader
from tests.results.fakes import edit_rows, read_records, run_fake_classify, write_files

LABELS = ["007", "1", "-cat"]  # a spreadsheet alters each of these


@pytest.fixture
def expected_rows(tmp_path, monkeypatch):
    """Write r.jsonl and r.csv in a temporary working directory, and return the rows of r.jsonl."""
    monkeypatch.chdir(tmp_path)
    write_files({"p/a.png": "007", "p/b.png": "broken", "p/c.png": "none", "p/é.png": "1"})
    for file_name in ("r.jsonl", "r.csv"):
        run_fake_classify(file_name, "p", labels=LABELS)
    return list(ResultsReader(Path("r.jsonl")))


def test_reader_and_sort_do_not_import_torch():
    code = "import sys, dop_rt.cli.sort; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_csv_rows_equal_json_rows(expected_rows):
    assert list(ResultsReader(Path("r.csv"))) == expected_rows
    assert expected_rows[2]["label"] is None
    assert expected_rows[2]["top"][0]["label"] == "nearest"


@pytest.mark.parametrize(
    "reformat",
    [
        pytest.param(lambda text: text.removeprefix("\ufeff").replace("\r\n", "\n").rstrip(), id="LF without BOM"),
        pytest.param(lambda text: text.replace("\r\n", "\r\r"), id="CR and blank lines"),
        pytest.param(lambda text: text.replace(",", ";").replace("0.", "0,"), id="decimal commas"),
        pytest.param(lambda text: text.replace(",", "\t").replace("path", "Title\n\nPATH"), id="tabs and title"),
        pytest.param(lambda text: text.replace(",1,", ",1.0,").replace(",007,", ",7,"), id="labels as numbers"),
        pytest.param(lambda text: text.replace("path", "Path").replace("label_", "Label "), id="header in words"),
    ],
)
def test_resaved_csv_is_read_and_resumed(expected_rows, reformat):
    path = Path("r.csv")
    original_bytes = path.read_bytes()
    path.write_bytes(reformat(original_bytes.decode()).encode())
    assert list(ResultsReader(path)) == expected_rows
    assert run_fake_classify(path, "p", labels=LABELS).classified == 0
    assert list(ResultsReader(path)) == expected_rows
    assert path.read_bytes().splitlines()[0] == original_bytes.splitlines()[0]


def test_file_saved_by_pandas_is_read_and_resumed(expected_rows):
    pandas = pytest.importorskip("pandas")
    pandas.read_csv("r.csv").to_csv("r.csv")
    pandas.read_json("r.jsonl", lines=True).to_json("r.jsonl", lines=True, orient="records")
    for path in map(Path, ("r.csv", "r.jsonl")):
        assert list(ResultsReader(path)) == expected_rows
        assert run_fake_classify(path, "p", labels=LABELS).classified == 0
        assert list(ResultsReader(path)) == expected_rows


@pytest.mark.usefixtures("expected_rows")
@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda data: data.decode("utf-8-sig").encode("cp1252"), "not UTF-8"),
        (lambda data: data.replace(b"0.75", b"high", 1), "line 2, is not a result row .'high' is not a number"),
        (lambda data: data.replace(b"007", b""), "has been erased"),
        (lambda data: data + b"Total,,2.25\r\n", "line 6, is not a result row .field 'run' is missing"),
        (lambda data: data.splitlines(keepends=True)[0], "has no rows"),
    ],
)
def test_corrupt_csv_raises_error_with_cause(corrupt, expected_message):
    path = Path("r.csv")
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(DopError, match=expected_message):
        list(ResultsReader(path))


@pytest.mark.parametrize("unlabelled_image", ["broken", "none"])
def test_integer_labels_are_restored_in_pandas_copy_without_sidecar(tmp_path, monkeypatch, unlabelled_image):
    pandas = pytest.importorskip("pandas")
    monkeypatch.chdir(tmp_path)
    write_files({"p/a.png": "1", "p/b.png": unlabelled_image})
    run_fake_classify("r.csv", "p")
    pandas.read_csv("r.csv").to_csv("copy.csv", index=False)
    assert "a.png,1.0," in Path("copy.csv").read_text()
    assert [row.get("label") for row in ResultsReader(Path("copy.csv"))] == ["1", None]


@pytest.mark.parametrize("column", ["label_2", "score_2"])
def test_renamed_ranked_column_logs_warning(expected_rows, column, caplog):
    path = Path("r.csv")
    assert list(ResultsReader(path)) == expected_rows
    assert not caplog.messages
    path.write_bytes(path.read_bytes().replace(column.encode(), b"second"))
    assert [row.get("label") for row in ResultsReader(path)] == [row.get("label") for row in expected_rows]
    assert f"has no column {column}" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("file_name", ["r.csv", "r.jsonl"])
def test_utf16_file_is_read_and_resumed_as_utf8(expected_rows, file_name, encoding):
    path = Path(file_name)
    edit_rows(path, {"p/é.png": {"note": "très 好"}})
    path.write_bytes(("\ufeff" + path.read_bytes().decode()).encode(encoding))
    assert [row.get("label") for row in ResultsReader(path)] == [row.get("label") for row in expected_rows]
    write_files({"p/new.png": "1"})
    assert run_fake_classify(path, "p", labels=LABELS).classified == 1
    records = read_records(path)
    assert (len(records), records["p/é.png"]["note"]) == (5, "très 好")


def test_csv_with_10000_passing_labels_is_read_and_resumed(tmp_path):
    labels = [f"a long label number {index}" for index in range(10_000)]
    write_files({tmp_path / "p/a.png": "+".join(labels)})
    for expected_count in (1, 0):
        summary = run_fake_classify(tmp_path / "r.csv", tmp_path / "p", multi_label=True, labels=labels)
        assert summary.classified == expected_count
    assert [row["labels"] for row in ResultsReader(tmp_path / "r.csv")] == [labels]
