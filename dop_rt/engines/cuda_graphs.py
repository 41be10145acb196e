"""CUDA graphs: capture a function's kernels once, then replay them with a single launch.

Graphs that were captured on one stream share its cuBLAS workspace, and destroying any of them frees it. Therefore all
graphs of a process are captured and replayed on one stream per device, one at a time, and are destroyed together.
"""

import gc
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dop_rt.engines.base import ExecutionTarget
from dop_rt.engines.device import get_stream

BatchedFunction = Callable[..., Sequence[Tensor]]
"""A function with no host synchronization, whose inputs and outputs have independent rows along axis 0."""

_WARMUP_RUN_COUNT = 2
_MAX_GRAPHS_PER_CACHE = 64
_MAX_PADDED_BATCH_SIZE = 64


def get_bucket_size(batch_size: int) -> int | None:
    """Return the padded batch size of the graph that runs `batch_size` rows, or None to run them without a graph.

    Buckets are powers of two or multiples of 16, which bounds both the number of graphs and the padding. A large batch
    amortizes its kernel launches, so it is worth a graph's memory only if its size is a power of two.
    """
    next_power_of_two = 2 ** math.ceil(math.log2(batch_size))
    if batch_size > _MAX_PADDED_BATCH_SIZE:
        return batch_size if batch_size == next_power_of_two else None
    return min(next_power_of_two, math.ceil(batch_size / 16) * 16)


def list_bucket_sizes(max_batch_size: int) -> list[int]:
    """Return one batch size per bucket, up to `max_batch_size`.

    The order is descending, so that graphs that are captured later reuse the memory of the largest one.
    """
    bucket_sizes = map(get_bucket_size, range(1, max_batch_size + 1))
    return sorted({min(size, max_batch_size) for size in bucket_sizes if size}, reverse=True)


class _CapturedGraph(NamedTuple):
    static_inputs: list[Tensor]
    replay: Callable[[], None]
    static_outputs: Sequence[Tensor]
    resources: dict[Any, Any]  # see `get_capture_resources`


@dataclass
class _GraphPool:
    """The graphs of one `CudaGraphCache`.

    They can share a memory pool because they never run concurrently, and outputs are copied right after each replay.
    """

    device: torch.device
    memory_pool: Any
    graphs: dict[Hashable, _CapturedGraph] = field(default_factory=dict)


_lock = threading.Lock()
_thread_state = threading.local()
# Cache token -> pool. These are the only references to graphs, so that the garbage collector never destroys one.
_pools: dict[object, _GraphPool] = {}
_finalized_tokens: list[object] = []  # of caches that were garbage-collected while their graphs still exist
_failed_graphs: list[object] = []  # never destroyed, because that would free the workspace of later graphs


def get_capture_resources() -> dict[Any, Any] | None:
    """Return the resources of the graph that this thread is warming up or capturing, or None outside a capture.

    Store an object in the dictionary if it must be exclusive to that graph and live as long as the graph does.
    """
    return getattr(_thread_state, "capture_resources", None)


def release_graphs() -> None:
    """Destroy all graphs to free their memory. A graph is captured again at its next use."""
    with _lock:
        _destroy_all_graphs()


def _destroy_all_graphs() -> None:
    """Wait for pending replays, then destroy every graph. The caller holds `_lock`."""
    for device in {pool.device for pool in _pools.values()}:
        get_stream(device, "graphs").synchronize()
    for pool in _pools.values():
        pool.graphs.clear()  # destroys them now, even if a traceback still references the pool
    _finalized_tokens.clear()
    _pools.clear()


def _finalize_cache(token: object) -> None:
    """Destroy all graphs after a `CudaGraphCache` is garbage-collected.

    A finalizer can run at any point, even during a capture, so it must not block. If `_lock` is held, the next
    `CudaGraphCache.run` destroys the graphs.
    """
    if token in _pools:
        _finalized_tokens.append(token)
        if _lock.acquire(blocking=False):
            try:
                _destroy_all_graphs()
            finally:
                _lock.release()


