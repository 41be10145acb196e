"""OpenAI's CLIP, and the fallback for models of no other family, such as DataComp, MobileCLIP2 and PE-Core."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dop_rt.models.family import ModelConfig, ModelFamily
from dop_rt.models.layers import (
    BlockConfig,
    LayerNorm,
    Weights,
    build_blocks,
    filter_by_prefix,
    freeze_weight,
    l2_normalize,
)
from dop_rt.models.open_clip_tower import OpenClipTower

_STANDARD_VIT_KEYS = {"image_size", "layers", "width", "head_width", "mlp_ratio", "patch_size"}

# The subset of CLIP's ImageNet templates that its authors selected (Radford et al., 2021).
_IMAGENET_TEMPLATES = (
    *("itap of a {}.", "a bad photo of the {}.", "a origami {}.", "a photo of the large {}."),
    *("a {} in a video game.", "art of the {}.", "a photo of the small {}."),
)
_STYLES = (
    *("painting", "cartoon", "sketch", "photo", "clipart", "watercolor"),
    *("graffiti", "sculpture", "origami", "embroidery", "tattoo", "toy"),
)


class VisionTransformer(nn.Module):
    """CLIP's ViT. The last block computes only the class token."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        super().__init__()
        head_count = len(weights["class_embedding"]) // config["vision_cfg"].get("head_width", 64)
        block_config = BlockConfig(head_count, "quick" if config.get("quick_gelu") else "none")
        self.blocks, self.last_block = build_blocks(weights, block_config)
        self.patch_weight = freeze_weight(weights["conv1.weight"])
        self.class_token = freeze_weight(weights["class_embedding"])
        self.position_embedding = freeze_weight(weights["positional_embedding"])
        self.pre_norm = LayerNorm(filter_by_prefix(weights, "ln_pre."), block_config)
        self.post_norm = LayerNorm(filter_by_prefix(weights, "ln_post."), block_config)
        self.projection = freeze_weight(weights["proj"])

    def forward(self, pixels: Tensor) -> Tensor:
        """Map normalized `pixels` [B, 3, size, size] to L2-normalized embeddings [B, D]."""
        x = F.conv2d(pixels.to(self.patch_weight.dtype), self.patch_weight, stride=self.patch_weight.shape[-1])
        x = torch.cat([self.class_token.expand(x.shape[0], 1, -1), x.flatten(2).transpose(1, 2)], dim=1)
        x = self.pre_norm(x + self.position_embedding)  # [B, 1 + patches, W]
        for block in self.blocks:
            x = block(x, None)
        x = self.last_block(x, x[:, :1], None)
        return l2_normalize(self.post_norm(x.flatten(1)) @ self.projection)


def _is_standard_vit(config: ModelConfig) -> bool:
    vision_config = config["vision_cfg"]
    return vision_config.keys() <= _STANDARD_VIT_KEYS and isinstance(vision_config.get("layers"), int)


def _build_image_tower(config: ModelConfig, weights: Weights) -> nn.Module:
    tower_class = VisionTransformer if _is_standard_vit(config) else OpenClipTower
    return tower_class(config, weights)


CLIP = ModelFamily(
    matches=lambda config: True,
    build_image_tower=_build_image_tower,
    supports_int8=_is_standard_vit,
    templates=(_IMAGENET_TEMPLATES, tuple(f"a {style} style of a {{}}." for style in _STYLES)),
    exit_margin=0.4,
    multi_label_threshold=2.6,
)
