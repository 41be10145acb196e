"""Results files that earlier releases wrote: version 1 opens, and version 2 also resumes."""

import json
import shutil
from pathlib import Path

import pytest

from dop_rt import DopError
from dop_rt.results import ResultsReader, RunMetadata
from dop_rt.results.label_edits import is_label_edited
from tests.helpers import SHARED, assert_same_rows, needs_shared, parse_rows
from tests.results.fakes import edit_rows, run_fake_classify, write_files

VERSION_2_RUN_ID = "r98c43ad53ae"
VERSION_2_ARGUMENTS = [
    "photos",
    "--bundle=bundle-2",
    "--label=dog",
    "--label=horse",
    "--label=house",
    "--precision=fp32",
]

for_each_format = pytest.mark.parametrize("extension", [".jsonl", ".csv"])


@pytest.fixture
def version_2_project(tmp_path, monkeypatch):
    """Make a writable copy of the version 2 release data the working directory."""
    directory = shutil.copytree(SHARED / "released-2", tmp_path.resolve() / "project")
    for path in (directory, *directory.rglob("*")):
        path.chmod(0o755)
    monkeypatch.chdir(directory)
    return directory


def select_fields(rows, names):
    return [{name: row[name] for name in names} for row in rows]


@needs_shared
@pytest.mark.parametrize(("directory_name", "stem"), [("released", "results-1"), ("released-2", "results-2")])
@for_each_format
def test_released_results_open_from_any_working_directory(directory_name, stem, extension):
    directory = SHARED / directory_name
    reader = ResultsReader(directory / f"{stem}{extension}")
    assert list(reader) == parse_rows((directory / f"{stem}.jsonl").read_text())
    assert all((directory / row["path"]).samefile(reader.path_resolver.resolve_file(row)) for row in reader)
    if stem == "results-1":
        assert reader.metadata is None
    else:
        assert (reader.metadata.run, reader.metadata.labels) == (VERSION_2_RUN_ID, ["dog", "horse", "house"])


def test_version_1_csv_keeps_literal_backslashes(tmp_path):
    write_files({tmp_path / r"a\n.png": "image"})
    results_path = tmp_path / "results.csv"
    results_path.write_text("path,label,score,label_2,score_2\n" + r"a\n.png,\theta,0.75,'=\\nu,0.25" + "\n")
    reader = ResultsReader(results_path)
    (row,) = reader
    assert row["label"] == r"\theta"
    assert row["top"] == [{"label": r"\theta", "score": 0.75}, {"label": r"=\\nu", "score": 0.25}]
    assert (tmp_path / r"a\n.png").samefile(reader.path_resolver.resolve_file(row))


@needs_shared
@for_each_format
def test_version_1_results_are_not_resumed_or_modified(tmp_path, extension):
    write_files({tmp_path / "images/a.png": "dog"})
    original_bytes = (SHARED / "released" / f"results-1{extension}").read_bytes()
    results_path = tmp_path / f"results{extension}"
    results_path.write_bytes(original_bytes)
    with pytest.raises(DopError, match="an earlier dop-rt version wrote it"):
        run_fake_classify(results_path, tmp_path / "images")
    assert results_path.read_bytes() == original_bytes


@needs_shared
@for_each_format
def test_version_2_results_resume_without_reclassifying(version_2_project, run_cli, extension):
    results_path = Path(f"results-2{extension}")
    # A copy cannot preserve ctime, so give each row the stamp that the release would have written for the copy.
    data = results_path.read_bytes()
    for row in ResultsReader(results_path):
        status = Path(row["path"]).stat()
        stamp = f"s{status.st_size}-{status.st_mtime_ns:x}-{status.st_ctime_ns:x}-{status.st_dev:x}"
        data = data.replace(row["stamp"].encode(), stamp.encode())
    results_path.write_bytes(data)
    expected_rows = [row | {"file": str(version_2_project / row["path"])} for row in ResultsReader(results_path)]

    result = run_cli("classify", *VERSION_2_ARGUMENTS, "-o", results_path)

    assert result.exit_code == 0, result.output
    assert "0 classified" in result.stderr
    assert "3 already done" in result.stderr
    reader = ResultsReader(results_path)
    assert select_fields(reader, expected_rows[0]) == expected_rows
    assert {row["run"] for row in reader} == {reader.metadata.run} == {VERSION_2_RUN_ID}


@needs_shared
@for_each_format
def test_version_2_results_with_stale_stamps_are_reproduced(version_2_project, run_cli, extension):
    results_path = Path(f"results-2{extension}")
    field_names = ("path", "label", "score", "cosine", "style", "views", "backbone", "run", "content")
    expected_rows = select_fields(ResultsReader(results_path), field_names)

    result = run_cli("classify", *VERSION_2_ARGUMENTS, "-o", results_path)

    assert result.exit_code == 0, result.output
    assert "3 reclassified" in result.stderr
    assert_same_rows(select_fields(ResultsReader(results_path), field_names), expected_rows)


@needs_shared
@for_each_format
@pytest.mark.usefixtures("version_2_project")
def test_version_2_label_edits_survive_reclassification(run_cli, extension):
    results_path = Path(f"results-2{extension}")
    edit_rows(results_path, {"photos/a.jpg": {"label": "dog"}, "photos/b.png": {"label": ""}})
    result = run_cli("classify", *VERSION_2_ARGUMENTS, "-o", results_path)
    assert "3 reclassified, 2 edited labels kept" in result.stderr
    assert [row["label"] for row in ResultsReader(results_path)] == ["dog", None, "house"]


@pytest.mark.parametrize(
    ("label", "labels", "expected_labels", "is_edited"),
    [
        ("dog", ["dog", "cat"], ["dog", "cat"], False),
        ("hen", ["dog", "cat"], ["hen"], True),
        (None, ["dog", "cat"], [], True),
        ("dog", ["dog"], ["dog"], True),
        ("dog", ["hen"], ["hen"], True),
        ("dog", ["dog", "cat", "hen"], ["dog", "cat", "hen"], True),
    ],
)
def test_version_2_multi_label_edit_is_inferred_from_scores(tmp_path, label, labels, expected_labels, is_edited):
    top = [{"label": "dog", "score": 0.9}, {"label": "cat", "score": 0.6}, {"label": "hen", "score": 0.1}]
    record = {
        "path": "a.png",
        "label": label,
        "labels": labels,
        "score": 0.9,
        "top": top,
        "run": "r1",
        "file": "/a.png",
    }
    results_path = tmp_path / "results.jsonl"
    results_path.write_text(json.dumps(record))
    metadata = RunMetadata("r1", ["dog", "cat", "hen"], multi_label=True, min_score=0.5)
    (row,) = ResultsReader(results_path, default_metadata=metadata)
    assert (row["labels"], is_label_edited(row)) == (expected_labels, is_edited)


@needs_shared
@pytest.mark.usefixtures("version_2_project")
def test_version_1_sort_journal_is_up_to_date(run_cli):
    journal_path = Path("sorted-1/.dop-rt-sorted.jsonl")
    original_bytes = journal_path.read_bytes()
    result = run_cli("sort", "results-2.csv", "--into=sorted-1", "--corrections=corrections-1.csv")
    assert result.exit_code == 0, result.output
    assert "0 copied into sorted-1, 3 already sorted" in result.stderr
    assert journal_path.read_bytes().startswith(original_bytes)
