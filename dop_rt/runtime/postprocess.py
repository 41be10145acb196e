"""Turns top-k tensors into predictions, and applies the thresholds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from dop_rt.config import OutputConfig, Thresholds
from dop_rt.data.request import ImageRequest
from dop_rt.runtime.prediction import OVERFLOW_MESSAGE, Prediction, Score
from dop_rt.runtime.scheduler import RankedImages, ScheduledBatch

_make_score = partial(tuple.__new__, Score)  # twice as fast as `Score(label, score)`


def select_passing_scores(prediction: Prediction, thresholds: Thresholds) -> list[Score]:
    """Return the entries of `prediction.top` whose label was predicted and also reaches its threshold."""
    if prediction.labels is None:
        candidates = prediction.top[:1] if prediction.label else ()
    else:
        predicted_labels = set(prediction.labels)
        candidates = tuple(entry for entry in prediction.top if entry.label in predicted_labels)
    return [entry for entry in candidates if thresholds.passes_score(*entry)]


@dataclass(frozen=True)
class Postprocessor:
    """Builds the predictions of one classifier.

    Attributes:
        style_words: The word that each style token started from. Empty if no style is reported.
    """

    output: OutputConfig
    label_names: Sequence[str]
    style_words: Sequence[str]
    backbone_name: str
    escalation_backbone_name: str | None

    def build_predictions(self, batch: ScheduledBatch) -> list[Prediction]:
        """Return a prediction for each request of a finished batch, in input order."""
        predictions: dict[ImageRequest, Prediction] = {}
        for ranked in batch.ranked:
            predictions.update(zip(ranked.requests, self._iter_predictions(ranked), strict=True))
        return [
            Prediction(request.path, error=request.error) if request.error else predictions[request]
            for request in batch.requests
        ]

    def _iter_predictions(self, ranked: RankedImages) -> Iterator[Prediction]:
        output, top_k, get_label_name = self.output, ranked.top_k, self.label_names.__getitem__
        passes_score, passes_cosine = output.thresholds.passes_score, output.thresholds.passes_cosine
        columns = (top_k.style_indices, top_k.label_indices, top_k.scores, top_k.cosines)
        rows = zip(ranked.requests, *(column.tolist() for column in columns), strict=True)
        for row, (request, style_index, label_indices, scores, cosines) in enumerate(rows):
            if not math.isfinite(scores[0]):
                yield Prediction(request.path, error=OVERFLOW_MESSAGE)
                continue
            top = tuple(map(_make_score, zip(map(get_label_name, label_indices), scores, strict=True)))
            # There is a cosine for each label that may pass: all in multi-label mode, and otherwise only the best.
            if row in ranked.example_labels:
                passing = [label for label, _ in top[: len(cosines)] if label in ranked.example_labels[row]]
            else:
                passing = [
                    label
                    for (label, score), cosine in zip(top, cosines, strict=False)
                    if passes_score(label, score) and passes_cosine(cosine)
                ]
            yield Prediction(
                path=request.path,
                label=passing[0] if passing else None,
                score=scores[0],
                cosine=cosines[0],
                top=top[: output.top_k],
                style=self.style_words[style_index] if self.style_words else None,
                views=request.view_count,
                backbone=self.escalation_backbone_name if request.is_escalated else self.backbone_name,
                labels=tuple(passing) if output.multi_label else None,
                sha256=request.sha256.hex() if request.sha256 else None,
            )
