"""Test images, and a decoding shortcut, that the decoding tests share."""

from PIL import ImageDraw

from dop_rt.data.decoding import decode_image
from tests.data.image_formats import make_format_variants
from tests.helpers import make_test_image

ORIGINAL = make_test_image(3, (96, 64))
ImageDraw.Draw(ORIGINAL).rectangle((0, 0, 31, 31), "white")
VARIANTS = make_format_variants(ORIGINAL)


def decode_pixels(source):
    """Return signed pixels, so that differences do not wrap around."""
    return decode_image(source, 224).pixels.astype(int)
