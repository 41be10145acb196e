"""Where encoded images come from. The pipeline reads every source through one interface."""

import os
import stat
from dataclasses import dataclass
from io import BytesIO
from typing import Any, BinaryIO

from dop_rt.errors import ImageError
from dop_rt.utils.files import StatKey


class ImageSource:
    """An encoded image that can be read repeatedly, such as a file or an archive member.

    A source must be picklable, because decode workers receive it.

    Attributes:
        key: The `path` of the image's row. A source whose key is None bypasses the embedding store.
    """

    key: str | None

    def open(self) -> BinaryIO:
        """Return a seekable stream of the encoded image, positioned at its start.

        Raises:
            OSError, ImageError: The source cannot be read.
        """
        raise NotImplementedError

    def get_size(self) -> int | None:
        """Return the encoded size in bytes, or None if the source cannot be read."""
        raise NotImplementedError

    def compute_change_stamp(self) -> bytes | None:
        """Return a value that identifies this source and changes whenever its content does, without reading it.

        Returns None if there is no such value. The content is then hashed on every run.
        """
        return None

    def is_unchanged(self, change_stamp: bytes) -> bool:
        """Return whether the content is known to be what it was when `change_stamp` was computed."""
        return change_stamp == self.compute_change_stamp()

    def prepare_for_worker(self) -> "ImageSource":
        """Return the source to pickle for a decode worker."""
        return self

    def get_sampling_key(self) -> str:
        """Return what a seeded sample ranks this source by. It does not depend on the directory."""
        size = self.get_size()
        return f"{os.path.basename(self.key or '')} {-1 if size is None else size}"

    def get_read_order(self) -> tuple[str, int]:
        """Return a sort key that puts the members of a shard in the order in which they are cheapest to read."""
        return "", 0

    def get_row_fields(self) -> dict[str, Any]:
        """Return the fields that join this image's row to its dataset: `shard`, `member`, `row` and `columns`."""
        return {}


@dataclass(slots=True)
class FileSource(ImageSource):
    """A local file. `key` is its path."""

    key: str

    def open(self) -> BinaryIO:
        if not os.stat(self.key).st_size:  # also a named pipe, which would block in `open`
            raise ImageError("the file is empty")
        return open(self.key, "rb")

    def get_size(self) -> int | None:
        stat_key = self._stat()
        return stat_key.size if stat_key else None

    def compute_change_stamp(self) -> bytes | None:
        stat_key = self._stat()
        return stat_key.to_cache_key(os.path.abspath(self.key)) if stat_key else None

    def _stat(self) -> StatKey | None:
        try:
            status = os.stat(self.key)
        except (OSError, ValueError):  # `open` reports the cause
            return None
        return StatKey.from_stat(status) if stat.S_ISREG(status.st_mode) else None


@dataclass(slots=True)
class BytesSource(ImageSource):
    """An encoded image in memory."""

    data: bytes
    key: str | None = None

    def open(self) -> BinaryIO:
        if not self.data:
            raise ImageError("the file is empty")
        return BytesIO(self.data)

    def get_size(self) -> int:
        return len(self.data)
