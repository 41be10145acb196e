"""The files of one shot travel together, under one stem."""

import os
import shutil
import signal
from collections import defaultdict

import pytest

from dop_rt.sorting.companions import split_name
from tests.results.fakes import read_tree, run_until_killed, write_files
from tests.sorting.helpers import classify_images, for_each_mode, write_corrections

SUFFIXES = (".jpg", ".dng", ".xmp", ".MOV", ".AAE", ".dng.xmp")


def write_shot(directory, shot_id, suffixes=SUFFIXES):
    """Write IMG_1 with each suffix. The model labels the JPEG "dog", and the DNG "cow"."""
    labels = {".jpg": "dog", ".dng": "cow"}
    write_files({f"{directory}/IMG_1{suffix}": f"{labels.get(suffix, '')}#{shot_id}#{suffix}" for suffix in suffixes})


def read_shots(directory):
    """Return the label directory and the suffixes of each shot. Assert that no stem is shared or split."""
    suffixes_by_shot = defaultdict(set)
    for path, text in read_tree(directory).items():
        _, shot_id, suffix = text.split("#")
        assert path.endswith(suffix)
        suffixes_by_shot[shot_id, path.removesuffix(suffix)].add(suffix)
    assert len({stem for _, stem in suffixes_by_shot}) == len(suffixes_by_shot)
    assert len({shot_id for shot_id, _ in suffixes_by_shot}) == len(suffixes_by_shot)
    return {shot_id: (os.path.dirname(stem), suffixes) for (shot_id, stem), suffixes in suffixes_by_shot.items()}


@pytest.mark.parametrize(
    ("name", "expected_stem"),
    [("a.b.jpg", "a.b"), ("a.DNG.xmp", "a"), ("a.b.xmp", "a.b"), ("a.jpg.supplemental-metadata.json", "a")],
)
def test_split_name_finds_shared_stem(name, expected_stem):
    assert split_name(name) == (expected_stem, name.removeprefix(expected_stem))


@for_each_mode
def test_companions_share_label_and_stem_through_relabelling(run_sort, mode_options):
    shots = {"2022": (".jpg",), "2023": SUFFIXES, "2024": SUFFIXES, "2025": (".jpg", ".dng")}
    for year, suffixes in shots.items():
        write_shot(f"p/{year}", year, suffixes)
    classify_images()
    expected = {year: ("dog", set(suffixes)) for year, suffixes in shots.items()}
    assert "8 companion files" in run_sort(*mode_options).stderr
    assert read_shots("s") == expected
    assert len(read_tree("p")) == (0 if mode_options == ["--move"] else 15)
    for options in [write_corrections(("p/2024/IMG_1.dng", "cat"))], []:
        run_sort(*mode_options, *options)
        assert read_shots("s") == expected | {"2024": ("cat", set(SUFFIXES))}
    assert "7 already sorted;" in run_sort(*mode_options).stderr


def test_next_card_with_same_names_does_not_pair_with_earlier_files(run_sort):
    write_shot("p", "old", (".dng", ".xmp"))
    classify_images()
    run_sort("--move", write_corrections(("p/IMG_1.dng", "dog")))
    write_shot("p", "new", (".jpg", ".MOV"))
    run_sort("--move")
    assert len(read_tree("p")) == 2
    classify_images()
    run_sort("--move")
    assert read_shots("s") == {"old": ("dog", {".dng", ".xmp"}), "new": ("dog", {".jpg", ".MOV"})}


def test_plain_images_with_one_stem_are_unrelated(run_sort):
    write_files({"p/a.jpg": "dog", "p/a.png": "cat", "p/a.txt": "notes"})
    classify_images()
    run_sort("--move")
    assert (read_tree("s"), read_tree("p")) == ({"dog/a.jpg": "dog", "cat/a.png": "cat"}, {"a.txt": "notes"})


def test_raw_file_with_error_row_follows_its_jpeg(run_sort):
    write_files({"p/a.jpg": "dog", "p/a.dng": "broken"})
    classify_images()
    for options, label in ([], "dog"), ([write_corrections(("p/a.jpg", "cat"))], "cat"):
        run_sort("--move", *options)
        assert read_tree("s") == {f"{label}/a.jpg": "dog", f"{label}/a.dng": "broken"}


def test_changed_image_keeps_its_companions_in_place(run_sort):
    write_shot("p", "1")
    classify_images()
    write_files({"p/IMG_1.jpg": "edited"})
    run_sort("--move", expected_exit_code=1)
    assert len(read_tree("p")) == len(SUFFIXES)


def test_sidecars_written_after_move_follow_relabelling(run_sort):
    write_files({"p/a.jpg": "dog", "p/a.xmp": "first"})
    classify_images()
    run_sort("--move")
    write_files({"s/dog/a.xmp": "edited", "s/dog/a.jpg.pp3": "new"})
    run_sort("--move", write_corrections(("p/a.jpg", "cat")))
    assert read_tree("s") == {"cat/a.jpg": "dog", "cat/a.xmp": "edited", "cat/a.jpg.pp3": "new"}


def test_sidecar_rewritten_at_source_takes_name_and_keeps_earlier_version(run_sort):
    write_files({"p/a.jpg": "dog", "p/a.xmp": "first"})
    classify_images()
    run_sort()
    write_files({"p/a.xmp": "second"})
    for options, label in ([], "dog"), (["--move"], "dog"), ([write_corrections(("p/a.jpg", "cat"))], "cat"):
        run_sort(*options)
        assert read_tree("s")[f"{label}/a.xmp"] == "second"
        assert sorted(read_tree(f"s/{label}").values()) == ["dog", "first", "second"]


def test_renamed_shot_is_not_duplicated(run_sort):
    write_shot("p", "1")
    classify_images()
    run_sort()
    expected = read_tree("s")
    for suffix in SUFFIXES:
        os.rename(f"p/IMG_1{suffix}", f"p/holiday{suffix}")
    classify_images()
    run_sort()
    assert read_tree("s") == expected


@pytest.mark.parametrize("is_relabelling", [False, True])
def test_companions_stay_together_after_kill_at_any_step(run_sort, is_relabelling):
    suffixes = (".jpg", ".dng", ".xmp")
    write_shot("p", "1", suffixes)
    classify_images()
    options = ["--move", write_corrections(("p/IMG_1.jpg", "cat"))]
    for call_number in range(1, 999):
        shutil.rmtree("s", ignore_errors=True)
        write_shot("p", "1", suffixes)
        write_shot("s/cat", "other", (".MOV",))
        if is_relabelling:
            run_sort("--move")
        exit_code = run_until_killed(call_number, lambda: run_sort(*options))
        run_sort(*options)
        assert read_shots("s") == {"1": ("cat", set(suffixes)), "other": ("cat", {".MOV"})}, call_number
        if exit_code != -signal.SIGKILL:
            break
    assert exit_code == 0
    assert call_number > 6
