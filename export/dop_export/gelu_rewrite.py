"""Replace the polynomial GELU of an int8 graph with the tanh approximation, which ONNX Runtime has a kernel for.

OpenVINO compiles the polynomial's 15 elementwise operators into one loop. ONNX Runtime makes one pass over memory for
each of them, which takes four times as long as its own kernel. Both forms are within 0.0005 of GELU.
"""

import math

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

from dop_export.int8_graph import prune_nodes


def _find_polynomial_input(node: NodeProto, producers: dict[str, NodeProto]) -> str | None:
    """Return x if `node` is the last operator of relu(x) - abs(x) * tail, and None otherwise."""

    def get_first_input(value_name: str | None, op_type: str) -> str | None:
        producer = producers.get(value_name or "")
        return producer.input[0] if producer and producer.op_type == op_type else None

    if node.op_type != "Sub":
        return None
    input_name = get_first_input(node.input[0], "Relu")
    return input_name if input_name == get_first_input(get_first_input(node.input[1], "Mul"), "Abs") else None


def _build_tanh_gelu(input_name: str, output_name: str) -> list[NodeProto]:
    """Return standard operators, in the arrangement that ONNX Runtime fuses. Opset 18 has no Gelu operator."""
    nodes: list[NodeProto] = []

    def add_node(op_type: str, *inputs: str | float) -> str:
        input_names = [add_constant(value) if isinstance(value, float) else value for value in inputs]
        nodes.append(helper.make_node(op_type, input_names, [f"{output_name}.{len(nodes)}"]))
        return nodes[-1].output[0]

    def add_constant(value: float) -> str:
        tensor = numpy_helper.from_array(np.array(value, np.float32))
        nodes.append(helper.make_node("Constant", [], [f"{output_name}.{len(nodes)}"], value=tensor))
        return nodes[-1].output[0]

    cubic = add_node("Add", input_name, add_node("Mul", add_node("Pow", input_name, 3.0), 0.044715))
    gate = add_node("Add", add_node("Tanh", add_node("Mul", cubic, math.sqrt(2 / math.pi))), 1.0)
    half = add_node("Mul", input_name, 0.5)
    return [*nodes, helper.make_node("Mul", [half, gate], [output_name])]


def replace_polynomial_gelu(graph: GraphProto) -> None:
    """Rewrite `graph` in place. Its weights need not be loaded, and a graph with no polynomial GELU is unchanged."""
    producers = {name: node for node in graph.node for name in node.output}
    nodes: list[NodeProto] = []
    for node in graph.node:
        input_name = _find_polynomial_input(node, producers)
        nodes += _build_tanh_gelu(input_name, node.output[0]) if input_name else [node]
    used_nodes, _ = prune_nodes(nodes, {output.name for output in graph.output})
    graph.ClearField("node")
    graph.node.extend(used_nodes)
