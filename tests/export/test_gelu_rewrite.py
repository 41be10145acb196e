import onnx
import onnxruntime as ort
import torch
import torch.nn.functional as F

from dop_export.gelu_rewrite import replace_polynomial_gelu
from dop_export.onnx_graph import export_onnx
from dop_rt.models.layers import apply_power_gelu


class GeluAndDifference(torch.nn.Module):
    def forward(self, x):
        return torch.cat([apply_power_gelu(x), x.relu() - x * x], dim=1)


def test_polynomial_gelu_becomes_one_fused_operator_and_other_subtractions_remain(tmp_path):
    values, path = torch.linspace(-8, 8, 1024).view(2, -1), tmp_path / "gelu.onnx"
    export_onnx(GeluAndDifference(), [values], {"x": ["batch"]}, path)
    model = onnx.load(path)
    replace_polynomial_gelu(model.graph)
    onnx.checker.check_model(model)

    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    (actual,) = session.run(None, {"x": values.numpy()})
    expected = torch.cat([F.gelu(values), values.relu() - values * values], dim=1)
    torch.testing.assert_close(torch.from_numpy(actual), expected, atol=5e-4, rtol=0)
    operators = sorted(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)
    assert operators == ["Concat", "FastGelu", "Mul", "Relu", "Sub"]
