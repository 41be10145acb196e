"""`sort` deletes only its own files, and only when their content is safe under another real path."""

import errno
import fcntl
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from dop_rt.data.content_id import compute_content_id
from dop_rt.errors import ImageError
from dop_rt.results.metadata import get_metadata_path
from dop_rt.sorting.transfer import remove_duplicate
from tests.helpers import SHARED, needs_shared
from tests.results.fakes import read_tree, write_files
from tests.sorting.helpers import classify_images, for_each_mode, write_corrections

JOURNAL_PATH = Path("s/.dop-rt-sorted.jsonl")


@pytest.fixture(autouse=True)
def classified_image(project_directory):
    write_files({"p/1.jpg": "dog"})
    classify_images()


def downgrade_journal():
    """Rewrite the journal as format 1, which has only file entries."""
    JOURNAL_PATH.write_text("".join(f"\n{line}" for line in JOURNAL_PATH.read_text().splitlines() if line[:1] == "["))
    last_sort_ns = JOURNAL_PATH.stat().st_mtime_ns - 10**9
    os.utime(JOURNAL_PATH, ns=(last_sort_ns, last_sort_ns))


@pytest.mark.parametrize("is_format_1", [False, True])
def test_linking_old_label_directory_to_new_one_keeps_image(run_sort, is_format_1):
    run_sort("--move")
    option = write_corrections(("p/1.jpg", "cat"))
    run_sort("--move", option)
    if is_format_1:
        downgrade_journal()
    os.symlink("cat", "s/dog")
    run_sort("--move", option)
    assert read_tree("s/cat") == {"1.jpg": "dog"}


def test_merged_label_directories_hold_one_copy(run_sort):
    run_sort("--move")
    os.rename("s/dog", "s/cat")
    os.symlink("cat", "s/dog")
    for labels in (["cat", "dog"], ["cat"], ["dog"]):
        run_sort("--move", write_corrections(*(("p/1.jpg", label) for label in labels)))
        assert read_tree("s/cat") == {"1.jpg": "dog"}


@for_each_mode
def test_link_from_source_to_sorted_file_follows_relabelling(run_sort, mode_options):
    run_sort("--move")
    os.symlink("../s/dog/1.jpg", "p/1.jpg")
    run_sort(*mode_options, write_corrections(("p/1.jpg", "cat")))
    assert read_tree("s") == {"cat/1.jpg": "dog"}
    assert not os.path.islink("s/cat/1.jpg")
    assert os.path.samefile("p/1.jpg", "s/cat/1.jpg")


def test_link_mode_does_not_replace_moved_file_with_link(run_sort):
    run_sort("--move")
    write_files({"p/1.jpg": "dog"})
    run_sort("--link", write_corrections(("p/1.jpg", "cat")))
    os.unlink("p/1.jpg")
    assert read_tree("s") == {"cat/1.jpg": "dog"}


@for_each_mode
@pytest.mark.parametrize("is_format_1", [False, True])
def test_user_copy_at_former_destination_is_kept(run_sort, mode_options, is_format_1):
    run_sort(*mode_options)
    option = write_corrections(("p/1.jpg", "cat"))
    run_sort(*mode_options, option)
    if is_format_1:
        downgrade_journal()
    os.mkdir("s/dog")
    shutil.copy2("s/cat/1.jpg", "s/dog/1.jpg")
    for _ in range(2):
        run_sort(*mode_options, option)
        assert read_tree("s") == {"cat/1.jpg": "dog", "dog/1.jpg": "dog"}


def test_identical_user_file_completes_move_and_is_never_deleted(run_sort):
    write_files({"s/dog/1.jpg": "dog"})
    run_sort("--move")
    assert (read_tree("p"), read_tree("s")) == ({}, {"dog/1.jpg": "dog"})
    for label in ("cat", "cow"):
        run_sort("--move", write_corrections(("p/1.jpg", label)))
        assert read_tree("s") == {"dog/1.jpg": "dog", f"{label}/1.jpg": "dog"}


def test_label_directory_linked_to_source_directory_keeps_original(run_sort):
    run_sort()
    shutil.rmtree("s/dog")
    os.symlink("../p", "s/dog")
    run_sort(write_corrections(("p/1.jpg", "cat")))
    assert read_tree("p") == read_tree("s/cat") == {"1.jpg": "dog"}


