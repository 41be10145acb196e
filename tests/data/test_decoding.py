import contextlib
import io
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile

from dop_rt import DopError
from dop_rt.data.decoding import decode_image
from dop_rt.data.sources import ImageSource
from tests.data.decoding_helpers import ORIGINAL, VARIANTS, decode_pixels
from tests.data.image_formats import encode_heic, make_exif
from tests.helpers import SHARED, encode_image, make_test_image, needs_shared


class CountingStream(io.BytesIO):
    bytes_read = 0

    def read(self, size=-1):
        data = super().read(size)
        self.bytes_read += len(data)
        return data


class CountingSource(ImageSource):
    def __init__(self, data):
        self.data = data
        self.streams = []

    def open(self):
        self.streams.append(CountingStream(self.data))
        return self.streams[-1]


@pytest.mark.parametrize("name", VARIANTS)
def test_decode_image_matches_original_in_every_format(name, tmp_path):
    data, expected = VARIANTS[name]
    assert np.abs(decode_pixels(data) - np.asarray(expected.convert("RGB"))).mean() < 3
    (tmp_path / "image").write_bytes(data)
    assert np.array_equal(decode_pixels(tmp_path / "image"), decode_pixels(data))


def test_decode_image_orients_pillow_image_without_modifying_it():
    image = Image.open(io.BytesIO(VARIANTS["PNG, orientation 6"][0]))
    assert (decode_pixels(image) == decode_pixels(image)).all()
    assert (decode_pixels(image) == np.asarray(ORIGINAL)).all()
    assert image.size == (64, 96)


def test_decode_image_applies_heic_orientation_once():
    data = encode_heic(ORIGINAL.transpose(Image.Transpose.ROTATE_90), quality=95, exif=make_exif(6))
    assert np.abs(decode_pixels(data) - np.asarray(ORIGINAL)).mean() < 3


@pytest.mark.parametrize("image_format", ["GIF", "PNG", "WEBP", "AVIF"])
@pytest.mark.parametrize("background", ["white", "black"])
def test_decode_image_selects_highest_contrast_frame_of_fade_in(image_format, background):
    blank = Image.new("RGB", ORIGINAL.size, background)
    frames = [Image.blend(blank, ORIGINAL, opacity) for opacity in (0, 0.2, 1, 0.1)]
    data = encode_image(frames[0], image_format, save_all=True, append_images=frames[1:], quality=95)
    image = Image.open(io.BytesIO(data))
    for source in (data, image):
        assert np.abs(decode_pixels(source) - np.asarray(ORIGINAL)).mean() < 3
    assert image.tell() == 0


def test_decode_image_accepts_open_files_buffers_arrays_and_tensors(tmp_path):
    ORIGINAL.save(tmp_path / "a.png")
    buffer = io.BytesIO()
    ORIGINAL.save(buffer, "PNG")  # leaves the position at the end
    channels_first = np.asarray(ORIGINAL).transpose(2, 0, 1).copy()
    uint8_tensor = torch.from_numpy(channels_first)
    float_tensor = (uint8_tensor / 255).requires_grad_()
    tensors = (uint8_tensor, float_tensor, float_tensor[None], float_tensor.bfloat16())
    with open(tmp_path / "a.png", "rb") as file:
        for source in (file, buffer, bytearray(buffer.getvalue()), channels_first, *tensors):
            assert np.abs(decode_pixels(source) - np.asarray(ORIGINAL)).max() <= 1
            assert decode_image(source, 224).pixels.flags.c_contiguous


def test_decode_image_rejects_closed_and_text_mode_files(tmp_path):
    ORIGINAL.save(tmp_path / "a.png")
    with open(tmp_path / "a.png", "rb") as closed_file:
        pass
    with open(tmp_path / "a.png") as text_file:
        for file in (closed_file, text_file):
            with pytest.raises(DopError, match="binary mode"):
                decode_pixels(file)


@pytest.mark.parametrize("name", ["JPEG", "PNG", "TIFF", None])
def test_decode_image_does_not_read_whole_source(name):
    source = CountingSource((VARIANTS[name][0] if name else b"") + bytes(4_000_000))
    with contextlib.nullcontext() if name else pytest.raises(DopError, match="not an image"):
        decode_pixels(source)
    assert sum(stream.bytes_read for stream in source.streams) < 1_000_000
    assert all(stream.closed for stream in source.streams)


@pytest.mark.parametrize(("size", "expected_size"), [((4032, 3024), (504, 378)), ((1800, 1343), (1800, 1343))])
def test_decode_image_reduces_only_large_jpeg(size, expected_size):
    assert decode_pixels(encode_image(Image.new("L", size), "JPEG")).shape[1::-1] == expected_size


def test_decode_image_converts_one_bit_image_before_reducing():
    checkerboard = Image.fromarray(np.indices((1400, 1400)).sum(0) % 2 == 0)
    assert np.abs(decode_pixels(encode_image(checkerboard, "TIFF", compression="group4")) - 128).max() <= 1


