"""Decode synthetic DNG files with a camera's layout: a thumbnail in the first IFD, and the rest in SubIFDs."""

import os
import struct
import tracemalloc

import numpy as np
import pytest
import rawpy
import tifffile
from PIL import Image

from dop_rt import DopError
from dop_rt.data.decoding import decode_image
from dop_rt.data.file_scanner import ImageFileScanner
from tests.helpers import encode_image, make_test_image

SIZE = (480, 360)
SCENE, PREVIEW = make_test_image(1, SIZE), make_test_image(2, SIZE)


def make_dng(preview=None, orientation=1, has_sensor_data=True):
    file = bytearray(b"II*\0\0\0\0\0")

    def append_data(data):
        """Append `data`, padded to an even length, and return its offset."""
        offset = len(file)
        file.extend(data + b"\0" * (len(data) % 2))
        return offset

    def append_ifd(size, data, tags):
        tags = {256: [size[0]], 257: [size[1]], 273: [append_data(data)], 278: [size[1]], 279: [len(data)]} | tags
        entries = b""
        for tag, values in sorted(tags.items()):
            if isinstance(values, bytes):
                field_type, packed = 1, values
            else:
                field_type, packed = 4, struct.pack(f"<{len(values)}I", *values)
            value_or_offset = packed.ljust(4, b"\0") if len(packed) <= 4 else struct.pack("<I", append_data(packed))
            entries += struct.pack("<HHI", tag, field_type, len(values)) + value_or_offset
        return append_data(struct.pack("<H", len(tags)) + entries + bytes(4))

    linear_scene = (np.asarray(SCENE) / 255) ** 2.2 * 65535
    rows, columns = np.indices(SIZE[::-1])
    mosaic = linear_scene[rows, columns, rows % 2 + columns % 2].astype("<u2").tobytes()
    bayer_tags = {254: [0], 258: [16], 259: [1], 262: [32803], 277: [1], 33421: [2, 2], 33422: bytes([0, 1, 1, 2])}
    thumbnail_tags = {254: [1], 258: [8, 8, 8], 277: [3]}
    sub_ifds = [append_ifd(SIZE, mosaic, bayer_tags)] if has_sensor_data else []
    if preview:
        jpeg = encode_image(preview, "JPEG", quality=95)
        sub_ifds.append(append_ifd(preview.size, jpeg, thumbnail_tags | {259: [7], 262: [6]}))
    camera_tags = {271: b"Maker\0", 272: b"Model\0", 274: [orientation], 50706: bytes([1, 4, 0, 0]), 50728: [1, 1, 1]}
    root_tags = thumbnail_tags | camera_tags | {259: [1], 262: [2]} | ({330: sub_ifds} if sub_ifds else {})
    file[4:8] = struct.pack("<I", append_ifd((16, 12), bytes(16 * 12 * 3), root_tags))
    return bytes(file)


@pytest.mark.parametrize(("orientation", "angle"), [(1, 0), (3, 180), (6, -90), (8, 90)])
def test_large_preview_is_decoded_upright(tmp_path, orientation, angle):
    data = make_dng(PREVIEW, orientation)
    for name in ("a.DNG", "é.dng", os.fsdecode(b"\xff.dng")):
        (tmp_path / name).write_bytes(data)
    expected = np.asarray(PREVIEW.rotate(angle, expand=True), int)
    for source in (data, *ImageFileScanner()([str(tmp_path)])):
        assert np.abs(decode_image(source, 224).pixels - expected).mean() < 2


@pytest.mark.parametrize("preview", [None, PREVIEW.resize((160, 120))])
def test_sensor_data_is_rendered_without_large_preview(tmp_path, preview):
    data = make_dng(preview, 6)
    (tmp_path / "a.dng").write_bytes(data)
    expected = np.asarray(SCENE.rotate(-90, expand=True))
    for source in (data, tmp_path / "a.dng"):
        actual = decode_image(source, 224).pixels
        assert actual.shape == expected.shape
        assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.95


def test_tiff_thumbnail_is_skipped_without_reading_whole_file(tmp_path):
    data = encode_image(Image.new("RGB", (16, 12)), "TIFF", save_all=True, append_images=[SCENE], tiffinfo={254: 1})
    assert (decode_image(data, 224).pixels == np.asarray(SCENE)).all()
    path = tmp_path / "pages.tiff"
    path.write_bytes(data)
    os.truncate(path, 50_000_000)
    tracemalloc.start()
    try:
        assert (decode_image(path, 224).pixels == np.asarray(SCENE)).all()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 25_000_000


def test_file_with_only_thumbnail_is_rejected():
    with pytest.raises(DopError, match="only its thumbnail"):
        decode_image(make_dng(has_sensor_data=False), 224)


def test_sensor_data_above_max_decoded_pixels_is_rejected():
    with pytest.raises(DopError, match="megapixels"):
        decode_image(make_dng(), 224, max_decoded_pixels=1000)


@pytest.mark.parametrize("band_count", [1, 3, 4])
@pytest.mark.parametrize("overview_count", [0, 1])
@pytest.mark.parametrize("make", ["", "Canon"])
def test_deep_tiff_is_not_opened_with_libraw(tmp_path, monkeypatch, band_count, overview_count, make):
    monkeypatch.setattr(rawpy, "imread", lambda _: pytest.fail("LibRaw was given a rendered image"))
    bands = np.asarray(SCENE.convert("RGBA"), np.uint16)[..., :band_count].squeeze() * 257
    options = {"photometric": "minisblack", "planarconfig": "contig" if band_count > 1 else None}
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(bands, subifds=overview_count, extratags=[(271, "s", 0, make)] if make else [], **options)
        if overview_count:
            writer.write(bands[::2, ::2], subfiletype=1, **options)
    assert np.array_equal(decode_image(tmp_path / "a.tif", 224).pixels[..., 0], np.asarray(SCENE)[..., 0])
