"""Transductive adaptation: adjust the zero-shot logits with statistics of the unlabelled images being classified.

The fit runs expectation-maximisation on a sample of the images, the fit set. The symbols in the comments are those of
docs/adaptation.md.

Shapes: B images in a batch, N images in the fit set, M labels, A active labels (those that occur in the fit set), D
feature dimensions. All features are L2-normalised.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from dop_rt.method.logit_adapter import (
    DUPLICATE_COSINE,
    AdapterStep,
    LabelOverride,
    LogitAdapter,
    find_unique_rows,
    select_round_robin,
)

RECIPE_VERSION = 2  # Part of the `run` id of adapted rows. Increment it when the formulas or constants change.
MAX_SAMPLE_SIZE = 2000  # The fit is quadratic in the number of images, and more images add little accuracy.
MIN_SAMPLE_SIZE = 100  # With fewer distinct images, nothing is fitted.

_ITERATION_COUNT = 5
_NEIGHBOUR_COUNT = 5
_MIN_ACTIVE_COUNT = 0.5  # A label is active above this count n.
_AGREEMENT_RANGE = (0.1, 0.75)  # The neighbour agreements that map to a confidence weight t of 0 and 1.
_BALANCE_RANGE = (0.3, 0.7)  # The products of kappa and evenness that map to a balance u of 0 and 1.

_OUTLIER_LOGIT_MARGIN = 5.0  # An image's weight w is 0.5 if its maximum logit is this far below the upper quartile.
_LABELLED_SAMPLE_WEIGHT = 3.0  # The weight w of a user-labelled image.

_COVARIANCE_PSEUDO_COUNT = 1.5  # Per feature dimension: shrinks the covariance towards an isotropic one.
_RELIABILITY_PSEUDO_COUNT = 16.0  # The count n at which the reliability β(n) is 0.5.
_MIN_RELIABILITY = 0.01  # Keeps the log prior of an absent label finite.

_PRIOR_COEFFICIENT = 2.0
_VOTE_COEFFICIENT = 3.0
_EVIDENCE_COEFFICIENT = 0.3

_RETAINED_CONFIDENCE_GAIN = 0.4  # The fraction of the gain in mean top-1 probability that calibration keeps.
_CALIBRATION_LABEL_COUNT = 64  # Calibration uses only this many of each image's highest logits.
_BISECTION_STEP_COUNT = 12

_MIN_SUGGESTED_AGREEMENT = 0.6
_MAX_SUGGESTED_CONFIDENCE = 0.9  # Above this mean top-1 probability, few labels can improve.


class _Neighbourhood(NamedTuple):
    """The result of a nearest-neighbour search of B images in the fit set."""

    self_indices: Tensor  # [B] the image's index in the fit set; meaningless where `is_in_fit_set` is false
    is_in_fit_set: Tensor  # [B, 1]
    indices: Tensor  # [B, _NEIGHBOUR_COUNT] excluding the image itself


def _find_neighbours(features: Tensor, fit_features: Tensor) -> _Neighbourhood:
    """Search `fit_features` [N, D] for `features` [B, D] by cosine, after centring both on the fit set's mean."""
    cosines = features @ fit_features.T
    max_cosines, self_indices = cosines.max(1)
    mean = fit_features.mean(0)
    centred_features = fit_features - mean
    similarities = cosines - (features @ mean)[:, None] - centred_features @ mean
    similarities /= centred_features.norm(dim=1).clamp(min=1e-6)  # The query's norm does not affect the ranking.
    indices = similarities.masked_fill_(cosines > DUPLICATE_COSINE, -2).topk(_NEIGHBOUR_COUNT).indices
    return _Neighbourhood(self_indices, max_cosines[:, None] > DUPLICATE_COSINE, indices)


def _compute_reliability(counts: Tensor) -> Tensor:
    """Return β(n), the shrinkage factor in [0, 1) for a statistic that is estimated from n images."""
    return counts / (counts + _RELIABILITY_PSEUDO_COUNT)


