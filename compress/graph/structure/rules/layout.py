"""Rules for operators that move, copy or select data without computing, or ask for its shape."""

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.structure.flow import OUTPUT_SLOT, LabelFlow, Labels, PinnedAxis
from ndspark.compress.graph.structure.operators import RESHAPES, permutation
from ndspark.compress.graph.structure.shapes import shape_slice
from ndspark.compress.graph.structure.ties import PROTECTED, compact, varying_axes, with_rank
from ndspark.compress.graph.structure.units import ShapeEntry, SliceBounds, SplitSizes
from ndspark.ml.graph.editing.ir_nodes import attribute, describe_node, name_of


def _reshape(flow: LabelFlow, node: ir.Node) -> None:
    input_shape, output_shape = flow.shapes.of(node.inputs[0]), flow.shapes.of(node.outputs[0])
    # A Squeeze that names no axes would also remove an axis that was cut down to one unit.
    squeezes_all = node.op_type == "Squeeze" and not flow.shapes.integers(node, "axes", 1)
    if squeezes_all or 0 in input_shape:
        flow.protect_inputs(node)
        return
    labels = flow.input_labels(node)
    if labels is None:
        return
    # Labels are expanded to the tensor's sizes only on the axes that merge with a labelled one.
    expanded_shape = list(labels.shape)
    new_shape = [1] * len(output_shape)
    for old, new in flow.shapes.reshape_groups(node):
        if any(labels.shape[axis] > 1 for axis in old):
            expanded_shape[old.start : old.stop] = input_shape[old.start : old.stop]
            new_shape[new.start : new.stop] = output_shape[new.start : new.stop]
    labels = compact(np.broadcast_to(labels, expanded_shape).reshape(new_shape))
    flow.set_output_labels(node, labels)
    if node.op_type == "Reshape":
        flow.add_size_input(node, 1, labels, range(labels.ndim))


def _transpose(flow: LabelFlow, node: ir.Node) -> None:
    labels = flow.input_labels(node)
    if labels is not None:
        flow.set_output_labels(node, labels.transpose(permutation(node, labels.ndim)))


