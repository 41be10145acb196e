"""The Triton implementation of `dop_kernels.adamw`, in one kernel launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dop_kernels.adamw import BETAS, EPSILON, WEIGHT_DECAY

_BLOCK_SIZE = 512


@triton.jit
def adamw_step_kernel(
    tokens_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    new_tokens_ptr: tl.tensor,
    new_moments_ptr: tl.tensor,
    element_count: int,
    learning_rate: float,
    bias_correction1: float,
    bias_correction2: float,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    EPS: tl.constexpr,
    DECAY: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Update one block of elements. Grid: (element blocks,)."""
    offsets = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = offsets < element_count
    gradient = tl.load(gradient_ptr + offsets, mask, 0.0)
    gradient = tl.where(tl.abs(gradient) < float("inf"), gradient, 0.0)
    first_moment = BETA1 * tl.load(moments_ptr + offsets, mask, 0.0) + (1 - BETA1) * gradient
    second_moment = (
        BETA2 * tl.load(moments_ptr + element_count + offsets, mask, 0.0) + (1 - BETA2) * gradient * gradient
    )
    update = first_moment / bias_correction1 / (tl.sqrt(second_moment / bias_correction2) + EPS)
    tokens = tl.load(tokens_ptr + offsets, mask, 0.0)
    tl.store(new_tokens_ptr + offsets, tokens * (1 - learning_rate * DECAY) - learning_rate * update, mask)
    tl.store(new_moments_ptr + offsets, first_moment, mask)
    tl.store(new_moments_ptr + element_count + offsets, second_moment, mask)


def apply_adamw_step(
    tokens: Tensor, gradient: Tensor, moments: Tensor, step: int, learning_rate: float
) -> tuple[Tensor, Tensor]:
    """Compute `dop_kernels.adamw.apply_adamw_step` with Triton."""
    tokens, gradient, moments = tokens.contiguous(), gradient.contiguous(), moments.contiguous()
    new_tokens, new_moments = torch.empty_like(tokens), torch.empty_like(moments)
    tensors = (tokens, gradient, moments, new_tokens, new_moments)
    element_count = tokens.numel()
    bias_corrections = [1 - beta**step for beta in BETAS]
    grid = (triton.cdiv(element_count, _BLOCK_SIZE),)
    adamw_step_kernel[grid](
        *tensors, element_count, learning_rate, *bias_corrections, *BETAS, EPSILON, WEIGHT_DECAY, _BLOCK_SIZE
    )
    return new_tokens, new_moments
