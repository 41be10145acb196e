"""Sources that are expensive to read, and that keep their bytes between hashing, decoding and the cascade."""

import threading
from collections import OrderedDict
from contextlib import suppress
from io import BytesIO
from typing import Any, BinaryIO

from dop_rt.data.locations import redact_url
from dop_rt.data.shards.storage import ReadError, StoredFile, get_file_system, translate_read_errors
from dop_rt.data.sources import BytesSource, ImageSource
from dop_rt.errors import ImageError, TooLargeError
from dop_rt.utils.cache import compute_cache_key

MAX_IMAGE_BYTES = 2**28
"""The limit for one encoded image in a shard or at a URL, because it is read into memory as a whole."""

_MAX_BUFFERED_BYTES = 2**28


def check_image_size(byte_count: int) -> None:
    """Raise `TooLargeError` if `byte_count` exceeds `MAX_IMAGE_BYTES`."""
    if byte_count > MAX_IMAGE_BYTES:
        raise TooLargeError(f"it has more than {MAX_IMAGE_BYTES >> 20} MiB; classify it as a local file")


class _ByteBuffer:
    """The bytes of the live sources, by their `id`. Above `_MAX_BUFFERED_BYTES`, the oldest are evicted."""

    def __init__(self) -> None:
        self.entries = OrderedDict[int, bytes]()
        self._byte_count = 0
        self._lock = threading.RLock()  # a garbage collection can call `discard` inside `put`

    def put(self, key: int, data: bytes) -> None:
        with self._lock:
            self.discard(key)
            while self.entries and self._byte_count + len(data) > _MAX_BUFFERED_BYTES:
                self.discard(next(iter(self.entries), key))
            self.entries[key] = data
            self._byte_count += len(data)

    def discard(self, key: int) -> None:
        with self._lock:
            byte_count = len(self.entries.pop(key, b""))
            self._byte_count -= byte_count


class BufferedSource(ImageSource):
    """Reads its bytes at first use and holds them while it lives, within one budget for all sources.

    Attributes:
        has_read_error: Whether the storage failed. The image's error row must then not count as done.
    """

    key: str
    has_read_error = False
    _buffer = _ByteBuffer()

    def fetch_bytes(self) -> bytes:
        """Read the encoded image from the storage. Raise `ImageError` if that fails."""
        raise NotImplementedError

    def get_held_bytes(self) -> bytes | None:
        return self._buffer.entries.get(id(self))

    def hold_bytes(self, data: bytes) -> None:
        self._buffer.put(id(self), data)

    def read_bytes(self) -> bytes:
        """Return the encoded image. Raise `ImageError` if it cannot be read."""
        if (data := self.get_held_bytes()) is None:
            try:
                data = self.fetch_bytes()
            except ReadError:
                self.has_read_error = True
                raise
            self.hold_bytes(data)
        return data

    def open(self) -> BinaryIO:
        if not (data := self.read_bytes()):
            raise ImageError("the file is empty")
        return BytesIO(data)

    def to_bytes_source(self) -> BytesSource:
        """Return the image for a decode worker, which must not download it again. It is empty if it is unreadable."""
        with suppress(ImageError):
            return BytesSource(self.read_bytes(), self.key)
        return BytesSource(b"", self.key)

    def prepare_for_worker(self) -> ImageSource:
        return self.to_bytes_source()

    def is_unchanged(self, change_stamp: bytes) -> bool:
        return False  # the stamp is from the listing, and a remote file may have been replaced since

    def __del__(self) -> None:
        self._buffer.discard(id(self))


class RemoteImage(BufferedSource):
    """An image file at a URL.

    Attributes:
        stamp: The `stamp` of its row, or "" if its version is unknown.
    """

    def __init__(self, file: StoredFile) -> None:
        self.key = redact_url(file.location)
        self.stamp = f"u{compute_cache_key(file.version)[:16]}-0" if file.version else ""
        self._file = file

    def fetch_bytes(self) -> bytes:
        check_image_size(self._file.size)
        with translate_read_errors():
            file_system, path = get_file_system(self._file.location)
            return file_system.cat_file(path)

    def get_size(self) -> int:
        return self._file.size

    def compute_change_stamp(self) -> bytes | None:
        return self._file.cache_key


class FailedSource(ImageSource):
    """An input that is known to be unreadable. `open` raises its error."""

    key: str

    def __init__(self, key: str, error: str, row_fields: dict[str, Any] | None = None) -> None:
        self.key = key
        self.error = error
        self._row_fields = row_fields or {}

    def open(self) -> BinaryIO:
        raise ImageError(self.error)

    def get_size(self) -> None:
        return None

    def get_row_fields(self) -> dict[str, Any]:
        return self._row_fields
