"""Load an open_clip checkpoint, and locate its bundle in the cache."""

import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from dop_rt.bundle.hub import download_file
from dop_rt.config import ModelSpec
from dop_rt.errors import BundleError, UsageError, format_error
from dop_rt.models.preprocess import Preprocess
from dop_rt.models.registry import get_family
from dop_rt.models.text_tower import is_supported
from dop_rt.utils.cache import compute_cache_key, get_cache_directory
from dop_rt.utils.files import StatKey

_PUBLISHED_CONFIG_FILE_NAME = "open_clip_config.json"
_DEFAULT_WEIGHTS_FILE_NAMES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
_PREPROCESS_KEYS = ("mean", "std", "interpolation", "resize_mode")
_OPENAI_LOGIT_SCALE = 100
_FILE_EXPORT_VERSION = 2  # increment it when the same weights file gives a different bundle


def _parse_preprocess_config(preprocess_config: dict[str, Any], backbone_name: str) -> Preprocess:
    """Convert open_clip's `preprocess_cfg` to a `Preprocess`."""
    size, resize_mode = preprocess_config["size"], preprocess_config["resize_mode"]
    side_lengths = {size} if isinstance(size, int) else set(size)
    if len(side_lengths) != 1 or resize_mode not in ("shortest", "squash"):
        raise UsageError(
            f"{backbone_name} needs padded or non-square inputs (size={size}, resize_mode={resize_mode!r}); "
            "choose a model with square inputs and resize_mode 'shortest' or 'squash'"
        )
    interpolation = "bilinear" if preprocess_config["interpolation"] == "bilinear" else "bicubic"
    mean, std = list(preprocess_config["mean"]), list(preprocess_config["std"])
    return Preprocess(side_lengths.pop(), mean, std, interpolation, resize_mode)


def _read_published_config(weights_path: Path) -> dict[str, Any]:
    """Return the activation and the preprocessing that open_clip publishes beside its weights files, if present."""
    if weights_path.name in _DEFAULT_WEIGHTS_FILE_NAMES:
        config_path = weights_path.with_name(_PUBLISHED_CONFIG_FILE_NAME)
        try:
            with suppress(FileNotFoundError):
                content = json.loads(config_path.read_bytes())
                return content.get("preprocess_cfg", {}) | {"quick_gelu": bool(content["model_cfg"].get("quick_gelu"))}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BundleError(f"{config_path} is not valid ({format_error(error)}); download it again") from error
    return {}


def _infer_pretrained_config(architecture: str, weights_path: Path) -> dict[str, Any]:
    """Return the equivalent of a tag's configuration for a weights file, which stores no such settings.

    open_clip would assume OpenAI's preprocessing, which is wrong for SigLIP and others. A setting on which all of the
    architecture's tags agree is used instead.
    """
    import open_clip

    tags = open_clip.list_pretrained_tags_by_model(architecture)
    tag_configs = [open_clip.get_pretrained_cfg(architecture, tag) for tag in tags]
    values_by_key = {key: {tag_config.get(key) for tag_config in tag_configs} for key in _PREPROCESS_KEYS}
    common_settings = {key: values.pop() for key, values in values_by_key.items() if len(values) == 1}
    return common_settings | _read_published_config(weights_path)


def _has_openai_weights(model: Any) -> bool:
    """Return whether `model` has OpenAI's logit scale and mixed precision: fp16 linear layers and fp32 layer norms."""

    def is_exact_in_fp16(weight: Any) -> bool:
        return weight.half().float().equal(weight)

    text_tower = getattr(model, "text", model)
    return (
        math.isclose(model.logit_scale.exp().item(), _OPENAI_LOGIT_SCALE, rel_tol=1e-3)
        and is_exact_in_fp16(text_tower.transformer.resblocks[0].mlp.c_fc.weight)
        and not is_exact_in_fp16(text_tower.ln_final.weight)
    )


