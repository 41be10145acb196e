"""List the image files under a set of paths: lazily, in a stable order, and without duplicates."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from dop_rt.data.decode_errors import translate_decode_errors
from dop_rt.data.decoding import DecodedImage
from dop_rt.data.excluded_directories import SORT_JOURNAL_NAME, is_preview_directory, is_system_directory
from dop_rt.data.locations import SHARD_EXTENSIONS
from dop_rt.data.pillow_adapter import open_image, override_pixel_limit
from dop_rt.data.raw import RAW_EXTENSIONS, has_raw_signature
from dop_rt.data.signatures import JPEG_XL_SIGNATURES, PNG_SIGNATURE, TIFF_SIGNATURES, read_header
from dop_rt.errors import ImageError, TooLargeError

IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".avifs", ".heic", ".heif"),
    *(".hif", ".tif", ".tiff", ".gif", ".bmp", ".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".jxl", *RAW_EXTENSIONS),
)
_IMAGE_AND_SHARD_EXTENSIONS = (*IMAGE_EXTENSIONS, *SHARD_EXTENSIONS)


class PreloadedImage(NamedTuple):
    """An input that needs no decoding, because it is already decoded or has already failed."""

    path: str | None
    content: DecodedImage | str  # the image, or an error message


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


@dataclass
class ImageFileScanner:
    """Lists image files. An instance never yields a file twice, even across calls.

    A file that is passed explicitly is yielded whatever its content. In a directory, a file with an image extension is
    yielded, so that a corrupt image gets an error row; any other file is yielded if it has an image header. Hidden
    entries, system directories, preview directories and the output of `sort` are skipped unless passed explicitly.

    Attributes:
        exclude_patterns: Globs for the files and directories to skip, even if they are passed explicitly. A pattern
            without a slash matches a name. Any other matches the end of the absolute path.
        includes_shards: Whether the tar, zip and Parquet files in a directory are yielded too.
        skipped: The number of skipped entries by extension (".txt"), or under "no extension", "hidden", "excluded",
            "system directory", "preview directory" or "sorted directory". A directory counts as one entry.
    """

    exclude_patterns: Sequence[str] = ()
    includes_shards: bool = False
    skipped: Counter[str] = field(default_factory=Counter)
    # To bound memory, these hold hashes instead of paths, and the files of a directory are not recorded individually.
    _explicit_file_hashes: set[int] = field(default_factory=set)
    _directory_hashes: set[int] = field(default_factory=set)
    _resolve_directory: Callable[[str], str] = field(default_factory=lambda: lru_cache(1024)(os.path.realpath))

    def __call__(self, paths: Iterable[str]) -> Iterator[str | PreloadedImage]:
        """Yield the path of each image, or a `PreloadedImage` with the error for an unreadable entry."""
        for path in paths:
            if self.exclude_patterns and self._is_excluded(path):
                self.skipped["excluded"] += 1
                continue
            if os.path.isdir(path):
                yield from self._walk_directory(path, is_explicit=True)
                continue
            directory, name = os.path.split(path)
            real_directory = self._resolve_directory(directory)
            is_walked = hash(real_directory) in self._directory_hashes and not is_hidden(name)
            if is_walked and os.path.lexists(path) and self._check_entry(Path(path), path):
                continue
            file_hash = hash((real_directory, name))
            if file_hash not in self._explicit_file_hashes:
                self._explicit_file_hashes.add(file_hash)
                yield path

    def _is_excluded(self, path: str) -> bool:
        absolute_path = os.path.abspath(path)
        return any(matches_glob(absolute_path, pattern) for pattern in self.exclude_patterns)

    def _walk_directory(self, directory: str, is_explicit: bool = False) -> Iterator[str | PreloadedImage]:
        real_directory = os.path.realpath(directory)
        if hash(real_directory) in self._directory_hashes:  # a symlink cycle, or a directory that is passed twice
            return
        if not is_explicit and (reason := _get_skip_reason(directory, real_directory)):
            self.skipped[reason] += 1
            return
        self._directory_hashes.add(hash(real_directory))
        try:
            with os.scandir(directory) as listing:
                entries = sorted(listing, key=attrgetter("name"), reverse=True)
        except OSError as error:
            yield PreloadedImage(directory, f"the directory cannot be read: {str(error.strerror).lower()}")
            return
        while entries:
            entry = entries.pop()
            if self._explicit_file_hashes and hash((real_directory, entry.name)) in self._explicit_file_hashes:
                continue
            if is_hidden(entry.name):
                self.skipped["hidden"] += 1
            elif self.exclude_patterns and self._is_excluded(entry.path):
                self.skipped["excluded"] += 1
            elif _is_directory(entry):
                yield from self._walk_directory(entry.path)
            elif result := self._check_entry(entry, entry.path):
                yield result
            else:
                self.skipped[os.path.splitext(entry.name)[1].lower() or "no extension"] += 1

    def _check_entry(self, entry: os.DirEntry[str] | Path, path: str) -> str | PreloadedImage | None:
        """Return what to yield for `entry`, or None to skip it. A file with a known extension is not opened."""
        extensions = _IMAGE_AND_SHARD_EXTENSIONS if self.includes_shards else IMAGE_EXTENSIONS
        has_known_extension = entry.name.lower().endswith(extensions)
        try:
            if entry.is_file():
                return path if has_known_extension or _has_image_header(path) else None
            entry.stat()
        except OSError as error:
            cause = "the link cannot be followed" if os.path.islink(path) else "the file cannot be read"
            return path if has_known_extension else PreloadedImage(path, f"{cause}: {str(error.strerror).lower()}")
        return None  # a pipe or a device, which might block forever


def matches_glob(absolute_path: str, pattern: str) -> bool:
    pattern = os.path.normpath(pattern)
    if os.sep not in pattern:
        return fnmatch(os.path.basename(absolute_path), pattern)
    if pattern.startswith(os.pardir + os.sep):
        pattern = os.path.abspath(pattern)
    return fnmatch(absolute_path, os.path.join("*", pattern))  # `join` leaves an absolute pattern unchanged


def _get_skip_reason(directory: str, real_directory: str) -> str | None:
    """Return the `skipped` key for a subdirectory that must not be scanned, or None."""
    real_parent, real_name = os.path.split(real_directory)
    if is_system_directory(os.path.basename(directory)):
        return "system directory"
    if is_preview_directory(os.path.basename(real_parent), real_name):
        return "preview directory"
    return "sorted directory" if os.path.exists(os.path.join(directory, SORT_JOURNAL_NAME)) else None


def _is_directory(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _has_image_header(path: str) -> bool:
    """Return whether the file's content starts like an image. Raise `OSError` if it cannot be opened."""
    with open(path, "rb") as file:
        header = read_header(file)
        if header.startswith((*TIFF_SIGNATURES, *JPEG_XL_SIGNATURES, PNG_SIGNATURE)) or has_raw_signature(header):
            return True
        try:
            with translate_decode_errors(), override_pixel_limit(), open_image(file, path):
                return True
        except ImageError as error:
            return isinstance(error, TooLargeError)
