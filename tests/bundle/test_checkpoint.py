"""Resolving backbone names to open_clip checkpoints."""

import json
import shutil
from pathlib import Path

import open_clip
import pytest
from safetensors.torch import load_file, save_file

from benchmarks.random_models import TINY_CLIP_CONFIG
from dop_rt import Classifier, DopError
from dop_rt.bundle.checkpoint import _infer_pretrained_config, get_cached_bundle_directory, load_checkpoint
from dop_rt.config import BACKBONES, ModelSpec
from tests.helpers import LABELS


@pytest.mark.parametrize(
    ("backbone", "expected_message"),
    [
        ("vit_b32", "unknown backbone"),
        ("Nothing:openai", "no architecture"),
        ("ViT-B-32:nobody", "neither a file nor a tag"),
        ("roberta-ViT-B-32:laion2b_s12b_b32k", "native text transformer"),
        ("coca_ViT-B-32:laion2b_s13b_b90k", "native text transformer"),
    ],
)
def test_unknown_or_unsupported_backbone_is_rejected(backbone, expected_message):
    with pytest.raises(DopError, match=expected_message):
        Classifier(LABELS, backbone)


@pytest.fixture
def gelu_architecture(tmp_path):
    """The tiny CLIP with GELU, which has a `-quickgelu` variant."""
    for name, quick_gelu in [("tiny-gelu", False), ("tiny-gelu-quickgelu", True)]:
        (tmp_path / f"{name}.json").write_text(json.dumps(TINY_CLIP_CONFIG | {"quick_gelu": quick_gelu}))
        open_clip.add_model_config(tmp_path / f"{name}.json")
    return "tiny-gelu"


def save_weights(clip_checkpoint, path, is_fp16):
    """Save the tiny CLIP's weights with a layer norm that needs fp32, and in fp16 where `is_fp16(key)` holds."""
    weights = load_file(ModelSpec.parse(clip_checkpoint).weights)
    weights["ln_final.weight"] += 0.001
    save_file({key: weight.half() if is_fp16(key) else weight for key, weight in weights.items()}, path)
    return path


def test_openai_weights_require_quick_gelu(clip_checkpoint, gelu_architecture, tmp_path):
    path = save_weights(clip_checkpoint, tmp_path / "a.safetensors", lambda key: ".mlp." in key or ".attn." in key)
    with pytest.raises(DopError, match="use the architecture tiny-gelu-quickgelu"):
        load_checkpoint(ModelSpec.parse(f"{gelu_architecture}:{path}"))
    assert load_checkpoint(ModelSpec.parse(f"{gelu_architecture}-quickgelu:{path}"))[1]["quick_gelu"]


@pytest.mark.parametrize("is_fp16", [False, True])
def test_weights_in_single_precision_keep_gelu(clip_checkpoint, gelu_architecture, tmp_path, is_fp16):
    path = save_weights(clip_checkpoint, tmp_path / "a.safetensors", lambda _: is_fp16)
    assert not load_checkpoint(ModelSpec.parse(f"{gelu_architecture}:{path}"))[1]["quick_gelu"]


def test_linked_weights_use_published_config(clip_checkpoint, gelu_architecture, tmp_path):
    weights_path = tmp_path / "open_clip_model.safetensors"
    weights_path.symlink_to(shutil.copy(ModelSpec.parse(clip_checkpoint).weights, tmp_path / "blob"))
    spec = ModelSpec.parse(f"{gelu_architecture}:{weights_path}")
    directory_without_config = get_cached_bundle_directory(spec)
    published_config = {"model_cfg": {"quick_gelu": True}, "preprocess_cfg": {"mean": [0, 0, 0]}}
    (tmp_path / "open_clip_config.json").write_text(json.dumps(published_config))
    _, config, preprocess = load_checkpoint(spec)
    assert (config["quick_gelu"], preprocess.mean) == (True, [0, 0, 0])
    assert get_cached_bundle_directory(spec) != directory_without_config
    (tmp_path / "open_clip_config.json").write_text("{")
    with pytest.raises(DopError, match=r"open_clip_config\.json is not valid"):
        load_checkpoint(spec)


def test_weights_file_gets_preprocessing_of_its_architecture():
    configs = {name: _infer_pretrained_config(name, Path("weights.pt")) for name in open_clip.list_models()}
    assert (configs["ViT-B-16-SigLIP2"]["mean"], configs["ViT-B-16-SigLIP2"]["resize_mode"]) == ((0.5,) * 3, "squash")
    assert configs["ViT-B-16-quickgelu"]["mean"] == open_clip.OPENAI_DATASET_MEAN


def test_file_named_like_tag_is_not_named_backbone(tmp_path, monkeypatch):
    expected_directory = get_cached_bundle_directory(ModelSpec.parse("vit_b16"))
    monkeypatch.chdir(tmp_path)
    Path("openai").touch()
    assert get_cached_bundle_directory(ModelSpec.parse("vit_b16")) == expected_directory
    assert ModelSpec.parse("ViT-B-16-quickgelu:./openai").name not in BACKBONES
