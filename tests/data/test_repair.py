"""A file with intact pixels is decoded whatever its metadata, and one with missing pixels is still rejected."""

import re

import numpy as np
import pytest
from PIL import PngImagePlugin

from dop_rt import DopError
from tests.data.decoding_helpers import ORIGINAL, decode_pixels
from tests.data.image_formats import encode_heic, make_exif
from tests.helpers import encode_image

JPEG_OPTIONS = {
    "baseline": {},
    "optimized": {"optimize": True},
    "restart markers": {"restart_marker_rows": 1},
    "progressive": {"progressive": True},
    "thumbnail in EXIF": {"progressive": True, "exif": make_exif(1) + encode_image(ORIGINAL.reduce(8), "JPEG")},
}


@pytest.mark.parametrize("name", JPEG_OPTIONS)
@pytest.mark.parametrize("missing_byte_count", [1, 2])
def test_jpeg_without_end_marker_is_decoded(name, missing_byte_count):
    data = encode_image(ORIGINAL, "JPEG", **JPEG_OPTIONS[name])
    assert np.array_equal(decode_pixels(data[:-missing_byte_count]), decode_pixels(data))


@pytest.mark.parametrize("name", JPEG_OPTIONS)
def test_jpeg_with_missing_image_data_is_rejected(name):
    data = encode_image(ORIGINAL, "JPEG", quality=95, **JPEG_OPTIONS[name])
    marker_offsets = [match.start() for match in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", data)]
    for length in (*marker_offsets, *range(len(data) // 2, len(data) - 10, 37)):
        with pytest.raises(DopError, match=r"truncated|corrupt"):
            decode_pixels(data[:length])


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIC"])
@pytest.mark.parametrize("tiff_header", [bytes(8), b"MM\0*\xff\xff\xff\xff", b"MM\0+\0\0\0\x08"])
def test_malformed_exif_is_ignored(image_format, tiff_header):
    exif = make_exif(1).replace(b"\x01\x12", b"\x01\x28")  # AVIF's encoder would remove an orientation tag
    if image_format == "HEIC":
        data = encode_heic(ORIGINAL, exif=exif)
    else:
        data = encode_image(ORIGINAL, image_format, exif=exif, dpi=(72, 72))
    assert exif[6:] in data
    assert np.array_equal(decode_pixels(data.replace(exif[6:], tiff_header + exif[14:])), decode_pixels(data))


@pytest.mark.parametrize("is_after_pixels", [False, True])
def test_png_with_large_xmp_is_decoded_upright(is_after_pixels):
    metadata = PngImagePlugin.PngInfo()
    metadata.add_itxt("XML:com.adobe.xmp", "<rdf:li/>" * 300_000, zip=True)
    data = encode_image(ORIGINAL.rotate(180), pnginfo=metadata, exif=make_exif(3))
    if is_after_pixels:
        start = data.index(b"iTXt") - 4
        end = start + 12 + int.from_bytes(data[start : start + 4])
        data = data[:start] + data[end:-12] + data[start:end] + data[-12:]
    assert np.array_equal(decode_pixels(data), ORIGINAL)
    with pytest.raises(DopError):
        decode_pixels(data[: data.index(b"IDAT") + 200])
