"""Work out which position of its inputs a node needs in order to give one position of its output.

A position is one index along a sequence, such as the first token. `narrowing` uses this to move
the selection of that position up the graph.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.structure.operators import (
    ELEMENTWISE,
    MIXING,
    NORMS,
    RESHAPES,
    InputAxis,
    aligned_input_axes,
    mixed_axes,
    permutation,
)
from ndspark.compress.graph.structure.shapes import ProbedShapes
from ndspark.ml.graph.editing.ir_nodes import attribute, optional_input, qualified_op

SLICE_TO_END = 2**31 - 1  # As the end of a Slice, this lies beyond any length.

# With only these attributes, attention treats a query the same wherever it is in the sequence.
_POSITION_FREE_ATTRIBUTES = {
    "q_num_heads",
    "kv_num_heads",
    "num_heads",
    "scale",
    "softcap",
    "softmax_precision",
}


class SequencePosition(NamedTuple):
    """One index of a sequence that lies along an axis of a tensor.

    A reshape may have merged the sequence with other axes, as in `(batch * tokens, width)`.
    """

    axis: int
    at: int  # the index, which may count from the end
    lengths: tuple[int, ...]  # the sequence's length in each probe
    outer_sizes: tuple[int, ...]  # in each probe, the size of what is merged in before the sequence

    def fills_axis(self, value: ir.Value | None, shapes: ProbedShapes) -> bool:
        """Say whether the sequence has the tensor's axis to itself."""
        return self.lengths == shapes.lengths(value, self.axis)


def selected_position(node: ir.Node, shapes: ProbedShapes) -> SequencePosition | None:
    """Return the position that a Gather or Slice takes, if it takes a single, constant one."""
    if qualified_op(node) not in ("Gather", "Slice") or not shapes.are_known_for(node):
        return None
    rank = shapes.rank(node.inputs[0])
    for axis, index in _single_indices(node, shapes):
        lengths = shapes.lengths(node.inputs[0], axis)
        if rank > 1 and max(lengths) > 1:
            return SequencePosition(axis % rank, index, lengths, (1,) * len(lengths))
    return None


def _single_indices(node: ir.Node, shapes: ProbedShapes) -> list[tuple[int, int]]:
    """Return each axis on which a Gather or Slice takes exactly one index, with that index."""
    if node.op_type == "Gather":
        indices = shapes.integers(node, "indices", 1) or []
        return [(attribute(node, "axis", 0), indices[0])] if len(indices) == 1 else []
    starts = shapes.integers(node, "starts", 1) or []
    ends = shapes.integers(node, "ends", 2) or []
    axes = shapes.integers(node, "axes", 3, range(len(starts))) or []
    steps = shapes.integers(node, "steps", 4, [1] * len(starts)) or []
    single = []
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=False):
        takes_one = end >= SLICE_TO_END if start == -1 else end == start + 1
        if step == 1 and takes_one:
            single.append((axis, start))
    return single


def needed_positions(
    node: ir.Node, position: SequencePosition, shapes: ProbedShapes
) -> dict[int, SequencePosition]:
    """Return, by slot, the position that is needed of each input that holds the sequence.

    Return nothing if this position of the output may depend on other positions too.
    """
    if qualified_op(node) in RESHAPES:
        return _position_before_reshape(node, position, shapes)
    lengths = shapes.lengths(node.outputs[0], position.axis)
    input_axes = _sequence_input_axes(node, position.axis, shapes)
    if any(shapes.lengths(node.inputs[slot], axis) != lengths for slot, axis in input_axes):
        return {}
    return {slot: position._replace(axis=axis) for slot, axis in input_axes}


