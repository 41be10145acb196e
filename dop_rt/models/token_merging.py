"""Token merging, which shortens the sequence for a ViT's later blocks.

Merging similar tokens and weighting attention by cluster size are from Bolya et al. (2023).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dop_rt.models.layers import Block, BlockConfig, Weights

_LARGE_DISTANCE = 1e9
_MIN_NORM = 1e-12
_SIZE_EXPONENT = 0.8  # the attention weight of a token that merges n tokens is multiplied by n to this power


class TokenMergingConfig(NamedTuple):
    block_index: int  # tokens are merged between this block's attention and its MLP
    token_count: int  # after merging


def _compute_inner_products(x: Tensor, squared_norms: Tensor) -> Tensor:
    """Return the inner products [B, L, L] of the tokens `x` [B, L, W], in the dtype of `squared_norms` [B, L, 1]."""
    if x.dtype == squared_norms.dtype:
        return x @ x.mT
    norms = squared_norms.sqrt().clamp(min=_MIN_NORM)
    directions = (x / norms).to(x.dtype)  # the products of the tokens themselves overflow fp16
    return (directions @ directions.mT) * norms * norms.mT


def merge_tokens(x: Tensor, token_count: int) -> tuple[Tensor, Tensor]:
    """Cluster the tokens `x` [B, L, W] into `token_count` clusters, and replace each cluster with its mean.

    The cluster centres are the tokens that are furthest from any token with a larger norm. Every other token is
    assigned to the nearest centre. If `x` is in half precision, so are the matrix multiplications, but the distances
    are in fp32.

    Returns:
        The merged tokens [B, token_count, W], and the bias to add to their attention scores [B, 1, token_count].
    """
    is_half_precision = x.dtype.itemsize == 2
    upcast = x.float() if is_half_precision else x
    squared_norms = (upcast * upcast).sum(-1, keepdim=True)
    identity = torch.eye(x.shape[1], dtype=upcast.dtype, device=x.device)
    distances = squared_norms + squared_norms.mT - 2 * _compute_inner_products(x, squared_norms)
    # The negative diagonal assigns each centre to itself, so that rounding errors cannot leave a cluster empty.
    distances = distances - _LARGE_DISTANCE * identity
    separations = distances.masked_fill(squared_norms.mT <= squared_norms, _LARGE_DISTANCE).amin(-1)  # [B, L]
    centre_indices = separations.topk(token_count).indices
    assignments = distances.gather(1, centre_indices[..., None].expand(-1, -1, x.shape[1])).argmin(1, keepdim=True)
    membership = (assignments == torch.arange(token_count, device=x.device)[:, None]).to(x.dtype)  # [B, token_count, L]
    cluster_sizes = membership.sum(-1, keepdim=True)
    # A cluster's sum can overflow fp16, and its mean cannot.
    merged = (membership / cluster_sizes) @ x if is_half_precision else membership @ x / cluster_sizes
    return merged, _SIZE_EXPONENT * cluster_sizes.log().mT


class MergingBlock(Block):
    """A block that merges its tokens between the attention and the MLP."""

    def __init__(self, weights: Weights, config: BlockConfig, token_count: int) -> None:
        super().__init__(weights, config)
        self.token_count = token_count

    def forward(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Return the tokens [B, token_count, W], and the attention bias [B, 1, token_count] for later layers."""
        x, attention_bias = merge_tokens(self.apply_self_attention(x, mask), self.token_count)
        return self.mlp(x), attention_bias
