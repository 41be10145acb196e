"""dop-rt applies its own pixel limit, and leaves the host program's Pillow configuration unchanged."""

import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from dop_rt import DopError
from dop_rt.data.file_scanner import ImageFileScanner
from dop_rt.data.pillow_adapter import override_pixel_limit
from tests.data.decoding_helpers import ORIGINAL, VARIANTS, decode_pixels
from tests.helpers import ROOT, encode_image

pytestmark = pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")

HOST_PROGRAM = """
import sys
from PIL import Image

def get_pillow_state():
    registries = (Image.ID, Image.OPEN, Image.SAVE, Image.SAVE_ALL, Image.EXTENSION, Image.MIME)
    limit = (Image.MAX_IMAGE_PIXELS, Image._decompression_bomb_check)
    return [registry.copy() for registry in registries], limit, Image.core.get_block_size()

initial_state = get_pillow_state()
initial_limit, initial_block_size = Image.MAX_IMAGE_PIXELS, Image.core.get_block_size()

from dop_rt import Classifier
from dop_rt.data.decoding import decode_image

assert get_pillow_state() == initial_state

decode_image(sys.argv[1], 224)
assert Image.core.get_block_size() == initial_block_size

decode_image(sys.argv[2], 224)
assert Image.core.get_block_size() == 2**26
assert Image.MAX_IMAGE_PIXELS == initial_limit
assert "HEIF" not in Image.OPEN and ".heic" not in Image.EXTENSION
"""


def test_import_and_decode_leave_pillow_configuration_unchanged(tmp_path):
    small_path, large_path = tmp_path / "small.heic", tmp_path / "large.png"
    small_path.write_bytes(VARIANTS["transparent HEIC"][0])
    Image.new("1", (14_000, 13_000)).save(large_path)  # Pillow's default limit rejects this
    command = [sys.executable, "-W", "error:Image size", "-c", HOST_PROGRAM, small_path, large_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("host_limit", [100, 4000, None], ids=["error", "warning", "unlimited"])
def test_decode_image_ignores_host_limit_in_every_format(monkeypatch, host_limit):
    files = {name: data for name, (data, _) in VARIANTS.items()}
    files["compressed TIFF"] = encode_image(ORIGINAL, "TIFF", compression="tiff_lzw")
    fade_in = {"save_all": True, "append_images": [ORIGINAL], "disposal": 2}
    for image_format in ("GIF", "PNG", "WEBP", "AVIF"):
        files[f"fade-in {image_format}"] = encode_image(Image.new("RGB", ORIGINAL.size), image_format, **fade_in)
    expected = {name: decode_pixels(data) for name, data in files.items()}
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", host_limit)
    for name, data in files.items():
        assert np.array_equal(decode_pixels(data), expected[name]), name


def test_scanner_ignores_host_limit(monkeypatch, tmp_path):
    for name in ("JPEG", "transparent HEIC"):
        (tmp_path / name).write_bytes(VARIANTS[name][0])
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert len(list(ImageFileScanner()([str(tmp_path)]))) == 2


def test_host_limit_applies_in_other_threads_and_after_failed_decode(monkeypatch):
    def open_jpeg():
        return Image.open(io.BytesIO(VARIANTS["JPEG"][0]))

    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # start the thread first, so that it inherits no context
        with override_pixel_limit():
            assert open_jpeg().size == ORIGINAL.size
            assert Image.MAX_IMAGE_PIXELS == 100
            assert isinstance(pool.submit(open_jpeg).exception(), Image.DecompressionBombError)
    with pytest.raises(DopError, match="not an image"):
        decode_pixels(b"junk")
    with pytest.raises(Image.DecompressionBombError):
        open_jpeg()
