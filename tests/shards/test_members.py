import datetime
import io
import os
import pickle
import random
import tarfile
import tracemalloc
import zipfile
from itertools import batched
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dop_rt.data.input_scanner import iter_images
from dop_rt.data.locations import redact_url, sanitize_member_name, split_member_path
from dop_rt.data.shards import buffered_source
from dop_rt.data.source_lookup import find_source
from dop_rt.errors import ImageError
from tests.shards.helpers import SHARD_FORMATS, write_shard

MEMBERS = {f"{index}.jpg": random.Random(index).randbytes(700 + index) for index in range(23)}


def read_source(source):
    try:
        return source.open().read()
    except ImageError as error:
        return str(error)


def read_shard(path, **options):
    """Return the content or the error of each image, by its path."""
    return {source.key: read_source(source) for source in iter_images([str(path)], **options)}


@pytest.mark.parametrize("shard_format", SHARD_FORMATS)
@pytest.mark.parametrize("buffer_bytes", [2000, 2**20])
def test_members_can_be_read_repeatedly_in_any_order(shard_format, buffer_bytes, monkeypatch):
    monkeypatch.setattr(buffered_source, "_MAX_BUFFERED_BYTES", buffer_bytes)
    sources = list(iter_images([str(write_shard(f"a.{shard_format}", MEMBERS))]))
    pairs = list(zip(sources, MEMBERS.values(), strict=True))
    for source, data in random.Random(0).choices(pairs, k=60):
        assert read_source(source) == data
        assert read_source(find_source(source.key)) == data
        assert read_source(pickle.loads(pickle.dumps(source.prepare_for_worker()))) == data
    assert sum(len(source.get_held_bytes() or b"") for source in sources) <= buffer_bytes


@pytest.mark.parametrize("shard_format", SHARD_FORMATS)
def test_memory_does_not_grow_with_shard(shard_format):
    members = [(f"{index}.jpg", random.Random(index).randbytes(2**17)) for index in range(200)]
    path = write_shard(f"a.{shard_format}", members)
    read_shard(write_shard(f"imports.{shard_format}", MEMBERS))
    tracemalloc.start()
    try:
        byte_count = sum(len(read_source(source)) for source in iter_images([str(path)]))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert byte_count == 200 * 2**17
    assert peak_bytes < byte_count / 5


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("shard_format", ["tar", "zip"])
def test_member_name_is_never_a_path(shard_format):
    Path("outside.jpg").write_bytes(b"outside")
    names = ["../outside.jpg", os.path.abspath("outside.jpg"), "./a//b.jpg", "a/b.jpg", "a/b.jpg", "c.tar/d.jpg"]
    ignored = [("._a.jpg", b"x"), ("__MACOSX/a.jpg", b"x"), ("a/b.json", b"x"), ("a/b.cls", b"1")]
    path = write_shard(f"a.{shard_format}", [*((name, str(i).encode()) for i, name in enumerate(names)), *ignored])
    contents = read_shard(path)
    assert list(contents.values()) == [str(index).encode() for index in range(len(names))]
    assert [source.get_row_fields()["member"] for source in iter_images([str(path)])] == names
    for member_path, data in contents.items():
        assert os.path.normpath(member_path) == member_path
        assert read_source(find_source(member_path)) == data


@settings(derandomize=True, max_examples=100, database=None)
@given(st.lists(st.sampled_from(["..", ".", "/", "\\", "a", ".tar", ".ZIP", "\0", "%"])).map("".join))
def test_member_path_splits_into_its_shard_and_name(name):
    name = sanitize_member_name(name + "x.jpg")
    path = f"/data/a.tar/{name}"
    assert (os.path.normpath(path), split_member_path(path)) == (path, ("/data/a.tar", name))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://token@host/a.tar?signature=1", "https://host/a.tar"),
        ("ftp://user:p@ss@host/a/b.zip", "ftp://host/a/b.zip"),
        ("s3://key:secret@bucket/train-?.tar", "s3://bucket/train-?.tar"),
        ("abfs://container@account.example/a.tar", "abfs://container@account.example/a.tar"),
        ("hf://datasets/a/b@main/c.parquet", "hf://datasets/a/b@main/c.parquet"),
        ("https://host/a.jpg?abc", "https://host/a.jpg?ba7816bf8f01"),
        ("photos/user:name@home?.jpg", "photos/user:name@home?.jpg"),
    ],
)
def test_redact_url_removes_only_credentials(url, expected):
    assert redact_url(url) == redact_url(expected) == expected