def _sequence_input_axes(node: ir.Node, axis: int, shapes: ProbedShapes) -> list[InputAxis]:
    """Return the input axes that map one to one onto an output axis, or nothing if it is mixed."""
    op = qualified_op(node)
    rank = shapes.rank(node.outputs[0])
    aligned = aligned_input_axes(node, axis, shapes)
    if op in ELEMENTWISE:
        return aligned
    if op in MIXING:
        input_axis = _unmixed_input_axis(node, axis, shapes)
        if input_axis is None:
            return []
        return aligned if op in NORMS else [(0, input_axis)]
    if op == "Transpose":
        return [(0, permutation(node, rank)[axis])]
    if op == "MatMul" and axis < rank - 1 and min(map(shapes.rank, node.inputs)) > 1:
        # Both operands have the batch axes, but only the first has the rows.
        is_batch_axis = axis < rank - 2
        return [(slot, input_axis) for slot, input_axis in aligned if slot == 0 or is_batch_axis]
    if op == "Gemm" and axis == 0 and not attribute(node, "transA"):
        return [(slot, input_axis) for slot, input_axis in aligned if slot != 1]
    if op in ("Concat", "Split") and attribute(node, "axis", 0) % rank != axis:
        return aligned if op == "Concat" else [(0, axis)]
    if op == "Slice":
        count = len(attribute(node, "starts", ())) or shapes.of(node.inputs[1])[0]
        sliced_axes = shapes.integers(node, "axes", 3, range(count))
        if sliced_axes and all(sliced % rank != axis for sliced in sliced_axes):
            return [(0, axis)]
    if op == "RotaryEmbedding" and axis == rank - 2:
        # Tokens are on axis 1 of the position ids or, without those, of the cosines and sines.
        slots = [3] if optional_input(node, 3) else [1, 2]
        return [(0, axis), *((slot, 1) for slot in slots)]
    if op in ("Attention", "com.microsoft.MultiHeadAttention") and axis == rank - 2:
        return _query_axes(node, axis, aligned)
    return []


def _unmixed_input_axis(node: ir.Node, axis: int, shapes: ProbedShapes) -> int | None:
    """Return the input axis behind an output axis of a MIXING operator, or None if it is mixed."""
    mixed = mixed_axes(node, shapes)
    rank = shapes.rank(node.outputs[0])
    input_axes = list(range(shapes.rank(node.inputs[0])))
    if len(input_axes) != rank:  # A reduction has dropped its axes.
        input_axes = [input_axis for input_axis in input_axes if input_axis not in mixed]
    if len(input_axes) != rank or input_axes[axis] in mixed:
        return None
    return input_axes[axis]


def _query_axes(node: ir.Node, axis: int, aligned: list[InputAxis]) -> list[InputAxis]:
    """Return the axes of attention's queries and mask, if one query can be computed alone.

    It cannot where its place in the sequence matters, as with causal attention or a cache.
    """
    if any(attribute(node, name) for name in node.attributes.keys() - _POSITION_FREE_ATTRIBUTES):
        return []
    is_onnxruntimes = bool(node.domain)
    mask_slot = 5 if is_onnxruntimes else 3
    has_cache = any(node.inputs[mask_slot + 1 :])
    has_padding_mask = is_onnxruntimes and optional_input(node, 4) is not None
    keys_are_packed_with_queries = optional_input(node, 1) is None
    if has_cache or has_padding_mask or keys_are_packed_with_queries:
        return []
    return [(0, axis), *((slot, mask_axis) for slot, mask_axis in aligned if slot == mask_slot)]


def _position_before_reshape(
    node: ir.Node, position: SequencePosition, shapes: ProbedShapes
) -> dict[int, SequencePosition]:
    """Find the input axis of a reshape that holds the whole sequence, by counting elements."""

    def size_of_first_axes(value: ir.Value | None, count: int) -> np.ndarray:
        return np.array([math.prod(shape[:count]) for shape in shapes.in_each_probe(value)])

    source, result = node.inputs[0], node.outputs[0]
    if node.op_type == "Squeeze" and not shapes.integers(node, "axes", 1):
        return {}  # It would also remove the sequence's axis, once that has length 1.
    if not position.fills_axis(result, shapes):
        # The new length of a merged axis can only be given as -1, so the others must be fixed.
        other_axes = [axis for axis in range(shapes.rank(result)) if axis != position.axis]
        if not all(shapes.is_static(result, axis) for axis in other_axes):
            return {}
    # Each of these is a product of the sizes up to some point, with an entry for each probe.
    before_sequence = size_of_first_axes(result, position.axis) * position.outer_sizes
    through_sequence = before_sequence * position.lengths
    for axis in range(shapes.rank(source)):
        before_axis = size_of_first_axes(source, axis)
        through_axis = size_of_first_axes(source, axis + 1)
        if not through_axis.all():
            continue  # The tensor is empty in some probe.
        starts_inside = not (before_sequence % before_axis).any()
        if starts_inside and not (through_axis % through_sequence).any():
            outer_sizes = tuple((before_sequence // before_axis).tolist())
            return {0: position._replace(axis=axis, outer_sizes=outer_sizes)}
    return {}
