"""CUDA graphs emulated on a CPU, with the restrictions that they have on a GPU."""

import gc
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from dop_kernels import TORCH_OPS
from dop_kernels.augment import InputFormat
from dop_rt.engines import cuda_graphs
from dop_rt.runtime import model_runner

HOST_READS = ("_local_scalar_dense", "nonzero", "item", "is_nonzero", "masked_select", "unique", "equal", "lift_fresh")


@torch.library.custom_op("fake_cuda::render", mutates_args=())
def _render_op(
    pixels: torch.Tensor, images: torch.Tensor, crops: torch.Tensor, size: int, mean: list[float], std: list[float]
) -> torch.Tensor:
    with _disable_current_modes():
        return TORCH_OPS.render_views(pixels, images, crops, InputFormat(size, mean, std, torch.float32))


@_render_op.register_fake
def _infer_render_shape(pixels, images, crops, size, mean, std):
    assert pixels.device == images.device == crops.device
    return crops.new_empty(len(crops), 3, size, size)


def _render_views(pixels, images, crops, input_format):
    """Like the Triton kernel, this is one launch that the host cannot see into."""
    return _render_op(pixels, images, crops, input_format.size, input_format.mean, input_format.std)


FAKE_KERNELS = TORCH_OPS._replace(name="fake", render_views=_render_views)


def _to_sequence(result):
    return result if isinstance(result, tuple | list) else [result]


class FakeGraph(TorchDispatchMode):
    """Replays the recorded operators on the same tensors, and none of the Python code around them."""

    def __init__(self, cuda):
        super().__init__()
        self.cuda, self.operations, self.workspace_version = cuda, [], cuda.workspace_version
        weakref.finalize(self, cuda.free_workspace)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.overloadpacket.__name__ not in HOST_READS, f"{operator} would synchronize with the host"
        result = operator(*args, **(kwargs or {}))
        self.operations.append((operator, args, kwargs or {}, result))
        return result

    def reset(self):
        self.cuda.free_workspace()

    def replay(self):
        assert self.workspace_version == self.cuda.workspace_version, (
            "destroying another graph freed cuBLAS's workspace"
        )
        self.cuda.replays += 1
        for operator, args, kwargs, result in self.operations:
            if operator.is_view:
                continue
            for old, new in zip(_to_sequence(result), _to_sequence(operator(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


class FakeCuda:
    def __init__(self, monkeypatch):
        self.captures = self.replays = self.workspace_version = 0
        self.is_capturing = False
        stream = SimpleNamespace(cuda_stream=7, wait_stream=lambda _: None, synchronize=lambda: None)
        replacements = {
            "CUDAGraph": lambda: FakeGraph(self),
            "graph": self.capture,
            "graph_pool_handle": object,
            "stream": lambda _: nullcontext(),
            "current_stream": lambda _: stream,
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(cuda_graphs, "get_stream", lambda *_: stream)
        for module in (cuda_graphs, model_runner):
            monkeypatch.setattr(module, "uses_cuda_graphs", lambda target: not target.eager)

    def free_workspace(self):
        self.workspace_version += 1

    @contextmanager
    def capture(self, graph, pool, stream, capture_error_mode):
        assert not self.is_capturing
        assert not gc.isenabled()
        self.captures, self.is_capturing = self.captures + 1, True
        try:
            with graph:
                yield
        finally:
            self.is_capturing = False
        assert graph.workspace_version == self.workspace_version, "a graph was destroyed during a capture"

    def close(self):
        cuda_graphs.release_graphs()
