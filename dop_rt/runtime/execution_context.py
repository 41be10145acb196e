"""The lock, CUDA stream and torch modes under which `ModelRunner` runs tensor operations."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch

from dop_rt.engines.device import get_stream
from dop_rt.errors import EngineError

_get_loading_pid = cache(os.getpid)


def require_unforked_process() -> None:
    """Raise `EngineError` in a forked child, which would wait forever for the engines' threads."""
    if _get_loading_pid() != os.getpid():
        raise EngineError(
            "a model cannot run in a process that was forked after one was loaded; "
            'use multiprocessing.get_context("spawn"), which takes a Classifier as an argument, or threads'
        )


class ExecutionContext:
    """Admits one thread at a time. It avoids CUDA's default stream, on which TensorRT adds synchronizations."""

    def __init__(self, device: torch.device, stream_role: str) -> None:
        self._device = device
        self._lock = threading.RLock()
        self._stream = get_stream(device, stream_role) if device.type == "cuda" else None

    @contextmanager
    def activate(self, synchronize: bool) -> Iterator[None]:
        """Take the lock and the stream, and disable the caller's autograd, inference and autocast modes."""
        require_unforked_process()
        with self._lock, ExitStack() as modes:
            modes.enter_context(torch.inference_mode(False))
            modes.enter_context(torch.no_grad())
            modes.enter_context(torch.autocast(self._device.type, enabled=False))
            if self._stream:
                modes.enter_context(torch.cuda.device(self._device))
                modes.enter_context(torch.cuda.stream(self._stream))
            yield
            if self._stream and synchronize:
                self._stream.synchronize()
