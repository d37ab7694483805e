"""Rename the values of protobuf graphs. Like `traversal`, this does not import onnx-ir."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from ndspark.ml.graph.editing.traversal import nested_graphs


def with_prefix(graph: onnx.GraphProto, prefix: str) -> onnx.GraphProto:
    """Return a copy in which the name of every value starts with a prefix, inside subgraphs too.

    onnx's `add_prefix_graph` would break a subgraph that reads an initialiser from outside.
    """
    result = onnx.GraphProto()
    result.CopyFrom(graph)
    graphs = [result, *nested_graphs(result)]
    rename_values(graphs, {name: prefix + name for name in value_names(graphs) if name})
    return result


def rename_values(graphs: Sequence[onnx.GraphProto], names: Mapping[str, str]) -> None:
    def renamed(name: str) -> str:
        return names.get(name, name)

    for declaration in _declarations(graphs):
        declaration.name = renamed(declaration.name)
    for graph in graphs:
        for node in graph.node:
            node.input[:] = [renamed(name) for name in node.input]
            node.output[:] = [renamed(name) for name in node.output]
        for annotation in graph.quantization_annotation:
            annotation.tensor_name = renamed(annotation.tensor_name)
            for entry in annotation.quant_parameter_tensor_names:
                entry.value = renamed(entry.value)


def value_names(graphs: Sequence[onnx.GraphProto]) -> list[str]:
    names = [declaration.name for declaration in _declarations(graphs)]
    nodes = [node for graph in graphs for node in graph.node]
    return names + [name for node in nodes for name in (*node.input, *node.output)]


def _declarations(graphs: Sequence[onnx.GraphProto]) -> list[Any]:
    """Return the messages that declare a value under their `name`, apart from the nodes."""
    declarations: list[Any] = []
    for graph in graphs:
        declarations += [*graph.input, *graph.output, *graph.value_info, *graph.initializer]
    declarations += [sparse.values for graph in graphs for sparse in graph.sparse_initializer]
    return declarations
