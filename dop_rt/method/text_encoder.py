"""Embeds packed prompts, with a style token in their placeholder position."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dop_rt.models.layers import l2_normalize
from dop_rt.models.packing import STYLE_TOKEN_ID, PackedPrompts
from dop_rt.utils.transfer import copy_to_device


@dataclass
class TextEncoder:
    """A text tower with its token embeddings.

    Attributes:
        token_embeddings: [vocabulary, W].
        tower: Maps token embeddings and their packing indices to prompt embeddings.
        max_tokens: The maximum number of tokens whose activations are held at once.
    """

    token_embeddings: Tensor
    tower: Callable[..., Tensor]
    max_tokens: int

    def __call__(self, prompts: PackedPrompts, style_tokens: Tensor | None = None) -> Tensor:
        """Return embeddings [G, M, D]. Row g of `style_tokens` [G, W] fills group g; one group is broadcast to all."""
        prompts = PackedPrompts(*(copy_to_device(tensor, self.token_embeddings.device) for tensor in prompts))
        inputs = F.embedding(prompts.ids.clamp(min=0), self.token_embeddings)
        if style_tokens is not None:
            prompts = prompts.expand_groups(len(style_tokens))
            inputs = torch.where((prompts.ids == STYLE_TOKEN_ID).unsqueeze(-1), style_tokens[:, None, None], inputs)
        rows = [tensor.flatten(0, 1) for tensor in (inputs, prompts.positions, prompts.reach, prompts.ends)]
        embeddings = self._run_in_chunks(rows).reshape(len(inputs), prompts.ends[0].numel(), -1)
        embeddings = F.pad(embeddings, (0, 0, 0, 1))  # a zero row, selected by labels with fewer synonyms
        first_indices, *synonym_indices = prompts.order.split(1, dim=-1)
        total = embeddings.take_along_dim(first_indices, dim=1)
        for indices in synonym_indices:
            total = total + embeddings.take_along_dim(indices, dim=1)
        return l2_normalize(total) if synonym_indices else total

    def _run_in_chunks(self, rows: list[Tensor]) -> Tensor:
        """Bound memory for any number of labels: the backward pass recomputes every chunk but the last."""
        chunk_size = max(1, self.max_tokens // rows[0].shape[1])
        *chunks, last_chunk = zip(*(tensor.split(chunk_size) for tensor in rows), strict=True)
        if rows[0].requires_grad:
            outputs = [
                checkpoint(self.tower, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks
            ]
        else:
            outputs = [self.tower(*chunk) for chunk in chunks]
        return torch.cat([*outputs, self.tower(*last_chunk)])
