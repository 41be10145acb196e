"""The rows of `benchmarks.gpu` that run a subprocess: the tests, the self-test, and the time to a first answer."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks.gpu_report import RowResult
from benchmarks.gpu_rows import DopRows, ModelRows, clear_embedding_store
from benchmarks.gpu_scheduler import Measure, Row
from benchmarks.timing import measure_ms
from dop_rt import DopError
from dop_rt.bundle.bundle import Bundle
from dop_rt.runtime.device_check import ExecutionMode, SelfTest

_REPOSITORY_DIRECTORY = Path(__file__).parent.parent
_STARTUP_IMAGE_COUNT = 5
_STARTUP_ROUND_COUNT = 3


def make_test_rows(pytest_arguments: Sequence[str], log_path: Path) -> list[Row]:
    """Return a row that reports pytest's outcome. The tests are not timed, so they run during preparation."""

    def run_tests() -> Measure:
        with log_path.open("w") as log_file:
            exit_status = subprocess.call(
                [sys.executable, "-u", "-m", "pytest", "-v", "--tb=short", "--color=no", *pytest_arguments],
                cwd=_REPOSITORY_DIRECTORY,
                env=os.environ | {"OMP_NUM_THREADS": "2"},
                stdout=log_file,
                stderr=subprocess.STDOUT,
            )
        summary = log_path.read_text().strip().rpartition("\n")[2].strip("= ")
        return lambda: RowResult(status="failed" if exit_status else "passed", note=f"{summary}; see {log_path}")

    return [Row("tests", run_tests, runs_subprocess=True)]


def _run_module(*arguments: object) -> None:
    """Run `python -m *arguments` with this process's import path."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", *map(str, arguments)]
    process = subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    if process.returncode:
        raise DopError(f"{arguments[0]} exited with status {process.returncode}: {process.stderr[-200:]}")


def _prepare_startup(jpeg_paths: list[Path], classify_files: Callable[[list[Path]], None]) -> Measure:
    """Return a measurement of the median time of `classify_files`, with every cache warm but the embedding store."""
    paths = jpeg_paths[: _STARTUP_ROUND_COUNT * _STARTUP_IMAGE_COUNT]
    classify_files(paths)

    @patch.dict(os.environ, HF_HUB_OFFLINE="1")  # the time must include no request for weights that are downloaded
    def measure() -> RowResult:
        times = []
        for start in range(0, max(1, len(paths) - _STARTUP_IMAGE_COUNT + 1), _STARTUP_IMAGE_COUNT):
            clear_embedding_store()
            times.append(measure_ms(partial(classify_files, paths[start : start + _STARTUP_IMAGE_COUNT])) / 1000)
        return RowResult(value=statistics.median(times), unit="s", note=", ".join(f"{value:.1f} s" for value in times))

    return measure


class ProcessRows(ModelRows):
    """Makes the rows that run a model in a new process."""

    def make_startup_rows(self) -> list[Row]:
        """Return the time of a whole process that classifies five files, for `dop-rt classify` and for open_clip."""
        inputs, model, runtime = self._inputs, self._model, self._runtime
        checkpoint, labels = model.checkpoint, inputs.few_labels

        def prepare_dop() -> Measure:
            exit_margin = DopRows(inputs, model, replace(runtime, eager=True), "eager").exit_margin
            options = [f"--bundle={model.bundle}", f"--engine={runtime.engine}", f"--device={runtime.device}"]
            options += [f"--exit-margin={exit_margin}", *(f"--label={label}" for label in labels)]
            return _prepare_startup(
                inputs.jpeg_paths, lambda paths: _run_module("dop_rt", "classify", *paths, *options)
            )

        def run_open_clip(paths: list[Path]) -> None:
            options = [f"--device={runtime.device}", *(f"--extra-image={path}" for path in paths[1:])]
            if model.config_path:
                options.append(f"--model-config={model.config_path}")
            arguments = [checkpoint.architecture, checkpoint.weights, paths[0], *labels]
            _run_module("benchmarks.minimal_open_clip", *options, "--", *arguments)

        prepare_open_clip = partial(_prepare_startup, inputs.jpeg_paths, run_open_clip)
        return [
            Row("dop, new process, five images", prepare_dop, len(labels), runs_subprocess=True),
            Row("open_clip, new process, five images", prepare_open_clip, len(labels), runs_subprocess=True),
        ]

    def make_self_test_rows(self) -> list[Row]:
        """Return the outcome and the duration of the self-tests that precede a GPU's first eager and compiled runs."""

        def measure(mode: ExecutionMode) -> RowResult:
            self_test = SelfTest(Bundle.open(self._model.bundle), self._runtime, mode)
            start_time = time.perf_counter()
            result = self_test.get_result()
            assert result
            seconds = time.perf_counter() - start_time
            return RowResult(
                status="failed" if result.error else "passed", value=seconds, unit="s", note=result.error or "passed"
            )

        def make_row(mode: ExecutionMode) -> Row:
            return Row(f"self-test, {mode.name.lower()}", lambda: partial(measure, mode), runs_subprocess=True)

        return [make_row(ExecutionMode.EAGER), make_row(ExecutionMode.COMPILED)]
