"""Render views of uint8 images: crop, resize with antialiasing, flip, normalize and cast.

The resize matches Pillow's: a horizontal pass, then a vertical pass, each followed by rounding to uint8 values.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class InputFormat(NamedTuple):
    """An image encoder's input format: [V, 3, size, size] in `dtype`, normalized with `mean` and `std`."""

    size: int
    mean: list[float]
    std: list[float]
    dtype: torch.dtype


def _compute_resize_weights(
    start: float, end: float, input_size: int, output_size: int, is_bicubic: bool, device: torch.device
) -> Tensor:
    """Return the matrix [output_size, input_size] that resamples the interval from `start` to `end` of one axis."""
    scale = (end - start) / output_size
    centres = start + (torch.arange(output_size, device=device) + 0.5) * scale
    x = (torch.arange(input_size, device=device) + 0.5 - centres.unsqueeze(1)).abs() / max(scale, 1)
    if is_bicubic:
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2) * (x < 2)
    else:
        weights = (1 - x).clamp(min=0)
    return weights / weights.sum(1, keepdim=True)


def _round_to_uint8(values: Tensor) -> Tensor:
    """Round half up and clamp to 0..255, keeping the floating-point dtype."""
    return (values + 0.5).floor().clamp(0, 255)


def render_views(pixels: Tensor, images: Tensor, crops: Tensor, input_format: InputFormat) -> Tensor:
    """Render one view for each row of `images` and `crops`.

    Args:
        pixels: A flat uint8 buffer of concatenated RGB images of any sizes, each [height, width, 3].
        images: int64 [V, 3]: the offset in `pixels`, the width and the height of each view's source image.
        crops: fp32 [V, 6]: left, top, right, bottom, a flip flag, and a bicubic flag (0 selects bilinear).
        input_format: The size, normalization and dtype of the views.

    Returns:
        The normalized views [V, 3, size, size].
    """
    size, device = input_format.size, pixels.device
    views = []
    for (offset, width, height), crop in zip(images.tolist(), crops.tolist(), strict=True):
        left, top, right, bottom, is_flipped, is_bicubic = crop
        image = pixels[offset : offset + height * width * 3].view(height, width, 3).permute(2, 0, 1).float()
        x_weights = _compute_resize_weights(left, right, width, size, is_bicubic, device)
        y_weights = _compute_resize_weights(top, bottom, height, size, is_bicubic, device)
        view = _round_to_uint8(y_weights @ _round_to_uint8(image @ x_weights.T))
        views.append(view.flip(-1) if is_flipped else view)
    mean, std = torch.tensor([input_format.mean, input_format.std], device=device).view(2, 3, 1, 1)
    return ((torch.stack(views) / 255 - mean) / std).to(input_format.dtype)
