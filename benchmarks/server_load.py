"""Measure `dop-rt serve` beside a plain FastAPI wrapper of open_clip: python -m benchmarks.server_load DATASET"""

import json
import sys
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click
import numpy as np
import psutil

from benchmarks.server_client import post_body, post_image, start_server
from benchmarks.suite import BenchmarkDataset, load_datasets
from benchmarks.timing import Table, Tables, json_option, measure_ms, print_tables
from dop_rt.config import DEFAULT_BACKBONE, ModelSpec

_CLIENT_COUNTS = (1, 8, 32)
_LIST_SIZES = (4, 40)


def _measure_load(port: int, paths: list[str], client_count: int) -> dict[str, float]:
    """Post `paths` from clients that each wait for a response before their next request."""
    latencies_ms: list[float] = []

    def measure_request(path: str) -> float:
        return measure_ms(lambda: post_image(port, "", path))

    with ThreadPoolExecutor(client_count) as clients:
        total_ms = measure_ms(lambda: latencies_ms.extend(clients.map(measure_request, paths)))
    median_ms, p99_ms = np.percentile(latencies_ms, [50, 99])
    return {"requests/s": 1000 * len(paths) / total_ms, "median (ms)": median_ms, "p99 (ms)": p99_ms}


def _measure_lists(port: int, dataset: BenchmarkDataset) -> Table:
    """Time single requests with several inputs."""
    table: Table = {}
    for size in _LIST_SIZES:
        paths = dataset.paths[:size]
        images = [f"data:image/jpeg;base64,{b64encode(Path(path).read_bytes()).decode()}" for path in paths]
        thresholds = {"min_score": {dataset.label_texts[0]: 0.9, "": 0.5}}
        requests = {
            "a list of images": ("/", {"inputs": images}),
            "the same, with a label's threshold": ("/", {"inputs": images, "parameters": thresholds}),
            "image embeddings": ("/v1/embeddings", {"input": images, "modality": "image"}),
            "text embeddings": (
                "/v1/embeddings",
                {"input": [f"text {index} of {size}" for index in range(len(paths))]},
            ),
        }
        for name, (target, body) in requests.items():
            send = partial(post_body, port, target, json.dumps(body).encode(), {"Content-Type": "application/json"})
            table.setdefault(name, {})[f"{len(paths)} inputs (ms/input)"] = measure_ms(send) / len(paths)
    return table


def _measure_servers(dataset: BenchmarkDataset, backbone_name: str, request_count: int) -> Tables:
    """Both servers stay up and take turns, so that drift in the machine's speed affects them equally."""
    spec, labels = ModelSpec.parse(backbone_name), dataset.label_texts
    open_clip_arguments = ["benchmarks.open_clip_server", str(spec.architecture), str(spec.weights), *labels]
    serve_arguments = ["dop_rt", "serve", "--port=0", "--device=cpu", f"--backbone={backbone_name}"]
    with (
        start_server([sys.executable, "-m", *open_clip_arguments]) as baseline,
        start_server([sys.executable, "-m", *serve_arguments, *(f"--label={text}" for text in labels)]) as server,
    ):
        servers, paths = {"open_clip": baseline, "dop-rt": server}, dataset.paths[:request_count]
        for running in servers.values():
            _measure_load(running.port, dataset.held_out_paths[:4], 4)
        for client_count in _CLIENT_COUNTS:
            table = {name: _measure_load(running.port, paths, client_count) for name, running in servers.items()}
            yield f"{len(paths)} images of {dataset.name}, {client_count} clients", table
        table = {
            name: {
                "start-up (s)": running.startup_seconds,
                "resident memory (GB)": psutil.Process(running.process_id).memory_info().rss / 1e9,
            }
            for name, running in servers.items()
        }
        yield "processes", table
        yield "dop-rt, one request", _measure_lists(server.port, dataset)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("dataset_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--backbone", "backbone_name", default=DEFAULT_BACKBONE)
@click.option("--requests", "request_count", default=200, help="Requests per row.")
@json_option
def main(dataset_directory: Path, backbone_name: str, request_count: int, json_path: Path | None) -> None:
    print_tables(_measure_servers(load_datasets(dataset_directory, None)[0], backbone_name, request_count), json_path)


if __name__ == "__main__":
    main()