def _download_weights(hub_location: str) -> Path:
    """Download the weights at open_clip's `hf_hub` location, "owner/repository/[file name]", preferably as safetensors.

    open_clip's own download takes no revision, and reports any failure as that of its second choice of file.
    """
    repository, _, file_name = hub_location.rpartition("/")
    if not file_name:
        return download_file(repository, _DEFAULT_WEIGHTS_FILE_NAMES)
    safetensors_name = re.sub(r"\.(bin|pth)$", ".safetensors", file_name)
    return download_file(repository, list(dict.fromkeys([safetensors_name, file_name])))


def get_cached_bundle_directory(spec: ModelSpec) -> Path:
    """Return the directory of the checkpoint's bundle in the cache. It changes when a weights file is rewritten."""
    directory_name = re.sub(r"[^\w.-]+", "_", spec.name)
    weights_path = Path(spec.weights)
    if weights_path.is_absolute() and weights_path.is_file():
        stat_key = StatKey.from_stat(weights_path.stat())
        settings = (_read_published_config(weights_path), _FILE_EXPORT_VERSION)
        directory_name += "-" + compute_cache_key(spec.weights, stat_key.size, stat_key.mtime_ns, settings)
    return get_cache_directory() / "bundles" / directory_name


def load_checkpoint(spec: ModelSpec) -> tuple[Any, dict[str, Any], Preprocess]:
    """Load the checkpoint, and download its weights if necessary.

    Returns:
        The frozen fp32 open_clip model, its configuration, and its preprocessing parameters.

    Raises:
        UsageError: The architecture or tag is unknown, the model is not supported, or the weights need QuickGELU.
        BundleError: The weights cannot be downloaded or loaded.
    """
    import open_clip

    if spec.architecture not in open_clip.list_models():
        raise UsageError(f"open_clip has no architecture {spec.architecture!r}; see open_clip.list_models()")
    config = open_clip.get_model_config(spec.architecture)
    if not is_supported(config):
        raise UsageError(
            f"{spec.architecture} is not supported: DoP needs open_clip's native text transformer; "
            "choose a model that has it, such as ViT-B-32, ViT-L-16-SigLIP2-256 or PE-Core-B-16"
        )
    weights = spec.weights
    tag_config = open_clip.get_pretrained_cfg(spec.architecture, weights)
    if not tag_config and not Path(weights).is_file():
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(spec.architecture)) or "it has no tags"
        raise UsageError(f"{weights!r} is neither a file nor a tag of {spec.architecture} ({tags})")
    pretrained_config = tag_config or _infer_pretrained_config(spec.architecture, Path(weights))
    if pretrained_config.get("quick_gelu"):  # on a mismatch open_clip only warns, and computes wrong embeddings
        config["quick_gelu"] = True
    if hub_location := tag_config.get("hf_hub"):
        weights = str(_download_weights(hub_location))
    try:
        model = open_clip.create_model(
            spec.architecture,
            weights,
            force_quick_gelu=config.get("quick_gelu", False),
            force_preprocess_cfg={key: pretrained_config.get(key) for key in _PREPROCESS_KEYS},
        )
    except Exception as error:
        if Path(weights).is_file():
            hint = f"check that {weights} matches the architecture {spec.architecture}"
        else:
            hint = "check the network connection, or use --bundle"
        raise BundleError(f"cannot load the weights of {spec.name} ({format_error(error)}); {hint}") from error
    # The probes come from the same model, so the parity check cannot detect a wrong activation.
    is_activation_known = tag_config or config.get("quick_gelu") or "quick_gelu" in pretrained_config
    quick_gelu_architecture = f"{spec.architecture}-quickgelu"
    if not is_activation_known and quick_gelu_architecture in open_clip.list_models() and _has_openai_weights(model):
        raise UsageError(
            f"{weights} has the mixed precision of OpenAI's weights, which need QuickGELU; use the architecture "
            f"{quick_gelu_architecture}, or save a model that was trained with GELU in a single precision"
        )
    config |= get_family(config).extract_config(model)
    preprocess = _parse_preprocess_config(model.visual.preprocess_cfg, spec.name)
    return model.eval().requires_grad_(False), config, preprocess
