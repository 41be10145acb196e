"""Transformer layers that use open_clip's weights unmodified, so an ONNX graph can share a bundle's weights file.

Shapes: B is the batch size, L the sequence length, W the model width and H the number of attention heads.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Weights = Mapping[str, Tensor]
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.float16}
"""The dtype of the activations in each precision. fp8 applies only inside the linear layers of `dop_rt.models.fp8`."""

_QUICK_GELU_SCALE = 1.702


class BlockConfig(NamedTuple):
    """The hyperparameters that cannot be inferred from a block's weights. Manifests store them in this order."""

    head_count: int
    activation: str = "none"  # the GELU approximation: none, tanh, quick or power
    norm_epsilon: float = 1e-5


def freeze_weight(weight: Tensor) -> nn.Parameter:
    """Wrap `weight`, without copying it, in a parameter that requires no gradient."""
    return nn.Parameter(weight, requires_grad=False)


def _upcast_to_fp32(x: Tensor) -> Tensor:
    """Cast `x` to fp32, unless its dtype is wider."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def l2_normalize(features: Tensor) -> Tensor:
    """Scale `features` to unit length along the last dimension, in at least fp32."""
    return F.normalize(_upcast_to_fp32(features), dim=-1)


def filter_by_prefix(weights: Weights, prefix: str) -> dict[str, Tensor]:
    """Return the weights whose names start with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}


class Linear(nn.Module):
    """A linear layer with frozen weights."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight = freeze_weight(weight)
        self.bias = freeze_weight(bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class LayerNorm(nn.Module):
    """Layer normalization in fp32, even in a half-precision tower: CLIP's squared activations overflow fp16."""

    def __init__(self, weights: Weights, config: BlockConfig) -> None:
        super().__init__()
        self.weight = freeze_weight(weights["weight"])
        self.bias = freeze_weight(weights["bias"])
        self.epsilon = config.norm_epsilon

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = _upcast_to_fp32(self.weight), _upcast_to_fp32(self.bias)
        return F.layer_norm(_upcast_to_fp32(x), weight.shape, weight, bias, self.epsilon).to(x.dtype)


def apply_power_gelu(x: Tensor) -> Tensor:
    """Approximate GELU to within 0.0003, in half the time that erf takes.

    The Gaussian tail probability is approximated by a fitted quadratic raised to the 32nd power.
    """
    magnitude = x.abs()
    tail = (0.978572 - magnitude * (0.024014 + 0.010494 * magnitude)).relu()
    for _ in range(5):
        tail = tail * tail
    return x.relu() - magnitude * tail


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": F.gelu,
    "tanh": partial(F.gelu, approximate="tanh"),
    "quick": lambda x: x * torch.sigmoid(x * _QUICK_GELU_SCALE),
    "power": apply_power_gelu,
}


class Mlp(nn.Module):
    """The feed-forward sublayer, including its layer normalization and residual connection."""

    def __init__(self, weights: Weights, config: BlockConfig) -> None:
        super().__init__()
        self.activation = config.activation
        self.norm = LayerNorm(filter_by_prefix(weights, "ln_2."), config)
        self.fc1 = Linear(**filter_by_prefix(weights, "mlp.c_fc."))
        self.fc2 = Linear(**filter_by_prefix(weights, "mlp.c_proj."))

    def forward(self, x: Tensor) -> Tensor:
        if self.activation == "quick" and x.requires_grad and x.is_cpu:
            # x·sigmoid(1.702x) = silu(1.702x) / 1.702. With both factors folded into the matrix multiplications,
            # the activation is a single operation in the forward and backward passes.
            scale = _QUICK_GELU_SCALE
            hidden = torch.addmm(self.fc1.bias, self.norm(x).flatten(0, -2), self.fc1.weight.T, beta=scale, alpha=scale)
            return x + torch.addmm(self.fc2.bias, F.silu(hidden), self.fc2.weight.T, alpha=1 / scale).view_as(x)
        return x + self.fc2(_ACTIVATIONS[self.activation](self.fc1(self.norm(x))))


class _BaseBlock(nn.Module):
    def __init__(self, weights: Weights, config: BlockConfig) -> None:
        super().__init__()
        self.head_count = config.head_count
        self.norm = LayerNorm(filter_by_prefix(weights, "ln_1."), config)
        self.out_proj = Linear(**filter_by_prefix(weights, "attn.out_proj."))
        self.mlp = Mlp(weights, config)

    def _apply_attention(self, residual: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """Return `residual` plus the projected multi-head attention output. `mask` is added to the scores."""
        q, k, v = (x.unflatten(-1, (self.head_count, -1)).transpose(1, 2) for x in (q, k, v))  # [B, H, L, W/H]
        # Engines fuse primitive operators best, and on a CPU torch's fused backward pass is four times slower.
        if torch.compiler.is_exporting() or (q.requires_grad and q.is_cpu):
            scores = q @ k.mT * q.shape[-1] ** -0.5
            context = (scores if mask is None else scores + mask).softmax(-1) @ v
        else:
            context = F.scaled_dot_product_attention(q, k, v, mask)
        return residual + self.out_proj(context.transpose(1, 2).flatten(2))


class Block(_BaseBlock):
    """A pre-norm transformer block that maps [B, L, W] to [B, L, W]."""

    def __init__(self, weights: Weights, config: BlockConfig) -> None:
        super().__init__(weights, config)
        self.qkv_proj = Linear(**filter_by_prefix(weights, "attn.in_proj_"))

    def apply_self_attention(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Run only the attention sublayer, including its layer normalization and residual connection."""
        q, k, v = self.qkv_proj(self.norm(x)).chunk(3, dim=-1)
        return self._apply_attention(x, q, k, v, mask)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return self.mlp(self.apply_self_attention(x, mask))


class LastBlock(_BaseBlock):
    """A block that computes outputs only for the tokens that the tower pools."""

    def __init__(self, weights: Weights, config: BlockConfig) -> None:
        super().__init__(weights, config)
        weight, bias = weights["attn.in_proj_weight"], weights["attn.in_proj_bias"]
        width = weight.shape[1]
        self.q_proj = Linear(weight[:width], bias[:width])
        self.kv_proj = Linear(weight[width:], bias[width:])

    def forward(self, x: Tensor, query_tokens: Tensor, mask: Tensor | None) -> Tensor:
        """Return the outputs for `query_tokens` [B, P, W], with keys and values from all of `x` [B, L, W]."""
        k, v = self.kv_proj(self.norm(x)).chunk(2, dim=-1)
        q = self.q_proj(self.norm(query_tokens))
        return self.mlp(self._apply_attention(query_tokens, q, k, v, mask))


def split_block_weights(weights: Weights, prefix: str = "transformer.resblocks.") -> list[Weights]:
    """Split the weights named `prefix` + "<index>." + ... into one mapping per block, in order."""
    depth = len({name.partition(".")[0] for name in filter_by_prefix(weights, prefix)})
    return [filter_by_prefix(weights, f"{prefix}{index}.") for index in range(depth)]


def build_blocks(weights: Weights, config: BlockConfig) -> tuple[nn.ModuleList, LastBlock]:
    """Build an open_clip transformer's blocks. Return all but the last, and the last."""
    *leading_weights, last_weights = split_block_weights(weights)
    blocks = nn.ModuleList(Block(block_weights, config) for block_weights in leading_weights)
    return blocks, LastBlock(last_weights, config)
