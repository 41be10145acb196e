"""The labels and columns that the user edits in a results file."""

import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest

from dop_rt import DopError
from dop_rt.results import ResultsReader
from dop_rt.results.label_edits import get_labels, is_label_edited
from tests.results.fakes import (
    edit_rows,
    read_predictions,
    read_records,
    run_fake_classify,
    run_until_killed,
    write_files,
)

LABELS = ["dog", "cat", "hen"]
IMAGES = {"p/a.png": "dog#a", "p/b.png": "broken", "p/sub/c.png": "none", "p/z.png": "dog#z"}
EDIT = {"label": "cat", "note": "mine"}

classify = partial(run_fake_classify, labels=LABELS)


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(IMAGES)


@pytest.fixture(params=["out.jsonl", "out.csv"])
def output_path(request):
    return Path(request.param)


@pytest.fixture
def edited_path(output_path):
    """Return a results file in which the row of p/a.png has `EDIT`."""
    classify(output_path, "p")
    edit_rows(output_path, {"p/a.png": EDIT})
    return output_path


def read_edits(results_path):
    """Return the edited label and the note of each row that has either, by its `path`."""
    labels = {row["path"]: row["label"] for row in ResultsReader(results_path) if is_label_edited(row)}
    notes = {path: record["note"] for path, record in read_records(results_path).items() if record.get("note")}
    return {path: (labels.get(path, "unedited"), notes.get(path)) for path in labels | notes}


def list_backups():
    return list(Path().glob(".*.dop-rt-edits.jsonl"))


def test_edited_labels_survive_chmod_and_adaptation(output_path):
    classify(output_path, "p")
    changes = {"p/a.png": "Cat ", "p/b.png": "hen", "p/sub/c.png": "hen", "p/z.png": ""}
    edit_rows(output_path, {path: {"label": label} for path, label in changes.items()})
    expected = {"p/a.png": "cat", "p/b.png": "hen", "p/sub/c.png": "hen", "p/z.png": None}
    os.chmod("p/a.png", 0o600)
    for run_id in ("r1", "r1-examples", "r1"):
        classify(output_path, "p", run_id=run_id)
        assert read_edits(output_path) == {path: (label, None) for path, label in expected.items()}
    assert not list_backups()


def test_edit_stays_marked_while_model_agrees_and_is_undone_by_deleting_row(edited_path):
    classify(edited_path, "p", run_id="r1-x")
    edit_rows(edited_path, {"p/a.png": {"label": "dog"}})
    classify(edited_path, "p")
    assert read_edits(edited_path) == {"p/a.png": ("dog", "mine")}
    lines = edited_path.read_bytes().splitlines(keepends=True)
    edited_path.write_bytes(b"".join(line for line in lines if b"a.png" not in line))
    classify(edited_path, "p")
    assert read_edits(edited_path) == {}


def test_search_and_replace_of_label_is_an_edit(output_path):
    classify(output_path, "p/a.png")
    output_path.write_bytes(output_path.read_bytes().replace(b"dog", b"cat"))
    classify(output_path, "p/a.png", run_id="r1-x")
    assert read_predictions(output_path) == {"p/a.png": "cat"}


@pytest.mark.parametrize(
    ("changes", "expected_labels"),
    [
        ({}, ["dog", "cat"]),
        ({"label": "hen"}, ["hen"]),
        ({"label": "cat"}, ["cat"]),
        ({"label": ""}, []),
        ({"label": "(none of these)"}, []),
        ({"labels": ["cat", "hen"]}, ["cat", "hen"]),
        ({"labels": []}, []),
        ({"label": "hen", "labels": ["cat"]}, ["hen", "cat"]),
    ],
)
def test_multi_label_edit_is_read_and_carried(output_path, changes, expected_labels):
    write_files({"p/a.png": "dog+cat"})
    classify(output_path, "p/a.png", multi_label=True)
    edit_rows(output_path, {"p/a.png": changes})
    for run_id in ("r1-x", "r1"):
        (row,) = ResultsReader(output_path)
        assert (row["label"], row["labels"]) == (next(iter(expected_labels), None), expected_labels)
        assert is_label_edited(row) == bool(changes)
        classify(output_path, "p/a.png", multi_label=True, run_id=run_id)


@pytest.mark.parametrize("cell", ["cat, hen", "Cat; hen"])
def test_labels_cell_may_be_typed_without_json(cell):
    classify("out.csv", "p/a.png", multi_label=True)
    edit_rows("out.csv", {"p/a.png": {"labels": cell}})
    assert [get_labels(row) for row in ResultsReader(Path("out.csv"))] == [["cat", "hen"]]


