import pickle

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize, one_hot

from dop_rt.method.few_shot import fit_few_shot
from dop_rt.method.transductive import (
    MIN_SAMPLE_SIZE,
    _compute_balance,
    _compute_whitening_matrix,
    fit_transductive,
    should_suggest_adaptation,
)
from tests.method.clusters import apply_adapter, compute_accuracy, make_clusters


def compute_reference_logits(adapter, feature, logits):
    """Evaluate the formula in docs/adaptation.md for one image, with explicit loops. x and z are its symbols."""
    fit_features, x, logits = (tensor.double().numpy() for tensor in (adapter.fit_features, feature, logits))
    active_labels = adapter.active_labels.numpy()
    z = np.zeros((len(fit_features), len(logits)))
    z[:, active_labels] = adapter.responsibilities.numpy()
    other_rows = [row for row in range(len(fit_features)) if fit_features[row] @ x < 0.9999]
    counts = z[other_rows].sum(0)
    reliability = counts / (counts + 16)

    mean = fit_features.mean(0)
    centred = fit_features - mean
    projections = {row: centred[row] @ (x - mean) / np.linalg.norm(centred[row]) for row in other_rows}
    votes = z[sorted(other_rows, key=projections.get, reverse=True)[:5]].mean(0)

    centred = np.vstack([x, fit_features[other_rows]]) - adapter.feature_mean.numpy()
    whitened = centred @ adapter.whitening_matrix.numpy()
    log_likelihoods = {}
    for label in active_labels:
        label_mean = z[other_rows, label] @ whitened[1:] / max(counts[label], 1)
        log_likelihoods[label] = whitened[0] @ label_mean - label_mean @ label_mean / 2
    mean_log_likelihood = np.average(list(log_likelihoods.values()), weights=np.exp(logits[active_labels]))

    offsets = 2 * adapter.absent_label_fraction * np.log(reliability + 0.01)
    for label, bias in zip(active_labels, adapter.label_bias.tolist(), strict=True):
        evidence = reliability[label] * (log_likelihoods[label] - mean_log_likelihood)
        label_term = (1 - adapter.balance) * 2 * np.log(1 + counts[label] / 16) - adapter.balance * bias
        offsets[label] += reliability[logits.argmax()] * (3 * votes[label] + 0.3 * evidence + label_term)
    return adapter.inverse_temperature * (logits + adapter.confidence_weight * offsets)


def make_linear_clusters(cluster_sizes, seed):
    """Like `make_clusters`, but the logits are linear in the features, as a real model's are.

    A label's errors then lie on one side of a cluster, where a Gaussian for the wrong label can grow.
    """
    generator = torch.Generator().manual_seed(seed)
    targets = torch.arange(len(cluster_sizes)).repeat_interleave(torch.tensor(cluster_sizes))
    centres = torch.randn(len(cluster_sizes), 64, generator=generator)
    features = normalize(0.5 * centres[targets] + torch.randn(len(targets), 64, generator=generator))
    label_features = normalize(centres + torch.randn(centres.shape, generator=generator))
    return features, targets, 12 * features @ label_features.T


def test_adapter_matches_reference_inside_and_outside_fit_set():
    features, _, logits = make_clusters([100, 30, 20], label_count=5, logit_noise=1)
    logits[:, 4:] -= 9
    adapter = fit_transductive(features[5:], logits[5:])
    step = adapter.steps[0]
    assert step.absent_label_fraction == pytest.approx(1 / 5)
    assert 0 < step.balance < 1
    for row in (0, 1, 5, 80, 149):
        actual = apply_adapter(adapter, features[row : row + 1], logits[row : row + 1])[0]
        np.testing.assert_allclose(actual, compute_reference_logits(step, features[row], logits[row]), atol=2e-3)


@pytest.mark.parametrize(
    ("agreement", "label_counts", "expected"),
    [(0.9, [50, 50], 1), (0.75, [50, 50], 0.5), (0.5, [50, 50], 0), (1, [90, 10], 0.7744), (1, [100], 0)],
)
def test_balance_requires_even_label_counts_and_agreement_above_chance(agreement, label_counts, expected):
    responsibilities = one_hot(torch.repeat_interleave(torch.tensor(label_counts))).float()
    assert _compute_balance(agreement, responsibilities) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("other_size", [0, 30])
@pytest.mark.parametrize("label_count", [2, 6])
@pytest.mark.parametrize("seed", range(5))
def test_dominant_class_loses_no_accuracy(seed, label_count, other_size):
    features, targets, logits = make_linear_clusters([200] + [other_size] * (label_count - 1), seed)
    adapted = apply_adapter(fit_transductive(features, logits), features, logits)
    assert compute_accuracy(adapted, targets) >= compute_accuracy(logits, targets)


@pytest.mark.parametrize("seed", range(5))
def test_balanced_classes_recover_from_label_bias(seed):
    features, targets, logits = make_linear_clusters([100] * 4, seed)
    biased_logits = logits + torch.tensor([1.5, 0, 0, 0])
    adapted = apply_adapter(fit_transductive(features, biased_logits), features, biased_logits)
    assert compute_accuracy(adapted, targets) > compute_accuracy(logits, targets)


def test_rare_classes_keep_their_labels_beside_dominant_class():
    features, targets, logits = make_clusters([150] + [2] * 30, logit_noise=0.4)
    adapted = apply_adapter(fit_transductive(features, logits), features, logits)
    assert compute_accuracy(adapted[150:], targets[150:]) >= compute_accuracy(logits[150:], targets[150:]) - 0.02


