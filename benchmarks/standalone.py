"""Measure a stand-alone int8 classifier beside `classify` and open_clip: python -m benchmarks.standalone SUITE"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean, median

import click
import openvino as ov

from benchmarks.process import measure_command
from benchmarks.suite import EXAMPLES_DIRECTORY, BenchmarkDataset, load_datasets
from benchmarks.timing import Table, Tables, json_option, measure_ms, print_tables
from dop_rt import Classifier
from dop_rt.config import DEFAULT_BACKBONE, PRESETS, ClassifierConfig, Label, ModelSpec, RuntimeConfig
from dop_rt.runtime.backbone import Backbone
from dop_rt.standalone.export import export_classifier
from dop_rt.standalone.graph import describe_classifier
from examples.standalone import load_image

_MAX_LABEL_COUNT = 100
_ROUND_COUNT = 3
_RUN_SCRIPT = EXAMPLES_DIRECTORY / "run_onnx.py"


def _select_labels(dataset: BenchmarkDataset, paths: list[str]) -> list[Label]:
    """Return the true labels of `paths`, and others up to `_MAX_LABEL_COUNT`."""
    true_names = {dataset.ground_truth[path] for path in paths}
    return sorted(dataset.labels, key=lambda label: label.name not in true_names)[: max(_MAX_LABEL_COUNT, len(paths))]


def _run_in_onnxruntime(python: str, model_path: Path, paths: list[str]) -> tuple[list[str], float]:
    """Return the example script's labels, and its ms/image without its start-up time."""
    with tempfile.TemporaryDirectory() as directory:
        command = [python, str(_RUN_SCRIPT), str(model_path), directory]
        startup_ms = measure_ms(lambda: subprocess.check_output(command))
        for index, path in enumerate(paths):
            Path(directory, f"{index:06}{Path(path).suffix}").symlink_to(path)
        lines: list[bytes] = []
        total_ms = measure_ms(lambda: lines.extend(subprocess.check_output(command).splitlines()))
    return [next(iter(json.loads(line)["labels"])) for line in lines], (total_ms - startup_ms) / len(paths)


def _run_in_openvino(model_path: Path, classifier: Classifier, paths: list[str]) -> list[str]:
    graph, size = ov.Core().read_model(model_path), classifier.backbone.preprocess.size
    graph.reshape([1, size, size, 3])  # a dynamic batch axis changes the rounding
    model, metadata = ov.compile_model(graph, "CPU"), describe_classifier(classifier)
    return [classifier.labels[model(load_image(Path(path), metadata)[None])["scores"].argmax()] for path in paths]


def _classify_paths(classifier: Classifier, paths: list[str]) -> tuple[list[str], float]:
    classifier.warm_up()
    labels: list[str] = []
    elapsed_ms = measure_ms(
        lambda: labels.extend(str(prediction.label) for prediction in classifier.classify_many(paths))
    )
    return labels, elapsed_ms / len(paths)


def _measure_startup(python: str, model_path: Path, spec: ModelSpec, image_path: str, label_texts: list[str]) -> Table:
    open_clip_arguments = [spec.architecture, spec.weights, image_path, *label_texts]
    classify_options = ["-q", "--no-store", "--method=ensemble", f"--backbone={spec.name}"]
    classify_options += [f"--label={text}" for text in label_texts]
    table: Table = {}
    for name, command in {
        "file": [python, str(_RUN_SCRIPT), str(model_path), image_path],
        "classify": [sys.executable, "-m", "dop_rt", "classify", image_path, *classify_options],
        "open_clip": [sys.executable, "-m", "benchmarks.minimal_open_clip", *open_clip_arguments],
    }.items():
        rows = [measure_command(command, os.environ | {"HF_HUB_OFFLINE": "1"}) for _ in range(_ROUND_COUNT)]
        table[name] = {column: median(row[column] for row in rows) for column in rows[0]}
    table["file"]["size (MB)"] = model_path.stat().st_size / 1e6
    return table


def _compare_with_classify(
    python: str, model_path: Path, backbone: Backbone, dataset: BenchmarkDataset, paths: list[str]
) -> dict[str, float]:
    """Export to `model_path` for the engine of `backbone`, and run both the file and `classify` on that engine."""
    labels, true_labels = _select_labels(dataset, paths), [dataset.ground_truth[path] for path in paths]
    config = ClassifierConfig(labels, backbone.spec, None, backbone.runtime, PRESETS["ensemble"], store=False)
    export_classifier(config, (), model_path)
    classifier, times = Classifier.from_config(config, backbones=(backbone, None)), {}
    expected, classify_ms = _classify_paths(classifier, paths)
    if backbone.runtime.engine == "openvino":
        actual = _run_in_openvino(model_path, classifier, paths)
    else:
        actual, file_ms = _run_in_onnxruntime(python, model_path, paths)
        times = {"file (ms/image)": file_ms, "classify (ms/image)": classify_ms}
    pairs = {
        "same label (%)": (actual, expected),
        "file's accuracy (%)": (actual, true_labels),
        "classify's accuracy (%)": (expected, true_labels),
    }
    return {column: 100 * mean(a == b for a, b in zip(*pair, strict=True)) for column, pair in pairs.items()} | times


def _measure_suite(suite_directory: Path, spec: ModelSpec, sample_size: int, python: str) -> Tables:
    backbones = {engine: Backbone(spec, RuntimeConfig(engine, "cpu", "int8")) for engine in ("openvino", "onnxruntime")}
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, "classifier.onnx")
        for index, dataset in enumerate(load_datasets(suite_directory, None)):
            paths = dataset.paths[:sample_size]
            table = {
                engine: _compare_with_classify(python, model_path, backbone, dataset, paths)
                for engine, backbone in backbones.items()
            }
            yield f"{len(paths)} images of {dataset.name}", table
            if index == 0:
                yield (
                    "one image in a new process",
                    _measure_startup(python, model_path, spec, paths[0], dataset.label_texts),
                )


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("suite_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--backbone", "backbone_name", default=DEFAULT_BACKBONE)
@click.option("--sample", "sample_size", default=200, help="Images per dataset.")
@click.option("--python", default=sys.executable, help="An interpreter with ONNX Runtime and Pillow.")
@json_option
def main(suite_directory: Path, backbone_name: str, sample_size: int, python: str, json_path: Path | None) -> None:
    print_tables(_measure_suite(suite_directory, ModelSpec.parse(backbone_name), sample_size, python), json_path)


if __name__ == "__main__":
    main()
