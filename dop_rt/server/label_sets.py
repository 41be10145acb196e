"""An LRU cache with a classifier for each label set that clients use. New ones are built on a separate thread."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

from dop_rt.classifier import Classifier
from dop_rt.config import ClassifierConfig, OutputConfig, ServerLimits, Thresholds
from dop_rt.config.thresholds import parse_min_score
from dop_rt.data.labels import validate_labels
from dop_rt.errors import BusyError, UsageError
from dop_rt.runtime.backbone import Backbone
from dop_rt.runtime.builder import ClassifierState
from dop_rt.runtime.label_embeddings import TextEmbeddingCache
from dop_rt.utils.kv_store import KeyValueStore

MAX_PENDING_LABEL_SETS = 16
_STORE_BYTES = 2**26
_PLACEHOLDER_LABELS = ("cat", "dog")


class _LabelSetKey(NamedTuple):
    label_names: tuple[str, ...] | None  # None for the server's labels
    template: str
    multi_label: bool


class LabelSets:
    """Use it from one event loop. Clients' label sets are never written to disk, which they could otherwise fill.

    Args:
        config: The server's classifier. Its `labels` may be empty, and its `output` is ignored.
        limits: Bounds the number of labels and of cached label sets.
        backbones: The backbone and the escalation backbone, if they are already loaded.
        **thresholds: `min_score` and `min_cosine`, if they were given. A request may replace `min_score`, so the
            classifiers do not apply it.
    """

    def __init__(
        self,
        config: ClassifierConfig,
        limits: ServerLimits,
        backbones: tuple[Backbone, Backbone | None] | None = None,
        **thresholds: Any,
    ) -> None:
        self.config, self.thresholds = replace(config, store=False), thresholds
        self._limits = limits
        self._waiter_counts: Counter[_LabelSetKey] = Counter()
        self._classifiers: OrderedDict[_LabelSetKey, Future[Classifier]] = OrderedDict()
        self._text_store = KeyValueStore(None, _STORE_BYTES)
        self._executor = ThreadPoolExecutor(1, "dop-rt-prepare")
        self._default_key = _LabelSetKey(None, config.settings.template, False)
        # Even without labels, the encoders must load, or fail, before the first request.
        startup_key = self._default_key._replace(label_names=None if config.labels else _PLACEHOLDER_LABELS)
        # With this store, each template refits the corrections without encoding their neighbours again.
        self._state = ClassifierState(embedding_store=KeyValueStore(None, _STORE_BYTES))
        self.default_classifier = Classifier.from_config(self._make_config(startup_key), None, backbones, self._state)
        self.default_classifier.warm_up()

    def __len__(self) -> int:
        return len(self._classifiers)

    async def get_classifier(
        self, label_names: Sequence[str] | None, template: str | None, multi_label: bool = False
    ) -> Classifier:
        """Return the classifier for a request. A queued build is dropped when its last waiter is cancelled.

        Raises:
            UsageError: The labels or the template are invalid.
            BusyError: Too many label sets are waiting to be built.
        """
        if label_names is None and not self.config.labels:
            raise UsageError("give parameters.candidate_labels, or start the server with --labels")
        names = None if label_names is None else tuple(label_names)
        key = _LabelSetKey(names, template or self.config.settings.template, multi_label)
        if key == self._default_key:
            return self.default_classifier
        future = self._classifiers.get(key)
        if future is None or (future.done() and future.exception()):
            future = self._classifiers[key] = self._submit_build(key)
        self._classifiers.move_to_end(key)
        if len(self._classifiers) > self._limits.label_sets:
            self._evict(protected_key=key)
        if future.done():
            return future.result()
        self._waiter_counts[key] += 1
        try:
            return await asyncio.shield(asyncio.wrap_future(future))
        finally:
            self._waiter_counts -= Counter([key])
            if key not in self._waiter_counts and future.cancel():
                del self._classifiers[key]

    def get_thresholds(self, label_names: Sequence[str] | None, min_score: object) -> Thresholds:
        """Return the server's score thresholds, overridden by a request's `min_score`.

        Raises:
            UsageError: `min_score` names a label that is not among the request's, or else the server's, labels.
        """
        request_thresholds = Thresholds(parse_min_score(min_score, 0.0))
        if request_thresholds.label_min_scores and (label_names or self.config.labels):
            labels = self.config.labels if label_names is None else validate_labels(label_names, 1)
            request_thresholds.validate_labels([label.name for label in labels])
        return Thresholds(parse_min_score(min_score, parse_min_score(self.thresholds.get("min_score"), 0.0)))

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _evict(self, protected_key: _LabelSetKey) -> None:
        """Drop failed builds first, then the least recently used."""
        finished_keys = [key for key, future in self._classifiers.items() if future.done() and key != protected_key]
        finished_keys.sort(key=lambda key: self._classifiers[key].exception() is None)
        for key in finished_keys[: len(self._classifiers) - self._limits.label_sets]:
            del self._classifiers[key]

    def _submit_build(self, key: _LabelSetKey) -> Future[Classifier]:
        label_count, max_labels = len(key.label_names or ()), self._limits.max_labels
        if label_count > max_labels:
            raise UsageError(f"there are {label_count:,} labels and this server's limit is {max_labels:,}")
        config = self._make_config(key)
        if sum(not future.done() for future in self._classifiers.values()) >= MAX_PENDING_LABEL_SETS:
            raise BusyError("too many new label sets are being prepared; try again shortly")
        return self._executor.submit(self._build_classifier, config, key)

    def _make_config(self, key: _LabelSetKey) -> ClassifierConfig:
        config = self.config
        min_count = 1 if key.multi_label else 2
        labels = config.labels if key.label_names is None else validate_labels(key.label_names, min_count)
        return replace(
            config,
            labels=labels,
            settings=replace(config.settings, template=key.template),
            output=OutputConfig(len(labels), key.multi_label, **self.thresholds | {"min_score": 0.0}),
            escalation_model=None if key.multi_label else config.escalation_model,
            # The corrections were made under the server's labels, so a client's labels are not adapted to their images.
            examples=config.examples if key.label_names is None else None,
        )

    def _build_classifier(self, config: ClassifierConfig, key: _LabelSetKey) -> Classifier:
        default = self.default_classifier
        state = replace(
            self._state, text_cache=TextEmbeddingCache(self._text_store), examples=default.adaptation.examples
        )
        backbones = (default.backbone, None if key.multi_label else default.escalation_backbone)
        return Classifier.from_config(config, backbones=backbones, state=state)
