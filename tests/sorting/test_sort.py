import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dop_rt.data.content_id import compute_content_id
from dop_rt.data.directory_names import parse_directory_name
from dop_rt.sorting.transfer import copy_verified
from tests.helpers import COMMAND, SHARED, assert_cli_error, needs_shared
from tests.results.fakes import read_tree, run_fake_classify, run_until_killed, write_files
from tests.sorting.helpers import LABELS, classify_images, for_each_mode

IMAGES = {"p/a.png": "dog", "p/b.png": "cat+dog", "p/c.png": "none"}
SORTED_TREE = {"dog/a.png": "dog", "cat/b.png": "cat+dog", "dog/b.png": "cat+dog", "(none of these)/c.png": "none"}
CORRECTED_TREE = {"cow/a.png": "dog", "hen/a.png": "dog", "(none of these)/b.png": "cat+dog", "dog/c.png": "none"}
CORRECTIONS_OPTION = "--corrections=saved/corrections.csv"


@pytest.fixture(autouse=True)
def classified_images(project_directory):
    write_files(IMAGES | {"saved/corrections.csv": "path,label\np/a.png,cow\np/a.png,hen\np/b.png,\np/c.png,dog\n"})
    classify_images()


@for_each_mode
def test_sort_is_idempotent_and_follows_corrections(run_sort, mode_options):
    for options, expected in ([], SORTED_TREE), ([CORRECTIONS_OPTION], CORRECTED_TREE), ([], CORRECTED_TREE):
        run_sort(*mode_options, *options)
        assert read_tree("s") == expected
        assert "3 already sorted" in run_sort(*mode_options, *options).stderr
        assert read_tree("s") == expected
    assert sorted(os.listdir("s")) == ["(none of these)", ".dop-rt-sorted.jsonl", "cow", "dog", "hen"]
    assert len(read_tree("p")) == (0 if mode_options == ["--move"] else 3)
    assert os.path.islink("s/cow/a.png") == (mode_options == ["--link"])


def test_sort_switches_from_link_to_copy_to_move(run_sort):
    for mode_options in (["--link"], [], ["--move"]):
        run_sort(*mode_options)
        assert read_tree("s") == SORTED_TREE
    assert not read_tree("p")


def test_dry_run_prints_counts_and_changes_nothing(run_sort):
    result = run_sort("--move", "--dry-run")
    assert result.stdout.split() == ["2", "dog", "1", "cat", "1", "(none", "of", "these)"]
    assert "3 would be moved" in result.stderr
    assert not os.path.exists("s")
    assert len(read_tree("p")) == 3


def test_journal_entry_has_released_format(run_sort):
    run_sort()
    entries = map(json.loads, Path("s/.dop-rt-sorted.jsonl").read_text().strip().splitlines())
    signature = f"3-{os.stat('p/a.png').st_mtime_ns}"
    assert ["dog", "a.png", "../p/a.png", "sha256:cd6357efdd966de8c0cb2f87", "copy", signature] in entries


@for_each_mode
def test_name_collisions_overwrite_no_image_or_user_file(run_sort, mode_options):
    write_files({"p/x/a.png": "dog#2", "p/y/a.png": "dog#2", "s/dog/a.png": "user file"})
    classify_images()
    for _ in range(2):
        run_sort(*mode_options)
        assert sorted(read_tree("s/dog").values()) == ["cat+dog", "dog", "dog#2", "dog#2", "user file"]
    assert read_tree("s")["dog/a.png"] == "user file"


def test_copy_verified_does_not_replace_existing_destination():
    write_files({"s/a.png": "user file"})
    with pytest.raises(FileExistsError):
        copy_verified("p/a.png", "s/a.png", compute_content_id("p/a.png"))
    assert read_tree("s") == {"a.png": "user file"}


def test_copy_edited_by_user_is_not_deleted(run_sort):
    run_sort()
    write_files({"s/dog/a.png": "edited"})
    run_sort(CORRECTIONS_OPTION)
    assert read_tree("s") == CORRECTED_TREE | {"dog/a.png": "edited"}


def test_labels_are_escaped_as_distinct_directory_names(run_sort):
    labels = ["../x", "a/b", "CON", "Dog", "dog", ".", "/etc", "(none of these)"]
    write_files({f"q/{index}.png": label for index, label in enumerate(labels)})
    run_fake_classify("r.csv", "q", overwrite=True, labels=labels)
    run_sort()
    actual = {parse_directory_name(os.path.dirname(path)): text for path, text in read_tree("s").items()}
    assert actual == {label: label for label in labels}
    assert len({name.lower() for name in os.listdir("s") if not name.startswith(".")}) == len(labels)


