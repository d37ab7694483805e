"""Cut units out of a graph: slice its constants, and mend the sizes that its nodes name."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.structure.operators import RESHAPES
from ndspark.compress.graph.structure.size_arguments import (
    change_size,
    set_integers,
    set_slice_bounds,
)
from ndspark.compress.graph.structure.units import CutPoint, UnitGroup
from ndspark.ml.graph.editing.editor import GraphEditor, ValueRef
from ndspark.ml.graph.editing.ir_nodes import (
    attribute,
    constant_array,
    is_constant,
    name_of,
    qualified_op,
)

Kept = dict[int, np.ndarray]  # by axis, the old positions that stay


def cut_units(model: ir.Model, keep: Mapping[UnitGroup, np.ndarray]) -> dict[str, Kept]:
    """Keep only these units of each set, in place. Return what stays of each sliced initialiser.

    A constant that other nodes still need whole is copied, and is listed under the copy's name.
    The sets describe the model as it was when they were found, so cut them in one call.
    """
    masks: dict[CutPoint, np.ndarray] = {}
    for units, indices in keep.items():
        gone = _gone(units, np.asarray(indices))
        for site, positions in units.cut_points if gone.any() else ():
            masks.setdefault(site, np.ones(site.size, bool))[positions[gone]] = False
    editor = GraphEditor(model)
    nodes = {node.name: node for node in model.graph}
    sliced = _slice_constants(editor, nodes, masks)
    for site, mask in masks.items():
        if site.action in _EDITS:
            editor.move_before(nodes[site.owner])
            _EDITS[site.action](editor, nodes[site.owner], site, mask)
    editor.finish()
    return sliced


def _gone(units: UnitGroup, indices: np.ndarray) -> np.ndarray:
    if (
        indices.ndim != 1
        or indices.dtype.kind not in "iu"
        or not len(indices)
        or not 0 <= indices.min() <= indices.max() < units.count
    ):
        raise ValueError(
            f"{units.name}: asked to keep {indices}, expected at least one index from 0 to "
            f"{units.count - 1}"
        )
    gone = np.ones(units.count, bool)
    gone[indices] = False
    return gone


def _slice_constants(
    editor: GraphEditor, nodes: Mapping[str | None, ir.Node], masks: dict[CutPoint, np.ndarray]
) -> dict[str, Kept]:
    # For each initialiser, what each (node, input) keeps of it. None stands for all its uses.
    wanted: dict[ir.Value, dict[tuple[ir.Node, int] | None, Kept]] = defaultdict(dict)
    for site, mask in masks.items():
        if site.action == "weight":
            value, use = editor.model.graph.initializers[site.owner], None
        elif site.action == "constant":
            use = (nodes[site.owner], site.slot)
            value = use[0].inputs[site.slot]  # type: ignore[assignment]
        else:
            continue
        if (size := constant_array(value).shape[site.axis]) != site.size:
            raise ValueError(
                f"axis {site.axis} of {value.name!r} has {size} positions, expected {site.size}: "
                "the model has changed since its units were found"
            )
        wanted[value].setdefault(use, {})[site.axis] = np.flatnonzero(mask)

    sliced = {}
    for value, uses in wanted.items():
        alike = defaultdict(list)
        for use, kept in uses.items():
            alike[tuple((axis, kept[axis].tobytes()) for axis in sorted(kept))].append(use)
        for group in alike.values():
            kept, values, target = uses[group[0]], constant_array(value), name_of(value)
            for axis, positions in kept.items():
                values = values.take(positions, axis)
            if None in group or (len(group) == len(value.uses()) and not value.is_graph_output()):
                editor.set_constant(value, values)
            else:
                target = editor.add_constant(f"{value.name}/cut", values)
                for node, slot in filter(None, group):
                    editor.set_input(node, slot, target)
            sliced[target] = kept
    return sliced


def _target(editor: GraphEditor, node: ir.Node, site: CutPoint, mask: np.ndarray) -> None:
    """Shrink one of a node's sizes by the mask's ratio, as it may be a multiple of the batch size.

    `size - size * lost / all`, rounded toward zero, leaves the special values -1, 0 and 1 alone.
    """

    def shrink(sizes: ir.Value | None, chosen: np.ndarray) -> ValueRef:
        lost = chosen * np.count_nonzero(~mask)
        maker = None if sizes is None else sizes.producer()
        source = maker.inputs[0] if maker is not None and qualified_op(maker) in RESHAPES else sizes
        if is_constant(source):
            values = constant_array(source).ravel()
            return editor.add_integers(values - np.maximum(values, 0) * lost // len(mask))
        product = editor.add_node("Mul", [sizes, editor.add_integers(lost)])
        less = editor.add_node("Div", [product, editor.add_integers(len(mask))])
        return editor.add_node("Sub", [sizes, less])

    change_size(editor, node, site.slot, site.axis, site.detail, shrink)


def _shape(editor: GraphEditor, node: ir.Node, site: CutPoint, mask: np.ndarray) -> None:
    """Make a Shape node give what it gave before the cut."""
    chosen = np.arange(site.detail) == site.axis
    shape = editor.add_node("Shape", node.inputs, **dict[str, Any](node.attributes))
    product = editor.add_node("Mul", [shape, editor.add_integers(np.where(chosen, len(mask), 1))])
    editor.replace_operation(
        node, "Div", [product, editor.add_integers(np.where(chosen, mask.sum(), 1))]
    )


def _attribute(editor: GraphEditor, node: ir.Node, site: CutPoint, mask: np.ndarray) -> None:
    count = np.array(attribute(node, site.detail)) * mask.sum() // len(mask)
    node.attributes[site.detail] = ir.convenience.convert_attribute(site.detail, count.tolist())


def _split(editor: GraphEditor, node: ir.Node, site: CutPoint, mask: np.ndarray) -> None:
    sizes = [int(part.sum()) for part in np.split(mask, site.detail)]
    node.attributes.pop("num_outputs", None)
    set_integers(editor, node, "split", 1, sizes, input_since=13)


def _slice(editor: GraphEditor, node: ir.Node, site: CutPoint, mask: np.ndarray) -> None:
    starts, ends, start, end = site.detail
    starts, ends = list(starts), list(ends)
    starts[site.axis], ends[site.axis] = int(mask[:start].sum()), int(mask[:end].sum())
    set_slice_bounds(editor, node, starts, ends)


_EDITS = {
    "attribute": _attribute,
    "shape": _shape,
    "slice": _slice,
    "split": _split,
    "target": _target,
}
