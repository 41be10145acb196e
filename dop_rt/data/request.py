"""The state of one image on its way through the pipeline. Decode workers import this, so it avoids torch."""

import os
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Self

from dop_rt.data.decoding import DecodedImage, ImageInput, decode_image
from dop_rt.data.file_scanner import PreloadedImage
from dop_rt.data.locations import redact_url
from dop_rt.data.source_lookup import find_source
from dop_rt.data.sources import BytesSource, ImageSource
from dop_rt.errors import ImageError
from dop_rt.utils.files import hash_file

if TYPE_CHECKING:
    from torch import Tensor

_MAX_HASHED_BYTES = 2**31  # hashing more would delay the error for a large file that is not an image


class RequestStatus(Enum):
    """A request moves from NEW to CACHED or DECODED, then possibly to PENDING, and ends as FINISHED or FAILED."""

    NEW = auto()
    CACHED = auto()  # the store has the first view's embedding
    DECODED = auto()  # the first view must be encoded
    PENDING = auto()  # the first pass is done, and the image waits in the scheduler for the cascade
    FINISHED = auto()
    FAILED = auto()


def _read_image_cell(cell: dict[str, Any]) -> ImageSource | PreloadedImage:
    """Convert a Hugging Face image cell. As in `datasets`, its `path` is opened only if it has no `bytes`."""
    data, path = cell.get("bytes"), cell.get("path")
    path = path if isinstance(path, str) else None
    if isinstance(data, bytes | bytearray | memoryview):
        return BytesSource(bytes(data), path and redact_url(path))
    if path and data is None:
        return find_source(path)
    return PreloadedImage(None, 'a dict must be an image cell, with "bytes" or "path"; pass row["image"], not the row')


@dataclass(slots=True, eq=False)
class ImageRequest:
    """One image to classify.

    Attributes:
        path: The `path` of its row. None for an image in memory.
        source: Where its encoded bytes can be read. None if it arrived as pixels.
        image: Its pixels, from when they are decoded until the request finishes.
        error: Why the request failed.
        change_stamp: The source's change stamp when the store was consulted.
        is_stamp_stored: Whether the store already maps `change_stamp` to `sha256`.
        sha256: The digest of the encoded bytes, which keys its embeddings in the store.
        cached_embedding: The first view's embedding as float32 bytes, if the store has it.
        view_embeddings: The other views' embeddings [N - 1, D], if they were encoded together with the first.
        view_count: The number of views that its prediction is based on.
        is_escalated: Whether the escalation backbone contributed to its prediction.
    """

    path: str | None = None
    source: ImageSource | None = None
    status: RequestStatus = RequestStatus.NEW
    image: DecodedImage | None = None
    error: str | None = None
    change_stamp: bytes | None = None
    is_stamp_stored: bool = False
    sha256: bytes | None = None
    cached_embedding: bytes | None = None
    view_embeddings: "Tensor | None" = None
    view_count: int = 1
    is_escalated: bool = False

    @classmethod
    def from_input(cls, image: ImageInput | PreloadedImage, view_size: int, copy: bool = True) -> Self:
        """Create a request. Pixels and open files are read now, because the caller may reuse or close them.

        Args:
            image: Anything that `Classifier.classify` accepts.
            view_size: The encoder's input size, which decides how far a large image is downscaled.
            copy: If False, the request may share an array's memory, and the caller must copy it.
        """
        if isinstance(image, str | os.PathLike):
            image = find_source(os.fspath(image))
        elif isinstance(image, dict):
            image = _read_image_cell(image)
        if isinstance(image, ImageSource):
            return cls(image.key, image)
        if isinstance(image, bytes):
            return cls(source=BytesSource(image))
        if isinstance(image, PreloadedImage):
            if isinstance(image.content, str):
                return cls(image.path, status=RequestStatus.FAILED, error=image.content)
            return cls(image.path, image=image.content)
        try:
            return cls(image=decode_image(image, view_size, copy=copy))
        except ImageError as error:
            return cls(status=RequestStatus.FAILED, error=str(error))

    def copy_input(self) -> Self:
        """Return a new request for the same image. Another backbone decodes a source again, at its own scale."""
        return type(self)(self.path, self.source, image=None if self.source else self.image)

    def compute_sha256(self) -> bytes | None:
        """Hash the source. Return None if it has no key, cannot be read or is too large."""
        if self.source and self.source.key is not None and 0 < (self.source.get_size() or 0) < _MAX_HASHED_BYTES:
            with suppress(OSError, ImageError), self.source.open() as stream:
                return hash_file(stream)
        return None

    def decode(self, view_size: int) -> None:
        """Set `image` or fail. If the content no longer matches `sha256`, clear that, so that nothing is stored."""
        if self.image or self.error or not self.source:
            return
        try:
            self.image = decode_image(self.source, view_size)
        except ImageError as error:
            self.fail(str(error))
        if self.sha256:
            is_unchanged = self.change_stamp and self.source.is_unchanged(self.change_stamp)
            if not is_unchanged and self.sha256 != self.compute_sha256():
                self.sha256 = self.change_stamp = None

    def fail(self, error: str) -> None:
        self.status, self.error = RequestStatus.FAILED, error

    def mark_pending(self) -> None:
        if self.status is not RequestStatus.FAILED:
            self.status = RequestStatus.PENDING

    def finish(self) -> None:
        """Release the pixels. A request that failed stays failed."""
        self.image = None
        if self.status is not RequestStatus.FAILED:
            self.status = RequestStatus.FINISHED
