"""The diagnosis is compared with scikit-learn on seeded random predictions."""

import shlex

import numpy as np
import pytest
from sklearn import metrics as reference

from dop_rt.config import Thresholds
from dop_rt.data.labels import parse_label
from dop_rt.evaluation.dataset import Example
from dop_rt.evaluation.diagnosis import LabelComparison, compute_class_metrics, count_confusions, find_weak_classes
from dop_rt.evaluation.formatting import format_advice, format_diagnosis
from dop_rt.evaluation.metrics import Outcome, diagnose_outcomes
from dop_rt.evaluation.multi_label import MultiLabelOutcomes, compute_multi_label_metrics
from dop_rt.evaluation.plots import build_confusion_matrix, select_matrix_classes

NAMES = ["a", "b", "c", "d", "unused"]


def make_outcomes(expected, predicted, scores):
    return {
        Example(str(index), "all", str(expected_label)): Outcome([str(label)], float(score), 1, False, 1)
        for index, (expected_label, label, score) in enumerate(zip(expected, predicted, scores, strict=True))
    }


def assert_class_metrics_match(per_class, expected, predicted, **options):
    columns = reference.precision_recall_fscore_support(
        expected, predicted, average=None, zero_division=np.nan, **options
    )
    for key, column in zip(("precision", "recall", "f1", "images"), columns, strict=True):
        np.testing.assert_allclose(np.array([metrics[key] for metrics in per_class.values()], float), column)


@pytest.mark.parametrize("seed", range(5))
def test_single_label_diagnosis_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    expected, best, scores = rng.choice(NAMES[:4], 60), rng.choice(NAMES[:3], 60), rng.integers(1, 10, 60) / 10
    min_scores = dict(zip(NAMES, rng.integers(1, 7, 5) / 10, strict=True))
    is_labelled = scores >= [min_scores[label] for label in best]
    predicted = np.where(is_labelled, best, "none")

    actual = diagnose_outcomes(make_outcomes(expected, best, scores), NAMES, Thresholds(min_scores | {"": 0}))
    assert_class_metrics_match(actual["per_class"], expected, predicted, labels=NAMES)
    expected_matrix = reference.confusion_matrix(expected, predicted, labels=NAMES)
    np.testing.assert_array_equal(build_confusion_matrix(actual, NAMES)[:, :-1], expected_matrix)
    np.testing.assert_array_equal(build_confusion_matrix(actual, NAMES[:2])[:, -1], expected_matrix[:2, 2:].sum(1))
    counts = [confusion["images"] for confusion in actual["confusions"]]
    assert counts == sorted(counts, reverse=True)
    masks = [is_labelled, *(scores >= point["min_score"] for point in actual["thresholds"])]
    for point, mask in zip([actual["at_min_score"], *actual["thresholds"]], masks, strict=True):
        assert point["coverage"] == pytest.approx(mask.mean())
        assert point["accuracy"] == (pytest.approx((best == expected)[mask].mean()) if mask.any() else None)


@pytest.mark.parametrize("seed", range(5))
def test_multi_label_metrics_match_scikit_learn(seed):
    rng, names = np.random.default_rng(seed), np.array(NAMES[:4])
    is_expected = rng.random((50, 4)) < 0.3
    scores = ((rng.integers(0, 12, (50, 4)) + 4 * is_expected) / 16).astype(np.float32)  # with many ties
    is_predicted = scores >= 0.5
    comparisons = [
        LabelComparison(tuple(names[expected]), tuple(names[predicted]))
        for expected, predicted in zip(is_expected, is_predicted, strict=True)
    ]

    actual = compute_multi_label_metrics(MultiLabelOutcomes(scores, comparisons, []), dict.fromkeys(NAMES[:4], 0.5))
    assert_class_metrics_match(actual["per_class"], is_expected, is_predicted)
    assert actual["f1"] == pytest.approx(reference.f1_score(is_expected, is_predicted, average="micro"))
    assert actual["map"] == pytest.approx(reference.average_precision_score(is_expected, scores))
    assert sum(confusion["images"] for confusion in actual["confusions"]) == (is_predicted & ~is_expected).sum()
    best_min_score = actual["per_class"]["a"]["best_min_score"]
    best_f1 = reference.f1_score(is_expected[:, 0], scores[:, 0] >= best_min_score)
    for point in actual["thresholds"]:
        is_passing = scores >= point["min_score"]
        assert point["recall"] == pytest.approx(reference.recall_score(is_expected, is_passing, average="micro"))
        assert reference.f1_score(is_expected[:, 0], is_passing[:, 0]) <= best_f1


def test_wrong_label_counts_against_best_scoring_expected_label():
    comparisons = [LabelComparison(("giraffe", "person"), ("giraffe", "zebra")), LabelComparison((), ("zebra",))]
    actual = [(confusion["expected"], confusion["predicted"]) for confusion in count_confusions(comparisons)]
    assert actual == [("(none of these)", "zebra"), ("giraffe", "zebra")]


def test_weak_classes_need_low_ratio_and_enough_images():
    pairs = 7 * ["aa"] + 38 * ["ab"] + 20 * ["bb"] + 2 * ["cd"] + 30 * ["dd"]
    per_class = compute_class_metrics([LabelComparison((pair[0],), (pair[1],)) for pair in pairs], NAMES)
    assert find_weak_classes(per_class) == ["a", "b"]  # a's recall and b's precision; c has only 2 images


@pytest.mark.parametrize("name", ["trash", "it's $(here)", "n01440764 tench", "-1"])
def test_advice_gives_option_that_rewords_the_class(name):
    outcomes = make_outcomes(5 * [name] + 50 * ["other"], 55 * ["other"], 55 * [1])
    metrics = diagnose_outcomes(outcomes, [name, "other"], Thresholds(0))
    option, value = shlex.split(format_advice(metrics, None).rpartition("add ")[2])
    assert (option, parse_label(value, "").name) == ("--label", name)
    assert f"in labels.txt, write {name} = " in format_advice(metrics, "labels.txt")


def test_many_classes_are_reduced_to_the_worst():
    names = [f"class {index}" for index in range(1000)]
    outcomes = make_outcomes([*names, "class 900"], [*names, "class 500"], 1001 * [1])
    metrics = diagnose_outcomes(outcomes, names, Thresholds(0))
    matrix_names, text = select_matrix_classes(metrics), format_diagnosis("dop", metrics, False)
    assert (len(matrix_names), matrix_names[:2]) == (24, ["class 900", "class 500"])
    assert {line.split()[1] for line in text.splitlines()[1:3]} == {"500", "900"}
    assert "960 more classes" in text
    assert not format_advice(metrics, None)
