"""Decide which originals `--move` must not move."""

import os
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePath

from dop_rt.data.excluded_directories import find_managed_directory
from dop_rt.results import ResultsReader


class MoveProtection:
    """Protects the files that an application manages, and those that a link led to outside the classified paths.

    Args:
        reader: The results.
        root: The directory against which the rows' relative paths are resolved (`--root`).
        row_paths: The `path` of every row.
    """

    def __init__(self, reader: ResultsReader, root: Path | None, row_paths: Collection[str]) -> None:
        metadata = reader.metadata
        base_directories = (root, metadata and metadata.working_folder, os.curdir, reader.path.resolve().parent)
        self._base_directories = list(dict.fromkeys(os.path.realpath(base) for base in base_directories if base))
        self._input_paths = _infer_input_paths(metadata.arguments if metadata else (), row_paths)
        self._resolve_input_paths = cache(self._resolve_input_paths_uncached)
        self._find_reason = cache(self._find_reason_uncached)

    def find_reason(self, source: str, row_path: str) -> str | None:
        """Return why the image at the canonical path `source` must not be moved, or None if it can be."""
        if row_path in self._input_paths and not find_managed_directory(source):
            return None
        return self._find_reason(os.path.dirname(source), os.path.dirname(row_path))

    def _find_reason_uncached(self, directory: str, row_directory: str) -> str | None:
        if managed_directory := find_managed_directory(os.path.join(directory, "image")):
            return f"{managed_directory} belongs to another application"
        if self._is_outside_inputs(directory, row_directory):
            return f"{row_directory} is reached through a link, and is outside the classified directories"
        return None

    def _is_outside_inputs(self, directory: str, row_directory: str) -> bool:
        for base_directory in self._base_directories:
            scanned_directory = os.path.join(base_directory, row_directory)
            if os.path.realpath(scanned_directory) == directory:
                has_link = os.path.normpath(scanned_directory) != directory
                input_paths = self._resolve_input_paths(base_directory)
                return has_link and input_paths.isdisjoint([PurePath(directory), *PurePath(directory).parents])
        # The path no longer leads to the image. If it went through a link, it probably differs from the real path.
        path = PurePath(row_directory)
        names = tuple(name for name in path.parts if name not in (os.pardir, path.anchor))
        return not path.anchor and bool(names) and PurePath(directory).parts[-len(names) :] != names

    def _resolve_input_paths_uncached(self, base_directory: str) -> set[PurePath]:
        return {PurePath(os.path.realpath(os.path.join(base_directory, path))) for path in self._input_paths}


def _infer_input_paths(arguments: Collection[str], row_paths: Collection[str]) -> set[str]:
    """Return the paths that were passed to `classify`: those of its `arguments` that lead to a row, or else a guess."""
    directories = {PurePath(directory) for directory in set(map(os.path.dirname, row_paths))}
    ancestors = directories.union(*(directory.parents for directory in directories))
    positional_arguments = takewhile(lambda argument: not argument.startswith("-"), arguments)
    if input_paths := {path for path in positional_arguments if path in row_paths or PurePath(path) in ancestors}:
        return input_paths
    for directory in directories:
        if not directory.anchor:  # up to its first name: `photos` or `../photos`
            input_paths.add(str(PurePath(*directory.parts[: directory.parts.count(os.pardir) + 1])))
    with suppress(ValueError):  # there is no absolute path, or there are several Windows drives
        input_paths.add(os.path.commonpath([directory for directory in directories if directory.anchor]))
    return input_paths
