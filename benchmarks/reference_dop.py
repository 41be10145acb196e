"""A reference DoP: the paper's method without optimisations, used as a baseline and as the tests' expected values."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.reference_clip import ReferenceClip, compute_marginal_entropy, select_confident_views

_LEARNING_RATE = 5e-3
_CONSISTENCY_SCALE = 100

# In each prompt, the style token replaces the first "photo", which follows "a".
_STYLE_TOKEN_OFFSET = 1
_STYLE_PROMPT = "a photo style photo"
_SAMPLE_PROMPT = "a photo style photo of a {}."
_CLASS_PROMPT = "a photo style of a {}."


class Refinement(NamedTuple):
    """The result of visual domain learning (VDL) on one image, with its intermediate values."""

    style_index: int
    confident_view_indices: Tensor
    losses: list[Tensor]  # one per step
    gradients: list[Tensor]  # one [W] per step
    token: Tensor  # [W] the refined style token
    scores: Tensor  # [M] probabilities


class ReferenceDop:
    """Holds K style tokens, initialised from `style_words`. Calling it maps view features [N, D] to scores [M]."""

    def __init__(self, clip: ReferenceClip, labels: Sequence[str], style_words: Sequence[str]) -> None:
        self._clip = clip
        self._labels = labels
        self._set_tokens(torch.stack([clip.embed_tokens(f"a {word}", 1).mean(0) for word in style_words]))

    def _set_tokens(self, tokens: Tensor) -> None:
        self.tokens = tokens.detach().clone()
        self.style_features = self._encode_styles(self.tokens)

    def _encode_labels(self, template: str, token: Tensor) -> Tensor:
        return self._clip.encode_text(
            [template.format(label) for label in self._labels], token[None], _STYLE_TOKEN_OFFSET
        )

    def _encode_styles(self, tokens: Tensor) -> Tensor:
        return torch.cat(
            [self._clip.encode_text([_STYLE_PROMPT], token[None], _STYLE_TOKEN_OFFSET) for token in tokens]
        )

    def compute_tdl_loss(self, tokens: Tensor) -> Tensor:
        """Return the diversity loss plus the consistency loss of `tokens` [K, W]."""
        style_features = self._encode_styles(tokens)
        indices = range(len(tokens))
        cosines = [(style_features[i] @ style_features[j]).abs() for i in indices for j in indices if i != j]
        consistency_losses = []
        for style_index, token in enumerate(tokens):
            logits = _CONSISTENCY_SCALE * self._encode_labels(_SAMPLE_PROMPT, token) @ style_features.T
            targets = torch.full((len(logits),), style_index, device=logits.device)
            consistency_losses.append(F.cross_entropy(logits, targets))
        return torch.stack(cosines).mean() + torch.stack(consistency_losses).mean()

    def learn_style_tokens(self, epoch_count: int = 10) -> None:
        """Run text domain learning (TDL), and update `tokens` and `style_features`."""
        tokens = self.tokens.clone().requires_grad_()
        optimizer = torch.optim.AdamW([tokens], lr=_LEARNING_RATE)
        for _ in range(epoch_count):
            optimizer.zero_grad()
            self.compute_tdl_loss(tokens).backward()
            optimizer.step()
        self._set_tokens(tokens)

    def refine_token(self, views: Tensor, rho: float = 0.1, step_count: int = 2) -> Refinement:
        """Run VDL on the nearest style token, with the most confident fraction `rho` of `views` [N, D]."""
        style_index = int((self.style_features @ views[0]).argmax())
        token = self.tokens[style_index].clone().requires_grad_()
        optimizer = torch.optim.AdamW([token], lr=_LEARNING_RATE)
        view_indices = None
        losses, gradients = [], []
        for _ in range(step_count):
            logits = self._clip.scale * views @ self._encode_labels(_CLASS_PROMPT, token).T
            if view_indices is None:
                view_indices = select_confident_views(logits.detach(), rho)
            optimizer.zero_grad()
            loss = compute_marginal_entropy(logits[view_indices])
            loss.backward()
            assert token.grad is not None
            losses.append(loss.detach())
            gradients.append(token.grad.clone())
            optimizer.step()
        assert view_indices is not None
        with torch.no_grad():
            scores = (self._clip.scale * self._encode_labels(_CLASS_PROMPT, token) @ views[0]).softmax(-1)
        return Refinement(style_index, view_indices, losses, gradients, token.detach(), scores)

    def __call__(self, views: Tensor) -> Tensor:
        return self.refine_token(views).scores
