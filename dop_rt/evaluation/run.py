"""Run several classifiers on the same examples. Outcomes are stored, so that an interrupted evaluation resumes."""

import json
import time
from collections.abc import Mapping, Sequence
from itertools import batched

from dop_rt import __version__
from dop_rt.classifier import Classifier
from dop_rt.data.csv_escaping import escape_unprintable
from dop_rt.data.source_lookup import find_source
from dop_rt.evaluation.dataset import Example
from dop_rt.evaluation.metrics import Outcome
from dop_rt.runtime.image_embedder import ImageEmbedder
from dop_rt.runtime.prediction import Prediction
from dop_rt.utils.cache import compute_cache_key, get_cache_directory
from dop_rt.utils.kv_store import KeyValueStore
from dop_rt.utils.logging import logger, make_progress_bar

_MAX_STORE_BYTES = 2**28
_BATCHES_PER_CHUNK = 4  # every method classifies one chunk before any starts the next
_TIMED_VIEW_COUNT = 8


def run_methods(
    classifiers: Mapping[str, Classifier], examples: Sequence[Example], fresh: bool = False
) -> dict[str, dict[Example, Outcome]]:
    """Classify `examples` with every classifier. An image that any of them fails on is logged and omitted from all.

    A method's time estimates a run without the other methods: a view from the store is charged as if it were encoded.

    Args:
        classifiers: The classifiers by method name. They share one backbone.
        examples: The images.
        fresh: Whether to ignore the stored outcomes of earlier runs.

    Returns:
        The outcomes of each method, in the order of `examples`.
    """
    store = KeyValueStore(get_cache_directory() / "evals" / "outcomes.sqlite", _MAX_STORE_BYTES)
    runs = {name: _MethodRun(classifier, store) for name, classifier in classifiers.items()}
    if not fresh:
        for run in runs.values():
            run.load_outcomes(examples)
    pending = [example for example in examples if any(example not in run.outcomes for run in runs.values())]
    if done_count := len(examples) - len(pending):
        logger.info("%s images were already done; --fresh reclassifies them", f"{done_count:,}")
    if pending:
        for classifier in classifiers.values():
            classifier.warm_up()

    errors: dict[Example, str] = {}
    chunk_size = _BATCHES_PER_CHUNK * next(iter(classifiers.values())).backbone.runner.batch_size
    with make_progress_bar("images", total=len(pending), unit="image") as progress_bar:
        for chunk in batched(pending, chunk_size):
            for run in runs.values():
                errors |= run.classify_examples(chunk)
            progress_bar.update(len(chunk))
    for example, error in errors.items():
        logger.warning("%s was skipped: %s", escape_unprintable(example.path), error)
    classified = [example for example in examples if example not in errors]
    return {name: {example: run.outcomes[example] for example in classified} for name, run in runs.items()}


class _MethodRun:
    """Collects one classifier's outcomes, and keeps them in `store`."""

    def __init__(self, classifier: Classifier, store: KeyValueStore) -> None:
        self.outcomes: dict[Example, Outcome] = {}
        self._classifier, self._store = classifier, store
        key = compute_cache_key(__version__, Outcome._fields, classifier.key, classifier.adaptation.key)
        self._key_suffix = bytes.fromhex(key)
        self._view_ms: dict[ImageEmbedder, float] = {}

    def load_outcomes(self, examples: Sequence[Example]) -> None:
        """Add the stored outcomes of the `examples` whose files are unchanged."""
        examples_by_key = {key: example for example in examples if (key := self._compute_store_key(example))}
        for key, value in self._store.get(list(examples_by_key)).items():
            self.outcomes[examples_by_key[key]] = Outcome(*json.loads(value))

    def classify_examples(self, examples: Sequence[Example]) -> dict[Example, str]:
        """Add and store the outcomes that `examples` lack. Return the error of each image that fails."""
        # The keys are computed first, so a file that changes meanwhile is not stored under its new stamp.
        keys = {example: self._compute_store_key(example) for example in examples if example not in self.outcomes}
        predictions, elapsed_ms = self._time_predictions([example.path for example in keys])
        errors, entries = {}, {}
        for (example, key), prediction in zip(keys.items(), predictions, strict=True):
            if prediction.error:
                errors[example] = prediction.error
                continue
            self.outcomes[example] = Outcome(
                top_labels=[label for label, _ in prediction.top],
                score=prediction.score,
                view_count=prediction.views,
                is_escalated=prediction.backbone != self._classifier.backbone.name,
                elapsed_ms=elapsed_ms / len(keys),
                runner_up_scores=[round(score, 6) for _, score in prediction.top[1:]],
                cosine=round(prediction.cosine, 6),
                style=prediction.style,
                backbone=prediction.backbone,
            )
            if key:
                entries[key] = json.dumps(self.outcomes[example]).encode()
        self._store.put(entries)
        return errors

    def _compute_store_key(self, example: Example) -> bytes | None:
        change_stamp = find_source(example.path).compute_change_stamp()
        return change_stamp + self._key_suffix if change_stamp else None

    def _time_predictions(self, paths: Sequence[str]) -> tuple[list[Prediction], float]:
        """Return the predictions, and the milliseconds that they would take if no view came from the store."""
        initial_hit_counts = {embedder: embedder.cache_hit_count for embedder in self._classifier.pipeline.embedders}
        start_time = time.perf_counter()
        predictions = list(self._classifier.classify_many(paths))
        elapsed_ms = 1000 * (time.perf_counter() - start_time)
        for embedder, initial_hit_count in initial_hit_counts.items():
            if hit_count := embedder.cache_hit_count - initial_hit_count:
                if embedder not in self._view_ms:
                    self._view_ms[embedder] = _measure_view_ms(embedder)
                elapsed_ms += hit_count * self._view_ms[embedder]
        return predictions, elapsed_ms


def _measure_view_ms(embedder: ImageEmbedder) -> float:
    """Return the image encoder's time for one view, in milliseconds."""
    batch = embedder.make_blank_batch(_TIMED_VIEW_COUNT)
    start_time = time.perf_counter()
    with embedder.runner.activate(synchronize=True):
        embedder.embed_batch(batch)
    return 1000 * (time.perf_counter() - start_time) / _TIMED_VIEW_COUNT
