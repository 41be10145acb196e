"""Few-shot fit: Gaussian process regression on the residual of the zero-shot logits. See docs/learning.md."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from dop_rt.method.logit_adapter import AdapterStep, LabelOverride, LogitAdapter, find_unique_rows, select_round_robin

_MAX_EXAMPLE_COUNT = 8192  # The fit is cubic in the number of examples.
_TARGET_MARGIN = 8.0  # The regression target for an example's label, in logits, with one example per label.
_MARGIN_EXPONENT = 1 / 6  # The target grows as this power of the number of examples per label.
_ZERO_SHOT_DISCOUNT = 0.6  # The fraction of the zero-shot logits that the target subtracts.
_NOISE_VARIANCE = 0.2


def compute_squared_distances(features: Tensor, example_features: Tensor) -> Tensor:
    """Return the squared Euclidean distances [B, N] between two sets of unit vectors."""
    return (features @ example_features.T).mul_(-2).add_(2)


@dataclass(frozen=True, eq=False)
class GaussianProcessAdapter(AdapterStep):
    """Adds a Gaussian process's posterior mean to the logits of the C labels that have examples."""

    example_features: Tensor  # [N, D]
    bandwidth: float  # s in the RBF kernel exp(-squared distance / s)
    covered_labels: Tensor  # [C] the indices of the labels that have examples
    dual_coefficients: Tensor  # [N, C] (K + Λ)⁻¹Y

    def apply(self, features: Tensor, logits: Tensor) -> Tensor:
        kernel = (-compute_squared_distances(features, self.example_features) / self.bandwidth).exp()
        original = logits[:, self.covered_labels]
        adapted = original + kernel @ self.dual_coefficients
        # The examples carry no information about the other labels, so the maximum covered logit is preserved.
        shifted = adapted - adapted.amax(1, keepdim=True) + original.amax(1, keepdim=True)
        return logits.index_copy(1, self.covered_labels, shifted)


def fit_few_shot(features: Tensor, logits: Tensor, labels: Tensor) -> LogitAdapter:
    """Fit an adapter on representative labelled examples, which need not cover every label.

    Args:
        features: The examples' L2-normalised features [N, D].
        logits: Their zero-shot logits [N, M].
        labels: Their label indices [N].

    Returns:
        An adapter that forces each example to its label. If the examples cover at least two labels, it also adjusts
        the logits of nearby images.
    """
    if not len(labels):
        return LogitAdapter()
    override = LabelOverride(features.float(), labels)
    rows = select_round_robin(labels, _MAX_EXAMPLE_COUNT)
    rows = rows[find_unique_rows(override.features[rows])]
    covered_labels, label_columns, label_counts = labels[rows].unique(return_inverse=True, return_counts=True)
    if len(covered_labels) < 2:
        return LogitAdapter((override,))

    example_features = override.features[rows]
    squared_distances = compute_squared_distances(example_features, example_features)
    bandwidth = float(squared_distances.sum()) / (len(rows) * (len(rows) - 1))
    kernel = squared_distances.div_(-bandwidth).exp_()
    # The noise is proportional to the label's example count, or a frequent label would absorb its neighbours' images.
    harmonic_mean_count = 1 / (1 / label_counts).mean()
    kernel.diagonal().add_(_NOISE_VARIANCE * label_counts[label_columns] / harmonic_mean_count)

    margin = _TARGET_MARGIN * harmonic_mean_count**_MARGIN_EXPONENT
    targets = margin * one_hot(label_columns) - _ZERO_SHOT_DISCOUNT * logits[rows][:, covered_labels].float()
    coefficients = torch.cholesky_solve(targets - targets.mean(1, keepdim=True), torch.linalg.cholesky(kernel))
    return LogitAdapter((GaussianProcessAdapter(example_features, bandwidth, covered_labels, coefficients), override))
