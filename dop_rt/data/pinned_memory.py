"""Pinned host memory for decoded images, so that a batch is uploaded to a GPU in one or two copies."""

import math
import threading
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from dop_rt.data.decoding import DecodedImage, Pixels

_BLOCK_BYTES = 2**25


class PinnedImage(DecodedImage):
    """An image whose pixels are stored in `block`, starting at byte `offset`."""

    def __init__(self, pixels: Pixels, block: Tensor, offset: int) -> None:
        super().__init__(pixels)
        self.block = block
        self.offset = offset


class PinnedMemoryPool:
    """A bump allocator over pinned blocks. torch reuses a block once its images are freed and its copies are done."""

    def __init__(self, device: torch.device) -> None:
        self._pin_memory = device.type == "cuda"
        self._lock = threading.Lock()
        self._block = torch.empty(0, dtype=torch.uint8)
        self._block_array = self._block.numpy()
        self._used_bytes = 0

    def pin_image(self, image: DecodedImage) -> PinnedImage:
        """Return a pinned copy of `image`, or `image` itself if it is already pinned."""
        if isinstance(image, PinnedImage):
            return image
        (pinned_image,), _ = self.allocate_images([image.pixels.shape])
        pinned_image.pixels[...] = image.pixels
        return pinned_image

    def allocate_images(self, shapes: Sequence[tuple[int, ...]]) -> tuple[list[PinnedImage], Pixels]:
        """Return uninitialized images of `shapes`, and the contiguous buffer that backs them."""
        *offsets, total_bytes = accumulate(map(math.prod, shapes), initial=0)
        with self._lock:
            if self._used_bytes + total_bytes > len(self._block_array):
                self._block = self._allocate_block(max(total_bytes, _BLOCK_BYTES))
                self._block_array, self._used_bytes = self._block.numpy(), 0
            block, start = self._block, self._used_bytes
            buffer = self._block_array[start : start + total_bytes]
            self._used_bytes += total_bytes
        images = [
            PinnedImage(np.ndarray(shape, np.uint8, buffer, offset), block, start + offset)
            for shape, offset in zip(shapes, offsets, strict=True)
        ]
        return images, buffer

    def _allocate_block(self, byte_count: int) -> Tensor:
        return torch.empty(byte_count, dtype=torch.uint8, pin_memory=self._pin_memory)


def merge_spans(images: Iterable[PinnedImage]) -> tuple[list[Tensor], dict[DecodedImage, int]]:
    """Return the contiguous spans that hold `images`, and each image's byte offset in their concatenation."""
    spans: list[tuple[Tensor, int, int]] = []
    offsets: dict[DecodedImage, int] = {}
    total_bytes = 0
    for image in sorted(images, key=lambda image: (id(image.block), image.offset)):
        is_adjacent = spans and spans[-1][0] is image.block and spans[-1][2] == image.offset
        start = spans.pop()[1] if is_adjacent else image.offset
        spans.append((image.block, start, image.offset + image.pixels.size))
        offsets[image] = total_bytes
        total_bytes += image.pixels.size
    return [block[start:stop] for block, start, stop in spans], offsets
