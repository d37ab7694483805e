"""A model as a listing: one line for each node, with the type and shape of what it computes."""

from collections.abc import Iterator, Mapping

import onnx

from ndspark.ml.graph.editing.traversal import Body
from ndspark.ml.graph.model.describe import printable
from ndspark.ml.graph.model.loading import ModelSource
from ndspark.ml.graph.viewing.formatting import (
    attribute_text,
    load_with_inferred_types,
    operator_text,
    tensor_text,
    value_types,
)

_INDENT = "  "


def to_text(model: ModelSource | onnx.GraphProto) -> str:
    """List a model's inputs, weights, nodes and outputs, with its subgraphs and functions."""
    model = load_with_inferred_types(model)
    opsets = ", ".join(map(_opset_text, model.opset_import))
    lines = [f"graph {printable(model.graph.name)} ({opsets})"]
    lines += _body_lines(model.graph, _INDENT)
    for function in model.functions:
        lines.append("function " + printable(f"{function.domain}.{function.name}"))
        lines += _body_lines(function, _INDENT)
    return "\n".join(lines)


def _opset_text(opset: onnx.OperatorSetIdProto) -> str:
    domain = printable(opset.domain) if opset.domain else "opset"
    return f"{domain} {opset.version}"


def _body_lines(body: Body, indent: str) -> Iterator[str]:
    """Yield the lines of a graph or a local function."""
    types = value_types(body)
    if isinstance(body, onnx.GraphProto):
        weights = {tensor.name: tensor for tensor in body.initializer}
        # Old exports list their weights as inputs too.
        inputs = [value.name for value in body.input if value.name not in weights]
        outputs = [value.name for value in body.output]
    else:
        weights = {}
        inputs = list(body.input)
        outputs = list(body.output)

    for name in inputs:
        yield f"{indent}input {_name_and_type(name, types)}"
    for name, tensor in weights.items():
        yield f"{indent}weight {printable(name)}: {tensor_text(tensor)}"
    for node in body.node:
        yield from _node_lines(node, types, indent)
    for name in outputs:
        yield f"{indent}output {_name_and_type(name, types)}"


def _node_lines(node: onnx.NodeProto, types: Mapping[str, str], indent: str) -> Iterator[str]:
    """Yield `results = Operator(arguments)`, and below it the node's subgraphs."""
    subgraphs = [attribute for attribute in node.attribute if attribute.HasField("g")]
    others = [attribute for attribute in node.attribute if not attribute.HasField("g")]
    arguments = ", ".join([*map(_name_text, node.input), *map(attribute_text, others)])
    results = ", ".join(_name_and_type(name, types) for name in node.output)
    yield f"{indent}{results} = {operator_text(node)}({arguments})"
    for attribute in subgraphs:
        yield f"{indent}{_INDENT}{printable(attribute.name)}:"
        yield from _body_lines(attribute.g, indent + 2 * _INDENT)


def _name_text(name: str) -> str:
    """Return a value's name, or `_` for an optional input or output that is left out."""
    return printable(name) if name else "_"


def _name_and_type(name: str, types: Mapping[str, str]) -> str:
    if types.get(name):
        return f"{printable(name)}: {types[name]}"
    return _name_text(name)