def _copies(flow: LabelFlow, node: ir.Node) -> None:
    """Expand, Tile and ConstantOfShape. If the node is a seed, each copy gets its own label."""
    shape = flow.shapes.of(node.outputs[0])
    labels = None if node.op_type == "ConstantOfShape" else flow.input_labels(node)
    if (node, OUTPUT_SLOT) in flow.seeds:
        flow.protect(labels, f"{describe_node(node)} spreads them over other units")
        labels = flow.new_labels(node.outputs[0], flow.seeds[node, OUTPUT_SLOT])
    elif labels is None:
        return
    elif node.op_type == "Tile":
        sizes = zip(labels.shape, shape, strict=True)
        repeats = [after // before if before > 1 else 1 for before, after in sizes]
        flow.set_output_labels(node, np.tile(labels, repeats))
        return
    labels = with_rank(labels, len(shape))
    flow.set_output_labels(node, labels)
    # The last input lists sizes. That of an Expand may cover only the output's last axes.
    sizes_slot = len(node.inputs) - 1
    listed = flow.shapes.of(node.inputs[sizes_slot])[0]
    flow.add_size_input(node, sizes_slot, labels, range(len(shape) - listed, len(shape)))


def _concat(flow: LabelFlow, node: ir.Node) -> None:
    shapes = [flow.shapes.of(value) for value in node.inputs]
    axis = attribute(node, "axis") % len(shapes[0])
    pieces = [flow.input_labels(node, slot) for slot in range(len(shapes))]
    if not flow.shapes.is_static(node.outputs[0], axis):
        pieces = [flow.tie_along(piece, [axis], node) for piece in pieces]
    if all(piece is None or piece.shape[axis] == 1 for piece in pieces):
        # The units lie along other axes, where all pieces must lose the same positions.
        operands = [(slot, piece, shapes[slot]) for slot, piece in enumerate(pieces)]
        flow.set_output_labels(node, flow.tie_operands(node, operands))
        return
    piece_shape = list(np.broadcast_shapes(*(_shape_across(piece, axis) for piece in pieces)))
    expanded = []
    for piece, shape in zip(pieces, shapes, strict=True):
        piece_shape[axis] = shape[axis]
        expanded.append(np.broadcast_to(PROTECTED if piece is None else piece, piece_shape))
    flow.set_output_labels(node, np.concatenate(expanded, axis))


def _shape_across(labels: Labels, axis: int) -> tuple[int, ...]:
    """Return the shape of the labels, with length 1 on one axis."""
    return () if labels is None else (*labels.shape[:axis], 1, *labels.shape[axis + 1 :])


def _split(flow: LabelFlow, node: ir.Node) -> None:
    axis = attribute(node, "axis", 0)
    labels = flow.input_labels(node)
    if not all(flow.shapes.is_static(value, axis) for value in node.outputs):
        labels = flow.tie_along(labels, [axis], node)
    if labels is None:
        return
    pieces = [labels] * len(node.outputs)
    if labels.shape[axis] > 1:
        lengths = [flow.shapes.of(value)[axis] for value in node.outputs]
        boundaries = np.cumsum(lengths)[:-1].tolist()
        pieces = np.split(labels, boundaries, axis)
        flow.add_cut_point(SplitSizes(name_of(node), tuple(boundaries)), labels, axis % labels.ndim)
    for index, piece in enumerate(pieces):
        if piece.size:
            flow.set_output_labels(node, piece, index)


def _slice(flow: LabelFlow, node: ir.Node) -> None:
    shapes = flow.shapes
    labels = flow.input_labels(node)
    starts = shapes.integers(node, "starts", 1)
    ends = shapes.integers(node, "ends", 2)
    count = len(starts) if starts else shapes.of(node.inputs[1])[0]
    axes = shapes.integers(node, "axes", 3, range(count))
    steps = shapes.integers(node, "steps", 4, [1] * count)
    if axes is None or steps is None or 0 in shapes.of(node.outputs[0]):
        flow.protect_inputs(node)
        return
    for entry, (axis, step) in enumerate(zip(axes, steps, strict=True)):
        if labels is None or labels.shape[axis] == 1:
            continue
        axis %= labels.ndim
        if not (starts and ends and shapes.is_static(node.inputs[0], axis)):
            labels = flow.tie_along(labels, [axis], node)
            continue
        length = labels.shape[axis]
        taken = range(length)[starts[entry] : ends[entry] : step]
        takes_one_of_each_run = 0 <= starts[entry] < step and len(taken) * step == length
        if step == 1:
            bounds = (tuple(starts), tuple(ends), taken.start, taken.stop)
            flow.add_cut_point(SliceBounds(name_of(node), entry, *bounds), labels, axis)
        elif takes_one_of_each_run and ends[entry] >= length:
            # The Slice needs no edit if each run of `step` positions is cut as a whole.
            flow.ties.tie(labels, labels.take(np.arange(length) // step * step, axis))
        else:
            labels = flow.tie_along(labels, [axis], node)
            continue
        labels = labels.take(taken, axis)
    flow.set_output_labels(node, labels)


def _gather(flow: LabelFlow, node: ir.Node) -> None:
    axis = attribute(node, "axis", 0)
    labels = flow.input_labels(node)
    indices = flow.shapes.integers(node, "indices", 1)
    index_shape = flow.shapes.of(node.inputs[1])
    if not indices or not flow.shapes.is_static(node.inputs[0], axis):
        labels = flow.tie_along(labels, [axis], node)
    if labels is None:
        return
    if labels.shape[axis] == 1:  # The units lie along other axes, and only the rank changes.
        flow.set_output_labels(node, labels.take(np.zeros((1,) * len(index_shape), int), axis))
        return
    # The indices are never edited, so the gathered axis must keep its length.
    axis %= labels.ndim
    gathered = np.asarray(labels.take(np.reshape(indices, index_shape), axis))
    reason = f"{describe_node(node)} picks them by number"
    flow.pins.append(PinnedAxis(labels, axis, reason))
    for index_axis in range(len(index_shape)):
        flow.pins.append(PinnedAxis(gathered, axis + index_axis, reason))
    flow.set_output_labels(node, gathered)


def _gather_elements(flow: LabelFlow, node: ir.Node) -> None:
    data, indices = node.inputs
    rank = flow.shapes.rank(data)
    axis = attribute(node, "axis", 0) % rank
    other_axes = [other for other in range(rank) if other != axis]
    if not all(flow.shapes.same_length(data, indices, other) for other in other_axes):
        return
    operands = [
        (slot, flow.tie_along(flow.input_labels(node, slot), [axis], node), flow.shapes.of(indices))
        for slot in (0, 1)
    ]
    flow.set_output_labels(node, flow.tie_operands(node, operands))


def _shape(flow: LabelFlow, node: ir.Node) -> None:
    """After a cut, Shape is made to give the old shape, so that all sizes computed from it hold."""
    labels = flow.input_labels(node)
    if labels is None:
        return
    axes = range(labels.ndim)[shape_slice(node)]
    entries_read = flow.shapes.entries_read(node.outputs[0])
    for axis in varying_axes(labels):
        if axis in axes and axes.index(axis) in entries_read:
            flow.add_cut_point(ShapeEntry(name_of(node), axes.index(axis), len(axes)), labels, axis)


RULES = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(("ConstantOfShape", "Expand", "Tile"), _copies),
    "Concat": _concat,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "Shape": _shape,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
}
