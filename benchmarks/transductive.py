"""Two transductive baselines for `--adapt`.

Each takes image features [N, D], label features [M, D] and zero-shot logits [N, M], and returns log-probabilities
[N, M].

Both implement the equations in Huang et al., "Von Mises-Fisher Mixture Model with Dynamic Shrinkage for Realistic
Test-Time Transduction" (arXiv 2607.15851): MOON from its Algorithm 1, and StatA (Zanella et al., 2025) from the
restatement in its Appendix B. The comments give that paper's equation numbers, and the Greek names are its symbols. The
authors' implementations may differ.

There is one deviation, in the baselines' favour: the log-likelihood is divided by the feature width. Unscaled, it
dominates the text term on SigLIP 2's features, and both methods reduce accuracy on every dataset.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

_ITERATION_COUNT = 10
_ASSIGNMENT_STEP_COUNT = 5  # StatA's assignment updates per iteration.
_NEIGHBOUR_COUNT = 3
_EPSILON = 1e-300


def _build_affinity_matrix(features: Tensor) -> Tensor:
    """Return a sparse matrix [N, N] of each image's cosines with its nearest neighbours."""
    cosines = (features @ features.T).fill_diagonal_(-math.inf)
    neighbour_cosines, neighbour_indices = cosines.topk(min(_NEIGHBOUR_COUNT, len(features) - 1))
    return torch.zeros_like(cosines).scatter_(1, neighbour_indices, neighbour_cosines).to_sparse()


def _compute_weighted_means(features: Tensor, weights: Tensor) -> Tensor:
    """Return the mean [M, D] of `features` [N, D] under each column of `weights` [N, M]."""
    return weights.T @ features / weights.sum(0).clamp(min=_EPSILON)[:, None]


def _compute_second_moments(features: Tensor, assignments: Tensor, centres: Tensor) -> Tensor:
    """Return each label's per-dimension mean squared deviation [M, D] from `centres` [M, D]: equation (24)."""
    mean_squares = _compute_weighted_means(features**2, assignments)
    return mean_squares - 2 * centres * _compute_weighted_means(features, assignments) + centres**2


def _to_hard_assignments(assignments: Tensor) -> Tensor:
    return one_hot(assignments.argmax(1), assignments.shape[1]).to(assignments.dtype)


def run_stata(features: Tensor, label_features: Tensor, logits: Tensor) -> Tensor:
    """Fit a diagonal Gaussian per label, regularised towards `label_features` with weight 1."""
    features, label_features = features.double(), label_features.double()
    image_count, width = features.shape
    affinity = _build_affinity_matrix(features)
    log_assignments = log_prior = logits.double().log_softmax(1)
    assignments = log_prior.exp()
    prior_variance = assignments.sum(0) @ _compute_second_moments(features, assignments, label_features) / image_count
    means = label_features
    variances = prior_variance.expand_as(label_features)
    for _ in range(_ITERATION_COUNT):
        squared_distances = (
            features**2 @ (1 / variances).T - 2 * features @ (means / variances).T + (means**2 / variances).sum(1)
        )
        log_likelihood = -(squared_distances + variances.log().sum(1)) / 2
        for _ in range(_ASSIGNMENT_STEP_COUNT):
            log_assignments = (log_prior + log_likelihood / width + affinity @ assignments).log_softmax(1)  # (12)
            assignments = log_assignments.exp()
        counts = _to_hard_assignments(assignments).sum(0)[:, None]
        beta = counts / (counts + 1)
        means = beta * _compute_weighted_means(features, assignments) + (1 - beta) * label_features  # (23)
        sample_variances = _compute_second_moments(features, assignments, means)
        variances = beta * sample_variances + (1 - beta) * (prior_variance + (label_features - means) ** 2)
    return log_assignments.float()


def run_moon(features: Tensor, label_features: Tensor, logits: Tensor) -> Tensor:
    """Fit a von Mises-Fisher density per label, regularised towards `label_features` more strongly for rare labels."""
    features, label_features = features.double(), label_features.double()
    width = features.shape[1]
    affinity = _build_affinity_matrix(features)
    log_assignments = log_prior = logits.double().log_softmax(1)
    assignments = log_prior.exp()
    alpha = (assignments.mean(0) * assignments.amax(0)).clamp(min=_EPSILON).rsqrt()  # (10), (11)
    directions = label_features
    resultant_lengths = (_compute_weighted_means(features, assignments) * label_features).sum(1)  # (7)
    prior_means = resultant_lengths[:, None] * label_features
    for _ in range(_ITERATION_COUNT):
        resultant_lengths = resultant_lengths.clamp(1e-6, 1 - 1e-6)
        kappa = (width * resultant_lengths - resultant_lengths**3) / (1 - resultant_lengths**2)  # (15)
        log_likelihood = kappa * (features @ directions.T) + (width - 1) / 2 * kappa.log() - kappa  # (47), (51)
        log_assignments = (log_prior + log_likelihood / width + affinity @ assignments).log_softmax(1)  # (12)
        assignments = log_assignments.exp()
        gamma = 1 + (assignments * log_assignments).sum(1, keepdim=True) / math.log(assignments.shape[1])  # (9)
        counts = (gamma * _to_hard_assignments(assignments)).sum(0)
        beta = (counts / (counts + alpha))[:, None]
        # This is (13), because (14) assumes that `prior_means` has unit length.
        means = beta * _compute_weighted_means(features, gamma * assignments) + (1 - beta) * prior_means
        directions = normalize(means)
        resultant_lengths = means.norm(dim=1)
    return log_assignments.float()
