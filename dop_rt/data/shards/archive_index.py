"""List the members of a tar or zip file with their byte ranges. Nothing is extracted."""

import gzip
import json
import stat
import tarfile
import zipfile
from collections.abc import Iterator
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from dop_rt.data.file_scanner import IMAGE_EXTENSIONS
from dop_rt.data.shards.buffered_source import MAX_IMAGE_BYTES
from dop_rt.data.shards.storage import StoredFile
from dop_rt.data.shards.tar_header import FastTarInfo
from dop_rt.errors import ImageError, format_error
from dop_rt.utils.cache import compute_cache_key, get_cache_directory
from dop_rt.utils.kv_store import KeyValueStore

CLASS_EXTENSION = ".cls"
"""WebDataset stores a sample's class in a member with this extension."""

_LISTED_EXTENSIONS = (*IMAGE_EXTENSIONS, CLASS_EXTENSION)
_INDEX_KEY_PREFIX = compute_cache_key(1, _LISTED_EXTENSIONS).encode()  # increment it when `ArchiveEntry` changes
_MAX_STORE_BYTES = 2**29
_ENTRIES_PER_LINE = 256
_MAX_TAR_HEADER_BYTES = 2**20
_LINK_ERROR = "the member is a link or a sparse file; store it as a regular file"


class ArchiveEntry(NamedTuple):
    """One member. If it has an `error`, it cannot be read."""

    name: str
    offset: int  # of a tar member's content, or of a zip member's header
    size: int
    error: str | None = None
    zip_fields: tuple[int, int, int] | None = None  # the compression method, the compressed size and the CRC-32


def iter_entries(file: StoredFile, is_zip: bool, reads_content: bool) -> Iterator[tuple[ArchiveEntry, bytes | None]]:
    """Yield the images and class members of an archive in storage order. A complete list is cached.

    Args:
        file: The archive.
        is_zip: Whether it is a zip file. Otherwise it is a tar file.
        reads_content: Listing a remote tar file downloads it, so yield each member's content too in that case.

    Raises:
        ImageError: The archive is unreadable, truncated or corrupt. The entries before the fault are yielded first.
    """
    store = _get_index_store(get_cache_directory())
    key = file.cache_key and _INDEX_KEY_PREFIX + file.cache_key
    if key and (index := store.get([key]).get(key)):
        for line in gzip.GzipFile(fileobj=BytesIO(index)):
            yield from ((ArchiveEntry(*fields), None) for fields in json.loads(line))
        return
    index_buffer, entries = BytesIO(), []
    with file.open(reads_ahead=not is_zip) as stream, gzip.GzipFile(None, "wb", 1, index_buffer) as index_file:
        for entry in _iter_zip_entries(stream) if is_zip else _iter_tar_entries(stream, file.size):
            content = None
            if reads_content and file.is_remote and not is_zip and not entry.error and entry.size <= MAX_IMAGE_BYTES:
                stream.seek(entry.offset)
                content = stream.read(entry.size)
            yield entry, content
            entries.append(entry)
            if len(entries) == _ENTRIES_PER_LINE:
                index_file.write(json.dumps(entries).encode() + b"\n")
                entries.clear()
        index_file.write(json.dumps(entries).encode())
    file.check_unchanged()
    if key:
        store.put({key: index_buffer.getvalue()})


@cache
def _get_index_store(cache_directory: Path) -> KeyValueStore:
    return KeyValueStore(cache_directory / "checks" / "archive-indexes.sqlite", _MAX_STORE_BYTES)


class _HeaderStream:
    """Refuses large reads, because tarfile loads an extended header of any declared size into memory."""

    def __init__(self, stream: BinaryIO) -> None:
        self.seek, self.tell, self._read = stream.seek, stream.tell, stream.read

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MAX_TAR_HEADER_BYTES:
            raise tarfile.ReadError("an extended header is too large")
        return self._read(size)


def _iter_tar_entries(stream: BinaryIO, file_size: int) -> Iterator[ArchiveEntry]:
    """Like `tar --ignore-zeros`, continue after an end marker or a corrupt header. The latter yields an error."""
    header_stream: Any = _HeaderStream(stream)

    def is_zero_block(offset: int) -> bool:
        stream.seek(offset)
        return stream.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)

    try:
        archive = tarfile.TarFile(fileobj=header_stream, tarinfo=FastTarInfo, encoding="utf-8")
    except (tarfile.TarError, ValueError):
        raise ImageError("not a tar file, or its start is corrupt; a compressed one must be decompressed") from None
    archive.ignore_zeros = True
    expected_offset = 0
    try:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # tarfile keeps every header
            if member.offset > expected_offset and not is_zero_block(expected_offset):
                error = "the member's header is corrupt; copy the shard again"
                yield ArchiveEntry(f"member-at-byte-{expected_offset}", expected_offset, 0, error)
            if archive.offset <= member.offset:
                raise tarfile.ReadError("a member has a negative size")
            if archive.offset > file_size:
                raise ImageError(f"the shard is truncated in the member {member.name!r}; copy it again")
            expected_offset = archive.offset
            if member.name.lower().endswith(_LISTED_EXTENSIONS) and not member.isdir():
                is_regular = member.isreg() and not member.issparse()
                yield ArchiveEntry(member.name, member.offset_data, member.size, None if is_regular else _LINK_ERROR)
    except (tarfile.TarError, ValueError, RecursionError) as error:
        raise ImageError(f"the shard is corrupt at byte {expected_offset}: {format_error(error)}") from None
    if not is_zero_block(expected_offset):
        raise ImageError(f"the shard is truncated or corrupt at byte {expected_offset}; copy it again")


def _iter_zip_entries(stream: BinaryIO) -> Iterator[ArchiveEntry]:
    try:
        members = zipfile.ZipFile(stream).infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        raise ImageError("not a zip file, or it is truncated; copy it again") from None
    for member in sorted(members, key=lambda member: member.header_offset):
        if member.filename.lower().endswith(_LISTED_EXTENSIONS):
            zip_fields = (member.compress_type, member.compress_size, member.CRC)
            yield ArchiveEntry(member.filename, member.header_offset, member.file_size, _check_zip(member), zip_fields)


def _check_zip(member: zipfile.ZipInfo) -> str | None:
    """Return why `member` cannot be read, or None."""
    if member.flag_bits & 1:
        return "the member is encrypted; extract the archive"
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return "the member is compressed with another method than deflate; extract the archive"
    return _LINK_ERROR if stat.S_ISLNK(member.external_attr >> 16) else None
