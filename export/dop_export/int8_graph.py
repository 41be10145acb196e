"""Quantize the linear layers of an fp32 ONNX file to int8.

Activations use dynamic per-token quantization: each token is scaled by its maximum magnitude at run time. No range is
calibrated, a transformer's few outlier tokens do not reduce the precision of the others, and an image's embedding does
not depend on its batch. The calibration inputs only select each layer's quantization scheme.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

FloatArray = NDArray[np.float32]
Constants = dict[str, NDArray[Any]]

_EPSILON = 1e-12
_MAX_RELATIVE_ERROR = 0.05  # of a layer's output, in L2 norm
_MAX_SMOOTHED_ERROR_RATIO = 0.8  # smoothing adds latency, so it must reduce the error below this fraction
_GELU_NEGATIVE_BOUND = 0.17  # no GELU variant has a negative output of larger magnitude
_GELU_ZERO_POINT = 16  # the uint8 zero point for GELU outputs
_EVALUATION_TOKEN_COUNT = 192  # approximately; these tokens measure a scheme's error


class QuantizationScheme(NamedTuple):
    """How one layer's activations and weights are quantized.

    Attributes:
        smoothing_scale: SmoothQuant's per-channel factors (Xiao et al., 2023), or None for no smoothing.
            Activations are multiplied by them, and weights are divided by them.
        negative_bound: The maximum magnitude of a negative activation after smoothing, if it is known to be small.
            If set, activations are asymmetric uint8; if None, they are symmetric int8.
    """

    smoothing_scale: FloatArray | None
    negative_bound: float | None

    @property
    def positive_levels(self) -> int:
        """The number of quantization steps from zero to a token's range."""
        return 127 if self.negative_bound is None else 255 - _GELU_ZERO_POINT

    @property
    def min_token_range(self) -> float:
        """The lower bound on a token's range, which prevents division by zero and clipping of negative values."""
        if self.negative_bound is None:
            return _EPSILON
        return self.negative_bound * self.positive_levels / _GELU_ZERO_POINT

    def quantize_weight(self, weight: FloatArray) -> tuple[NDArray[np.int8], FloatArray]:
        """Return `weight` [in, out] in int8, and its per-column scales [out]."""
        if self.smoothing_scale is not None:
            weight = weight / self.smoothing_scale[:, None]
        scales = np.maximum(np.abs(weight).max(0), _EPSILON) / 127
        return np.rint(weight / scales).astype(np.int8), scales

    def measure_error(self, tokens: FloatArray, weight: FloatArray, reference: FloatArray) -> float:
        """Return the mean relative L2 error of the quantized `tokens @ weight` against the fp32 `reference`."""
        if self.smoothing_scale is not None:
            tokens = tokens * self.smoothing_scale
        token_scales = np.maximum(np.abs(tokens).max(-1, keepdims=True), self.min_token_range) / self.positive_levels
        int8_weight, weight_scales = self.quantize_weight(weight)
        output = (np.rint(tokens / token_scales) * token_scales) @ int8_weight.astype(np.float32) * weight_scales
        error_norms = np.linalg.norm(output - reference, axis=-1)
        return float(np.mean(error_norms / np.maximum(np.linalg.norm(reference, axis=-1), _EPSILON)))


def _compute_smoothing_scale(tokens: FloatArray, weight: FloatArray, max_scale: float) -> FloatArray:
    """Return per-channel factors that balance the magnitudes of `tokens` [T, in] and `weight` [in, out]."""
    activation_rms = np.sqrt(np.mean(tokens**2, 0))
    weight_rms = np.sqrt(np.mean(weight**2, 1))
    # Clamp at the median: a channel that is small in the calibration data may be large for other inputs.
    activation_rms = np.maximum(activation_rms, max(float(np.median(activation_rms)), _EPSILON))
    weight_rms = np.maximum(weight_rms, max(float(np.median(weight_rms)) / 16, _EPSILON))
    scale = np.sqrt(weight_rms / activation_rms)
    return np.minimum(scale / np.median(scale), max_scale).astype(np.float32)


