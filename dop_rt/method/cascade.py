"""The stages that follow the first pass for a low-margin image: escalation, more views, and VDL."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from dop_kernels import Ops
from dop_rt.config import Settings
from dop_rt.method.state import BatchState, LabelEmbeddings

_MAX_GATHERED_EMBEDDINGS = 2**17  # images times labels, in one call of the confidence filter
_ESCALATION_WEIGHT = 2 / 3  # of the larger backbone's logits
_MARGIN_DECAY = 1 / 8  # for each stage: a later one costs more and corrects less, so it gets only the closest ties
_MIN_PROBABILITY = 1e-37  # keeps the logarithm finite


class StageKind(Enum):
    AGGREGATE_VIEWS = auto()
    REFINE_TOKEN = auto()


class Stage(NamedTuple):
    kind: StageKind
    margin: float  # the stage runs on the images whose top-2 margin is still below this
    view_count: int  # that an image has after the stage


def build_stages(settings: Settings, exit_margin: float) -> list[Stage]:
    """Return the stages in order. With early exit, the second view has its own stage, since it is often enough."""
    steps = []
    if settings.uses_vdl or (settings.styles and settings.blend):
        view_counts = {min(2, settings.views), settings.views} if settings.early_exit else {settings.views}
        steps += [(StageKind.AGGREGATE_VIEWS, count) for count in sorted(view_counts) if count > 1]
    if settings.uses_vdl:
        steps.append((StageKind.REFINE_TOKEN, settings.views))
    margin = exit_margin if settings.early_exit else math.inf
    return [Stage(kind, margin * _MARGIN_DECAY**index, count) for index, (kind, count) in enumerate(steps)]


def blend_escalation_logits(state: BatchState, escalation_logits: Tensor) -> Tensor:
    """Return the weighted mean [B, M] of the first pass's logits and the larger backbone's."""
    return state.logits.lerp(escalation_logits + state.logit_offsets, _ESCALATION_WEIGHT)


def redistribute_probabilities(probabilities: Tensor, shortlist: Tensor, logits: Tensor) -> Tensor:
    """Divide the total probability of the `shortlist` labels [B, S] among them by their new `logits` [B, S].

    VDL shifts all logits of an image together, so the new logits are not comparable with the other labels' old ones.
    A row whose new logits are not finite keeps its `probabilities` [B, M].
    """
    shortlist_mass = probabilities.gather(1, shortlist).sum(-1, keepdim=True)
    updated = probabilities.scatter(1, shortlist, shortlist_mass * logits.softmax(-1))
    return torch.where(logits.isfinite().all(-1, keepdim=True), updated, probabilities)


@dataclass(frozen=True)
class DopCascade:
    """The tensor arithmetic of the stages, for one label set. The pipeline runs the encoders between the calls."""

    label_embeddings: LabelEmbeddings
    settings: Settings
    scale: float
    ops: Ops

    def aggregate_views(self, state: BatchState, views: Tensor) -> BatchState:
        """Return `state` with `views` [B, N, D], and with the logits of the confident views' mean prediction."""
        text = self.label_embeddings
        kept_count = self.settings.count_kept_views(views.shape[1])
        chunk_size = max(1, _MAX_GATHERED_EMBEDDINGS // len(text.labels))
        outputs = []
        for chunk, style_indices in zip(views.split(chunk_size), state.style_indices.split(chunk_size), strict=True):
            classes = text.anchor.expand(len(chunk), -1, -1) if text.styled is None else text.styled[style_indices]
            outputs.append(self.ops.select_confident_views(chunk, classes, kept_count, self.scale))
        kept_indices, probabilities = map(torch.cat, zip(*outputs, strict=True))
        return state._replace(
            views=views,
            confident_views=views.take_along_dim(kept_indices.unsqueeze(-1), dim=1),
            logits=probabilities.clamp(min=_MIN_PROBABILITY).log() + state.logit_offsets,
        )

    @property
    def has_shortlist(self) -> bool:
        """Whether VDL differentiates only some of the labels."""
        return 0 < self.settings.shortlist < len(self.label_embeddings.labels)

    def select_shortlist(self, logits: Tensor) -> Tensor:
        """Return the indices [B, S] of the labels that VDL differentiates."""
        if self.has_shortlist:
            return logits.topk(self.settings.shortlist).indices
        return torch.arange(logits.shape[1], device=logits.device).expand(len(logits), -1)

    def compute_refined_logits(self, state: BatchState, shortlist: Tensor, class_embeddings: Tensor) -> Tensor:
        """Return logits [B, M], given the `shortlist` labels' `class_embeddings` [B, S, D] after VDL."""
        before = state.logits.softmax(-1)
        cosines = (class_embeddings * state.views[:, :1]).sum(-1)
        offsets = state.logit_offsets.expand_as(before).gather(1, shortlist)
        after = redistribute_probabilities(before, shortlist, self.scale * cosines + offsets)
        probabilities = (after + before) / 2 if self.settings.blend else after
        return probabilities.clamp(min=_MIN_PROBABILITY).log()
