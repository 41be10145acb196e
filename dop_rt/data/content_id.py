"""The content id, which identifies an image by its bytes, whatever its path.

It is stored in results files, corrections files and sort journals, so its format must not change.
"""

import os
import re
from contextlib import suppress

from dop_rt.data.locations import is_local_file_path
from dop_rt.data.sources import ImageSource
from dop_rt.errors import ImageError
from dop_rt.utils.files import hash_file

CONTENT_ID_PATTERN = re.compile(r"sha256:[0-9a-f]{24}")


def format_content_id(sha256: str) -> str:
    """Return the content id of a file, given its hexadecimal SHA-256 digest."""
    return "sha256:" + sha256[:24]


def compute_content_id(file: str | os.PathLike[str]) -> str:
    """Read `file` and return its content id."""
    return format_content_id(hash_file(file).hex())


def compute_source_content_id(source: ImageSource) -> str:
    """Read `source` and return its content id. Raise `OSError` or `ImageError` if it cannot be read."""
    with source.open() as stream:
        return format_content_id(hash_file(stream).hex())


def try_compute_content_id(file: str | os.PathLike[str]) -> str | None:
    """Return the content id of `file`, or None unless it is a readable regular file, member of a shard, or URL."""
    with suppress(OSError, ImageError):
        if os.path.isfile(file):
            return compute_content_id(file)
        if not is_local_file_path(os.fspath(file)):
            from dop_rt.data.source_lookup import find_source  # deferred: it imports the decoders

            return compute_source_content_id(find_source(os.fspath(file)))
    return None
