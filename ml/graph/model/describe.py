"""Facts about a model: its inputs and outputs, operators, parameters and size."""

import math
from collections import Counter
from typing import Any

import onnx
from onnx import TensorProto

from ndspark.ml.graph.editing.traversal import model_nodes, tensors
from ndspark.ml.graph.model.binding import Port, dtype_text, model_inputs, model_outputs

# ONNX packs the types whose names contain these words, with this many bits for each element.
_PACKED_BITS = {"INT2": 2, "INT4": 4, "FLOAT4": 4, "FLOAT6": 6}
_VALUE_PRESERVING = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze")


def final_node(graph: onnx.GraphProto, output: str) -> onnx.NodeProto | None:
    """Return the last node that computes an output's values, and does not just copy or reshape."""
    producers = {name: node for node in graph.node for name in node.output}
    node = producers.pop(output, None)  # Popping ends the loop even if the graph has a cycle.
    while node is not None and node.op_type in _VALUE_PRESERVING:
        node = producers.pop(node.input[0], None)
    return node


def count_parameters(model: onnx.ModelProto) -> int:
    """Count the elements of the stored tensors, in Constant nodes and subgraphs too.

    Indices and shapes (int64), flags and strings are not parameters.
    """
    structural = (TensorProto.INT64, TensorProto.BOOL, TensorProto.STRING)
    parameters = (tensor for tensor in tensors(model) if tensor.data_type not in structural)
    count = sum(math.prod(tensor.dims) for tensor in parameters)
    for node in model_nodes(model):
        if node.op_type == "Constant":  # It may hold plain floats in place of a tensor.
            for attribute in node.attribute:
                count += 1 if attribute.HasField("f") else len(attribute.floats)
    return count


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
        ("parameters", f"{facts['parameters']:,} ({facts['bytes']:,} bytes)"),
        ("nodes", f"{facts['nodes']:,} ({operators})"),
    ]
    return "\n".join(f"{label:<11}{text}" for label, text in rows)


def _port_text(port: Port) -> str:
    return f"{printable(port.name)}: {printable(str(port))}"
