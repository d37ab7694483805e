"""Matrix products and convolutions: where units are written, and where they are read."""

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.structure.flow import Flow, LabelledLayer, Labels
from ndspark.compress.graph.structure.operators import weight_of
from ndspark.compress.graph.structure.ties import along, varying
from ndspark.compress.graph.structure.units import CutPoint
from ndspark.ml.graph.editing.ir_nodes import attribute, describe_node, is_constant, name_of


def _layer(flow: Flow, node: ir.Node, labels: Labels, axes: tuple[int, int]) -> np.ndarray:
    """Record a layer whose weight has these input and output axes. Return its output's labels.

    Labels belong to the initialiser, so layers that share it lose the same units.
    """
    found = weight_of(node)
    assert found is not None
    weight, order = found
    sides = []
    for axis in (order[axes[0]], order[axes[1]]):
        if (weight, axis) not in flow.weights:
            size = flow.sizes.of(weight)[axis]
            flow.weights[weight, axis] = flow.ties.new(size)
            site = CutPoint("weight", name_of(weight), size, axis=axis)
            flow.sites.append((site, flow.weights[weight, axis], 0))
        sides.append(flow.weights[weight, axis])
    read, written = sides
    if labels is None:
        flow.fix(read, f"{describe_node(node)} shares their weights, and reads what cannot be cut")
    else:
        flow.ties.tie(read, labels.ravel())
    flow.layers.append(LabelledLayer(node, name_of(weight), read, written))
    return written


def _matmul(flow: Flow, node: ir.Node) -> None:
    left, right = (flow.sizes.of(value) for value in node.inputs)
    labels = flow.get(node)
    across = labels is not None and varying(labels) != [labels.ndim - 1]
    if len(right) == 2 and weight_of(node) and not across:
        flow.put(node, along(_layer(flow, node, labels, (0, 1)), -1, len(left)))
    elif min(len(left), len(right)) < 2:
        flow.stop(node)
    else:
        operands = [
            (0, flow.mix(labels, [-1], node), (*left[:-1], 1)),
            (1, flow.mix(flow.get(node, 1), [-2], node), (*right[:-2], 1, right[-1])),
        ]
        joined = flow.join(node, operands)
        flow.put(node, joined)
        if joined is not None and any(size > 1 for size in joined.shape[:-2]):
            flow.heads.append(joined)


def _gemm(flow: Flow, node: ir.Node) -> None:
    if not weight_of(node) or attribute(node, "transA"):
        flow.stop(node)
        return
    axes = (1, 0) if attribute(node, "transB") else (0, 1)
    written = _layer(flow, node, flow.mix(flow.get(node), [0], node), axes)[None]
    flow.parameter(node, 2, written)
    flow.put(node, written)


def _conv(flow: Flow, node: ir.Node) -> None:
    groups, shape = attribute(node, "group", 1), flow.sizes.of(node.outputs[0])
    if not weight_of(node) or (groups > 1 and not is_constant(node.inputs[1])):
        flow.stop(node, f"{describe_node(node)} has weights that are computed")
        return
    labels = flow.mix(flow.get(node), [0, *range(2, len(shape))], node)
    if groups == 1:
        written = _layer(flow, node, labels, (1, 0) if node.op_type == "Conv" else (0, 1))
    elif (labels := flow.blocks(labels, 1, groups, node)) is not None:
        # Each group is a small layer of its own, which goes when its inputs go.
        flow.parameter(node, 1, _by_group(labels, flow.sizes.of(node.inputs[1])))
        flow.count(node, "group", labels)
        written = labels.repeat(shape[1] // groups)
    else:
        flow.stop(node)
        return
    flow.parameter(node, 2, written)
    flow.put(node, along(written, 1, len(shape)))


def _by_group(groups: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return along(groups.repeat(shape[0] // len(groups)), 0, len(shape))


RULES = {"Conv": _conv, "ConvTranspose": _conv, "Gemm": _gemm, "MatMul": _matmul}
