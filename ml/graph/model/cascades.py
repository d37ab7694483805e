"""Recognise a cascade, in which a first model runs on every row and a second on the unsure ones.

The second model lies in a branch of an If node, which is marked. For each row it gives the same
kind of outputs as the first. So whatever asks what a cascade's outputs mean, or how they follow
the rows of a batch, reads the first model alone. `composing.cascading` builds such a graph.
"""

import onnx
from onnx import helper

MARK = "ndspark.cascade: the second model runs here, on the rows that the first is unsure of."
"""The doc string of a cascade's If node. Unlike a node's name, it survives merging and renaming."""


def is_cascade(graph: onnx.GraphProto) -> bool:
    return any(map(is_marked, graph.node))


def is_marked(node: onnx.NodeProto) -> bool:
    return node.op_type == "If" and node.doc_string == MARK


def nodes_without_second_model(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return a graph's nodes, with those of a cascade as they run when it is sure of every row."""
    nodes = []
    for node in graph.node:
        if not is_marked(node):
            nodes.append(node)
            continue
        branch = helper.get_node_attr_value(node, "else_branch")
        nodes += branch.node
        for result, name in zip(branch.output, node.output, strict=True):
            nodes.append(helper.make_node("Identity", [result.name], [name]))
    return nodes


def drop_second_model(graph: onnx.GraphProto) -> None:
    """Leave only the first model of a cascade, in place. Any other graph stays as it is."""
    if is_cascade(graph):
        nodes = nodes_without_second_model(graph)
        graph.ClearField("node")
        graph.node.extend(nodes)
