"""The Triton implementation of `dop_kernels.augment`, in one kernel launch with no intermediate buffers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dop_kernels.augment import InputFormat

_BLOCK_ROWS = 16
_BLOCK_COLUMNS = 32


@triton.jit
def _compute_filter_window(
    start: tl.tensor, end: tl.tensor, output_indices: tl.tensor, is_bicubic: tl.tensor, SIZE: tl.constexpr
) -> tl.tuple:
    """Return the filter centres, first tap indices, tap count and filter scale for `output_indices` on one axis."""
    scale = (end - start) / SIZE
    filter_scale = tl.maximum(scale, 1.0)
    support = tl.where(is_bicubic, 2.0, 1.0) * filter_scale
    centre = start + (output_indices + 0.5) * scale
    return centre, tl.floor(centre - support + 0.5).to(tl.int32), tl.ceil(2 * support).to(tl.int32), filter_scale


@triton.jit
def _compute_tap_weight(
    index: tl.tensor, centre: tl.tensor, filter_scale: tl.tensor, input_size: tl.tensor, is_bicubic: tl.tensor
) -> tl.tensor:
    """Return the unnormalized filter weight of the input pixel at `index`, or 0 if it is outside the image."""
    x = tl.abs(index + 0.5 - centre) / filter_scale
    outer_lobe = tl.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0.0)
    weight = tl.where(is_bicubic, tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1, outer_lobe), tl.maximum(1 - x, 0.0))
    return tl.where((index >= 0) & (index < input_size), weight, 0.0)


@triton.jit
def _round_to_uint8(value: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.floor(value + 0.5), 0.0), 255.0)


@triton.jit
def render_views_kernel(
    pixels_ptr: tl.tensor,
    images_ptr: tl.tensor,
    crops_ptr: tl.tensor,
    views_ptr: tl.tensor,
    red_mean: float,
    green_mean: float,
    blue_mean: float,
    red_std: float,
    green_std: float,
    blue_std: float,
    SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Render one tile of one view. Grid: (views, row blocks, column blocks)."""
    view_index = tl.program_id(0).to(tl.int64)
    image_ptr = pixels_ptr + tl.load(images_ptr + view_index * 3)
    crop_ptr = crops_ptr + view_index * 6
    width = tl.load(images_ptr + view_index * 3 + 1).to(tl.int32)
    height = tl.load(images_ptr + view_index * 3 + 2).to(tl.int32)
    is_flipped = tl.load(crop_ptr + 4) > 0
    is_bicubic = tl.load(crop_ptr + 5) > 0

    rows = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(2) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    # Clamp the indices of a tile that extends past the view, so that no weight sum is zero.
    output_y = tl.minimum(rows, SIZE - 1)
    output_x = tl.minimum(columns, SIZE - 1)
    output_x = tl.where(is_flipped, SIZE - 1 - output_x, output_x)
    left, right = tl.load(crop_ptr), tl.load(crop_ptr + 2)
    x_centre, x_start, x_tap_count, x_scale = _compute_filter_window(left, right, output_x, is_bicubic, SIZE)
    top, bottom = tl.load(crop_ptr + 1), tl.load(crop_ptr + 3)
    y_centre, y_start, y_tap_count, y_scale = _compute_filter_window(top, bottom, output_y, is_bicubic, SIZE)

    zeros = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    red, green, blue = zeros, zeros, zeros
    y_weight_sum = tl.zeros((BLOCK_ROWS,), tl.float32)
    for y_tap in range(y_tap_count):
        y = y_start + y_tap
        row_ptr = image_ptr + tl.minimum(tl.maximum(y, 0), height - 1)[:, None] * width * 3
        row_red, row_green, row_blue = zeros, zeros, zeros
        x_weight_sum = tl.zeros((BLOCK_COLUMNS,), tl.float32)
        for x_tap in range(x_tap_count):
            x = x_start + x_tap
            x_weight = _compute_tap_weight(x, x_centre, x_scale, width, is_bicubic)
            pixel_ptr = row_ptr + tl.minimum(tl.maximum(x, 0), width - 1)[None, :] * 3
            row_red += x_weight[None, :] * tl.load(pixel_ptr).to(tl.float32)
            row_green += x_weight[None, :] * tl.load(pixel_ptr + 1).to(tl.float32)
            row_blue += x_weight[None, :] * tl.load(pixel_ptr + 2).to(tl.float32)
            x_weight_sum += x_weight
        y_weight = _compute_tap_weight(y, y_centre, y_scale, height, is_bicubic)
        red += y_weight[:, None] * _round_to_uint8(row_red / x_weight_sum[None, :])
        green += y_weight[:, None] * _round_to_uint8(row_green / x_weight_sum[None, :])
        blue += y_weight[:, None] * _round_to_uint8(row_blue / x_weight_sum[None, :])
        y_weight_sum += y_weight

    tile_ptr = views_ptr + view_index * 3 * SIZE * SIZE + rows[:, None] * SIZE + columns[None, :]
    mask = (rows < SIZE)[:, None] & (columns < SIZE)[None, :]
    divisor = y_weight_sum[:, None]
    tl.store(tile_ptr, (_round_to_uint8(red / divisor) / 255 - red_mean) / red_std, mask)
    tl.store(tile_ptr + SIZE * SIZE, (_round_to_uint8(green / divisor) / 255 - green_mean) / green_std, mask)
    tl.store(tile_ptr + 2 * SIZE * SIZE, (_round_to_uint8(blue / divisor) / 255 - blue_mean) / blue_std, mask)


def render_views(pixels: Tensor, images: Tensor, crops: Tensor, input_format: InputFormat) -> Tensor:
    """Compute `dop_kernels.augment.render_views` with Triton."""
    size = input_format.size
    views = torch.empty((len(crops), 3, size, size), dtype=input_format.dtype, device=pixels.device)
    mean_and_std = map(float, (*input_format.mean, *input_format.std))
    grid = (len(crops), triton.cdiv(size, _BLOCK_ROWS), triton.cdiv(size, _BLOCK_COLUMNS))
    render_views_kernel[grid](
        pixels, images.contiguous(), crops.contiguous(), views, *mean_and_std, size, _BLOCK_ROWS, _BLOCK_COLUMNS
    )
    return views
