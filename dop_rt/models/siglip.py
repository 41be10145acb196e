"""SigLIP and SigLIP 2 (Zhai et al., 2023; Tschannen et al., 2025)."""

import re
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from dop_rt.models.family import ModelConfig, ModelFamily
from dop_rt.models.layers import (
    Block,
    BlockConfig,
    LayerNorm,
    Linear,
    Mlp,
    Weights,
    filter_by_prefix,
    freeze_weight,
    l2_normalize,
    split_block_weights,
)
from dop_rt.models.open_clip_tower import OpenClipTower
from dop_rt.models.token_merging import MergingBlock, TokenMergingConfig

_TOKEN_MERGING_CONFIGS = {("vit_base_patch16_siglip_224", 256000): TokenMergingConfig(block_index=6, token_count=128)}
"""Keyed by timm model name and vocabulary size. Lists only the models whose accuracy loss has been measured."""

_TIMM_TO_OPEN_CLIP_NAMES = {
    "norm1.": "ln_1.",
    "norm2.": "ln_2.",
    "attn_pool.norm.": "attn_pool.ln_2.",
    "attn.qkv.": "attn.in_proj_",
    "attn.proj.": "attn.out_proj.",
    "mlp.fc1.": "mlp.c_fc.",
    "mlp.fc2.": "mlp.c_proj.",
}


def _rename_timm_weights(weights: Weights) -> Weights:
    """Return `weights` under the open_clip names that `dop_rt.models.layers` expects."""
    pattern = "|".join(map(re.escape, _TIMM_TO_OPEN_CLIP_NAMES))
    return {
        re.sub(pattern, lambda match: _TIMM_TO_OPEN_CLIP_NAMES[match[0]], name): weight
        for name, weight in weights.items()
    }


class AttentionPool(nn.Module):
    """Attention pooling with a single learned query.

    The query is constant, so it is folded into the key projection, and the scores are one matrix multiplication.
    The value projection is applied after the weighted sum: once per head instead of once per token.
    """

    def __init__(self, weights: Weights, config: BlockConfig) -> None:
        super().__init__()
        query = F.linear(weights["latent"], **filter_by_prefix(weights, "q.")).view(config.head_count, 1, -1)
        head_width = query.shape[-1]
        key_weight, value_weight = weights["kv.weight"].view(2, config.head_count, head_width, -1)  # [H, W/H, W]
        # The key bias adds the same value to all of a head's scores, so the softmax cancels it.
        self.score_weight = freeze_weight((query @ key_weight).squeeze(1) * head_width**-0.5)
        self.value_weight = freeze_weight(value_weight)
        self.value_bias = freeze_weight(weights["kv.bias"].chunk(2)[1])
        self.out_proj = Linear(**filter_by_prefix(weights, "proj."))
        self.mlp = Mlp(weights, config)

    def forward(self, x: Tensor, attention_bias: Tensor | None) -> Tensor:
        """Pool the tokens `x` [B, L, W] into [B, W]. `attention_bias` [B, 1, L] is added to the scores."""
        scores = self.score_weight @ x.mT
        context = (scores if attention_bias is None else scores + attention_bias).softmax(-1) @ x  # [B, H, W]
        values = (context.transpose(0, 1) @ self.value_weight.mT).transpose(0, 1).flatten(1)
        return self.mlp(self.out_proj(values + self.value_bias))


class PooledTransformer(nn.Module):
    """A ViT with attention pooling instead of a class token, and optional token merging."""

    def __init__(self, config: BlockConfig, weights: Weights, token_merging: TokenMergingConfig | None = None) -> None:
        super().__init__()
        weights = _rename_timm_weights(filter_by_prefix(weights, "trunk."))
        self.patch_weight = freeze_weight(weights["patch_embed.proj.weight"])
        self.patch_bias = freeze_weight(weights["patch_embed.proj.bias"])
        self.position_embedding = freeze_weight(weights["pos_embed"])
        self.blocks = nn.ModuleList(
            MergingBlock(block_weights, config, token_merging.token_count)
            if token_merging and index == token_merging.block_index
            else Block(block_weights, config)
            for index, block_weights in enumerate(split_block_weights(weights, "blocks."))
        )
        self.norm = LayerNorm(filter_by_prefix(weights, "norm."), config)
        self.pool = AttentionPool(filter_by_prefix(weights, "attn_pool."), config)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map normalized `pixels` [B, 3, size, size] to L2-normalized embeddings [B, D]."""
        patch_size = self.patch_weight.shape[-1]
        x = F.conv2d(pixels.to(self.patch_weight.dtype), self.patch_weight, self.patch_bias, stride=patch_size)
        x = x.flatten(2).transpose(1, 2) + self.position_embedding  # [B, patches, W]
        attention_bias: Tensor | None = None
        for block in self.blocks:
            if isinstance(block, MergingBlock):
                x, attention_bias = block(x, None)
            else:
                x = block(x, None if attention_bias is None else attention_bias[:, None])
        return l2_normalize(self.pool(self.norm(x), attention_bias))


def _extract_config(model: Any) -> ModelConfig:
    """Return the `BlockConfig` values as "pooled_vit", or {} if `PooledTransformer` cannot run `model`.

    The values are not in open_clip's configuration: timm hard-codes them, and they vary with the model size.
    """
    trunk = getattr(model.visual, "trunk", None)
    is_headless_vit = type(trunk).__name__ == "VisionTransformer" and not list(model.visual.head.parameters())
    if not trunk or not is_headless_vit:
        return {}
    if trunk.cls_token is not None or trunk.global_pool != "map" or trunk.num_classes:
        return {}
    block = trunk.blocks[0]
    activation = "tanh" if "tanh" in repr(block.mlp.act).lower() else "none"
    return {"pooled_vit": [block.attn.num_heads, activation, block.norm1.eps]}


def _is_pooled_vit(config: ModelConfig) -> bool:
    return "pooled_vit" in config


def _build_image_tower(config: ModelConfig, weights: Weights) -> nn.Module:
    if not _is_pooled_vit(config):
        return OpenClipTower(config, weights)
    return PooledTransformer(BlockConfig(*config["pooled_vit"]), weights)


def _get_token_merging(config: ModelConfig) -> TokenMergingConfig | None:
    model_key = (config["vision_cfg"].get("timm_model_name"), config["text_cfg"].get("vocab_size"))
    return _TOKEN_MERGING_CONFIGS.get(model_key) if _is_pooled_vit(config) else None


def _build_approximate_tower(config: ModelConfig, weights: Weights, precision: str) -> nn.Module | None:
    """Build a tower with token merging, or return None if the model has no merging config."""
    token_merging = _get_token_merging(config)
    if not token_merging:
        return None
    block_config = BlockConfig(*config["pooled_vit"])
    if precision == "int8":  # the 32nd power would amplify half precision's rounding errors
        block_config = block_config._replace(activation="power")
    return PooledTransformer(block_config, weights, token_merging)


SIGLIP = ModelFamily(
    matches=lambda config: "init_logit_bias" in config,
    build_image_tower=_build_image_tower,
    supports_int8=_is_pooled_vit,
    templates=(("a photo of a {}.", "{}", "this is a photo of {}."),),
    exit_margin=0.3,
    multi_label_threshold=2.4,
    extract_config=_extract_config,
    supports_token_merging=lambda config: _get_token_merging(config) is not None,
    build_approximate_tower=_build_approximate_tower,
)
