"""The Triton implementation of `dop_kernels.entropy`, in fp32, for any shape, with no host synchronization.

Each stage reduces over the previous stage's whole output (a softmax needs every class, a rank needs every view), so
each is a separate kernel with its own tiling.

Sizes: B images, N views, M classes, D embedding dimensions and K kept views. In a kernel, n, m, d and k are indices
along the corresponding axes, and `row` indexes the flattened B·N views.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_N = 16
_BLOCK_M = 64
_BLOCK_D = 64
_ROW_BLOCK_M = 1024  # for the kernels whose tiles have only the class axis


@triton.jit
def logits_kernel(
    views_ptr: tl.tensor,
    classes_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    N: int,
    M: int,
    D: int,
    classes_batch_stride: int,
    logit_scale: float,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Compute one tile of the logits [B, N, M]. Grid: (B, view blocks, class blocks)."""
    image_index = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    m = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)
    cosines = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, D, BLOCK_D):
        d = start + tl.arange(0, BLOCK_D)
        view_tile_ptr = views_ptr + (image_index * N + n[:, None]) * D + d[None, :]
        views = tl.load(view_tile_ptr, (n < N)[:, None] & (d < D)[None, :], 0.0)
        class_tile_ptr = classes_ptr + image_index * classes_batch_stride + m[None, :] * D + d[:, None]
        classes = tl.load(class_tile_ptr, (m < M)[None, :] & (d < D)[:, None], 0.0)
        cosines += tl.dot(views, classes, input_precision="ieee")  # TF32 would change a logit by 0.01
    logit_tile_ptr = logits_ptr + (image_index * N + n[:, None]) * M + m[None, :]
    tl.store(logit_tile_ptr, logit_scale * cosines, (n < N)[:, None] & (m < M)[None, :])


@triton.jit
def log_softmax_entropy_kernel(logits_ptr: tl.tensor, entropies_ptr: tl.tensor, M: int, BLOCK_M: tl.constexpr) -> None:
    """Replace one view's logits with log probabilities, and store its entropy (infinity if NaN). Grid: (B·N,)."""
    row = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + row * M
    partial_maxima = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    for start in range(0, M, BLOCK_M):
        m = start + tl.arange(0, BLOCK_M)
        partial_maxima = tl.maximum(partial_maxima, tl.load(row_ptr + m, m < M, float("-inf")))
    max_logit = tl.max(partial_maxima)
    partial_sums = tl.zeros((BLOCK_M,), tl.float32)
    for start in range(0, M, BLOCK_M):
        m = start + tl.arange(0, BLOCK_M)
        partial_sums += tl.exp(tl.load(row_ptr + m, m < M, float("-inf")) - max_logit)
    log_sum = tl.log(tl.sum(partial_sums))
    partial_entropies = tl.zeros((BLOCK_M,), tl.float32)
    for start in range(0, M, BLOCK_M):
        m = start + tl.arange(0, BLOCK_M)
        log_probs = tl.where(m < M, tl.load(row_ptr + m, m < M, 0.0) - max_logit - log_sum, 0.0)
        partial_entropies -= tl.exp(log_probs) * log_probs
        tl.store(row_ptr + m, log_probs, m < M)
    entropy = tl.sum(partial_entropies)
    tl.store(entropies_ptr + row, tl.where(entropy == entropy, entropy, float("inf")))


@triton.jit
def select_views_kernel(
    entropies_ptr: tl.tensor, kept_indices_ptr: tl.tensor, N: int, K: int, BLOCK_N: tl.constexpr
) -> None:
    """Store the indices of the K views with the lowest entropy. Grid: (B, view blocks).

    A view's rank is the number of views that sort before it, so the sort is stable in any execution order.
    """
    image_index = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    entropy = tl.load(entropies_ptr + image_index * N + n, n < N, float("inf"))[:, None]
    rank = tl.zeros((BLOCK_N,), tl.int32)
    for start in range(0, N, BLOCK_N):
        other_n = start + tl.arange(0, BLOCK_N)
        other_entropy = tl.load(entropies_ptr + image_index * N + other_n, other_n < N, float("inf"))[None, :]
        sorts_before = (other_entropy < entropy) | ((other_entropy == entropy) & (other_n[None, :] < n[:, None]))
        rank += tl.sum(sorts_before.to(tl.int32), axis=1)
    tl.store(kept_indices_ptr + image_index * K + rank, n.to(tl.int64), (n < N) & (rank < K))


@triton.jit
def log_mean_probs_kernel(
    log_probs_ptr: tl.tensor,
    kept_indices_ptr: tl.tensor,
    log_mean_probs_ptr: tl.tensor,
    N: int,
    M: int,
    K: int,
    BLOCK_M: tl.constexpr,
) -> None:
    """Compute the log of the kept views' mean probabilities with an online log-sum-exp. Grid: (B, class blocks).

    If `kept_indices_ptr` is None, the mean is over the first K views.
    """
    image_index = tl.program_id(0).to(tl.int64)
    m = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    running_max = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    running_sum = tl.zeros((BLOCK_M,), tl.float32)
    for k in range(K):
        n = k if kept_indices_ptr is None else tl.load(kept_indices_ptr + image_index * K + k)
        log_probs = tl.load(log_probs_ptr + (image_index * N + n) * M + m, m < M, 0.0)
        new_max = tl.maximum(running_max, log_probs)
        running_sum = running_sum * tl.exp(running_max - new_max) + tl.exp(log_probs - new_max)
        running_max = new_max
    tl.store(log_mean_probs_ptr + image_index * M + m, running_max + tl.log(running_sum / K), m < M)


