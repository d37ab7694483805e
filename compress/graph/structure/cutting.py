"""Cut units out of a graph: slice its constants, and correct the sizes that its nodes state."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.structure import size_arguments
from ndspark.compress.graph.structure.operators import RESHAPES
from ndspark.compress.graph.structure.units import (
    ConstantAxis,
    CountAttribute,
    CutPoint,
    ShapeEntry,
    SizeEntry,
    SliceBounds,
    SplitSizes,
    UnitGroup,
    WeightAxis,
)
from ndspark.ml.graph.editing.editor import GraphEditor
from ndspark.ml.graph.editing.ir_nodes import (
    attribute,
    constant_array,
    is_constant,
    name_of,
    producer_of,
    qualified_op,
)

KeptPositions = dict[int, np.ndarray]  # for each sliced axis, the old positions that stay
ConstantUse = tuple[ir.Node, int] | None  # a node and an input slot, or None for all readers


def cut_units(model: ir.Model, keep: Mapping[UnitGroup, np.ndarray]) -> dict[str, KeptPositions]:
    """Keep only the units with these indices, in place. Return what stays of each sliced constant.

    A constant that other nodes still need whole is copied, and is listed under the copy's name.
    The groups describe the model as it was when they were found, so cut them all in one call.
    """
    masks = _masks_by_cut_point(keep)
    editor = GraphEditor(model)
    nodes = {name_of(node): node for node in model.graph}
    sliced = {}
    for constant, kept_by_reader in _constants_to_slice(model.graph, nodes, masks).items():
        sliced.update(_slice_constant(editor, constant, kept_by_reader))
    for point, mask in masks.items():
        if not isinstance(point, WeightAxis | ConstantAxis):
            editor.move_before(nodes[point.node])
            _NODE_EDITS[type(point)](editor, nodes[point.node], point, mask)
    editor.finish()
    return sliced


def _masks_by_cut_point(keep: Mapping[UnitGroup, np.ndarray]) -> dict[CutPoint, np.ndarray]:
    """Return, for each cut point that is affected, a mask of the positions that stay."""
    masks: dict[CutPoint, np.ndarray] = {}
    for group, indices in keep.items():
        removed = _removed_units(group, np.asarray(indices))
        if not removed.any():
            continue
        for point, (axis_length, positions) in group.cut_points.items():
            mask = masks.setdefault(point, np.ones(axis_length, bool))
            mask[positions[removed]] = False
    return masks


def _removed_units(group: UnitGroup, kept: np.ndarray) -> np.ndarray:
    is_index_list = kept.ndim == 1 and kept.dtype.kind in "iu" and len(kept) > 0
    if not is_index_list or kept.min() < 0 or kept.max() >= group.count:
        raise ValueError(
            f"{group.name}: asked to keep {kept}, expected at least one index from 0 to "
            f"{group.count - 1}"
        )
    removed = np.ones(group.count, bool)
    removed[kept] = False
    return removed


def _constants_to_slice(
    graph: ir.Graph, nodes: Mapping[str, ir.Node], masks: Mapping[CutPoint, np.ndarray]
) -> dict[ir.Value, dict[ConstantUse, KeptPositions]]:
    """Return, for each constant that is sliced, what each of its readers keeps of it."""
    kept: dict[ir.Value, dict[ConstantUse, KeptPositions]] = defaultdict(dict)
    for point, mask in masks.items():
        constant: ir.Value | None
        if isinstance(point, WeightAxis):
            constant = graph.initializers[point.initializer]
            reader = None
        elif isinstance(point, ConstantAxis):
            constant = nodes[point.node].inputs[point.slot]
            reader = (nodes[point.node], point.slot)
        else:
            continue
        assert constant is not None
        length = constant_array(constant).shape[point.axis]
        if length != len(mask):
            raise ValueError(
                f"axis {point.axis} of {constant.name!r} has {length} positions, expected "
                f"{len(mask)}: the model has changed since its units were found"
            )
        kept[constant].setdefault(reader, {})[point.axis] = np.flatnonzero(mask)
    return kept


def _slice_constant(
    editor: GraphEditor, constant: ir.Value, kept_by_reader: Mapping[ConstantUse, KeptPositions]
) -> dict[str, KeptPositions]:
    """Slice a constant, making a copy for each set of readers that differ from the others."""
    readers_by_slice = defaultdict(list)
    for reader, kept in kept_by_reader.items():
        key = tuple((axis, kept[axis].tobytes()) for axis in sorted(kept))
        readers_by_slice[key].append(reader)
    sliced = {}
    for readers in readers_by_slice.values():
        kept = kept_by_reader[readers[0]]
        array = constant_array(constant)
        for axis, positions in kept.items():
            array = array.take(positions, axis)
        no_other_reader = len(readers) == len(constant.uses()) and not constant.is_graph_output()
        if None in readers or no_other_reader:
            name = name_of(constant)
            editor.set_constant(constant, array)
        else:
            name = editor.add_constant(f"{constant.name}/cut", array)
            for node, slot in filter(None, readers):
                editor.set_input(node, slot, name)
        sliced[name] = kept
    return sliced


def _shrink_size(editor: GraphEditor, node: ir.Node, point: SizeEntry, mask: np.ndarray) -> None:
    """Shrink a size by the mask's ratio, and not to a number: it may include the batch size.

    The new size is `size - size * removed / length`, with the division rounded toward zero. That
    leaves alone -1, 0 and 1, which Reshape and Expand give a special meaning.
    """

    def shrink(sizes: ir.Value | None, one_hot: np.ndarray) -> str:
        removed = one_hot * np.count_nonzero(~mask)
        producer = producer_of(sizes)
        is_reshaped = producer is not None and qualified_op(producer) in RESHAPES
        source = producer.inputs[0] if producer and is_reshaped else sizes
        if is_constant(source):
            old = constant_array(source).ravel()
            return editor.add_integers(old - np.maximum(old, 0) * removed // len(mask))
        product = editor.add_node("Mul", [sizes, editor.add_integers(removed)])
        decrease = editor.add_node("Div", [product, editor.add_integers(len(mask))])
        return editor.add_node("Sub", [sizes, decrease])

    size_arguments.change_size(editor, node, point.slot, point.entry, point.piece_lengths, shrink)


def _keep_old_shape(
    editor: GraphEditor, node: ir.Node, point: ShapeEntry, mask: np.ndarray
) -> None:
    """Make a Shape node give what it gave before the cut, by scaling one entry up again."""
    is_cut = np.arange(point.entry_count) == point.entry
    shape = size_arguments.add_shape_copy(editor, node)
    product = editor.add_node("Mul", [shape, editor.add_integers(np.where(is_cut, len(mask), 1))])
    divisors = editor.add_integers(np.where(is_cut, mask.sum(), 1))
    editor.replace_operation(node, "Div", [product, divisors])


def _shrink_count(
    editor: GraphEditor, node: ir.Node, point: CountAttribute, mask: np.ndarray
) -> None:
    count = np.array(attribute(node, point.name)) * mask.sum() // len(mask)
    node.attributes[point.name] = ir.convenience.convert_attribute(point.name, count.tolist())


def _shrink_split(editor: GraphEditor, node: ir.Node, point: SplitSizes, mask: np.ndarray) -> None:
    sizes = [int(piece.sum()) for piece in np.split(mask, point.boundaries)]
    node.attributes.pop("num_outputs", None)
    size_arguments.set_integers(editor, node, "split", 1, sizes, input_since=13)


def _shrink_slice(editor: GraphEditor, node: ir.Node, point: SliceBounds, mask: np.ndarray) -> None:
    starts, ends = list(point.starts), list(point.ends)
    starts[point.entry] = int(mask[: point.first].sum())
    ends[point.entry] = int(mask[: point.stop].sum())
    size_arguments.set_slice_bounds(editor, node, starts, ends)


_NODE_EDITS: dict[type, Callable[[GraphEditor, ir.Node, Any, np.ndarray], None]] = {
    SizeEntry: _shrink_size,
    ShapeEntry: _keep_old_shape,
    CountAttribute: _shrink_count,
    SplitSizes: _shrink_split,
    SliceBounds: _shrink_slice,
}
