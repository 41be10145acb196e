"""Turns decoded images into encoder input. A view is a crop of an image; an elongated view has several tiles."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dop_rt.config import AugmentationConfig
from dop_rt.data.crops import (
    Crop,
    compute_centre_crop,
    compute_centre_window,
    compute_tile_weights,
    compute_view_crops,
)
from dop_rt.data.decoding import DecodedImage, Pixels
from dop_rt.data.pinned_memory import PinnedMemoryPool, merge_spans
from dop_rt.models.preprocess import Preprocess

MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
"""The built-in `map`, or a thread pool's."""

_MAX_RESIZED_ASPECT_RATIO = 8  # a more elongated image is cropped first, to bound the resized image's memory


class Tile(NamedTuple):
    """One input of the image encoder."""

    image: DecodedImage
    crop: Crop


class ViewBatch(NamedTuple):
    """Views that are ready for `ModelRunner.embed_views`."""

    tiles: list[Tile]
    tile_weights: list[list[float]]  # one list for each view
    pixels: Tensor | None  # [tiles, 3, size, size], or None if a kernel renders the tiles on the device


class PackedTiles(NamedTuple):
    """Host copies of the arguments of `Ops.render_views`."""

    spans: list[Tensor]  # pinned uint8 pixels, to be concatenated on the device
    images: Tensor  # [tiles, 3]: byte offset, width, height
    crops: Tensor  # [tiles, 6]: the fields of `Crop`


def pack_tiles(tiles: Sequence[Tile], pool: PinnedMemoryPool) -> PackedTiles:
    """Lay out `tiles` for upload. An image that has several tiles is included once."""
    pinned = {image: pool.pin_image(image) for image in dict.fromkeys(tile.image for tile in tiles)}
    spans, offsets = merge_spans(pinned.values())
    images = np.array([(offsets[pinned[image]], image.width, image.height) for image, _ in tiles], np.int64)
    crops = np.array([tuple(tile.crop) for tile in tiles], np.float32)
    return PackedTiles(spans, torch.from_numpy(images), torch.from_numpy(crops))


def _resize_tile(tile: Tile, preprocess: Preprocess) -> Pixels:
    (source, crop), size = tile, preprocess.size
    image = Image.fromarray(source.pixels)
    resample = Image.Resampling.BICUBIC if crop.cubic else Image.Resampling.BILINEAR
    resized_width, resized_height, left, top = compute_centre_window(source.width, source.height, preprocess)
    is_centre_crop = crop[:4] == compute_centre_crop(source.width, source.height, preprocess)[:4]
    if is_centre_crop and max(resized_width, resized_height) <= _MAX_RESIZED_ASPECT_RATIO * size:
        # Pillow orders its two passes by the sizes, so only open_clip's exact call reproduces open_clip's pixels.
        resized = image.resize((resized_width, resized_height), resample)
        pixels = np.asarray(resized)[top : top + size, left : left + size]
    else:
        pixels = np.asarray(image.resize((size, size), resample, crop[:4]))
    return pixels[:, ::-1] if crop.flip else pixels


def render_tiles(tiles: Sequence[Tile], preprocess: Preprocess, map_function: MapFunction = map) -> Tensor:
    """Return `tiles` resized by Pillow and normalized, as float32 [tiles, 3, size, size]."""
    pixels = np.empty((len(tiles), 3, preprocess.size, preprocess.size), np.float32)

    def render_tile(index: int) -> None:
        preprocess.normalize(_resize_tile(tiles[index], preprocess), pixels[index])

    list(map_function(render_tile, range(len(tiles))))
    return torch.from_numpy(pixels)


class Preprocessor:
    """Computes the crops of numbered views, and renders them with Pillow unless a kernel will."""

    def __init__(self, preprocess: Preprocess, augmentation: AugmentationConfig, renders_on_host: bool) -> None:
        self.view_size = preprocess.size
        self._preprocess = preprocess
        self._augmentation = augmentation
        self._renders_on_host = renders_on_host

    def prepare_views(
        self, images: Sequence[DecodedImage], view_range: range, map_function: MapFunction = map
    ) -> ViewBatch:
        """Return the views `view_range` of each of `images`, image by image. View 0 is the unaugmented one."""
        tiles: list[Tile] = []
        tile_weights = []
        for image in images:
            for crops in compute_view_crops(image, self._preprocess, self._augmentation, view_range):
                tiles += [Tile(image, crop) for crop in crops]
                tile_weights.append(compute_tile_weights(image, crops))
        pixels = render_tiles(tiles, self._preprocess, map_function) if self._renders_on_host else None
        return ViewBatch(tiles, tile_weights, pixels)
