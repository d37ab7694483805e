"""Rules for matrix products and convolutions, which read one set of units and write a new one."""

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.structure.flow import LabelFlow, LabelledLayer, Labels
from ndspark.compress.graph.structure.operators import layer_weight
from ndspark.compress.graph.structure.ties import along_axis, varying_axes
from ndspark.compress.graph.structure.units import WeightAxis
from ndspark.ml.graph.editing.ir_nodes import attribute, describe_node, is_constant, name_of

_WEIGHT_SLOT, _BIAS_SLOT = 1, 2


def _matmul(flow: LabelFlow, node: ir.Node) -> None:
    left, right = (flow.shapes.of(value) for value in node.inputs)
    labels = flow.input_labels(node)
    units_are_channels = labels is None or varying_axes(labels) == [labels.ndim - 1]
    if len(right) == 2 and layer_weight(node) and units_are_channels:
        written = _add_layer(flow, node, labels, outputs_first=False)
        flow.set_output_labels(node, along_axis(written, -1, len(left)))
        return
    if min(len(left), len(right)) < 2:
        flow.protect_inputs(node)
        return
    # A product of two activations mixes the axis that it sums over, and broadcasts the others.
    left_labels = flow.tie_along(labels, [-1], node)
    right_labels = flow.tie_along(flow.input_labels(node, 1), [-2], node)
    operands = [(0, left_labels, (*left[:-1], 1)), (1, right_labels, (*right[:-2], 1, right[-1]))]
    result = flow.tie_operands(node, operands)
    flow.set_output_labels(node, result)
    if result is not None and any(size > 1 for size in result.shape[:-2]):
        flow.head_labels.append(result)  # Units along a batch axis of the product are heads.


def _gemm(flow: LabelFlow, node: ir.Node) -> None:
    if not layer_weight(node) or attribute(node, "transA"):
        flow.protect_inputs(node)
        return
    labels = flow.tie_along(flow.input_labels(node), [0], node)
    channels = _add_layer(flow, node, labels, outputs_first=bool(attribute(node, "transB")))
    written = channels[None]  # The result is (rows, channels), with the same labels in every row.
    flow.tie_input(node, _BIAS_SLOT, written)
    flow.set_output_labels(node, written)


def _convolution(flow: LabelFlow, node: ir.Node) -> None:
    group_count = attribute(node, "group", 1)
    weight = node.inputs[_WEIGHT_SLOT]
    if not layer_weight(node) or (group_count > 1 and not is_constant(weight)):
        flow.protect_inputs(node, f"{describe_node(node)} has weights that are computed")
        return
    shape = flow.shapes.of(node.outputs[0])
    labels = flow.tie_along(flow.input_labels(node), [0, *range(2, len(shape))], node)
    if group_count == 1:
        written = _add_layer(flow, node, labels, outputs_first=node.op_type == "Conv")
    else:
        # A grouped convolution writes no new units. A group is removed when its inputs are.
        groups = flow.tie_blocks(labels, 1, group_count, node)
        if groups is None:
            flow.protect_inputs(node)
            return
        weight_shape = flow.shapes.of(weight)
        filters = groups.repeat(weight_shape[0] // len(groups))
        flow.tie_input(node, _WEIGHT_SLOT, along_axis(filters, 0, len(weight_shape)))
        flow.add_count_attribute(node, "group", groups)
        written = groups.repeat(shape[1] // group_count)
    flow.tie_input(node, _BIAS_SLOT, written)
    flow.set_output_labels(node, along_axis(written, 1, len(shape)))


def _add_layer(
    flow: LabelFlow, node: ir.Node, labels: Labels, *, outputs_first: bool
) -> np.ndarray:
    """Record a layer whose input has these labels, and return those of its output channels.

    `outputs_first` says whether the weight, as the node sees it, is `(outputs, inputs, ...)`.
    """
    weight_and_axes = layer_weight(node)
    assert weight_and_axes is not None
    weight, axes = weight_and_axes
    read = _weight_labels(flow, weight, axes[1 if outputs_first else 0])
    written = _weight_labels(flow, weight, axes[0 if outputs_first else 1])
    if labels is None:
        reason = f"{describe_node(node)} shares their weights, and reads what cannot be cut"
        flow.protect(read, reason)
    else:
        flow.ties.tie(read, labels.ravel())
    flow.layers.append(LabelledLayer(node, name_of(weight), read, written))
    return written


def _weight_labels(flow: LabelFlow, weight: ir.Value, axis: int) -> np.ndarray:
    """Return the labels of a weight's axis. Layers that share the weight get the same ones."""
    if (weight, axis) not in flow.weight_labels:
        labels = flow.ties.new_labels(flow.shapes.of(weight)[axis])
        flow.weight_labels[weight, axis] = labels
        flow.add_cut_point(WeightAxis(name_of(weight), axis), labels, 0)
    return flow.weight_labels[weight, axis]


RULES = {"Conv": _convolution, "ConvTranspose": _convolution, "Gemm": _gemm, "MatMul": _matmul}
