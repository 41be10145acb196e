"""Zero-shot CLIP, TPT and ZERO. Each maps one image's view features [N, D], centre view first, to scores [M]."""

from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks.reference_clip import ReferenceClip, compute_marginal_entropy, select_confident_views

_TPT_LEARNING_RATE = 5e-3
_TPT_VIEW_FRACTION = 0.1
_ZERO_VIEW_FRACTION = 0.3


def make_photo_prompts(labels: Sequence[str]) -> list[str]:
    """Return CLIP's standard prompt for each label."""
    return [f"a photo of a {label}." for label in labels]


class ZeroShot:
    """Zero-shot CLIP on the centre view, with precomputed class features."""

    def __init__(self, clip: ReferenceClip, labels: Sequence[str]) -> None:
        with torch.no_grad():
            self.class_features = clip.encode_text(make_photo_prompts(labels))  # [M, D]
        self._logit_scale = clip.scale

    def __call__(self, views: Tensor) -> Tensor:
        return (self._logit_scale * views[0] @ self.class_features.T).softmax(-1)


class Tpt:
    """Test-time prompt tuning (Shu et al., 2022): one optimizer step on the four tokens of "a photo of a"."""

    def __init__(self, clip: ReferenceClip, labels: Sequence[str]) -> None:
        self._clip = clip
        self._prompts = make_photo_prompts(labels)
        self._initial_context = clip.embed_tokens("a photo of a")

    def __call__(self, views: Tensor) -> Tensor:
        context = self._initial_context.clone().requires_grad_()
        optimizer = torch.optim.AdamW([context], lr=_TPT_LEARNING_RATE)
        scaler = torch.amp.GradScaler(init_scale=1000, enabled=self._clip.autocast_dtype == torch.float16)
        logits = self._clip.scale * views @ self._clip.encode_text(self._prompts, context).T
        view_indices = select_confident_views(logits.detach(), _TPT_VIEW_FRACTION)
        scaler.scale(compute_marginal_entropy(logits[view_indices])).backward()
        scaler.step(optimizer)
        with torch.no_grad():
            return (self._clip.scale * views[0] @ self._clip.encode_text(self._prompts, context).T).softmax(-1)


class Zero:
    """ZERO (Farina et al., 2024): a majority vote of the most confident 30% of the views. Later views break ties."""

    def __init__(self, class_features: Tensor, logit_scale: float) -> None:
        self._class_features = class_features
        self._logit_scale = logit_scale

    def __call__(self, views: Tensor) -> Tensor:
        logits = self._logit_scale * views @ self._class_features.T
        predictions = logits[select_confident_views(logits)].argmax(-1)
        voting_view_count = max(1, int(_ZERO_VIEW_FRACTION * len(views)))
        votes = torch.bincount(predictions[:voting_view_count], minlength=len(self._class_features)).float()
        # The next view that predicts a top-voted label adds half a vote. Without a tie, the result stays the same.
        is_top_voted = votes == votes.max()
        remaining_predictions = predictions[voting_view_count:]
        votes[remaining_predictions[is_top_voted[remaining_predictions]][:1]] += 0.5
        return votes / votes.sum()
