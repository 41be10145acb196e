import os

import pytest

from dop_rt.data import file_scanner
from dop_rt.data.excluded_directories import SORT_JOURNAL_NAME, find_managed_directory
from dop_rt.data.file_scanner import ImageFileScanner
from tests.helpers import encode_image, make_test_image

PNG_BYTES = encode_image(make_test_image(0))


def write_files(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)


def test_scanner_yields_images_once_in_order_and_counts_skipped_files(tmp_path):
    image_names = ["B.PNG", "a b/z/no extension", "a b/é.jpg", "empty.jpg", "wrong.txt", os.fsdecode(b"\xff.png")]
    skipped_files = {
        ".hidden.png": PNG_BYTES,
        "._B.PNG": b"x",
        ".git/a.png": PNG_BYTES,
        "notes.txt": b"BMW list",
        "Thumbs.db": b"x",
    }
    write_files(tmp_path, dict.fromkeys(image_names, PNG_BYTES) | {"empty.jpg": b""} | skipped_files)
    (tmp_path / "a b" / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.png")
    scanner = ImageFileScanner()
    actual = list(scanner([str(tmp_path), str(tmp_path / "a b"), str(tmp_path / "B.PNG")]))
    assert actual == [str(tmp_path / name) for name in image_names]
    assert scanner.skipped == {"hidden": 3, ".txt": 1, ".db": 1, ".png": 1}


def test_scanner_always_yields_explicit_files(tmp_path):
    write_files(tmp_path, {".hidden.png": PNG_BYTES, "a.png": PNG_BYTES})
    paths = [str(tmp_path / name) for name in (".hidden.png", "missing.png", "a.png")]
    assert list(ImageFileScanner()([*paths, *paths, str(tmp_path)])) == paths


def test_scanner_reports_unreadable_directory(tmp_path, monkeypatch):
    def raise_permission_error(_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(os, "scandir", raise_permission_error)
    assert list(ImageFileScanner()([str(tmp_path)])) == [
        (str(tmp_path), "the directory cannot be read: permission denied")
    ]


def test_scanner_reports_broken_links_and_unreadable_files(tmp_path, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError(13, "Permission denied")

    write_files(tmp_path, {"locked": PNG_BYTES})
    for name, target in {"holiday": "missing", "lost.jpg": "missing", "self": "self"}.items():
        (tmp_path / name).symlink_to(target)
    monkeypatch.setattr(file_scanner, "open", raise_permission_error, raising=False)
    scanner = ImageFileScanner()
    assert list(scanner([str(tmp_path), str(tmp_path / "holiday")])) == [
        (str(tmp_path / "holiday"), "the link cannot be followed: no such file or directory"),
        (str(tmp_path / "locked"), "the file cannot be read: permission denied"),
        str(tmp_path / "lost.jpg"),
        (str(tmp_path / "self"), "the link cannot be followed: too many levels of symbolic links"),
    ]
    assert not scanner.skipped


def test_scanner_yields_missing_file_after_scanning_its_directory(tmp_path):
    assert list(ImageFileScanner()([str(tmp_path), str(tmp_path / "missing.png")])) == [str(tmp_path / "missing.png")]


@pytest.mark.parametrize(
    ("directory", "reason"),
    [
        *[
            (f"2019/{name}", "system directory")
            for name in (
                "@eaDir",
                "#recycle",
                "#snapshot",
                "@Recycle",
                "@Recently-Snapshot",
                "~snapshot",
                "$Recycle.Bin",
            )
        ],
        ("Photos Library.photoslibrary/resources", "preview directory"),
        ("Old.aplibrary/Previews", "preview directory"),
        ("Catalog Previews.lrdata", "preview directory"),
        ("CaptureOne/Cache", "preview directory"),
    ],
)
def test_scanner_skips_generated_directory_unless_explicit(tmp_path, directory, reason):
    write_files(tmp_path, {"a.png": PNG_BYTES, f"{directory}/b/b.png": PNG_BYTES})
    expected = [str(tmp_path / "a.png"), str(tmp_path / directory / "b" / "b.png")]
    scanner = ImageFileScanner()
    assert list(scanner([str(tmp_path)])) == expected[:1]
    assert scanner.skipped == {reason: 1}
    assert list(ImageFileScanner()([str(tmp_path), str(tmp_path / directory)])) == expected
    assert list(ImageFileScanner()([str(tmp_path), expected[1]])) == expected
    assert find_managed_directory(expected[0]) is None
    assert str(tmp_path / directory).startswith(find_managed_directory(expected[1]))


def test_scanner_keeps_library_originals_and_label_directories(tmp_path):
    directories = ["A.photoslibrary/originals", "B.photolibrary/Masters", "Cache", "Recycle Bin", "recycler", "trash"]
    write_files(tmp_path, {f"{directory}/a.png": PNG_BYTES for directory in directories})
    paths = list(ImageFileScanner()([str(tmp_path)]))
    assert paths == [str(tmp_path / directory / "a.png") for directory in directories]
    assert find_managed_directory(paths[0]) == str(tmp_path / "A.photoslibrary")


def test_scanner_skips_sorted_directory_unless_explicit(tmp_path):
    write_files(tmp_path, {"a.png": PNG_BYTES, "sorted/dog/a.png": PNG_BYTES, f"sorted/{SORT_JOURNAL_NAME}": b""})
    scanner = ImageFileScanner()
    assert list(scanner([str(tmp_path)])) == [str(tmp_path / "a.png")]
    assert scanner.skipped == {"sorted directory": 1}
    assert list(scanner([str(tmp_path / "sorted")])) == [str(tmp_path / "sorted" / "dog" / "a.png")]


@pytest.mark.parametrize(
    ("pattern", "expected_stems", "expected_count"),
    [
        ("*.png", "b", 2),
        ("thumbs", "ab", 1),
        ("thumbs/", "ab", 1),
        ("2019/*.jpg", "ac", 1),
        ("**/thumbs/**", "ab", 1),
        ("./photos/2019", "a", 1),
        ("{root}/2019/thumbs", "ab", 1),
        ("19/*", "abc", 0),
    ],
)
def test_scanner_skips_and_counts_excluded_entries(tmp_path, monkeypatch, pattern, expected_stems, expected_count):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path / "photos", dict.fromkeys(["a.png", "2019/b.jpg", "2019/thumbs/c.png"], PNG_BYTES))
    scanner = ImageFileScanner(exclude_patterns=[pattern.format(root=tmp_path / "photos")])
    assert "".join(sorted(os.path.basename(path)[0] for path in scanner(["photos"]))) == expected_stems
    assert scanner.skipped["excluded"] == expected_count


def test_scanner_applies_exclude_patterns_to_explicit_paths():
    assert list(ImageFileScanner(exclude_patterns=["*.png"])(["a.png", "b.jpg"])) == ["b.jpg"]