@triton.jit
def cross_entropy_kernel(
    log_probs_ptr: tl.tensor,
    log_mean_probs_ptr: tl.tensor,
    cross_entropies_ptr: tl.tensor,
    N: int,
    M: int,
    BLOCK_M: tl.constexpr,
) -> None:
    """Compute the cross-entropy between one view's probabilities and its image's mean probabilities. Grid: (B·N,)."""
    row = tl.program_id(0).to(tl.int64)
    partial_sums = tl.zeros((BLOCK_M,), tl.float32)
    for start in range(0, M, BLOCK_M):
        m = start + tl.arange(0, BLOCK_M)
        probs = tl.exp(tl.load(log_probs_ptr + row * M + m, m < M, 0.0))
        partial_sums -= probs * tl.load(log_mean_probs_ptr + row // N * M + m, m < M, 0.0)
    tl.store(cross_entropies_ptr + row, tl.sum(partial_sums))


@triton.jit
def entropy_gradient_kernel(
    views_ptr: tl.tensor,
    log_probs_ptr: tl.tensor,
    log_mean_probs_ptr: tl.tensor,
    cross_entropies_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    N: int,
    M: int,
    D: int,
    logit_scale: float,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Compute one tile of the class embeddings' gradient [B, M, D]. Grid: (B, class blocks, dimension blocks)."""
    image_index = tl.program_id(0).to(tl.int64)
    m = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    d = tl.program_id(2) * BLOCK_D + tl.arange(0, BLOCK_D)
    surprisals = -tl.load(log_mean_probs_ptr + image_index * M + m, m < M, 0.0)
    gradient = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for n in range(N):
        row = image_index * N + n
        probs = tl.exp(tl.load(log_probs_ptr + row * M + m, m < M, 0.0))
        grad_logits = probs * (surprisals - tl.load(cross_entropies_ptr + row))
        gradient += grad_logits[:, None] * tl.load(views_ptr + row * D + d, d < D, 0.0)[None, :]
    mask = (m < M)[:, None] & (d < D)[None, :]
    tl.store(gradient_ptr + (image_index * M + m[:, None]) * D + d[None, :], gradient * (logit_scale / N), mask)


def _compute_log_probs(views: Tensor, classes: Tensor, logit_scale: float) -> tuple[Tensor, Tensor]:
    """Return the log probabilities [B, N, M] and their entropies [B, N]."""
    B, N, D = views.shape
    M = classes.shape[1]
    log_probs = views.new_empty((B, N, M))
    entropies = views.new_empty((B, N))
    if not classes[0].is_contiguous():  # check one image, so that classes broadcast over the batch are not copied
        classes = classes.contiguous()
    logits_kernel[(B, triton.cdiv(N, _BLOCK_N), triton.cdiv(M, _BLOCK_M))](
        views.contiguous(), classes, log_probs, N, M, D, classes.stride(0), logit_scale, _BLOCK_N, _BLOCK_M, _BLOCK_D
    )
    log_softmax_entropy_kernel[(B * N,)](log_probs, entropies, M, _ROW_BLOCK_M)
    return log_probs, entropies


def _compute_log_mean_probs(log_probs: Tensor, kept_indices: Tensor | None) -> Tensor:
    """Return the log of the mean probabilities [B, M] over `kept_indices` [B, K], or over all views if it is None."""
    B, N, M = log_probs.shape
    K = N if kept_indices is None else kept_indices.shape[1]
    log_mean_probs = log_probs.new_empty((B, M))
    grid = (B, triton.cdiv(M, _ROW_BLOCK_M))
    log_mean_probs_kernel[grid](log_probs, kept_indices, log_mean_probs, N, M, K, _ROW_BLOCK_M)
    return log_mean_probs


def select_confident_views(
    views: Tensor, classes: Tensor, keep_count: int, logit_scale: float
) -> tuple[Tensor, Tensor]:
    """Compute `dop_kernels.entropy.select_confident_views` with Triton."""
    B, N, _ = views.shape
    log_probs, entropies = _compute_log_probs(views, classes, logit_scale)
    kept_indices = views.new_empty((B, keep_count), dtype=torch.int64)
    select_views_kernel[(B, triton.cdiv(N, _BLOCK_N))](entropies, kept_indices, N, keep_count, _BLOCK_N)
    return kept_indices, _compute_log_mean_probs(log_probs, kept_indices).exp_()


def compute_mean_entropy(views: Tensor, classes: Tensor, logit_scale: float) -> tuple[Tensor, Tensor]:
    """Compute `dop_kernels.entropy.compute_mean_entropy` with Triton."""
    B, N, D = views.shape
    M = classes.shape[1]
    views = views.contiguous()
    log_probs, _ = _compute_log_probs(views, classes, logit_scale)
    log_mean_probs = _compute_log_mean_probs(log_probs, None)
    cross_entropies = views.new_empty((B, N))
    gradient = views.new_empty((B, M, D))
    cross_entropy_kernel[(B * N,)](log_probs, log_mean_probs, cross_entropies, N, M, _ROW_BLOCK_M)
    entropy_gradient_kernel[(B, triton.cdiv(M, _BLOCK_M), triton.cdiv(D, _BLOCK_D))](
        views, log_probs, log_mean_probs, cross_entropies, gradient, N, M, D, logit_scale, _BLOCK_M, _BLOCK_D
    )
    return cross_entropies.mean(1), gradient
