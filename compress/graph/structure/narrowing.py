"""Where only one position of a sequence is read in the end, compute only that one."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.structure.operators import LAYERS
from ndspark.compress.graph.structure.positions import LAST, Position, needs, selection
from ndspark.compress.graph.structure.size_arguments import (
    SLICE_INPUTS_SINCE,
    add_axis_length,
    change_size,
    set_integers,
    set_slice_bounds,
)
from ndspark.compress.graph.structure.sizes import Shapes, Sizes
from ndspark.ml.graph.editing.editor import GraphEditor, ValueRef
from ndspark.ml.graph.editing.ir_nodes import attribute, constant_array, is_constant, qualified_op

Plan = dict[ir.Node, tuple[Position, dict[int, Position]]]  # the result's position, the inputs'


def narrow_sequences(model: ir.Model, shapes: Shapes) -> bool:
    """Move each selection of one position, such as the first token, up the graph, in place.

    Outputs stay the same. Tensors keep their names and ranks, with a length of 1 on that axis.
    Return whether anything changed, in which case `shapes` no longer holds.
    """
    sizes = Sizes(model, shapes)
    picks = {node: found for node in model.graph if (found := selection(node, sizes))}
    barred: set[ir.Node] = set()
    while True:
        plan = _useful(_possible(model.graph, sizes, picks, barred), sizes)
        if not (stuck := _stuck(plan, sizes)):
            break
        barred |= stuck
    if plan:
        _apply(GraphEditor(model), plan, picks, sizes)
    return bool(plan)


def _possible(
    graph: ir.Graph, sizes: Sizes, picks: dict[ir.Node, Position], barred: set[ir.Node]
) -> Plan:
    """Return the nodes of whose results all users need the same position, last node first."""
    plan: Plan = {}
    asked = {(node, 0): position for node, position in picks.items()}
    for node in reversed(graph):
        if node in picks or node in barred or not sizes.cover(node):
            continue
        used = [value for value in node.outputs if value.uses() or value.is_graph_output()]
        if any(value.is_graph_output() for value in used) or (
            node.op_type != "Split" and used != [node.outputs[0]]
        ):
            continue
        wanted = {
            asked.get((user, slot))
            for value in used
            for user, slot in value.uses()
            if qualified_op(user) != "Shape" or user.graph is not graph or not sizes.cover(user)
        }
        position = wanted.pop() if len(wanted) == 1 else None
        if position is not None and (inputs := needs(node, position, sizes)):
            plan[node] = position, inputs
            asked.update({(node, slot): one for slot, one in inputs.items()})
    return plan


def _useful(possible: Plan, sizes: Sizes) -> Plan:
    """Keep, first node first, the products and what follows them."""
    plan: Plan = {}
    for node, (position, inputs) in reversed(possible.items()):
        product = node.op_type in LAYERS or node.op_type.endswith("Attention")
        follows = any(_maker(node, slot) in plan for slot in inputs)
        if product or follows or not position.alone(node.outputs[0], sizes):
            plan[node] = position, inputs
    return plan


def _stuck(plan: Plan, sizes: Sizes) -> set[ir.Node]:
    """Return the nodes that would have to slice a sequence that is merged with other axes."""
    stuck = set()
    for node, (_, inputs) in plan.items():
        for slot, position in inputs.items():
            maker = _maker(node, slot)
            if not position.alone(node.inputs[slot], sizes) and (
                maker not in plan or maker in stuck
            ):
                stuck.add(node)
    return stuck


def _maker(node: ir.Node, slot: int) -> ir.Node | None:
    value = node.inputs[slot]
    return None if value is None else value.producer()


def _apply(editor: GraphEditor, plan: Plan, picks: dict[ir.Node, Position], sizes: Sizes) -> None:
    wholes: dict[ir.Node | None, tuple[ir.Value, int]] = {}  # where the full length can be read
    slices: dict[tuple[ir.Value, Position], ValueRef] = {}
    # Sizes are read before the first edit, as the probes know nothing of new tensors.
    askers = [
        (user, node, sizes.entries_read(user.outputs[0]), len(sizes.of(value)))
        for node in plan
        for value in node.outputs
        for user in value.consumers()
        if qualified_op(user) == "Shape"
    ]
    for node, position in picks.items():
        if _maker(node, 0) in plan:
            _take_first(editor, node, position, sizes)
    for node, (position, inputs) in plan.items():
        for slot, needed in inputs.items():
            if (value := node.inputs[slot]) is None or value.producer() in plan:
                wholes[node] = wholes[_maker(node, slot)]
                continue
            if (value, needed) not in slices:
                slices[value, needed] = _slice(editor, node, value, needed)
            editor.set_input(node, slot, slices[value, needed])
            wholes[node] = value, needed.axis
        if node.op_type == "Reshape":
            _reshape(editor, node, position, sizes)
    for user, node, read, rank in askers:
        axes = range(rank)[attribute(user, "start") : attribute(user, "end")]
        if plan[node][0].axis in (axes[entry] for entry in read):
            editor.move_before(user)
            one = editor.add_integers([1])
            length = add_axis_length(editor, user, *wholes[node])
            factors = [length if axis == plan[node][0].axis else one for axis in axes]
            shape = editor.add_node("Shape", user.inputs, **dict[str, Any](user.attributes))
            editor.replace_operation(
                user, "Mul", [shape, editor.add_node("Concat", factors, axis=0)]
            )
    editor.finish()


def _slice(editor: GraphEditor, before: ir.Node, value: ir.Value, position: Position) -> ValueRef:
    editor.move_before(before)
    result = editor.add_node("Slice", [value])
    node = editor.node(result)
    set_slice_bounds(editor, node, [position.at], [position.at + 1 or LAST])
    set_integers(editor, node, "axes", 3, [position.axis], input_since=SLICE_INPUTS_SINCE)
    return result


def _take_first(editor: GraphEditor, node: ir.Node, position: Position, sizes: Sizes) -> None:
    if position.at == 0:
        return
    editor.move_before(node)
    if node.op_type == "Gather":
        editor.set_input(node, 1, editor.add_integers(np.zeros(sizes.of(node.inputs[1]))))
        return
    starts, ends = sizes.integers(node, "starts", 1), sizes.integers(node, "ends", 2)
    rank = len(sizes.of(node.inputs[0]))
    axes = [axis % rank for axis in sizes.integers(node, "axes", 3, range(len(starts)))]
    entry = axes.index(position.axis)
    starts[entry], ends[entry] = 0, 1
    set_slice_bounds(editor, node, starts, ends)


def _reshape(editor: GraphEditor, node: ir.Node, position: Position, sizes: Sizes) -> None:
    def to_one(part: ir.Value | None, chosen: np.ndarray) -> ValueRef:
        if chosen.all() or is_constant(part):
            return editor.add_integers(
                chosen if chosen.all() else np.where(chosen, 1, constant_array(part))
            )
        others = editor.add_node("Mul", [part, editor.add_integers(1 - chosen)])
        return editor.add_node("Add", [others, editor.add_integers(chosen)])

    editor.move_before(node)
    if position.alone(node.outputs[0], sizes):
        change_size(editor, node, 1, position.axis, sizes.parts(node.inputs[1]), to_one)
    else:
        shape = list(sizes.of(node.outputs[0]))
        shape[position.axis] = -1
        editor.set_input(node, 1, editor.add_integers(shape))
