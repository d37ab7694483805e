"""Trace an axis that no layer writes, such as a position bias's heads, back to where it is made.

This only proposes places to start labels. The next walk forward decides what can be cut.
"""

import onnx_ir as ir

from ndspark.compress.graph.structure.flow import RESULT, Seeds
from ndspark.compress.graph.structure.operators import ELEMENTWISE, RESHAPES, aligned, permutation
from ndspark.compress.graph.structure.sizes import Sizes
from ndspark.ml.graph.editing.ir_nodes import attribute, is_constant, qualified_op

Axis = tuple[ir.Value, int]


def find_seeds(wanted: list[Axis], sizes: Sizes) -> Seeds:
    """Return the constants and copying nodes that these axes come from, where those are all."""
    seeds: Seeds = {}
    traced: dict[Axis, bool] = {}
    for start in wanted:
        found: Seeds = {}
        todo, seen, possible = [start], set(), True
        while todo and possible:
            value, axis = place = todo.pop()
            if place in seen or place in traced:
                possible = traced.get(place, True)
                continue
            seen.add(place)
            node = value.producer()
            steps = _back(node, axis, sizes) if node and sizes.cover(node) else []
            possible = bool(steps)
            for slot, earlier in steps:
                assert node is not None
                if slot == RESULT or is_constant(node.inputs[slot]):
                    found[node, slot] = earlier
                elif (source := node.inputs[slot]) is not None:
                    todo.append((source, earlier))
        traced.update(dict.fromkeys(seen, possible))
        if possible:
            seeds.update(found)
    return seeds


def _back(node: ir.Node, axis: int, sizes: Sizes) -> list[tuple[int, int]]:
    """Return each (input, axis) that an axis of the node's result comes from."""
    kind, shape = qualified_op(node), sizes.of(node.outputs[0])
    ranks = [0 if value is None else len(sizes.of(value)) for value in node.inputs]
    under = aligned(node, axis, sizes)
    first = [step for step in under if step[0] == 0]
    if kind in ELEMENTWISE or (kind == "Concat" and attribute(node, "axis") % len(shape) != axis):
        return under
    if kind == "ConstantOfShape":
        return [(RESULT, axis)]
    if kind in ("Expand", "Tile"):
        return first or [(RESULT, axis)]
    if kind in ("CastLike", "Pad", "Resize", "Slice"):
        return first
    if kind == "Transpose":
        return [(0, permutation(node, len(shape))[axis])]
    if kind == "Gather":
        start = attribute(node, "axis", 0) % ranks[0]
        if axis < start:
            return [(0, axis)]
        return [(0, axis - ranks[1] + 1)] if axis >= start + ranks[1] else []
    if kind in RESHAPES:
        source = node.inputs[0]
        axes = [old for olds, news in sizes.groups(node) if axis in news for old in olds]
        fixed = [old for old in axes if sizes.static(source, old) and sizes.of(source)[old] > 1]
        return [(0, old) for old in fixed[-1:]]
    return []
