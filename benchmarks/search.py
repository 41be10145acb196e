"""Measure `dop-rt search`, `dop-rt embed` and `--embeddings`, each at the given size and at ten times that."""

import json
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

import click
import numpy as np
import pyarrow.parquet as pq

from benchmarks.baseline_runtimes import OPEN_CLIP, BaselineRuntimes
from benchmarks.context import BenchmarkContext, use_cache_directory
from benchmarks.harness import MS_PER_IMAGE, Runner, compare_results, run_interleaved
from benchmarks.process import MINIMAL_MODEL_CONFIG, TIME_COLUMN, measure_process, write_noise_images
from benchmarks.random_models import save_random_model
from benchmarks.suite import list_imagenet_labels, load_datasets
from benchmarks.timing import Table, Tables, describe_machine, format_table
from dop_rt import Classifier
from dop_rt.batch_job import InputScan, Worker, classify_files, classify_to_rows, describe_run
from dop_rt.config import DEFAULT_BACKBONE, RuntimeConfig, Settings
from dop_rt.embedding_job import compute_run_id, embed_to_rows
from dop_rt.results import RunMetadata
from dop_rt.results.formats import JsonLinesFormat, RowFormat
from dop_rt.results.output import open_output
from dop_rt.results.parquet_journal import ParquetFormat
from dop_rt.runtime.bundle_export import export_bundle
from dop_rt.runtime.image_embedder import ImageEmbedder
from dop_rt.utils.kv_store import open_feature_store

_QUERY = "a red bicycle"
_CHECKED_HIT_COUNT = 1000
_ROUNDING_TOLERANCE = 2e-6  # `cosine` has six decimals, and is computed in float32
_CLASSIFY = "classify, .jsonl"
_FORMATS: dict[str, Callable[..., RowFormat]] = {"jsonl": JsonLinesFormat, "parquet": ParquetFormat}


def _compute_cosines(embeddings_path: Path, query: np.ndarray) -> dict[str, float]:
    """Return the float64 cosine of `query` with every row of `dop-rt embed`, by path."""
    cosines: dict[str, float] = {}
    for batch in pq.ParquetFile(embeddings_path).iter_batches(4096, columns=["path", "embedding"]):
        embeddings = batch["embedding"].flatten().to_numpy().reshape(len(batch), -1).astype(np.float64)
        cosines.update(zip(batch["path"].to_pylist(), (embeddings @ query).tolist(), strict=True))
    return cosines


def _compare_with_brute_force(hit_paths: Sequence[str], cosines: dict[str, float]) -> dict[str, float]:
    """Count the ranks that hold the expected image. Any other must hold one whose cosine differs only by rounding."""
    expected_paths = sorted(cosines, key=lambda path: -cosines[path])[:_CHECKED_HIT_COUNT]
    pairs = list(zip(hit_paths, expected_paths, strict=True))
    max_error = max(abs(cosines[actual] - cosines[expected]) for actual, expected in pairs)
    if max_error > _ROUNDING_TOLERANCE or len(set(hit_paths)) < len(hit_paths):
        raise click.ClickException(f"the ranking differs from the brute-force one by a cosine of {max_error:.2g}")
    return {"ranks": len(pairs), "identical": sum(actual == expected for actual, expected in pairs)}


def _measure_stored_files(context: BenchmarkContext, bundle: Path, file_count: int) -> Tables:
    image_directory, cache_directory = context.make_temp_directory(), context.make_cache_directory()
    write_noise_images(image_directory, file_count)
    output_directory = context.make_temp_directory()
    common = ["-q", image_directory, f"--bundle={bundle}", "--device=cpu"]
    embeddings_path = output_directory / "embeddings.parquet"
    measure_process(cache_directory, "embed", *common, "--batch-size=256", "-o", embeddings_path)  # fills the store
    labels = list_imagenet_labels(7)
    classify = ["classify", *common, "--method=ensemble", *(f"--label={label}" for label in labels)]
    search = ["search", *common, f"--text={_QUERY}"]

    def measure_classify(extension: str, *options: str) -> dict[str, float]:
        output_path = output_directory / f"results{extension}"
        output_path.unlink(missing_ok=True)
        return measure_process(cache_directory, *classify, *options, "-o", output_path)

    def measure_after_idling(measure: Callable[[], dict[str, float]]) -> dict[str, float]:
        """A read also updates the access time of an entry that has not been read recently."""
        with closing(sqlite3.connect(cache_directory / "features" / "store.sqlite")) as connection, connection:
            connection.execute("UPDATE keys SET used = 0")
        return measure()

    commands: dict[str, Callable[[], dict[str, float]]] = {
        _CLASSIFY: partial(measure_classify, ".jsonl"),
        "search": partial(measure_process, cache_directory, *search),
    }
    rounds = [{name: measure() for name, measure in commands.items()} for _ in range(context.round_count)]
    table: Table = {
        name: {column: median(rows[name][column] for rows in rounds) for column in row}
        for name, row in rounds[0].items()
    }
    table |= {f"{name}, idle store": measure_after_idling(measure) for name, measure in commands.items()}
    table["classify, .jsonl, --embeddings"] = measure_classify(".jsonl", "--embeddings")
    table["classify, .parquet"] = measure_classify(".parquet")
    table["classify, .parquet, --embeddings"] = measure_classify(".parquet", "--embeddings")
    for name, row in table.items():
        reference_name = f"{_CLASSIFY}, idle store" if name.endswith("idle store") else _CLASSIFY
        row["relative to classify"] = row[TIME_COLUMN] / table[reference_name][TIME_COLUMN]
    yield f"{file_count:,} stored files, whole process", table

    with use_cache_directory(cache_directory):
        (query,) = Classifier(labels, bundle=bundle, device="cpu", method="ensemble").embed_text([_QUERY])
        command = [sys.executable, "-m", "dop_rt", *map(str, search), f"--top-k={_CHECKED_HIT_COUNT}"]
        hit_paths = subprocess.check_output(command, text=True).splitlines()
    comparison = _compare_with_brute_force(hit_paths, _compute_cosines(embeddings_path, query))
    yield f"{file_count:,} stored files, against a float64 brute-force ranking", {"search": comparison}