@dataclass(frozen=True, eq=False)
class TransductiveAdapter(AdapterStep):
    """The statistics of the fit set, which can score any image, whether or not it is in the fit set."""

    fit_features: Tensor  # [N, D]
    feature_mean: Tensor  # [D] weighted by w
    whitening_matrix: Tensor  # [D, D]
    active_labels: Tensor  # [A] label indices
    responsibilities: Tensor  # [N, A] z
    label_counts: Tensor  # [A] n = Σ z
    feature_sums: Tensor  # [A, D] Σ zx, over whitened features
    label_bias: Tensor  # [A] b
    confidence_weight: float  # t
    balance: float  # u
    absent_label_fraction: float  # a
    inverse_temperature: float = 1.0

    def apply(self, features: Tensor, logits: Tensor) -> Tensor:
        whitened_features = (features - self.feature_mean) @ self.whitening_matrix
        neighbourhood = _find_neighbours(features, self.fit_features)
        _, adapted_logits = self.compute_logits(whitened_features, neighbourhood, logits)
        return self.inverse_temperature * adapted_logits

    def compute_logits(
        self, whitened_features: Tensor, neighbourhood: _Neighbourhood, logits: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return two uncalibrated tensors [B, M]: `logits` plus the absence term, and `logits` plus all terms.

        The estimates are leave-one-out: an image in the fit set is excluded from its counts, votes and label means.
        """
        self_responsibilities = self.responsibilities[neighbourhood.self_indices] * neighbourhood.is_in_fit_set
        counts = (self.label_counts - self_responsibilities).clamp(min=0)
        reliability = torch.zeros_like(logits).index_copy(1, self.active_labels, _compute_reliability(counts))
        absence_term = _PRIOR_COEFFICIENT * self.absent_label_fraction * (reliability + _MIN_RELIABILITY).log()
        prior_logits = logits + self.confidence_weight * absence_term

        votes = self.responsibilities[neighbourhood.indices].mean(1)  # v
        evidence = self._compute_evidence(whitened_features, self_responsibilities, counts, logits)  # g
        log_frequency = (1 + counts / _RELIABILITY_PSEUDO_COUNT).log()  # f
        # A label that scores high on many images is biased if the classes are balanced, and frequent otherwise.
        label_term = (1 - self.balance) * _PRIOR_COEFFICIENT * log_frequency - self.balance * self.label_bias
        cluster_term = _VOTE_COEFFICIENT * votes + _EVIDENCE_COEFFICIENT * evidence + label_term
        # A label with few images forms no cluster, so the cluster term does not move its images.
        offsets = self.confidence_weight * reliability.gather(1, logits.argmax(1, keepdim=True)) * cluster_term
        active_logits = prior_logits[:, self.active_labels] + offsets
        return prior_logits, prior_logits.index_copy(1, self.active_labels, active_logits)

    def _compute_evidence(
        self, whitened_features: Tensor, self_responsibilities: Tensor, counts: Tensor, logits: Tensor
    ) -> Tensor:
        """Return g [B, A]: each label's Gaussian log-likelihood, relative to its expectation under `logits` [B, M].

        The log-likelihood is x·μ - |μ|²/2, for the leave-one-out mean μ = (feature_sums - self_responsibilities·x) /
        clamped_counts. The products are expanded to avoid allocating a [B, A, D] tensor.
        """
        clamped_counts = counts.clamp(min=1)
        dot_products = whitened_features @ self.feature_sums.T
        self_products = self_responsibilities * whitened_features.square().sum(1, keepdim=True)
        squared_norms = self.feature_sums.square().sum(1) - self_responsibilities * (2 * dot_products - self_products)
        log_likelihood = (dot_products - self_products) / clamped_counts - squared_norms / clamped_counts**2 / 2
        expected_log_likelihood = (logits[:, self.active_labels].softmax(1) * log_likelihood).sum(1, keepdim=True)
        return _compute_reliability(counts) * (log_likelihood - expected_log_likelihood)


def _normalize_range(value: float, bounds: tuple[float, float]) -> float:
    """Map `value` linearly from `bounds` to [0, 1], and clamp it."""
    return min(1.0, max(0.0, (value - bounds[0]) / (bounds[1] - bounds[0])))


def _compute_sample_weights(logits: Tensor) -> Tensor:
    """Return w [N, 1], which is low for an image that matches no label."""
    max_logits = logits.amax(1, keepdim=True)
    return (max_logits - max_logits.quantile(0.75) + _OUTLIER_LOGIT_MARGIN).sigmoid()


def _compute_agreement(neighbourhood: _Neighbourhood, labels: Tensor, sample_weights: Tensor) -> float:
    """Return the weighted fraction of the fit set's neighbours that have the same label as their query image."""
    has_same_label = labels[neighbourhood.indices] == labels[:, None]
    return float((sample_weights * has_same_label).mean() / sample_weights.mean())


def _compute_balance(agreement: float, responsibilities: Tensor) -> float:
    """Return u, which is 1 if the active labels are equally frequent and form separate clusters.

    Frequencies alone are insufficient: if two labels divide a single class, they are even, but kappa is low.
    """
    chance_agreement = float(normalize(responsibilities.sum(0), p=1, dim=0).square().sum())
    kappa = (agreement - chance_agreement) / max(1 - chance_agreement, 1e-6)
    evenness = 1 / (chance_agreement * responsibilities.shape[1])
    return _normalize_range(kappa * evenness, _BALANCE_RANGE)


def _compute_whitening_matrix(centred_features: Tensor, responsibilities: Tensor) -> Tensor:
    """Return W [D, D] such that W·Wᵀ inverts the within-label covariance, shrunk towards its mean variance."""
    width = centred_features.shape[1]
    counts = responsibilities.sum(0)
    means = responsibilities.T @ centred_features / counts[:, None]
    total_scatter = (centred_features.T * responsibilities.sum(1)) @ centred_features
    scatter = total_scatter - (means.T * counts) @ means
    identity = torch.eye(width, device=scatter.device)
    prior_scatter = _COVARIANCE_PSEUDO_COUNT * scatter.trace() / counts.sum() * identity
    covariance = (scatter + prior_scatter) / (counts.sum() + _COVARIANCE_PSEUDO_COUNT * width)
    return torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), identity, upper=False).T


