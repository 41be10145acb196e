"""The PyTorch engine. On CUDA, the image tower is compiled and replayed as a CUDA graph."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from dop_kernels import TORCH_OPS, get_ops
from dop_rt.bundle.artifact_cache import EncoderArtifacts
from dop_rt.engines.base import Encoder, ExecutionTarget
from dop_rt.engines.cuda_graphs import uses_cuda_graphs, wrap_in_cuda_graph
from dop_rt.models.layers import DTYPES, Block
from dop_rt.utils.cache import get_cache_directory

VERSION = str(torch.__version__)

_DYNAMO_CONFIG = {
    # The blocks of all towers share one `forward`, and therefore one limit. Past it (8 by default), they silently run
    # eagerly.
    "recompile_limit": 256,
    # An unspecialized float becomes a host tensor, which a CUDA graph cannot read.
    "specialize_float": True,
}

_cudnn_sdp_lock = threading.Lock()
_saved_cudnn_sdp_flags: list[bool] = []


def get_unavailable_reason(target: ExecutionTarget) -> str | None:
    """Return None, because torch supports every floating-point target."""
    return None


@contextmanager
def _disable_cudnn_attention() -> Iterator[None]:
    """Disable cuDNN's attention backend, which spends about 0.5 s on an execution plan for every new shape.

    The flag is process-wide, so the last thread to exit restores the original value.
    """
    with _cudnn_sdp_lock:
        _saved_cudnn_sdp_flags.append(torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        with _cudnn_sdp_lock:
            torch.backends.cuda.enable_cudnn_sdp(_saved_cudnn_sdp_flags.pop())


def set_compiler_cache_directory() -> None:
    """Keep the caches of torch.compile and Triton in dop-rt's cache, unless their directories are already set."""
    for variable, name in (("TORCHINDUCTOR_CACHE_DIR", "inductor"), ("TRITON_CACHE_DIR", "triton")):
        os.environ.setdefault(variable, str(get_cache_directory().absolute() / "compiled" / name))


def uses_torch_compile(target: ExecutionTarget) -> bool:
    """Return whether towers are compiled for `target`. `torch.compile` requires a working Triton."""
    return uses_cuda_graphs(target) and get_ops(target.device) is not TORCH_OPS


def make_encoder(tower: nn.Module, device: torch.device, compiled: bool = False) -> Encoder:
    """Wrap a torch module as an `Encoder`.

    Args:
        tower: An image or text tower.
        device: The device that holds the weights of `tower`.
        compiled: Whether to apply `torch.compile` to `tower`, in place. A transformer is compiled block by block: its
            blocks have the same structure, so they share one compilation.
    """
    if compiled:
        blocks: list[nn.Module] = [module for module in tower.modules() if isinstance(module, Block)]
        for module in blocks or [tower]:
            module.compile(dynamic=True)

    def encode(*inputs: Tensor) -> Tensor:
        with _disable_cudnn_attention(), torch._dynamo.config.patch(_DYNAMO_CONFIG) if compiled else nullcontext():
            return tower(*inputs)

    return encode if compiled or device.type != "cpu" else tower


def load(model: EncoderArtifacts, target: ExecutionTarget) -> Encoder:
    """Return a PyTorch encoder for `model` on `target`."""
    tower = model.build_tower(target.device, target.precision, target.approximate)
    if model.name == "text":  # neither compiled nor captured: it runs once per label set, with new shapes every time
        return make_encoder(tower, target.device)
    encoder = make_encoder(tower, target.device, uses_torch_compile(target))
    run_graph = wrap_in_cuda_graph(lambda pixels: [encoder(pixels)], target)

    def encode_images(pixels: Tensor, *_: Tensor) -> Tensor:
        return run_graph(pixels.to(DTYPES[target.precision]))[0]

    return encode_images
