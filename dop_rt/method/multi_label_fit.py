"""Multi-label fit: a kernel logistic regression for each label, from its zero-shot log-odds. See docs/learning.md.

Shapes: B images in a batch, N examples, M labels, C labels that a step changes, D feature dimensions.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from dop_rt.method.few_shot import compute_squared_distances
from dop_rt.method.logit_adapter import DUPLICATE_COSINE, AdapterStep

RECIPE_VERSION = 1  # Part of the `run` id. Increment it when the formulas or constants change.
MAX_EXAMPLE_COUNT = 2048  # The fit is cubic in the number of examples.

_BANDWIDTH = 0.5
_PRIOR_VARIANCE = 20.0  # Of an offset, in squared log-odds.
_POSITIVE_WEIGHT = 2.0  # F1 is highest at a probability threshold below 0.5.
_UNOPPOSED_TARGET = 0.7  # The target score of a positive if its label has no negatives.
_NEGATIVES_PER_POSITIVE = 2.0  # With this many negatives for each positive, the target score is 1.
_SUFFICIENT_NEGATIVE_COUNT = 32  # So it is with this many negatives, for any number of positives.
_MIN_GAP = 1.0  # How far below a label's positives, in log-odds, a group must score to count as negative.
_GAP_UNCERTAINTY = 2.0  # Divided by the label's positive count, it is added to `_MIN_GAP`.
_GAP_TEMPERATURE = 0.5
_CONFUSABLE_SIMILARITY = 1 / 3  # The mean kernel value with a label's positives at which a negative counts fully.
_COMPLETE_OVERLAP = 0.5  # If this fraction of the examples has several labels, all of them are completely labelled.
_MIN_RESIDUAL = 0.01  # A label is not fitted if each of its targets is this near to the zero-shot score.
_MAX_ITERATION_COUNT = 200
_TOLERANCE = 0.002  # The fit stops when an iteration changes no log-odds by more than this.
_OVERRIDE_LOG_ODDS = 200.0  # Its sigmoid is exactly 1 in float32, and that of its negative is exactly 0.


def _compute_kernel(features: Tensor, example_features: Tensor) -> Tensor:
    return (compute_squared_distances(features, example_features) / -_BANDWIDTH).exp()


@dataclass(frozen=True, eq=False)
class KernelLogisticAdapter(AdapterStep):
    """Adds an offset to the log-odds of the covered labels. It vanishes for an image that is far from all examples."""

    example_features: Tensor  # [N, D]
    covered_labels: Tensor  # [C] label indices
    dual_coefficients: Tensor  # [N, C]

    def apply(self, features: Tensor, logits: Tensor) -> Tensor:
        offsets = _compute_kernel(features, self.example_features) @ self.dual_coefficients
        return logits.index_copy(1, self.covered_labels, logits[:, self.covered_labels] + offsets)


@dataclass(frozen=True, eq=False)
class LabelSetOverride(AdapterStep):
    """Gives an image that duplicates examples a score of 1 for each of their labels, and of 0 for the other labels."""

    features: Tensor  # [N, D]
    has_label: Tensor  # [N, C] 1.0 or 0.0, with one column for all the labels that no example has
    columns: Tensor  # [M] each label's column in `has_label`

    def apply(self, features: Tensor, logits: Tensor) -> Tensor:
        matches = (features @ self.features.T > DUPLICATE_COSINE).float()
        signs = 2 * (matches @ self.has_label).clamp(max=1).index_select(1, self.columns) - 1
        return torch.where(matches.sum(1, keepdim=True) > 0, _OVERRIDE_LOG_ODDS * signs, logits)


class MultiLabelExamples(NamedTuple):
    """Distinct images, and what is known of each label. Where neither mask is true, the image may show the label."""

    features: Tensor  # [N, D], L2-normalised
    is_present: Tensor  # [N, M]
    is_absent: Tensor  # [N, M]
    group_indices: Tensor  # [N], equal for the examples that were given the same labels


def fit_multi_label(examples: MultiLabelExamples, log_odds: Tensor) -> Tensor:
    """Return the dual coefficients [N, M] for `examples`, whose zero-shot log-odds are `log_odds` [N, M].

    The column of a label is zero if the examples say nothing about it, or if they all agree with its zero-shot scores.
    """
    kernel, scores = _compute_kernel(examples.features, examples.features), log_odds.sigmoid()
    absence = _estimate_absence(examples, log_odds, kernel)
    # Positives alone would raise a label's score on all similar images, so they ask only for a passing score.
    required_negative_counts = _NEGATIVES_PER_POSITIVE * examples.is_present.sum(0)
    opposition = absence.sum(0) / required_negative_counts.clamp(1, _SUFFICIENT_NEGATIVE_COUNT)
    positive_targets = _UNOPPOSED_TARGET + (1 - _UNOPPOSED_TARGET) * opposition.clamp(max=1)
    targets = torch.where(examples.is_present, scores.maximum(positive_targets), scores * (1 - absence))

    fitted = ((targets - scores).abs() > _MIN_RESIDUAL).any(0)
    coefficients = torch.zeros_like(log_odds)
    if fitted.any():
        weights = torch.where(examples.is_present[:, fitted], _POSITIVE_WEIGHT, 1.0)
        solution = solve_kernel_logistic(_PRIOR_VARIANCE * kernel, log_odds[:, fitted], targets[:, fitted], weights)
        coefficients[:, fitted] = _PRIOR_VARIANCE * solution
    return coefficients


def _estimate_absence(examples: MultiLabelExamples, log_odds: Tensor, kernel: Tensor) -> Tensor:
    """Return the confidence [N, M], from 0 to 1, that an example does not show a label.

    An image in `dog/` may also show an `animal` or a `person`. It counts against another label only if it resembles
    that label's positives, and its group scores clearly lower on that label than they do.
    """
    positives, groups = examples.is_present.float(), one_hot(examples.group_indices).float()
    positive_counts = positives.sum(0).clamp(min=1)
    positive_means = (positives * log_odds).sum(0) / positive_counts
    group_means = (groups.T @ log_odds / groups.sum(0).clamp(min=1)[:, None])[examples.group_indices]
    excess_gap = positive_means - group_means - _MIN_GAP - _GAP_UNCERTAINTY / positive_counts
    resemblance = (kernel @ positives / positive_counts / _CONFUSABLE_SIMILARITY).clamp(max=1).square()
    completeness = ((positives.sum(1) > 1).float().mean() / _COMPLETE_OVERLAP).clamp(max=1) * positives.amax(0)
    estimate = ((excess_gap / _GAP_TEMPERATURE).sigmoid() * resemblance).maximum(completeness)
    return torch.where(examples.is_absent, 1.0, estimate) * (1 - positives)


def solve_kernel_logistic(kernel: Tensor, log_odds: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return the c [N, C] that minimizes Σ weights · cross_entropy(log_odds + kernel·c, targets) + cᵀ·kernel·c / 2.

    The logistic loss has a curvature of at most 1/4. One preconditioner therefore bounds the Hessian of every label
    in every iteration, and Nesterov's method needs no line search.
    """
    bound = kernel * (weights.max() / 4)
    bound.diagonal().add_(1)
    preconditioner = torch.cholesky_inverse(torch.linalg.cholesky(bound))
    coefficients = previous_coefficients = previous_offsets = torch.zeros_like(log_odds)
    for iteration in range(_MAX_ITERATION_COUNT):
        lookahead = coefficients + iteration / (iteration + 3) * (coefficients - previous_coefficients)
        offsets = kernel @ lookahead
        gradient = weights * ((log_odds + offsets).sigmoid() - targets) + lookahead
        previous_coefficients, coefficients = coefficients, lookahead - preconditioner @ gradient
        if iteration and (offsets - previous_offsets).abs().max() < _TOLERANCE:
            break
        previous_offsets = offsets
    return coefficients
