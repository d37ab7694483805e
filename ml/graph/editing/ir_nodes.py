"""Answer small questions about the nodes and values of an onnx-ir graph."""

from typing import Any

import numpy as np
import onnx_ir as ir


def default_opset(model: ir.Model) -> int:
    """Return the model's version of ONNX's own operator set, whose domain has two spellings."""
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", 1))


def qualified_op(node: ir.Node) -> str:
    """Return a node's operator, such as `Add`, or `com.microsoft.Gelu` outside ONNX's domain."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def describe_node(node: ir.Node) -> str:
    """Return how a message refers to a node."""
    return f"{node.op_type} {node.name!r}"


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """Return the value of a node's attribute, or `default` if the node does not set it."""
    return node.attributes[name].value if name in node.attributes else default


def optional_input(node: ir.Node, slot: int) -> ir.Value | None:
    """Return the input at an index, or None if the node leaves it out."""
    return node.inputs[slot] if slot < len(node.inputs) else None


def producer_of(value: ir.Value | None) -> ir.Node | None:
    """Return the node that computes a value, if the value is present and a node computes it."""
    return None if value is None else value.producer()


def name_of(item: ir.Value | ir.Node | None) -> str:
    """Return the name of a value or node, or the empty string by which ONNX marks an absent one."""
    return "" if item is None else item.name or ""


def is_used(value: ir.Value) -> bool:
    """Say whether a node reads a value, or the graph gives it as an output."""
    return bool(value.uses()) or value.is_graph_output()


def is_constant(value: ir.Value | None) -> bool:
    """Say whether a value is an initialiser whose data is at hand."""
    return value is not None and value.const_value is not None and value.is_initializer()


def constant_array(value: ir.Value | None) -> np.ndarray:
    """Return the data of a value that is known to be constant."""
    assert value is not None and value.const_value is not None
    return value.const_value.numpy()


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    """Return the graphs that are attributes of a node, such as the two branches of an If."""
    graphs = []
    for node_attribute in node.attributes.values():
        if node_attribute.type == ir.AttributeType.GRAPH:
            graphs.append(node_attribute.as_graph())
        elif node_attribute.type == ir.AttributeType.GRAPHS:
            graphs.extend(node_attribute.as_graphs())
    return graphs


def nested_nodes(node: ir.Node) -> list[ir.Node]:
    """Return the nodes inside a node's subgraphs, at any depth."""
    return [inner for graph in subgraphs_of(node) for inner in graph.all_nodes()]


def values_read(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of a node and of all nodes nested in it, once for each use."""
    readers = [node, *nested_nodes(node)]
    return [value for reader in readers for value in reader.inputs if value is not None]


def remove_node(node: ir.Node) -> None:
    """Remove a node whose outputs are unused, and stop its subgraphs from counting as readers."""
    assert node.graph is not None
    for inner in nested_nodes(node):
        inner.resize_inputs(0)
    node.graph.remove(node, safe=True)
