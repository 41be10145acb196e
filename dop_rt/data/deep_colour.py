"""Read the 16-bit colour PNG and JPEG 2000 files whose content is in the low bits, which Pillow discards."""

import re
from functools import partial
from typing import IO

import numpy as np
from PIL import Image

from dop_rt.data.array_conversion import convert_alpha, convert_to_uint8
from dop_rt.data.frames import DeferredImage

_HEADER_PATTERNS = {  # each matches a bit depth of 16
    "PNG": re.compile(rb"(?s)\A.{12}IHDR.{8}\x10"),
    "JPEG2000": re.compile(rb"(?s)\xff\x4f\xff\x51.{38}\x0f"),
}
_MIN_FULL_RANGE_LEVEL = 65  # Pillow rounds a 14-bit value to a level of at most 64
_VALUES_PER_OUTLIER = 1000


def is_deep_colour(image: Image.Image, header: bytes) -> bool:
    """Return whether Pillow reads only the high byte of each sample of the still `image`."""
    pattern = _HEADER_PATTERNS.get(image.format or "")
    if pattern is None or image.mode not in ("LA", "RGB", "RGBA") or getattr(image, "is_animated", False):
        return False
    return pattern.search(header) is not None


def open_deep_colour(image: Image.Image, stream: IO[bytes]) -> DeferredImage:
    """Wrap an `image` that was opened from `stream`, and for which `is_deep_colour` holds."""
    return DeferredImage(image.width * image.height, 2 * len(image.mode), partial(_load_samples, image, stream))


def _load_samples(image: Image.Image, stream: IO[bytes]) -> Image.Image:
    level_counts = np.reshape(image.histogram(), (-1, 256))[: len(image.mode.removesuffix("A"))].sum(0)
    high_count = level_counts[_MIN_FULL_RANGE_LEVEL:255].sum()  # 255 may be a no-data marker
    if _VALUES_PER_OUTLIER * high_count >= level_counts[:_MIN_FULL_RANGE_LEVEL].sum():
        return image
    import imagecodecs

    stream.seek(0)
    decode = imagecodecs.png_decode if image.format == "PNG" else imagecodecs.jpeg2k_decode
    samples = decode(stream.read())
    if samples.shape[2] == 3:
        result = Image.fromarray(convert_to_uint8(samples))
    else:
        result = Image.fromarray(np.dstack([convert_to_uint8(samples[..., :-1]), convert_alpha(samples[..., -1])]))
    result.info = {key: value for key, value in image.info.items() if key != "transparency"}  # it is now alpha
    return result