def _compute_mean_confidence(logits: Tensor) -> float:
    return float(logits.softmax(1).amax(1).mean())


def _fit_inverse_temperature(prior_logits: Tensor, adapted_logits: Tensor) -> float:
    """Return the scale in (0, 1] at which `adapted_logits` keep `_RETAINED_CONFIDENCE_GAIN` of their confidence gain.

    Self-training is overconfident, so most of the gain over `prior_logits` is removed.
    """
    top_logits = adapted_logits.topk(min(_CALIBRATION_LABEL_COUNT, adapted_logits.shape[1])).values
    prior_confidence = _compute_mean_confidence(prior_logits)
    adapted_confidence = _compute_mean_confidence(top_logits)
    target = (1 - _RETAINED_CONFIDENCE_GAIN) * prior_confidence + _RETAINED_CONFIDENCE_GAIN * adapted_confidence
    low, high = 0.0, 1.0
    for _ in range(_BISECTION_STEP_COUNT):
        middle = (low + high) / 2
        if _compute_mean_confidence(middle * top_logits) > target:
            high = middle
        else:
            low = middle
    return high


def _fit_adapter(features: Tensor, logits: Tensor, known_labels: Tensor) -> TransductiveAdapter | None:
    """Run expectation-maximisation on distinct images. Return None if they do not cluster by label."""
    is_labelled = known_labels[:, None] >= 0
    is_known_label = known_labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    sample_weights = torch.where(is_labelled, _LABELLED_SAMPLE_WEIGHT, _compute_sample_weights(logits))

    def compute_responsibilities(current_logits: Tensor) -> Tensor:
        return sample_weights * torch.where(is_labelled, is_known_label, current_logits.softmax(1))

    responsibilities = compute_responsibilities(logits)
    active_labels = (responsibilities.sum(0) > _MIN_ACTIVE_COUNT).nonzero()[:, 0]
    neighbourhood = _find_neighbours(features, features)
    agreement = _compute_agreement(neighbourhood, responsibilities.argmax(1), sample_weights)
    confidence_weight = _normalize_range(agreement, _AGREEMENT_RANGE)
    if not confidence_weight or not len(active_labels):
        return None

    responsibilities = responsibilities[:, active_labels]
    balance = _compute_balance(agreement, responsibilities)
    mean_logits = (sample_weights * logits[:, active_labels]).sum(0) / sample_weights.sum()
    feature_mean = (sample_weights * features).sum(0) / sample_weights.sum()
    whitening_matrix = _compute_whitening_matrix(features - feature_mean, responsibilities)
    whitened_features = (features - feature_mean) @ whitening_matrix
    for _ in range(_ITERATION_COUNT):
        adapter = TransductiveAdapter(
            fit_features=features,
            feature_mean=feature_mean,
            whitening_matrix=whitening_matrix,
            active_labels=active_labels,
            responsibilities=responsibilities,
            label_counts=responsibilities.sum(0),
            feature_sums=responsibilities.T @ whitened_features,
            label_bias=mean_logits - mean_logits.mean(),
            confidence_weight=confidence_weight,
            balance=balance,
            absent_label_fraction=1 - len(active_labels) / logits.shape[1],
        )
        prior_logits, adapted_logits = adapter.compute_logits(whitened_features, neighbourhood, logits)
        responsibilities = compute_responsibilities(adapted_logits)[:, active_labels]
    return replace(adapter, inverse_temperature=_fit_inverse_temperature(prior_logits, adapted_logits))


