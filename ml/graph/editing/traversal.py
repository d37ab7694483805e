"""Walk a protobuf model, including its local functions and the subgraphs of If, Loop and Scan.

This module does not import onnx-ir, so that a Spark worker that only runs models starts quickly.
"""

from collections.abc import Iterator

import onnx

Body = onnx.GraphProto | onnx.FunctionProto  # anything that holds a list of nodes


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """Yield the graphs that are attributes of a node, such as the two branches of an If."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested_graphs(body: Body) -> list[onnx.GraphProto]:
    """Return the graphs inside a graph or function, at any depth, the outermost first."""
    graphs = [graph for node in body.node for graph in subgraphs(node)]
    for outer in graphs:  # The list grows as the loop runs, so the loop reaches every depth.
        graphs.extend(graph for node in outer.node for graph in subgraphs(node))
    return graphs


def bodies(model: onnx.ModelProto) -> list[Body]:
    """Return the main graph, the local functions, and every graph nested in one of them."""
    roots: list[Body] = [model.graph, *model.functions]
    return [*roots, *(graph for root in roots for graph in nested_graphs(root))]


def body_nodes(body: Body) -> list[onnx.NodeProto]:
    """Return the nodes of a graph or function, and those of the graphs nested in it."""
    return [node for graph in (body, *nested_graphs(body)) for node in graph.node]


def model_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Return every node of a model, including those in local functions and subgraphs."""
    return [node for body in bodies(model) for node in body.node]


def node_reads(node: onnx.NodeProto) -> list[str]:
    """Return the names that a node reads, including those that its subgraphs read from outside."""
    captured = [name for graph in subgraphs(node) for name in free_names(graph)]
    return [name for name in (*node.input, *captured) if name]


def free_names(graph: onnx.GraphProto) -> list[str]:
    """Return the names that a graph reads but does not define."""
    defined = {value.name for value in graph.input}
    defined.update(tensor.name for tensor in graph.initializer)
    defined.update(sparse.values.name for sparse in graph.sparse_initializer)
    defined.update(name for node in graph.node for name in node.output)
    read = [name for node in graph.node for name in node_reads(node)]
    read += [value.name for value in graph.output]
    return [name for name in dict.fromkeys(read) if name not in defined]


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield every tensor that a model stores, in initialisers and in node attributes."""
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


def operator_nodes(model: onnx.ModelProto, domain: str | None = None) -> list[onnx.NodeProto]:
    """Return the nodes of one domain, or of all domains, except calls of local functions."""
    functions = {(function.domain, function.name) for function in model.functions}
    return [
        node
        for node in model_nodes(model)
        if domain in (None, node.domain) and (node.domain, node.op_type) not in functions
    ]


def declared_opset(model: onnx.ModelProto) -> int:
    """Return the model's version of ONNX's own operator set, or 0 if it declares none."""
    versions = [opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")]
    return max(versions, default=0)