def benchmark_search(context: BenchmarkContext) -> Tables:
    """Compare whole processes on stored files, with the minimal model of `python -m benchmarks --part scale`."""
    with use_cache_directory(context.make_temp_directory()):
        backbone_name = save_random_model(context.make_temp_directory(), "minimal", MINIMAL_MODEL_CONFIG)
        bundle = export_bundle(backbone_name, RuntimeConfig("openvino")).directory
    for file_count in (context.file_count, 10 * context.file_count):
        yield from _measure_stored_files(context, bundle, file_count)


def _make_job_runner(context: BenchmarkContext, worker: Worker, metadata: RunMetadata, row_format: RowFormat) -> Runner:
    """Return a runner that does all that a command does once its model is loaded, including writing a new file."""

    def run_job(paths: Sequence[str]) -> list[str]:
        with open_output(context.make_temp_directory() / "results", row_format, metadata, False) as output:
            assert classify_files(worker, InputScan(paths), output).classified == len(paths)
        return list(paths)

    return run_job


def _make_embed_runner(context: BenchmarkContext) -> Runner:
    backbone = context.backbone
    with use_cache_directory(context.make_cache_directory()):
        embedder = ImageEmbedder(backbone, Settings(), open_feature_store())
    run_id = compute_run_id(embedder)
    worker = partial(embed_to_rows, embedder, run_id)
    return _make_job_runner(context, worker, RunMetadata(run_id, []), ParquetFormat(has_embeddings=True))


def _make_classify_runner(context: BenchmarkContext, format_name: str, embeddings: bool) -> Runner:
    classifier = context.make_classifier(context.dataset, embeddings=embeddings)
    row_format = _FORMATS[format_name](has_embeddings=embeddings)
    return _make_job_runner(context, partial(classify_to_rows, classifier), describe_run(classifier), row_format)


def benchmark_embed(context: BenchmarkContext) -> Tables:
    """Compare `embed` with a tuned open_clip loop, and `classify` with and without `--embeddings`, on new images."""
    dataset, warmup_paths = context.dataset, context.dataset.held_out_paths[:4]
    open_clip_runner = BaselineRuntimes(context).make_runners(dataset, open_clip_only=True)[OPEN_CLIP]
    for image_count in (context.image_count, 10 * context.image_count):
        paths = dataset.paths[:image_count]
        title = f"{len(paths):,} images of {dataset.name}, {context.backbone.name}"
        runners = {OPEN_CLIP: open_clip_runner, "embed": _make_embed_runner(context)}
        results = run_interleaved(runners, paths, context.round_count, warmup_paths)
        yield f"embed, {title}", compare_results(results, OPEN_CLIP)

        runners = {
            f"{format_name}{', --embeddings' * embeddings}": _make_classify_runner(context, format_name, embeddings)
            for format_name in _FORMATS
            for embeddings in (False, True)
        }
        table = compare_results(run_interleaved(runners, paths, 2 * context.round_count, warmup_paths))
        for format_name in _FORMATS:
            row = table[f"{format_name}, --embeddings"]
            row["added (%)"] = 100 * (row[MS_PER_IMAGE] / table[format_name][MS_PER_IMAGE] - 1)
        yield f"classify, {title}", table


_PARTS = {"search": benchmark_search, "embed": benchmark_embed}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("directory", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--part", "part_names", type=click.Choice(list(_PARTS)), multiple=True, help="[default: all]")
@click.option("--backbone", "backbone_name", default=DEFAULT_BACKBONE, help="The model of the embed part.")
@click.option("--images", "image_count", default=40, help="Images of DIRECTORY, a dataset, in the embed part.")
@click.option("--files", "file_count", default=20_000, help="Synthetic files in the search part.")
@click.option("--rounds", "round_count", default=3)
@click.option(
    "--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Also write the tables here."
)
def main(
    directory: Path | None,
    part_names: tuple[str, ...],
    backbone_name: str,
    image_count: int,
    file_count: int,
    round_count: int,
    json_path: Path | None,
) -> None:
    with tempfile.TemporaryDirectory() as temp_directory:
        context = BenchmarkContext(
            backbone_name=backbone_name,
            runtime_options={},
            datasets=load_datasets(directory, None),
            temp_directory=Path(temp_directory),
            artifact_directory=Path(temp_directory),
            image_count=image_count,
            baseline_image_count=image_count,
            round_count=round_count,
            photo_count=0,
            large_label_count=0,
            feature_image_count=0,
            file_count=file_count,
            other_backbones=(),
            paper_backbone=backbone_name,
        )
        click.echo(machine := describe_machine(context.device))
        tables = {}
        for part_name in part_names or _PARTS:
            for title, table in _PARTS[part_name](context):
                click.echo(format_table(title, table))
                tables[title] = table
                if json_path:
                    json_path.write_text(json.dumps({"machine": machine, "tables": tables}, indent=2))


if __name__ == "__main__":
    main()
