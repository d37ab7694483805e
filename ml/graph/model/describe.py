"""Facts about a model: its inputs and outputs, operators, parameters and size."""

import math
from collections import Counter
from typing import Any

import onnx
from onnx import TensorProto

from ndspark.ml.graph.editing.traversal import bodies, model_nodes, tensors
from ndspark.ml.graph.model import cascades, quantised
from ndspark.ml.graph.model.binding import Port, dtype_text, model_inputs, model_outputs

# ONNX packs the types whose names contain these words, with this many bits for each element.
_PACKED_BITS = {"INT2": 2, "INT4": 4, "FLOAT4": 4, "FLOAT6": 6}
_VALUE_PRESERVING = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze")


def final_node(graph: onnx.GraphProto, output: str) -> onnx.NodeProto | None:
    """Return the last node that computes an output's values, and does not just copy or reshape."""
    nodes = cascades.nodes_without_second_model(graph)
    producers = {name: node for node in nodes for name in node.output}
    node = producers.pop(output, None)  # Popping ends the loop even if the graph has a cycle.
    while node is not None and node.op_type in _VALUE_PRESERVING:
        node = producers.pop(node.input[0], None)
    return node


def count_parameters(model: onnx.ModelProto) -> int:
    """Count the stored weights and biases, in Constant nodes and subgraphs too.

    This is the count that every command and report gives. It leaves out indices and shapes (int64),
    flags, strings, single numbers such as an epsilon, and the scales and zero points of
    quantisation. So rounding a model's weights does not change it.
    """
    nodes = model_nodes(model)
    count = sum(map(_count_values, tensors(model)))
    graphs = [body for body in bodies(model) if isinstance(body, onnx.GraphProto)]
    stored = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    for node in nodes:
        if node.op_type == "Constant":
            for attribute in node.attribute:
                count += len(attribute.floats)  # It may hold plain floats in place of a tensor.
                if attribute.HasField("t"):
                    stored.update(dict.fromkeys(node.output, attribute.t))
    for name, weights in quantised.weights_held(nodes, stored).items():
        if name in stored:
            count += weights - _count_values(stored[name])
    return count


def _count_values(tensor: TensorProto) -> int:
    """Count a tensor's elements, unless its type or its lack of axes shows that it is no weight."""
    is_structural = tensor.data_type in (TensorProto.INT64, TensorProto.BOOL, TensorProto.STRING)
    return 0 if is_structural or not tensor.dims else math.prod(tensor.dims)


def tensor_bytes(tensor: TensorProto) -> int:
    """Return the size of a tensor's data, from its type and shape, without reading the data."""
    if tensor.data_type == TensorProto.STRING:
        return sum(map(len, tensor.string_data))
    return (math.prod(tensor.dims) * _element_bits(tensor.data_type) + 7) // 8


def _element_bits(data_type: int) -> int:
    type_name = TensorProto.DataType.Name(data_type)
    for word, bits in _PACKED_BITS.items():
        if word in type_name:
            return bits
    return 8 * onnx.helper.tensor_dtype_to_np_dtype(data_type).itemsize


def count_bytes(model: onnx.ModelProto) -> int:
    """Return the size of the stored tensors, external ones included."""
    return sum(map(tensor_bytes, tensors(model)))


def operator_counts(model: onnx.ModelProto) -> dict[str, int]:
    """Count the nodes of each operator, the commonest first."""
    names = (f"{node.domain}.{node.op_type}".lstrip(".") for node in model_nodes(model))
    return dict(Counter(names).most_common())


def describe(model: onnx.ModelProto) -> dict[str, Any]:
    """Return the facts about a model, ready for JSON."""
    operators = operator_counts(model)
    return {
        "inputs": [_describe_port(port) for port in model_inputs(model)],
        "outputs": [_describe_port(port) for port in model_outputs(model)],
        "ir_version": model.ir_version,
        "opsets": {opset.domain or "ai.onnx": opset.version for opset in model.opset_import},
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "nodes": sum(operators.values()),
        "operators": operators,
        "parameters": count_parameters(model),
        "bytes": count_bytes(model),
    }


def _describe_port(port: Port) -> dict[str, Any]:
    return {
        "name": port.name,
        "dtype": None if port.dtype is None else dtype_text(port.dtype),
        "shape": None if port.shape is None else list(port.shape),
    }


def printable(name: str) -> str:
    """Return a name that is safe to print: as it is, or quoted if it has control characters."""
    return name if name.isprintable() else repr(name)


def summary(model: onnx.ModelProto) -> str:
    """Return the facts about a model as lines of text."""
    facts = describe(model)
    opsets = ", ".join(
        f"{printable(domain)} {version}" for domain, version in facts["opsets"].items()
    )
    operators = ", ".join(
        f"{printable(name)} {count}" for name, count in facts["operators"].items()
    )
    rows = [
        *(("input", _port_text(port)) for port in model_inputs(model)),
        *(("output", _port_text(port)) for port in model_outputs(model)),
        ("opsets", f"{opsets} (IR version {facts['ir_version']})"),
        ("parameters", f"{facts['parameters']:,}"),
        ("nodes", f"{facts['nodes']:,} ({operators})"),
    ]
    if cascades.is_cascade(model.graph):
        rows.append(("cascade", "a second model answers the rows that the first is unsure of"))
    return "\n".join(line(label, text) for label, text in rows)


def line(label: str, text: str) -> str:
    """Return one line of a model's description, with its text in the same column as the others'."""
    return f"{label:<11}{text}"


def _port_text(port: Port) -> str:
    return f"{printable(port.name)}: {printable(str(port))}"
