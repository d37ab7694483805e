"""Rules for operators that leave channels in place: arithmetic, norms, pooling and resizing."""

import math

import onnx_ir as ir

from ndspark.compress.graph.structure.flow import LabelFlow
from ndspark.compress.graph.structure.operators import (
    ELEMENTWISE,
    MIXING,
    NORMS,
    REDUCTIONS,
    mixed_axes,
)
from ndspark.compress.graph.structure.ties import along_axis
from ndspark.ml.graph.editing.ir_nodes import attribute, optional_input


def _elementwise(flow: LabelFlow, node: ir.Node) -> None:
    operands = [
        (slot, flow.input_labels(node, slot), flow.shapes.of(value))
        for slot, value in enumerate(node.inputs)
        if value is not None
    ]
    flow.set_output_labels(node, flow.tie_operands(node, operands))


def _cast_like(flow: LabelFlow, node: ir.Node) -> None:
    flow.set_output_labels(node, flow.input_labels(node, 0))
    # Only the second input's type matters. Asking for its labels keeps them from being protected.
    flow.input_labels(node, 1)


def _mixing(flow: LabelFlow, node: ir.Node) -> None:
    """Softmaxes, pools, reductions and the norms that work along the last axes."""
    has_axes_input = node.op_type in REDUCTIONS and optional_input(node, 1) is not None
    if has_axes_input and not flow.shapes.integers(node, "axes", 1):
        flow.protect_inputs(node)
        return
    axes = mixed_axes(node, flow.shapes)
    labels = flow.tie_along(flow.input_labels(node), axes, node)
    if labels is None:
        flow.protect_inputs(node)
        return
    if node.op_type in NORMS:
        flow.tie_input(node, 1, labels)  # the scale
        flow.tie_input(node, 2, labels)  # the bias
    if labels.ndim > flow.shapes.rank(node.outputs[0]):  # A reduction has dropped its axes.
        labels = labels.squeeze(tuple(axes))
    flow.set_output_labels(node, labels)


def _channel_norm(flow: LabelFlow, node: ir.Node) -> None:
    """Batch, instance and group norms, whose other inputs are vectors along the channel axis."""
    shape = flow.shapes.of(node.inputs[0])
    group_count = attribute(node, "num_groups", shape[1])
    groups = flow.tie_blocks(flow.input_labels(node), 1, group_count, node)
    parameter_shapes = [flow.shapes.of(value) for value in node.inputs[1:]]
    if groups is None or any(len(parameter_shape) != 1 for parameter_shape in parameter_shapes):
        flow.protect_inputs(node)
        return
    for slot, (length,) in enumerate(parameter_shapes, 1):
        flow.tie_input(node, slot, groups.repeat(length // len(groups)))
    flow.add_count_attribute(node, "num_groups", groups)
    channels = groups.repeat(shape[1] // len(groups))
    flow.set_output_labels(node, along_axis(channels, 1, len(shape)))


def _resized_axes(flow: LabelFlow, node: ir.Node) -> list[int]:
    source, result = node.inputs[0], node.outputs[0]
    axes = range(flow.shapes.rank(source))
    return [axis for axis in axes if not flow.shapes.same_length(source, result, axis)]


def _pad(flow: LabelFlow, node: ir.Node) -> None:
    padded_axes = _resized_axes(flow, node)
    axes = flow.shapes.integers(node, "axes", 3, range(flow.shapes.rank(node.inputs[0])))
    pads = flow.shapes.integers(node, "pads", 1)
    if axes and pads:
        # Padding one end and cropping the other shifts an axis, though it keeps its length.
        padded_axes += [axis for axis, before in zip(axes, pads, strict=False) if before]
    flow.set_output_labels(node, flow.tie_along(flow.input_labels(node), padded_axes, node))


def _resize(flow: LabelFlow, node: ir.Node) -> None:
    sizes_slot = 3
    if (
        attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch"
        or attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    ):
        flow.protect_inputs(node)
        return
    labels = flow.tie_along(flow.input_labels(node), _resized_axes(flow, node), node)
    flow.set_output_labels(node, labels)
    sizes = optional_input(node, sizes_slot)
    if labels is not None and sizes is not None and math.prod(flow.shapes.of(sizes)) > 0:
        flow.add_size_input(node, sizes_slot, labels, attribute(node, "axes", range(labels.ndim)))


RULES = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(MIXING, _mixing),
    "BatchNormalization": _channel_norm,
    "CastLike": _cast_like,
    "GroupNormalization": _channel_norm,
    "InstanceNormalization": _channel_norm,
    "Pad": _pad,
    "Resize": _resize,
    "Upsample": _resize,
}
