import io

import numpy as np
import pytest
import tifffile
from PIL import ImageCms

from dop_rt import DopError
from dop_rt.data.decoding import decode_image
from tests.data.decoding_helpers import ORIGINAL, decode_pixels
from tests.helpers import encode_image

COLOURS = np.asarray(ORIGINAL)
GREY = np.asarray(ORIGINAL.convert("L"))
NOISE = np.random.default_rng(0).integers(0, 256, GREY.shape, np.uint8)
SAMPLE_RANGES = [("u1", 255), ("u2", 1023), ("u2", 65535), ("i2", 4095), ("u4", 255), ("f2", 1), ("f4", 1), ("f8", 255)]


def encode_tiff(array, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, array, metadata=None, **options)
    return buffer.getvalue()


def scale_levels(levels, dtype, white_level):
    return (levels / 255 * white_level + (0 if dtype[0] == "f" else 0.5)).astype(dtype)


def replace_tags(data, **values):
    buffer = io.BytesIO(data)
    with tifffile.TiffFile(buffer) as file:
        for name, value in values.items():
            file.pages[0].tags[name].overwrite(value)
    return buffer.getvalue()


def assert_pixels_match(data, expected, tolerance=1):
    assert np.abs(decode_pixels(data) - np.atleast_3d(expected)).max() <= tolerance


@pytest.mark.parametrize(("dtype", "white_level"), SAMPLE_RANGES)
@pytest.mark.parametrize(("photometric", "band_count"), [("rgb", 3), ("rgb", 4), ("minisblack", 3), ("minisblack", 13)])
@pytest.mark.parametrize("layout", ["contig", "separate"])
def test_first_three_bands_are_decoded_as_rgb(dtype, white_level, photometric, band_count, layout, caplog):
    bands = scale_levels(np.dstack([COLOURS, *[NOISE] * (band_count - 3)]), dtype, white_level)
    extra_samples = [0] * (band_count - (3 if photometric == "rgb" else 1))
    bands = bands if layout == "contig" else bands.transpose(2, 0, 1)
    data = encode_tiff(bands, photometric=photometric, planarconfig=layout, extrasamples=extra_samples)
    assert_pixels_match(data, COLOURS)
    assert not caplog.records


@pytest.mark.parametrize("compression", ["lzw", "zlib", "zstd", "lerc", "png", "jpeg2000", "jpegxl", "webp"])
@pytest.mark.parametrize("options", [{}, {"tile": (32, 32), "bigtiff": True, "byteorder": ">"}], ids=["plain", "tiled"])
def test_compressed_tiff_is_decoded(compression, options):
    pytest.importorskip("imagecodecs")
    bands = COLOURS if compression == "webp" else scale_levels(COLOURS, "u2", 4095)
    options = {**options, "byteorder": "<"} if compression == "lerc" else options
    assert_pixels_match(encode_tiff(bands, photometric="rgb", compression=compression, **options), COLOURS)


def test_gdal_metadata_selects_bands_and_no_data_value():
    colours = ("Blue", "Green", "Red")
    items = [
        f'<Item name="COLORINTERP" sample="{i}" role="colorinterp">{name}</Item>' for i, name in enumerate(colours, 1)
    ]
    bands = np.pad(np.dstack([NOISE, COLOURS[..., ::-1]]) / 255, [(0, 40), (0, 0), (0, 0)], constant_values=99)
    tags = [(42112, "s", 0, f"<GDALMetadata>{''.join(items)}</GDALMetadata>"), (42113, "s", 0, "99")]
    data = encode_tiff(bands, photometric="minisblack", planarconfig="contig", extratags=tags)
    assert_pixels_match(data, np.pad(COLOURS, [(0, 40), (0, 0), (0, 0)]))


