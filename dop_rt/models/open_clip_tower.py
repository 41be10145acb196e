"""The fallback image tower, for architectures that have no optimized implementation in this package."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from dop_rt.models.layers import Weights, l2_normalize


class OpenClipTower(nn.Module):
    """An image encoder that open_clip builds, such as ResNet, ConvNeXt or FastViT."""

    def __init__(self, config: Mapping[str, Any], weights: Weights) -> None:
        import open_clip

        super().__init__()
        vision_config = {**config["vision_cfg"], "timm_model_pretrained": False}
        dummy_text_config = {"vocab_size": 1, "width": 8, "heads": 1, "layers": 1}
        model = open_clip.CLIP(config["embed_dim"], vision_config, dummy_text_config, config.get("quick_gelu", False))
        self.visual = model.visual
        self.visual.load_state_dict(weights, assign=True)
        self.requires_grad_(False).eval()

    def forward(self, pixels: Tensor) -> Tensor:
        """Map normalized `pixels` [B, 3, size, size] to L2-normalized embeddings [B, D]."""
        return l2_normalize(self.visual(pixels.to(next(self.parameters()).dtype)))
