import numpy as np
import pytest

from dop_rt import DopError
from dop_rt.data.decoding import decode_image
from dop_rt.data.file_scanner import ImageFileScanner
from tests.data.decoding_helpers import ORIGINAL, VARIANTS, decode_pixels

imagecodecs = pytest.importorskip("imagecodecs")

COLOURS = np.asarray(ORIGINAL)
GREY = np.asarray(ORIGINAL.convert("L"))
ALPHA = np.where(GREY == 255, 0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("samples", "options", "expected"),
    [
        pytest.param(COLOURS, {}, COLOURS, id="lossless"),
        pytest.param(COLOURS, {"level": 95, "usecontainer": True}, COLOURS, id="lossy"),
        pytest.param(GREY, {}, GREY, id="grey"),
        pytest.param(np.dstack([GREY & ALPHA, ALPHA]), {"hasalpha": True}, GREY, id="grey with alpha"),
        pytest.param(np.dstack([COLOURS & ALPHA[..., None], ALPHA]), {}, COLOURS, id="alpha"),
        pytest.param(COLOURS.astype(np.uint16) * 4, {"bitspersample": 10}, COLOURS, id="10 bits"),
        pytest.param(COLOURS.astype(np.uint16) * 4, {}, COLOURS, id="10 bits in 16"),
        pytest.param(((COLOURS / 255) ** 2.2).astype(np.float32), {}, COLOURS, id="linear float"),
        pytest.param(np.stack([COLOURS, 255 - COLOURS]), {}, COLOURS, id="animation"),
        pytest.param(np.full((8, 8, 3), 97 * 257, np.uint16), {"transfer": 16, "primaries": 9}, 100, id="PQ"),
        pytest.param(np.full((8, 8, 3), (187, 105, 62), np.uint8), {"primaries": 11}, [[(200, 100, 50)]], id="P3"),
    ],
)
def test_jpeg_xl_matches_original(samples, options, expected):
    actual = decode_pixels(imagecodecs.jpegxl_encode(samples, **options))
    assert np.abs(actual - np.atleast_3d(expected)).mean() < 3


def test_jpeg_xl_orientation_is_applied_once():
    data = imagecodecs.jpegxl_encode_jpeg(VARIANTS["JPEG, orientation 6"][0])
    assert np.abs(decode_pixels(data) - COLOURS).mean() < 3


def test_jpeg_xl_pixel_limit_applies_before_decoding(monkeypatch):
    monkeypatch.setattr(imagecodecs, "jpegxl_decode", lambda *_, **__: pytest.fail("the image was decoded"))
    with pytest.raises(DopError, match="megapixels"):
        decode_image(imagecodecs.jpegxl_encode(COLOURS), 224, max_decoded_pixels=1000)


def test_truncated_jpeg_xl_is_rejected():
    with pytest.raises(DopError, match=r"is truncated|is corrupt"):
        decode_pixels(imagecodecs.jpegxl_encode(COLOURS)[:-200])


def test_scanner_yields_jpeg_xl_with_or_without_extension(tmp_path):
    paths = [tmp_path / "a.JXL", tmp_path / "b"]
    for path in paths:
        path.write_bytes(imagecodecs.jpegxl_encode(COLOURS))
    assert list(ImageFileScanner()([str(tmp_path)])) == list(map(str, paths))
