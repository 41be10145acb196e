import pytest

from dop_rt.evaluation.dataset import Example
from dop_rt.evaluation.metrics import Outcome, compute_metrics, compute_wilson_interval

EXAMPLES = [Example(str(index), domain, "dog") for index, domain in enumerate("aaab")]


def make_outcomes(*top_labels):
    """Return an outcome for each of `EXAMPLES`. Each argument is one image's top labels, separated by spaces."""
    return {
        example: Outcome(labels.split(), score=0.9, view_count=2, is_escalated=False, elapsed_ms=5)
        for example, labels in zip(EXAMPLES, top_labels, strict=True)
    }


def test_metrics_match_manual_calculation():
    actual = compute_metrics(make_outcomes("dog", "dog", "cat", "cat dog"), make_outcomes("cat", "cat", "dog", "cat"))
    assert actual["domains"] == {"a": pytest.approx(2 / 3), "b": 0}
    expected = {"accuracy": 1 / 3, "top5": 5 / 6, "fixed": 2, "broken": 1, "calibration_error": 0.4, "ms_per_image": 5}
    assert {name: actual[name] for name in expected} == pytest.approx(expected)


def test_wilson_interval_matches_reference_values():
    assert compute_wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
