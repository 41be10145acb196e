"""The cost of `--adapt`, `--examples` and `--multi-label` in the Python API, the command line and the server."""

import csv
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.baseline_runtimes import BaselineRuntimes
from benchmarks.context import BenchmarkContext, use_cache_directory
from benchmarks.harness import MS_PER_IMAGE
from benchmarks.process import measure_process
from benchmarks.server_client import post_image, start_server
from benchmarks.timing import Table, Tables, measure_ms
from dop_rt import Classifier

_CLIENT_COUNT = 8


def _measure_requests(port: int, query: str, paths: Sequence[str], warmup_path: str) -> float:
    """Return the ms/image of posting `paths` from `_CLIENT_COUNT` concurrent clients."""
    send_image = partial(post_image, port, query)
    send_image(warmup_path)
    with ThreadPoolExecutor(_CLIENT_COUNT) as clients:
        return measure_ms(lambda: list(clients.map(send_image, paths))) / len(paths)


def _measure_server(
    cache_directory: Path, cli_options: list[str], queries: dict[str, str], paths: Sequence[str], warmup_path: str
) -> Table:
    """Start `dop-rt serve`, and return one row for every entry (row name -> query string) of `queries`."""
    command = [sys.executable, "-m", "dop_rt", "serve", "--port=0", *cli_options]
    with start_server(command, os.environ | {"DOP_RT_CACHE": str(cache_directory)}) as server:
        return {
            name: {
                "start-up time (s)": server.startup_seconds,
                MS_PER_IMAGE: _measure_requests(server.port, query, paths, warmup_path),
            }
            for name, query in queries.items()
        }


def _classify_with_api(
    context: BenchmarkContext, cache_directory: Path, paths: Sequence[str], adapt: bool = False, **options: Any
) -> None:
    with use_cache_directory(cache_directory):
        classifier = Classifier(context.dataset.labels, context.backbone, **options)
        if adapt:
            classifier = classifier.adapt(paths)
        list(classifier.classify_many(paths))


def benchmark_features(context: BenchmarkContext, baselines: BaselineRuntimes) -> Tables:
    """Measure every option on images that are already in the feature store, as when a user tries options in turn.

    A tenth of the images are the few-shot examples, and also the server's requests.
    """
    dataset = context.dataset
    cache_directory = context.make_cache_directory()
    cli_options = context.make_cli_options(dataset)
    classifier = context.make_classifier(dataset, cache_directory)
    for image_count in (context.feature_image_count, 10 * context.feature_image_count):
        paths = dataset.paths[:image_count]
        # This fills the store. The predictions label the examples if the dataset has no ground truth.
        predicted_labels = {str(prediction.path): prediction.label for prediction in classifier.classify_many(paths)}
        labels_by_path = predicted_labels | dataset.ground_truth
        example_paths = paths[: max(2, len(paths) // 10)]
        examples_file = context.make_temp_directory() / "examples.csv"
        with examples_file.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("path", "label"), *((path, labels_by_path[path]) for path in example_paths)])
        examples_flag = f"--examples={examples_file}"

        variants: dict[str, tuple[dict[str, Any], list[str]]] = {  # row name -> (API keywords, command-line flags)
            "default": ({}, []),
            "--adapt": ({"adapt": True}, ["--adapt"]),
            "--examples": ({"examples": examples_file}, [examples_flag]),
            "--multi-label": ({"multi_label": True}, ["--multi-label"]),
        }
        table = {}
        path_list = "\n".join(paths)
        for name, (keywords, flags) in variants.items():
            api_ms = measure_ms(partial(_classify_with_api, context, cache_directory, paths, **keywords))
            cli_row = measure_process(cache_directory, "classify", "-q", "-", *cli_options, *flags, stdin=path_list)
            table[name] = {"API time (s)": api_ms / 1000}
            table[name] |= {f"CLI {column}": value for column, value in cli_row.items()}
        yield f"{len(paths):,} stored images of {dataset.name}", table

        measure_server = partial(
            _measure_server, cache_directory, paths=example_paths, warmup_path=dataset.held_out_paths[0]
        )
        table = measure_server(cli_options, {"default": "", "multi_label": "multi_label=true"})
        table |= measure_server([*cli_options, examples_flag], {"--examples": ""})
        yield f"server, {len(example_paths):,} requests from {_CLIENT_COUNT} clients", table
