import pickle

import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

from dop_rt.method.few_shot import fit_few_shot
from dop_rt.method.logit_adapter import select_round_robin
from tests.method.clusters import apply_adapter, compute_accuracy, make_clusters


def test_few_shot_matches_sklearn_gaussian_process():
    features, targets, logits = make_clusters([30] * 3)
    rows = [0, 1, 2, 3, 30, 31, 60]
    harmonic_mean_count = 3 / (1 / 4 + 1 / 2 + 1)
    residuals = 8 * harmonic_mean_count ** (1 / 6) * np.eye(3)[targets[rows]] - 0.6 * logits[rows].numpy()
    kernel = RBF(np.sqrt(pdist(features[rows], "sqeuclidean").mean() / 2))
    noise = 0.2 * np.array([4, 4, 4, 4, 2, 2, 1]) / harmonic_mean_count
    regressor = GaussianProcessRegressor(kernel, alpha=noise, optimizer=None).fit(features[rows].numpy(), residuals)
    expected = logits[62:] + torch.tensor(regressor.predict(features[62:].numpy())).float()

    actual = apply_adapter(fit_few_shot(features[rows], logits[rows], targets[rows]), features[62:], logits[62:])
    torch.testing.assert_close(actual.log_softmax(1), expected.log_softmax(1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("width", [64, 512, 1024])
def test_few_shot_improves_held_out_accuracy(width):
    features, targets, logits = make_clusters([60] * 5, width=width)
    is_example = torch.arange(300) % 60 < 4
    adapter = fit_few_shot(features[is_example], logits[is_example], targets[is_example])
    accuracy = compute_accuracy(apply_adapter(adapter, features, logits)[~is_example], targets[~is_example])
    assert accuracy > compute_accuracy(logits[~is_example], targets[~is_example]) + 0.05


@pytest.mark.parametrize("covered_count", [1, 2, 4])
def test_few_shot_reranks_only_labels_with_examples(covered_count):
    features, targets, logits = make_clusters([40] * 5, seed=covered_count)
    is_example = (torch.arange(200) % 40 < 3) & (targets < covered_count)
    adapter = fit_few_shot(features[is_example], logits[is_example], targets[is_example])
    original = logits[~is_example]
    adapted = apply_adapter(adapter, features[~is_example], original)
    assert torch.equal(adapted.argmax(1) < covered_count, original.argmax(1) < covered_count)
    assert torch.equal(adapted[:, covered_count:], original[:, covered_count:])


def test_few_shot_forces_examples_to_last_assigned_label():
    features, _, logits = make_clusters([3, 3])
    rows, labels = [0, 1, 4, 0], torch.tensor([0, 1, 0, 1])
    adapter = pickle.loads(pickle.dumps(fit_few_shot(features[rows], 30 * logits[rows], labels).to("cpu")))
    adapted = apply_adapter(adapter, features[[0, 1, 4]], 30 * logits[[0, 1, 4]])
    assert adapted.argmax(1).tolist() == [1, 1, 0]
    assert adapted.softmax(1).amax(1).min() > 0.999


def test_few_shot_ignores_duplicate_examples():
    features, targets, logits = make_clusters([10, 10])
    expected, actual = (
        fit_few_shot(features[rows], logits[rows], targets[rows]).compute_offsets(features, logits)
        for rows in ([0, 1, 10], [0, 0, 0, 1, 10, 10])
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_few_shot_without_examples_gives_zero_offsets():
    features, targets, logits = make_clusters([10, 10])
    assert not fit_few_shot(features[:0], logits[:0], targets[:0]).compute_offsets(features, logits).any()


def test_select_round_robin_balances_labels():
    assert select_round_robin(torch.tensor([2, 2, 2, 0, 2, 1, 0]), 5).tolist() == [0, 1, 3, 5, 6]
