"""Dynamic batching on a single worker thread."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, NamedTuple

from prometheus_client import Histogram

from dop_rt.data.file_scanner import PreloadedImage

type BatchFunction[Result] = Callable[[list[PreloadedImage]], Iterable[Result]]
"""Returns one result for each image. Jobs with equal functions share a batch."""


class _Job(NamedTuple):
    function: BatchFunction[Any]
    image: PreloadedImage
    future: Future[Any]


class Batcher:
    """Classifies or embeds submitted images on a worker thread.

    The jobs that were queued during one batch form the next batch, so the worker never waits for a batch to fill.

    Args:
        max_batch_size: The maximum number of images in a batch.
        batch_size_histogram: Records the size of every batch.
    """

    def __init__(self, max_batch_size: int, batch_size_histogram: Histogram) -> None:
        self._max_batch_size = max_batch_size
        self._batch_size_histogram = batch_size_histogram
        self._queue: SimpleQueue[_Job | None] = SimpleQueue()  # None is the shutdown sentinel
        self._batch_start_time: float | None = None
        self._thread = threading.Thread(target=self._run_worker, name="dop-rt-batcher", daemon=True)
        self._thread.start()

    def submit[Result](self, function: BatchFunction[Result], image: PreloadedImage) -> Future[Result]:
        """Enqueue `image`. If the returned future is cancelled before its batch starts, the image is skipped."""
        job = _Job(function, image, Future())
        self._queue.put(job)
        return job.future

    def get_health_error(self, timeout: float) -> str | None:
        """Return an error message if the worker has exited or its batch exceeds `timeout` seconds, otherwise None."""
        if not self._thread.is_alive():
            return "the worker thread has exited; restart the server"
        start_time = self._batch_start_time  # read once, because the worker may reset it
        if start_time is not None and time.monotonic() - start_time > timeout:
            return f"the current batch has run for more than {timeout:g} s (--timeout); restart the server"
        return None

    def close(self, timeout: float) -> None:
        """Stop the worker after the queued jobs, and wait up to `timeout` seconds for it to exit."""
        self._queue.put(None)
        self._thread.join(timeout)

    def _run_worker(self) -> None:
        while first_job := self._queue.get():
            for jobs in self._collect_jobs(first_job).values():
                active_jobs = [job for job in jobs if job.future.set_running_or_notify_cancel()]
                if active_jobs:
                    self._batch_size_histogram.observe(len(active_jobs))
                    self._run_batch(active_jobs)

    def _collect_jobs(self, first_job: _Job) -> dict[BatchFunction[Any], list[_Job]]:
        """Group `first_job` and the jobs already queued by function, up to the maximum batch size in total."""
        jobs_by_function = {first_job.function: [first_job]}
        for _ in range(min(self._queue.qsize(), self._max_batch_size - 1)):
            if job := self._queue.get():
                jobs_by_function.setdefault(job.function, []).append(job)
            else:
                self._queue.put(None)  # leave the sentinel for `_run_worker`
        return jobs_by_function

    def _run_batch(self, jobs: list[_Job]) -> None:
        """Run `jobs`, which share one function, and resolve their futures."""
        self._batch_start_time = time.monotonic()
        try:
            results = jobs[0].function([job.image for job in jobs])
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].future.set_exception(error)
            else:  # retry individually, so that only the image that caused the error fails
                for job in jobs:
                    self._run_batch([job])
        else:
            for job, result in zip(jobs, results, strict=True):
                job.future.set_result(result)
        finally:
            self._batch_start_time = None
