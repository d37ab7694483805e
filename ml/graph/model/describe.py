"""Facts about a model: its inputs and outputs, operators, parameters and size."""

import math
from collections import Counter
from typing import Any

import onnx
from onnx import TensorProto

from ndspark.ml.graph.editing.traversal import Body, bodies, model_nodes, node_reads, tensors  # noqa: F401
from ndspark.ml.graph.model.binding import Port, dtype_text, model_inputs, model_outputs

_BITS = {"INT2": 2, "INT4": 4, "FLOAT4": 4, "FLOAT6": 6}  # these types are packed


def gives_probabilities(graph: onnx.GraphProto, output: str) -> bool:
    """Say whether an output comes from a softmax, a sigmoid or one of scikit-learn's like them."""
    makers = {name: node for node in graph.node for name in node.output}
    node = makers.pop(output, None)
    while node and node.op_type in ("Identity", "Cast", "Reshape", "Flatten", "Squeeze"):
        node = makers.pop(node.input[0], None)
    return node is not None and (
        node.op_type in ("Softmax", "Sigmoid", "TreeEnsembleClassifier")
        or any(
            a.name == "post_transform" and a.s in (b"SOFTMAX", b"LOGISTIC") for a in node.attribute
        )
        or (node.op_type == "Normalizer" and any(a.s == b"L1" for a in node.attribute))
    )


def count_parameters(model: onnx.ModelProto) -> int:
    """Count the elements of the stored tensors, in Constant nodes and subgraphs too.

    Indices and shapes (int64), flags and strings are not parameters.
    """
    structural = (TensorProto.INT64, TensorProto.BOOL, TensorProto.STRING)
    count = sum(math.prod(t.dims) for t in tensors(model) if t.data_type not in structural)
    constants = (node for node in model_nodes(model) if node.op_type == "Constant")
    return count + sum(len(a.floats) + a.HasField("f") for n in constants for a in n.attribute)


def tensor_bytes(tensor: TensorProto) -> int:
    """Return the size of a tensor's data without touching it."""
    if tensor.data_type == TensorProto.STRING:
        return sum(map(len, tensor.string_data))
    name = TensorProto.DataType.Name(tensor.data_type)
    whole = 8 * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    bits = next((bits for kind, bits in _BITS.items() if kind in name), whole)
    return (math.prod(tensor.dims) * bits + 7) // 8


def count_bytes(model: onnx.ModelProto) -> int:
    """Return the size of the stored tensors, external ones included."""
    return sum(map(tensor_bytes, tensors(model)))


def operator_counts(model: onnx.ModelProto) -> dict[str, int]:
    """Count each operator, the commonest first."""
    nodes = model_nodes(model)
    return dict(Counter(f"{n.domain}.{n.op_type}".lstrip(".") for n in nodes).most_common())


def _port(port: Port) -> dict[str, Any]:
    return {
        "name": port.name,
        "dtype": None if port.dtype is None else dtype_text(port.dtype),
        "shape": None if port.shape is None else list(port.shape),
    }


def describe(model: onnx.ModelProto) -> dict[str, Any]:
    """Return the facts about a model, ready for JSON."""
    operators = operator_counts(model)
    return {
        "inputs": [_port(port) for port in model_inputs(model)],
        "outputs": [_port(port) for port in model_outputs(model)],
        "ir_version": model.ir_version,
        "opsets": {opset.domain or "ai.onnx": opset.version for opset in model.opset_import},
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "nodes": sum(operators.values()),
        "operators": operators,
        "parameters": count_parameters(model),
        "bytes": count_bytes(model),
    }


def shown(name: str) -> str:
    """Return a name as it is, or quoted if it holds something that cannot be printed."""
    return name if name.isprintable() else repr(name)


def summary(model: onnx.ModelProto) -> str:
    """Return the facts about a model as lines of text."""
    facts = describe(model)
    opsets = ", ".join(f"{shown(domain)} {version}" for domain, version in facts["opsets"].items())
    operators = ", ".join(f"{shown(name)} {count}" for name, count in facts["operators"].items())
    rows = [("input", f"{shown(port.name)}: {shown(str(port))}") for port in model_inputs(model)]
    rows += [("output", f"{shown(p.name)}: {shown(str(p))}") for p in model_outputs(model)]
    rows += [
        ("opsets", f"{opsets} (IR version {facts['ir_version']})"),
        ("parameters", f"{facts['parameters']:,} ({facts['bytes']:,} bytes)"),
        ("nodes", f"{facts['nodes']:,} ({operators})"),
    ]
    return "\n".join(f"{label:<11}{text}" for label, text in rows)
