"""Multi-label scores: an image's cosine with each label, standardised against a background vocabulary of nouns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_MAX_RANK = 48  # Keeps the stored model under 200 kB for feature widths up to 2,000.
_LOG_ODDS_PER_STANDARD_DEVIATION = 2.0
_MIN_UNMATCHED_FRACTION = 0.25
_MIN_UNMATCHED_COUNT = 5


@dataclass(frozen=True, eq=False)
class BackgroundModel:
    """The mean and low-rank covariance of a vocabulary's text features. The field names are stored tensor keys."""

    mean: Tensor  # [D]
    axes: Tensor  # [R, D] the orthonormal principal axes
    variances: Tensor  # [R + 1] the variance along each axis, then the isotropic residual variance

    @classmethod
    def fit(cls, noun_features: Tensor) -> "BackgroundModel":
        """Fit the model to the L2-normalised prompt-ensemble features [V, D] of `NOUNS`."""
        noun_features = noun_features.float()
        noun_count, width = noun_features.shape
        mean = noun_features.mean(0)
        _, singular_values, axes = torch.linalg.svd(noun_features - mean, full_matrices=False)
        variances = singular_values**2 / noun_count
        rank = min(_MAX_RANK, len(singular_values) - 1)
        residual_variance = variances[rank:].sum(0, keepdim=True) / (width - rank)
        return cls(mean, axes[:rank].half().contiguous(), torch.cat([variances[:rank], residual_variance]))

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the fields by name, as the constructor accepts them."""
        return dict(vars(self))

    def limit_distances(self, label_features: Tensor) -> Tensor:
        """Move each of `label_features` [M, D] towards `mean` until it is no farther than the nouns' RMS distance.

        A z-score is proportional to that distance, so a specific label would otherwise pass on loosely related images.
        """
        rank, width = self.axes.shape
        noun_distance = (self.variances[:-1].sum() + (width - rank) * self.variances[-1]).sqrt()
        deviations = label_features - self.mean
        ratios = noun_distance / deviations.norm(dim=1, keepdim=True)
        return torch.where(ratios < 1, self.mean + ratios * deviations, label_features)

    def compute_scores(self, features: Tensor, label_features: Tensor, threshold: float) -> Tensor:
        """Score each label independently of the others.

        Args:
            features: L2-normalised image features [B, D].
            label_features: L2-normalised prompt-ensemble features [M, D].
            threshold: The z-score that maps to a score of 0.5.

        Returns:
            Scores [B, M] in (0, 1).
        """
        return self.compute_log_odds(features, label_features, threshold).sigmoid()

    def compute_log_odds(self, features: Tensor, label_features: Tensor, threshold: float) -> Tensor:
        """Return the log-odds [B, M] of the scores of `compute_scores`."""
        features = features.float()
        squared_projections = (features @ self.axes.float().T).square()
        squared_residual = (1 - squared_projections.sum(1, keepdim=True)).clamp(min=0)
        variance = torch.cat([squared_projections, squared_residual], 1) @ self.variances
        standard_deviation = variance.clamp(min=1e-12).sqrt()
        z_scores = (features @ label_features.float().T - (features @ self.mean)[:, None]) / standard_deviation[:, None]
        return _LOG_ODDS_PER_STANDARD_DEVIATION * (z_scores - threshold)


@dataclass(frozen=True, eq=False)
class MultiLabelScorer:
    """The zero-shot log-odds of one label set. A negation scores 1 minus the score of the label that it negates."""

    background: BackgroundModel
    threshold: float
    label_features: Tensor  # [M, D]
    source_indices: Tensor  # [M] the index of the label that each label negates, or else its own index
    signs: Tensor  # [M] -1 for a negation, and otherwise 1
    has_negations: bool

    @classmethod
    def from_negations(
        cls, negations: Mapping[int, int], label_features: Tensor, background: BackgroundModel, threshold: float
    ) -> Self:
        """Build a scorer of `label_features` [M, D]. `negations` maps a negation's index to the negated label's."""
        indices, device = range(len(label_features)), label_features.device
        source_indices = torch.tensor([negations.get(index, index) for index in indices], device=device)
        signs = torch.tensor([-1.0 if index in negations else 1.0 for index in indices], device=device)
        return cls(background, threshold, label_features[source_indices], source_indices, signs, bool(negations))

    def compute_log_odds(self, features: Tensor) -> Tensor:
        """Return log-odds [B, M] for image `features` [B, D]."""
        return self.signs * self.background.compute_log_odds(features, self.label_features, self.threshold)


def should_suggest_multi_label(unmatched_count: int, image_count: int) -> bool:
    """Return whether to suggest `--multi-label` when `unmatched_count` of `image_count` images score below 0.5."""
    return unmatched_count >= max(_MIN_UNMATCHED_COUNT, _MIN_UNMATCHED_FRACTION * image_count)
