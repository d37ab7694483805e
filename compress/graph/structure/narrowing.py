"""Where only one position of a sequence is read in the end, compute only that position.

A text classifier reads only the first token of its last block. Moving that selection up the graph
saves most of the block's work, since only its keys and values are needed for every token.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.structure import size_arguments
from ndspark.compress.graph.structure.operators import LAYERS
from ndspark.compress.graph.structure.positions import (
    SLICE_TO_END,
    SequencePosition,
    needed_positions,
    selected_position,
)
from ndspark.compress.graph.structure.shapes import ProbedShapes, ShapesByTensor, shape_slice
from ndspark.ml.graph.editing.editor import GraphEditor
from ndspark.ml.graph.editing.ir_nodes import (
    constant_array,
    is_constant,
    is_used,
    producer_of,
    qualified_op,
)


class _Narrowed(NamedTuple):
    """The one position that a node will compute, and those that it will read, by input slot."""

    output: SequencePosition
    inputs: dict[int, SequencePosition]


_Plan = dict[ir.Node, _Narrowed]
_Selections = dict[ir.Node, SequencePosition]  # the Gather and Slice nodes that take one position


def narrow_sequences(model: ir.Model, shapes: ShapesByTensor) -> bool:
    """Move each selection of one position, such as the first token, up the graph, in place.

    The outputs stay the same. Tensors keep their names and ranks, but get a length of 1 on that
    axis. Return whether anything changed, in which case `shapes` no longer holds.
    """
    probed = ProbedShapes(model, shapes)
    selections = {}
    for node in model.graph:
        if position := selected_position(node, probed):
            selections[node] = position
    excluded: set[ir.Node] = set()
    while True:
        plan = _keep_useful(_plan_all_possible(model.graph, probed, selections, excluded), probed)
        unsliceable = _find_unsliceable(plan, probed)
        if not unsliceable:
            break
        excluded |= unsliceable
    if plan:
        _apply_plan(GraphEditor(model), plan, selections, probed)
    return bool(plan)


def _plan_all_possible(
    graph: ir.Graph, shapes: ProbedShapes, selections: _Selections, excluded: set[ir.Node]
) -> _Plan:
    """Return the nodes whose readers all need the same single position, the last node first."""
    plan: _Plan = {}
    needed = {(node, 0): position for node, position in selections.items()}  # by node and slot
    for node in reversed(graph):
        if node in selections or node in excluded or not shapes.are_known_for(node):
            continue
        outputs = [value for value in node.outputs if is_used(value)]
        if any(value.is_graph_output() for value in outputs):
            continue
        if node.op_type != "Split" and outputs != [node.outputs[0]]:
            continue
        # None stands for a reader that needs the whole sequence. A Shape node can be corrected.
        positions = {
            needed.get((reader, slot))
            for value in outputs
            for reader, slot in value.uses()
            if not _is_correctable_shape(reader, graph, shapes)
        }
        position = positions.pop() if len(positions) == 1 else None
        if position is not None and (inputs := needed_positions(node, position, shapes)):
            plan[node] = _Narrowed(position, inputs)
            needed.update({(node, slot): input_position for slot, input_position in inputs.items()})
    return plan


def _is_correctable_shape(node: ir.Node, graph: ir.Graph, shapes: ProbedShapes) -> bool:
    return qualified_op(node) == "Shape" and node.graph is graph and shapes.are_known_for(node)


def _keep_useful(possible: _Plan, shapes: ProbedShapes) -> _Plan:
    """Drop the nodes above the first costly one, where nothing is saved. Return the rest in order.

    A node whose sequence is merged with other axes stays, because its output cannot be sliced.
    """
    plan: _Plan = {}
    for node, narrowed in reversed(possible.items()):
        is_costly = node.op_type in LAYERS or node.op_type.endswith("Attention")
        reads_narrowed = any(producer_of(node.inputs[slot]) in plan for slot in narrowed.inputs)
        if is_costly or reads_narrowed or not narrowed.output.fills_axis(node.outputs[0], shapes):
            plan[node] = narrowed
    return plan


def _find_unsliceable(plan: _Plan, shapes: ProbedShapes) -> set[ir.Node]:
    """Return the nodes that would have to slice a sequence that is merged with other axes."""
    unsliceable = set()
    for node, narrowed in plan.items():
        for slot, position in narrowed.inputs.items():
            producer = producer_of(node.inputs[slot])
            needs_slice = producer not in plan or producer in unsliceable
            if needs_slice and not position.fills_axis(node.inputs[slot], shapes):
                unsliceable.add(node)
    return unsliceable


def _apply_plan(
    editor: GraphEditor, plan: _Plan, selections: _Selections, shapes: ProbedShapes
) -> None:
    # This is looked up before any edit, because the probes know nothing of new tensors.
    length_readers = _find_length_readers(plan, shapes)
    for node, position in selections.items():
        if producer_of(node.inputs[0]) in plan:
            _select_index_zero(editor, node, position, shapes)

    slices: dict[tuple[ir.Value, SequencePosition], str] = {}
    # For each narrowed node, a tensor and an axis of it that still has the sequence's full length.
    full_axes: dict[ir.Node, tuple[ir.Value, int]] = {}
    for node, narrowed in plan.items():
        for slot, position in narrowed.inputs.items():
            value = node.inputs[slot]
            assert value is not None
            producer = value.producer()
            if producer is not None and producer in plan:
                full_axes[node] = full_axes[producer]
                continue
            if (value, position) not in slices:
                slices[value, position] = _add_slice(editor, node, value, position)
            editor.set_input(node, slot, slices[value, position])
            full_axes[node] = (value, position.axis)
        if node.op_type == "Reshape":
            _narrow_reshape(editor, node, narrowed.output, shapes)

    for shape_node, narrowed_node, is_sequence in length_readers:
        _restore_length(editor, shape_node, is_sequence, full_axes[narrowed_node])
    editor.finish()


def _find_length_readers(
    plan: _Plan, shapes: ProbedShapes
) -> list[tuple[ir.Node, ir.Node, list[bool]]]:
    """Return each Shape node through which the graph reads the length of a narrowed sequence.

    With it come the narrowed node, and for each entry of the shape whether it is that length.
    """
    readers = []
    for node, narrowed in plan.items():
        for value in node.outputs:
            for reader in value.consumers():
                if qualified_op(reader) != "Shape":
                    continue
                axes = range(shapes.rank(value))[shape_slice(reader)]
                is_sequence = [axis == narrowed.output.axis for axis in axes]
                if any(is_sequence[entry] for entry in shapes.entries_read(reader.outputs[0])):
                    readers.append((reader, node, is_sequence))
    return readers


def _restore_length(
    editor: GraphEditor, node: ir.Node, is_sequence: list[bool], full_axis: tuple[ir.Value, int]
) -> None:
    """Make a Shape node give what it did before, by multiplying the sequence's length back in."""
    editor.move_before(node)
    one = editor.add_integers([1])
    length = size_arguments.add_axis_length(editor, node, *full_axis)
    shape = size_arguments.add_shape_copy(editor, node)
    factors = [length if entry_is_sequence else one for entry_is_sequence in is_sequence]
    editor.replace_operation(node, "Mul", [shape, editor.add_node("Concat", factors, axis=0)])


