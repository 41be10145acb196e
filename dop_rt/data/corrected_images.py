"""Find the image of each correction, after it may have been renamed, moved or deleted."""

import glob
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePath

from dop_rt.data.content_id_cache import ContentIdCache
from dop_rt.data.corrections import Correction
from dop_rt.data.file_scanner import IMAGE_EXTENSIONS, is_hidden
from dop_rt.data.locations import is_local_file_path, is_missing
from dop_rt.data.sort_history import SortHistory


class CorrectedImageFinder:
    """Searches for images by content, near the paths that they had.

    Args:
        corrections_directory: The absolute path of the directory that contains the corrections file.
        history: Locates the images that `sort` has moved.
    """

    def __init__(self, corrections_directory: Path, history: SortHistory) -> None:
        self._base_directories = (str(corrections_directory), os.getcwd())
        self._history = history
        self._content_ids = ContentIdCache()
        self._list_nearby_directories = cache(self._list_nearby_directories_uncached)
        self._index_directory = cache(self._index_directory_uncached)

    def find_image(self, correction: Correction) -> str | None:
        """Return the path of a file with the image of `correction`, or None."""
        content_id = correction.content_id
        if not content_id:
            return None if is_missing(correction.path) else correction.path
        if self._content_ids.get_content_id(correction.path) == content_id:
            return correction.path
        if sorted_file := self._history.find_sorted_file(correction.path, content_id):
            return sorted_file
        if not is_local_file_path(correction.path):
            return None
        directory, name = os.path.split(correction.path)
        for nearby_directory in self._list_nearby_directories(directory):
            if self._content_ids.get_content_id(path := os.path.join(nearby_directory, name)) == content_id:
                return path
        return self._index_directory(directory).get(content_id)

    def _list_nearby_directories_uncached(self, directory: str) -> list[str]:
        return list(dict.fromkeys(self._iter_nearby_directories(PurePath(directory))))

    def _iter_nearby_directories(self, directory: PurePath) -> Iterator[str]:
        """Yield the directories into which a file from `directory` is likely to have moved under the same name."""
        yield from _list_subdirectories(directory)
        yield str(directory.parent)
        for ancestor in directory.parents:
            tail = directory.relative_to(ancestor)
            # The whole project was moved, or else one directory was renamed, or the file went to a sibling.
            yield from (os.path.join(base_directory, tail) for base_directory in self._base_directories)
            if ancestor == directory.parent or (
                os.path.isdir(ancestor) and not os.path.isdir(ancestor / tail.parts[0])
            ):
                yield from (os.path.join(sibling, *tail.parts[1:]) for sibling in _list_subdirectories(ancestor))

    def _index_directory_uncached(self, directory: str) -> dict[str | None, str]:
        return {self._content_ids.get_content_id(path): path for path in list_directory_images(directory)}


def list_directory_images(directory: str) -> list[str]:
    """Return the visible files in `directory` that have an image extension, or nothing if it cannot be read."""
    with suppress(OSError):
        names = (name for name in os.listdir(directory) if name.lower().endswith(IMAGE_EXTENSIONS))
        return [os.path.join(directory, name) for name in sorted(names) if not is_hidden(name)]
    return []


def _list_subdirectories(directory: PurePath) -> list[str]:
    return sorted(glob.glob(os.path.join(glob.escape(str(directory)), "*", "")))
