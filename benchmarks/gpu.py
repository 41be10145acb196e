"""The tests and the benchmark of `make gpu-check`: python -m benchmarks.gpu

By default it needs no checkpoint and no network: it runs the real architectures with random weights, at the same cost.
Every row is printed and saved when it is measured. The exit status is 1 if a row fails, or if the time limit interrupts
the tests or the rows of the main targets.
"""

import os
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import click

from benchmarks import synthetic_data
from benchmarks.gpu_inputs import BenchmarkInputs, BenchmarkModel, find_distinct_jpegs
from benchmarks.gpu_process_rows import make_test_rows
from benchmarks.gpu_report import Report, RowResult
from benchmarks.gpu_scheduler import Task, TaskScheduler, choose_job_count
from benchmarks.gpu_tasks import HIGH_PRIORITY, PARTS, get_unavailable_reason, list_tasks, select_paper_model
from benchmarks.timing import describe_machine
from dop_rt import DopError
from dop_rt.engines.candidates import resolve_device
from dop_rt.engines.torch_engine import set_compiler_cache_directory

_DEFAULT_ARCHITECTURES = ("ViT-B-16-SigLIP2", "ViT-B-16-quickgelu")
_PYTEST_ARGUMENTS = ("-m", "gpu", "tests/gpu", "tests/kernels", "--dist=worksteal")
_FEW_LABEL_COUNT = 7
_COMPILE_THREAD_COUNT = 4  # for each process; the default of one for each core suits a single process
_POSITIVE_INTEGER = click.IntRange(min=1)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option(
    "--architecture",
    "architectures",
    multiple=True,
    show_default=", ".join(_DEFAULT_ARCHITECTURES),
    help="open_clip architecture to time with random weights.",
)
@click.option("--backbone", "backbone_names", multiple=True, help="Backbone to time with its real weights.")
@click.option(
    "--image-directory",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Directory of JPEG files to use instead of generated ones.",
)
@click.option("--label", "labels", multiple=True, help="Label to use, with the backbone's own exit margin.")
@click.option("--part", "parts", multiple=True, type=click.Choice(PARTS), default=PARTS, help="Group of rows to run.")
@click.option("--tests/--no-tests", "runs_tests", default=False, help="Also run the GPU tests.")
@click.option("--device", "device_name", default="cuda", help="PyTorch device.")
@click.option("--images", "image_count", type=_POSITIVE_INTEGER, default=8192, help="Images per throughput round.")
@click.option(
    "--many-labels", "many_label_count", type=click.IntRange(min=2), default=1000, help="Size of the large label set."
)
@click.option("--repeats", "repeat_count", type=_POSITIVE_INTEGER, default=20, help="Timed calls per latency row.")
@click.option("--time-limit", type=click.FloatRange(min=0), default=550, help="Seconds after which rows are skipped.")
@click.option(
    "--jobs",
    "job_count",
    type=_POSITIVE_INTEGER,
    show_default="by cores and memory",
    help="Processes that prepare rows concurrently.",
)
@click.option(
    "--out",
    "output_directory",
    type=click.Path(file_okay=False, path_type=Path),
    default="gpu-check",
    help="Directory for results.json and tests.log.",
)
@click.option(
    "--apart/--together",
    "use_subprocesses",
    default=True,
    help="Run every part in separate processes, because a CUDA error leaves its process unable to use the GPU.",
)
def main(
    architectures: Sequence[str],
    backbone_names: Sequence[str],
    image_directory: Path | None,
    labels: Sequence[str],
    parts: Sequence[str],
    runs_tests: bool,
    device_name: str,
    image_count: int,
    many_label_count: int,
    repeat_count: int,
    time_limit: float,
    job_count: int | None,
    output_directory: Path,
    use_subprocesses: bool,
) -> None:
    deadline = time.monotonic() + time_limit
    if not architectures and not backbone_names:
        architectures = _DEFAULT_ARCHITECTURES
    if labels and architectures:
        raise click.UsageError("--label needs real weights; give --backbone and no --architecture")
    models = [BenchmarkModel(name, has_random_weights=False) for name in backbone_names]
    models += [BenchmarkModel(name, has_random_weights=True) for name in architectures]
    try:
        device = resolve_device(device_name)
        paper_model = select_paper_model(models)
        real_paths = find_distinct_jpegs(image_directory, image_count) if image_directory else []
        header = {
            "machine": describe_machine(device),
            "weights": "; ".join(f"{m.name}: {'random' if m.has_random_weights else 'real'} weights" for m in models),
            "images": f"{len(real_paths) or image_count:,} JPEG files, {image_directory or 'generated'}",
        }
        report = Report(output_directory / "results.json", header, models[0].name, paper_model.name)
    except (DopError, OSError) as error:
        raise click.ClickException(f"the GPU benchmark did not run: {error}") from error

    available_parts = []
    for part in parts:
        if reason := get_unavailable_reason(part, device):
            report.add_result("", RowResult(part, "skipped", note=reason))
        else:
            available_parts.append(part)
    job_count = job_count or choose_job_count(device)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temp_directory, patch.dict(os.environ):
        set_compiler_cache_directory()  # before DOP_RT_CACHE changes, so that all tasks and later runs share it
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(_COMPILE_THREAD_COUNT))
        os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # it frees the killed workers' semaphores
        os.environ["DOP_RT_CACHE"] = temp_directory

        @cache
        def get_inputs() -> BenchmarkInputs:
            return BenchmarkInputs(
                device,
                jpeg_paths=real_paths or synthetic_data.write_photo_jpegs(image_count, Path(temp_directory)),
                few_labels=list(labels) or synthetic_data.make_labels(_FEW_LABEL_COUNT),
                many_labels=synthetic_data.make_labels(many_label_count),
                calibrates_exit_margin=not labels,
                repeat_count=repeat_count,
            )

        tasks = list_tasks(available_parts, models, get_inputs, Path(temp_directory))
        if runs_tests:  # first, so that they run while the inputs are written
            arguments = [*_PYTEST_ARGUMENTS, f"--numprocesses={job_count}"]
            make_rows = partial(make_test_rows, arguments, output_directory.absolute() / "tests.log")
            tasks.insert(0, Task("tests", "", HIGH_PRIORITY, lambda: make_rows))
        scheduler = TaskScheduler(report, device, Path(temp_directory), time_limit, deadline)
        if use_subprocesses:
            scheduler.run_in_subprocesses(tasks, job_count)
        else:
            scheduler.run_in_this_process(tasks)
        report.print_summary()
    is_incomplete = any(task.priority == HIGH_PRIORITY for task in scheduler.unfinished_tasks)
    sys.exit(1 if report.has_failures or is_incomplete else 0)


if __name__ == "__main__":
    main()
