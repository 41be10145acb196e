"""`min_score` in the configuration and the Python API."""

import pickle

import pytest

from dop_rt import Classifier
from dop_rt.config import OutputConfig
from dop_rt.errors import UsageError
from tests.helpers import LABELS, assert_cli_error, make_test_image

IMAGES = [make_test_image(seed) for seed in range(6)]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, 0.5),
        ({}, 0.5),
        ({"": 1}, 1.0),
        (["0.1", "0.2"], 0.2),
        ({"cat": 1}, {"": 0.5, "cat": 1.0}),
        (["a=b=0.3", " c, d = .4", "0"], {"": 0.0, "a=b": 0.3, "c, d": 0.4}),
        (["7=0.1", "7=0.2"], {"": 0.5, "7": 0.2}),
    ],
)
def test_min_score_is_normalized(value, expected):
    assert OutputConfig(multi_label=True, min_score=value).min_score == expected


@pytest.mark.parametrize("argument", ["dog", "dog=", "=0.5", "dog=1.5", "dog=nan", "-0.1", "dogs=0.5"])
def test_invalid_argument_is_rejected_before_model_loads(run_cli, image_directory, argument):
    options = ["--label=dog", "--label=cat", "--bundle=absent", f"--min-score={argument}"]
    assert_cli_error(run_cli("classify", image_directory, *options), 2, "min_score")


def test_unknown_label_error_suggests_closest(fp32_backbone):
    with pytest.raises(UsageError, match="'horses', which is not a label; use 'horse'"):
        Classifier(["dog", "horse"], fp32_backbone, min_score={"horses": 0.5})


def test_single_label_image_below_its_threshold_gets_no_label(fp32_backbone):
    original = Classifier(LABELS, fp32_backbone).classify(IMAGES[0])
    for min_score, expected in [
        ({original.label: 1}, None),
        ({original.label: original.score, "": 1}, original.label),
        ({original.top[1].label: 1}, original.label),
    ]:
        assert Classifier(LABELS, fp32_backbone, min_score=min_score).classify(IMAGES[0]).label == expected


def test_multi_label_thresholds_apply_below_top_k_and_survive_pickling(fp32_backbone):
    predictions = list(Classifier(LABELS, fp32_backbone, multi_label=True, top_k=100).classify_many(IMAGES))
    label = predictions[0].top[-1].label
    classifier = Classifier(LABELS, fp32_backbone, multi_label=True, top_k=1, min_score={"": 1, label: 0})
    assert classifier.key != Classifier(LABELS, fp32_backbone, multi_label=True, top_k=1, min_score=1).key
    for copy in (classifier, pickle.loads(pickle.dumps(classifier))):
        assert [(item.label, item.labels) for item in copy.classify_many(IMAGES)] == [(label, (label,))] * 6
