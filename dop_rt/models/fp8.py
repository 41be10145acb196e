"""Linear layers whose inputs and weights are fp8 (e4m3), for torch and for the ONNX graph that TensorRT builds.

Each input and each weight has one static scale, so an image's embedding does not depend on its batch. The scales are
powers of two, which fp16 represents and divides by exactly, so both engines round to the same fp8 values.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dop_rt.models.layers import Linear, freeze_weight

InputScales = Mapping[str, float]
"""The scale of each fp8 layer's input, keyed by the layer's name in the tower. Other layers stay in fp16."""

_FP8 = torch.float8_e4m3fn
_FP8_MAX = torch.finfo(_FP8).max
_MIN_SCALE = torch.finfo(torch.float16).smallest_normal


def compute_scale(max_magnitude: float) -> float:
    """Return the smallest power of two that divides `max_magnitude` into fp8's range."""
    return 2.0 ** math.ceil(math.log2(max(max_magnitude / _FP8_MAX, _MIN_SCALE)))


def _quantize_tensor(x: Tensor, scale: Tensor) -> Tensor:
    """Return `x / scale` in fp8. It saturates, as ONNX's QuantizeLinear does; a plain cast may overflow to NaN."""
    return (x / scale).clamp(-_FP8_MAX, _FP8_MAX).to(_FP8)


class Fp8Linear(nn.Module):
    """The fp8 version of `layer`, on the same device. Its bias, input and output keep the dtype of `layer`.

    Do not cast this module: `to(dtype)` would also convert its fp8 weight and its fp32 scales.
    """

    def __init__(self, layer: Linear, input_scale: float) -> None:
        super().__init__()
        weight_scale = compute_scale(layer.weight.abs().max().item())
        # Tensors, unlike floats, are inputs of a compiled block, so blocks with different scales share one compilation.
        self.input_scale = freeze_weight(layer.weight.new_tensor(input_scale, dtype=torch.float32))
        self.weight_scale = freeze_weight(layer.weight.new_tensor(weight_scale, dtype=torch.float32))
        # [in, out], column-major as cuBLASLt requires.
        self.weight = freeze_weight(_quantize_tensor(layer.weight, self.weight_scale).T)
        self.bias = layer.bias

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return self._trace_onnx_nodes(x)
        # Per-tensor scales are the only kind for which every torch version and GPU has a kernel with fp16 output.
        tokens = _quantize_tensor(x, self.input_scale).flatten(0, -2).contiguous()
        output = torch._scaled_mm(
            tokens, self.weight, self.input_scale, self.weight_scale, self.bias, out_dtype=x.dtype, use_fast_accum=True
        )
        return output.unflatten(0, x.shape[:-1])

    def _trace_onnx_nodes(self, x: Tensor) -> Tensor:
        """Emit the pattern of QuantizeLinear, DequantizeLinear and MatMul that TensorRT fuses into an fp8 kernel."""
        zero_point = torch.zeros((), dtype=_FP8)

        def add_node(op_type: str, values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
            inputs = (values, scale.to(x.dtype), zero_point)
            return torch.onnx.ops.symbolic(op_type, inputs, dtype=dtype, shape=values.shape)

        tokens = add_node("QuantizeLinear", x, self.input_scale, _FP8)
        tokens = add_node("DequantizeLinear", tokens, self.input_scale, x.dtype)
        return tokens @ add_node("DequantizeLinear", self.weight, self.weight_scale, x.dtype) + self.bias


def quantize_tower(tower: nn.Module, input_scales: InputScales) -> None:
    """Replace the layers of `tower` that `input_scales` names with their fp8 versions."""
    for name, input_scale in input_scales.items():
        layer = tower.get_submodule(name)
        assert isinstance(layer, Linear)
        tower.set_submodule(name, Fp8Linear(layer, input_scale))