def _select_scheme(tokens: FloatArray, weight: FloatArray) -> QuantizationScheme | None:
    """Return the scheme for `tokens @ weight`, or None if the layer must stay in floating point."""
    is_gelu_output = -1.01 * _GELU_NEGATIVE_BOUND < tokens.min() < -0.9 * _GELU_NEGATIVE_BOUND and tokens.max() > 1
    negative_bound = _GELU_NEGATIVE_BOUND if is_gelu_output else None
    # A factor above 1 would move a GELU output past `negative_bound`.
    smoothing_scale = _compute_smoothing_scale(tokens[1::2], weight, max_scale=1 if is_gelu_output else np.inf)
    evaluation_tokens = tokens[:: max(2, len(tokens) // _EVALUATION_TOKEN_COUNT)]
    reference = evaluation_tokens @ weight

    scheme = QuantizationScheme(None, negative_bound)
    error = scheme.measure_error(evaluation_tokens, weight, reference)
    smoothed_scheme = QuantizationScheme(smoothing_scale, negative_bound)
    smoothed_error = smoothed_scheme.measure_error(evaluation_tokens, weight, reference)
    if smoothed_error < _MAX_SMOOTHED_ERROR_RATIO * error:
        scheme, error = smoothed_scheme, smoothed_error
    return scheme if error < _MAX_RELATIVE_ERROR else None


def _build_quantized_matmul(
    input_name: str, output_name: str, weight: FloatArray, scheme: QuantizationScheme
) -> tuple[list[NodeProto], Constants]:
    """Return the nodes and initializers that replace the MatMul `output_name` = `input_name` @ `weight`."""
    nodes: list[NodeProto] = []
    constants: Constants = {}

    def add_constant(suffix: str, array: NDArray[Any]) -> str:
        constants[output_name + suffix] = array
        return output_name + suffix

    def add_node(op_type: str, inputs: list[str], suffix: str) -> str:
        nodes.append(helper.make_node(op_type, inputs, [output_name + suffix]))
        return output_name + suffix

    is_symmetric = scheme.negative_bound is None
    weight_array, weight_scale_array = scheme.quantize_weight(weight)
    int8_weight = add_constant(".weight", weight_array)
    weight_scale = add_constant(".weight_scale", weight_scale_array)
    axis = add_constant(".axis", np.array([-1]))
    min_range = add_constant(".min_range", np.array(scheme.min_token_range, np.float32))
    scale = add_constant(".scale", np.array(1 / scheme.positive_levels, np.float32))
    zero_point = add_constant(
        ".zero_point", np.array(0, np.int8) if is_symmetric else np.array(_GELU_ZERO_POINT, np.uint8)
    )

    tokens = input_name
    if scheme.smoothing_scale is not None:
        tokens = add_node("Mul", [tokens, add_constant(".smoothing_scale", scheme.smoothing_scale)], ".smoothed")
    bounds = [add_node("ReduceMax", [tokens, axis], ".max")]
    if is_symmetric:
        bounds.append(add_node("Neg", [add_node("ReduceMin", [tokens, axis], ".min")], ".negated_min"))
    token_range = add_node("Max", [*bounds, min_range], ".range")
    tokens = add_node("Div", [tokens, token_range], ".normalized")
    tokens = add_node("QuantizeLinear", [tokens, scale, zero_point], ".quantized")
    tokens = add_node("DequantizeLinear", [tokens, scale, zero_point], ".dequantized")
    dequantized_weight = add_node("DequantizeLinear", [int8_weight, weight_scale], ".dequantized_weight")
    product = add_node("MatMul", [tokens, dequantized_weight], ".product")
    add_node("Mul", [product, token_range], "")
    return nodes, constants


def _collect_activations(
    onnx_path: Path, value_names: list[str], inputs: Sequence[NDArray[Any]]
) -> dict[str, FloatArray]:
    """Run the graph on `inputs`, and return the intermediate tensors `value_names`."""
    model = onnx.load(onnx_path, load_external_data=False)
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, value_names))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(onnx_path.parent))
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    feed = {graph_input.name: array for graph_input, array in zip(model.graph.input, inputs, strict=True)}
    return dict(zip(value_names, session.run(value_names, feed), strict=True))


