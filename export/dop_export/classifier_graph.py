"""Chain ONNX graphs into one self-contained classifier file."""

from collections.abc import Mapping
from pathlib import Path

import onnx
from onnx import helper

INPUT_NAME = "images"
OUTPUT_NAMES = ("scores", "embeddings")


def _rename_value(value: onnx.ValueInfoProto, name: str) -> onnx.ValueInfoProto:
    renamed = helper.make_value_info(name, value.type)
    renamed.type.tensor_type.shape.dim[0].dim_param = "batch"
    return renamed


def compose_classifier(
    normalizer_path: Path, encoder_path: Path, head_path: Path, metadata: Mapping[str, str]
) -> onnx.ModelProto:
    """Return a model that maps `INPUT_NAME` to `OUTPUT_NAMES`, with all weights inline.

    Args:
        normalizer_path: Maps images to the encoder's input. All graphs have one input, one output and the same opset.
        encoder_path: Maps that input to embeddings.
        head_path: Maps embeddings to scores.
        metadata: The model's `metadata_props`.
    """
    paths = {"normalizer/": normalizer_path, "encoder/": encoder_path, "head/": head_path}
    models = [onnx.compose.add_prefix(onnx.load(path), prefix, inplace=True) for prefix, path in paths.items()]
    graphs = normalizer, encoder, head = [model.graph for model in models]
    nodes: list[onnx.NodeProto] = []
    source_name = INPUT_NAME
    for graph in graphs:
        for node in graph.node:  # an Identity node would not do: TensorRT supports uint8 only for the input itself
            node.input[:] = [source_name if name == graph.input[0].name else name for name in node.input]
        nodes += graph.node
        source_name = graph.output[0].name
    outputs = dict(zip(OUTPUT_NAMES, (head.output[0], encoder.output[0]), strict=True))
    nodes += [helper.make_node("Identity", [value.name], [name]) for name, value in outputs.items()]
    graph = helper.make_graph(
        nodes,
        "classifier",
        [_rename_value(normalizer.input[0], INPUT_NAME)],
        [_rename_value(value, name) for name, value in outputs.items()],
        [initializer for graph in graphs for initializer in graph.initializer],
        value_info=encoder.value_info,
    )
    opsets = {opset.domain: opset for model in models for opset in model.opset_import}
    ir_version = max(model.ir_version for model in models)
    model = helper.make_model(graph, opset_imports=list(opsets.values()), ir_version=ir_version, producer_name="dop-rt")
    helper.set_model_props(model, dict(metadata))
    return model
