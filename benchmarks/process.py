"""Scenarios that measure whole processes, from start to exit."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from benchmarks.baseline_runtimes import OPEN_CLIP, BaselineRuntimes
from benchmarks.context import BenchmarkContext, use_cache_directory
from benchmarks.harness import compare_times
from benchmarks.random_models import TINY_CLIP_CONFIG, save_random_model
from benchmarks.suite import list_imagenet_labels
from benchmarks.timing import Table, Tables, measure_ms
from dop_rt import Classifier
from dop_rt.config import ModelSpec, RuntimeConfig
from dop_rt.runtime.bundle_export import export_bundle

TIME_COLUMN = "time (s)"
_MEMORY_COLUMN = "peak memory (GB)"
# A child inherits its parent's peak RSS, so a small intermediate process starts the command and prints its peak bytes.
_PEAK_RSS_SCRIPT = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == 'darwin' else 1024))"
)
# An image encoder of negligible cost, with the embedding dimension of the default backbone.
MINIMAL_MODEL_CONFIG = TINY_CLIP_CONFIG | {
    "embed_dim": 768,
    "vision_cfg": TINY_CLIP_CONFIG["vision_cfg"] | {"image_size": 16, "patch_size": 8, "layers": 1},
}


def measure_process(
    cache_directory: Path, *arguments: object, module: str = "dop_rt", stdin: str = ""
) -> dict[str, float]:
    """Run `python -m module *arguments` with DOP_RT_CACHE set to `cache_directory`.

    HF_HUB_OFFLINE is set, so that the time includes no requests for weights that are already downloaded.

    Returns:
        A table row with the wall time and the peak memory.
    """
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "DOP_RT_CACHE": str(cache_directory)}
    return measure_command([sys.executable, "-m", module, *arguments], environment, stdin)


def measure_command(arguments: Sequence[object], environment: Mapping[str, str], stdin: str = "") -> dict[str, float]:
    """Run a command, and return a table row with its wall time and its peak memory."""
    command = [sys.executable, "-S", "-c", _PEAK_RSS_SCRIPT, *map(str, arguments)]
    peak_bytes = 0

    def run_command() -> None:
        nonlocal peak_bytes
        peak_bytes = int(subprocess.check_output(command, env=environment, input=stdin, text=True))

    elapsed_ms = measure_ms(run_command)
    return {TIME_COLUMN: elapsed_ms / 1000, _MEMORY_COLUMN: peak_bytes / 1e9}


def benchmark_startup(context: BenchmarkContext, baselines: BaselineRuntimes) -> Tables:
    """Measure a new process that classifies one uncached image, with the model and the labels cached."""
    checkpoint = ModelSpec.parse(context.backbone_name)
    dataset = context.dataset
    context.make_classifier(dataset)  # caches the model and the label embeddings
    cli_options = context.make_cli_options(dataset)
    rows: dict[str, list[dict[str, float]]] = {OPEN_CLIP: [], "dop": []}
    for path in dataset.paths[: context.round_count + 2]:
        cache_directory = context.make_cache_directory()
        arguments = [checkpoint.architecture, checkpoint.weights, path, *dataset.label_texts]
        rows[OPEN_CLIP].append(measure_process(cache_directory, *arguments, module="benchmarks.minimal_open_clip"))
        rows["dop"].append(measure_process(cache_directory, "classify", "-q", path, *cli_options))
    # The first round is a warm-up, so its time is excluded.
    median_times = {name: median(row[TIME_COLUMN] for row in rows[name][1:]) for name in rows}
    table = compare_times(median_times, OPEN_CLIP, column=TIME_COLUMN)
    for name in table:
        table[name][_MEMORY_COLUMN] = max(row[_MEMORY_COLUMN] for row in rows[name])
    yield "one image in a new process", table


def benchmark_first_use(context: BenchmarkContext, baselines: BaselineRuntimes) -> Tables:
    """Measure the first command, with the weights downloaded and dop-rt's cache empty."""
    context.load_reference_clip()  # downloads the weights
    dataset = context.dataset
    cache_directory = context.make_temp_directory()
    row = measure_process(cache_directory, "classify", "-q", dataset.paths[0], *context.make_cli_options(dataset))
    bundle_bytes = sum(path.stat().st_size for path in (cache_directory / "bundles").rglob("*") if path.is_file())
    row["bundle size (GB)"] = bundle_bytes / 1e9
    yield "first use", {ModelSpec.parse(context.backbone_name).name: row}