@pytest.mark.parametrize("tar_format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_members_match_tarfile(tar_format):
    rng, expected = random.Random(0), []
    with tarfile.open("a.tar", "w", format=tar_format) as archive:
        for index in range(200):
            directory = rng.choice(["", "ä\n/", "\udcff/", "d" * 91 + "/", "d" * 92 + "/", "d" * 120 + "/"])
            header, data = tarfile.TarInfo(f"{directory}{index:04}.jpg"), rng.randbytes(rng.choice([1, 511, 512, 513]))
            header.size, header.mtime = len(data), rng.choice([0, 1.5])
            archive.addfile(header, io.BytesIO(data))
            expected.append((header.name, data))
    assert [(source.get_row_fields()["member"], read_source(source)) for source in iter_images(["a.tar"])] == expected


@pytest.mark.parametrize("kept_bytes", [0, 100, 512, 900])
def test_truncated_tar_gives_earlier_members_and_error(kept_bytes):
    path = write_shard("a.tar", MEMBERS)
    with tarfile.open(path) as archive:
        os.truncate(path, archive.getmember("3.jpg").offset + kept_bytes)
    *contents, error = read_shard(path).values()
    assert contents == list(MEMBERS.values())[:3]
    assert "truncated" in error


def test_tar_continues_after_corrupt_header_link_and_end_marker():
    path = write_shard("a.tar", MEMBERS)
    with tarfile.open(path, "a") as archive:
        offset, link = archive.getmember("1.jpg").offset, tarfile.TarInfo("link.jpg")
        link.type, link.linkname = tarfile.SYMTYPE, os.path.abspath(path)
        archive.addfile(link)
    data = path.read_bytes()
    path.write_bytes(data[:offset] + b"?" + data[offset + 1 :] + write_shard("b.tar", {"b.jpg": b"b"}).read_bytes())
    first, header_error, *others, link_error, last = read_shard(path).values()
    assert [first, *others, last] == [data for name, data in MEMBERS.items() if name != "1.jpg"] + [b"b"]
    assert "header is corrupt" in header_error
    assert "is a link" in link_error


@pytest.mark.parametrize("shard_format", SHARD_FORMATS)
@pytest.mark.parametrize("content", [b"", b"text " * 500])
def test_file_that_is_not_a_shard_gives_one_error(shard_format, content):
    path = Path(f"a.{shard_format}")
    path.write_bytes(content)
    ((error_path, error),) = read_shard(path).items()
    assert error_path == path.name
    assert shard_format in error.lower()


@pytest.mark.parametrize("shard_format", SHARD_FORMATS)
def test_oversized_member_is_refused_before_it_is_read(shard_format, monkeypatch, opened_shards):
    monkeypatch.setattr(buffered_source, "MAX_IMAGE_BYTES", 5000)
    path = write_shard(f"a.{shard_format}", {"a.jpg": b"a", "b.jpg": bytes(6000), "c.jpg": b"c"}, row_group_size=1)
    first, oversized, last = iter_images([str(path)])
    opened_shards.clear()
    assert "it has more than" in read_source(oversized)
    assert not opened_shards
    assert (read_source(first), read_source(last)) == (b"a", b"c")


def test_zip_member_with_wrong_checksum_or_other_compression_gives_error():
    path = write_shard("a.zip", MEMBERS)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("z.jpg", b"z")
    path.write_bytes(path.read_bytes().replace(MEMBERS["0.jpg"], bytes(700)))
    checksum_error, *contents, method_error = read_shard(path).values()
    assert contents == list(MEMBERS.values())[1:]
    assert "checksum" in checksum_error
    assert "deflate" in method_error


@pytest.mark.parametrize("window_size", [1, 7])
def test_parquet_column_is_read_in_one_pass(window_size, opened_shards, monkeypatch):
    monkeypatch.setattr("dop_rt.data.shards.parquet._BATCH_BYTES", 2000)
    contents = []
    for sources in batched(iter_images([str(write_shard("a.parquet", MEMBERS, row_group_size=30))]), window_size):
        contents += [read_source(source) for source in reversed(sources)][::-1]
    assert contents == list(MEMBERS.values())
    assert len(opened_shards) == 2  # for the small columns, and for the images


def test_corrupt_row_group_fails_only_its_rows():
    path = write_shard("a.parquet", MEMBERS)
    chunk, data = pq.read_metadata(path).row_group(1).column(0), bytearray(path.read_bytes())
    data[chunk.dictionary_page_offset : chunk.dictionary_page_offset + 20] = b"\xff" * 20
    path.write_bytes(data)
    contents, expected = list(read_shard(path).values()), list(MEMBERS.values())
    assert contents[:5] + contents[10:] == expected[:5] + expected[10:]
    assert all("corrupt" in error for error in contents[5:10])


@pytest.mark.parametrize("shard_format", SHARD_FORMATS)
def test_shard_that_changes_after_listing_is_not_read(shard_format):
    sources = list(iter_images([str(write_shard(f"a.{shard_format}", MEMBERS))]))
    write_shard(f"a.{shard_format}", {name: data * 20 for name, data in MEMBERS.items()})
    assert "changed" in read_source(sources[1])


def test_parquet_keeps_small_columns_and_selects_image_column():
    columns = {"id": [7, 8], "day": [datetime.date(2020, 1, 2), None], "weight": [0.5, float("nan")]}
    large_columns = {"vector": [[0.0] * 512] * 2, "front": [b"f0", None], "back.jpg": [b"b0", b"b1"]}
    pq.write_table(pa.table(columns | large_columns), "a.parquet")
    assert "set --image-column to one of 'front', 'back.jpg'" in read_shard("a.parquet")["a.parquet"]
    assert "no image column 'id'" in read_shard("a.parquet", image_column="id")["a.parquet"]
    assert "no image bytes" in read_shard("a.parquet", image_column="front")["a.parquet/front/1"]
    sources = list(iter_images(["a.parquet"], image_column="back.jpg"))
    assert [read_source(find_source(source.key)) for source in sources] == [b"b0", b"b1"]
    assert [source.get_row_fields() for source in sources] == [
        {"shard": "a.parquet", "row": 0, "columns": {"id": 7, "day": "2020-01-02", "weight": 0.5}},
        {"shard": "a.parquet", "row": 1, "columns": {"id": 8, "day": None, "weight": None}},
    ]


def test_patterns_directories_and_exclusions_select_members():
    os.makedirs("set.parquet")
    for index in range(8, 12):
        write_shard(f"set.parquet/{index:02}.tar", {"a.jpg": b"a", "drafts/b.jpg": b"b"})
    write_shard("set.parquet/notes.zip", {"notes.txt": b"text"})
    pq.write_table(pa.table({"id": [1]}), "set.parquet/metadata.parquet")
    expected = [f"set.parquet/{index:02}.tar/a.jpg" for index in range(8, 12)]
    for pattern in ("set.parquet", "set.parquet/*.tar", "set.parquet/{08..11}.tar"):
        assert list(read_shard(pattern, exclude_patterns=["drafts"])) == expected
    assert len(read_shard("set.parquet")) == 8
    assert read_shard("set.parquet/notes.zip") == {"set.parquet/notes.zip": "the shard holds no images"}
