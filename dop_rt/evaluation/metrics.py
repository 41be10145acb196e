"""Single-label metrics, computed from each image's outcome."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dop_rt.config import Thresholds
from dop_rt.evaluation.dataset import Example
from dop_rt.evaluation.diagnosis import (
    LabelComparison,
    compute_class_metrics,
    count_confusions,
    divide,
    find_weak_classes,
)

_Z_SCORE_95 = 1.959964
_CALIBRATION_BIN_COUNT = 15
_MIN_SCORES = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999)


class Outcome(NamedTuple):
    """One method's result on one image. It is stored as a JSON array, so the order of the fields is fixed."""

    top_labels: list[str]  # best first
    score: float  # of the best label
    view_count: int
    is_escalated: bool
    elapsed_ms: float
    runner_up_scores: Sequence[float] = ()  # of the other `top_labels`
    cosine: float = 0.0
    style: str | None = None
    backbone: str | None = None


Outcomes = Mapping[Example, Outcome]


def compute_wilson_interval(proportion: float, sample_size: float) -> tuple[float, float]:
    """Return the lower and upper bounds of the 95% Wilson score interval."""
    z = _Z_SCORE_95
    half_width = z * math.sqrt(proportion * (1 - proportion) / sample_size + (z / sample_size / 2) ** 2)
    centre = proportion + z**2 / sample_size / 2
    denominator = 1 + z**2 / sample_size
    return max(0.0, (centre - half_width) / denominator), min(1.0, (centre + half_width) / denominator)


def compute_calibration_error(scores: list[float], is_correct: list[bool]) -> float:
    """Return the expected calibration error: the mean gap between confidence and accuracy over equal-width bins."""
    bin_indices = np.minimum(np.multiply(scores, _CALIBRATION_BIN_COUNT).astype(int), _CALIBRATION_BIN_COUNT - 1)
    return float(np.abs(np.bincount(bin_indices, np.subtract(scores, is_correct))).sum() / len(scores))


def compute_metrics(outcomes: Outcomes, baseline_outcomes: Outcomes) -> dict[str, Any]:
    """Compute one method's metrics. Accuracies are macro-averaged over domains.

    Args:
        outcomes: The method's outcomes.
        baseline_outcomes: The outcomes that "fixed" and "broken" are counted against, for the same examples.

    Returns:
        The metrics under the keys of `dop-rt eval --json`.
    """
    is_correct = {example: outcome.top_labels[0] == example.label for example, outcome in outcomes.items()}
    is_baseline_correct = {example: baseline_outcomes[example].top_labels[0] == example.label for example in outcomes}
    examples_by_domain = defaultdict(list)
    for example in outcomes:
        examples_by_domain[example.domain].append(example)
    top1_by_domain, top5_by_domain = {}, {}
    for domain, examples in examples_by_domain.items():
        top1_by_domain[domain] = float(np.mean([is_correct[example] for example in examples]))
        top5_by_domain[domain] = np.mean([example.label in outcomes[example].top_labels for example in examples])
    accuracy = float(np.mean(list(top1_by_domain.values())))
    # Domains count equally, so a small one's images weigh more. An unweighted mean of this size has the same variance.
    domain_sizes = list(map(len, examples_by_domain.values()))
    effective_sample_size = len(domain_sizes) ** 2 / sum(1 / size for size in domain_sizes)
    scores = [outcome.score for outcome in outcomes.values()]
    return {
        "accuracy": accuracy,
        "interval": compute_wilson_interval(accuracy, effective_sample_size),
        "domains": top1_by_domain,
        "top5": float(np.mean(list(top5_by_domain.values()))),
        "fixed": sum(is_correct[example] and not is_baseline_correct[example] for example in outcomes),
        "broken": sum(is_baseline_correct[example] and not is_correct[example] for example in outcomes),
        "calibration_error": compute_calibration_error(scores, list(is_correct.values())),
        "views_per_image": float(np.mean([outcome.view_count for outcome in outcomes.values()])),
        "escalated": float(np.mean([outcome.is_escalated for outcome in outcomes.values()])),
        "ms_per_image": float(np.mean([outcome.elapsed_ms for outcome in outcomes.values()])),
    }


def diagnose_outcomes(outcomes: Outcomes, label_names: Sequence[str], thresholds: Thresholds) -> dict[str, Any]:
    """Compute the diagnosis of one method. Every image counts equally, whatever its domain.

    Args:
        outcomes: The method's outcomes.
        label_names: The classes.
        thresholds: An image whose best label is below its threshold gets no label.

    Returns:
        The diagnosis under the keys of `dop-rt eval --json`.
    """
    comparisons = _compare_labels(outcomes, thresholds)
    unfiltered_comparisons = _compare_labels(outcomes, Thresholds(0.0))
    return {
        "per_class": compute_class_metrics(comparisons, label_names),
        "weak_classes": find_weak_classes(compute_class_metrics(unfiltered_comparisons, label_names)),
        "confusions": count_confusions(comparisons),
        "thresholds": [
            {"min_score": value, **_compute_coverage(_compare_labels(outcomes, Thresholds(value)))}
            for value in _MIN_SCORES
        ],
        "at_min_score": _compute_coverage(comparisons) if any(map(thresholds.get_min_score, label_names)) else None,
    }


def _compare_labels(outcomes: Outcomes, thresholds: Thresholds) -> list[LabelComparison]:
    return [
        LabelComparison((example.label,), (labels[0],) if thresholds.passes_score(labels[0], score) else ())
        for example, (labels, score, *_) in outcomes.items()
    ]


def _compute_coverage(comparisons: Sequence[LabelComparison]) -> dict[str, Any]:
    """Return the number and the fraction of the images that get a label, and the accuracy on those."""
    is_correct = [predicted == expected for expected, predicted in comparisons if predicted]
    return {
        "images": len(is_correct),
        "coverage": len(is_correct) / len(comparisons),
        "accuracy": divide(sum(is_correct), len(is_correct)),
    }


def is_near_chance_level(accuracy: float, class_count: int) -> bool:
    """Return whether `accuracy` is close to that of guessing uniformly among `class_count` classes."""
    return accuracy < min(3 / class_count + 0.02, 1 / class_count + 0.1)
