"""Request handling below the HTTP layer: parse, decode, select the classifier, batch, and record metrics."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from pydantic_core import to_json

from dop_rt import __version__
from dop_rt.config import OutputConfig, ServerLimits, Thresholds
from dop_rt.data.decoding import decode_image
from dop_rt.data.file_scanner import PreloadedImage
from dop_rt.errors import BusyError, DopError, ImageError
from dop_rt.runtime.postprocess import select_passing_scores
from dop_rt.runtime.prediction import Prediction
from dop_rt.runtime.text_embedder import embed_texts
from dop_rt.server.batcher import Batcher
from dop_rt.server.embeddings_protocol import format_embedding_response, parse_embedding_request
from dop_rt.server.label_sets import LabelSets
from dop_rt.server.protocol import Parameters, RawRequest, decode_base64, parse_request

_BATCH_SIZE_BUCKETS = [2**exponent for exponent in range(9)]


class Service:
    """Turns raw requests into label scores or embeddings. It is not thread-safe: use it from one event loop.

    Args:
        label_sets: Provides the classifier for a request's labels. `close` closes it.
        limits: The limits on request size, queue length and time.
    """

    def __init__(self, label_sets: LabelSets, limits: ServerLimits) -> None:
        self.label_sets = label_sets
        self.limits = limits
        self._in_flight_count = 0

        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.request_counter = Counter(
            "dop_rt_requests", "Classification and embedding requests, by HTTP status", ["status"], registry=registry
        )
        self._latency_histogram = Histogram("dop_rt_request_seconds", "Latency of accepted requests", registry=registry)
        self._view_counter = Counter("dop_rt_views", "Views encoded", registry=registry)
        Gauge("dop_rt_queue", "Requests in progress", registry=registry).set_function(lambda: self._in_flight_count)
        Gauge("dop_rt_label_sets", "Label sets in memory", registry=registry).set_function(label_sets.__len__)
        batch_size_histogram = Histogram(
            "dop_rt_batch_size", "Images per batch", buckets=_BATCH_SIZE_BUCKETS, registry=registry
        )

        self._backbone = backbone = label_sets.default_classifier.backbone
        self.batcher = Batcher(backbone.runner.batch_size, batch_size_histogram)
        self._decode_pool = ThreadPoolExecutor(backbone.threads, "dop-rt-decode")
        self._text_executor = ThreadPoolExecutor(1, "dop-rt-text")
        self._decoded_image_slots = asyncio.Semaphore(limits.max_queue)  # lists use no more memory than single images

    @contextmanager
    def acquire_queue_slot(self) -> Iterator[None]:
        """Count a request as in flight for the duration of the context, and record its latency.

        Raises:
            BusyError: If `limits.max_queue` requests are already in flight.
        """
        if self._in_flight_count >= self.limits.max_queue:
            raise BusyError(f"{self._in_flight_count} requests are in progress (--max-queue); retry shortly")
        self._in_flight_count += 1
        try:
            with self._latency_histogram.time():
                yield
        finally:
            self._in_flight_count -= 1

    async def classify(self, request: RawRequest) -> bytes:
        """Classify the image or the list of images in `request`. Cancellation drops the work that has not started.

        Returns:
            A JSON body. For one image, {"label", "score"} objects by descending score, or an empty list if no label
            passes the thresholds. For a list, one such result for each image, or {"error"} if it cannot be read.

        Raises:
            DopError: If the request or its single image is invalid, the server is busy, or classification fails.
        """
        images, parameters = await self._run_in_decode_pool(parse_request, request, self.limits)
        thresholds = self.label_sets.get_thresholds(parameters.candidate_labels, parameters.min_score)
        if not isinstance(images, list):
            return to_json(await self._classify_image(images, parameters, thresholds))

        async def classify_entry(index: int) -> Any:
            try:
                return await self._classify_image(images[index], parameters, thresholds)
            except ImageError as error:
                return {"error": str(error)}

        entries = await self._map_concurrently(classify_entry, len(images))
        return await self._run_in_decode_pool(to_json, entries)

    async def embed(self, request: RawRequest) -> bytes:
        """Return the JSON body that answers an embedding request. Cancellation drops the work that has not started.

        Raises:
            DopError: If the request or any of its inputs is invalid.
        """
        classifier, model = self.label_sets.default_classifier, self._backbone.name
        parsed = await self._run_in_decode_pool(
            parse_embedding_request, request, self.limits, model, self._backbone.width
        )

        async def embed_image(index: int) -> Any:
            async with self._decoded_image_slots:
                try:
                    image = await self._run_in_decode_pool(self._decode_image, parsed.input[index])
                except ImageError as error:
                    raise type(error)(f"image {index}: {error}") from None
                return await asyncio.wrap_future(self.batcher.submit(classifier.embed, image))

        embeddings: Any
        if parsed.modality == "image":
            embeddings, token_count = await self._map_concurrently(embed_image, len(parsed.input)), 0
            self._view_counter.inc(len(embeddings))
        else:
            future = self._text_executor.submit(embed_texts, parsed.input, classifier.pipeline.embedder)
            embeddings, token_count = await asyncio.wrap_future(future)
        return await self._run_in_decode_pool(format_embedding_response, parsed, embeddings, model, token_count)

    def get_info(self) -> dict[str, Any]:
        """Return the response body of `GET /info`."""
        label_sets, classifier = self.label_sets, self.label_sets.default_classifier
        return {
            "version": __version__,
            "backbone": classifier.backbone.name,
            "escalate": classifier.escalation_backbone.name if classifier.escalation_backbone else None,
            "engine": str(classifier.engine_selection),
            "labels": [label.name for label in label_sets.config.labels],
            "settings": asdict(label_sets.config.settings),
            "thresholds": label_sets.thresholds,
            "limits": asdict(self.limits),
        }

    def close(self) -> None:
        """Shut down the decoding, text encoding and batching threads."""
        self._decode_pool.shutdown()
        self._text_executor.shutdown(cancel_futures=True)
        self.label_sets.close()
        self.batcher.close(self.limits.timeout)

    async def _run_in_decode_pool[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.wrap_future(self._decode_pool.submit(function, *arguments))

    async def _map_concurrently[Result](self, function: Callable[[int], Awaitable[Result]], count: int) -> list[Result]:
        """Await `function` for each index below `count`, and cancel the other calls if one raises.

        At most one batch of calls is in progress, so that another request never waits for the whole list.
        """
        slots = asyncio.Semaphore(self._backbone.runner.batch_size)

        async def call_in_slot(index: int) -> Result:
            async with slots:
                return await function(index)

        tasks = [asyncio.create_task(call_in_slot(index)) for index in range(count)]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _classify_image(
        self, file: bytes | str, parameters: Parameters, thresholds: Thresholds
    ) -> list[dict[str, Any]]:
        async with self._decoded_image_slots:
            # Decode first, so that an invalid image does not trigger the preparation of a label set.
            image = await self._run_in_decode_pool(self._decode_image, file)
            classifier = await self.label_sets.get_classifier(
                parameters.candidate_labels, parameters.hypothesis_template, bool(parameters.multi_label)
            )
            prediction = await asyncio.wrap_future(self.batcher.submit(classifier.classify_batch, image))
        if prediction.error:
            raise DopError(prediction.error)
        self._view_counter.inc(prediction.views)
        return self._select_scores(prediction, parameters, thresholds)

    def _select_scores(
        self, prediction: Prediction, parameters: Parameters, thresholds: Thresholds
    ) -> list[dict[str, Any]]:
        passing_scores = select_passing_scores(prediction, thresholds)
        scores = passing_scores if parameters.multi_label or not passing_scores else prediction.top
        top_k = parameters.top_k or (None if parameters.candidate_labels else OutputConfig.top_k)
        return [score._asdict() for score in scores[:top_k]]

    def _decode_image(self, file: bytes | str) -> PreloadedImage:
        """Decode an image file, which may be in base64."""
        data = decode_base64(file) if isinstance(file, str) else file
        max_pixels = 1e6 * self.limits.max_megapixels
        return PreloadedImage(None, decode_image(data, self._backbone.preprocess.size, max_pixels))