def test_unknown_edited_label_is_kept_without_surrounding_spaces(output_path):
    classify(output_path, "p")
    edit_rows(output_path, {"p/z.png": {"label": " dgo "}})
    classify(output_path, "p", run_id="r1-x")
    assert read_edits(output_path) == {"p/z.png": ("dgo", None)}


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("replacement", [None, "hen#new"], ids=["path is free", "path is reused"])
def test_edit_follows_renamed_image(edited_path, replacement, overwrite, caplog):
    os.rename("p/a.png", "p/sub/renamed.png")
    write_files({"p/a.png": replacement} if replacement else {})
    classify(edited_path, "p", overwrite=overwrite)
    assert read_edits(edited_path) == {"p/sub/renamed.png": ("cat", "mine")}
    assert len(read_predictions(edited_path)) == 4 + bool(replacement)
    assert not caplog.messages
    assert not list_backups()


def test_edit_does_not_pass_to_copy(edited_path):
    shutil.copy("p/a.png", "p/0.png")
    for overwrite in (False, True):
        classify(edited_path, "p", overwrite=overwrite)
        assert read_edits(edited_path) == {"p/a.png": ("cat", "mine")}


@pytest.mark.parametrize("content", ["hen#new", "broken"])
def test_changed_image_keeps_columns_and_regains_label_with_its_content(edited_path, content, caplog):
    write_files({"p/a.png": content})
    classify(edited_path, "p")
    assert read_edits(edited_path) == {"p/a.png": ("unedited", "mine")}
    assert "label=['cat']" in caplog.text
    write_files({"p/a.png": IMAGES["p/a.png"]})
    classify(edited_path, "p")
    assert read_edits(edited_path) == {"p/a.png": ("cat", "mine")}
    assert not list_backups()


def test_edit_of_removed_image_returns_with_its_content_not_its_name(edited_path):
    os.rename("p/a.png", "outside.png")
    classify(edited_path, "p")
    write_files({"p/a.png": "dog#new"})
    classify(edited_path, "p")
    assert read_edits(edited_path) == {}
    classify(edited_path, "outside.png")
    assert read_edits(edited_path) == {"outside.png": ("cat", "mine")}


def test_deleting_results_file_discards_its_backup(edited_path):
    os.unlink("p/a.png")
    classify(edited_path, "p")
    edited_path.unlink()
    classify(edited_path, "p")
    assert not list_backups()


@pytest.mark.parametrize(("new_directory", "input_path"), [("q", "q"), ("library/q", "library")])
def test_renamed_directory_has_one_row_for_each_image(output_path, new_directory, input_path):
    write_files({"p/sub/a.png": IMAGES["p/a.png"]})
    classify(output_path, "p")
    edit_rows(output_path, {"p/a.png": EDIT, "p/sub/a.png": {"note": "copy"}, "p/b.png": {"note": "error"}})
    os.renames("p", new_directory)
    classify(output_path, input_path)
    assert len(read_predictions(output_path)) == 5
    expected = {"a.png": ("cat", "mine"), "sub/a.png": ("unedited", "copy"), "b.png": ("unedited", "error")}
    assert read_edits(output_path) == {f"{new_directory}/{path}": edit for path, edit in expected.items()}


def test_renamed_directory_loses_rows_of_its_deleted_images(output_path):
    classify(output_path, "p")
    os.rename("p", "q")
    shutil.rmtree("q/sub")
    classify(output_path, "q")
    assert read_predictions(output_path).keys() == {"q/a.png", "q/b.png", "q/z.png"}


def test_copy_of_image_on_unmounted_volume_does_not_remove_its_row(output_path):
    classify(output_path, "p/a.png")
    output_path.write_bytes(output_path.read_bytes().replace(f"-{os.stat('p').st_dev:x}".encode(), b"-fffff"))
    write_files({"q/a.png": IMAGES["p/a.png"]})
    os.utime("q/a.png", (0, 0))
    shutil.rmtree("p")
    classify(output_path, "q")
    assert len(read_records(output_path)) == 2


def test_overwrite_carries_edits_that_fit_new_labels(edited_path, caplog):
    edit_rows(edited_path, {"p/z.png": {"label": "hen"}, "p/b.png": {"note": "error"}})
    expected = {"p/a.png": ("cat", "mine"), "p/b.png": ("unedited", "error")}
    classify(edited_path, "p", overwrite=True, run_id="r2", labels=["dog", "cat"], multi_label=True)
    assert read_edits(edited_path) == expected
    assert "z.png: label=['hen']" in caplog.text
    classify(edited_path, "p", overwrite=True)
    assert read_edits(edited_path) == expected | {"p/z.png": ("hen", None)}


