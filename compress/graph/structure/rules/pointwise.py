"""Operators that leave channels where they are: arithmetic, norms, pooling and resizing."""

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.structure.flow import Flow
from ndspark.compress.graph.structure.operators import (
    ELEMENTWISE,
    MIXERS,
    NORMS,
    REDUCTIONS,
    mixed_axes,
)
from ndspark.compress.graph.structure.ties import along
from ndspark.ml.graph.editing.ir_nodes import attribute, optional_input


def _elementwise(flow: Flow, node: ir.Node) -> None:
    operands = [
        (slot, flow.get(node, slot), flow.sizes.of(value))
        for slot, value in enumerate(node.inputs)
        if value is not None
    ]
    flow.put(node, flow.join(node, operands))


def _cast_like(flow: Flow, node: ir.Node) -> None:
    labels, _only_its_type_counts = flow.get(node, 0), flow.get(node, 1)
    flow.put(node, labels)


def _mixer(flow: Flow, node: ir.Node) -> None:
    axes = mixed_axes(node, flow.sizes)
    if (
        node.op_type in REDUCTIONS
        and optional_input(node, 1)
        and not flow.sizes.integers(node, "axes", 1)
    ):
        flow.stop(node)
        return
    labels = flow.mix(flow.get(node), axes, node)
    if labels is None:
        flow.stop(node)
        return
    if node.op_type in NORMS:
        flow.parameter(node, 1, labels)
        flow.parameter(node, 2, labels)
    if labels.ndim > len(flow.sizes.of(node.outputs[0])):
        labels = labels.squeeze(tuple(axes))
    flow.put(node, labels)


def _channel_norm(flow: Flow, node: ir.Node) -> None:
    """Batch, instance and group norms, whose other inputs are vectors along axis 1."""
    shape = flow.sizes.of(node.inputs[0])
    groups = flow.blocks(flow.get(node), 1, attribute(node, "num_groups", shape[1]), node)
    vectors = [flow.sizes.of(value) for value in node.inputs[1:]]
    if groups is None or any(len(vector) != 1 for vector in vectors):
        flow.stop(node)
        return
    for slot, (size,) in enumerate(vectors, 1):
        flow.parameter(node, slot, groups.repeat(size // len(groups)))
    flow.count(node, "num_groups", groups)
    flow.put(node, along(groups.repeat(shape[1] // len(groups)), 1, len(shape)))


def _resized_axes(flow: Flow, node: ir.Node) -> list[int]:
    source, result = node.inputs[0], node.outputs[0]
    axes = range(len(flow.sizes.of(source)))
    return [axis for axis in axes if not flow.sizes.same(source, result, axis)]


def _pad(flow: Flow, node: ir.Node) -> None:
    padded = _resized_axes(flow, node)
    axes = flow.sizes.integers(node, "axes", 3, range(len(flow.sizes.of(node.inputs[0]))))
    if axes and (pads := flow.sizes.integers(node, "pads", 1)):  # a shift keeps the size
        padded += [axis for axis, before in zip(axes, pads, strict=False) if before]
    flow.put(node, flow.mix(flow.get(node), padded, node))


def _resize(flow: Flow, node: ir.Node) -> None:
    if (
        attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch"
        or attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    ):
        flow.stop(node)
        return
    labels = flow.mix(flow.get(node), _resized_axes(flow, node), node)
    flow.put(node, labels)
    if (
        labels is not None
        and optional_input(node, 3) is not None
        and np.prod(flow.sizes.of(node.inputs[3]))
    ):
        flow.target(node, labels, 3, attribute(node, "axes", range(labels.ndim)))


RULES = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(MIXERS, _mixer),
    **dict.fromkeys(
        ("BatchNormalization", "GroupNormalization", "InstanceNormalization"), _channel_norm
    ),
    "CastLike": _cast_like,
    "Pad": _pad,
    "Resize": _resize,
    "Upsample": _resize,
}
