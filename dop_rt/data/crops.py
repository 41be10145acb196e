"""Compute the crop boxes of an image's views. The CPU and the GPU preprocessors render the same boxes."""

import math
import random
from itertools import pairwise
from typing import NamedTuple

from dop_rt.config import AugmentationConfig
from dop_rt.data.decoding import DecodedImage
from dop_rt.models.preprocess import Preprocess

_MAX_ASPECT_JITTER = 4 / 3
_MAX_CROP_ATTEMPTS = 10
MAX_CENTRE_CROP_ASPECT_RATIO = 1.6  # beyond a 3:2 photo, a centre crop discards too much
_TILE_ASPECT_RATIO = 2  # approximate
_MAX_TILES = 16


class Crop(NamedTuple):
    """A box in pixels. Its coordinates may be fractional, and the resampling filter may read beyond its edges."""

    left: float
    top: float
    right: float
    bottom: float
    flip: bool = False  # horizontally
    cubic: bool = False  # bicubic resampling instead of bilinear


def compute_centre_window(width: int, height: int, preprocess: Preprocess) -> tuple[int, int, int, int]:
    """Return (resized width, resized height, left, top) of open_clip's centre crop, with open_clip's rounding."""
    size = preprocess.size
    if preprocess.resize_mode == "squash":
        return size, size, 0, 0
    resized_width, resized_height = (int(size * side / min(width, height)) for side in (width, height))
    return resized_width, resized_height, round((resized_width - size) / 2), round((resized_height - size) / 2)


def compute_centre_crop(width: int, height: int, preprocess: Preprocess) -> Crop:
    """Return the centre crop in the coordinates of the original `width` x `height` image."""
    resized_width, resized_height, left, top = compute_centre_window(width, height, preprocess)
    return Crop(
        left * width / resized_width,
        top * height / resized_height,
        (left + preprocess.size) * width / resized_width,
        (top + preprocess.size) * height / resized_height,
        cubic=preprocess.interpolation == "bicubic",
    )


def sample_random_crop(width: int, height: int, min_area: float, rng: random.Random, aspect_ratio: float = 1) -> Crop:
    """Sample a random resized crop, flipped with probability 0.5.

    Args:
        width: The image's width.
        height: The image's height.
        min_area: The minimum fraction of the image's area to cover.
        rng: Only its `random` method is used, because that is the one sequence Python keeps stable across versions.
        aspect_ratio: The width-to-height ratio around which the crop's is sampled.
    """
    for _ in range(_MAX_CROP_ATTEMPTS):
        area = width * height * (min_area + (1 - min_area) * rng.random())
        ratio = aspect_ratio * _MAX_ASPECT_JITTER ** (2 * rng.random() - 1)
        crop_width, crop_height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < crop_width <= width and 0 < crop_height <= height:
            break
    else:  # a very elongated image: use the largest box that fits, at a random offset
        crop_width = min(width, round(height * aspect_ratio * _MAX_ASPECT_JITTER))
        crop_height = min(height, round(width / aspect_ratio * _MAX_ASPECT_JITTER))
    left = int(rng.random() * (width - crop_width + 1))
    top = int(rng.random() * (height - crop_height + 1))
    return Crop(left, top, left + crop_width, top + crop_height, flip=rng.random() < 0.5)


def compute_view_crops(
    image: DecodedImage, preprocess: Preprocess, augmentation: AugmentationConfig, view_indices: range
) -> list[list[Crop]]:
    """Return the tiles of each view in `view_indices`. Only an elongated view has more than one tile.

    View 0 is the centre crop or the whole image. The others are random crops, determined by `augmentation.seed` and
    the pixels, and therefore independent of the batch.
    """
    width, height = image.width, image.height
    first_view = compute_centre_crop(width, height, preprocess)
    aspect_ratio = 1.0
    is_elongated = max(width, height) > MAX_CENTRE_CROP_ASPECT_RATIO * min(width, height)
    if augmentation.whole and (preprocess.resize_mode == "squash" or is_elongated):
        first_view = Crop(0, 0, width, height, cubic=first_view.cubic)
        aspect_ratio = width / height
    views = [first_view]
    if view_indices.stop > 1:
        rng = random.Random(f"views {augmentation.seed} {image.digest}")
        for _ in range(1, view_indices.stop):
            views.append(sample_random_crop(width, height, augmentation.crop_area, rng, aspect_ratio))
    return [_split_into_tiles(views[index]) if augmentation.whole else [views[index]] for index in view_indices]


def _split_into_tiles(crop: Crop) -> list[Crop]:
    """Split an elongated crop along its longer side, because a model cannot recognize a banner resized to a square."""
    width, height = crop.right - crop.left, crop.bottom - crop.top
    length = max(width, height)
    tile_count = min(_MAX_TILES, max(1, round(length / min(width, height) / _TILE_ASPECT_RATIO)))
    if tile_count == 1:
        return [crop]
    start_field, end_field = ("left", "right") if width > height else ("top", "bottom")
    edges = [getattr(crop, start_field) + length * index / tile_count for index in range(tile_count)]
    edges.append(getattr(crop, end_field))
    return [crop._replace(**{start_field: start, end_field: end}) for start, end in pairwise(edges)]


def compute_tile_weights(image: DecodedImage, tiles: list[Crop]) -> list[float]:
    """Return each tile's unnormalized weight in its view: its pixel variance, so that a blank tile is ignored."""
    if len(tiles) == 1:
        return [1.0]
    regions = (
        image.pixels[int(tile.top) : math.ceil(tile.bottom), int(tile.left) : math.ceil(tile.right)] for tile in tiles
    )
    return [float(region[::2, ::2].var((0, 1)).sum()) + 1e-3 for region in regions]
