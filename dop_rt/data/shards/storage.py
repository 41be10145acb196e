"""One version of a file on a local disk or at an fsspec URL, and reads of its byte ranges."""

import hashlib
import io
import os
import stat
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, BinaryIO, Self, cast

from dop_rt.data.locations import is_url, redact_text, redact_url
from dop_rt.errors import ImageError, format_error
from dop_rt.utils.files import StatKey

# The entries of fsspec's `info` that change with the content, most reliable first.
_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "Last-Modified", "last_modified", "mtime", "created")
_LOCAL_BUFFER_BYTES = 2**11  # the default buffer would read most of a member along with its header
_BLOCK_BYTES = 2**22
_READ_AHEAD_BLOCK_COUNT = 4
_MIN_SEQUENTIAL_READ_COUNT = 3  # fewer reads in a row are random access, which fetches only its own bytes
_FAILURE_BACKOFF_SECONDS = 10  # fsspec has already retried, so the next reads of the file fail without waiting


class ReadError(ImageError):
    """The storage failed, so another attempt may succeed."""


@contextmanager
def translate_read_errors() -> Iterator[None]:
    """Convert any exception in the block to an `ImageError` that names the cause and holds no credentials."""
    try:
        yield
    except ImageError:
        raise
    except Exception as error:  # each fsspec backend has its own exception types
        if isinstance(error, FileNotFoundError) and not error.__cause__:
            cause = "no such file or directory"
        else:
            reason = (error.__cause__ or error) if isinstance(error, FileNotFoundError) else error
            is_system_error = isinstance(reason, OSError) and reason.errno and reason.strerror
            text = str(reason.strerror).lower() if isinstance(reason, OSError) and is_system_error else str(reason)
            cause = format_error(Exception(redact_text(text) or type(reason).__name__))
        raise ReadError(f"the file cannot be read: {cause}") from None


def get_file_system(url: str) -> tuple[Any, str]:
    """Return fsspec's file system for `url`, and the path in it. Listings are not cached, so versions are current."""
    import fsspec

    return fsspec.url_to_fs(url, use_listings_cache=False)