@for_each_mode
def test_changed_content_is_reported_and_changed_timestamp_is_sorted(run_sort, mode_options):
    original_status = os.stat("p/a.png")
    write_files({"p/a.png": "cow"})
    os.utime("p/a.png", ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    os.utime("p/b.png", (1, 1))
    assert "a.png is not sorted: it has changed" in run_sort(*mode_options, expected_exit_code=1).stderr
    assert read_tree("s") == {path: text for path, text in SORTED_TREE.items() if path != "dog/a.png"}
    assert read_tree("p")["a.png"] == "cow"


def test_new_image_at_moved_path_does_not_replace_sorted_file(run_sort):
    run_sort("--move")
    write_files({"p/a.png": "cat"})
    run_sort("--move")
    classify_images()
    run_sort("--move")
    assert read_tree("s") == SORTED_TREE | {"cat/a.png": "cat"}


@pytest.mark.parametrize("mode_options", [[], ["--link"]], ids=["copy", "link"])
def test_renamed_image_or_project_is_not_duplicated(run_sort, mode_options, monkeypatch):
    run_sort(*mode_options)
    os.rename("../project", "../other")
    monkeypatch.chdir("../other")
    run_sort(*mode_options)
    assert read_tree("s") == SORTED_TREE
    os.rename("p/a.png", "p/z.png")
    classify_images()
    run_sort(*mode_options)
    assert sorted(read_tree("s").values()) == sorted(SORTED_TREE.values())


@for_each_mode
def test_classified_output_directory_adds_no_images(run_sort, mode_options):
    for options, expected in ([], SORTED_TREE), ([CORRECTIONS_OPTION], CORRECTED_TREE):
        for _ in range(2):
            run_sort(*mode_options, *options, output_directory="p/s")
            assert read_tree("p/s") == expected
            classify_images("p", "p/s")


def test_output_directory_can_be_input_directory(run_sort):
    write_files({"p/dog/d.png": "dog#d", "p/dog/e.png": "cat#e", "p/cat/e.png": "dog#e"})
    classify_images()
    for _ in range(2):
        run_sort("--move", output_directory="p")
        assert sorted(read_tree("p/dog").values()) == ["cat+dog", "dog", "dog#d", "dog#e"]
        assert sorted(read_tree("p/cat").values()) == ["cat#e", "cat+dog"]


def test_move_copies_content_of_symbolic_link(run_sort):
    os.symlink("a.png", "p/z.png")
    classify_images()
    run_sort("--move")
    assert read_tree("s") == SORTED_TREE | {"dog/z.png": "dog"}
    assert read_tree("p") == {}


@pytest.mark.usefixtures("cross_device_rename")
def test_corrupt_cross_device_copy_keeps_original(run_sort, monkeypatch):
    monkeypatch.setattr(shutil, "copyfile", lambda source, destination: Path(destination).write_text("corrupt"))
    assert "failed checksum verification" in run_sort("--move", expected_exit_code=1).stderr
    assert len(read_tree("p")) == 3
    assert read_tree("s") == {}


@pytest.mark.parametrize(
    ("mode_options", "has_corrections", "is_cross_device"),
    [
        pytest.param([], True, False, id="copy"),
        pytest.param(["--move"], True, False, id="move"),
        pytest.param(["--move"], False, True, id="cross-device move"),
    ],
)
def test_sort_resumes_after_kill_at_any_step(run_sort, mode_options, has_corrections, is_cross_device, request):
    if is_cross_device:
        request.getfixturevalue("cross_device_rename")
    options = [*mode_options, CORRECTIONS_OPTION] if has_corrections else mode_options
    for call_number in range(1, 999):
        shutil.rmtree("s", ignore_errors=True)
        write_files(IMAGES)
        if has_corrections:
            run_sort(*mode_options)
        exit_code = run_until_killed(call_number, lambda: run_sort(*options))
        assert {*read_tree("p").values(), *read_tree("s").values()} >= set(IMAGES.values())
        run_sort(*options)
        assert read_tree("s") == (CORRECTED_TREE if has_corrections else SORTED_TREE), call_number
        assert len(read_tree("p")) == (0 if "--move" in mode_options else 3), call_number
        if exit_code != -signal.SIGKILL:
            break
    assert exit_code == 0
    assert call_number > 5


def test_sort_resumes_after_full_disk(run_sort):
    large_content = "cat+dog#" + "x" * 9000
    write_files({"p/b.png": large_content})
    classify_images()
    result = subprocess.run(
        [*COMMAND, "sort", "r.csv", "--into=s", "--move"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)),
        capture_output=True,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert result.returncode == 1
    assert b"run the same command" in result.stderr
    assert read_tree("p") == {"b.png": large_content}
    run_sort("--move")
    assert read_tree("s") == SORTED_TREE | {"cat/b.png": large_content, "dog/b.png": large_content}


@needs_shared
@pytest.mark.parametrize("results_name", ["results-1.jsonl", "results-1.csv"])
def test_sort_moves_images_of_version_1_results(run_cli, results_name):
    shutil.copytree(SHARED / "released", "old", ignore=shutil.ignore_patterns("bundle-1"))
    for directory in ("old", "old/images"):
        os.chmod(directory, 0o755)
    for _ in range(2):
        result = run_cli("sort", f"old/{results_name}", "--into=s", "--move")
        assert result.exit_code == 0
        assert "1 skipped" in result.stderr
        assert sorted(map(str, Path("s").glob("*/*"))) == ["s/dog/a.jpg", "s/house/b.png"]


def test_usage_errors_create_no_output_directory(run_cli):
    assert_cli_error(run_cli("sort", "r.csv", "--into=s", "--link", "--move"), 2, "not both")
    assert_cli_error(run_cli("sort", "saved/corrections.csv", "--into=s"), 2, "not a results file")
    assert_cli_error(run_cli("sort", "r.csv", "--into=s", "--corrections=p/a.png"), 2, "not a corrections file")
    assert not os.path.exists("s")


@pytest.mark.skipif(sys.platform != "linux", reason="file names are always Unicode on other platforms")
def test_label_not_encodable_in_locale_reports_error_and_keeps_original():
    Path("corrections.csv").write_text("path,label\np/a.png,café\n", "utf-8")
    run_fake_classify("r.csv", "p", multi_label=True, labels=[*LABELS, "café"], overwrite=True)
    ascii_environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [*COMMAND, "sort", "r.csv", "--into=s", "--move", "--corrections=corrections.csv"]
    result = subprocess.run(command, env=ascii_environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert Path("p/a.png").read_text() == "dog"
    assert "PYTHONUTF8=1" in result.stderr
