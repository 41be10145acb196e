"""The first pass: image embeddings in, logits and top-k labels out. Nothing here synchronizes with the host."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from dop_rt.config import OutputConfig, Settings
from dop_rt.method.logit_adapter import DUPLICATE_COSINE, LogitAdapter
from dop_rt.method.multi_label import MultiLabelScorer
from dop_rt.method.state import BatchState, LabelEmbeddings, compute_top2_margin


class TopK(NamedTuple):
    """What predictions are built from."""

    style_indices: Tensor  # [B]
    label_indices: Tensor  # [B, k], best first
    scores: Tensor  # [B, k]
    cosines: Tensor  # [B, k] in multi-label mode; otherwise [B, 1], of the best label


class FirstPassOutput(NamedTuple):
    """The output of `ClassificationHead`. It is flat so that a CUDA graph can return it."""

    embeddings: Tensor  # [B, D]
    logit_offsets: Tensor
    logits: Tensor
    is_pending: Tensor  # [B], true where `top_k` is not final
    style_indices: Tensor
    label_indices: Tensor
    scores: Tensor
    cosines: Tensor

    @property
    def state(self) -> BatchState:
        views = self.embeddings.unsqueeze(1)
        return BatchState(views, views, self.style_indices, self.logit_offsets, self.logits)

    @property
    def top_k(self) -> TopK:
        return TopK(self.style_indices, self.label_indices, self.scores, self.cosines)


@dataclass(frozen=True, eq=False)
class ClassificationHead:
    """Scores image embeddings against one label set.

    Attributes:
        scale: The factor from a cosine to a logit.
        pending_margin: An image whose top-2 margin is below this goes on to the cascade.
        adapter: What was fitted to examples and unlabelled images.
        example_embeddings: [examples, D]. An image that duplicates an example keeps that example's labels.
        scorer: Replaces the scaled cosines in multi-label mode, and if a label negates another.
    """

    label_embeddings: LabelEmbeddings
    settings: Settings
    scale: float
    output: OutputConfig = field(default_factory=OutputConfig)
    pending_margin: float = 0.0
    adapter: LogitAdapter = field(default_factory=LogitAdapter)
    example_embeddings: Tensor | None = None
    scorer: MultiLabelScorer | None = None

    def __call__(self, embeddings: Tensor, style_indices: Tensor | None = None) -> FirstPassOutput:
        """Run the first pass on `embeddings` [B, D]. `style_indices` [B] overrides the style selection."""
        state = self.compute_state(embeddings, style_indices)
        scores = self.compute_scores(state)
        top_k = self.select_top_k(state, scores, self.top_k_count)
        if self.pending_margin:
            is_pending = compute_top2_margin(state.logits) < self.pending_margin
        else:
            is_pending = embeddings.new_zeros(len(embeddings), dtype=torch.bool)
        if self.output.multi_label:
            is_pending |= self.count_passing_labels(scores) > self.top_k_count
        if self.example_embeddings is not None:
            is_pending |= self.match_examples(embeddings).any(1)
        return FirstPassOutput(embeddings, state.logit_offsets, state.logits, is_pending, *top_k)

    @property
    def top_k_count(self) -> int:
        return min(self.output.top_k, len(self.label_embeddings.labels))

    @property
    def complement(self) -> MultiLabelScorer | None:
        """`scorer`, if a label negates another."""
        return self.scorer if self.scorer and self.scorer.has_negations else None

    @property
    def class_embeddings(self) -> Tensor:
        """[M, D], independent of any style."""
        return self.label_embeddings.anchor if self.settings.has_anchor else self.label_embeddings.photo

    def compute_state(self, embeddings: Tensor, style_indices: Tensor | None = None) -> BatchState:
        """Select a style for each of `embeddings` [B, D], and compute its adapted logits."""
        text = self.label_embeddings
        if style_indices is None:
            style_indices = self._select_styles(embeddings)
        if self.scorer:
            logits = self.compute_zero_shot_logits(embeddings)
        elif text.styled is None:
            logits = self.scale * (embeddings @ text.anchor.T)
        else:  # scoring under every style is cheaper than gathering each image's class embeddings
            rows = torch.arange(len(embeddings), device=embeddings.device)
            logits = self.scale * (embeddings @ text.styled.mT)[style_indices, rows]
        if self.adapter.steps:
            offsets = self.adapter.compute_offsets(embeddings, logits)
            logits = logits + offsets
        else:
            offsets = embeddings.new_zeros(embeddings.shape[0], 1)
        views = embeddings.unsqueeze(1)
        return BatchState(views, views, style_indices, offsets, logits)

    def compute_zero_shot_logits(self, embeddings: Tensor) -> Tensor:
        """Return logits [B, M] with neither a style nor adaptation. In multi-label mode, they are log-odds."""
        if not self.scorer:
            return self.scale * embeddings @ self.class_embeddings.T
        log_odds = self.scorer.compute_log_odds(embeddings)
        # softmax([x / 2, -x / 2]) is [sigmoid(x), 1 - sigmoid(x)]
        return log_odds if self.output.multi_label else log_odds / 2

    def compute_scores(self, state: BatchState) -> Tensor:
        """Return scores [B, M]: softmax probabilities, or independent scores in multi-label mode."""
        return state.logits.sigmoid() if self.output.multi_label else state.logits.softmax(-1)

    def select_top_k(self, state: BatchState, scores: Tensor, count: int) -> TopK:
        top_scores, label_indices = scores.topk(count)
        embeddings, photo = state.views[:, 0], self.label_embeddings.photo
        if self.output.multi_label:
            cosines = (embeddings @ photo.T).gather(1, label_indices)
        else:
            cosines = (embeddings * photo[label_indices[:, 0]]).sum(-1, keepdim=True)
        return TopK(state.style_indices, label_indices, top_scores, cosines)

    def count_passing_labels(self, scores: Tensor) -> Tensor:
        """Return how many labels [B] reach the lowest threshold. Only that many of the best can pass their own."""
        return (scores >= self.output.thresholds.lowest_passing_score).sum(1)

    def match_examples(self, embeddings: Tensor) -> Tensor:
        """Return a mask [B, examples] of the examples that each image duplicates."""
        assert self.example_embeddings is not None
        return embeddings @ self.example_embeddings.T > DUPLICATE_COSINE

    def _select_styles(self, embeddings: Tensor) -> Tensor:
        if styles := self.label_embeddings.styles:
            return (embeddings @ styles.features.T).argmax(-1)
        return embeddings.new_zeros(embeddings.shape[0], dtype=torch.int64)