def test_whitening_matrix_inverts_shrunk_within_label_covariance():
    features, _, logits = make_clusters([20, 20], width=8)
    centred_features, responsibilities = features - features.mean(0), logits.softmax(1)
    x, z = centred_features.double().numpy(), responsibilities.double().numpy()
    means = z.T @ x / z.sum(0)[:, None]
    covariance = sum(z[i, m] * np.outer(x[i] - means[m], x[i] - means[m]) for i in range(40) for m in range(2)) / 40
    expected = (40 * covariance + 12 * np.trace(covariance) / 8 * np.eye(8)) / 52

    matrix = _compute_whitening_matrix(centred_features, responsibilities).numpy()
    np.testing.assert_allclose(np.linalg.inv(matrix @ matrix.T), expected, atol=1e-5)


@pytest.mark.parametrize("width", [64, 512, 1024])
def test_adapter_improves_fit_set_and_held_out_accuracy_in_any_batch(width):
    features, targets, logits = make_clusters([120, 100, 60, 40], width=width)
    fit_rows, held_out_rows = slice(0, None, 2), slice(1, None, 2)
    adapter = pickle.loads(pickle.dumps(fit_transductive(features[fit_rows], logits[fit_rows]).to("cpu")))
    adapted = apply_adapter(adapter, features, logits)
    for rows in (fit_rows, held_out_rows):
        assert compute_accuracy(adapted[rows], targets[rows]) > compute_accuracy(logits[rows], targets[rows]) + 0.05
    torch.testing.assert_close(apply_adapter(adapter, features[7:10], logits[7:10]), adapted[7:10], atol=1e-3, rtol=0)


def test_fit_ignores_duplicates_and_row_order():
    features, _, logits = make_clusters([50] * 3)
    rows = torch.cat([torch.arange(150).flip(0), torch.zeros(200, dtype=torch.long)])
    expected = fit_transductive(features, logits).compute_offsets(features, logits)
    actual = fit_transductive(features[rows], logits[rows]).compute_offsets(features, logits)
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("rows", [[], list(range(MIN_SAMPLE_SIZE - 1)), list(range(20)) * 10])
def test_fit_returns_none_below_min_sample_size(rows):
    features, _, logits = make_clusters([60, 60])
    assert fit_transductive(features[rows], logits[rows]) is None
    assert not should_suggest_adaptation(features[rows], logits[rows] / 2)


def test_fit_without_clusters_gives_zero_offsets():
    features, _, logits = make_clusters([1] * 200)
    assert not fit_transductive(features, logits).compute_offsets(features, logits).any()
    assert not should_suggest_adaptation(features, logits)


def test_fit_without_active_labels_gives_zero_offsets():
    features, _, logits = make_clusters([60, 60], label_count=1000, logit_noise=0)
    assert not fit_transductive(features, logits / 10).compute_offsets(features, logits / 10).any()


def test_suggestion_requires_uncertain_labels_that_align_with_clusters():
    features, targets, logits = make_clusters([60] * 3)
    assert should_suggest_adaptation(features, logits)
    assert not should_suggest_adaptation(features, 10.0 * one_hot(targets))
    assert not should_suggest_adaptation(features, 2.0 * one_hot(torch.arange(180) % 3))


def test_adapter_suppresses_absent_labels_among_ten_thousand():
    features, targets, logits = make_clusters([50] * 3, label_count=10_000)
    logits[:, 30:] -= 8
    adapted = apply_adapter(fit_transductive(features, logits), features, logits)
    assert compute_accuracy(adapted, targets) > compute_accuracy(logits, targets) + 0.1


def test_fit_with_single_label_gives_finite_offsets():
    features, _, logits = make_clusters([120])
    assert fit_transductive(features, logits).compute_offsets(features, logits).isfinite().all()


def test_corrections_override_labels_and_improve_held_out_accuracy():
    features, targets, logits = make_clusters([80] * 3, logit_noise=3)
    corrected_rows = (logits.argmax(1) != targets).nonzero()[::2, 0]
    known_labels = torch.full_like(targets, -1)
    known_labels[corrected_rows] = targets[corrected_rows]
    uncorrected = apply_adapter(fit_transductive(features, logits), features, logits)
    corrected = apply_adapter(fit_transductive(features, logits, known_labels), features, logits)

    assert torch.equal(corrected[corrected_rows].argmax(1), targets[corrected_rows])
    is_held_out = known_labels < 0
    accuracy = compute_accuracy(corrected[is_held_out], targets[is_held_out])
    assert accuracy > compute_accuracy(uncorrected[is_held_out], targets[is_held_out])


def test_few_shot_with_transductive_outperforms_either():
    features, targets, logits = make_clusters([80] * 4, logit_noise=2.5)
    is_example = torch.arange(320) % 80 < 3
    few_shot_adapter = fit_few_shot(features[is_example], logits[is_example], targets[is_example])
    combined_adapter = fit_transductive(features, logits, torch.where(is_example, targets, -1), few_shot_adapter)
    combined = apply_adapter(combined_adapter, features, logits)

    assert torch.equal(combined[is_example].argmax(1), targets[is_example])
    for adapter in (few_shot_adapter, fit_transductive(features, logits)):
        assert compute_accuracy(combined, targets) > compute_accuracy(apply_adapter(adapter, features, logits), targets)