def _add_slice(
    editor: GraphEditor, before: ir.Node, value: ir.Value, position: SequencePosition
) -> str:
    """Add a Slice that takes one position of a tensor, and return the name of its output."""
    editor.move_before(before)
    output = editor.add_node("Slice", [value])
    node = editor.node(output)
    end = SLICE_TO_END if position.at == -1 else position.at + 1
    size_arguments.set_slice_bounds(editor, node, [position.at], [end])
    since = size_arguments.SLICE_INPUTS_SINCE
    size_arguments.set_integers(editor, node, "axes", 3, [position.axis], input_since=since)
    return output


def _select_index_zero(
    editor: GraphEditor, node: ir.Node, position: SequencePosition, shapes: ProbedShapes
) -> None:
    """Make a Gather or Slice take index 0, since its input now holds only the wanted position."""
    if position.at == 0:
        return
    editor.move_before(node)
    if node.op_type == "Gather":
        editor.set_input(node, 1, editor.add_integers(np.zeros(shapes.of(node.inputs[1]))))
        return
    starts = shapes.integers(node, "starts", 1)
    ends = shapes.integers(node, "ends", 2)
    rank = shapes.rank(node.inputs[0])
    axes = [axis % rank for axis in shapes.integers(node, "axes", 3, range(len(starts)))]
    entry = axes.index(position.axis)
    starts[entry] = 0
    ends[entry] = 1
    size_arguments.set_slice_bounds(editor, node, starts, ends)


def _narrow_reshape(
    editor: GraphEditor, node: ir.Node, position: SequencePosition, shapes: ProbedShapes
) -> None:
    """Give a Reshape the target shape that suits a sequence of length 1."""

    def set_to_one(sizes: ir.Value | None, one_hot: np.ndarray) -> str:
        if one_hot.all():
            return editor.add_integers(one_hot)
        if is_constant(sizes):
            return editor.add_integers(np.where(one_hot, 1, constant_array(sizes)))
        other_sizes = editor.add_node("Mul", [sizes, editor.add_integers(1 - one_hot)])
        return editor.add_node("Add", [other_sizes, editor.add_integers(one_hot)])

    editor.move_before(node)
    if position.fills_axis(node.outputs[0], shapes):
        piece_lengths = shapes.piece_lengths(node.inputs[1])
        size_arguments.change_size(editor, node, 1, position.axis, piece_lengths, set_to_one)
    else:
        shape = list(shapes.of(node.outputs[0]))
        shape[position.axis] = -1
        editor.set_input(node, 1, editor.add_integers(shape))
