"""Name the file that sorting copies out of a shard or from a URL."""

import os
import posixpath
from contextlib import suppress

from dop_rt.data.decode_errors import translate_decode_errors
from dop_rt.data.file_scanner import IMAGE_EXTENSIONS
from dop_rt.data.locations import sanitize_member_name, split_member_path, strip_query
from dop_rt.data.pillow_adapter import open_image, override_pixel_limit
from dop_rt.data.sort_records import JournalEntry
from dop_rt.data.source_lookup import find_source
from dop_rt.errors import ImageError
from dop_rt.sorting.task import SortTask

_MAX_STEM_BYTES = 200
_EXTENSION_BY_FORMAT = {"JPEG": ".jpg", "MPO": ".jpg", "JPEG2000": ".jp2"}


def choose_file_name(task: SortTask, entries: list[JournalEntry]) -> str:
    """Return a name without directories and with an image extension. `entries` are the image's earlier copies."""
    name = posixpath.basename(sanitize_member_name(task.member or _get_default_name(task.source)))
    stem, extension = posixpath.splitext(name)
    if extension.lower() not in IMAGE_EXTENSIONS:
        stem = name
        extension = os.path.splitext(entries[-1].file_name)[1] if entries else _detect_extension(task.source)
    return os.fsencode(stem)[:_MAX_STEM_BYTES].decode(errors="ignore") + extension


def _get_default_name(source: str) -> str:
    shard, member = split_member_path(source) or ("", strip_query(source))
    shard_stem, shard_extension = posixpath.splitext(posixpath.basename(shard))
    return f"{shard_stem}-{member.replace('/', '-')}" if shard_extension.lower() == ".parquet" else member


def _detect_extension(source: str) -> str:
    with (
        suppress(ImageError),
        translate_decode_errors(),
        override_pixel_limit(),
        open_image(find_source(source).open()) as image,
    ):
        return _EXTENSION_BY_FORMAT.get(str(image.format), f".{str(image.format).lower()}")
    return ""
