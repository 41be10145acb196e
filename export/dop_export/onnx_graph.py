"""Export a torch module to an ONNX file."""

import json
import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxscript.optimizer
import torch
from torch import Tensor, nn

OPSET = 18
"""TensorRT fails to build the fp32 `Attention` node of opset 23. Opset 18 exports attention as primitive operators."""

FP8_OPSET = 19
"""The first opset with fp8 tensors."""

OUTPUT_NAME = "features"

_MAX_INLINE_ELEMENTS = 4096  # larger weights are shared with the safetensors file
_HEADER_LENGTH_BYTES = 8  # a safetensors file starts with the length of its JSON header, as a little-endian uint64
_PREFIX_BYTES = 64  # compared first, to reject most candidate offsets cheaply


def _should_fold_node(node: ir.Node) -> bool | None:
    """Return False if `node` reads a large weight, or None to let the optimizer decide.

    Constant folding would replace the weight with a transposed copy, which cannot be shared.
    """
    constants = (value.const_value for value in node.inputs if value is not None)
    has_large_input = any(tensor is not None and tensor.size > _MAX_INLINE_ELEMENTS for tensor in constants)
    return False if has_large_input else None


def _optimize_model(model: ir.Model) -> None:
    onnxscript.optimizer.inline(model)
    onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_should_fold_node)
    onnxscript.optimizer.remove_unused_nodes(model)
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain paths of the exporting machine


def _find_shared_initializers(graph: ir.Graph, weights_path: Path) -> dict[ir.Value, ir.ExternalTensor]:
    """Map each large initializer whose bytes are in the safetensors file `weights_path` to a reference to them.

    An initializer matches a whole stored tensor, or a prefix or suffix of one.
    """
    file_bytes = np.asarray(np.memmap(weights_path, np.uint8, "r"))
    data_start = _HEADER_LENGTH_BYTES + int(file_bytes[:_HEADER_LENGTH_BYTES].view("<u8")[0])
    header = json.loads(file_bytes[_HEADER_LENGTH_BYTES:data_start].tobytes())
    spans = [entry["data_offsets"] for entry in header.values() if "data_offsets" in entry]
    shared_initializers = {}
    for value in graph.initializers.values():
        tensor = value.const_value
        if tensor is None or tensor.size <= _MAX_INLINE_ELEMENTS:
            continue
        tensor_bytes = np.frombuffer(tensor.tobytes(), np.uint8)
        length = len(tensor_bytes)
        candidate_offsets = (
            data_start + offset for start, end in spans for offset in (start, max(start, end - length))
        )
        for offset in candidate_offsets:
            candidate = file_bytes[offset : offset + length]
            if all(np.array_equal(candidate[:count], tensor_bytes[:count]) for count in (_PREFIX_BYTES, length)):
                shared_initializers[value] = ir.ExternalTensor(
                    weights_path.name,
                    offset,
                    length,
                    tensor.dtype,
                    shape=ir.Shape(tensor.shape.numpy()),
                    name=str(value.name),
                    base_dir=weights_path.parent,
                )
                break
    return shared_initializers


def export_onnx(
    module: nn.Module,
    example_inputs: Sequence[Tensor],
    dynamic_axes: Mapping[str, Sequence[str]],
    output_path: Path,
    weights_path: Path | None = None,
    opset: int = OPSET,
) -> None:
    """Export `module` to an ONNX file, and validate the file.

    Args:
        module: The module to export. It must have a single output, which is named `OUTPUT_NAME`.
        example_inputs: The inputs to trace with. Dynamic axes must be longer than 1, or torch specializes them.
        dynamic_axes: Maps each input's name, in argument order, to the names of its leading axes, which are dynamic.
        output_path: The ONNX file to write.
        weights_path: A safetensors file in the directory of `output_path`, which the graph references as external
            data. If None, the weights are written to `output_path` + ".data".
        opset: The version of the ONNX operator set.
    """
    with warnings.catch_warnings(action="ignore"):
        exporter_logger = logging.getLogger("torch.onnx")
        previous_level = exporter_logger.level
        exporter_logger.setLevel(logging.ERROR)
        try:
            program = torch.onnx.export(
                module.eval(),
                tuple(example_inputs),
                input_names=list(dynamic_axes),
                output_names=[OUTPUT_NAME],
                dynamic_shapes=tuple(dict(enumerate(axis_names)) for axis_names in dynamic_axes.values()),
                opset_version=opset,
                dynamo=True,
                verbose=False,
                optimize=False,
            )
            assert program is not None
            _optimize_model(program.model)
        finally:
            exporter_logger.setLevel(previous_level)
    if weights_path:
        for value, tensor in _find_shared_initializers(program.model.graph, weights_path).items():
            value.const_value = tensor
    ir.save(program.model, output_path, external_data=None if weights_path else f"{output_path.name}.data")
    onnx.checker.check_model(output_path)
