"""Runs the tasks of `benchmarks.gpu` within a time limit.

Loading and compiling take far longer than measuring. Therefore several tasks are prepared concurrently, and then
measured one at a time while the others are idle or suspended. Each task has its own process, because a CUDA error
leaves its process unable to use the GPU.
"""

import os
import pickle
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import psutil
import torch

from benchmarks.gpu_report import Report, RowResult
from dop_rt.errors import format_error
from dop_rt.utils.cpu import freeze_gc, get_cpu_count

_GPU_BYTES_PER_JOB = 10**10
_HOST_BYTES_PER_JOB = 8 * 10**9
_ROW_TIMEOUT_FRACTION = 1 / 3  # of the time limit
_PREPARATION_WAIT_FRACTION = 1 / 3  # of the remaining time
_MIN_PREPARATION_WAIT_SECONDS = 5
_EXIT_TIMEOUT_SECONDS = 5

Measure = Callable[[], RowResult]
"""Measures a row. The scheduler adds the name, the label count and the peak memory to the result."""


class Row(NamedTuple):
    """One measurement. `prepare` does the untimed work, possibly while other tasks run."""

    name: str
    prepare: Callable[[], Measure]
    label_count: int | None = None
    runs_subprocess: bool = False  # its GPU memory cannot be measured


RowFactory = Callable[[], list[Row]]


@dataclass(frozen=True)
class Task:
    """Rows that share a process and a `DOP_RT_CACHE`.

    Attributes:
        priority: Lower values start first.
        write_inputs: Writes the task's input files, and returns a picklable factory of its rows.
    """

    name: str
    model_name: str
    priority: int
    write_inputs: Callable[[], RowFactory]


