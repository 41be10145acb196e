"""Embeds images in batches, with no labels."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dop_rt.data.decoding import ImageInput
from dop_rt.data.file_scanner import PreloadedImage
from dop_rt.data.loader import ImageBatch
from dop_rt.data.request import ImageRequest, RequestStatus
from dop_rt.runtime.image_embedder import ImageEmbedder, PendingWrite
from dop_rt.runtime.prediction import OVERFLOW_MESSAGE
from dop_rt.utils.iterators import defer_error, prefetch
from dop_rt.utils.transfer import AsyncHostCopy


class EmbeddedBatch(NamedTuple):
    requests: list[ImageRequest]  # in input order
    embeddings: NDArray[np.float32]  # [B, D], with a row for each request that has no `error`


def iter_embedded_batches(
    embedder: ImageEmbedder, images: Iterable[ImageInput | PreloadedImage]
) -> Iterator[EmbeddedBatch]:
    """Yield the first-view embeddings of `images`, lazily and in order.

    On a GPU, the next batch is enqueued before the current one is read. If `images` raises, the earlier batches are
    yielded first.
    """
    runner = embedder.runner

    def enqueue_batch(batch: ImageBatch) -> tuple[list[ImageRequest], AsyncHostCopy, PendingWrite]:
        with runner.activate():
            embeddings, pending_write = embedder.enqueue_batch(batch)
            return batch.requests, AsyncHostCopy(embeddings), pending_write

    with defer_error(map(enqueue_batch, embedder.loader.iter_batches(images, runner.batch_size))) as in_flight:
        for requests, host_copy, pending_write in prefetch(in_flight, depth=1 if runner.is_asynchronous else 0):
            embeddings = host_copy.read()[0].numpy()
            embedder.commit_write(pending_write, in_background=runner.is_asynchronous)
            yield EmbeddedBatch(requests, _drop_overflowed_rows(requests, embeddings))
        embedder.flush_writes()


def _drop_overflowed_rows(requests: list[ImageRequest], embeddings: NDArray[np.float32]) -> NDArray[np.float32]:
    """Fail the requests whose embedding is not finite, and return the other rows."""
    are_finite = np.isfinite(embeddings.sum(1))
    if are_finite.all():
        return embeddings
    embedded = [request for request in requests if request.status is not RequestStatus.FAILED]
    for row in np.flatnonzero(~are_finite):
        embedded[row].fail(OVERFLOW_MESSAGE)
    return embeddings[are_finite]
