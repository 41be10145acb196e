"""Repair in memory a file whose pixels are intact, but which Pillow rejects for its metadata or its end marker."""

import re
import struct
import zlib
from collections import Counter
from typing import IO

from dop_rt.data.signatures import PNG_SIGNATURE, read_header

_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_PADDINGS = (b"\x00" * 32, b"\xaa" * 32)  # libjpeg reads a few bytes beyond the data that it decodes
_START_OF_SCAN, _PROGRESSIVE_FRAME = 0xDA, 0xC2
_JPEG_SEGMENT_PATTERN = re.compile(rb"(?s)\xff([\xc0-\xcf\xda-\xfe])(..)")  # a marker and its segment's length
_PNG_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")


def list_repaired_files(stream: IO[bytes]) -> list[bytes]:
    """Return repaired copies of a file that failed to decode, or an empty list if no repair applies.

    The repair is valid only if every copy decodes to the same pixels. Copies differ in their padding, so different
    pixels mean that image data is missing.
    """
    header = read_header(stream)
    if header.startswith(b"\xff\xd8\xff"):
        return _pad_jpeg(stream.read())
    if header.startswith(PNG_SIGNATURE):
        data = stream.read()
        repaired = _remove_png_metadata(data)
        return [repaired] if len(repaired) < len(data) else []
    if header[4:11] == b"ftypavi":  # an item of an unknown type is ignored
        repaired, count = re.subn(rb"(?s)(infe\x02.{7})Exif", rb"\1skip", stream.read(), count=1)
        return [repaired] if count else []
    return []


def _pad_jpeg(data: bytes) -> list[bytes]:
    """Return copies that libjpeg can decode to the last row if only the end marker is missing from `data`."""
    data = data.removesuffix(b"\xff")
    is_progressive = False
    final_coefficient_counts = Counter[int]()  # by component: those whose last bit is in some scan
    position = 0
    while match := _JPEG_SEGMENT_PATTERN.search(data, position):
        marker, position = ord(match[1]), match.end(1) + int.from_bytes(match[2])
        if position > len(data):
            return []
        is_progressive |= marker == _PROGRESSIVE_FRAME
        if marker == _START_OF_SCAN and len(segment := data[match.end() : position]) > 3:
            first_coefficient, last_coefficient, bit_positions = segment[-3:]
            for component in segment[1:-3:2]:
                is_final = bit_positions & 0x0F == 0
                final_coefficient_counts[component] += is_final * (last_coefficient - first_coefficient + 1)
    if not is_progressive:  # an end marker would make libjpeg fill missing rows with grey
        return [data + padding for padding in _JPEG_PADDINGS]
    has_all_scans = set(final_coefficient_counts.values()) == {64}
    return [data + padding + _JPEG_END_MARKER for padding in _JPEG_PADDINGS] if has_all_scans else []


def _remove_png_metadata(data: bytes) -> bytes:
    """Remove the text chunks, which Pillow limits to 1 MB each, and the ancillary chunks with a wrong checksum."""
    parts = [PNG_SIGNATURE]
    position = len(PNG_SIGNATURE)
    while position + 8 <= len(data):
        length, chunk_type = struct.unpack_from(">I4s", data, position)
        if not chunk_type.isalpha():
            break
        chunk = data[position : position + length + 12]
        position += len(chunk)
        is_corrupt_ancillary = chunk_type[:1].islower() and zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:])
        if chunk_type not in _PNG_TEXT_CHUNKS and not is_corrupt_ancillary:
            parts.append(chunk)
    return b"".join([*parts, data[position:]])
