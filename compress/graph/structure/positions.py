"""Which position of its inputs a node needs, to give one position of its result."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.structure.operators import (
    ELEMENTWISE,
    MIXERS,
    NORMS,
    RESHAPES,
    aligned,
    mixed_axes,
    permutation,
)
from ndspark.compress.graph.structure.sizes import Shape, Sizes
from ndspark.ml.graph.editing.ir_nodes import attribute, optional_input, qualified_op

LAST = 2**31 - 1  # as the end of a slice: beyond any length
_UNORDERED = {"q_num_heads", "kv_num_heads", "num_heads", "scale", "softcap", "softmax_precision"}


class Position(NamedTuple):
    """One index of a sequence that lies along `axis`. Sizes are given for each probe.

    A reshape may have merged the sequence with other axes: `outer` is the size of those before.
    """

    axis: int
    at: int
    length: Shape
    outer: Shape

    def alone(self, value: ir.Value | None, sizes: Sizes) -> bool:
        return self.length == _lengths(value, self.axis, sizes)


def selection(node: ir.Node, sizes: Sizes) -> Position | None:
    """Return the position that a Gather or Slice takes, if that is a single, constant one."""
    if qualified_op(node) not in ("Gather", "Slice") or not sizes.cover(node):
        return None
    rank, picks = len(sizes.of(node.inputs[0])), []
    if node.op_type == "Gather":
        if len(indices := sizes.integers(node, "indices", 1) or []) == 1:
            picks = [(attribute(node, "axis", 0), indices[0])]
    elif starts := sizes.integers(node, "starts", 1):
        ends = sizes.integers(node, "ends", 2) or []
        axes = sizes.integers(node, "axes", 3, range(len(starts))) or []
        steps = sizes.integers(node, "steps", 4, [1] * len(starts)) or []
        picks = [
            (axis, start)
            for axis, start, end, step in zip(axes, starts, ends, steps, strict=False)
            if step == 1 and (end >= LAST if start == -1 else end == start + 1)
        ]
    for axis, index in picks:
        length = _lengths(node.inputs[0], axis, sizes)
        if rank > 1 and max(length) > 1:
            return Position(axis % rank, index, length, (1,) * len(length))
    return None


def needs(node: ir.Node, position: Position, sizes: Sizes) -> dict[int, Position]:
    """Return the position needed of each input that has the sequence, or nothing if it mixes."""
    if qualified_op(node) in RESHAPES:
        return _reshaped(node, position, sizes)
    whole = _lengths(node.outputs[0], position.axis, sizes)
    steps = _steps(node, position.axis, sizes)
    if any(_lengths(node.inputs[slot], axis, sizes) != whole for slot, axis in steps):
        return {}
    return {slot: position._replace(axis=axis) for slot, axis in steps}


def _lengths(value: ir.Value | None, axis: int, sizes: Sizes) -> Shape:
    return tuple(shape[axis] for shape in sizes.every(value))


def _steps(node: ir.Node, axis: int, sizes: Sizes) -> list[tuple[int, int]]:
    kind, rank = qualified_op(node), len(sizes.of(node.outputs[0]))
    under = aligned(node, axis, sizes)
    if kind in ELEMENTWISE:
        return under
    if kind in MIXERS:
        mixed, before = mixed_axes(node, sizes), len(sizes.of(node.inputs[0]))
        kept = [old for old in range(before) if before == rank or old not in mixed]
        if len(kept) != rank or kept[axis] in mixed:
            return []
        return under if kind in NORMS else [(0, kept[axis])]
    if kind == "Transpose":
        return [(0, permutation(node, rank)[axis])]
    if kind == "MatMul" and axis < rank - 1 and all(len(sizes.of(one)) > 1 for one in node.inputs):
        return [(slot, own) for slot, own in under if slot == 0 or axis < rank - 2]
    if kind == "Gemm" and axis == 0 and not attribute(node, "transA"):
        return [(slot, own) for slot, own in under if slot != 1]
    if kind in ("Concat", "Split") and attribute(node, "axis", 0) % rank != axis:
        return under if kind == "Concat" else [(0, axis)]
    if kind == "Slice":
        count = len(attribute(node, "starts", ())) or sizes.of(node.inputs[1])[0]
        axes = sizes.integers(node, "axes", 3, range(count))
        return [(0, axis)] if axes and axis not in [one % rank for one in axes] else []
    if kind == "RotaryEmbedding" and axis == rank - 2:
        return [(0, axis), *((slot, 1) for slot in ((3,) if optional_input(node, 3) else (1, 2)))]
    if kind in ("Attention", "com.microsoft.MultiHeadAttention") and axis == rank - 2:
        return _queries(node, axis, under)
    return []


def _queries(node: ir.Node, axis: int, under: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """A query can be asked alone, unless its place counts, as under a causal mask."""
    if any(attribute(node, name) for name in node.attributes.keys() - _UNORDERED):
        return []
    mask, padding = (5, 4) if node.domain else (3, None)
    if (
        any(node.inputs[mask + 1 :])
        or (padding and optional_input(node, padding))
        or not optional_input(node, 1)
    ):
        return []
    return [(0, axis), *((slot, own) for slot, own in under if slot == mask)]


def _reshaped(node: ir.Node, position: Position, sizes: Sizes) -> dict[int, Position]:
    def elements(value: ir.Value | None, end: int) -> np.ndarray:
        return np.array([math.prod(shape[:end]) for shape in sizes.every(value)])

    source, result = node.inputs[0], node.outputs[0]
    if node.op_type == "Squeeze" and not sizes.integers(node, "axes", 1):
        return {}
    others = (axis for axis in range(len(sizes.of(result))) if axis != position.axis)
    if not position.alone(result, sizes) and not all(sizes.static(result, one) for one in others):
        return {}  # a merged axis can only be given as -1, so the others must be numbers
    start = elements(result, position.axis) * position.outer
    for axis in range(len(sizes.of(source))):
        before, after = elements(source, axis), elements(source, axis + 1)
        if (
            after.all()
            and not (start % before).any()
            and not (after % (start * position.length)).any()
        ):
            return {0: position._replace(axis=axis, outer=tuple((start // before).tolist()))}
    return {}
