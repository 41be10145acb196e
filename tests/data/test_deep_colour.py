import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest

from tests.data.decoding_helpers import ORIGINAL, VARIANTS, decode_pixels
from tests.data.image_formats import make_exif
from tests.helpers import ROOT

imagecodecs = pytest.importorskip("imagecodecs")

COLOURS = np.asarray(ORIGINAL, np.uint16)
GREY = np.asarray(ORIGINAL.convert("L"), np.uint16)[..., None]

DECODE_PROGRAM = """
import pathlib, sys
from dop_rt.data.decoding import decode_image

for path in pathlib.Path(sys.argv[1]).iterdir():
    decode_image(path, 224)
assert not {"imagecodecs", "tifffile", "rawpy"} & set(sys.modules)
"""


def insert_png_chunk(data, chunk_type, content):
    chunk = struct.pack(">I", len(content)) + chunk_type + content + struct.pack(">I", zlib.crc32(chunk_type + content))
    return data[:33] + chunk + data[33:]


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(("colours", "has_alpha"), [(COLOURS, False), (COLOURS, True), (GREY, True)])
@pytest.mark.parametrize("codec", ["png", "jpeg2k"])
def test_low_bits_are_scaled_like_deep_grey(bit_depth, colours, has_alpha, codec):
    samples = np.dstack([colours, np.full_like(GREY, 255)]) if has_alpha else colours
    data = getattr(imagecodecs, f"{codec}_encode")(samples << (bit_depth - 8))
    assert np.abs(decode_pixels(data) - colours).max() <= 1


def test_low_bits_png_keeps_orientation_and_colour_key():
    samples = np.where((COLOURS == 255).all(-1, keepdims=True), 1, COLOURS * 4).astype(np.uint16)
    data = imagecodecs.png_encode(np.rot90(samples).copy())
    data = insert_png_chunk(insert_png_chunk(data, b"eXIf", make_exif(6)[6:]), b"tRNS", struct.pack(">3H", 1, 1, 1))
    assert np.abs(decode_pixels(data) - COLOURS).max() <= 1


def test_ordinary_formats_import_no_other_decoder(tmp_path):
    for name, (data, _) in VARIANTS.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "16-bit colour PNG").write_bytes(imagecodecs.png_encode(COLOURS * 257))
    command = [sys.executable, "-c", DECODE_PROGRAM, tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
