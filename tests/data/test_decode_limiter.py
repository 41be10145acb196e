import threading
from concurrent.futures import ThreadPoolExecutor

from PIL import ImageFile

from dop_rt.data import decode_limiter
from tests.data.decoding_helpers import ORIGINAL, VARIANTS, decode_pixels


def test_pixel_budget_limits_concurrent_decodes(monkeypatch):
    monkeypatch.setattr(decode_limiter, "MAX_SMALL_IMAGE_PIXELS", 100)
    monkeypatch.setattr(decode_limiter, "MAX_PIXELS", 2.5 * ORIGINAL.width * ORIGINAL.height)
    original_load = ImageFile.ImageFile.load
    barrier = threading.Barrier(2)
    active_loads, concurrency_counts = [], []

    def record_load(image):
        if image.tile:
            active_loads.append(1)
            barrier.wait(60)
            concurrency_counts.append(len(active_loads))
            original_load(image)
            active_loads.pop()
        return original_load(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", record_load)
    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(decode_pixels, [VARIANTS["PNG"][0]] * 16))) == 16
    assert max(concurrency_counts) == 2
