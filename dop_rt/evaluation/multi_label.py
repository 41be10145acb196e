"""Multi-label metrics. An image that is in several class directories has several labels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dop_rt.classifier import Classifier
from dop_rt.config import Thresholds
from dop_rt.data.csv_escaping import escape_unprintable
from dop_rt.errors import DopError
from dop_rt.evaluation.diagnosis import (
    LabelComparison,
    compute_class_metrics,
    compute_precision_recall,
    count_confusions,
    find_weak_classes,
)
from dop_rt.evaluation.disagreements import TOP_K, Disagreement
from dop_rt.evaluation.selection import ExpectedLabels
from dop_rt.utils.logging import logger, make_progress_bar

_MIN_SCORES = (0.01, 0.05, 0.1, 0.3, 0.5, 0.7, 0.9, 0.95, 0.99, 0.999)


class MultiLabelOutcomes(NamedTuple):
    """One method's results on the images that could be read."""

    scores: NDArray[np.float32]  # [images, labels]
    comparisons: list[LabelComparison]
    disagreements: list[Disagreement]


def classify_multi_label(classifier: Classifier, expected_labels: ExpectedLabels) -> MultiLabelOutcomes:
    """Classify the images of `expected_labels`. An image that cannot be read is logged and skipped.

    Args:
        classifier: A multi-label classifier whose `top_k` covers every label.
        expected_labels: The ground truth.

    Raises:
        DopError: No image can be read.
    """
    predictions = classifier.classify_many([image.path for image in expected_labels])
    progress_bar = make_progress_bar("images", predictions, len(expected_labels), "image")
    score_rows, comparisons, disagreements = [], [], []
    for prediction, labels in zip(progress_bar, expected_labels.values(), strict=True):
        if prediction.error:
            logger.warning("%s was skipped: %s", escape_unprintable(str(prediction.path)), prediction.error)
            continue
        scores, predicted = dict(prediction.top), prediction.labels or ()
        expected = tuple(label for label in scores if label in labels)
        score_rows.append(np.array([scores[name] for name in classifier.labels], np.float32))
        comparisons.append(LabelComparison(expected, predicted))
        if disputed_labels := set(expected) ^ set(predicted):
            confidence = max(abs(scores[label] - (label in expected)) for label in disputed_labels)
            shortened = replace(prediction, top=prediction.top[: max(TOP_K, len(predicted))])
            disagreements.append(Disagreement(confidence, shortened, list(expected)))
    if not comparisons:
        raise DopError("none of the images could be read")
    return MultiLabelOutcomes(np.stack(score_rows), comparisons, disagreements)


def compute_multi_label_metrics(outcomes: MultiLabelOutcomes, min_scores: Mapping[str, float]) -> dict[str, Any]:
    """Compute the micro-averaged precision, recall and F1, the mean average precision, and the diagnosis.

    Args:
        outcomes: The method's outcomes.
        min_scores: The threshold that was applied to each label, in the order of the columns of `outcomes.scores`.

    Returns:
        The metrics under the keys of `dop-rt eval --multi-label --json`.
    """
    scores, comparisons = outcomes.scores, outcomes.comparisons
    is_expected = np.array([[name in expected for name in min_scores] for expected, _ in comparisons])
    per_class = compute_class_metrics(comparisons, list(min_scores))
    for (name, metrics), column, is_positive in zip(per_class.items(), scores.T, is_expected.T, strict=True):
        metrics["average_precision"] = _compute_average_precision(column, is_positive)
        metrics["best_min_score"] = _find_best_min_score(column, is_positive, min_scores[name])
    totals = (sum(metrics[key] for metrics in per_class.values()) for key in ("correct", "predicted", "images"))
    average_precisions = [metrics["average_precision"] for metrics in per_class.values() if metrics["images"]]
    return {
        **{key: value or 0.0 for key, value in compute_precision_recall(*totals).items()},
        "map": float(np.mean(average_precisions or [0])),
        "images": len(comparisons),
        "per_class": per_class,
        "weak_classes": find_weak_classes(per_class),
        "confusions": count_confusions(comparisons),
        "thresholds": [
            {"min_score": min_score, **_apply_threshold(scores, is_expected, min_score)} for min_score in _MIN_SCORES
        ],
    }


def _apply_threshold(scores: NDArray[Any], is_expected: NDArray[np.bool_], min_score: float) -> dict[str, float | None]:
    is_predicted = scores.astype(float) >= Thresholds(min_score).lowest_passing_score
    counts = (int(mask.sum()) for mask in (is_predicted & is_expected, is_predicted, is_expected))
    return compute_precision_recall(*counts)


def _find_best_min_score(scores: NDArray[Any], is_expected: NDArray[np.bool_], min_score: float) -> float | None:
    """Return the threshold with the best F1 for one label. Of equally good ones, return the nearest to `min_score`."""
    if not is_expected.any():
        return None
    candidates: Sequence[float] = sorted({min_score, *_MIN_SCORES}, key=lambda value: (abs(value - min_score), value))
    return max(candidates, key=lambda value: _apply_threshold(scores, is_expected, value)["f1"] or 0)


def _compute_average_precision(scores: NDArray[Any], is_expected: NDArray[np.bool_]) -> float | None:
    """Images with equal scores share the last of their ranks, so the order of the dataset does not matter."""
    if not is_expected.any():
        return None
    keys = -scores[is_expected]
    ranks = np.searchsorted(np.sort(-scores), keys, side="right")
    return float(np.mean(np.searchsorted(np.sort(keys), keys, side="right") / ranks))