@pytest.mark.parametrize(("thumbnail_size", "expected_width"), [(64, 64), (32, 128)])
def test_decode_image_uses_heic_thumbnail_that_fills_a_view(thumbnail_size, expected_width):
    stored = ORIGINAL.resize((384, 320)).transpose(Image.Transpose.ROTATE_90)
    image = decode_image(encode_heic(stored, quality=90, exif=make_exif(6), thumbnails=[thumbnail_size]), 32)
    assert image.width == expected_width
    assert np.abs(image.pixels - np.asarray(ORIGINAL.resize((expected_width, image.height)), int)).mean() < 4


@pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
def test_decode_image_decodes_200_megapixel_jpeg_at_reduced_scale():
    image = decode_image(encode_image(Image.new("L", (16320, 12240), 90), "JPEG"), 224, max_decoded_pixels=4e6)
    assert 1.5 * 224 <= image.height < 6 * 224
    assert np.abs(image.pixels.astype(int) - 90).max() <= 1


@pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [17_000, 100_000])
def test_decode_image_rejects_oversized_image_from_header(side):
    data = bytearray(encode_image(ORIGINAL))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(DopError, match="more than 268 megapixels"):
        decode_pixels(bytes(data))


@pytest.mark.parametrize("error", [MemoryError(), OSError("out of memory when reading image file")])
def test_decode_image_reports_out_of_memory(monkeypatch, error):
    def raise_error(_):
        raise error

    monkeypatch.setattr(ImageFile.ImageFile, "load", raise_error)
    with pytest.raises(DopError, match="not enough memory"):
        decode_pixels(VARIANTS["PNG"][0])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        pytest.param(b"", "the file is empty", id="empty"),
        pytest.param(b"<html>not found</html>", "not an image", id="html"),
        pytest.param(VARIANTS["transparent HEIC"][0][:40], "not an image", id="truncated HEIC header"),
        pytest.param(
            encode_image(make_test_image(0, (300, 300)), "JPEG")[:1500],
            "is truncated",
            id="truncated JPEG",
        ),
        pytest.param(encode_image(ORIGINAL)[:-400], "is truncated", id="truncated PNG"),
        pytest.param(b"II*\0\x08\0\0\0\0\0\0\0\0\0", "not an image", id="TIFF without tags"),
        pytest.param(b"<!-- page --><html><svg></svg></html>", "not an image", id="HTML with inline SVG"),
        pytest.param(encode_image(ORIGINAL, "PDF"), "^PDF is not a supported format", id="PDF"),
        pytest.param(encode_image(ORIGINAL, "EPS"), "^PostScript is not a supported format", id="EPS"),
        pytest.param(encode_image(ORIGINAL, "ICO"), "^ICO is not a supported format", id="ICO"),
        pytest.param(b'<svg xmlns="http://www.w3.org/2000/svg"/>', "^SVG is not", id="SVG"),
        pytest.param(b'<?xml version="1.0"?>\n<!-- icon -->\n<svg\n/>', "^SVG is not", id="SVG with prolog"),
        pytest.param(b"8BPS\0\1" + bytes(40), "^PSD is not", id="PSD"),
        pytest.param(bytes(128) + b"DICM" + bytes(40), "^DICOM is not", id="DICOM"),
        pytest.param(b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom" + bytes(40), "^video is not", id="MP4"),
        pytest.param(b"\0\0\0\x14ftypqt  \0\0\0\0qt  " + bytes(40), "^video is not", id="QuickTime"),
        pytest.param(b"\x1aE\xdf\xa3" + bytes(40), "^video is not", id="WebM"),
        pytest.param(np.zeros((2, 20, 20)), "an array must hold", id="two channels"),
        pytest.param(7, "not int", id="integer"),
    ],
)
def test_decode_image_error_names_cause(source, message):
    with pytest.raises(DopError, match=message):
        decode_pixels(source)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from(sorted(VARIANTS)), st.integers(0, 400), st.integers(0, 255))
def test_decode_image_returns_pixels_or_raises_dop_error_on_corrupt_file(name, offset, byte):
    data = bytearray(VARIANTS[name][0])
    data[offset % len(data)] = byte
    with contextlib.suppress(DopError):
        assert decode_image(bytes(data), 224, max_decoded_pixels=1e6).pixels.shape[2] == 3


@needs_shared
@pytest.mark.parametrize(
    ("pattern", "upright_pattern"),
    [("exif-*/Landscape_?.jpg", "exif-*/Landscape_1.jpg"), ("avif-*/kimono.*avif", "avif-*/kimono.avif")],
)
def test_decode_image_orients_third_party_files(pattern, upright_pattern):
    (expected,) = map(decode_pixels, (SHARED / "formats").glob(upright_pattern))
    for path in (SHARED / "formats").glob(pattern):
        assert np.abs(decode_pixels(path) - expected).mean() < 6, path
