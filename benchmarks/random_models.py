"""Randomly initialised models, for tests and benchmarks that need no pretrained checkpoint."""

import json
import math
import string
from pathlib import Path
from typing import Any

import open_clip
import torch
from safetensors.torch import save_file
from timm.models import VisionTransformer, register_model
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

TINY_CLIP_CONFIG: dict[str, Any] = {
    "embed_dim": 32,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 56, "patch_size": 4, "layers": 2, "width": 32, "head_width": 16},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 2},
}


def vit_tiny_pooled(pretrained: bool = False, **kwargs: Any) -> Any:
    """Build a tiny ViT with attention pooling. timm registers the model under this function's name."""
    config = {"img_size": 56, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2, "act_layer": "gelu_tanh"}
    return VisionTransformer(class_token=False, global_pool="map", num_classes=0, **config)


def write_local_tokenizer(directory: Path, texts: list[str], vocab_size: int) -> None:
    """Train a SigLIP 2-style BPE tokenizer on `texts`, and save it in `directory`.

    Other words are split into subwords or characters.
    """
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    special_tokens = ["<pad>", "<eos>", "<unk>"]
    trainer = trainers.BpeTrainer(vocab_size=vocab_size, special_tokens=special_tokens, show_progress=False)
    tokenizer.train_from_iterator([*texts, string.printable], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 1)])
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text('{"pad_token": "<pad>"}')


def make_tiny_siglip_config(directory: Path) -> dict[str, Any]:
    """Return the open_clip config of a tiny SigLIP 2, and write its tokenizer to `directory`."""
    register_model(vit_tiny_pooled)
    write_local_tokenizer(directory, ["a photo of a toy style", "this is the sketch"], 256)
    config = open_clip.get_model_config("ViT-B-16-SigLIP2")
    text_overrides = {
        "hf_tokenizer_name": str(directory),
        "context_length": 40,
        "vocab_size": 256,
        "width": 32,
        "heads": 2,
        "layers": 2,
    }
    vision_overrides = {"image_size": 56, "timm_model_name": vit_tiny_pooled.__name__}
    return config | {
        "embed_dim": 32,
        "vision_cfg": config["vision_cfg"] | vision_overrides,
        "text_cfg": config["text_cfg"] | text_overrides,
    }


def save_random_model(
    directory: Path, architecture: str, config: dict[str, Any] | None = None, seed: int = 0, scale: float = 100
) -> str:
    """Save a randomly initialised model.

    Args:
        directory: The directory for the weights and the config.
        architecture: An open_clip architecture name.
        config: If given, it is first registered with open_clip as `architecture`.
        seed: The seed for the weights.
        scale: The logit scale.

    Returns:
        The backbone name, as `ARCHITECTURE:WEIGHTS_PATH`.
    """
    if config:
        config_path = directory / f"{architecture}.json"
        config_path.write_text(json.dumps(config))
        open_clip.add_model_config(config_path)
    torch.manual_seed(seed)
    model = open_clip.create_model(architecture)
    model.logit_scale.data.fill_(math.log(scale))
    weights_path = directory / "weights.safetensors"
    save_file(model.state_dict(), weights_path)
    return f"{architecture}:{weights_path}"