@pytest.mark.parametrize(
    ("output_path", "overwrite"), [("out.jsonl", False), ("out.csv", True)], indirect=["output_path"]
)
def test_kill_at_any_step_loses_no_edit(edited_path, overwrite):
    original_bytes = edited_path.read_bytes()
    os.rename("p", "q")
    for call_number in range(1, 999):
        edited_path.write_bytes(original_bytes)
        exit_code = run_until_killed(call_number, lambda: classify(edited_path, "q", overwrite=overwrite))
        classify(edited_path, "q")
        assert read_edits(edited_path) == {"q/a.png": ("cat", "mine")}
        assert len(read_predictions(edited_path)) == 4
        assert not list_backups()
        if exit_code != -signal.SIGKILL:
            break
    assert (exit_code, call_number > 5) == (0, True)


def test_overwrite_keeps_copy_of_unparsable_results():
    path = Path("out.csv")
    classify(path, "p")
    edit_rows(path, {"p/a.png": {"note": "é"}})
    original_bytes = path.read_text().encode("cp1252")
    path.write_bytes(original_bytes)
    with pytest.raises(DopError, match="save it with the UTF-8 encoding"):
        classify(path, "p")
    classify(path, "p", overwrite=True)
    assert Path("out.csv.1.bak").read_bytes() == original_bytes


@pytest.mark.parametrize("has_sidecar", [True, False])
@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("name", ["Style", "style", "labels", "Labels", "LABEL", "File", "file", "top", "score_3"])
def test_user_column_may_have_name_of_builtin_column(name, is_first, has_sidecar):
    path = Path("out.csv")
    classify(path, "p/a.png")
    expected_rows = list(ResultsReader(path))
    header, line = path.read_text("utf-8-sig").splitlines()
    path.write_text(f"{name},{header}\nmine,{line}\n" if is_first else f"{header},{name}\n{line},mine\n")
    if not has_sidecar:
        os.unlink(".out.csv.dop-rt.json")
    assert list(ResultsReader(path)) == expected_rows
    for options in ({"run_id": "r1-x"}, {"overwrite": True}):
        classify(path, "p/a.png", **options)
        header, line = path.read_text().splitlines()
        assert (header.split(",")[-1].strip(), line.split(",")[-1]) == (name, "mine")
    assert list(ResultsReader(path)) == expected_rows


def test_user_labels_field_is_renamed_when_run_becomes_multi_label(output_path):
    classify(output_path, "p/a.png")
    edit_rows(output_path, {"p/a.png": {"labels": '["mine"]'}})
    classify(output_path, "p/a.png", run_id="r1-x")
    assert read_records(output_path)["p/a.png"]["labels"] == '["mine"]'
    assert [get_labels(row) for row in ResultsReader(output_path)] == [["dog"]]
    classify(output_path, "p/a.png", overwrite=True, multi_label=True)
    assert read_records(output_path)["p/a.png"]["labels (user)"] == '["mine"]'


@pytest.mark.parametrize(("last_cell", "expected_note"), [(",last", "last"), (',"a, b"', "a, b"), ("", None)])
def test_last_row_without_newline_is_kept_after_bare_quote(last_cell, expected_note):
    path = Path("out.csv")
    classify(path, "p/a.png", "p/z.png")
    header, first_line, last_line = path.read_text().splitlines()
    path.write_text(f'{header},note\n{first_line},5" tall\n{last_line.replace("dog", "cat", 1)}{last_cell}')
    classify(path, "p")
    assert read_edits(path) == {"p/a.png": ("unedited", '5" tall'), "p/z.png": ("cat", expected_note)}


def test_unclosed_quote_in_user_cell_is_refused_and_not_removed():
    path = Path("out.csv")
    classify(path, "p/a.png")
    header, line = path.read_text().splitlines()
    text = f'{header},note\n{line},"nice'
    path.write_text(text)
    with pytest.raises(DopError, match="check the quotes"):
        classify(path, "p")
    assert path.read_text() == text


def test_rows_of_skipped_images_are_removed_unless_edited(edited_path, caplog):
    write_files({"p/@eaDir/thumbnail.png": "hen"})
    classify(edited_path, "p/@eaDir")
    summary = classify(edited_path, "p", exclude_patterns=["a.*", "sub"])
    assert summary.resume_counts.removed == 2
    assert read_predictions(edited_path) == {"p/a.png": "cat", "p/b.png": "broken", "p/z.png": "dog"}
    assert "1 rows of skipped images are kept" in caplog.text
