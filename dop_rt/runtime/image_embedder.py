"""Image embeddings from the store where it has them, and from the encoder otherwise."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dop_rt.config import AugmentationConfig, Settings
from dop_rt.data.decoding import ImageInput
from dop_rt.data.embedding_store import EmbeddingStore
from dop_rt.data.file_scanner import PreloadedImage
from dop_rt.data.loader import ImageBatch, ImageLoader
from dop_rt.data.preprocess import Preprocessor
from dop_rt.data.request import ImageRequest, RequestStatus
from dop_rt.runtime.backbone import Backbone
from dop_rt.utils.kv_store import KeyValueStore
from dop_rt.utils.transfer import AsyncHostCopy, copy_to_device, make_index

BLANK_IMAGE = np.zeros((8, 8, 3), np.uint8)
_FIRST_VIEW = range(1)
_MIN_BACKGROUND_WRITE_SIZE = 64  # a smaller write takes less time than handing it to a thread


class PendingWrite(NamedTuple):
    """New entries for the store, whose embeddings may still be on their way to the host."""

    keys: list[bytes | None]  # for each row of `embeddings`; None is not stored
    embeddings: AsyncHostCopy | None
    stamps: dict[bytes, bytes]


class ImageEmbedder:
    """Embeds images with one backbone. Call the methods that return device tensors inside `runner.activate()`.

    Attributes:
        cache_hit_count: The number of views that came from the store.
    """

    def __init__(self, backbone: Backbone, settings: Settings, entries: KeyValueStore | None) -> None:
        self.backbone = backbone
        self.runner = backbone.runner
        self.encoders = self.runner.get_encoders(settings.is_baseline)
        self.cache_hit_count = 0
        self._write_executor = ThreadPoolExecutor(1, "dop-rt-store")
        self._background_write: Future[None] | None = None
        augmentation = settings.extract(AugmentationConfig)
        self._store = EmbeddingStore(entries, self.encoders.selection.image_key, augmentation) if entries else None
        memory_pool = self.runner.memory_pool
        preprocessor = Preprocessor(backbone.preprocess, augmentation, renders_on_host=not memory_pool)
        self.loader = ImageLoader(
            preprocessor, self._store, backbone.decode_thread_count, memory_pool, backbone.decode_workers
        )

    def iter_embeddings(
        self, images: Iterable[ImageInput | PreloadedImage]
    ) -> Iterator[tuple[ImageRequest, Tensor | None]]:
        """Yield each image's request with its embedding [D] on the host, or with None if the request failed."""
        for batch in self.loader.iter_batches(images, self.runner.batch_size):
            with self.runner.activate():
                embeddings = iter(self.embed_batch(batch).cpu())
            yield from ((request, None if request.error else next(embeddings)) for request in batch.requests)

    def make_blank_batch(self, image_count: int) -> ImageBatch:
        """Return a batch of black images, for warming up and timing."""
        return self.loader.load_batch([self.loader.create_request(BLANK_IMAGE) for _ in range(image_count)])

    def embed_batch(self, batch: ImageBatch) -> Tensor:
        """Return and store the first-view embeddings [B, D] of the requests that have not failed."""
        embeddings, pending_write = self.enqueue_batch(batch)
        self.commit_write(pending_write)
        return embeddings

    def enqueue_batch(self, batch: ImageBatch, encoded: Tensor | None = None) -> tuple[Tensor, PendingWrite]:
        """Like `embed_batch`, but without synchronizing. The caller passes the write to `commit_write` later.

        Args:
            batch: The loaded images.
            encoded: The embeddings of `batch.views`, if the caller has already computed them.
        """
        requests = [request for request in batch.requests if request.status is not RequestStatus.FAILED]
        decoded = [request for request in requests if request.status is RequestStatus.DECODED]
        if encoded is None and batch.views:
            encoded = self.runner.embed_views(self.encoders, batch.views)
        if encoded is not None and batch.views_per_image > 1:
            encoded, other_views = encoded.unflatten(0, (-1, batch.views_per_image)).tensor_split([1], dim=1)
            for request, view_embeddings in zip(decoded, other_views, strict=True):
                request.view_embeddings = view_embeddings
        embeddings = self._merge([request.cached_embedding for request in requests], encoded, 1)
        pending_write = self._enqueue_write(decoded, _FIRST_VIEW, encoded, EmbeddingStore.collect_new_stamps(requests))
        return embeddings.squeeze(1), pending_write

    def embed_views(self, requests: Sequence[ImageRequest], view_range: range) -> Tensor:
        """Return and store the embeddings [B, len(view_range), D] of augmented views.

        A request whose file has changed since its first view fails.
        """
        cached: list[bytes | None] = [None] * len(requests)
        if self._store:
            keys = [self._store.make_key(request, view_range) for request in requests]
            entries = self._store.entries.get([key for key in keys if key])
            cached = [entries.get(key) if key else None for key in keys]
        uncached = [request for request, value in zip(requests, cached, strict=True) if not value]
        encoded = self._encode_views(uncached, view_range) if uncached else None
        self.commit_write(self._enqueue_write(uncached, view_range, encoded, {}))
        return self._merge(cached, encoded, len(view_range))

    def commit_write(self, write: PendingWrite, in_background: bool = False) -> None:
        """Store the entries of `write`. With `in_background`, a large write completes by the next `flush_writes`."""
        if in_background and len(write.keys) >= _MIN_BACKGROUND_WRITE_SIZE:
            self.flush_writes()  # bounds the backlog to one batch
            self._background_write = self._write_executor.submit(self._write_entries, write)
        else:
            self._write_entries(write)

    def flush_writes(self) -> None:
        if self._background_write:
            self._background_write.result()

    def _write_entries(self, write: PendingWrite) -> None:
        """Wait for the embeddings of `write` and store them, except those that overflowed."""
        entries = write.stamps
        if write.embeddings:
            rows = write.embeddings.read()[0].numpy().reshape(len(write.keys), -1)
            are_finite = np.isfinite(rows).all(1).tolist()
            for key, row, is_finite in zip(write.keys, rows, are_finite, strict=True):
                if key and is_finite:
                    entries[key] = row.tobytes()
        if self._store:
            self._store.entries.put(entries)

    def _encode_views(self, requests: Sequence[ImageRequest], view_range: range) -> Tensor:
        precomputed = [request.view_embeddings for request in requests if request.view_embeddings is not None]
        if len(precomputed) == len(requests) and view_range == range(1, 1 + len(precomputed[0])):
            return torch.cat(precomputed)
        images = map(self.loader.load_image, requests)
        chunks = batched(images, max(1, self.runner.batch_size // len(view_range)))
        view_batches = (self.loader.preprocessor.prepare_views(chunk, view_range) for chunk in chunks)
        return torch.cat([self.runner.embed_views(self.encoders, views) for views in view_batches])

    def _enqueue_write(
        self, requests: Sequence[ImageRequest], view_range: range, encoded: Tensor | None, stamps: dict[bytes, bytes]
    ) -> PendingWrite:
        keys = [self._store.make_key(request, view_range) for request in requests] if self._store else []
        return PendingWrite(keys, AsyncHostCopy(encoded) if encoded is not None and any(keys) else None, stamps)

    def _merge(self, cached: Sequence[bytes | None], encoded: Tensor | None, view_count: int) -> Tensor:
        """Return [B, view_count, D]: the `cached` rows, with `encoded` filling those that are None."""
        shape, device = (view_count, self.backbone.width), self.runner.device
        missing_rows = [row for row, value in enumerate(cached) if not value]
        self.cache_hit_count += view_count * (len(cached) - len(missing_rows))
        if encoded is not None and len(missing_rows) == len(cached):
            return encoded.reshape(-1, *shape)
        zeros = bytes(4 * view_count * self.backbone.width)
        array = np.frombuffer(bytearray().join(value or zeros for value in cached), np.float32)
        embeddings = copy_to_device(torch.from_numpy(array.reshape(len(cached), *shape)), device)
        if encoded is not None:
            embeddings[make_index(missing_rows, device)] = encoded.reshape(-1, *shape)
        return embeddings
