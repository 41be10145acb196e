"""Batches images, skips those that the store has, and decodes the others on background threads."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from dop_rt.data.decode_workers import DecodeWorkerPool
from dop_rt.data.decoding import DecodedImage, ImageInput
from dop_rt.data.embedding_store import EmbeddingStore
from dop_rt.data.file_scanner import PreloadedImage
from dop_rt.data.pinned_memory import PinnedMemoryPool
from dop_rt.data.preprocess import MapFunction, Preprocessor, ViewBatch
from dop_rt.data.request import ImageRequest, RequestStatus
from dop_rt.utils.iterators import defer_error, prefetch

MAX_CACHED_BATCH_SIZE = 1024  # a batch may exceed the encoder's batch size if the store has its images
_CACHE_PROBE_STRIDE = 32


class ImageBatch(NamedTuple):
    """Requests that are each CACHED, DECODED or FAILED."""

    requests: list[ImageRequest]
    views: ViewBatch | None  # of the DECODED requests
    views_per_image: int = 1


@dataclass(frozen=True)
class ImageLoader:
    """Takes images from their sources to encoder input.

    Attributes:
        store: None disables the embedding cache.
        thread_count: The number of threads that hash, decode and resize.
        memory_pool: Where decoded images are kept if a kernel renders the views.
        decode_workers: Processes that hash and decode large batches for a GPU.
    """

    preprocessor: Preprocessor
    store: EmbeddingStore | None
    thread_count: int
    memory_pool: PinnedMemoryPool | None = None
    decode_workers: DecodeWorkerPool | None = None

    def create_request(self, image: ImageInput | PreloadedImage) -> ImageRequest:
        request = ImageRequest.from_input(image, self.preprocessor.view_size, copy=not self.memory_pool)
        if request.image and self.memory_pool:
            request.image = self.memory_pool.pin_image(request.image)
        return request

    def load_batch(self, requests: list[ImageRequest], views_per_image: int = 1) -> ImageBatch:
        """Load `requests` on the calling thread, with the first `views_per_image` views of each."""
        return self._load(requests, map, views_per_image)

    def iter_batches(
        self, images: Iterable[ImageInput | PreloadedImage], batch_size: int, max_size: int = MAX_CACHED_BATCH_SIZE
    ) -> Iterator[ImageBatch]:
        """Yield batches lazily and in order. If `images` raises, the images before the error are yielded first.

        Args:
            images: The inputs. They are consumed on the calling thread.
            batch_size: The maximum number of uncached images in a batch.
            max_size: The maximum number of images in a batch, if that exceeds `batch_size`.
        """
        depth = 2 if self.decode_workers else 1
        with (
            ThreadPoolExecutor(self.thread_count, "dop-rt-decode") as decode_pool,
            ThreadPoolExecutor(depth, "dop-rt-load") as load_pool,
            defer_error(map(self.create_request, images)) as requests,
        ):
            groups = self._group_requests(requests, batch_size, min(max_size, MAX_CACHED_BATCH_SIZE))
            futures = (load_pool.submit(self._load, group, decode_pool.map) for group in groups)
            for future in prefetch(futures, depth):
                yield future.result()

    def load_image(self, request: ImageRequest) -> DecodedImage:
        """Return the pixels of a request that may have been CACHED. If that fails the request, return a black pixel."""
        expected_sha256 = request.sha256
        self._decode(request)
        if request.sha256 != expected_sha256:
            request.fail("the file changed while it was being classified; run again")
        return request.image or DecodedImage(np.zeros((1, 1, 3), np.uint8))

    def _group_requests(
        self, requests: Iterator[ImageRequest], batch_size: int, max_size: int
    ) -> Iterator[list[ImageRequest]]:
        """Yield groups of at most `batch_size` uncached requests. The lookahead doubles while most are cached."""
        lookahead = batch_size
        while chunk := list(islice(requests, lookahead)):
            if self.store and (lookahead > batch_size or self.store.has_all(chunk[::_CACHE_PROBE_STRIDE])):
                self.store.lookup_by_stamp(chunk)  # otherwise the chunk is one group, and `_load` does this
            next_lookahead = max(batch_size, min(max_size, 2 * lookahead))
            start = uncached_count = 0
            for stop, request in enumerate(chunk, 1):
                uncached_count += request.status is not RequestStatus.CACHED
                if uncached_count == batch_size or stop == len(chunk):
                    yield chunk[start:stop]
                    if uncached_count > lookahead / 8 or uncached_count == batch_size:
                        next_lookahead = batch_size
                    start, uncached_count = stop, 0
            lookahead = next_lookahead

    def _load(self, requests: list[ImageRequest], map_function: MapFunction, views_per_image: int = 1) -> ImageBatch:
        if self.store:
            self.store.lookup_by_stamp(requests)
        if self.store and (unhashed := [request for request in requests if request.source and not request.sha256]):
            self._hash_sources(unhashed, map_function)
            self.store.lookup_by_content(unhashed)
        uncached = [request for request in requests if request.status is RequestStatus.NEW]
        if self.decode_workers:
            self.decode_workers.decode_sources(uncached)
        list(map_function(self._decode, [request for request in uncached if not request.image]))
        images = []
        for request in uncached:
            if request.image:
                request.status = RequestStatus.DECODED
                images.append(request.image)
        views = self.preprocessor.prepare_views(images, range(views_per_image), map_function) if images else None
        return ImageBatch(requests, views, views_per_image)

    def _hash_sources(self, requests: list[ImageRequest], map_function: MapFunction) -> None:
        if self.decode_workers:
            self.decode_workers.hash_sources(requests)
        remaining = [request for request in requests if not request.sha256]
        for request, digest in zip(remaining, map_function(ImageRequest.compute_sha256, remaining), strict=True):
            request.sha256 = digest

    def _decode(self, request: ImageRequest) -> None:
        request.decode(self.preprocessor.view_size)
        if request.image and self.memory_pool:
            request.image = self.memory_pool.pin_image(request.image)
