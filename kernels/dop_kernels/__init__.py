"""Triton kernels (`*_kernel.py`) and the PyTorch reference implementations that they must match."""

import os
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from dop_kernels import adamw, augment, entropy


class Ops(NamedTuple):
    """One backend's implementation of every operation. The reference implementations document the arguments."""

    name: str  # torch or triton
    render_views: Callable[[Tensor, Tensor, Tensor, augment.InputFormat], Tensor]
    select_confident_views: Callable[[Tensor, Tensor, int, float], tuple[Tensor, Tensor]]
    compute_mean_entropy: Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor]]
    apply_adamw_step: Callable[[Tensor, Tensor, Tensor, int, float], tuple[Tensor, Tensor]]


TORCH_OPS = Ops(
    "torch", augment.render_views, entropy.select_confident_views, entropy.compute_mean_entropy, adamw.apply_adamw_step
)


def _load_triton_ops() -> Ops:
    from dop_kernels.adamw_kernel import apply_adamw_step
    from dop_kernels.augment_kernel import render_views
    from dop_kernels.entropy_kernel import compute_mean_entropy, select_confident_views

    return Ops("triton", render_views, select_confident_views, compute_mean_entropy, apply_adamw_step)


@cache
def get_triton_error(device: torch.device) -> str | None:
    """Launch a test kernel on `device`, and return a one-line error message, or None if it succeeds.

    A successful import is not sufficient, because Triton builds its launchers with a C compiler at run time.
    """
    moments = torch.zeros(2, 1, 16, device=device)
    try:
        with torch.cuda.device_of(moments):
            _load_triton_ops().apply_adamw_step(moments[0], moments[1], moments, 1, 0.1)
    except Exception as error:  # an import, compiler or driver error
        return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"
    return None


def get_ops(device: torch.device) -> Ops:
    """Return the Triton operations if they run on `device` (CUDA, or Triton's interpreter), otherwise `TORCH_OPS`."""
    should_try_triton = device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
    return _load_triton_ops() if should_try_triton and not get_triton_error(device) else TORCH_OPS
