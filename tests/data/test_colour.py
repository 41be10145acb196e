import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw

from tests.data.decoding_helpers import ORIGINAL, decode_pixels
from tests.data.image_formats import encode_heic
from tests.helpers import encode_image


def test_icc_profile_is_applied_unless_invalid():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_blue_swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    red = Image.new("RGB", (4, 4), (200, 30, 10))
    assert np.abs(decode_pixels(encode_image(red, icc_profile=red_blue_swapped))[0, 0] - (10, 30, 200)).max() <= 2
    assert decode_pixels(encode_image(red, icc_profile=b"junk" * 40))[0, 0].tolist() == [200, 30, 10]


@pytest.mark.parametrize(
    ("outline", "fill", "expected_background"),
    [
        ("black", None, 255),
        ("white", None, 0),
        ((255, 250, 200), None, 0),
        ((255, 255, 255, 90), None, 0),
        ("black", "white", 255),
        ("yellow", None, 255),
    ],
)
def test_background_contrasts_with_foreground(outline, fill, expected_background):
    image = Image.new("RGBA", (300, 200))
    ImageDraw.Draw(image).ellipse((20, 20, 280, 180), fill, outline, width=2)
    pixels = decode_pixels(encode_image(image))
    assert pixels[0, 0].tolist() == [expected_background] * 3
    assert np.abs(pixels[100, 20] - expected_background).max() >= 90


def test_background_is_grey_for_white_and_black_foreground():
    image = Image.new("LA", (90, 60))
    image.paste((255, 255), (10, 10, 60, 50))
    image.paste((0, 255), (70, 10, 80, 20))
    assert decode_pixels(encode_image(image))[15, [0, 15, 75], 0].tolist() == [128, 255, 0]


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("size", [(96, 64), (1400, 1400)], ids=["small", "reduced"])
def test_all_zero_alpha_is_ignored(mode, size):
    opaque = ORIGINAL.convert(mode).resize(size)
    transparent = opaque.copy()
    transparent.putalpha(0)
    assert np.array_equal(decode_pixels(transparent), decode_pixels(opaque))


def test_blank_transparent_image_is_white():
    assert (decode_pixels(Image.new("RGBA", (9, 9))) == 255).all()


@pytest.mark.parametrize(
    ("primaries", "transfer", "stored", "expected"),
    [
        pytest.param(1, 13, (200, 30, 10), (200, 30, 10), id="sRGB"),
        pytest.param(2, 2, (200, 30, 10), (200, 30, 10), id="unspecified"),
        pytest.param(12, 13, (187, 105, 62), (200, 100, 50), id="Display P3"),
        pytest.param(9, 16, (97, 97, 97), (100, 100, 100), id="PQ at 26 nits"),
        pytest.param(9, 18, (97, 97, 97), (100, 100, 100), id="HLG at 26 nits"),
        pytest.param(9, 16, (148, 148, 148), (243, 243, 243), id="PQ at reference white"),
        pytest.param(9, 16, (230, 230, 230), (255, 255, 255), id="PQ highlight"),
    ],
)
def test_nclx_colour_space_is_converted_to_srgb(primaries, transfer, stored, expected):
    image = Image.new("RGB", (64, 64), stored)
    code_points = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 6}
    heic = encode_heic(image, quality=-1, chroma=444, full_range_flag=1, **code_points)
    avif = bytearray(encode_image(image, "AVIF", quality=100, subsampling="4:4:4"))
    offset = avif.index(b"colrnclx") + 8
    avif[offset : offset + 4] = (0, primaries, 0, transfer)
    for data in (heic, avif):
        assert np.abs(decode_pixels(data)[32, 32] - expected).max() <= 3
