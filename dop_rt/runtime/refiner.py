"""Runs the cascade on the images that the first pass left pending."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from dop_rt.config import Label
from dop_rt.data.request import ImageRequest
from dop_rt.method.cascade import DopCascade, Stage, StageKind, blend_escalation_logits
from dop_rt.method.head import ClassificationHead
from dop_rt.method.prompts import CLASS_PROMPT, PromptBuilder
from dop_rt.method.state import BatchState, find_low_margin_rows
from dop_rt.models.packing import PackedPrompts
from dop_rt.runtime.image_embedder import ImageEmbedder
from dop_rt.utils.transfer import copy_to_device, make_index

_GRAPH_LENGTH_MULTIPLE = 16  # each prompt shape needs its own CUDA graph, so lengths are rounded up


class Escalation(NamedTuple):
    """A larger backbone, which replaces the other stages for the images whose top-2 margin is below `margin`."""

    embedder: ImageEmbedder
    head: ClassificationHead
    margin: float

    def compute_logits(self, requests: Sequence[ImageRequest]) -> Tensor:
        """Return its first-pass logits [B, M] on the host. A request that it cannot read fails."""
        batch = self.embedder.loader.load_batch([request.copy_input() for request in requests])
        loaded_rows = [row for row, request in enumerate(batch.requests) if not request.error]
        logits = torch.zeros(len(requests), len(self.head.label_embeddings.labels))
        with self.embedder.runner.activate():
            logits[loaded_rows] = self.head.compute_state(self.embedder.embed_batch(batch)).logits.cpu()
        for request, copy in zip(requests, batch.requests, strict=True):
            if copy.error:
                request.fail(copy.error)
        return logits


@dataclass(frozen=True)
class Refiner:
    """Alternates between the encoders and the cascade's arithmetic. Call it inside `runner.activate()`."""

    embedder: ImageEmbedder
    cascade: DopCascade
    stages: Sequence[Stage]
    escalation: Escalation | None = None

    @property
    def max_margin(self) -> float:
        """An image whose top-2 margin is at least this needs no refinement."""
        margins = [stage.margin for stage in self.stages]
        return max([*margins, self.escalation.margin if self.escalation else 0.0])

    def refine_logits(self, requests: Sequence[ImageRequest], state: BatchState) -> Tensor:
        """Return the final logits [B, M], and record each request's view count."""
        logits, active_rows = state.logits.clone(), list(range(len(requests)))
        if self.escalation and (rows := find_low_margin_rows(state.logits, self.escalation.margin)):
            escalation_logits = self.escalation.compute_logits([requests[row] for row in rows]).to(logits.device)
            logits[make_index(rows, logits.device)] = blend_escalation_logits(
                state.select_rows(rows), escalation_logits
            )
            for row in rows:
                requests[row].view_count, requests[row].is_escalated = 2, True
            active_rows = [row for row in active_rows if not requests[row].is_escalated]
            state = state.select_rows(active_rows)
        for stage in self.stages:
            if not (rows := find_low_margin_rows(state.logits, stage.margin)):
                break
            active_rows = [active_rows[row] for row in rows]
            state = self.run_stage(stage, [requests[row] for row in active_rows], state.select_rows(rows))
            logits[make_index(active_rows, logits.device)] = state.logits
            for row in active_rows:
                requests[row].view_count = state.views.shape[1]
        return logits

    def run_stage(self, stage: Stage, requests: Sequence[ImageRequest], state: BatchState) -> BatchState:
        if stage.kind is StageKind.REFINE_TOKEN:
            return state._replace(logits=self._run_vdl(state))
        views = state.views
        if view_range := range(views.shape[1], stage.view_count):
            views = torch.cat([views, self.embedder.embed_views(requests, view_range)], dim=1)
        return self.cascade.aggregate_views(state, views)

    def _run_vdl(self, state: BatchState) -> Tensor:
        """Return the refined logits. A chunk of images takes half of the memory that a single image may take."""
        cascade, text, label_embeddings = self.cascade, self.embedder.encoders.text, self.cascade.label_embeddings
        assert label_embeddings.styles
        tokens_per_image = self._get_prompts(cascade.select_shortlist(state.logits[:1])).ids[0].numel()
        chunk_size = max(1, self.embedder.runner.get_vdl_encoder(text).max_tokens // 2 // tokens_per_image)
        outputs = []
        for start in range(0, len(state.logits), chunk_size):
            chunk = state.select_rows(slice(start, start + chunk_size))
            shortlist = cascade.select_shortlist(chunk.logits)
            class_embeddings = self.embedder.runner.run_vdl(
                text,
                cascade.settings,
                label_embeddings.styles.tokens[chunk.style_indices],
                chunk.confident_views,
                label_embeddings.anchor[shortlist],
                self._get_prompts(shortlist),
            )
            outputs.append(cascade.compute_refined_logits(chunk, shortlist, class_embeddings))
        return torch.cat(outputs)

    def _get_prompts(self, shortlist: Tensor) -> PackedPrompts:
        if not self.cascade.has_shortlist:
            return self._all_prompts.expand_groups(len(shortlist))
        labels = self.cascade.label_embeddings.labels
        return self._pack_prompts([[labels[index] for index in row] for row in shortlist.tolist()])

    @cached_property
    def _all_prompts(self) -> PackedPrompts:
        return self._pack_prompts([self.cascade.label_embeddings.labels])

    def _pack_prompts(self, label_groups: Sequence[Sequence[Label]]) -> PackedPrompts:
        text = self.embedder.encoders.text
        builder = PromptBuilder(text.tokenizer)
        groups = (builder.tokenize_labels(CLASS_PROMPT, labels, True) for labels in label_groups)
        prompts = builder.pack(*groups, multiple=_GRAPH_LENGTH_MULTIPLE if self.embedder.runner.is_compiled else 1)
        return PackedPrompts(*(copy_to_device(tensor, text.target.device) for tensor in prompts))
