import io
import json
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
COMMAND = [sys.executable, "-m", "dop_rt"]
LABELS = ["dog", "horse", "fire engine", "grand piano", "house"]

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the external test images are missing")


def make_test_image(seed, size=(90, 70)):
    """Return a smooth image whose dominant colour depends on `seed`."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(0, 100, (4, 4, 3)) + rng.integers(0, 156, 3)
    return Image.fromarray(pixels.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def get_scores(prediction, labels=LABELS):
    """Return the scores of `prediction` in the order of `labels`."""
    return np.array([dict(prediction.top)[label] for label in labels])


def parse_rows(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_same_rows(actual_rows, expected_rows):
    """Assert that the rows are equal up to rounding."""
    assert len(actual_rows) == len(expected_rows)
    without_lists = {"top": None, "labels": None}
    for actual, expected in zip(actual_rows, expected_rows, strict=True):
        assert actual | without_lists == pytest.approx(expected | without_lists, abs=2e-3)
        assert actual.get("labels") == expected.get("labels")


def assert_cli_error(result, exit_code, message):
    assert result.exit_code == exit_code, result.output
    assert result.stderr.splitlines()[-1].startswith("error: ")
    assert message in result.stderr.splitlines()[-1]


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {timeout} s"
        time.sleep(0.01)
    return result


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0