def _capture_graph(
    function: Callable[[], Sequence[Tensor]], pool: _GraphPool
) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """Capture `function`. Return a callable that replays it, and the output tensors that every replay overwrites."""
    graph_stream = get_stream(pool.device, "graphs")
    graph_stream.wait_stream(torch.cuda.current_stream(pool.device))
    with torch.cuda.stream(graph_stream):
        for _ in range(_WARMUP_RUN_COUNT):  # compilation and cuBLAS or TensorRT initialization cannot be captured
            function()
        graph = torch.cuda.CUDAGraph()
        was_gc_enabled = gc.isenabled()
        gc.disable()  # an unreachable cycle may hold an engine, and freeing its device memory aborts the capture
        try:
            # Loader threads keep allocating pinned memory during the capture, which the default error mode forbids.
            with torch.cuda.graph(graph, pool.memory_pool, graph_stream, capture_error_mode="thread_local"):
                outputs = function()
        except BaseException:
            _failed_graphs.append(graph)
            _destroy_all_graphs()
            graph.reset()
            raise
        finally:
            if was_gc_enabled:
                gc.enable()
    return partial(_replay_graph, graph, pool.device), outputs


def _replay_graph(graph: torch.cuda.CUDAGraph, device: torch.device) -> None:
    graph_stream, caller_stream = get_stream(device, "graphs"), torch.cuda.current_stream(device)
    graph_stream.wait_stream(caller_stream)
    with torch.cuda.stream(graph_stream):
        graph.replay()
    caller_stream.wait_stream(graph_stream)


class CudaGraphCache:
    """One CUDA graph per function name, batch bucket, and input shapes and dtypes.

    Garbage-collecting a cache destroys all graphs of the process, so its owner should live as long as a backbone.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._token = object()
        weakref.finalize(self, _finalize_cache, self._token).atexit = False

    def run(self, name: Hashable, function: BatchedFunction, *inputs: Tensor) -> Sequence[Tensor]:
        """Return `function(*inputs)` by replaying a graph, which the first call with these shapes captures.

        `function` is called directly if the batch size has no bucket, if the cache is full, or during another
        capture, in which case it becomes part of that graph.

        Args:
            name: The cache key for `function` and for every tensor that it closes over.
            function: The function to capture.
            inputs: Tensors with the same batch size on axis 0.
        """
        is_capturing = get_capture_resources() is not None
        if not is_capturing and (bucket_size := get_bucket_size(len(inputs[0]))):
            with _lock:
                if _finalized_tokens:
                    _destroy_all_graphs()
                outputs = self._run_graph(name, function, inputs, bucket_size)
            if outputs is not None:
                return outputs
        return function(*inputs)

    def _run_graph(
        self, name: Hashable, function: BatchedFunction, inputs: Sequence[Tensor], bucket_size: int
    ) -> list[Tensor] | None:
        """Return copies of the graph's outputs, or None if the cache is full. The caller holds `_lock`."""
        if self._token not in _pools:
            _pools[self._token] = _GraphPool(self._device, torch.cuda.graph_pool_handle())
        pool = _pools[self._token]
        key = (name, bucket_size, *((tensor.shape[1:], tensor.dtype) for tensor in inputs))
        if key not in pool.graphs:
            if len(pool.graphs) >= _MAX_GRAPHS_PER_CACHE:
                return None
            # Padding rows hold a copy of row 0, and later stale inputs, so any indices in them are always valid.
            static_inputs = [
                tensor[:1].expand(bucket_size, *tensor.shape[1:]).contiguous().clone() for tensor in inputs
            ]
            _thread_state.capture_resources = {}
            try:
                replay, static_outputs = _capture_graph(lambda: function(*static_inputs), pool)
                pool.graphs[key] = _CapturedGraph(
                    static_inputs, replay, static_outputs, _thread_state.capture_resources
                )
            finally:
                _thread_state.capture_resources = None
        graph = pool.graphs[key]
        batch_size = len(inputs[0])
        for static_input, tensor in zip(graph.static_inputs, inputs, strict=True):
            static_input[:batch_size].copy_(tensor)
        graph.replay()
        return [output[:batch_size].clone() for output in graph.static_outputs]


def uses_cuda_graphs(target: ExecutionTarget) -> bool:
    """Return whether `target` is a CUDA device that is not in eager mode."""
    return target.device.type == "cuda" and not target.eager


def wrap_in_cuda_graph(function: BatchedFunction, target: ExecutionTarget) -> BatchedFunction:
    """Return `function` backed by a new `CudaGraphCache`, or unchanged if `target` does not use CUDA graphs."""
    return partial(CudaGraphCache(target.device).run, None, function) if uses_cuda_graphs(target) else function
