"""Worker processes that hash and decode images for a GPU, because Pillow's Python code holds the GIL.

The workers are only an optimization: the caller does whatever they skip or crash on. Each worker has its own socket,
from which pixels are received directly into pinned memory.
"""

import os
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import TYPE_CHECKING

from dop_rt.data.decode_limiter import reject_large_images
from dop_rt.data.request import ImageRequest
from dop_rt.utils.logging import logger
from dop_rt.utils.subprocesses import CAN_SPAWN_PYTHON, start_python_module

if TYPE_CHECKING:  # a worker starts without torch
    from dop_rt.data.pinned_memory import PinnedMemoryPool

_MIN_REQUEST_COUNT = 64  # a smaller batch does not repay the start of the workers
_CHUNK_SIZE = 16


def _run_worker(view_size: int) -> None:
    """Serve the socket on standard input. A task has no side effects, so the process may be killed at any time."""
    reject_large_images()  # the parent's threads share one pixel budget, and release the GIL on large images
    connection, pixel_socket = Connection(os.dup(0)), socket.socket(fileno=0)
    while True:
        working_directory, should_decode, items = connection.recv()
        os.chdir(working_directory)
        requests = [ImageRequest(source=source, change_stamp=stamp, sha256=digest) for source, stamp, digest in items]
        if not should_decode:
            connection.send([request.compute_sha256() for request in requests])
            continue
        for request in requests:
            request.decode(view_size)
        connection.send([request.image and (request.image.pixels.shape, request.sha256) for request in requests])
        pixel_socket.sendall(b"".join(request.image.pixels.tobytes() for request in requests if request.image))


def _terminate_worker(process: subprocess.Popen[bytes], *channels: socket.socket | Connection) -> None:
    for channel in channels:
        channel.close()
    process.kill()
    process.wait()


class _DecodeWorker:
    """The parent's handle on one worker process, which is killed when the handle is freed."""

    def __init__(self, view_size: int, memory_pool: "PinnedMemoryPool") -> None:
        self._memory_pool = memory_pool
        self._socket, worker_socket = socket.socketpair()
        self._socket.setblocking(True)  # overrides `socket.setdefaulttimeout`
        worker_socket.setblocking(True)
        self._connection = Connection(os.dup(self._socket.fileno()))
        with worker_socket:
            process = start_python_module(
                __name__, str(view_size), stdin=worker_socket.fileno(), OPENBLAS_NUM_THREADS="1"
            )
        weakref.finalize(self, _terminate_worker, process, self._socket, self._connection)

    def hash_sources(self, requests: Sequence[ImageRequest]) -> None:
        self._send_task(requests, should_decode=False)
        for request, digest in zip(requests, self._connection.recv(), strict=True):
            request.sha256 = digest

    def decode_sources(self, requests: Sequence[ImageRequest]) -> None:
        self._send_task(requests, should_decode=True)
        replies = zip(requests, self._connection.recv(), strict=True)
        decoded = [(request, reply) for request, reply in replies if reply]
        images, buffer = self._memory_pool.allocate_images([shape for _, (shape, _) in decoded])
        while len(buffer):
            if not (byte_count := self._socket.recv_into(buffer.data, 0, socket.MSG_WAITALL)):
                raise EOFError
            buffer = buffer[byte_count:]
        for (request, (_, digest)), image in zip(decoded, images, strict=True):
            request.image, request.sha256 = image, digest

    def _send_task(self, requests: Sequence[ImageRequest], should_decode: bool) -> None:
        items = [
            (request.source and request.source.prepare_for_worker(), request.change_stamp, request.sha256)
            for request in requests
        ]
        self._connection.send((os.getcwd(), should_decode, items))


_Task = Callable[[_DecodeWorker, Sequence[ImageRequest]], None]


class DecodeWorkerPool:
    """Up to `worker_count` processes. They start with the first large batch and live as long as the pool."""

    def __init__(self, worker_count: int, view_size: int, memory_pool: "PinnedMemoryPool") -> None:
        self._view_size = view_size
        self._memory_pool = memory_pool
        self._is_enabled = os.name == "posix" and CAN_SPAWN_PYTHON and worker_count > 1
        self._threads = ThreadPoolExecutor(worker_count, "dop-rt-receive")
        self._idle_workers: SimpleQueue[_DecodeWorker | None] = SimpleQueue()
        for _ in range(worker_count):
            self._idle_workers.put(None)  # not started yet

    def hash_sources(self, requests: Sequence[ImageRequest]) -> None:
        """Set `sha256` on as many of `requests` as possible."""
        self._dispatch(_DecodeWorker.hash_sources, requests)

    def decode_sources(self, requests: Sequence[ImageRequest]) -> None:
        """Set `image` on as many of `requests` as possible. Large and corrupt images are skipped."""
        self._dispatch(_DecodeWorker.decode_sources, requests)

    def _dispatch(self, task: _Task, requests: Sequence[ImageRequest]) -> None:
        requests = [request for request in requests if request.source and request.source.key is not None]
        if self._is_enabled and len(requests) >= _MIN_REQUEST_COUNT:
            list(self._threads.map(lambda chunk: self._run_task(task, chunk), batched(requests, _CHUNK_SIZE)))

    def _run_task(self, task: _Task, requests: Sequence[ImageRequest]) -> None:
        worker, reusable_worker = self._idle_workers.get(), None
        try:
            if self._is_enabled:  # after one failure, no worker is started or used again
                worker = worker or _DecodeWorker(self._view_size, self._memory_pool)
                task(worker, requests)
                reusable_worker = worker
        except (OSError, EOFError) as error:
            was_enabled, self._is_enabled = self._is_enabled, False
            if was_enabled:
                logger.warning("a decode worker failed (%r); continuing with threads, which are slower", error)
        finally:
            self._idle_workers.put(reusable_worker)  # an interrupted worker has unread output, so it is dropped


if __name__ == "__main__":
    _run_worker(int(sys.argv[1]))
