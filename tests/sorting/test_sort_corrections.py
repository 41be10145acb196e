"""In `sort`, a correction belongs to an image's content, and stays in force."""

import os
import unicodedata
from pathlib import Path

import pytest

from dop_rt.data.examples import read_examples
from tests.helpers import assert_cli_error
from tests.results.fakes import read_tree, write_files
from tests.sorting.helpers import LABELS, classify_images, for_each_mode, write_corrections


@pytest.fixture(autouse=True)
def classified_image(project_directory):
    write_files({"p/1.jpg": "dog#old"})
    classify_images()


def edit_results(old_label, new_label):
    path = Path("r.csv")
    path.write_text(path.read_text("utf-8").replace(f"p/1.jpg,{old_label},", f"p/1.jpg,{new_label},"), "utf-8")


@pytest.mark.parametrize("mode_options", [[], ["--move"]], ids=["copy", "move"])
@pytest.mark.parametrize("row", [("p/1.jpg", "cat"), ("p/1.jpg", "cat", "dog#old")], ids=["path", "content"])
def test_new_image_with_same_name_does_not_inherit_correction(run_sort, mode_options, row):
    run_sort(*mode_options, write_corrections(row))
    write_files({"p/1.jpg": "dog#new"})
    classify_images()
    for _ in range(2):
        stderr = run_sort(*mode_options, write_corrections(row)).stderr
        assert ("1 corrections are ignored" in stderr) == (not mode_options)  # a moved image is still found
        assert read_tree("s") == {"cat/1.jpg": "dog#old", "dog/1.jpg": "dog#new"}
    assert read_examples("c.csv", LABELS).labels == {os.path.abspath("s/cat/1.jpg"): ("cat",)}


def test_path_correction_written_before_new_image_arrived_is_not_inherited(run_sort):
    run_sort("--move")
    option = write_corrections(("p/1.jpg", "cat"))
    os.utime("c.csv", (1, 1))
    write_files({"p/1.jpg": "dog#new"})
    classify_images()
    run_sort("--move", option)
    assert sorted((name[:3], text) for name, text in read_tree("s").items()) == [("cat", "dog#old"), ("dog", "dog#new")]


def test_correction_relabels_moved_image_whose_row_was_removed(run_sort):
    write_files({"p/1.xmp": "sidecar"})
    run_sort("--move")
    write_files({"p/2.jpg": "dog#other"})
    classify_images()
    assert "1.jpg" not in Path("r.csv").read_text("utf-8")
    for options in ([write_corrections(("p/1.jpg", "cat", "dog#old"))], []):
        run_sort("--move", *options)
        assert read_tree("s") == {"cat/1.jpg": "dog#old", "cat/1.xmp": "sidecar", "dog/2.jpg": "dog#other"}


def test_new_image_with_same_name_can_be_corrected_by_path(run_sort):
    run_sort("--move", write_corrections(("p/1.jpg", "cat")))
    write_files({"p/1.jpg": "dog#new"})
    classify_images()
    run_sort("--move", write_corrections(("p/1.jpg", "hen")))
    assert read_tree("s") == {"cat/1.jpg": "dog#old", "hen/1.jpg": "dog#new"}


@for_each_mode
def test_correction_follows_renamed_image(run_sort, mode_options):
    os.renames("p/1.jpg", "p/x/2.jpg")
    classify_images()
    run_sort(*mode_options, write_corrections(("p/1.jpg", "cat", "dog#old")))
    assert read_tree("s") == {"cat/2.jpg": "dog#old"}


def test_examples_are_found_in_distant_output_directory(run_sort, tmp_path):
    output_directory = tmp_path / "a/b/c"
    run_sort("--move", output_directory=output_directory)
    write_corrections(("p/1.jpg", "cat"))
    assert read_examples("c.csv", LABELS).labels == {str(output_directory / "dog/1.jpg"): ("cat",)}


def test_dry_run_remembers_no_correction(run_sort):
    run_sort()
    run_sort("--dry-run", write_corrections(("p/1.jpg", "cat")))
    run_sort()
    assert read_tree("s") == {"dog/1.jpg": "dog#old"}


def test_results_edit_overrides_earlier_correction_and_can_be_undone(run_sort):
    run_sort("--move", write_corrections(("p/1.jpg", "cat")))
    for old_label, new_label in ("dog", "hen"), ("hen", "dog"):
        edit_results(old_label, new_label)
        run_sort("--move")
        assert read_tree("s") == {f"{new_label}/1.jpg": "dog#old"}


def test_results_edit_survives_classifying_output_directory(run_sort):
    edit_results("dog", "hen")
    run_sort("--move")
    os.unlink("r.csv")
    classify_images("s")
    run_sort("--move")
    assert read_tree("s") == {"hen/1.jpg": "dog#old"}


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize(("disk_form", "file_form"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_correction_path_matches_in_other_unicode_normalization(run_sort, disk_form, file_form, is_moved):
    write_files({unicodedata.normalize(disk_form, "p/été/café.jpg"): "dog#2"})
    classify_images()
    if is_moved:
        run_sort("--move")
    run_sort(write_corrections((unicodedata.normalize(file_form, "p/été/café.jpg"), "cat")))
    assert list(read_tree("s/cat").values()) == ["dog#2"]


@pytest.mark.parametrize(("label", "expected_text"), [("dgo", "nearest is 'dog'"), ("?", "'?'"), ("04-Mar", "04-Mar")])
def test_unknown_label_is_refused_before_any_change(run_cli, label, expected_text):
    result = run_cli("sort", "r.csv", "--into=s", "--move", write_corrections(("p/1.jpg", label)))
    assert_cli_error(result, 2, expected_text)
    assert not os.path.exists("s")


def test_new_label_is_accepted_once_and_remembered(run_sort):
    option = write_corrections(("p/1.jpg", "fox"))
    for options in [option, "--new-label=fox"], [option], []:
        run_sort(*options)
        assert read_tree("s") == {"fox/1.jpg": "dog#old"}
