"""Locate the file of each image on the page, and make its thumbnail."""

import base64
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from dop_rt.data.content_id import compute_source_content_id, try_compute_content_id
from dop_rt.data.decoding import decode_image
from dop_rt.data.locations import get_containing_file, is_local_file_path
from dop_rt.data.shards.member_stamp import MemberStamp
from dop_rt.data.sort_history import SortHistory
from dop_rt.data.source_lookup import find_source
from dop_rt.data.sources import ImageSource
from dop_rt.errors import ImageError
from dop_rt.results import ResultsReader
from dop_rt.results.fingerprints import is_stamp_current
from dop_rt.results.formats import Row
from dop_rt.utils.cpu import get_cpu_count
from dop_rt.utils.files import StatKey
from dop_rt.utils.logging import logger, make_progress_bar

_MAX_THUMBNAIL_SIZE = 384  # pixels, on the longer side


class ImageFile(NamedTuple):
    """The image of one row."""

    path: Path | str  # the absolute path that the row names; a str for a member of a shard or a URL
    location: Path | None  # the file that has the row's content: `path`, or a sorted file; None if there is no file
    content_id: str | None  # the row's, or else that of `location`
    thumbnail: str | None  # base64-encoded WebP; None if the image cannot be read


def _locate_image(row: Row, path: Path, history: SortHistory) -> tuple[Path | None, str | None]:
    """Return `ImageFile.location` and `ImageFile.content_id`. Other content at `path` is a different image."""
    content_id = row.get("content")
    with suppress(OSError):
        if content_id and is_stamp_current(row.get("stamp", ""), StatKey.from_stat(path.stat())):
            return path, content_id
    current_id = try_compute_content_id(path)
    if current_id and content_id in (None, current_id):
        return path, current_id
    if sorted_file := history.find_sorted_file(str(path), content_id):
        return Path(sorted_file), content_id or try_compute_content_id(sorted_file)
    return None, content_id


def make_thumbnail(image_file: Path | ImageSource) -> str | None:
    """Return a base64-encoded WebP thumbnail, or None if the image cannot be read."""
    try:
        image = Image.fromarray(decode_image(image_file, _MAX_THUMBNAIL_SIZE // 2).pixels)
    except (ImageError, OSError):
        return None
    image.thumbnail((_MAX_THUMBNAIL_SIZE, _MAX_THUMBNAIL_SIZE))
    buffer = BytesIO()
    image.save(buffer, "WEBP", quality=65, method=2)
    return base64.b64encode(buffer.getvalue()).decode()


def _load_member(row: Row, path: str, history: SortHistory) -> ImageFile:
    """Load an image from a shard or a URL, or else from its sorted copy."""
    content_id, source = row.get("content"), find_source(path)
    with suppress(OSError, ImageError):
        if content_id in (None, current_id := compute_source_content_id(source)):
            return ImageFile(path, None, current_id, make_thumbnail(source))
    sorted_file = history.find_sorted_file(path, content_id)
    return ImageFile(path, None, content_id, make_thumbnail(Path(sorted_file)) if sorted_file else None)


def _load_image_file(history: SortHistory, row: Row, file: str) -> ImageFile:
    if not is_local_file_path(file):
        return _load_member(row, file, history)
    location, content_id = _locate_image(row, Path(file), history)
    return ImageFile(Path(file), location, content_id, make_thumbnail(location) if location else None)


def _get_read_order(row: Row, file: str) -> tuple[str, int]:
    """Return a sort key by which each shard is listed once, and is read from front to back."""
    stamp = MemberStamp.parse(str(row.get("stamp")))
    return get_containing_file(file), stamp.image_index if stamp else 0


def load_image_files(results: ResultsReader, rows: Sequence[Row], history: SortHistory) -> list[ImageFile]:
    """Return the image of each of `rows`, and log a warning if any cannot be read."""
    files = list(map(results.path_resolver.resolve_file, rows))
    order = sorted(range(len(rows)), key=lambda index: _get_read_order(rows[index], files[index]))
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        pending_files = pool.map(lambda index: _load_image_file(history, rows[index], files[index]), order)
        loaded = dict(zip(order, make_progress_bar("thumbnails", pending_files, len(rows), "image"), strict=True))
    image_files = [loaded[index] for index in range(len(rows))]
    if unreadable_paths := [image_file.path for image_file in image_files if not image_file.thumbnail]:
        logger.warning(
            "%d images cannot be read or have changed, such as %r; classify again, or set --root if they have moved",
            len(unreadable_paths),
            str(unreadable_paths[0]),
        )
    return image_files
