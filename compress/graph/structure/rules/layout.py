"""Operators that move data about, or ask for its shape."""

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.structure.flow import RESULT, Flow, Labels, Pin
from ndspark.compress.graph.structure.operators import RESHAPES, permutation
from ndspark.compress.graph.structure.ties import FIXED, compact, varying
from ndspark.ml.graph.editing.ir_nodes import attribute, describe_node


def _reshape(flow: Flow, node: ir.Node) -> None:
    before, after = flow.sizes.of(node.inputs[0]), flow.sizes.of(node.outputs[0])
    # With no axes, Squeeze would also take an axis that was cut down to one unit.
    blind = node.op_type == "Squeeze" and not flow.sizes.integers(node, "axes", 1)
    if blind or 0 in before:
        flow.stop(node)
        return
    if (labels := flow.get(node)) is None:
        return
    spread, shape = list(labels.shape), [1] * len(after)
    for old, new in flow.sizes.groups(node):
        if any(labels.shape[axis] > 1 for axis in old):
            spread[old.start : old.stop] = before[old.start : old.stop]
            shape[new.start : new.stop] = after[new.start : new.stop]
    labels = compact(np.broadcast_to(labels, spread).reshape(shape))
    flow.put(node, labels)
    if node.op_type == "Reshape":
        flow.target(node, labels, 1, range(labels.ndim))


def _transpose(flow: Flow, node: ir.Node) -> None:
    if (labels := flow.get(node)) is not None:
        flow.put(node, labels.transpose(permutation(node, labels.ndim)))


def _spread(flow: Flow, node: ir.Node) -> None:
    """Expand, Tile and ConstantOfShape. Their copies are units if the node is a seed."""
    shape, slot = flow.sizes.of(node.outputs[0]), len(node.inputs) - 1
    labels = flow.get(node) if slot else None
    skip = len(shape) - flow.sizes.of(node.inputs[slot])[0]
    if (node, RESULT) in flow.seeds:
        flow.fix(labels, f"{describe_node(node)} spreads them over other units")
        labels = flow.seed(node.outputs[0], flow.seeds[node, RESULT])
    elif labels is None:
        return
    elif node.op_type == "Tile":
        copies = [
            size // own if own > 1 else 1 for size, own in zip(shape, labels.shape, strict=True)
        ]
        flow.put(node, np.tile(labels, copies))
        return
    labels = labels.reshape((1,) * (len(shape) - labels.ndim) + labels.shape)
    flow.put(node, labels)
    flow.target(node, labels, slot, range(skip, len(shape)))


def _concat(flow: Flow, node: ir.Node) -> None:
    shapes = [list(flow.sizes.of(value)) for value in node.inputs]
    rank = len(shapes[0])
    axis = attribute(node, "axis") % rank
    parts = [flow.get(node, slot) for slot in range(len(shapes))]
    if not flow.sizes.static(node.outputs[0], axis):
        parts = [flow.mix(part, [axis], node) for part in parts]
    if all(part is None or part.shape[axis] == 1 for part in parts):
        operands = [(slot, part, tuple(shapes[slot])) for slot, part in enumerate(parts)]
        flow.put(node, flow.join(node, operands))
        return
    common = list(np.broadcast_shapes(*(_without(part, axis) for part in parts)))
    filled = []
    for part, shape in zip(parts, shapes, strict=True):
        common[axis] = shape[axis]
        filled.append(np.broadcast_to(FIXED if part is None else part, common))
    flow.put(node, np.concatenate(filled, axis))


def _without(labels: Labels, axis: int) -> tuple[int, ...]:
    return () if labels is None else (*labels.shape[:axis], 1, *labels.shape[axis + 1 :])


