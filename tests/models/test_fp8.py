"""The fp8 linear layer, and the calibration that selects the layers."""

import ml_dtypes
import pytest
import torch
from torch import nn

from dop_rt.models.fp8 import Fp8Linear, compute_scale
from dop_rt.models.fp8_calibration import calibrate_fp8
from dop_rt.models.layers import Block, BlockConfig, Linear, l2_normalize


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return Linear(0.1 * torch.randn(48, 64), torch.randn(48)).half()


def round_to_fp8(values, scale):
    """An implementation that is independent of torch's cast."""
    scaled = (values.float().numpy() / scale).clip(-448, 448)
    return torch.from_numpy(scaled.astype(ml_dtypes.float8_e4m3fn).astype("float32")) * scale


class RandomTower(nn.Module):
    def __init__(self, hidden_width=64):
        super().__init__()
        torch.manual_seed(0)
        shapes = {
            "attn.in_proj_": (96, 32),
            "attn.out_proj.": (32, 32),
            "mlp.c_fc.": (hidden_width, 32),
            "mlp.c_proj.": (32, hidden_width),
        }
        self.blocks = nn.ModuleList()
        for _ in range(2):
            weights = {f"{prefix}weight": 0.05 * torch.randn(shape) for prefix, shape in shapes.items()}
            weights |= {f"{prefix}bias": torch.zeros(shape[0]) for prefix, shape in shapes.items()}
            for prefix in ("ln_1.", "ln_2."):
                weights |= {f"{prefix}weight": torch.ones(32), f"{prefix}bias": torch.zeros(32)}
            self.blocks.append(Block(weights, BlockConfig(head_count=2)))

    def forward(self, x):
        for block in self.blocks:
            x = block(x, None)
        return l2_normalize(x[:, 0])

    def list_linear_names(self):
        return {name for name, module in self.named_modules() if isinstance(module, Linear)}


@pytest.mark.parametrize(("max_magnitude", "expected"), [(448, 1), (449, 2), (7, 2**-6), (0, 2**-14)])
def test_compute_scale_returns_smallest_sufficient_power_of_two(max_magnitude, expected):
    assert compute_scale(max_magnitude) == expected


def test_fp8_linear_rounds_both_operands_and_saturates(layer):
    tokens = torch.randn(3, 5, 64).half()
    tokens[0, 0, :2] = torch.tensor([6e4, -100])
    weight = round_to_fp8(layer.weight, compute_scale(layer.weight.abs().max().item()))
    expected = round_to_fp8(tokens, 2**-6) @ weight.T + layer.bias
    torch.testing.assert_close(Fp8Linear(layer, 2**-6)(tokens), expected.half(), atol=2e-3, rtol=2e-3)


def test_fp8_linear_output_does_not_depend_on_batch(layer):
    fp8_layer = Fp8Linear(layer, 2**-6)
    tokens = torch.randn(2, 5, 64).half()
    tokens[1] *= 1e4
    torch.testing.assert_close(fp8_layer(tokens)[:1], fp8_layer(tokens[:1]))


def test_fp8_linear_meets_cuda_layout_requirements(layer):
    """For meta tensors, torch checks the strides, sizes and scales that its CUDA kernel requires."""
    fp8_layer = Fp8Linear(layer, 1.0).to("meta")
    tokens = torch.empty(1, 64, 7, dtype=torch.float16, device="meta").mT
    output = fp8_layer(tokens)
    assert (output.shape, output.dtype) == ((1, 7, 48), torch.float16)
    fp8_layer.weight.data = fp8_layer.weight.contiguous()
    with pytest.raises(RuntimeError, match="col_major"):
        fp8_layer(tokens)


def test_calibration_excludes_only_the_sensitive_layer_and_leaves_tower_unchanged():
    tower, tokens = RandomTower(), torch.randn(4, 9, 32)
    mlp = tower.blocks[1].mlp
    # fc1's bias cancels a large constant in its input, which leaves fp8 too few bits for the remainder.
    mlp.norm.bias += 100
    mlp.fc1.bias -= mlp.fc1(mlp.norm.bias)
    expected_output, layer_names = tower(tokens), tower.list_linear_names()
    input_scales = calibrate_fp8(tower, tokens)
    assert layer_names - input_scales.keys() == {"blocks.1.mlp.fc1"}
    assert 2 <= 448 * input_scales["blocks.0.qkv_proj"] / tower.blocks[0].norm(tokens).abs().max() < 4
    assert torch.equal(tower(tokens), expected_output)


def test_calibration_excludes_weight_sizes_that_kernels_reject():
    tower = RandomTower(hidden_width=40)
    input_scales = calibrate_fp8(tower, torch.randn(4, 9, 32))
    assert input_scales.keys() == {name for name in tower.list_linear_names() if ".mlp." not in name}
