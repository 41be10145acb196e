"""List the inputs under a command's paths: image files and shards, on a local disk or at URLs. No shard is opened."""

import glob
import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from dop_rt.data.excluded_directories import is_system_directory
from dop_rt.data.file_scanner import IMAGE_EXTENSIONS, ImageFileScanner, PreloadedImage, is_hidden
from dop_rt.data.locations import (
    expand_pattern,
    has_shard_extension,
    is_url,
    redact_url,
    split_member_path,
    strip_query,
)
from dop_rt.data.shards.buffered_source import FailedSource, RemoteImage
from dop_rt.data.shards.shard import Shard, is_excluded
from dop_rt.data.shards.storage import StoredFile, get_file_system, translate_read_errors
from dop_rt.data.sources import ImageSource
from dop_rt.errors import ImageError

ScannedImage = str | PreloadedImage | ImageSource
ScannedInput = ScannedImage | Shard


def expand_paths(paths: Iterable[str]) -> Iterator[str]:
    """Expand the ranges and the local globs in `paths`, and turn a `file://` URL into a path."""
    return chain.from_iterable(expand_pattern(path.removeprefix("file://")) for path in paths)


@dataclass
class InputScanner:
    """Extends `ImageFileScanner` with shards and URLs. An instance never yields an input twice.

    Attributes:
        exclude_patterns: Globs for the files, directories and archive members to skip.
        image_column: The Parquet column with the images.
        files: The scanner of local paths. Its `skipped` also counts remote files.
        remote_directories: The URLs of the directories that have been listed completely, without credentials.
    """

    exclude_patterns: Sequence[str] = ()
    image_column: str | None = None
    remote_directories: set[str] = field(default_factory=set)
    _url_hashes: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.files = ImageFileScanner(self.exclude_patterns, includes_shards=True)

    def scan_path(self, path: str) -> Iterator[ScannedInput]:
        """Yield the inputs under `path`, which `expand_paths` returned. A member's path is yielded as it is."""
        if is_url(path):
            yield from self._scan_url(path)
            return
        for file in self.files([path]):
            if isinstance(file, str) and has_shard_extension(file):
                try:
                    yield Shard(
                        file, StoredFile.from_path(file), self.image_column, self.exclude_patterns, file == path
                    )
                except ImageError as error:
                    yield FailedSource(file, str(error), {"shard": file})
            else:
                yield file

    def _scan_url(self, url: str) -> Iterator[ScannedInput]:
        path = redact_url(url)
        try:
            if split_member_path(url) and not glob.has_magic(url):
                yield from [url] if self._is_new(path) else []
                return
            with translate_read_errors():
                root, info_by_url = _list_url(url)
            if not info_by_url:
                raise ImageError("no file matches the URL; check it")
        except ImageError as error:
            if self._is_new(path):
                yield FailedSource(path, str(error), {"shard": path} if has_shard_extension(path) else None)
            return
        if root == url.rstrip("/"):
            self.remote_directories.add(path.rstrip("/"))
        for file_url, info in sorted(info_by_url.items()):
            if reason := self._get_skip_reason(root, file_url, is_explicit=file_url == url):
                self.files.skipped[reason] += 1
            elif self._is_new(redact_url(file_url)):
                yield self._make_remote_input(file_url, info, is_explicit=root != url.rstrip("/"))

    def _make_remote_input(self, url: str, info: dict[str, Any], is_explicit: bool) -> ScannedInput:
        path = redact_url(url)
        try:
            file = StoredFile.from_info(url, info)
        except ImageError as error:
            return FailedSource(path, str(error))
        if has_shard_extension(path):
            return Shard(path, file, self.image_column, self.exclude_patterns, is_explicit)
        return RemoteImage(file)

    def _get_skip_reason(self, root: str, url: str, is_explicit: bool) -> str | None:
        relative_path = strip_query(url).removeprefix(root).lstrip("/")
        if is_excluded(redact_url(root), relative_path, self.exclude_patterns):
            return "excluded"
        if is_explicit:
            return None
        if any(is_hidden(part) or is_system_directory(part) for part in relative_path.split("/")):
            return "hidden"
        if relative_path.lower().endswith(IMAGE_EXTENSIONS) or has_shard_extension(relative_path):
            return None
        return posixpath.splitext(relative_path)[1].lower() or "no extension"

    def _is_new(self, path: str) -> bool:
        is_new = hash(path) not in self._url_hashes
        self._url_hashes.add(hash(path))
        return is_new


def _list_url(url: str) -> tuple[str, dict[str, dict[str, Any]]]:
    """Return the URL of the directory that a file, directory or glob is listed from, and the files' `info` by URL."""
    file_system, path = get_file_system(url)
    url_without_query = strip_query(url)
    if glob.has_magic(url_without_query.partition("://")[2].partition("/")[2]):  # an IPv6 host has brackets
        root = url
        while glob.has_magic(root):
            root = root.rpartition("/")[0]
        listing = file_system.glob(path, detail=True)
    elif (info := file_system.info(path))["type"] == "directory":
        root, listing = url.rstrip("/"), file_system.find(path, detail=True)
    else:
        return url_without_query.rpartition("/")[0], {url: info}
    prefix = url.rstrip("/").removesuffix(path.rstrip("/"))  # the protocol, and the host if the path lacks it
    info_by_name = {name: info for name, info in listing.items() if info["type"] == "file" and not name.endswith("/")}
    # The links of an HTTP index page have no size.
    return root, {
        prefix + name: file_system.info(name) if info.get("size") is None else info
        for name, info in info_by_name.items()
    }


def expand_shards(inputs: Iterable[ScannedInput]) -> Iterator[ScannedImage]:
    """Yield `inputs`, with each shard replaced by its images."""
    for item in inputs:
        if isinstance(item, Shard):
            yield from item.iter_images()
        else:
            yield item


def iter_images(
    paths: Iterable[str], exclude_patterns: Sequence[str] = (), image_column: str | None = None
) -> Iterator[ScannedImage]:
    """Yield a classifier's input for each image under `paths`, lazily. One that is unreadable gives an error row."""
    scanner = InputScanner(exclude_patterns, image_column)
    return expand_shards(chain.from_iterable(map(scanner.scan_path, expand_paths(paths))))


def is_collection(path: str) -> bool:
    """Return whether `path` names a directory, a shard, a pattern or a URL, and not one local image or member."""
    if os.path.isdir(path) or has_shard_extension(strip_query(path)):
        return True
    return not split_member_path(path) if is_url(path) else next(expand_paths([path])) != path


def may_contain_shards(paths: Iterable[str]) -> bool:
    """Return whether a scan of `paths` may yield a shard or a member, judging only by local file names."""
    for path in expand_paths(paths):
        names = chain.from_iterable(file_names for _, _, file_names in os.walk(path))
        if is_url(path) or split_member_path(path) or any(map(has_shard_extension, chain([path], names))):
            return True
    return False
