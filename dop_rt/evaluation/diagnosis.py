"""Where a method is wrong: each class's precision and recall, the confusions, and the effect of `--min-score`.

The functions return the values of `dop-rt eval --json`. A ratio whose denominator is 0 is None.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dop_rt.data.directory_names import NONE_OF_THESE

_MIN_ACCEPTABLE_RATIO = 0.7  # a class with a lower precision or recall does badly
_MIN_CONCLUSIVE_COUNT = 5  # a ratio of fewer images is not evidence


class LabelComparison(NamedTuple):
    """One image's labels. Either tuple may be empty."""

    expected: tuple[str, ...]  # the dataset's labels, by descending score
    predicted: tuple[str, ...]  # the labels that pass their thresholds


def divide(numerator: float, denominator: float) -> float | None:
    """Return the ratio, or None if `denominator` is 0."""
    return numerator / denominator if denominator else None


def compute_precision_recall(correct_count: int, predicted_count: int, expected_count: int) -> dict[str, float | None]:
    """Return the precision, recall and F1 of `predicted_count` predictions."""
    return {
        "precision": divide(correct_count, predicted_count),
        "recall": divide(correct_count, expected_count),
        "f1": divide(2 * correct_count, predicted_count + expected_count),
    }


def compute_class_metrics(
    comparisons: Sequence[LabelComparison], label_names: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """Return the counts, precision, recall and F1 of each of `label_names`."""
    expected_counts = Counter(label for expected, _ in comparisons for label in expected)
    predicted_counts = Counter(label for _, predicted in comparisons for label in predicted)
    correct_counts = Counter(label for expected, predicted in comparisons for label in predicted if label in expected)
    return {
        name: {
            "images": expected_counts[name],
            "predicted": predicted_counts[name],
            "correct": correct_counts[name],
            **compute_precision_recall(correct_counts[name], predicted_counts[name], expected_counts[name]),
        }
        for name in label_names
    }


def count_confusions(comparisons: Sequence[LabelComparison]) -> list[dict[str, Any]]:
    """Count the wrong labels by (expected, predicted) pair, commonest first.

    A wrong label counts once. On an image with several expected labels, it counts against the best-scoring one.
    """
    counts = Counter(
        (expected[0] if expected else NONE_OF_THESE, label)
        for expected, predicted in comparisons
        for label in predicted
        if label not in expected
    )
    ranked_pairs = sorted(counts, key=lambda pair: (-counts[pair], pair))
    return [{"expected": pair[0], "predicted": pair[1], "images": counts[pair]} for pair in ranked_pairs]


def rank_classes(class_metrics: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Return the classes that were expected or predicted, by ascending F1 and then by descending error count."""

    def get_sort_key(name: str) -> tuple[float, int]:
        return class_metrics[name]["f1"], -count_errors(class_metrics[name])

    return sorted((name for name, metrics in class_metrics.items() if metrics["f1"] is not None), key=get_sort_key)


def count_errors(metrics: Mapping[str, Any]) -> int:
    """Return the sum of one class's false positives and false negatives."""
    return int(metrics["images"] + metrics["predicted"] - 2 * metrics["correct"])


def find_weak_classes(class_metrics: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Return the classes whose precision or recall is low on enough images to justify rewording, worst first."""
    return [
        name
        for name in rank_classes(class_metrics)
        if any(
            count >= _MIN_CONCLUSIVE_COUNT and class_metrics[name]["correct"] < _MIN_ACCEPTABLE_RATIO * count
            for count in (class_metrics[name]["images"], class_metrics[name]["predicted"])
        )
    ]
