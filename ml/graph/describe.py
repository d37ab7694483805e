"""Facts about a model: its inputs and outputs, operators, parameters and size."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import onnx
from onnx import TensorProto

from ml.graph.binding import Port, dtype_text, model_inputs, model_outputs

Body = onnx.GraphProto | onnx.FunctionProto

_BITS = {"INT2": 2, "INT4": 4, "FLOAT4": 4, "FLOAT6": 6}  # these types are packed


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def bodies(model: onnx.ModelProto) -> list[Body]:
    """Return the main graph, the local functions, and every graph nested in one of them."""
    found: list[Body] = [model.graph, *model.functions]
    for body in found:
        found.extend(graph for node in body.node for graph in subgraphs(node))
    return found


def tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    """Yield every stored tensor: initialisers and node attributes, at any depth."""
    for body in bodies(model):
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer
            yield from (sparse.values for sparse in body.sparse_initializer)
        for node in body.node:
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    yield attribute.t
                if attribute.HasField("sparse_tensor"):
                    yield attribute.sparse_tensor.values
                yield from attribute.tensors


def count_parameters(model: onnx.ModelProto) -> int:
    """Count the elements of the stored tensors, in Constant nodes and subgraphs too.

    Indices and shapes (int64), flags and strings are not parameters.
    """
    structural = (TensorProto.INT64, TensorProto.BOOL, TensorProto.STRING)
    count = sum(math.prod(t.dims) for t in tensors(model) if t.data_type not in structural)
    constants = (node for body in bodies(model) for node in body.node if node.op_type == "Constant")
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
    nodes = (node for body in bodies(model) for node in body.node)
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