def benchmark_memory(context: BenchmarkContext, baselines: BaselineRuntimes) -> Tables:
    """Measure the peak memory of encoding `--many` uncached labels and classifying images with them."""
    dataset = context.dataset.replace_labels(list_imagenet_labels(context.large_label_count))
    cache_directory = context.make_cache_directory(share_prompts=False)
    context.make_classifier(context.dataset)  # caches the model
    paths = dataset.paths[: context.baseline_image_count]
    row = measure_process(cache_directory, "classify", "-q", *paths, *context.make_cli_options(dataset))
    yield f"{context.large_label_count:,} new labels, {len(paths)} images", {"dop": row}


def write_noise_images(directory: Path, count: int) -> None:
    """Write `count` distinct 16x16 noise images, 1,000 per subdirectory."""
    rng = np.random.default_rng(0)
    for index in range(count):
        subdirectory = directory / str(index // 1000)
        subdirectory.mkdir(exist_ok=True)
        Image.frombytes("RGB", (16, 16), rng.bytes(16 * 16 * 3)).save(subdirectory / f"{index}.bmp")


def _measure_batch_job(context: BenchmarkContext, bundle: Path, file_count: int) -> Table:
    image_directory = context.make_temp_directory()
    write_noise_images(image_directory, file_count)
    cache_directory = context.make_cache_directory()
    output_directory = context.make_temp_directory()
    results_path = output_directory / "second.jsonl"
    all_labels = list_imagenet_labels(14)
    first_labels, new_labels = all_labels[:7], all_labels[7:]

    def measure_classify(input_path: Path, labels: list[str], output_path: Path) -> dict[str, float]:
        options = [f"--bundle={bundle}", "--device=cpu", "--method=ensemble"]
        options += [f"--label={label}" for label in labels]
        return measure_process(cache_directory, "classify", "-q", input_path, "-o", output_path, *options)

    table = {
        "classify, first run": measure_classify(image_directory, first_labels, output_directory / "first.jsonl"),
        "classify, stored, new labels": measure_classify(image_directory, new_labels, results_path),
        "report": measure_process(cache_directory, "report", "-q", results_path),
        "sort": measure_process(cache_directory, "sort", "-q", results_path, "--into", output_directory / "sorted"),
    }
    with use_cache_directory(cache_directory):
        classifier = Classifier(new_labels, bundle=bundle, device="cpu", method="ensemble")
    api_ms = measure_ms(lambda: sum(1 for _ in classifier.classify_many(image_directory)))
    table["API, stored, new labels"] = {TIME_COLUMN: api_ms / 1000}
    for row in table.values():
        row["images/s"] = file_count / row[TIME_COLUMN]
    first_image = image_directory / "0" / "0.bmp"
    table["classify, one file"] = measure_classify(first_image, new_labels, output_directory / "one.jsonl")
    return table


def benchmark_scale(context: BenchmarkContext, baselines: BaselineRuntimes) -> Tables:
    """Measure the per-file overhead outside the encoder, with many tiny files and a minimal random model."""
    with use_cache_directory(context.make_temp_directory()):
        backbone_name = save_random_model(context.make_temp_directory(), "minimal", MINIMAL_MODEL_CONFIG)
        bundle = export_bundle(backbone_name, RuntimeConfig("openvino")).directory
    for file_count in (context.file_count, 10 * context.file_count):
        yield f"{file_count:,} files", _measure_batch_job(context, bundle, file_count)
