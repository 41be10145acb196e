"""Convert a Pillow image to upright, downscaled sRGB pixels, and select the frame of an animation."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageStat

from dop_rt.data.colour import convert_to_resizable_mode, convert_to_srgb
from dop_rt.data.decode_limiter import MAX_SMALL_IMAGE_PIXELS
from dop_rt.data.pillow_adapter import set_large_block_size
from dop_rt.errors import ImageError

MAX_FRAMES = 256
MIN_REDUCED_SIDE = 3
"""The shorter side that downscaling preserves, in multiples of `view_size`, so that no random crop is upsampled."""

_PANORAMA_AREA = 100  # a panorama is downscaled further, to about this many times the area of a view
_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
_MIN_FIRST_FRAME_CONTRAST = 24  # at or above this, the other frames are not decoded
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class DeferredImage(NamedTuple):
    """An image whose header is parsed, so that the pixel limits apply before a library other than Pillow decodes it."""

    pixel_count: int
    bytes_per_pixel: int  # as the library decodes it, with every band
    load: Callable[[], Image.Image]
    orientation: int | None = None  # an EXIF orientation value


def compute_reduction_factor(size: tuple[int, int], view_size: int) -> int:
    """Return the integer factor by which to downscale an image of `size`; 1 leaves it unchanged."""
    side_in_views = min(size) // view_size
    if side_in_views < 2:
        return 1
    area_factor = math.isqrt(math.prod(size) // (_PANORAMA_AREA * view_size**2))
    return max(1, side_in_views // MIN_REDUCED_SIDE, min(area_factor, side_in_views))


def convert_frame(image: Image.Image, view_size: int, orientation: int | None = None) -> NDArray[np.uint8]:
    """Return the current frame of `image` as pixels [height, width, 3]. `orientation` overrides the EXIF tag."""
    if not image.width or not image.height:
        raise ImageError("the image has no pixels")
    if image.width * image.height > MAX_SMALL_IMAGE_PIXELS:
        set_large_block_size()
    image.load()  # this applies a TIFF's orientation and removes the tag
    transpose = _get_transpose(image, orientation)
    info = image.info
    image = convert_to_resizable_mode(image)
    if (factor := compute_reduction_factor(image.size, view_size)) > 1:
        image = image.reduce(factor)
    image = convert_to_srgb(image, info)
    return np.asarray(image if transpose is None else image.transpose(transpose))


def select_frame(
    image: Image.Image, view_size: int, max_decoded_pixels: float, orientation: int | None = None
) -> NDArray[np.uint8]:
    """Return the pixels [height, width, 3] of the frame to classify.

    This is the current frame, unless it is the low-contrast first frame of an animation, as in a fade-in. The frame
    with the highest contrast then replaces it if it has more than twice the contrast. The frames that are compared
    total at most `max_decoded_pixels`.
    """
    first_frame = convert_frame(image, view_size, orientation)
    if image.format not in _ANIMATED_FORMATS or image.tell():
        return first_frame
    selected_frame = first_frame
    with suppress(EOFError, OSError, ValueError, SyntaxError):  # like an image viewer, use the readable frames
        if not getattr(image, "is_animated", False):
            return first_frame
        first_contrast = _compute_contrast(first_frame)
        if first_contrast >= _MIN_FIRST_FRAME_CONTRAST:
            return first_frame
        contrast_threshold = 2 * first_contrast
        try:
            for index in range(1, min(MAX_FRAMES, int(max_decoded_pixels / math.prod(image.size)))):
                image.seek(index)
                frame = convert_frame(image, view_size)
                if (contrast := _compute_contrast(frame)) > contrast_threshold:
                    selected_frame, contrast_threshold = frame, contrast
        finally:
            image.seek(0)  # the caller may own `image`
    return selected_frame


def _get_transpose(image: Image.Image, orientation: int | None) -> Image.Transpose | None:
    with suppress(Exception):  # a malformed EXIF block raises almost any type; like an image viewer, ignore it
        return _TRANSPOSE_BY_ORIENTATION.get(orientation or image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _compute_contrast(pixels: NDArray[np.uint8]) -> float:
    """Return the largest per-channel standard deviation."""
    return max(ImageStat.Stat(Image.fromarray(pixels)).stddev)
