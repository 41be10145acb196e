"""ONNX export and int8 quantization of a single linear layer."""

import onnx
import onnxruntime
import pytest
import torch
from safetensors.torch import save_file

from dop_export.int8_graph import quantize_onnx
from dop_export.onnx_graph import export_onnx
from dop_export.parity import compute_min_cosine

DYNAMIC_AXES = {"tokens": ["batch"]}


def run_onnx(path, tokens):
    """Run the graph at `path` with ONNX Runtime's graph optimizations disabled."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {"tokens": tokens.numpy()})[0])


def export_int8(layer, calibration_tokens, directory):
    """Export and quantize `layer`, and return the path of the int8 graph."""
    export_onnx(layer, [calibration_tokens], DYNAMIC_AXES, directory / "fp32.onnx")
    quantize_onnx(directory / "fp32.onnx", directory / "int8.onnx", [calibration_tokens.numpy()])
    return directory / "int8.onnx"


def test_export_references_safetensors_weights_without_copying(tmp_path):
    torch.manual_seed(0)
    stored_weight = torch.randn(300, 64)
    layer = torch.nn.Linear(64, 200)
    tokens = torch.randn(2, 5, 64)
    layer.weight.data = stored_weight[100:]
    weights_path = tmp_path / "weights.safetensors"
    save_file({"unrelated": torch.randn(99, 64), "fused": stored_weight}, weights_path)
    export_onnx(layer, [tokens], DYNAMIC_AXES, tmp_path / "fp32.onnx", weights_path)
    assert sum(path.stat().st_size for path in tmp_path.glob("*.onnx*")) < layer.weight.nbytes / 5
    torch.testing.assert_close(run_onnx(tmp_path / "fp32.onnx", tokens), layer(tokens), atol=1e-4, rtol=0)


def test_int8_outlier_token_does_not_reduce_precision_of_other_tokens(tmp_path):
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 48, bias=False)
    tokens = torch.randn(2, 5, 64)
    int8_path = export_int8(layer, tokens, tmp_path)
    (weight,) = [tensor for tensor in onnx.load(int8_path).graph.initializer if len(tensor.dims) == 2]
    assert weight.data_type == onnx.TensorProto.INT8

    tokens[:, 0] *= 1e4
    tokens[:, 1] = 0
    actual, expected = run_onnx(int8_path, tokens), layer(tokens)
    assert ((actual - expected).norm(dim=-1) <= 0.02 * expected.norm(dim=-1)).all()


@pytest.mark.parametrize(("outlier", "is_quantized"), [(40, True), (1e6, False)])
def test_int8_smooths_outlier_channel_or_keeps_layer_in_fp32(tmp_path, outlier, is_quantized):
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 48, bias=False).requires_grad_(False)
    tokens = torch.randn(4, 9, 64)
    tokens[..., 0] = outlier
    layer.weight[:, 0] = 0
    int8_path = export_int8(layer, tokens[:2], tmp_path)
    assert ("QuantizeLinear" in {node.op_type for node in onnx.load(int8_path).graph.node}) == is_quantized
    assert compute_min_cosine(run_onnx(int8_path, tokens[2:]), layer(tokens[2:])) > 0.9995


def test_int8_uses_asymmetric_uint8_for_gelu_outputs(tmp_path):
    torch.manual_seed(0)
    layer = torch.nn.Linear(256, 48, bias=False)
    tokens = torch.nn.functional.gelu(2 * torch.randn(4, 9, 256))
    int8_path = export_int8(layer, tokens[:2], tmp_path)
    assert onnx.TensorProto.UINT8 in {tensor.data_type for tensor in onnx.load(int8_path).graph.initializer}
    assert compute_min_cosine(run_onnx(int8_path, tokens[2:] * 0.9), layer(tokens[2:]).detach()) > 0.9999