def choose_job_count(device: torch.device) -> int:
    """Return the number of tasks that the cores and the memory allow to be prepared concurrently."""
    limits = [get_cpu_count() // 2, psutil.virtual_memory().available // _HOST_BYTES_PER_JOB]
    if device.type == "cuda":
        limits.append(torch.cuda.mem_get_info(device)[0] // _GPU_BYTES_PER_JOB)
    return max(1, min(limits))


def _make_failure(name: str, error: Exception) -> RowResult:
    traceback.print_exception(error)
    return RowResult(name, "failed", note=f"{type(error).__name__}: {format_error(error)}")


def _prepare_row(row: Row, device: torch.device) -> Measure:
    """Return a function that measures `row`. An exception in either step becomes a failed result."""
    try:
        measure = row.prepare()
        torch.cuda.empty_cache()  # for the other tasks; it does nothing if CUDA is not initialized
    except Exception as error:
        failure = _make_failure(row.name, error)
        return lambda: failure

    def measure_row() -> RowResult:
        try:
            if device.type == "cuda":
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats(device)
            result = replace(measure(), name=row.name, label_count=row.label_count)
            if device.type == "cuda" and not row.runs_subprocess:
                result.peak_memory_gb = torch.cuda.max_memory_reserved(device) / 1e9
        except Exception as error:
            return _make_failure(row.name, error)
        return result

    return measure_row


@contextmanager
def _prepare_rows(make_rows: RowFactory, device: torch.device, directory: Path) -> Iterator[Iterator[RowResult]]:
    """Prepare the rows with an empty cache in `directory`, and yield an iterator that measures them."""
    with patch.dict(os.environ, DOP_RT_CACHE=tempfile.mkdtemp(dir=directory)):
        if device.type == "cuda":
            torch.cuda.set_device(device)
        measure_functions = [_prepare_row(row, device) for row in make_rows()]
        yield (measure_row() for measure_row in measure_functions)


def _run_worker(connection: Connection, factory_path: Path, device: torch.device) -> None:
    """Prepare the pickled `RowFactory`, send None, wait for a message, and then send each result and a final None."""
    with _prepare_rows(pickle.loads(factory_path.read_bytes()), device, factory_path.parent) as results:
        freeze_gc()  # as `dop-rt classify` does
        connection.send(None)
        connection.recv()
        for result in results:
            connection.send(result)
        connection.send(None)
        connection.poll(None)  # the parent can find and kill the descendants only while this process exists


class _Worker:
    """The process of one task."""

    def __init__(self, task: Task, device: torch.device, directory: Path) -> None:
        self.task = task
        # In a file, because writing thousands of paths to a pipe would block until the process has imported torch.
        factory_path = Path(tempfile.mkdtemp(dir=directory), "factory.pickle")
        factory_path.write_bytes(pickle.dumps(task.write_inputs()))
        context = get_context("spawn")
        self._connection, worker_connection = context.Pipe()
        self._process = context.Process(target=_run_worker, args=(worker_connection, factory_path, device))
        with worker_connection:
            self._process.start()

    def wait_until_prepared(self, deadline: float) -> bool:
        """Return whether the process has finished preparing, or has exited, by `deadline`."""
        return self._connection.poll(max(0, deadline - time.monotonic()))

    def iter_results(self, row_timeout: float, deadline: float) -> Iterator[RowResult]:
        """Measure the prepared rows. A crash or `row_timeout` ends the iteration with a failed result for the task.

        Raises:
            TimeoutError: `deadline` has passed.
        """
        try:
            self._connection.recv()
            self._connection.send(None)
            while self._connection.poll(max(0, min(row_timeout, deadline - time.monotonic()))):
                if (result := self._connection.recv()) is None:
                    return
                yield result
        except (EOFError, ConnectionError):
            self._process.join(_EXIT_TIMEOUT_SECONDS)
            yield RowResult(self.task.name, "failed", note=f"its process exited with status {self._process.exitcode}")
            return
        if time.monotonic() >= deadline:
            raise TimeoutError
        yield RowResult(self.task.name, "failed", note=f"a row did not finish in {row_timeout:.0f} s")

    def send_signal_to_tree(self, send_signal: Callable[[psutil.Process], object]) -> None:
        """Apply `send_signal`, such as `psutil.Process.suspend`, to the process and its descendants."""
        with suppress(psutil.NoSuchProcess):
            if self._process.is_alive():
                root = psutil.Process(self._process.pid)
                for process in [root, *root.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        send_signal(process)

    def kill(self) -> None:
        self.send_signal_to_tree(psutil.Process.kill)
        self._process.join()
        self._connection.close()


@dataclass
class TaskScheduler:
    """Runs tasks in order of priority, and adds their results to `report`.

    Attributes:
        directory: The parent of the tasks' cache directories.
        deadline: The value of `time.monotonic()` at which `time_limit` expires.
        unfinished_tasks: The tasks that `deadline` interrupted or prevented from starting.
    """

    report: Report
    device: torch.device
    directory: Path
    time_limit: float
    deadline: float
    unfinished_tasks: list[Task] = field(default_factory=list)

    def run_in_this_process(self, tasks: Sequence[Task]) -> None:
        """Run `tasks` sequentially. The deadline is checked only between them."""
        for task in tasks:
            if time.monotonic() >= self.deadline:
                self._skip_task(task)
                continue
            with self._report_errors(task), _prepare_rows(task.write_inputs(), self.device, self.directory) as results:
                for result in results:
                    self.report.add_result(task.model_name, result)

    def run_in_subprocesses(self, tasks: Sequence[Task], job_count: int) -> None:
        """Run `tasks`, of which at most `job_count` have a process at any time."""
        pending = list(tasks)
        workers: list[_Worker] = []
        try:
            while (pending or workers) and time.monotonic() < self.deadline:
                # One priority at a time, so that no measurement waits for the preparation of a less important one.
                free_count = job_count - len(workers)
                for task in [task for task in pending[:free_count] if task.priority == pending[0].priority]:
                    if time.monotonic() < self.deadline:
                        with self._report_errors(pending.pop(0)):
                            workers.append(_Worker(task, self.device, self.directory))
                self._measure_prepared_tasks(workers)
        finally:
            for worker in workers:
                worker.kill()
        for task in [*(worker.task for worker in workers), *pending]:
            self._skip_task(task)

    def _measure_prepared_tasks(self, workers: list[_Worker]) -> None:
        """Wait for `workers`, then measure and remove those that are prepared. The others are suspended meanwhile."""
        now = time.monotonic()
        wait_seconds = max(_MIN_PREPARATION_WAIT_SECONDS, (self.deadline - now) * _PREPARATION_WAIT_FRACTION)
        prepared = [worker for worker in workers if worker.wait_until_prepared(min(self.deadline, now + wait_seconds))]
        for worker in workers:
            if worker not in prepared:
                worker.send_signal_to_tree(psutil.Process.suspend)
        for worker in prepared:
            try:
                for result in worker.iter_results(self.time_limit * _ROW_TIMEOUT_FRACTION, self.deadline):
                    self.report.add_result(worker.task.model_name, result)
            except TimeoutError:
                self._skip_task(worker.task)
            worker.kill()
            workers.remove(worker)
        for worker in workers:
            worker.send_signal_to_tree(psutil.Process.resume)

    def _skip_task(self, task: Task) -> None:
        self.unfinished_tasks.append(task)
        self.report.add_result(task.model_name, RowResult(task.name, "skipped", note="--time-limit was reached"))

    @contextmanager
    def _report_errors(self, task: Task) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.report.add_result(task.model_name, _make_failure(task.name, error))
