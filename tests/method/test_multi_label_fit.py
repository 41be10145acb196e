"""The multi-label fit, on synthetic clusters whose zero-shot log-odds are chosen by each test."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import expit
from torch.nn.functional import normalize, one_hot

from dop_rt.method.multi_label_fit import (
    KernelLogisticAdapter,
    MultiLabelExamples,
    fit_multi_label,
    solve_kernel_logistic,
)

WIDTH = 64


def make_features(cluster_indices, seed, shared_weight=2.0):
    """Return unit vectors. With the default `shared_weight`, two clusters have a cosine of about 0.75."""
    noise = torch.randn(len(cluster_indices), WIDTH, generator=torch.Generator().manual_seed(seed))
    centres = one_hot(cluster_indices + 1, WIDTH) + shared_weight * one_hot(torch.tensor(0), WIDTH)
    return normalize(centres + 0.06 * noise)


def fit_clusters(cluster_log_odds, cluster_labels, is_complete=False, count=8, shared_weight=2.0):
    """Fit `count` examples of each cluster. Return the adapted log-odds [clusters, labels] of one new image of each."""
    log_odds, is_present = torch.tensor(cluster_log_odds), torch.tensor(cluster_labels).bool()
    groups = torch.arange(len(is_present)).repeat_interleave(count)
    features = make_features(groups, 0, shared_weight)
    is_absent = torch.full_like(is_present[groups], is_complete)
    coefficients = fit_multi_label(
        MultiLabelExamples(features, is_present[groups], is_absent, groups), log_odds[groups]
    )
    adapter = KernelLogisticAdapter(features, torch.arange(log_odds.shape[1]), coefficients)
    return adapter.apply(make_features(torch.arange(len(log_odds)), 1, shared_weight), log_odds)


@pytest.mark.parametrize("seed", range(4))
def test_solver_matches_scipy(seed):
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(30, 6))
    kernel, log_odds = 3 * features @ features.T, generator.normal(size=30) * 2
    targets, weights = generator.random(30).round(1), generator.integers(1, 3, 30).astype(float)

    def compute_primal_loss(parameters):
        adapted = log_odds + features @ parameters
        return weights @ (np.logaddexp(0, adapted) - targets * adapted) + parameters @ parameters / 6

    expected = expit(log_odds + features @ minimize(compute_primal_loss, np.zeros(6), tol=1e-9).x)
    columns = (torch.from_numpy(values)[:, None] for values in (log_odds, targets, weights))
    coefficients = solve_kernel_logistic(torch.from_numpy(kernel), *columns)[:, 0].numpy()
    np.testing.assert_allclose(expit(log_odds + kernel @ coefficients), expected, atol=0.005)


def test_complete_examples_remove_false_label_that_has_no_positives():
    assert (fit_clusters([[5.0, 1.0]], [[1, 0]], is_complete=True) > 0).tolist() == [[True, False]]


def test_complete_examples_add_missed_label_to_their_cluster_only():
    adapted = fit_clusters([[-2.0], [-2.0]], [[1], [0]], is_complete=True)
    assert (adapted > 0).tolist() == [[True], [False]]


def test_directory_separates_confused_labels():
    adapted = fit_clusters([[5.0, 1.0], [1.0, 5.0]], [[1, 0], [0, 1]])
    assert (adapted > 0).tolist() == [[True, False], [False, True]]


def test_directory_keeps_broad_label_on_images_filed_under_narrow_one():
    dog_and_animal_log_odds = [[5.0, 2.0], [-5.0, 2.0]]
    adapted = fit_clusters(dog_and_animal_log_odds, [[1, 0], [0, 1]])
    assert adapted[0, 1] > 1.5


def test_directory_keeps_label_on_images_that_do_not_resemble_its_positives():
    adapted = fit_clusters([[5.0, 1.0], [-5.0, 5.0]], [[1, 0], [0, 1]], shared_weight=0)
    assert adapted[0, 1] == pytest.approx(1, abs=0.1)


def test_directory_with_overlapping_labels_counts_as_complete():
    adapted = fit_clusters([[5.0, 2.0], [5.0, 2.0]], [[1, 0], [1, 1]])
    assert (adapted[:, 1] > 0).tolist() == [False, True]


def test_directory_leaves_label_without_examples_unchanged():
    adapted = fit_clusters([[-1.0, 3.0, 1.0], [2.0, 3.0, 1.0]], [[1, 1, 0], [0, 1, 0]])
    assert adapted[:, 2].tolist() == [1.0, 1.0]


@pytest.mark.parametrize("is_complete", [False, True])
def test_positives_alone_ask_only_for_passing_score(is_complete):
    assert fit_clusters([[2.0], [-0.5]], [[1]], is_complete).tolist() == [[2.0], [-0.5]]
    similar, unrelated = fit_clusters([[-2.0], [-2.0]], [[1]], is_complete, shared_weight=0)[:, 0]
    assert 0 < similar < 1
    assert unrelated < -1.8
