"""Find the groups of neurons, heads and channels that can be pruned from a graph."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.footprint import Skipped
from ndspark.compress.graph.structure.flow import LabelFlow
from ndspark.compress.graph.structure.propagation import propagate_labels
from ndspark.compress.graph.structure.shapes import ProbedShapes, ShapesByTensor
from ndspark.compress.graph.structure.ties import PROTECTED
from ndspark.compress.graph.structure.units import (
    ConstantAxis,
    CutPoint,
    UnitGroup,
    UnitLayer,
    UnitPositions,
    WeightAxis,
)
from ndspark.ml.graph.editing.ir_nodes import name_of


def find_units(model: ir.Model, shapes: ShapesByTensor) -> tuple[list[UnitGroup], list[Skipped]]:
    """Return the groups of units that can be cut, and the layers whose outputs cannot.

    `shapes` gives each tensor's shape on several batches, of different sizes where they can be.
    """
    flow = propagate_labels(model.graph, ProbedShapes(model, shapes))
    grouping = _UnitGrouping(flow)
    readers, writers = _layers_by_group(flow, grouping)
    cut_points: dict[int, dict[CutPoint, UnitPositions]] = defaultdict(dict)
    for point, labels, axis in flow.cut_points:
        for key, positions in grouping.positions_along(labels, axis):
            cut_points[key][point] = UnitPositions(labels.shape[axis], positions)

    nodes = {name_of(node): node for node in model.graph}
    layer_nodes = {name_of(layer.node.outputs[0]): layer.node for layer in flow.layers}
    head_groups = {key for labels in flow.head_labels for key in grouping.keys_in(labels)}
    groups = []
    name_counts: Counter[str] = Counter()
    for key in sorted(readers):
        layers = [layer_nodes[layer.result] for layer in (*writers[key], *readers[key])]
        name = name_of(layers[0])
        name_counts[name] += 1
        group = UnitGroup(
            name=name if name_counts[name] == 1 else f"{name} (part {name_counts[name]})",
            kind="heads" if key in head_groups else _unit_kind(layers),
            count=len(readers[key][0].positions),
            readers=tuple(readers[key]),
            writers=tuple(writers[key]),
            constants=_sliced_constants(cut_points[key], nodes),
            cut_points=cut_points[key],
        )
        groups.append(group)
    return groups, _skipped_layers(flow, groups)


class _UnitGrouping:
    """Sorts units into groups. Two are in one group if each tensor holds as much of both.

    So no tensor becomes empty as long as every group keeps a unit. A group's key is its first unit.
    """

    def __init__(self, flow: LabelFlow) -> None:
        self._ties = flow.ties
        # Each tensor adds a random number to a unit's hash for every position that the unit has
        # in it. Units with equal hashes then have equal counts, barring a 64-bit collision.
        arrays = flow.all_label_arrays()
        numbers = np.random.default_rng(0).integers(2**63, size=len(arrays), dtype=np.uint64)
        hashes = np.zeros(flow.ties.count, np.uint64)
        for labels, number in zip(arrays, numbers, strict=True):
            np.add.at(hashes, flow.ties.units(labels).ravel(), number)
        hashes[PROTECTED] = 0
        _, first_units, group_indices, group_sizes = np.unique(
            hashes, return_index=True, return_inverse=True, return_counts=True
        )
        # A unit that is alone in its group has to stay.
        self._key_of_unit = np.where(group_sizes > 1, first_units, PROTECTED)[group_indices]

    def keys_in(self, labels: np.ndarray) -> list[int]:
        """Return the keys of the groups that these labels belong to."""
        return np.unique(self._key_of_unit[self._ties.units(labels)]).tolist()

    def positions_along(self, labels: np.ndarray, axis: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the key of each group along an axis, with a row of positions for each unit."""
        units = self._ties.units(labels)
        if units.shape[axis] == 1:
            return
        units = units.ravel()  # No other axis has more than one unit.
        keys = self._key_of_unit[units]
        by_group_and_unit = np.lexsort((units, keys))
        group_starts = np.flatnonzero(np.diff(keys[by_group_and_unit])) + 1
        for positions in np.split(by_group_and_unit, group_starts):
            key = int(keys[positions[0]])
            if key != PROTECTED:
                positions_per_unit = np.count_nonzero(units[positions] == key)
                yield key, positions.reshape(-1, positions_per_unit)


def _layers_by_group(
    flow: LabelFlow, grouping: _UnitGrouping
) -> tuple[dict[int, list[UnitLayer]], dict[int, list[UnitLayer]]]:
    """Return the layers that read each group, and those that write it."""
    readers: dict[int, list[UnitLayer]] = defaultdict(list)
    writers: dict[int, list[UnitLayer]] = defaultdict(list)
    for layer in flow.layers:
        result, source = name_of(layer.node.outputs[0]), name_of(layer.node.inputs[0])
        for key, positions in grouping.positions_along(layer.input_labels, 0):
            readers[key].append(UnitLayer(result, source, layer.weight, positions))
        for key, positions in grouping.positions_along(layer.output_labels, 0):
            writers[key].append(UnitLayer(result, source, layer.weight, positions))
    return readers, writers


def _sliced_constants(
    cut_points: Mapping[CutPoint, UnitPositions], nodes: Mapping[str, ir.Node]
) -> tuple[tuple[str, int, np.ndarray], ...]:
    """Return each initialiser, axis and positions that cutting a group slices, without repeats."""
    distinct = {}
    for point, (_, positions) in cut_points.items():
        if isinstance(point, WeightAxis):
            name = point.initializer
        elif isinstance(point, ConstantAxis):
            name = name_of(nodes[point.node].inputs[point.slot])
        else:
            continue
        distinct[name, point.axis, positions.tobytes()] = (name, point.axis, positions)
    return tuple(distinct.values())


def _unit_kind(layers: list[ir.Node]) -> str:
    return "channels" if any(node.op_type.startswith("Conv") for node in layers) else "neurons"


def _skipped_layers(flow: LabelFlow, groups: list[UnitGroup]) -> list[Skipped]:
    """Return the layers that write no group, each with the reason."""
    prunable_results = {writer.result for group in groups for writer in group.writers}
    is_head = np.zeros(flow.ties.count, bool)
    for labels in flow.head_labels:
        is_head[flow.ties.roots(labels)] = True
    is_head[PROTECTED] = False
    skipped = []
    for node, _, _, output_labels in flow.layers:
        if name_of(node.outputs[0]) not in prunable_results:
            kind = "heads" if is_head[flow.ties.roots(output_labels)].any() else _unit_kind([node])
            reason = flow.ties.reason(output_labels[0]) or "no layer reads them one by one"
            skipped.append(Skipped(name_of(node), kind, reason))
    return skipped
