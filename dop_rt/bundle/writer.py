"""The first and last steps of an export: write the weights, and write the manifest after all files are added."""

from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from dop_rt import __version__
from dop_rt.bundle import calibration_data
from dop_rt.bundle.bundle import ENCODER_INPUTS, TOKEN_EMBEDDING_KEY, Bundle
from dop_rt.bundle.checkpoint import load_checkpoint
from dop_rt.bundle.manifest import Checksum, Manifest, Parity
from dop_rt.bundle.tokenizer_export import write_tokenizer
from dop_rt.config import ModelSpec
from dop_rt.models.layers import filter_by_prefix
from dop_rt.models.preprocess import Preprocess
from dop_rt.models.tokenizer import Tokenizer

_EXPORT_PACKAGES = ("torch", "open_clip_torch", "onnx", "onnxscript")


def _compute_checksums(directory: Path, known_checksums: dict[str, Checksum]) -> dict[str, Checksum]:
    paths = sorted(directory.iterdir())
    return {path.name: known_checksums.get(path.name) or Checksum.from_file(path) for path in paths}


def _get_tool_versions() -> dict[str, str]:
    """Return the versions of dop-rt and of the installed export packages. A torch-only bundle needs no ONNX."""
    versions = {name: package.version for name in _EXPORT_PACKAGES for package in distributions(name=name)}
    return {"dop-rt": __version__, **versions}


def _compute_probes(
    model: Any, preprocess: Preprocess, tokenizer: Tokenizer, token_embeddings: Tensor
) -> dict[str, Tensor]:
    """Return the tensors of `probes.safetensors`: both encoders' inputs, and the open_clip `model`'s embeddings."""
    prompts = calibration_data.PROBE_PROMPTS
    padding = [tokenizer.padding.token_id if tokenizer.padding else 0] * tokenizer.context_length
    token_ids = torch.tensor([[*tokenizer(prompt), *padding][: tokenizer.context_length] for prompt in prompts])
    inputs = {
        "image": calibration_data.make_probe_pixels(preprocess),
        "text": calibration_data.make_text_inputs(prompts, tokenizer, token_embeddings),
    }
    probes = {
        f"{encoder_name}.{input_name}": tensor
        for encoder_name, tensors in inputs.items()
        for input_name, tensor in zip(ENCODER_INPUTS[encoder_name], tensors, strict=True)
    }
    text_row_count = len(inputs["text"][0])
    probes["image.features"] = model.encode_image(inputs["image"][0], normalize=True)
    probes["text.features"] = model.encode_text(token_ids, normalize=True).unflatten(0, (text_row_count, -1))
    return {key: tensor.contiguous().clone() for key, tensor in probes.items()}


@torch.no_grad()
def create_bundle(directory: Path, spec: ModelSpec) -> Bundle:
    """Write a checkpoint's weights, tokenizer and probes.

    Args:
        directory: An empty output directory.
        spec: The checkpoint to load.

    Returns:
        A draft bundle. Its manifest exists only in memory until `finalize_bundle` is called.
    """
    model, config, preprocess = load_checkpoint(spec)
    weights = {key: weight.contiguous() for key, weight in model.state_dict().items()}
    text_weights = filter_by_prefix(weights, "text.")
    if not text_weights:  # open_clip's CLIP class keeps the text tower's weights at the top level
        text_weights = {key: weight for key, weight in weights.items() if not key.startswith("visual.")}
    save_file(filter_by_prefix(weights, "visual."), directory / "image.safetensors")
    save_file(text_weights, directory / "text.safetensors")

    write_tokenizer(config["text_cfg"], directory / "tokenizer.json")
    tokenizer = Tokenizer(directory / "tokenizer.json", config["text_cfg"])
    probes = _compute_probes(model, preprocess, tokenizer, text_weights[TOKEN_EMBEDDING_KEY])
    save_file(probes, directory / "probes.safetensors")

    scale = model.logit_scale.exp().item()
    manifest = Manifest(spec.name, config, preprocess, scale, _get_tool_versions(), _compute_checksums(directory, {}))
    return Bundle(directory, manifest)


def finalize_bundle(draft: Bundle, parity: list[Parity]) -> None:
    """Write the manifest of `draft`, with the `parity` results and a checksum for every file in its directory."""
    file_mode = draft.directory.stat().st_mode & 0o666
    for path in draft.directory.iterdir():
        path.chmod(file_mode)  # safetensors creates files that only their owner can read
    checksums = _compute_checksums(draft.directory, draft.manifest.files)
    replace(draft.manifest, files=checksums, parity=parity).write(draft.directory)