def fit_transductive(
    features: Tensor, logits: Tensor, known_labels: Tensor | None = None, few_shot_adapter: LogitAdapter | None = None
) -> LogitAdapter | None:
    """Fit an adapter on a sample of the images to classify.

    Args:
        features: L2-normalised features [N, D] of the sample, and of any corrections and few-shot examples.
        logits: Their zero-shot logits [N, M].
        known_labels: The user-assigned label index of each row [N], or -1 for an unlabelled row.
        few_shot_adapter: The result of `fit_few_shot`, if any. The returned adapter includes its steps.

    Returns:
        The adapter, or None if there are fewer than `MIN_SAMPLE_SIZE` distinct images. If the images do not cluster by
        label, the adapter has no transductive step.
    """
    features, logits = features.float(), logits.float()
    if known_labels is None:
        known_labels = torch.full((len(features),), -1, device=features.device)
    unlabelled_rows = (known_labels < 0).nonzero()[:, 0]
    labelled_rows = (known_labels >= 0).nonzero()[:, 0]
    rows = torch.cat([unlabelled_rows, labelled_rows[select_round_robin(known_labels[labelled_rows], MAX_SAMPLE_SIZE)]])
    rows = rows[find_unique_rows(features[rows])]
    if len(rows) < MIN_SAMPLE_SIZE:
        return None

    # The few-shot regression runs before the transductive step, and all label overrides run after it.
    few_shot_steps = few_shot_adapter.steps if few_shot_adapter else ()
    steps = [step for step in few_shot_steps if not isinstance(step, LabelOverride)]
    fit_logits = logits[rows] + LogitAdapter(tuple(steps)).compute_offsets(features[rows], logits[rows])
    if transductive_step := _fit_adapter(features[rows], fit_logits, known_labels[rows]):
        steps.append(transductive_step)
    steps += [step for step in few_shot_steps if isinstance(step, LabelOverride)]
    if len(labelled_rows):
        steps.append(LabelOverride(features[labelled_rows], known_labels[labelled_rows]))
    return LogitAdapter(tuple(steps))


def should_suggest_adaptation(features: Tensor, logits: Tensor) -> bool:
    """Return whether adaptation is likely to improve accuracy: the labels are uncertain, but the images cluster.

    A few hundred images' `features` [N, D] and zero-shot `logits` [N, M] are sufficient.
    """
    if _compute_mean_confidence(logits) > _MAX_SUGGESTED_CONFIDENCE:
        return False
    rows = find_unique_rows(features.float())
    if len(rows) < MIN_SAMPLE_SIZE:
        return False
    features, logits = features[rows].float(), logits[rows].float()
    neighbourhood = _find_neighbours(features, features)
    return (
        _compute_agreement(neighbourhood, logits.argmax(1), _compute_sample_weights(logits)) > _MIN_SUGGESTED_AGREEMENT
    )
