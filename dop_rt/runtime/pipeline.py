"""The inference loop: loaded batches in, predictions out."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from dop_rt.data.loader import ImageBatch
from dop_rt.data.request import ImageRequest, RequestStatus
from dop_rt.method.cascade import StageKind
from dop_rt.method.head import ClassificationHead, FirstPassOutput, TopK
from dop_rt.method.state import BatchState
from dop_rt.runtime.embedding_sampler import EmbeddingSampler
from dop_rt.runtime.image_embedder import ImageEmbedder, PendingWrite
from dop_rt.runtime.postprocess import Postprocessor
from dop_rt.runtime.prediction import Prediction
from dop_rt.runtime.refiner import Refiner
from dop_rt.runtime.scheduler import PendingImages, RankedImages, ScheduledBatch, Scheduler
from dop_rt.utils.iterators import defer_error, prefetch
from dop_rt.utils.transfer import AsyncHostCopy, make_index


class _InFlightBatch(NamedTuple):
    """A batch whose first pass has been enqueued on the device, but may not have finished."""

    requests: list[ImageRequest]
    embedded_requests: list[ImageRequest]  # those that had not failed, one for each row of `state`
    state: BatchState
    host_copy: AsyncHostCopy | None  # of `is_pending` and the top-k; None if every image is pending
    pending_write: PendingWrite
    embeddings: AsyncHostCopy | None  # None unless the predictions include them


@dataclass
class Pipeline:
    """Classifies images with one backbone, one label set and one method. Threads may share it.

    Attributes:
        example_labels: The labels of each row of `head.example_embeddings`.
        returns_embeddings: Whether each prediction has its image's first-view embedding.
    """

    embedder: ImageEmbedder
    head: ClassificationHead
    refiner: Refiner
    postprocessor: Postprocessor
    example_labels: Sequence[tuple[str, ...]] = ()
    returns_embeddings: bool = False
    _single_image_count: int = 0

    @property
    def embedders(self) -> list[ImageEmbedder]:
        """The backbone's embedder, followed by the escalation backbone's if there is one."""
        return [self.embedder, self.refiner.escalation.embedder] if self.refiner.escalation else [self.embedder]

    def run(self, batches: Iterable[ImageBatch], sampler: EmbeddingSampler | None = None) -> Iterator[list[Prediction]]:
        """Yield the predictions of each batch, lazily and in order.

        On a GPU, the next batch is enqueued before the current one is read, so the host and the device overlap.
        If `batches` raises, the earlier batches are yielded first. `sampler` receives the first-view embeddings.
        """
        overlaps, postprocess = self.embedder.runner.is_asynchronous, self._build_predictions
        scheduler = Scheduler(pools_batches=overlaps)
        with defer_error(self._enqueue_first_pass(batch, sampler) for batch in batches) as in_flight:
            for batch in prefetch(in_flight, depth=1 if overlaps else 0):
                scheduler.add_batch(self._read_first_pass(batch))
                yield from map(postprocess, scheduler.pop_finished())
                if pending := scheduler.schedule():
                    scheduler.update(self._run_cascade(pending))
                if not overlaps:  # a GPU is idle after the cascade, so it gets its next batch first
                    yield from map(postprocess, scheduler.pop_finished())
            if pending := scheduler.schedule(flush=True):
                scheduler.update(self._run_cascade(pending))
            self.embedder.flush_writes()
            yield from map(postprocess, scheduler.pop_finished())

    def run_batch(self, requests: list[ImageRequest]) -> list[Prediction]:
        """Load and classify one batch on the calling thread."""
        (predictions,) = self.run([self.embedder.loader.load_batch(requests, self._count_initial_views(len(requests)))])
        return predictions

    def _build_predictions(self, batch: ScheduledBatch) -> list[Prediction]:
        predictions = self.postprocessor.build_predictions(batch)
        if not batch.embeddings:
            return predictions
        return [  # a copy, so that one prediction does not keep the whole batch in memory
            prediction if prediction.error else replace(prediction, embedding=batch.embeddings[request].copy())
            for request, prediction in zip(batch.requests, predictions, strict=True)
        ]

    def _count_initial_views(self, image_count: int) -> int:
        """Without early exit every image needs every view, so on a GPU a small batch encodes them in one call."""
        runner, stages = self.embedder.runner, self.refiner.stages
        if not runner.is_asynchronous or not stages or self.refiner.escalation:
            return 1
        needs_all_views = stages[0].kind is StageKind.AGGREGATE_VIEWS and stages[0].margin == math.inf
        fits_one_call = stages[0].view_count * image_count <= runner.batch_size
        return stages[0].view_count if needs_all_views and fits_one_call else 1

    def _enqueue_first_pass(self, batch: ImageBatch, sampler: EmbeddingSampler | None) -> _InFlightBatch:
        """Enqueue the encoder and the head, without synchronizing."""
        embedded = [request for request in batch.requests if request.status is not RequestStatus.FAILED]
        has_early_exit = self.head.pending_margin < math.inf
        with self.embedder.runner.activate():
            output = self._run_single_image_graph(batch) if has_early_exit else None
            embeddings, pending_write = self.embedder.enqueue_batch(batch, output.embeddings if output else None)
            if sampler:
                sampler.add(embeddings)
            host_embeddings = AsyncHostCopy(embeddings) if self.returns_embeddings else None
            style_indices = self._draw_random_styles(embedded)
            if not has_early_exit:
                state = self.head.compute_state(embeddings, style_indices)
                return _InFlightBatch(batch.requests, embedded, state, None, pending_write, host_embeddings)
            output = output or self.head(embeddings, style_indices)
            host_copy = AsyncHostCopy(output.is_pending, *output.top_k)
            return _InFlightBatch(batch.requests, embedded, output.state, host_copy, pending_write, host_embeddings)

    def _run_single_image_graph(self, batch: ImageBatch) -> FirstPassOutput | None:
        """The first single image runs without a graph: only a second one suggests that a capture will be repaid."""
        if len(batch.requests) > 1 or not batch.views or not self.head.settings.selection:
            return None
        self._single_image_count += 1
        if self._single_image_count == 1:
            return None
        return self.embedder.runner.run_single_image_graph(self.embedder.encoders, batch.views, self.head)

    def _draw_random_styles(self, requests: Sequence[ImageRequest]) -> Tensor | None:
        """With `selection` off, return a style index for each image that depends only on the seed and its pixels."""
        settings = self.head.settings
        if settings.selection or not settings.styles:
            return None
        images = map(self.embedder.loader.load_image, requests)
        draws = [random.Random(f"style {settings.seed} {image.digest}").random() for image in images]
        return make_index([int(draw * settings.styles) for draw in draws], self.embedder.runner.device)

    def _read_first_pass(self, batch: _InFlightBatch) -> ScheduledBatch:
        """Wait for the device, and mark each embedded request as FINISHED or PENDING."""
        embedded = batch.embedded_requests
        ranked, pending_rows = [], list(range(len(embedded)))
        if batch.host_copy:
            is_pending, *top_k = batch.host_copy.read()
            pending_rows, final_rows = is_pending.nonzero().flatten().tolist(), (~is_pending).nonzero().flatten()
            finished = [embedded[row] for row in final_rows.tolist()]
            ranked.append(RankedImages(finished, TopK(*(tensor[final_rows] for tensor in top_k)), {}))
            for request in finished:
                request.finish()
        self.embedder.commit_write(batch.pending_write, in_background=self.embedder.runner.is_asynchronous)
        embeddings = dict(zip(embedded, batch.embeddings.read()[0].numpy(), strict=True)) if batch.embeddings else {}
        if not pending_rows:
            return ScheduledBatch(batch.requests, ranked, [], None, embeddings)
        pending_requests = [embedded[row] for row in pending_rows]
        for request in pending_requests:
            request.mark_pending()
        with self.embedder.runner.activate():
            pending_state = batch.state.select_rows(pending_rows)
        return ScheduledBatch(batch.requests, ranked, pending_requests, pending_state, embeddings)

    def _run_cascade(self, pending: PendingImages) -> RankedImages:
        head = self.head
        with self.embedder.runner.activate():
            state = BatchState.concatenate(pending.states)
            scores = head.compute_scores(state._replace(logits=self.refiner.refine_logits(pending.requests, state)))
            example_labels = self._find_example_labels(state.views[:, 0])
            label_count = head.top_k_count
            if head.output.multi_label:
                label_count = max(label_count, int(head.count_passing_labels(scores).max()))
            top_k = TopK(*AsyncHostCopy(*head.select_top_k(state, scores, label_count)).read())
        return RankedImages(pending.requests, top_k, example_labels)

    def _find_example_labels(self, embeddings: Tensor) -> dict[int, set[str]]:
        labels_by_row: dict[int, set[str]] = {}
        if self.example_labels:
            for row, example_index in self.head.match_examples(embeddings).cpu().nonzero().tolist():
                labels_by_row.setdefault(row, set()).update(self.example_labels[example_index])
        return labels_by_row
