"""Trace an axis that no layer writes back to the constants or copying nodes that it comes from.

A position bias, for example, has an axis of heads that must shrink when heads are cut. Labels can
be started, or *seeded*, at the table that the bias is gathered from. This module only proposes
seeds. The next pass forward through the graph decides what can really be cut.
"""

import onnx_ir as ir

from ndspark.compress.graph.structure.flow import OUTPUT_SLOT, Seeds
from ndspark.compress.graph.structure.operators import (
    ELEMENTWISE,
    RESHAPES,
    InputAxis,
    aligned_input_axes,
    permutation,
)
from ndspark.compress.graph.structure.shapes import ProbedShapes
from ndspark.ml.graph.editing.ir_nodes import attribute, is_constant, qualified_op

TensorAxis = tuple[ir.Value, int]


def find_seeds(axes: list[TensorAxis], shapes: ProbedShapes) -> Seeds:
    """Return the seeds that would label these axes, for each axis that seeds alone can label."""
    seeds: Seeds = {}
    traceable: dict[TensorAxis, bool] = {}
    for start in axes:
        seeds.update(_trace(start, shapes, traceable))
    return seeds


def _trace(start: TensorAxis, shapes: ProbedShapes, traceable: dict[TensorAxis, bool]) -> Seeds:
    """Return the new seeds that one axis needs, or none if some path from it reaches no seed.

    `traceable` holds the outcome for each axis that earlier calls visited, and is added to.
    """
    seeds: Seeds = {}
    pending = [start]
    visited: set[TensorAxis] = set()
    succeeded = True
    while pending and succeeded:
        value, axis = pending.pop()
        if (value, axis) in visited or (value, axis) in traceable:
            succeeded = traceable.get((value, axis), True)
            continue
        visited.add((value, axis))
        node = value.producer()
        if node is None or not shapes.are_known_for(node):
            succeeded = False
            break
        origins = _axis_origins(node, axis, shapes)
        succeeded = bool(origins)
        for slot, origin_axis in origins:
            if slot == OUTPUT_SLOT or is_constant(node.inputs[slot]):
                seeds[node, slot] = origin_axis
            elif (source := node.inputs[slot]) is not None:
                pending.append((source, origin_axis))
    traceable.update(dict.fromkeys(visited, succeeded))
    return seeds if succeeded else {}


def _axis_origins(node: ir.Node, axis: int, shapes: ProbedShapes) -> list[InputAxis]:
    """Return the input axes that an output axis comes from, or nothing if that is unknown.

    The slot is OUTPUT_SLOT if the node itself creates the axis, by making copies.
    """
    op = qualified_op(node)
    rank = shapes.rank(node.outputs[0])
    aligned = aligned_input_axes(node, axis, shapes)
    aligned_in_data = [(slot, input_axis) for slot, input_axis in aligned if slot == 0]
    if op in ELEMENTWISE or (op == "Concat" and attribute(node, "axis") % rank != axis):
        return aligned
    if op == "ConstantOfShape":
        return [(OUTPUT_SLOT, axis)]
    if op in ("Expand", "Tile"):
        return aligned_in_data or [(OUTPUT_SLOT, axis)]
    if op in ("CastLike", "Pad", "Resize", "Slice"):
        return aligned_in_data
    if op == "Transpose":
        return [(0, permutation(node, rank)[axis])]
    if op == "Gather":
        return _gather_origins(node, axis, shapes)
    if op in RESHAPES:
        return _reshape_origins(node, axis, shapes)
    return []


def _gather_origins(node: ir.Node, axis: int, shapes: ProbedShapes) -> list[InputAxis]:
    """A Gather's output has the axes of its data, with those of the indices in place of one."""
    data, indices = node.inputs
    gathered_axis = attribute(node, "axis", 0) % shapes.rank(data)
    if axis < gathered_axis:
        return [(0, axis)]
    if axis >= gathered_axis + shapes.rank(indices):
        return [(0, axis - shapes.rank(indices) + 1)]
    return []


def _reshape_origins(node: ir.Node, axis: int, shapes: ProbedShapes) -> list[InputAxis]:
    """Of the input axes that are merged into an output axis, guess at the last of a fixed size."""
    source = node.inputs[0]
    for input_axes, output_axes in shapes.reshape_groups(node):
        if axis in output_axes:
            for input_axis in reversed(input_axes):
                if shapes.is_static(source, input_axis) and shapes.of(source)[input_axis] > 1:
                    return [(0, input_axis)]
    return []