@pytest.mark.parametrize(
    "directory",
    ["Photos Library.photoslibrary/originals/0", "Lightroom Library.lrlibrary/a/originals", "@eaDir/1.jpg"],
)
def test_move_copies_from_managed_directory(run_sort, directory):
    write_files({f"p/{directory}/2.jpg": "cat"})
    classify_images("p", f"p/{directory}")
    assert "1 moved into s, 1 copied instead" in run_sort("--move").stderr
    assert "belongs to another application" in run_sort("--move", write_corrections(("x", "cow", "cat"))).stderr
    assert read_tree("p") == {f"{directory}/2.jpg": "cat"}
    assert read_tree("s") == {"dog/1.jpg": "dog", "cow/2.jpg": "cat"}


@pytest.mark.parametrize("has_arguments", [False, True])
@pytest.mark.parametrize("is_absolute", [False, True])
def test_move_copies_from_linked_outside_directory(run_sort, has_arguments, is_absolute):
    write_files({"../other/p/2020/2.jpg": "cat", "p/z/3.jpg": "cow"})
    os.symlink("../../other/p/2020", "p/2020")
    os.symlink("z", "p/inside")
    os.symlink("p", "named")
    input_path = os.path.abspath("named") if is_absolute else "named"
    classify_images(input_path, overwrite=True)
    if has_arguments:
        sidecar = get_metadata_path(Path("r.csv"))
        sidecar.write_text(json.dumps(json.loads(sidecar.read_text()) | {"arguments": [input_path, "-o", "r.csv"]}))
    assert "is reached through a link" in run_sort("--move").stderr
    assert read_tree("s") == {"dog/1.jpg": "dog", "cat/2.jpg": "cat", "cow/3.jpg": "cow"}
    assert read_tree("../other") == {"p/2020/2.jpg": "cat"}
    assert not os.path.exists("p/1.jpg")
    assert not os.path.exists("p/z/3.jpg")


def test_remove_duplicate_needs_separate_file_with_same_content():
    write_files({"other.jpg": "cat"})
    os.symlink("p", "alias")
    os.symlink("p/1.jpg", "link.jpg")
    os.link("p/1.jpg", "hard-link.jpg")
    content_id = compute_content_id("p/1.jpg")
    with pytest.raises(ImageError, match="no other file has its content"):
        remove_duplicate("p/1.jpg", content_id, ["alias/1.jpg", "link.jpg", "other.jpg", "missing.jpg"])
    assert os.path.exists("p/1.jpg")
    remove_duplicate("p/1.jpg", content_id, ["hard-link.jpg"])
    assert not os.path.exists("p/1.jpg")


@pytest.mark.usefixtures("cross_device_rename")
@pytest.mark.parametrize(("error_number", "expected_exit_code"), [(0, 0), (errno.ENOTSUP, 0), (errno.EIO, 1)])
def test_macos_move_flushes_drive_cache_first(run_sort, monkeypatch, error_number, expected_exit_code):
    calls = []

    def record_call(descriptor, command):
        is_copy = os.path.samestat(os.fstat(descriptor), os.stat("s/dog/1.jpg"))
        calls.append((command, is_copy, os.path.exists("p/1.jpg")))
        if error_number:
            raise OSError(error_number, os.strerror(error_number))

    run_sort()  # loads every module while the platform is real
    shutil.rmtree("s")
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", record_call)
    run_sort("--move", expected_exit_code=expected_exit_code)
    assert calls == [(51, True, True)]
    assert os.path.exists("p/1.jpg") == bool(expected_exit_code)


@needs_shared
def test_released_output_directory_is_up_to_date_and_can_be_relabelled(run_cli):
    shutil.copytree(SHARED / "released-2", "old", ignore=shutil.ignore_patterns("bundle-2"))
    for path in (Path("old"), *Path("old").rglob("*")):
        path.chmod(0o755)
    command = ["sort", "old/results-2.csv", "--into=old/sorted-1"]
    assert "3 already sorted" in run_cli(*command, "--corrections=old/corrections-1.csv").stderr
    assert "1 relabelled" in run_cli(*command, write_corrections(("old/photos/b.png", "horse"))).stderr
    actual = {str(path.relative_to("old/sorted-1")) for path in Path("old/sorted-1").glob("*/*")}
    assert actual == {"dog/a.jpg", "horse/b.png", "house/c.jpg"}
