"""Parse the usual tar header faster than tarfile, which decodes every field and takes longer than reading the image."""

import re
import tarfile
from typing import Any, Self

_BLOCK_BYTES = tarfile.BLOCKSIZE
# The name, the size, the checksum and the type of a header that has no name prefix.
_PLAIN_HEADER = re.compile(rb"(?s)(.{100}).{24}([0-7]{11})\0.{12}([0-7]{6})\0 ([0x]).{188}\0")
_PAX_TIMESTAMPS = re.compile(rb"(?:[0-9]+ [amc]time=[0-9.]+\n)+\0+")
_BLANK_CHECKSUM_SUM = 8 * ord(" ")


def _match_header(block: bytes) -> re.Match[bytes] | None:
    match = _PLAIN_HEADER.match(block) if len(block) == _BLOCK_BYTES else None
    return match if match and int(match[3], 8) == sum(block) - sum(block[148:156]) + _BLANK_CHECKSUM_SUM else None


class FastTarInfo(tarfile.TarInfo):
    """Of a regular file whose extended header has at most timestamps, only the name and the byte range are read."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        offset = archive.fileobj.tell()
        blocks = archive.fileobj.read(3 * _BLOCK_BYTES)
        match, header_size = _match_header(blocks[:_BLOCK_BYTES]), _BLOCK_BYTES
        if match and match[4] == tarfile.XHDTYPE and _PAX_TIMESTAMPS.fullmatch(blocks, _BLOCK_BYTES, 2 * _BLOCK_BYTES):
            match, header_size = _match_header(blocks[2 * _BLOCK_BYTES :]), 3 * _BLOCK_BYTES
        if not match or match[4] != tarfile.REGTYPE or archive.pax_headers:
            archive.fileobj.seek(offset)
            return super().fromtarfile(archive)
        member = cls(match[1].partition(b"\0")[0].decode(archive.encoding, archive.errors))
        member.offset, member.offset_data, member.size = offset, offset + header_size, int(match[2], 8)
        archive.offset = member.offset_data + member.size + -member.size % _BLOCK_BYTES
        return member