@dataclass(frozen=True, eq=False)
class StoredFile:
    """One version of a file.

    Attributes:
        location: Its absolute path, or its URL, which may hold credentials.
        size: In bytes.
        version: Changes with the content. Empty if the storage reports nothing that does.
        cache_key: Identifies the location and the version, or None if the version cannot be relied on.
    """

    location: str = field(repr=False)
    size: int
    version: str
    cache_key: bytes | None

    @classmethod
    def from_path(cls, path: str) -> Self:
        """Look up the local file or the URL `path` without opening it. Raise `ImageError` if that fails."""
        with translate_read_errors():
            if is_url(path):
                file_system, inner_path = get_file_system(path)
                return cls.from_info(path, file_system.info(inner_path))
            status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise ImageError("it is not a regular file")
        directory, name = os.path.split(path)
        location, stat_key = os.path.join(os.path.realpath(directory), name), StatKey.from_stat(status)
        return cls(location, stat_key.size, _format_local_version(status), stat_key.to_cache_key(location))

    @classmethod
    def from_info(cls, url: str, info: dict[str, Any]) -> Self:
        """Describe the file at `url` by fsspec's `info` of it."""
        if info.get("size") is None:
            raise ImageError("the server does not report the file's size; download the file")
        tag = next(filter(None, map(info.get, _VERSION_FIELDS)), None)
        if tag is None:
            return cls(url, info["size"], "", None)
        version = f"{info['size']} {tag}".replace('"', "")  # an ETag's quotes depend on the request
        cache_key = hashlib.blake2b(os.fsencode(f"{redact_url(url)} {version}"), digest_size=16).digest()
        return cls(url, info["size"], version, cache_key)

    @cached_property
    def is_remote(self) -> bool:
        return is_url(self.location)

    def open(self, reads_ahead: bool = True) -> BinaryIO:
        """Return a seekable stream. With `reads_ahead`, sequential remote reads are downloaded in the background."""
        if self.is_remote:
            return cast(BinaryIO, _RemoteStream(_RemoteReader(self, reads_ahead), self.size))
        with translate_read_errors():
            return open(self.location, "rb", _LOCAL_BUFFER_BYTES)

    def read_range(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`, or fewer at the end of the file. Raise `ReadError` on failure."""
        if self.is_remote:
            return _get_shared_reader(self).read_range(offset, size)
        with translate_read_errors(), open(self.location, "rb", _LOCAL_BUFFER_BYTES) as stream:
            stream.seek(offset)
            data = stream.read(size)
            self._check_version(os.fstat(stream.fileno()))
        return data

    def check_unchanged(self) -> None:
        """Raise `ReadError` if a local file now has another version."""
        if not self.is_remote:
            with translate_read_errors():
                self._check_version(os.stat(self.location))

    def _check_version(self, status: os.stat_result) -> None:
        if _format_local_version(status) != self.version:
            raise ReadError("the shard changed while it was being read; run again")


def _format_local_version(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class _RemoteReader:
    """Reads ranges of a remote file, with a bounded window of blocks around sequential reads. Threads may share it."""

    def __init__(self, file: StoredFile, reads_ahead: bool) -> None:
        self._file = file
        self._reads_ahead = reads_ahead
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(_READ_AHEAD_BLOCK_COUNT, "dop-rt-download")
        self._thread_state = threading.local()
        self._blocks: dict[int, Future[bytes]] = {}
        self._previous_end = 0
        self._sequential_read_count = 0
        self._failure: tuple[float, str] | None = None

    def read_range(self, offset: int, size: int) -> bytes:
        end = min(offset + size, self._file.size)
        if offset >= end:
            return b""
        if self._failure and time.monotonic() < self._failure[0] + _FAILURE_BACKOFF_SECONDS:
            raise ReadError(self._failure[1])
        try:
            blocks = self._schedule_blocks(offset, end)
            if not blocks:
                return self._download(offset, end)
            return b"".join(block.result()[max(0, offset - start) : end - start] for start, block in blocks)
        except ReadError as error:
            with self._lock:
                self._failure, self._blocks = (time.monotonic(), str(error)), {}
            raise

    def _schedule_blocks(self, offset: int, end: int) -> list[tuple[int, Future[bytes]]]:
        """Return the offset and the content of each block that covers the range, or nothing for random access."""
        starts = range(offset - offset % _BLOCK_BYTES, end, _BLOCK_BYTES)
        with self._lock:
            is_sequential = abs(offset - self._previous_end) < _BLOCK_BYTES
            self._sequential_read_count = self._sequential_read_count + 1 if is_sequential else 1
            self._previous_end = end
            if self._reads_ahead and self._sequential_read_count >= _MIN_SEQUENTIAL_READ_COUNT:
                window_end = min(end + _READ_AHEAD_BLOCK_COUNT * _BLOCK_BYTES, self._file.size)
                window = range(starts[0] - _BLOCK_BYTES, window_end, _BLOCK_BYTES)  # threads read slightly out of order
                self._blocks = {start: block for start, block in self._blocks.items() if start in window}
                for start in window[1:]:
                    if start not in self._blocks:
                        block_end = min(start + _BLOCK_BYTES, self._file.size)
                        self._blocks[start] = self._executor.submit(self._download, start, block_end)
            return [(start, self._blocks[start]) for start in starts] if self._blocks.keys() >= set(starts) else []

    def _download(self, offset: int, end: int) -> bytes:
        with translate_read_errors():
            if not hasattr(self._thread_state, "stream"):
                file_system, path = get_file_system(self._file.location)
                self._thread_state.stream = file_system.open(path, "rb", cache_type="none")
            stream = self._thread_state.stream
            stream.seek(offset)
            data = stream.read(end - offset)
        if len(data) != end - offset:
            raise ReadError("the file cannot be read: the download ended early; run again")
        return data


@lru_cache(2)  # a sample may refer to thousands of shards, and each reader holds its window
def _get_shared_reader(file: StoredFile) -> _RemoteReader:
    return _RemoteReader(file, reads_ahead=True)


class _RemoteStream(io.RawIOBase):
    """A seekable stream over a `_RemoteReader`, for the libraries that parse shards."""

    def __init__(self, reader: _RemoteReader, size: int) -> None:
        self._reader, self._size, self._position = reader, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._size)[whence] + offset)
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._reader.read_range(self._position, self._size if size < 0 else size)
        self._position += len(data)
        return data
