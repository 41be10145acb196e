"""Keeps batches in order while their low-margin images are pooled for the cascade."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dop_rt.data.request import ImageRequest
from dop_rt.method.head import TopK
from dop_rt.method.state import BatchState

_MIN_POOL_SIZE = 64  # pending images that repay a run of the cascade on a GPU
_MAX_WAITING_BATCHES = 4


class RankedImages(NamedTuple):
    """Requests with their final top-k labels, on the host."""

    requests: list[ImageRequest]
    top_k: TopK
    example_labels: dict[int, set[str]]  # by row, for the images that duplicate an example


@dataclass
class ScheduledBatch:
    """A batch after its first pass.

    Attributes:
        requests: Every request of the batch, in input order.
        ranked: The results of the FINISHED requests. They stay tensors until the batch is popped, because thousands
            of waiting `Prediction` objects would trigger full garbage collections.
        pending_requests: The requests that wait for the cascade.
        pending_state: Their state on the device, or None if there are none.
        embeddings: If the predictions include them, the first-view embedding of each request that has one.
    """

    requests: list[ImageRequest]
    ranked: list[RankedImages]
    pending_requests: list[ImageRequest]
    pending_state: BatchState | None
    embeddings: Mapping[ImageRequest, NDArray[np.float32]]


class PendingImages(NamedTuple):
    """The input of one run of the cascade."""

    requests: list[ImageRequest]
    states: list[BatchState]  # their concatenation has a row for each request


class Scheduler:
    """Decides when the cascade runs. If `pools_batches` is False, it runs after every batch."""

    def __init__(self, pools_batches: bool) -> None:
        self._max_waiting_batches = _MAX_WAITING_BATCHES if pools_batches else 1
        self._batches = deque[ScheduledBatch]()

    def add_batch(self, batch: ScheduledBatch) -> None:
        self._batches.append(batch)

    def schedule(self, flush: bool = False) -> PendingImages | None:
        """Return all pending images if there are enough, or they have waited long enough, or `flush` is set."""
        requests = [request for batch in self._batches for request in batch.pending_requests]
        if requests and (flush or len(requests) >= _MIN_POOL_SIZE or len(self._batches) >= self._max_waiting_batches):
            return PendingImages(requests, [batch.pending_state for batch in self._batches if batch.pending_state])
        return None

    def update(self, ranked: RankedImages) -> None:
        """Record the cascade's results for the images that `schedule` returned."""
        start = 0
        for batch in self._batches:
            if batch.pending_requests:
                stop = start + len(batch.pending_requests)
                top_k = TopK(*(tensor[start:stop] for tensor in ranked.top_k))
                labels = {row - start: names for row, names in ranked.example_labels.items() if start <= row < stop}
                batch.ranked.append(RankedImages(batch.pending_requests, top_k, labels))
                batch.pending_requests, batch.pending_state = [], None
                start = stop
        for request in ranked.requests:
            request.finish()

    def pop_finished(self) -> Iterator[ScheduledBatch]:
        """Remove and yield the leading batches that have no pending image."""
        while self._batches and not self._batches[0].pending_requests:
            yield self._batches.popleft()
