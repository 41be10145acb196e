import hashlib
from pathlib import Path

import pytest

from dop_rt.data.content_id import format_content_id
from tests.results.fakes import run_fake_classify

LABELS = ("cat", "cow", "dog", "hen")

for_each_mode = pytest.mark.parametrize("mode_options", [[], ["--link"], ["--move"]], ids=["copy", "link", "move"])


def classify_images(*paths, **options):
    """Update r.csv with the fake images in `paths`, or in p."""
    run_fake_classify("r.csv", *(paths or ["p"]), multi_label=True, labels=LABELS, **options)


def hash_text(text):
    """Return the content id of the fake image with `text`."""
    return format_content_id(hashlib.sha256(text.encode()).hexdigest())


def write_corrections(*rows):
    """Write c.csv from (path, label) or (path, label, image text) tuples, and return the option that applies it."""
    lines = ["path,label,content"]
    for path, label, *text in rows:
        content_id = hash_text(text[0]) if text else ""
        lines.append(f"{path},{label},{content_id}")
    Path("c.csv").write_text("\n".join(lines), "utf-8")
    return "--corrections=c.csv"
