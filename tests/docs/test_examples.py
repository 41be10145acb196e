"""The manual's examples run from an installed wheel, and its links resolve."""

import os
import re
import shutil
import subprocess
import sys
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq

from dop_rt.bundle.checkpoint import get_cached_bundle_directory
from dop_rt.config import ModelSpec
from tests.helpers import ROOT, make_test_image

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def install_wheel(directory):
    """Build the wheel, and install it without its dependencies in `directory`."""
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*command, "--no-compile", f"--target={directory}", ROOT], check=True)


def write_example_inputs(directory):
    """Write the files that the examples name."""
    shutil.copytree(ROOT / "examples", directory / "examples")
    for name in ("labels.txt", "breeds.txt"):
        shutil.copy(ROOT / "examples" / "labels.txt", directory / name)
    for name in ("photos", "data", "receipts", "Downloads", "DATASET/trash", "DATASET/cat"):
        (directory / name).mkdir(parents=True)
    for seed, name in enumerate(
        ["bike", "photos/1", "photos/2", "DATASET/trash/1", "DATASET/trash/2", "DATASET/cat/1"]
    ):
        make_test_image(seed).save(directory / f"{name}.jpg")
    for name in ("corrections.csv", "FILE", "Downloads/results-corrections-TIMESTAMP.csv"):
        (directory / name).write_text("path,label\nphotos/1.jpg,cat\n")
    with tarfile.open(directory / "train-0.tar", "w") as archive:
        archive.add(directory / "bike.jpg", "0.jpg")
    pq.write_table(pa.table({"photo": [(directory / "bike.jpg").read_bytes()]}), directory / "data" / "0.parquet")


def test_examples_run_from_installed_wheel(tmp_path, clip_checkpoint, clip_bundle, empty_cache):
    site_directory, input_directory = tmp_path / "site", tmp_path / "inputs"
    install_wheel(site_directory)
    write_example_inputs(input_directory)
    spec = ModelSpec.parse(clip_checkpoint)
    shutil.copytree(clip_bundle, get_cached_bundle_directory(spec))
    spec.save_as_default()

    pages = [page for page in PAGES if page.name != "paper.md"]  # tests/evaluation runs that page's commands
    environment = {"PYTHONPATH": str(site_directory), "PATH": f"{site_directory / 'bin'}:{os.environ['PATH']}"}
    result = subprocess.run(
        [sys.executable, ROOT / "tests" / "docs" / "run_examples.py", input_directory, *pages],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )

    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    assert f"package {site_directory / 'dop_rt'}" in result.stdout
    assert len(re.findall("^ran ", result.stdout, re.MULTILINE)) > 30


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_relative_links_resolve():
    broken_links = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {path}#{anchor}")
    assert broken_links == []
