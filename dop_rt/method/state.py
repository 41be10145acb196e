"""The tensors that the method's stages exchange.

B is the number of images, N of views, M of labels and K of styles. D is the embedding width.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dop_rt.config import Label
from dop_rt.method.tdl import StyleTokens
from dop_rt.utils.transfer import make_index


class LabelEmbeddings(NamedTuple):
    """Everything that depends on the labels but on no image."""

    labels: list[Label]
    anchor: Tensor  # [M, D], the prompt ensemble; zero if there is no anchor
    photo: Tensor  # [M, D], of "a photo of a {label}."
    styles: StyleTokens | None
    styled: Tensor | None  # [K, M, D], the class embeddings under each style; only if there is no anchor


class BatchState(NamedTuple):
    """What the stages so far have computed for some images."""

    views: Tensor  # [B, N, D]; view 0 is the unaugmented one
    confident_views: Tensor  # [B, kept, D]
    style_indices: Tensor  # [B]
    logit_offsets: Tensor  # [B, M] or [B, 1], added by adaptation to the logits of every stage
    logits: Tensor  # [B, M]; log-odds in multi-label mode

    def select_rows(self, rows: list[int] | slice) -> "BatchState":
        index = rows if isinstance(rows, slice) else make_index(rows, self.logits.device)
        return BatchState(*(tensor[index] for tensor in self))

    @classmethod
    def concatenate(cls, states: Sequence["BatchState"]) -> "BatchState":
        return states[0] if len(states) == 1 else cls(*map(torch.cat, zip(*states, strict=True)))


def compute_top2_margin(logits: Tensor) -> Tensor:
    """Return the difference [B] between the largest and second largest of `logits` [B, M]."""
    largest, second_largest = logits.topk(2).values.unbind(-1)
    return largest - second_largest


def find_low_margin_rows(logits: Tensor, margin: float) -> list[int]:
    """Return the rows whose top-2 margin is below `margin`. This synchronizes unless `margin` is infinite."""
    if margin == math.inf:
        return list(range(len(logits)))
    return (compute_top2_margin(logits) < margin).cpu().nonzero().flatten().tolist()
