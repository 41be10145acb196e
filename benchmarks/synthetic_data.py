"""Synthetic images and random-weight models, for benchmarks that run without a checkpoint, a network or ONNX."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch
from PIL import Image

from benchmarks.random_models import save_random_model, write_local_tokenizer
from dop_rt import Classifier
from dop_rt.bundle import writer
from dop_rt.config import ModelSpec
from dop_rt.method.nouns import NOUNS
from dop_rt.method.state import compute_top2_margin
from dop_rt.utils.cpu import get_cpu_count

LOW_MARGIN_FRACTION = 0.05

# These approximate the file size (107 kB) and the decoding time of the median ImageNet validation image.
_PHOTO_SIZES = [(500, 375)] * 4 + [(500, 333)] * 2 + [(375, 500)]
_PHOTO_QUALITY = 96
_TEXTURE_CONTRAST = 16  # the standard deviation of the texture's luminance, of 255
_TEXTURE_SIZE = 1024


def make_labels(count: int) -> list[str]:
    """Return the first `count` ImageNet class names, less any duplicates."""
    return list(dict.fromkeys(open_clip.IMAGENET_CLASSNAMES[:count]))


def make_images(count: int) -> list[Any]:
    """Return `count` smooth random uint8 arrays [227, 227, 3], the size of a PACS image."""
    grids = np.random.default_rng(0).integers(0, 256, (count, 6, 6, 3), dtype=np.uint8)
    return [np.asarray(Image.fromarray(grid).resize((227, 227), Image.Resampling.BICUBIC)) for grid in grids]


def write_jpegs(images: list[Any], directory: Path) -> list[Path]:
    """Save the arrays `images` as JPEG files in `directory`, and return their paths."""
    paths = [directory / f"{index}.jpg" for index in range(len(images))]
    for pixels, path in zip(images, paths, strict=True):
        Image.fromarray(pixels).save(path, quality=90)
    return paths


def _make_texture() -> Image.Image:
    """Return RGB noise with the 1/f amplitude spectrum of a photo, and more variance in luminance than in colour."""
    white_noise = np.random.default_rng(0).standard_normal((4, _TEXTURE_SIZE, _TEXTURE_SIZE), np.float32)
    frequencies = np.hypot(np.fft.fftfreq(_TEXTURE_SIZE)[:, None], np.fft.rfftfreq(_TEXTURE_SIZE)).clip(1 / 64)
    noise = np.fft.irfft2(np.fft.rfft2(white_noise) / frequencies)
    channels = 128 + _TEXTURE_CONTRAST * (noise[0] + noise[1:] / 4) / noise.std()
    return Image.fromarray(channels.clip(0, 255).astype(np.uint8).transpose(1, 2, 0))


def write_photo_jpegs(count: int, directory: Path) -> list[Path]:
    """Write `count` distinct JPEG files with the size and entropy of photos to `directory`, and return their paths."""
    texture = _make_texture()

    def write_jpeg(index: int) -> Path:
        rng = np.random.default_rng(index)
        width, height = _PHOTO_SIZES[index % len(_PHOTO_SIZES)]
        left, top = rng.integers(_TEXTURE_SIZE - max(width, height), size=2).tolist()
        colour_grid = Image.fromarray(rng.integers(0, 256, (6, 6, 3), dtype=np.uint8))
        background = colour_grid.resize((width, height), Image.Resampling.BILINEAR)
        image = Image.blend(background, texture.crop((left, top, left + width, top + height)), 0.5)
        path = directory / f"{index}.jpg"
        image.save(path, quality=_PHOTO_QUALITY, subsampling="4:4:4")
        return path

    with ThreadPoolExecutor(get_cpu_count()) as pool:
        return list(pool.map(write_jpeg, range(count)))


def save_offline_model(directory: Path, architecture: str) -> str:
    """Save a full-size `architecture` with random weights in `directory`, and return its backbone name.

    A tokenizer from the Hugging Face Hub is replaced by a local one whose vocabulary covers the labels.
    """
    config = open_clip.get_model_config(architecture)
    text_config = config["text_cfg"]
    if text_config.get("hf_tokenizer_name"):
        corpus = ["a photo of a toy style", *(f"a {noun.lower()}" for noun in (*make_labels(1000), *NOUNS))]
        write_local_tokenizer(directory, corpus, min(text_config["vocab_size"], 4096))
        text_config["hf_tokenizer_name"] = str(directory)
    return save_random_model(directory, f"offline-{architecture}", config)


def write_minimal_bundle(backbone_name: str, directory: Path) -> Path:
    """Write a bundle with only the weights, the tokenizer and the probes, and return `directory`.

    An engine that needs other artifacts builds them on first use.
    """
    directory.mkdir(exist_ok=True)
    writer.finalize_bundle(writer.create_bundle(directory, ModelSpec.parse(backbone_name)), [])
    return directory


def calibrate_exit_margin(classifier: Classifier, images: Sequence[Any]) -> float:
    """Return the `exit_margin` at which `LOW_MARGIN_FRACTION` of `images` are low-margin.

    The default `exit_margin` is meaningless for a model with random weights.
    """
    cosines = torch.from_numpy(classifier.embed(images)) @ classifier.pipeline.head.label_embeddings.anchor.cpu().T
    return float(compute_top2_margin(classifier.backbone.scale * cosines).quantile(LOW_MARGIN_FRACTION))
