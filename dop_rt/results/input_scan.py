"""Scan a run's input paths, and give each input the `path` and the `file` of its row."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from dop_rt.data.csv_escaping import escape_unprintable
from dop_rt.data.file_scanner import PreloadedImage
from dop_rt.data.input_scanner import (
    InputScanner,
    ScannedImage,
    ScannedInput,
    expand_paths,
    expand_shards,
    may_contain_shards,
)
from dop_rt.data.locations import is_url, redact_url
from dop_rt.data.shards.buffered_source import FailedSource
from dop_rt.data.shards.shard import Shard
from dop_rt.errors import DopError
from dop_rt.results.path_resolver import PathResolver

_MAX_LISTED_SKIP_REASONS = 6


def format_skipped(skipped: Counter[str]) -> str:
    """Return the total of `ImageFileScanner.skipped`, and its most common reasons."""
    reasons = [f"{count:,} {reason}" for reason, count in skipped.most_common()]
    if len(reasons) > _MAX_LISTED_SKIP_REASONS:
        reasons[_MAX_LISTED_SKIP_REASONS:] = ["..."]
    return f"{skipped.total():,} skipped ({escape_unprintable(', '.join(reasons))})"


def _get_path(item: ScannedInput) -> str:
    if isinstance(item, str):
        return redact_url(item)
    return str(item.path if isinstance(item, PreloadedImage | Shard) else item.key)


class InputScan:
    """A single lazy pass over the images and shards in a run's input paths.

    Iterating yields `(item, path, file)`: an image or a `Shard`, the path as it was given or scanned, and the absolute
    path. For a URL, both are the URL without credentials.

    Args:
        paths: Image files, directories, shards, URLs and patterns.
        exclude_patterns: Globs for the files, directories and archive members to skip (`--exclude`).
        image_column: The Parquet column with the images (`--image-column`).

    Attributes:
        scanner: The underlying scanner, which counts the files that it skips.
        input_directories: The directories in `paths` so far, both with and without a final symbolic link resolved.
    """

    def __init__(
        self, paths: Iterable[str], exclude_patterns: Sequence[str] = (), image_column: str | None = None
    ) -> None:
        self.scanner = InputScanner(exclude_patterns, image_column)
        self.input_directories: set[str] = set()
        self._items = self._scan(paths)
        self._first_path = ""

    def __iter__(self) -> Iterator[tuple[ScannedInput, str, str]]:
        return self._items

    def iter_images(self) -> Iterator[ScannedImage]:
        """Yield the classifier's inputs, with each shard replaced by its images."""
        return expand_shards(item for item, _, _ in self)

    def has_shards(self, paths: Sequence[str]) -> bool:
        """Return whether rows may come from shards. Call it after `require_images`.

        Args:
            paths: The scan's paths that are known in advance. Standard input is judged by its first path.
        """
        return may_contain_shards([self._first_path, *paths])

    def require_images(self) -> "InputScan":
        """Return `self`, or raise `DopError` if there are no images. Call it before loading a model or overwriting."""
        failures: list[FailedSource] = []
        for entry in self._items:
            item, self._first_path, _ = entry
            if not (isinstance(item, FailedSource) and is_url(item.key)):
                self._items = chain([(failure, failure.key, failure.key) for failure in failures], [entry], self._items)
                return self
            failures.append(item)
        if failures:
            raise DopError(f"{failures[0].key}: {failures[0].error}")
        skipped = f", {format_skipped(self.scanner.files.skipped)}" if self.scanner.files.skipped else ""
        raise DopError(f"no images were found{skipped}; pass image files, shards, or directories that contain them")

    def _scan(self, paths: Iterable[str]) -> Iterator[tuple[ScannedInput, str, str]]:
        canonicalize = PathResolver(Path()).canonicalize
        for input_path in expand_paths(paths):
            canonical_input = canonicalize(input_path.rstrip(os.sep) or input_path)
            real_directory_prefix = ""  # empty if the input path is not a directory
            input_prefix_length = len(os.path.join(input_path, ""))
            if os.path.isdir(input_path):
                real_directory = os.path.realpath(input_path)
                self.input_directories.update((canonical_input, real_directory))
                real_directory_prefix = os.path.join(real_directory, "")
            for item in self.scanner.scan_path(input_path):
                path = _get_path(item)
                if real_directory_prefix:
                    yield item, path, (real_directory_prefix + path[input_prefix_length:]).rstrip(os.sep)
                else:
                    yield item, path, path if is_url(input_path) else canonical_input
