"""The entry point of `make bench`: python -m benchmarks [DIRECTORY]"""

import json
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import platformdirs

from benchmarks import features, process, scenarios
from benchmarks.baseline_runtimes import BaselineRuntimes
from benchmarks.context import BenchmarkContext
from benchmarks.suite import load_datasets
from benchmarks.timing import Tables, describe_machine, format_table
from dop_rt.cli import options
from dop_rt.config import DEFAULT_BACKBONE, RuntimeConfig

_RUNTIME_OPTIONS = ("engine", "device", "precision")

# The keys are the documented values of `--part`, in the default order.
SCENARIOS: dict[str, Callable[[BenchmarkContext, BaselineRuntimes], Tables]] = {
    "suite": scenarios.benchmark_suite,
    "latency": scenarios.benchmark_latency,
    "photos": scenarios.benchmark_photos,
    "preparing": scenarios.benchmark_label_encoding,
    "store": scenarios.benchmark_store,
    "start": process.benchmark_startup,
    "memory": process.benchmark_memory,
    "first-use": process.benchmark_first_use,
    "scale": process.benchmark_scale,
    "features": features.benchmark_features,
    "backbones": scenarios.benchmark_backbones,
    "paper": scenarios.benchmark_paper,
    "paper-many": scenarios.benchmark_paper_many_labels,
    "precision": scenarios.benchmark_precision,
}


def _make_count_option(name: str, default: int, help_text: str) -> Callable[[Any], Any]:
    return click.option(name, default=default, type=click.IntRange(1), show_default=True, help=help_text)


@click.command()
@click.argument("directory", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--labels",
    "labels_file",
    type=click.Path(exists=True, path_type=Path),
    help="Labels file, if DIRECTORY has no class subdirectories.",
)
@click.option(
    "--part", "parts", type=click.Choice(list(SCENARIOS)), multiple=True, help="Scenario to run.  [default: all]"
)
@_make_count_option(
    "--images", 300, "Images per dataset for dop-rt, and for open_clip and OpenVINO int8 in --part suite."
)
@_make_count_option(
    "--peer-images", 64, "Images per dataset for constant-cost baselines, and in --part latency and --part memory."
)
@_make_count_option("--rounds", 2, "Timed rounds for dop-rt and for every baseline.")
@_make_count_option("--photos", 48, "JPEG files in --part photos, which uses a quarter as many HEIC files.")
@_make_count_option("--many", 1000, "Labels in --part preparing, --part memory and --part paper-many.")
@_make_count_option("--usual", 150, "Images in --part features, which also runs ten times as many.")
@_make_count_option("--files", 20_000, "Files in --part scale, which also runs ten times as many.")
@click.option(
    "--other",
    "others",
    multiple=True,
    default=("rn50", "vit_l14"),
    show_default=True,
    help="Backbone to time in --part backbones.",
)
@click.option(
    "--paper-backbone", default="vit_b16", show_default=True, help="Backbone in --part paper and --part paper-many."
)
@click.option(
    "--keep",
    default=platformdirs.user_cache_dir("dop-rt-bench"),
    type=click.Path(path_type=Path),
    help="Directory that caches the baselines' converted models and the generated photos between runs.",
)
@click.option("--json", "json_file", type=click.Path(path_type=Path), help="Also write the results to this file.")
@click.option("--backbone", default=DEFAULT_BACKBONE, show_default=True, help="Backbone in all other parts.")
@options.make_field_options(RuntimeConfig, only=_RUNTIME_OPTIONS)
def main(
    directory: Path | None,
    labels_file: Path | None,
    parts: tuple[str, ...],
    json_file: Path | None,
    backbone: str,
    **parameters: Any,
) -> None:
    """Benchmark dop-rt against its baselines.

    DIRECTORY contains the suite's datasets, or is a single dataset. The default is the repository's example images.
    """
    runtime_options = options.drop_unset({name: parameters.pop(name) for name in _RUNTIME_OPTIONS})
    failed_parts = []
    with tempfile.TemporaryDirectory(prefix="dop-rt-bench-") as temp_directory:
        context = BenchmarkContext(
            backbone_name=backbone,
            runtime_options=runtime_options,
            datasets=load_datasets(directory, labels_file),
            temp_directory=Path(temp_directory),
            artifact_directory=parameters["keep"],
            image_count=parameters["images"],
            baseline_image_count=parameters["peer_images"],
            round_count=parameters["rounds"],
            photo_count=parameters["photos"],
            large_label_count=parameters["many"],
            feature_image_count=parameters["usual"],
            file_count=parameters["files"],
            other_backbones=parameters["others"],
            paper_backbone=parameters["paper_backbone"],
        )
        selection = context.backbone.runner.get_encoders().selection
        header = f"{describe_machine(context.device)}\n{context.backbone.name}: {selection}"
        baselines = BaselineRuntimes(context)
        sizes = {name: value for name, value in parameters.items() if name != "keep"}
        results: dict[str, Any] = {"setting": header, "sizes": sizes}
        click.echo(header)
        for part in parts or SCENARIOS:
            start_time = time.monotonic()
            try:
                for title, table in SCENARIOS[part](context, baselines):
                    click.echo("\n" + format_table(f"{part}: {title}", table))
                    results.setdefault(part, {})[title] = table
                    if json_file:
                        json_file.write_text(json.dumps(results, indent=2, default=str) + "\n")
            except Exception:
                traceback.print_exc()
                failed_parts.append(part)
            click.echo(f"{part} took {time.monotonic() - start_time:.0f} s", err=True)
    if failed_parts:
        raise click.ClickException(f"these parts failed: {', '.join(failed_parts)}")


if __name__ == "__main__":
    main()
