"""The state of one walk through a graph, which follows each layer's output channels.

Every channel that a layer writes gets a label. A tensor's labels are an integer array that
broadcasts to its shape, and operators move them as they move the data. Labels whose elements meet
are tied into one unit. So a reshape to (heads, size) decides nothing: the product of queries and
keys ties each head's labels, and in the end only the axis of heads has several units.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.structure.sizes import Shape, Sizes
from ndspark.compress.graph.structure.ties import Ties, along, compact, varying
from ndspark.compress.graph.structure.units import CutPoint
from ndspark.ml.graph.editing.ir_nodes import describe_node, is_constant, name_of, optional_input

Labels = np.ndarray | None  # None: nothing in the tensor can be cut
Seeds = dict[tuple[ir.Node, int], int]  # (node, input or RESULT) -> an axis that gets new labels
RESULT = -1


class Pin(NamedTuple):
    """An axis that must not be cut, unless the axis `source` of another tensor can be cut too."""

    labels: np.ndarray
    axis: int
    reason: str
    source: tuple[ir.Value, int] | None = None


class LabelledLayer(NamedTuple):
    node: ir.Node
    weight: str
    read: np.ndarray
    written: np.ndarray


class Flow:
    def __init__(self, sizes: Sizes, seeds: Seeds) -> None:
        self.sizes = sizes
        self.seeds = seeds
        self.ties = Ties()
        self.labels: dict[ir.Value, np.ndarray] = {}
        self.weights: dict[tuple[ir.Value, int], np.ndarray] = {}  # by initialiser and axis
        self.layers: list[LabelledLayer] = []
        self.heads: list[np.ndarray] = []
        self.pins: list[Pin] = []
        self.sites: list[tuple[CutPoint, np.ndarray, int]] = []  # each applies if that axis is cut
        self._seen: set[tuple[ir.Node, int]] = set()
        self._sown: dict[tuple[ir.Node, int], np.ndarray] = {}

    def get(self, node: ir.Node, slot: int = 0) -> Labels:
        """Return the labels of a node's input."""
        value = optional_input(node, slot)
        self._seen.add((node, slot))
        if (axis := self.seeds.get((node, slot))) is not None:
            if (node, slot) not in self._sown:
                self._sown[node, slot] = self.seed(value, axis)
                self.site("constant", node, self._sown[node, slot], axis, slot, axis)
            return self._sown[node, slot]
        if value is None or value not in self.labels:
            return None
        return self.live(self.labels[value], "they are all tied together")

    def put(self, node: ir.Node, labels: Labels, index: int = 0) -> None:
        if labels is not None:
            self.labels[node.outputs[index]] = labels

    def seed(self, value: ir.Value | None, axis: int) -> np.ndarray:
        shape = self.sizes.of(value)
        return along(self.ties.new(shape[axis]), axis, len(shape))

    def live(self, labels: np.ndarray, reason: str) -> Labels:
        """Return the labels, or None if they have come to be one unit, which must then stay."""
        units = self.ties.units(labels)
        if units.size > 1:
            return labels[tuple(slice(size) for size in units.shape)]
        self.ties.fix(labels, reason)
        return None

    def fix(self, labels: Labels, reason: str) -> None:
        if labels is not None:
            self.ties.fix(labels, reason)

    def stop(self, node: ir.Node, reason: str = "") -> None:
        """Rule out cutting anything that reaches a node."""
        for slot in range(len(node.inputs)):
            self.fix(self.get(node, slot), reason or _unknown(node))

    def close(self, node: ir.Node) -> None:
        """Rule out cutting what reaches a node through an input that its rule did not look at."""
        for slot in range(len(node.inputs)):
            if (node, slot) not in self._seen:
                self.fix(self.get(node, slot), _unknown(node))

    def mix(self, labels: Labels, axes: Iterable[int], cause: ir.Node | str) -> Labels:
        """Tie the labels along axes whose positions affect each other."""
        if labels is None:
            return None
        mixed = {axis % labels.ndim for axis in axes} & set(varying(labels))
        if not mixed:
            return labels
        reason = cause if isinstance(cause, str) else f"{describe_node(cause)} mixes them"
        if mixed == set(varying(labels)):
            self.ties.fix(labels, reason)
            return None
        first = labels[tuple(slice(1 if axis in mixed else None) for axis in range(labels.ndim))]
        self.ties.tie(labels, first)
        return self.live(first, reason)

    def blocks(self, labels: Labels, axis: int, count: int, node: ir.Node) -> Labels:
        """Tie an axis into `count` equal blocks, mix the others, and return a label for each."""
        if labels is None:
            return None
        others = set(range(labels.ndim)) - {axis % labels.ndim}
        if (labels := self.mix(labels, others, node)) is None:
            return None
        labels = self.mix(labels.reshape(count, -1), [1], node)
        return None if labels is None else labels.ravel()

    def join(self, node: ir.Node, operands: Sequence[tuple[int, Labels, Shape]]) -> Labels:
        """Return the labels where (input, labels, shape) operands meet by broadcasting."""
        rank = max(len(shape) for _, _, shape in operands)
        found = {
            slot: labels.reshape((1,) * (rank - labels.ndim) + labels.shape)
            for slot, labels, _ in operands
            if labels is not None
        }
        joined = None
        for slot, labels in sorted(found.items(), key=lambda item: varying(item[1])):
            if joined is None:
                joined = labels
            elif set(varying(joined)) & set(varying(labels)):
                self.ties.tie(joined, labels)
                joined = compact(np.minimum(joined, labels))
            else:  # only one axis of a tensor is cut
                self.fix(found.pop(slot), f"{describe_node(node)} spreads them over other units")
        for slot, _, shape in operands:
            if joined is not None and slot not in found:
                self.follow(node, slot, joined, shape)
        return joined

    def follow(self, node: ir.Node, slot: int, labels: np.ndarray, shape: Shape) -> None:
        """Require that an input with no labels loses the same positions as `labels`."""
        value, extra = node.inputs[slot], labels.ndim - len(shape)
        assert value is not None
        for axis in varying(labels):
            if axis < extra or shape[axis - extra] == 1:
                continue
            if is_constant(value):
                self.site("constant", node, labels, axis, slot, axis - extra)
            else:
                reason = (
                    f"{describe_node(node)} ties them to {name_of(value)!r}, which cannot be cut"
                )
                self.pins.append(Pin(labels, axis, reason, (value, axis - extra)))

    def parameter(self, node: ir.Node, slot: int, labels: np.ndarray) -> None:
        """Tie an optional input to `labels`, which broadcast with it."""
        if optional_input(node, slot) is None:
            return
        own = self.get(node, slot)
        if own is None:
            self.follow(node, slot, labels, self.sizes.of(node.inputs[slot]))
        else:
            self.ties.tie(labels, own)

    def site(
        self,
        action: str,
        node: ir.Node,
        labels: np.ndarray,
        axis: int,
        slot: int = 0,
        entry: int = 0,
        detail: Any = None,
    ) -> None:
        """Record an edit that is due if `axis` of the labels is cut."""
        site = CutPoint(action, node.name or "", labels.shape[axis], slot, entry, detail)
        self.sites.append((site, labels, axis))

    def target(self, node: ir.Node, labels: np.ndarray, slot: int, axes: Iterable[int]) -> None:
        """Record that an input lists the sizes of these axes of the labels."""
        lengths = self.sizes.parts(node.inputs[slot])
        for entry, axis in enumerate(axes):
            if labels.shape[axis] > 1:
                self.site("target", node, labels, axis % labels.ndim, slot, entry, lengths)

    def count(self, node: ir.Node, name: str, labels: np.ndarray) -> None:
        """Record that an attribute shrinks in step with a vector of labels."""
        if name in node.attributes:
            self.site("attribute", node, labels, 0, detail=name)


def _unknown(node: ir.Node) -> str:
    return f"they cannot be followed through {describe_node(node)}"