@pytest.mark.parametrize("colours", [GREY, COLOURS], ids=["grey", "RGB"])
@pytest.mark.parametrize("alpha_type", ["assocalpha", "unassalpha"])
def test_16_bit_alpha_is_composited_like_8_bit_alpha(colours, alpha_type):
    alpha = np.where(NOISE > 128, 255, 128).astype(np.uint8)
    expected = decode_pixels(np.dstack([np.broadcast_to(np.atleast_3d(colours), COLOURS.shape), alpha]))
    stored = np.atleast_3d(colours) * (alpha[..., None] / 255 if alpha_type == "assocalpha" else 1)
    bands = scale_levels(np.dstack([stored, alpha]), "u2", 65535)
    photometric = "rgb" if colours is COLOURS else "minisblack"
    assert_pixels_match(encode_tiff(bands, photometric=photometric, extrasamples=[alpha_type]), expected, 2)


@pytest.mark.parametrize(("dtype", "white_level"), SAMPLE_RANGES)
def test_white_is_zero_is_inverted(dtype, white_level):
    assert_pixels_match(encode_tiff(scale_levels(255 - GREY, dtype, white_level), photometric="miniswhite"), GREY)


@pytest.mark.parametrize("multiplier", [1, 257])
def test_palette_is_decoded_with_8_bit_or_16_bit_entries(multiplier):
    paletted = ORIGINAL.quantize(256)
    palette = np.resize(paletted.getpalette(), (256, 3)).T.astype(np.uint16) * multiplier
    data = encode_tiff(np.asarray(paletted), photometric="palette", colormap=palette)
    assert_pixels_match(data, paletted.convert("RGB"), 0)


@pytest.mark.parametrize(("mode", "photometric"), [("CMYK", "separated"), ("LAB", "cielab")])
def test_16_bit_ink_and_chroma_match_8_bit(mode, photometric):
    data = encode_image(ORIGINAL.convert(mode), "TIFF")
    bands = tifffile.imread(io.BytesIO(data)).astype(np.uint16) << 8
    assert_pixels_match(encode_tiff(bands, photometric=photometric), decode_pixels(data), 0)


def test_deep_page_after_thumbnail_is_decoded_upright():
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer) as writer:
        writer.write(COLOURS[::8, ::8], subfiletype=1)
        writer.write(np.rot90(COLOURS) / 255, photometric="rgb", extratags=[(274, "H", 1, 6)])
    assert_pixels_match(buffer.getvalue(), COLOURS, 0)


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"ImageWidth": 20_000, "ImageLength": 20_000}, "more than 268 megapixels"),
        ({"TileWidth": 20_000, "TileLength": 20_000}, "more than 268 megapixels"),
        ({"ImageWidth": 10_000, "ImageLength": 10_000}, "more than 2,147 MB of samples"),
        ({"Compression": 32809}, "compression THUNDERSCAN is not supported"),
        ({"PhotometricInterpretation": 32845}, "colour space LOGLUV is not supported"),
    ],
)
def test_tiff_is_rejected_from_header(monkeypatch, tags, message):
    data = replace_tags(encode_tiff(COLOURS / 255, photometric="rgb", tile=(96, 96)), **tags)
    monkeypatch.setattr(tifffile.TiffPage, "asarray", lambda *_, **__: pytest.fail("the page was decoded"))
    with pytest.raises(DopError, match=message):
        decode_pixels(data)


def test_max_decoded_pixels_applies_to_deep_tiff():
    with pytest.raises(DopError, match="megapixels"):
        decode_image(encode_tiff(COLOURS / 255, photometric="rgb"), 224, max_decoded_pixels=1000)


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"tile": (16, 16)}])
def test_truncated_deep_tiff_is_rejected(options):
    data = encode_tiff(scale_levels(COLOURS, "u2", 4095), photometric="rgb", **options)
    with pytest.raises(DopError, match="is truncated"):
        decode_pixels(data[: len(data) * 3 // 4])


def test_icc_profile_is_applied_to_deep_tiff():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_blue_swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    assert_pixels_match(
        encode_tiff(COLOURS / 255, photometric="rgb", iccprofile=red_blue_swapped), COLOURS[..., ::-1], 2
    )