def _read_initializer(initializer: TensorProto, directory: Path) -> FloatArray:
    """Return the data of `initializer`, resolving external data relative to `directory`."""
    copy = TensorProto()
    copy.CopyFrom(initializer)  # `to_array` loads external data into its argument, which would keep it in the model
    return numpy_helper.to_array(copy, str(directory))


def _quantize_matmuls(
    graph: GraphProto, onnx_path: Path, calibration_inputs: Sequence[NDArray[Any]]
) -> tuple[list[NodeProto], Constants]:
    """Return the nodes of `graph` with the eligible MatMuls replaced, and the initializers that this adds."""
    matrices = {tensor.name: tensor for tensor in graph.initializer if len(tensor.dims) == 2}
    transpose_inputs = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Transpose"}

    def is_linear_layer(node: NodeProto) -> bool:
        return node.op_type == "MatMul" and transpose_inputs.get(node.input[1], node.input[1]) in matrices

    def read_weight(name: str) -> FloatArray:
        if name in transpose_inputs:
            return _read_initializer(matrices[transpose_inputs[name]], onnx_path.parent).T
        return _read_initializer(matrices[name], onnx_path.parent)

    input_names = list({node.input[0] for node in graph.node if is_linear_layer(node)})
    activations = _collect_activations(onnx_path, input_names, calibration_inputs) if input_names else {}
    nodes: list[NodeProto] = []
    constants: Constants = {}
    for node in graph.node:
        replacement = [node]
        if is_linear_layer(node) and activations[node.input[0]].ndim == 3:
            tokens = activations[node.input[0]]
            weight = read_weight(node.input[1])
            if scheme := _select_scheme(tokens.reshape(-1, tokens.shape[-1]), weight):
                replacement, new_constants = _build_quantized_matmul(node.input[0], node.output[0], weight, scheme)
                constants |= new_constants
        nodes += replacement
    return nodes, constants


def prune_nodes(nodes: list[NodeProto], output_names: set[str]) -> tuple[list[NodeProto], set[str]]:
    """Return the `nodes` that `output_names` depend on, and the names of the outputs and of those nodes' inputs."""
    used_nodes = []
    used_names = set(output_names)
    for node in reversed(nodes):
        if used_names.intersection(node.output):
            used_nodes.append(node)
            used_names.update(node.input)
    return used_nodes[::-1], used_names


def quantize_onnx(input_path: Path, output_path: Path, calibration_inputs: Sequence[NDArray[Any]]) -> None:
    """Write an int8 version of an ONNX file, and validate it.

    Only MatMuls of a [B, L, C] activation and a constant matrix are quantized.

    Args:
        input_path: The fp32 ONNX file.
        output_path: The ONNX file to write. Its weights are written to `output_path` + ".data", except unchanged
            weights that `input_path` references in a safetensors file in the output directory, which stay shared.
        calibration_inputs: One array for each graph input, used to select each layer's scheme.
    """
    model = onnx.load(input_path, load_external_data=False)
    graph = model.graph
    nodes, constants = _quantize_matmuls(graph, input_path, calibration_inputs)
    nodes, used_names = prune_nodes(nodes, {output.name for output in graph.output})

    safetensors_names = {path.name for path in output_path.parent.glob("*.safetensors")}
    shared_initializers = []
    for initializer in graph.initializer:
        if initializer.name not in used_names:
            continue
        if any(entry.value in safetensors_names for entry in initializer.external_data):
            shared_initializers.append(initializer)
        else:
            constants[initializer.name] = _read_initializer(initializer, input_path.parent)
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()] + shared_initializers

    int8_graph = helper.make_graph(nodes, graph.name, graph.input, graph.output, initializers)
    int8_model = helper.make_model(int8_graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    onnx.save(int8_model, output_path, save_as_external_data=True, location=f"{output_path.name}.data")
    onnx.checker.check_model(output_path)
