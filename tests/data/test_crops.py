import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dop_rt.config import AugmentationConfig
from dop_rt.data.crops import compute_view_crops, sample_random_crop
from dop_rt.data.decoding import decode_image
from dop_rt.data.preprocess import Tile, render_tiles
from dop_rt.models.preprocess import Preprocess


@pytest.mark.parametrize("size", [(1, 1), (60_000, 1), (3, 40_000)])
def test_view_crops_render_for_extreme_sizes(size):
    image = decode_image(Image.new("RGB", size, (255, 0, 0)), 224)
    preprocess = Preprocess(224, [0] * 3, [1] * 3, "bicubic", "shortest")
    for whole in (False, True):
        view_crops = compute_view_crops(image, preprocess, AugmentationConfig(whole=whole), range(3))
        crops = [crop for tiles in view_crops for crop in tiles]
        views = render_tiles([Tile(image, crop) for crop in crops], preprocess)
        assert views.mean((2, 3)).tolist() == [[1, 0, 0]] * len(crops)


def test_random_crops_cover_length_of_panorama():
    rng = random.Random(0)
    assert {sample_random_crop(10_000, 200, 0.5, rng).left // 2500 for _ in range(40)} == {0, 1, 2, 3}


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 5000), st.integers(1, 5000), st.floats(0.01, 1), st.integers())
def test_random_crop_is_within_image_bounds(width, height, min_area, seed):
    crop = sample_random_crop(width, height, min_area, random.Random(seed))
    assert 0 <= crop.left < crop.right <= width
    assert 0 <= crop.top < crop.bottom <= height
