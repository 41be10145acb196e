import os

import pytest

from dop_rt import DopError
from dop_rt.data.content_id import compute_content_id
from dop_rt.data.corrections import load_corrections
from dop_rt.data.examples import read_examples
from tests.results.fakes import write_files

FIRST_ID, SECOND_ID = ("sha256:" + digit * 24 for digit in "12")


@pytest.fixture
def parse_corrections(tmp_path):
    def write_and_read(text, labels=()):
        (tmp_path / "corrections.csv").write_text(text, newline="")
        corrections = load_corrections(tmp_path / "corrections.csv", labels)
        return {item.path.removeprefix(f"{tmp_path}/"): item.labels for item in corrections}

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        'path,label\na.png,dog\nb.png,\nc.png,"cat, wild"\n./c.png,dog\na.png,dog\n',
        "\ufeffMy fixes;;\r\nnote;Label;Path\r\n;dog ;a.png\r\n;;\r\nx;;b.png\r\n;cat, wild;c.png\r\n;dog;c.png",
        'path, label\na.png, dog\nb.png, (none of these)\nc.png, "cat, wild"\nc.png, dog\n',
    ],
)
def test_load_corrections_returns_zero_one_or_several_labels(parse_corrections, text):
    assert parse_corrections(text) == {"a.png": ("dog",), "b.png": (), "c.png": ("cat, wild", "dog")}


def test_load_corrections_unescapes_cells(parse_corrections):
    assert parse_corrections("path,label\n'=a\\n\\udcff.png,'-x\\ty\nb,'90s\n") == {
        "=a\n\udcff.png": ("-x\ty",),
        "b": ("'90s",),
    }


def test_load_corrections_restores_known_labels(parse_corrections):
    actual = parse_corrections("path,label\na,7\nb,Dog\nc,\\theta\nd,new\n", ["007", "dog", "\\theta"])
    assert actual == {"a": ("007",), "b": ("dog",), "c": ("\\theta",), "d": ("new",)}


def test_relative_path_resolves_against_file_directory_then_working_directory(parse_corrections, tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    for name in ("a.png", "cwd/a.png", "cwd/b.png", "c\\n.png"):
        (tmp_path / name).write_text(name)
    assert list(parse_corrections("path,label\na.png,x\nb.png,x\nc\\n.png,x\n")) == ["a.png", "cwd/b.png", "c\\n.png"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,dog\n", "one column named path"),
        ("path,label\n,dog\n", "line 2 has a label but no path"),
        ("path,label\na.png,cat, wild\n", "line 2 has more cells"),
        ("path,label\na.png,\na.png,dog\n", "line 3: a.png has both"),
        ("path,label,content\na.png,dog,123\n", "line 2 has the content '123'"),
        (f"path,label,content\na.png,dog,{FIRST_ID}\nb.png,cat,{FIRST_ID}\n", "lines 2 and 3: .* identical content"),
    ],
)
def test_load_corrections_rejects_malformed_file(parse_corrections, text, message):
    with pytest.raises(DopError, match=message):
        parse_corrections(text)


def test_path_corrections_of_identical_files_must_agree(parse_corrections, tmp_path):
    write_files({tmp_path / "a.png": "same", tmp_path / "b.png": "same"})
    assert parse_corrections("path,label\na.png,dog\nb.png,dog\n") == {"a.png": ("dog",), "b.png": ("dog",)}
    with pytest.raises(DopError, match="identical content but different labels"):
        parse_corrections("path,label\na.png,dog\nb.png,cat\n")


def test_find_correction_matches_content_and_not_name(tmp_path):
    write_files({tmp_path / "c.csv": f"path,label,content\n1.jpg,dog,{FIRST_ID}\n1.jpg,cat,{SECOND_ID}\n"})
    corrections = load_corrections(tmp_path / "c.csv")
    path = str(tmp_path / "1.jpg")
    assert corrections.find_correction("/renamed.jpg", FIRST_ID).labels == ("dog",)
    assert corrections.find_correction(path, SECOND_ID).labels == ("cat",)
    assert corrections.find_correction(path, "sha256:" + "3" * 24) is None
    write_files({path: "a third image"})
    assert corrections.find_correction(path, None) is None


@pytest.mark.parametrize(
    ("old_path", "new_path", "expected"),
    [
        ("photos/a/1.jpg", "photos/a/renamed.jpg", "photos/a/renamed.jpg"),
        ("photos/a/1.jpg", "photos/a/best/1.jpg", "photos/a/best/1.jpg"),
        ("photos/a/1.jpg", "photos/b/1.jpg", "photos/b/1.jpg"),
        ("photos", "pictures", "pictures/a/1.jpg"),
    ],
)
def test_examples_follow_renamed_image(tmp_path, old_path, new_path, expected):
    write_files({tmp_path / "photos/a/1.jpg": "first", tmp_path / "photos/a/2.jpg": "second"})
    content_id = compute_content_id(tmp_path / "photos/a/1.jpg")
    write_files({tmp_path / "c.csv": f"path,label,content\nphotos/a/1.jpg,dog,{content_id}\n"})
    os.renames(tmp_path / old_path, tmp_path / new_path)
    assert read_examples(tmp_path / "c.csv", ["dog"]).labels == {str(tmp_path / expected): ("dog",)}


def test_examples_skip_replaced_image_and_reject_wrong_directory(tmp_path):
    write_files({tmp_path / "1.jpg": "new", tmp_path / "c.csv": f"path,label,content\n1.jpg,dog,{FIRST_ID}\n"})
    assert read_examples(tmp_path / "c.csv", ["dog"]) == ({}, False, [str(tmp_path / "1.jpg")])
    write_files({tmp_path / "c.csv": "path,label\nmissing/1.jpg,dog\n"})
    with pytest.raises(DopError, match="check its paths"):
        read_examples(tmp_path / "c.csv", ["dog"])
