"""Scenarios that compare dop-rt with its baselines inside one process."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import pillow_heif
from PIL import Image

from benchmarks.baseline_runtimes import OPEN_CLIP, OPENVINO_BF16, TRANSFORMERS, BaselineRuntimes
from benchmarks.context import BenchmarkContext
from benchmarks.harness import SPEEDUP_PREFIX, Runner, RunnerResult, compare_results, compare_times, run_interleaved
from benchmarks.runners import MULTI_VIEW_BASELINES, make_dop_runner, make_multi_view_runner
from benchmarks.suite import BenchmarkDataset, list_imagenet_labels
from benchmarks.timing import Table, Tables, measure_ms
from dop_rt import Classifier
from dop_rt.method.prompts import PHOTO_PROMPT
from dop_rt.runtime.builder import ClassifierState
from dop_rt.runtime.label_embeddings import TextEmbeddingCache
from dop_rt.utils.cache import compute_cache_key
from dop_rt.utils.files import write_atomically


class _PhotoFormat(NamedTuple):
    pillow_format: str
    count_divisor: int  # the scenario times `--photos` // count_divisor photos
    save_options: dict[str, Any]


_PHOTO_SIZE = (4032, 3024)
_HEIF_OPTIONS = {"quality": 50, "tile_size": 512, "enc_params": {"preset": "ultrafast"}}  # tiled, as phones save it
_PHOTO_FORMATS = {
    "JPEG": _PhotoFormat("JPEG", 1, {"quality": 92}),
    "HEIF": _PhotoFormat("HEIF", 4, _HEIF_OPTIONS),
    "HEIF with a thumbnail": _PhotoFormat("HEIF", 4, _HEIF_OPTIONS | {"thumbnails": [320]}),
}
_TIMED_PROMPT_COUNT = 128
_WARMUP_IMAGE_COUNT = 4


def _make_method_runners(context: BenchmarkContext, dataset: BenchmarkDataset) -> dict[str, Runner]:
    return {method: make_dop_runner(context, dataset, method=method) for method in ("ensemble", "dop")}


def _get_warmup_paths(dataset: BenchmarkDataset) -> list[str]:
    return dataset.held_out_paths[:_WARMUP_IMAGE_COUNT]


def _add_accuracy_columns(
    table: Table, results: dict[str, RunnerResult], dataset: BenchmarkDataset, *samples: Sequence[str]
) -> None:
    """Add one column per sample of paths to `table`, filled in only for runners that processed the whole sample."""
    if not dataset.ground_truth:
        return
    for sample in samples:
        column = f"top-1 accuracy (%), n={len(sample):,}"
        for name, result in results.items():
            if result.predictions.keys() >= set(sample):
                table[name][column] = result.compute_accuracy(dataset.ground_truth, sample)


def _aggregate_tables(tables: list[Table]) -> Table:
    """Return the minimum of every speed-up and the mean of every other cell, omitting cells that a table lacks."""
    summary: Table = {}
    for name, row in tables[0].items():
        summary[name] = {}
        for column in row:
            if not all(column in table.get(name, ()) for table in tables):
                continue
            values = [table[name][column] for table in tables]
            if column.startswith(SPEEDUP_PREFIX):
                summary[name][f"min {column}"] = min(values)
            else:
                summary[name][f"mean {column}"] = mean(values)
    return summary


def benchmark_suite(context: BenchmarkContext, baselines: BaselineRuntimes) -> Tables:
    """Measure throughput and accuracy on every dataset.

    open_clip and OpenVINO in int8 process every image. The other baselines have open_clip's accuracy, so they get
    `--peer-images`.
    """
    max_images = dict.fromkeys((OPENVINO_BF16, TRANSFORMERS), context.baseline_image_count)
    tables = []
    for dataset in context.datasets:
        paths = dataset.paths[: context.image_count]
        runners = baselines.make_runners(dataset) | _make_method_runners(context, dataset)
        results = run_interleaved(runners, paths, context.round_count, _get_warmup_paths(dataset), max_images)
        table = compare_results(results, OPEN_CLIP, OPENVINO_BF16)
        _add_accuracy_columns(table, results, dataset, paths, paths[: context.baseline_image_count])
        tables.append(table)
        yield f"{dataset.name}, {len(dataset.labels):,} labels", table
    if len(tables) > 1:
        yield "all datasets", _aggregate_tables(tables)


def benchmark_precision(context: BenchmarkContext, baselines: BaselineRuntimes) -> Tables:
    """Compare the default precision with fp32, in speed and in predictions."""
    contexts = {"fp32": context.replace_backbone(context.backbone_name, precision="fp32"), "default": context}
    tables = []
    for dataset in context.datasets:
        paths = dataset.paths[: context.image_count]
        runners = {name: make_dop_runner(contexts[name], dataset, method="ensemble") for name in contexts}
        results = run_interleaved(runners, paths, context.round_count, _get_warmup_paths(dataset))
        table = compare_results(results, "fp32")
        _add_accuracy_columns(table, results, dataset, paths)
        agreement = results["default"].compute_accuracy(results["fp32"].predictions, paths)
        table["default"]["agreement with fp32 (%)"] = agreement
        tables.append(table)
        yield f"ensemble on {dataset.name}", table
    if len(tables) > 1:
        yield "ensemble on all datasets", _aggregate_tables(tables)


def benchmark_latency(context: BenchmarkContext, baselines: BaselineRuntimes) -> Tables:
    """Measure the median and maximum latency at batch size 1."""
    dataset = context.dataset
    paths = dataset.paths[: context.baseline_image_count]
    runners = baselines.make_runners(dataset) | _make_method_runners(context, dataset)
    results = run_interleaved(runners, paths, round_count=len(paths), warmup_paths=dataset.held_out_paths[:1])
    median_times = {name: median(result.round_times_ms) for name, result in results.items()}
    table = compare_times(median_times, OPEN_CLIP, column="median latency (ms)")
    for name, result in results.items():
        table[name]["max latency (ms)"] = max(result.round_times_ms)
    yield f"{len(paths)} images of {dataset.name}, batch size 1", table


def _make_photo(directory: Path, source_path: str, photo_format: _PhotoFormat) -> str:
    """Return the path of a 12-megapixel copy of `source_path`, cached in `directory`.

    The copy has added noise, because sensor noise is what makes real photos slow to decode.
    """
    pillow_format, count_divisor, save_options = photo_format
    cache_key = compute_cache_key(source_path, _PHOTO_SIZE, (count_divisor, save_options))
    photo_path = directory / f"{cache_key}.{pillow_format.lower()}"
    if not photo_path.exists():
        upscaled = Image.open(source_path).convert("RGB").resize(_PHOTO_SIZE)
        noise = Image.effect_noise(_PHOTO_SIZE, 60).convert("RGB")
        with write_atomically(photo_path) as temp_path:
            Image.blend(upscaled, noise, 0.08).save(temp_path, pillow_format, **save_options)
    return str(photo_path)


def benchmark_photos(context: BenchmarkContext, baselines: BaselineRuntimes) -> Tables:
    """Measure throughput on 12-megapixel JPEG and HEIF files."""
    pillow_heif.register_heif_opener()
    dataset = context.dataset
    directory = context.artifact_directory / "photos"
    for name, photo_format in _PHOTO_FORMATS.items():
        photo_count = max(1, context.photo_count // photo_format.count_divisor)
        warmup_path = _make_photo(directory, dataset.held_out_paths[0], photo_format)
        paths = [_make_photo(directory, path, photo_format) for path in dataset.paths[:photo_count]]
        runners = baselines.make_runners(dataset, open_clip_only=True) | _make_method_runners(context, dataset)
        results = run_interleaved(runners, paths, context.round_count, [warmup_path])
        yield f"{len(paths)} photos, {name}", compare_results(results, OPEN_CLIP)


def benchmark_label_encoding(context: BenchmarkContext, baselines: BaselineRuntimes) -> Tables:
    """Measure the time to encode uncached labels.

    open_clip pads every prompt to the same length, so its time is extrapolated from `_TIMED_PROMPT_COUNT` prompts.
    """
    templates = {PHOTO_PROMPT, *(template for group in context.backbone.family.templates for template in group)}
    context.make_classifier(context.dataset)  # loads the model before anything is timed
    for label_count in (max(2, context.large_label_count // 10), context.large_label_count):
        labels = list_imagenet_labels(label_count)
        prompts = [template.format(label) for label in labels for template in sorted(templates)]
        timed_prompts = prompts[:_TIMED_PROMPT_COUNT]
        baselines.encode_text(timed_prompts[:16])  # warm-up
        open_clip_ms = min(
            measure_ms(partial(baselines.encode_text, timed_prompts, batch_size)) for batch_size in (16, 64)
        )
        ms_per_prompt = open_clip_ms / len(timed_prompts)
        dop_ms = measure_ms(
            partial(Classifier, labels, context.backbone, store=False, state=ClassifierState(TextEmbeddingCache(None)))
        )
        times = {OPEN_CLIP: ms_per_prompt * len(prompts) / 1000, "dop": dop_ms / 1000}
        title = f"{label_count:,} new labels, {len(prompts):,} prompts"
        yield title, compare_times(times, OPEN_CLIP, column="time (s)")


def benchmark_backbones(context: BenchmarkContext, baselines: BaselineRuntimes) -> Tables:
    """Compare dop-rt with open_clip on every `--other` backbone."""
    dataset = context.dataset
    paths = dataset.paths[: context.image_count]
    max_images = {OPEN_CLIP: context.baseline_image_count}
    for backbone_context in map(context.replace_backbone, context.other_backbones):
        runners = BaselineRuntimes(backbone_context).make_runners(dataset, open_clip_only=True)
        runners["dop"] = make_dop_runner(backbone_context, dataset)
        results = run_interleaved(runners, paths, context.round_count, _get_warmup_paths(dataset), max_images)
        table = compare_results(results, OPEN_CLIP)
        _add_accuracy_columns(table, results, dataset, paths, paths[: context.baseline_image_count])
        yield f"{backbone_context.backbone.name} on {dataset.name}", table


def _compare_with_tpt(
    context: BenchmarkContext, dataset: BenchmarkDataset, baseline_names: Sequence[str], image_count: int
) -> Tables:
    """Time the `paper` method and `baseline_names` on one image per round: their cost is the same for every image."""
    context = context.replace_backbone(context.paper_backbone)
    clip = context.load_reference_clip()
    runners = {name: make_multi_view_runner(name, clip, dataset) for name in baseline_names}
    runners["paper"] = make_dop_runner(context, dataset, method="paper")
    runners["paper"](dataset.held_out_paths[:1])  # the baselines are already warmed up
    results = run_interleaved(runners, dataset.paths[:image_count], round_count=image_count, warmup_paths=[])
    yield f"{context.backbone.name}, {len(dataset.labels):,} labels", compare_results(results, "TPT")


def benchmark_paper(context: BenchmarkContext, baselines: BaselineRuntimes) -> Tables:
    """Compare the `paper` method with every multi-view baseline."""
    return _compare_with_tpt(context, context.dataset, list(MULTI_VIEW_BASELINES), context.round_count)


def benchmark_paper_many_labels(context: BenchmarkContext, baselines: BaselineRuntimes) -> Tables:
    """Compare the `paper` method with TPT on one image and `--many` labels."""
    dataset = context.dataset.replace_labels(list_imagenet_labels(context.large_label_count))
    return _compare_with_tpt(context, dataset, ["TPT"], image_count=1)


def benchmark_store(context: BenchmarkContext, baselines: BaselineRuntimes) -> Tables:
    """Measure the cost of filling the feature store, and the gain from it after the labels change.

    Every label text changes, so some images become low-margin and need view embeddings that are not stored.
    """
    dataset = context.dataset
    cache_directory = context.make_cache_directory()
    paths = dataset.paths[: context.image_count]
    warmup_paths = _get_warmup_paths(dataset)
    runners = {
        "--no-store": make_dop_runner(context, dataset, store=False),
        "first run": make_dop_runner(context, dataset, cache_directory=cache_directory),
    }
    results = run_interleaved(runners, paths, 2 * context.round_count, warmup_paths)
    relabelled = dataset.replace_labels([f"typical {text}" for text in dataset.label_texts])
    for method in ("dop", "ensemble"):
        runner = make_dop_runner(context, relabelled, cache_directory=cache_directory, method=method)
        results |= run_interleaved({f"stored, new labels, {method}": runner}, paths, 1, warmup_paths)
    yield f"{len(paths):,} images of {dataset.name}", compare_results(results, "--no-store", "first run")