def _split(flow: Flow, node: ir.Node) -> None:
    axis, labels = attribute(node, "axis", 0), flow.get(node)
    known = all(flow.sizes.every(value) for value in node.outputs)
    if not known or not all(flow.sizes.static(value, axis) for value in node.outputs):
        labels = flow.mix(labels, [axis], node)
    if labels is None:
        return
    parts = [labels] * len(node.outputs)
    if labels.shape[axis] > 1:
        ends = np.cumsum([flow.sizes.of(value)[axis] for value in node.outputs])[:-1].tolist()
        parts = np.split(labels, ends, axis)
        flow.site("split", node, labels, axis % labels.ndim, detail=tuple(ends))
    for index, part in enumerate(parts):
        if part.size:
            flow.put(node, part, index)


def _slice(flow: Flow, node: ir.Node) -> None:
    sizes, labels = flow.sizes, flow.get(node)
    starts, ends = sizes.integers(node, "starts", 1), sizes.integers(node, "ends", 2)
    count = len(starts) if starts else sizes.of(node.inputs[1])[0]
    axes = sizes.integers(node, "axes", 3, range(count))
    steps = sizes.integers(node, "steps", 4, [1] * count)
    if axes is None or steps is None or 0 in sizes.of(node.outputs[0]):
        flow.stop(node)
        return
    for entry, (axis, step) in enumerate(zip(axes, steps, strict=True)):
        if labels is None or (size := labels.shape[axis]) == 1:
            continue
        axis %= labels.ndim
        if not (starts and ends and sizes.static(node.inputs[0], axis)):
            labels = flow.mix(labels, [axis], node)
            continue
        taken = range(size)[starts[entry] : ends[entry] : step]
        if step == 1:
            detail = (tuple(starts), tuple(ends), taken.start, taken.stop)
            flow.site("slice", node, labels, axis, entry=entry, detail=detail)
        elif 0 <= starts[entry] < step and len(taken) * step == size <= ends[entry]:
            # Interleaved parts stay in step if each run of `step` positions is cut as a whole.
            flow.ties.tie(labels, labels.take(np.arange(size) // step * step, axis))
        else:
            labels = flow.mix(labels, [axis], node)
            continue
        labels = labels.take(taken, axis)
    flow.put(node, labels)


def _gather(flow: Flow, node: ir.Node) -> None:
    axis, labels = attribute(node, "axis", 0), flow.get(node)
    indices, shape = flow.sizes.integers(node, "indices", 1), flow.sizes.of(node.inputs[1])
    if not indices or not flow.sizes.static(node.inputs[0], axis):
        labels = flow.mix(labels, [axis], node)
    if labels is None:
        return
    if labels.shape[axis] == 1:
        flow.put(node, labels.take(np.zeros((1,) * len(shape), int), axis))
        return
    axis %= labels.ndim
    picked = np.asarray(labels.take(np.reshape(indices, shape), axis))
    reason = f"{describe_node(node)} picks them by number"
    flow.pins.append(Pin(labels, axis, reason))
    flow.pins += [Pin(picked, axis + index, reason) for index in range(len(shape))]
    flow.put(node, picked)


def _gather_elements(flow: Flow, node: ir.Node) -> None:
    data, indices = node.inputs
    rank = len(flow.sizes.of(data))
    axis = attribute(node, "axis", 0) % rank
    if all(flow.sizes.same(data, indices, other) for other in range(rank) if other != axis):
        operands = [
            (slot, flow.mix(flow.get(node, slot), [axis], node), flow.sizes.of(indices))
            for slot in (0, 1)
        ]
        flow.put(node, flow.join(node, operands))


def _shape(flow: Flow, node: ir.Node) -> None:
    """A cut tensor goes on giving its old shape, so that every size computed from it holds."""
    if (labels := flow.get(node)) is None:
        return
    axes = range(labels.ndim)[attribute(node, "start") : attribute(node, "end")]
    read = flow.sizes.entries_read(node.outputs[0])
    for axis in varying(labels):
        if axis in axes and axes.index(axis) in read:
            flow.site("shape", node, labels, axis, entry=axes.index(axis), detail=len(axes))


RULES = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(("ConstantOfShape", "Expand", "Tile"), _spread),
    "Concat": _concat,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "Shape": _shape,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
}
