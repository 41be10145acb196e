"""The text encoder, which maps packed token embeddings to one L2-normalized embedding per prompt."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dop_rt.models.layers import (
    BlockConfig,
    LayerNorm,
    Linear,
    Weights,
    build_blocks,
    filter_by_prefix,
    freeze_weight,
    l2_normalize,
)

_MASK_VALUE = -1e4  # finite in fp16, and its exponential is zero even in float64
_SUPPORTED_TEXT_KEYS = {
    *("context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio", "no_causal_mask", "pool_type"),
    *("proj_bias", "proj_type", "norm_kwargs", "act_kwargs", "hf_tokenizer_name", "tokenizer_kwargs", "eos_id"),
}


def is_supported(config: Mapping[str, Any]) -> bool:
    """Return whether the open_clip `config` is an image-text model whose text encoder `TextTower` implements."""
    text_config = config.get("text_cfg", {})
    return (
        "vision_cfg" in config
        and not config.keys() & {"multimodal_cfg", "audio_cfg", "genlip_cfg"}
        and {key for key, value in text_config.items() if value} <= _SUPPORTED_TEXT_KEYS
        and text_config.get("pool_type", "argmax") in ("argmax", "eos", "last")
    )


def _gather_slots(x: Tensor, indices: Tensor) -> Tensor:
    """Gather `indices` [R, P] along the second dimension of `x` [R, L, C], giving [R, P, C]."""
    return x.gather(1, indices.unsqueeze(-1).expand(-1, -1, x.shape[-1]))


class TextTower(nn.Module):
    """open_clip's text transformer, over the rows that `dop_rt.models.packing` builds."""

    def __init__(self, config: Mapping[str, Any], weights: Weights) -> None:
        super().__init__()
        text_config = config["text_cfg"]
        if config.get("quick_gelu"):
            activation = "quick"
        else:
            activation = text_config.get("act_kwargs", {}).get("approximate", "none")
        norm_epsilon = text_config.get("norm_kwargs", {}).get("eps", 1e-5)
        block_config = BlockConfig(text_config.get("heads", 8), activation, norm_epsilon)
        self.is_causal = not text_config.get("no_causal_mask")
        self.blocks, self.last_block = build_blocks(weights, block_config)
        self.position_embedding = freeze_weight(weights["positional_embedding"])
        self.norm = LayerNorm(filter_by_prefix(weights, "ln_final."), block_config)
        # A checkpoint's projection is either a matrix or a linear layer with a bias, if it has one.
        self.projection = freeze_weight(weights["text_projection"]) if "text_projection" in weights else None
        head_weights = filter_by_prefix(weights, "text_projection.")
        self.head = Linear(**head_weights) if head_weights else nn.Identity()

    def forward(self, embeddings: Tensor, positions: Tensor, reach: Tensor, ends: Tensor) -> Tensor:
        """Encode R rows of L slots, with up to P prompts per row.

        Args:
            embeddings: Token embeddings [R, L, W].
            positions: Each token's position in its prompt [R, L].
            reach: The exclusive end of each slot's subtree [R, L].
            ends: The slot at which each prompt is pooled [R, P].

        Returns:
            L2-normalized prompt embeddings [R, P, D].
        """
        x = embeddings.to(self.position_embedding.dtype) + F.embedding(positions, self.position_embedding)
        key_slots = torch.arange(x.shape[1], device=x.device)
        query_slots = key_slots.unsqueeze(1)
        is_visible = query_slots < reach.unsqueeze(1)  # [R, L, L]
        if self.is_causal:
            is_visible = is_visible & (key_slots <= query_slots)
        mask = (~is_visible).to(x.dtype) * _MASK_VALUE
        for block in self.blocks:
            x = block(x, mask.unsqueeze(1))
        x = self.norm(self.last_block(x, _gather_slots(x, ends), _gather_slots(mask, ends).unsqueeze(1)))
        return l2_normalize(self.head(x) if self.projection is None else x @ self.projection)
