import pytest
from torch.nn.functional import normalize, one_hot

from benchmarks.adaptation_experiments import (
    TRANSDUCTIVE_METHODS,
    EncodedDataset,
    evaluate_corrections,
    evaluate_dominant_classes,
    evaluate_few_shot,
    evaluate_transductive,
    sample_dominant,
    sample_long_tail,
)
from tests.method.clusters import make_clusters


@pytest.fixture(scope="module")
def dataset():
    features, targets, logits = make_clusters([80] * 4)
    label_features = normalize(one_hot(targets).float().T @ features)
    return EncodedDataset(features, targets, label_features, zero_shot_logits=logits)


def test_transductive_methods_improve_accuracy_on_separated_clusters(dataset):
    distractor_features, _, distractor_logits = make_clusters([1] * 100, seed=1)
    results = evaluate_transductive(dataset, distractor_features, distractor_logits[:, 4:8], trial_count=1)
    assert list(results) == list(TRANSDUCTIVE_METHODS)
    assert all(metrics["gain"] > 5 for metrics in results.values())


def test_sample_long_tail_label_counts_decay_geometrically(dataset):
    label_counts = sample_long_tail(dataset, 0, imbalance_ratio=8).targets.bincount()
    assert sorted(label_counts.tolist()) == [10, 20, 40, 80]


def test_sample_dominant_keeps_whole_class_and_fraction_of_others(dataset):
    targets = sample_dominant(dataset, label=2, other_fraction=0.15, seed=0).targets
    assert (int((targets == 2).sum()), int((targets != 2).sum())) == (80, 36)


def test_evaluate_dominant_classes_counts_only_samples_large_enough_to_fit(dataset):
    metrics = evaluate_dominant_classes(dataset, other_fraction=0.15, trial_count=2)
    assert metrics["trials"] == 8
    assert metrics["gain"] > metrics["minimum gain"] > 0
    assert evaluate_dominant_classes(dataset, other_fraction=0) == {}


def test_few_shot_improves_held_out_accuracy(dataset):
    assert evaluate_few_shot(dataset, 4, trial_count=1)["gain"] > 5


def test_corrections_improve_held_out_accuracy(dataset):
    assert evaluate_corrections(dataset)["gain"] > 0
