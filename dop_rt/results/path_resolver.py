"""Resolve a result row to the current location of its image."""

import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from dop_rt.data.content_id import compute_content_id
from dop_rt.data.locations import is_url, split_member_path
from dop_rt.results.formats import Row
from dop_rt.results.migration import list_path_variants


class PathResolver:
    """Locates images, also after they or the results file have been moved. Directory lookups are cached.

    Args:
        results_path: The current path of the results file.
        original_directory: The directory that contained the results file when it was written, if known.
        root: The directory against which relative paths are resolved (`--root`). It overrides the rows' `file`.
    """

    def __init__(self, results_path: Path, original_directory: str = "", root: Path | None = None) -> None:
        self._results_directory, self._results_name = os.path.split(os.path.realpath(results_path))
        # Empty unless the results file has been moved or copied.
        self._original_directory = original_directory if original_directory != self._results_directory else ""
        self._root = os.path.realpath(root) if root else None
        self._search_directories = list(dict.fromkeys([os.getcwd(), self._results_directory]))
        self._resolve_directory = lru_cache(4096)(self._resolve_directory_uncached)
        self._resolve_shard = lru_cache(4096)(self._resolve_shard_uncached)
        self._is_directory = lru_cache(4096)(os.path.isdir)
        self._find_relocated_directory = lru_cache(4096)(self._find_relocated_directory_uncached)

    def canonicalize(self, file: str) -> str:
        """Return the absolute path of `file` with links resolved in its directory. A link to a file stays distinct.

        A member of a shard gets the canonical path of its shard. A URL is returned unchanged.
        """
        directory, separator, name = file.replace(os.altsep or os.sep, os.sep).rpartition(os.sep)
        return self._resolve_directory(directory + separator) + name

    def resolve_file(self, row: Row) -> str:
        """Return the absolute path of the image of `row`, or its last known path if it cannot be found."""
        path, file = row["path"], row.get("file")
        if is_url(path):
            return path
        if parts := split_member_path(file or path):
            shard, member = parts
            return f"{self._resolve_shard(path.removesuffix('/' + member), file and shard)}/{member}"
        if self._root and not os.path.isabs(path):
            return self._search(path, [self._root])
        if not file:
            return self._search(path, self._search_directories)
        directory, separator, name = file.rpartition(os.sep)
        directory += separator
        directory_exists = self._is_directory(directory)
        if self._original_directory and not (directory_exists and os.path.isabs(path)):
            relocated_directory = self._find_relocated_directory(directory)
            if relocated_directory:
                return os.path.join(relocated_directory, name)
        if directory_exists:
            return file
        # The directory may be on an unmounted volume, so only identical content proves that the image has moved.
        for search_directory in self._search_directories:
            candidate = os.path.join(search_directory, path)
            with suppress(OSError):
                if os.path.isfile(candidate) and (
                    row.get("error") or compute_content_id(candidate) == row.get("content")
                ):
                    return self.canonicalize(candidate)
        return file

    def _resolve_directory_uncached(self, directory: str) -> str:
        if is_url(directory):
            return directory
        if parts := split_member_path(directory + "name"):
            shard, _ = parts
            return self.canonicalize(shard) + directory[len(shard) :]
        return os.path.join(os.path.realpath(directory), "")

    def _resolve_shard_uncached(self, path: str, file: str | None) -> str:
        """A shard has no `content`, so it is found as the file of an error row is. Its members are verified on use."""
        return self.resolve_file({"path": path, "file": file, "error": True})

    def _find_relocated_directory_uncached(self, old_directory: str) -> str | None:
        """Return the new path of `old_directory` if it was moved or copied together with the results file."""
        with suppress(OSError, ValueError):
            relative_path = os.path.relpath(old_directory, self._original_directory)
            new_directory = os.path.normpath(os.path.join(self._results_directory, relative_path))
            if not os.path.isdir(old_directory):
                parent_moved = not relative_path.startswith(os.pardir) and not os.path.isdir(self._original_directory)
                return new_directory if parent_moved or os.path.isdir(new_directory) else None
            # Both directories exist. The new one is a copy if they have a visible entry in common.
            for name in os.listdir(new_directory):
                if name != self._results_name and not name.startswith(".") and os.path.lexists(old_directory + name):
                    return new_directory
        return None

    def _search(self, path: str, directories: list[str]) -> str:
        """Return `path` under the first of `directories` that contains it, or else under the first one."""
        variants = list_path_variants(path)
        candidates = [os.path.join(directory, variant) for directory in directories for variant in variants]
        return self.canonicalize(next(filter(os.path.lexists, candidates), candidates[0]))
