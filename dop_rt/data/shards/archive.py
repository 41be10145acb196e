"""The members of tar and zip files, as image sources."""

import posixpath
import struct
import zipfile
import zlib
from collections.abc import Iterator
from itertools import count
from typing import Any

from dop_rt.data.excluded_directories import is_system_directory
from dop_rt.data.file_scanner import is_hidden
from dop_rt.data.locations import sanitize_member_name
from dop_rt.data.shards.archive_index import ArchiveEntry, iter_entries
from dop_rt.data.shards.buffered_source import check_image_size
from dop_rt.data.shards.member import ShardMember
from dop_rt.data.shards.storage import StoredFile
from dop_rt.data.sources import ImageSource
from dop_rt.errors import ImageError

_ZIP_HEADER = struct.Struct("<26x2H")  # it ends with the lengths of the name and of the extra field


class ArchiveMember(ShardMember):
    """A byte range of a tar or zip file."""

    def __init__(self, shard_path: str, file: StoredFile, name: str, entry: ArchiveEntry) -> None:
        super().__init__(shard_path, file, name, entry.offset)
        self._entry = entry

    def fetch_bytes(self) -> bytes:
        entry = self._entry
        if entry.error:
            raise ImageError(entry.error)
        check_image_size(entry.size)
        if entry.zip_fields:
            return self._read_zip_member(*entry.zip_fields)
        return self.file.read_range(entry.offset, entry.size)

    def get_size(self) -> int:
        return self._entry.size

    def get_row_fields(self) -> dict[str, Any]:
        return {"shard": self.shard_path, "member": self._entry.name}

    def prepare_for_worker(self) -> ImageSource:
        return self.to_bytes_source() if self.file.is_remote else self

    def _read_zip_member(self, method: int, compressed_size: int, checksum: int) -> bytes:
        """Unlike `ZipFile.read`, this needs no central directory, so any thread or process can call it."""
        check_image_size(compressed_size)
        try:
            lengths = _ZIP_HEADER.unpack(self.file.read_range(self._entry.offset, _ZIP_HEADER.size))
            data = self.file.read_range(self._entry.offset + _ZIP_HEADER.size + sum(lengths), compressed_size)
            if method == zipfile.ZIP_DEFLATED:
                data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, self._entry.size + 1)
            if len(data) == self._entry.size and zlib.crc32(data) == checksum:
                return data
        except (struct.error, zlib.error):
            pass
        raise ImageError("the member does not match its checksum; copy the shard again")


def iter_archive_members(shard_path: str, file: StoredFile, reads_content: bool) -> Iterator[ArchiveMember]:
    """Yield the visible images and class members. See `iter_entries` for `reads_content` and the errors."""
    name_hashes: set[int] = set()
    for entry, content in iter_entries(file, shard_path.lower().endswith(".zip"), reads_content):
        name = sanitize_member_name(entry.name)
        *directories, base_name = name.split("/")
        if is_hidden(base_name) or any(is_hidden(part) or is_system_directory(part) for part in directories):
            continue
        if hash(name) in name_hashes:  # `tar --append` repeats a name
            stem, extension = posixpath.splitext(name)
            candidates = (f"{stem}~{number}{extension}" for number in count(entry.offset))
            name = next(candidate for candidate in candidates if hash(candidate) not in name_hashes)
        name_hashes.add(hash(name))
        member = ArchiveMember(shard_path, file, name, entry)
        if content is not None:
            member.hold_bytes(content)
        yield member
