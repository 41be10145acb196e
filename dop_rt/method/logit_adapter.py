"""Adapters that are fitted on images and add offsets to the zero-shot logits. docs/learning.md has the formulas.

Shapes: B images in a batch, N images in a fit, M labels, D feature dimensions. All features are L2-normalised.
"""

from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor

DUPLICATE_COSINE = 0.9999  # Two features with a higher cosine are treated as the same image.
_OVERRIDE_MARGIN = 20.0  # How far a user-assigned label's logit is set above the maximum logit.


@dataclass(frozen=True, eq=False)
class AdapterStep:
    """A fitted transformation of logits. An image's result is independent of the other images in its batch."""

    def apply(self, features: Tensor, logits: Tensor) -> Tensor:
        """Return the adapted logits [B, M] for `features` [B, D] and `logits` [B, M]."""
        raise NotImplementedError

    def to(self, device: torch.device | str) -> Self:
        """Return a copy with all tensor fields on `device`."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: value.to(device) for name, value in values.items() if isinstance(value, Tensor)})


@dataclass(frozen=True, eq=False)
class LabelOverride(AdapterStep):
    """Forces user-labelled images to their assigned label. If an image is listed twice, the last entry applies."""

    features: Tensor  # [N, D]
    labels: Tensor  # [N] label indices

    def apply(self, features: Tensor, logits: Tensor) -> Tensor:
        is_match = features @ self.features.T > DUPLICATE_COSINE
        last_match = (is_match * torch.arange(len(self.labels), device=is_match.device)).amax(1, keepdim=True)
        overridden = logits.scatter(1, self.labels[last_match], logits.amax(1, keepdim=True) + _OVERRIDE_MARGIN)
        return torch.where(is_match.any(1, keepdim=True), overridden, logits)


@dataclass(frozen=True, eq=False)
class LogitAdapter:
    """A sequence of adapter steps, applied in order. With no steps, all offsets are zero."""

    steps: tuple[AdapterStep, ...] = ()

    def compute_offsets(self, features: Tensor, logits: Tensor) -> Tensor:
        """Return the offsets [B, M] to add to the zero-shot `logits` [B, M] of images with `features` [B, D]."""
        features = features.float()
        adapted_logits = logits.float()
        for step in self.steps:
            adapted_logits = step.apply(features, adapted_logits)
        return adapted_logits - logits

    def to(self, device: torch.device | str) -> "LogitAdapter":
        """Return a copy with all steps on `device`."""
        return LogitAdapter(tuple(step.to(device) for step in self.steps))


def select_round_robin(labels: Tensor, max_count: int) -> Tensor:
    """Return at most `max_count` ascending indices into `labels` [N], selected round-robin over the labels."""
    sorted_labels, indices = labels.sort(stable=True)
    first_of_label = torch.searchsorted(sorted_labels, sorted_labels)
    rank_in_label = torch.arange(len(indices), device=indices.device) - first_of_label
    return indices[rank_in_label.argsort(stable=True)[:max_count]].sort().values


def find_unique_rows(features: Tensor) -> Tensor:
    """Return the row indices of `features` [N, D] that remain when only the last of any duplicates is kept."""
    has_later_duplicate = (features @ features.T > DUPLICATE_COSINE).triu(1).any(1)
    return (~has_later_duplicate).nonzero()[:, 0]
