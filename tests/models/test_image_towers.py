"""Compare the image towers with open_clip, on small models with random weights."""

import open_clip
import pytest
import torch

from benchmarks.random_models import TINY_CLIP_CONFIG
from dop_rt.models.layers import BlockConfig
from dop_rt.models.registry import get_family
from dop_rt.models.siglip import PooledTransformer
from dop_rt.models.token_merging import TokenMergingConfig

VISION_CONFIGS = {
    "vit": TINY_CLIP_CONFIG["vision_cfg"],
    "vit with layer scale": TINY_CLIP_CONFIG["vision_cfg"] | {"ls_init_value": 0.5},
    "resnet": {"image_size": 64, "layers": [1, 1, 1, 1], "width": 8, "patch_size": None},
    "timm": {"image_size": 64, "timm_model_name": "test_convnext", "timm_pool": "", "timm_proj": "linear"},
}


@pytest.mark.parametrize("quick_gelu", [False, True])
@pytest.mark.parametrize("architecture", VISION_CONFIGS)
def test_image_tower_matches_open_clip(architecture, quick_gelu):
    torch.manual_seed(0)
    config = TINY_CLIP_CONFIG | {"vision_cfg": VISION_CONFIGS[architecture], "quick_gelu": quick_gelu}
    model = open_clip.CLIP(**config).eval()
    image_size = config["vision_cfg"]["image_size"]
    pixels = torch.randn(3, 3, image_size, image_size)
    tower = get_family(config).build_image_tower(config, model.visual.state_dict())
    torch.testing.assert_close(tower(pixels), model.encode_image(pixels, normalize=True), atol=1e-5, rtol=0)


def test_pooled_transformer_matches_open_clip(siglip_checkpoint):
    model = open_clip.create_model(*siglip_checkpoint.split(":")).eval().requires_grad_(False)
    torch.manual_seed(0)
    for weight in model.parameters():  # timm initializes every bias to zero
        weight += 0.1 * torch.randn_like(weight)
    config = open_clip.get_model_config("tiny-siglip")
    family = get_family(config)
    pixels = torch.randn(3, 3, 56, 56)
    tower = family.build_image_tower(config | family.extract_config(model), model.visual.state_dict())
    assert isinstance(tower, PooledTransformer)
    torch.testing.assert_close(tower(pixels), model.encode_image(pixels, normalize=True), atol=1e-5, rtol=0)


def test_pooled_transformer_output_is_unchanged_by_merging_duplicate_tokens(siglip_checkpoint, monkeypatch):
    monkeypatch.setattr("dop_rt.models.token_merging._SIZE_EXPONENT", 1.0)
    model = open_clip.create_model(*siglip_checkpoint.split(":")).eval().requires_grad_(False)
    config = open_clip.get_model_config("tiny-siglip")
    trunk = model.visual.trunk
    torch.manual_seed(0)
    trunk.pos_embed.copy_(1e-3 * torch.randn_like(trunk.pos_embed))  # so that equal patches give nearly equal tokens
    patch_size = trunk.patch_embed.patch_size[0]
    image_size = trunk.patch_embed.grid_size[0] * patch_size
    pixels = torch.randn(3, 3, 1, 1).repeat(1, 1, image_size, image_size)
    pixels[..., :patch_size, : 2 * patch_size] = torch.randn(3, 3, patch_size, 2 * patch_size)
    block_config = BlockConfig(*get_family(config).extract_config(model)["pooled_vit"])
    tower = PooledTransformer(block_config, model.visual.state_dict(), TokenMergingConfig(block_index=0, token_count=4))
    torch.testing.assert_close(tower(pixels), model.encode_image(pixels, normalize=True), atol=1e-4, rtol=0)
