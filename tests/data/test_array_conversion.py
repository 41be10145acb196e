import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from dop_rt import DopError
from tests.data.decoding_helpers import decode_pixels
from tests.helpers import encode_image, make_test_image

COLOURS = np.asarray(ImageOps.autocontrast(make_test_image(1)), np.float32)
GREY = np.asarray(ImageOps.autocontrast(make_test_image(1).convert("L")), np.float32)
SCALES = {
    "0 to 1": lambda levels: levels / 255,
    "0 to 255": lambda levels: levels.copy(),
    "-1 to 1": lambda levels: levels / 127.5 - 1,
    "12 bits": lambda levels: levels * 4095 / 255,
    "normalised": lambda levels: (levels / 255 - 0.45) / 0.225,
    "14 bits": lambda levels: levels * 16383 / 255,
    "metres": lambda levels: levels / 30,
    "kelvins": lambda levels: levels / 10 + 285,
}


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("outlier", [0, 2.5, 255.5, -9999, 65535, -3.4e38, np.nan, np.inf])
def test_outlier_does_not_affect_scaling(scale, outlier):
    values = SCALES[scale](GREY)
    values[0, 0] = outlier
    for source in (values, encode_image(Image.fromarray(values), "TIFF")):
        assert np.abs(decode_pixels(source)[1:, :, 0] - GREY[1:]).mean() < 2


@pytest.mark.parametrize(
    ("scale", "dtype", "marker"),
    [("0 to 1", "f4", -9999), ("0 to 1", "f8", -1.7e308), ("0 to 1", "f4", -1), ("12 bits", "u2", 65535)],
)
def test_wide_no_data_border_does_not_affect_scaling(scale, dtype, marker):
    values = np.pad(SCALES[scale](GREY).astype(dtype), 40, constant_values=marker)
    assert np.abs(decode_pixels(values)[40:-40, 40:-40, 0] - GREY).max() <= 1


def test_gdal_nodata_value_is_excluded_from_range():
    values = np.pad(GREY / 255, 40, constant_values=99)
    actual = decode_pixels(encode_image(Image.fromarray(values), "TIFF", tiffinfo={42113: "99"}))
    assert (actual[40:-40, 40:-40, 0] == GREY).all()


@pytest.mark.parametrize(("white_level", "opaque_level"), [(255, 1), (1, 255), (1, 1), (65535, 255)])
def test_alpha_is_scaled_independently_of_colours(white_level, opaque_level):
    assert (
        decode_pixels(np.dstack([COLOURS * (white_level / 255), np.full(GREY.shape, opaque_level)])) == COLOURS
    ).all()


@pytest.mark.parametrize(("background", "foreground"), [(0, 1), (1, 0), (0, 65535), (255.0, 0), (False, True)])
def test_sparse_foreground_is_not_trimmed_as_outliers(background, foreground):
    values = np.full((800, 800), background)
    values[5, 6:12] = foreground
    assert decode_pixels(values)[5, [0, 6], 0].tolist() == ([0, 255] if foreground else [255, 0])


def test_array_without_finite_values_is_rejected():
    with pytest.raises(DopError, match="no finite values"):
        decode_pixels(np.full((9, 9), np.nan))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=2, max_size=80))
def test_scaling_is_monotonic(values):
    assert (np.diff(decode_pixels(np.array([sorted(values)]))[0, :, 0]) >= 0).all()


@pytest.mark.parametrize(
    ("dtype", "white_level"), [("i8", 255), ("u2", 255), ("f4", 255), ("f4", 1), ("f8", 1), ("f2", 1), ("u2", 65535)]
)
@pytest.mark.parametrize(("divisor", "offset"), [(12, 0), (100, 0), (20, 120)], ids=["dark", "very dark", "flat"])
def test_same_image_gives_same_pixels_in_every_dtype(dtype, white_level, divisor, offset):
    expected = COLOURS // divisor + offset
    assert (decode_pixels((expected * white_level / 255).astype(dtype)) == expected).all()


@pytest.mark.parametrize("scale", ["0 to 1", "-1 to 1"])
def test_resampled_dark_array_stays_dark(scale):
    assert np.abs(decode_pixels(SCALES[scale](COLOURS / 12)) - COLOURS / 12).max() <= 0.51


def test_deep_file_is_stretched_unless_it_has_8_bit_levels():
    dark = GREY // 12
    for values in (dark / 255, (dark * 257).astype(np.uint16)):
        assert (decode_pixels(encode_image(Image.fromarray(values), "TIFF"))[..., 0] == dark).all()
    for values in (GREY / 3000, dark.astype(np.uint16)):  # reflectances and photon counts
        assert decode_pixels(encode_image(Image.fromarray(values), "TIFF")).max() == 255
