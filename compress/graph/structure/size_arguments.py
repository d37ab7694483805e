"""Rewrite the sizes and bounds that nodes take as arguments, in whichever form the opset has them.

Each function adds its nodes and constants just before the node that it changes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ndspark.ml.graph.editing.editor import GraphEditor, ValueRef
from ndspark.ml.graph.editing.ir_nodes import producer_of, qualified_op

SLICE_INPUTS_SINCE = 10  # the opset from which Slice takes its bounds as inputs

# Gets a list of sizes and a vector with a 1 at the entry to change, and returns the changed list.
SizeChange = Callable[[ir.Value | None, np.ndarray], ValueRef]


def set_integers(
    editor: GraphEditor, node: ir.Node, name: str, slot: int, values: list[int], *, input_since: int
) -> None:
    """Set an argument that is the input `slot` from opset `input_since`, or else an attribute."""
    if editor.opset >= input_since:
        editor.move_before(node)
        editor.set_input(node, slot, editor.add_integers(values))
    else:
        node.attributes[name] = ir.AttrInt64s(name, values)


def set_slice_bounds(
    editor: GraphEditor, node: ir.Node, starts: list[int], ends: list[int]
) -> None:
    """Give a Slice new starts and ends."""
    set_integers(editor, node, "starts", 1, starts, input_since=SLICE_INPUTS_SINCE)
    set_integers(editor, node, "ends", 2, ends, input_since=SLICE_INPUTS_SINCE)
    # The axes and steps must have the type of the new bounds.
    for slot, value in enumerate(node.inputs[3:], 3):
        if value is not None and value.dtype != ir.DataType.INT64:
            editor.set_input(node, slot, editor.add_node("Cast", [value], to=ir.DataType.INT64))


def change_size(
    editor: GraphEditor,
    node: ir.Node,
    slot: int,
    entry: int,
    piece_lengths: Sequence[int],
    change: SizeChange,
) -> None:
    """Change one entry of the list of sizes that a node reads as its input `slot`.

    Exporters often concatenate such a list from pieces, whose lengths are `piece_lengths`. Then
    `change` is applied only to the piece that holds the entry, which is often a plain constant.
    """
    editor.move_before(node)
    sizes = node.inputs[slot]
    one_hot = (np.arange(sum(piece_lengths)) == entry).astype(np.int64)
    concat = producer_of(sizes)
    if not concat or qualified_op(concat) != "Concat" or len(concat.inputs) != len(piece_lengths):
        editor.set_input(node, slot, change(sizes, one_hot))
        return
    piece_one_hots = np.split(one_hot, np.cumsum(piece_lengths)[:-1])
    pieces = [
        change(piece, piece_one_hot) if piece_one_hot.any() else piece
        for piece, piece_one_hot in zip(concat.inputs, piece_one_hots, strict=True)
    ]
    editor.set_input(node, slot, editor.add_node("Concat", pieces, axis=0))


def add_axis_length(editor: GraphEditor, before: ir.Node, value: ir.Value, axis: int) -> str:
    """Add nodes that give the length of a tensor's axis, as a list with one entry."""
    editor.move_before(before)
    shape = editor.add_node("Shape", [value])
    return editor.add_node("Gather", [shape, editor.add_integers([axis])])


def add_shape_copy(editor: GraphEditor, shape_node: ir.Node) -> str:
    """Add a copy of a Shape node, so that the node itself can become a correction of its result."""
    editor.move_before(shape_node)
    attributes: dict[str, Any] = dict(shape_node.attributes)
    return editor.add_node("Shape", shape_node.inputs, **attributes)
