"""Gather the tied labels of a graph into sets of units that are alike."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.footprint import Skipped
from ndspark.compress.graph.structure.flow import Flow
from ndspark.compress.graph.structure.sizes import Shapes, Sizes
from ndspark.compress.graph.structure.ties import FIXED
from ndspark.compress.graph.structure.units import CutPoint, UnitGroup, UnitLayer
from ndspark.compress.graph.structure.walking import all_labels, walk
from ndspark.ml.graph.editing.ir_nodes import name_of


def find_units(model: ir.Model, shapes: Shapes) -> tuple[list[UnitGroup], list[Skipped]]:
    """Return the sets of units that can be cut, and the layers whose outputs cannot.

    `shapes` gives each tensor's shape on several batches, of different sizes where they can be.
    """
    flow = walk(model.graph, Sizes(model, shapes))
    sets = _Sets(flow)
    readers: dict[int, list[UnitLayer]] = defaultdict(list)
    writers: dict[int, list[UnitLayer]] = defaultdict(list)
    sites: dict[int, dict[CutPoint, np.ndarray]] = defaultdict(dict)
    for node, weight, read, written in flow.layers:
        for links, labels in ((readers, read), (writers, written)):
            for key, positions in sets.within(labels, 0):
                link = UnitLayer(
                    name_of(node.outputs[0]), name_of(node.inputs[0]), weight, positions
                )
                links[key].append(link)
    for site, labels, axis in flow.sites:
        for key, positions in sets.within(labels, axis):
            sites[key][site] = positions

    nodes = {node.name: node for node in model.graph}
    makers = {name_of(layer.node.outputs[0]): layer.node for layer in flow.layers}
    heads = {key for labels in flow.heads for key in sets.keys(labels)}
    found, names = [], Counter[str]()
    for key in sorted(readers):
        layers = [makers[link.result] for link in (*writers[key], *readers[key])]
        name = layers[0].name or ""
        names[name] += 1
        constants = {
            (_initialiser(site, nodes), site.axis, positions.tobytes()): positions
            for site, positions in sites[key].items()
            if site.action in ("weight", "constant")
        }
        found.append(
            UnitGroup(
                name if names[name] == 1 else f"{name} (part {names[name]})",
                "heads" if key in heads else _kind(layers),
                len(readers[key][0].positions),
                tuple(readers[key]),
                tuple(writers[key]),
                tuple((name, axis, positions) for (name, axis, _), positions in constants.items()),
                tuple(sites[key].items()),
            )
        )
    covered = {link.result for units in found for link in units.writers}
    return found, list(_left(flow, covered))


class _Sets:
    """Units are alike if each tensor holds as many positions of one as of the other.

    So every tensor keeps something as long as each set does. A set's key is its first unit.
    """

    def __init__(self, flow: Flow) -> None:
        self._ties = flow.ties
        marks = np.zeros(flow.ties.count, np.uint64)
        tensors = all_labels(flow)
        tags = np.random.default_rng(0).integers(2**63, size=len(tensors), dtype=np.uint64)
        for labels, tag in zip(tensors, tags, strict=True):
            np.add.at(marks, flow.ties.units(labels).ravel(), tag)
        marks[FIXED] = 0
        _, first, which, counts = np.unique(
            marks, return_index=True, return_inverse=True, return_counts=True
        )
        self._key = np.where(counts > 1, first, FIXED)[which]

    def keys(self, labels: np.ndarray) -> list[int]:
        return np.unique(self._key[self._ties.units(labels)]).tolist()

    def within(self, labels: np.ndarray, axis: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each set that lies along an axis, and its (units, width) positions there."""
        units = self._ties.units(labels)
        if units.shape[axis] == 1:
            return
        units = units.ravel()
        keys = self._key[units]
        order = np.lexsort((units, keys))
        for places in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
            if (key := int(keys[places[0]])) != FIXED:
                yield key, places.reshape(-1, np.count_nonzero(units[places] == key))


def _initialiser(site: CutPoint, nodes: dict[str | None, ir.Node]) -> str:
    return site.owner if site.action == "weight" else name_of(nodes[site.owner].inputs[site.slot])


def _kind(layers: list[ir.Node]) -> str:
    return "channels" if any(node.op_type.startswith("Conv") for node in layers) else "neurons"


def _left(flow: Flow, covered: set[str]) -> Iterator[Skipped]:
    heads = np.zeros(flow.ties.count, bool)
    for labels in flow.heads:
        heads[flow.ties.roots(labels)] = True
    heads[FIXED] = False
    for node, _, _, written in flow.layers:
        if name_of(node.outputs[0]) not in covered:
            kind = "heads" if heads[flow.ties.roots(written)].any() else _kind([node])
            reason = flow.ties.reason(written[0]) or "no layer reads them one by one"
            yield Skipped(node.name or "", kind, reason)
