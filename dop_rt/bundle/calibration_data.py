"""Synthetic encoder inputs: calibration sets for int8 and fp8, and a disjoint probe set for parity checks."""

import random
from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter
from torch import Tensor

from dop_rt.models.packing import pack_prompts
from dop_rt.models.preprocess import Preprocess
from dop_rt.models.tokenizer import Tokenizer

PROBE_PROMPTS = [
    template.format(label)
    for template in ("a photo of a {}.", "a sketch style of a {}.", "a {} in a video game.")
    for label in ("dog", "fire engine", "grand piano", "lighthouse on a cliff")
]
CALIBRATION_PROMPTS = [
    template.format(label)
    for template in ("this is a photo of {}.", "{}", "art of the {}.")
    for label in ("kettle", "snow leopard", "harbour at night", "two children")
]


def _make_noise_images(size: int, seed: int) -> NDArray[np.uint8]:
    """Return three renderings [3, size, size, 3] of fractal noise: smooth, posterized, and contour lines on white."""
    rng = torch.Generator().manual_seed(seed)
    octaves = [torch.randn(1, 3, side, side, generator=rng) / side for side in (3, 6, 12, 24, 48)]
    noise = torch.as_tensor(sum(F.interpolate(octave, size, mode="bicubic") for octave in octaves))
    smooth = torch.sigmoid(noise * 3)
    posterized = (smooth * 2).round() / 2
    contours = ((smooth[:, :1] - 0.5).abs() > 0.02).expand(-1, 3, -1, -1)
    return (torch.cat([smooth, posterized, contours]) * 255).byte().permute(0, 2, 3, 1).numpy()


def _make_dead_leaves_image(size: int, seed: int) -> NDArray[np.uint8]:
    """Return a [size, size, 3] sample of the dead leaves model.

    Its occluding polygons, with power-law radii, reproduce the edge statistics and power spectrum of a photograph.
    """
    rng = random.Random(seed)
    image = Image.new("RGB", (2 * size, 2 * size), "grey")
    draw = ImageDraw.Draw(image)
    for _ in range(1500):
        radius = min(size, size / 60 / (1e-4 + rng.random()) ** 0.6)
        bounding_circle = (2 * size * rng.random(), 2 * size * rng.random(), radius)
        brightness = 215 * rng.random()
        colour = tuple(int(brightness - 20 + 90 * rng.random()) for _ in range(3))
        side_count = 3 + int(8 * rng.random())
        rotation = 360 * rng.random()
        draw.regular_polygon(bounding_circle, side_count, rotation, colour)
    return np.asarray(image.filter(ImageFilter.GaussianBlur(seed % 3)).reduce(2))


def _make_image_inputs(images: Iterable[NDArray[np.uint8]], preprocess: Preprocess) -> list[Tensor]:
    return [torch.from_numpy(np.stack([preprocess.normalize(image) for image in images]))]


def make_probe_pixels(preprocess: Preprocess) -> list[Tensor]:
    """Return the image encoder's inputs for parity checks: one normalized tensor [4, 3, size, size]."""
    images = [*_make_noise_images(preprocess.size, seed=0), _make_dead_leaves_image(preprocess.size, seed=0)]
    return _make_image_inputs(images, preprocess)


def make_calibration_pixels(preprocess: Preprocess) -> list[Tensor]:
    """Return the image encoder's inputs for int8 calibration: one normalized tensor [3, 3, size, size]."""
    return _make_image_inputs((_make_dead_leaves_image(preprocess.size, seed) for seed in (1, 2, 3)), preprocess)


def make_fp8_calibration_pixels(preprocess: Preprocess) -> Tensor:
    """Return normalized images [4, 3, size, size] for fp8's static scales: smooth, flat, line art and textured."""
    images = [*_make_noise_images(preprocess.size, seed=1), _make_dead_leaves_image(preprocess.size, seed=3)]
    return _make_image_inputs(images, preprocess)[0]


def make_text_inputs(prompts: Sequence[str], tokenizer: Tokenizer, token_embeddings: Tensor) -> list[Tensor]:
    """Return the text encoder's inputs for `prompts`.

    Args:
        prompts: The texts to encode. A causal tower takes four in each row, and any other tower takes one.
        tokenizer: The model's tokenizer.
        token_embeddings: The token embedding table [vocabulary size, width].

    Returns:
        `embeddings` [B, L, width], `positions` [B, L], `reach` [B, L] and `ends` [B, P]. The encoder's output
        [B, P, D], flattened to [B * P, D], is in the order of `prompts`.
    """
    prompts_per_row = 1 if tokenizer.padding else 4
    groups = [
        [[tokenizer(prompt)] for prompt in prompts[start : start + prompts_per_row]]
        for start in range(0, len(prompts), prompts_per_row)
    ]
    packed = pack_prompts(groups, tokenizer.padding)
    return [
        token_embeddings[packed.ids[:, 0]],
        packed.positions[:, 0],
        packed.reach[:, 0],
        packed.ends[:, 0].gather(1, packed.order[..., 0]),
    ]
