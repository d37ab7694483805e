"""Follow the output channels of every layer through a graph, to learn which belong together.

Every channel that a layer writes gets an integer *label*. A tensor's labels are an array that
broadcasts to its shape, and each operator's rule (see `rules`) moves the labels as the operator
moves the data. Labels whose elements affect each other are *tied* into one unit, which can only be
cut whole. Labels that reach something that cannot be changed are *protected*.

Attention needs no special case, for example. A reshape to `(heads, size)` only rearranges labels.
The product of queries and keys then ties those of each head, so each head ends up as one unit.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.probing import Shape
from ndspark.compress.graph.structure.shapes import ProbedShapes
from ndspark.compress.graph.structure.ties import (
    LabelTies,
    along_axis,
    compact,
    varying_axes,
    with_rank,
)
from ndspark.compress.graph.structure.units import ConstantAxis, CountAttribute, CutPoint, SizeEntry
from ndspark.ml.graph.editing.ir_nodes import describe_node, is_constant, name_of, optional_input

Labels = np.ndarray | None  # None means that nothing in the tensor can be cut.

# A seed is an axis that gets new labels although no layer writes it: see `seeds`. The key is a
# node, with the slot of a constant input or OUTPUT_SLOT. The value is the axis.
Seeds = dict[tuple[ir.Node, int], int]
OUTPUT_SLOT = -1


class PinnedAxis(NamedTuple):
    """An axis whose labels are tied together at the end, so that it cannot be cut on its own."""

    labels: np.ndarray
    axis: int
    reason: str
    # An unlabelled tensor and its axis, if the pin would be needless once that axis had labels.
    blocker: tuple[ir.Value, int] | None = None


class LabelledLayer(NamedTuple):
    """A layer, with the labels of its weight's input channels and output channels."""

    node: ir.Node
    weight: str
    input_labels: np.ndarray
    output_labels: np.ndarray


class LabelledCutPoint(NamedTuple):
    """A cut point that has to be edited if units are cut from this axis of these labels."""

    point: CutPoint
    labels: np.ndarray
    axis: int


class LabelFlow:
    """The state of one pass over a graph, and the operations that the rules build on."""

    def __init__(self, shapes: ProbedShapes, seeds: Seeds) -> None:
        self.shapes = shapes
        self.seeds = seeds
        self.ties = LabelTies()
        self.labels: dict[ir.Value, np.ndarray] = {}
        self.weight_labels: dict[tuple[ir.Value, int], np.ndarray] = {}  # by initialiser and axis
        self.layers: list[LabelledLayer] = []
        self.head_labels: list[np.ndarray] = []  # Their units are reported as attention heads.
        self.pins: list[PinnedAxis] = []
        self.cut_points: list[LabelledCutPoint] = []
        self._handled_inputs: set[tuple[ir.Node, int]] = set()
        self._seed_labels: dict[tuple[ir.Node, int], np.ndarray] = {}

    def input_labels(self, node: ir.Node, slot: int = 0) -> Labels:
        """Return the labels of a node's input. The rule that asks must take care of them."""
        value = optional_input(node, slot)
        self._handled_inputs.add((node, slot))
        if (node, slot) in self.seeds:
            if (node, slot) not in self._seed_labels:
                axis = self.seeds[node, slot]
                labels = self._seed_labels[node, slot] = self.new_labels(value, axis)
                self.add_cut_point(ConstantAxis(name_of(node), slot, axis), labels, axis)
            return self._seed_labels[node, slot]
        if value is None or value not in self.labels:
            return None
        return self._simplify(self.labels[value], "they are all tied together")

    def set_output_labels(self, node: ir.Node, labels: Labels, index: int = 0) -> None:
        if labels is not None:
            self.labels[node.outputs[index]] = labels

    def new_labels(self, value: ir.Value | None, axis: int) -> np.ndarray:
        """Return a new label for each position along one axis of a tensor."""
        shape = self.shapes.of(value)
        return along_axis(self.ties.new_labels(shape[axis]), axis, len(shape))

    def _simplify(self, labels: np.ndarray, reason: str) -> Labels:
        """Shrink each axis that has become one unit. If only one unit is left, protect it."""
        units = self.ties.units(labels)
        if units.size > 1:
            return labels[tuple(slice(size) for size in units.shape)]
        self.ties.protect(labels, reason)
        return None

    def protect(self, labels: Labels, reason: str) -> None:
        """Rule out cutting these labels. The reason is shown to the user."""
        if labels is not None:
            self.ties.protect(labels, reason)

    def protect_inputs(self, node: ir.Node, reason: str = "") -> None:
        """Rule out cutting anything that reaches a node."""
        for slot in range(len(node.inputs)):
            self.protect(self.input_labels(node, slot), reason or _cannot_follow(node))

    def protect_unhandled_inputs(self, node: ir.Node) -> None:
        """Rule out cutting what reaches a node through an input that its rule did not look at."""
        for slot in range(len(node.inputs)):
            if (node, slot) not in self._handled_inputs:
                self.protect(self.input_labels(node, slot), _cannot_follow(node))

    def tie_along(self, labels: Labels, axes: Iterable[int], cause: ir.Node | str) -> Labels:
        """Tie the labels along axes whose positions affect each other, and return what remains.

        `cause` is the node that mixes the positions, or else the reason in words.
        """
        if labels is None:
            return None
        varying = set(varying_axes(labels))
        mixed = {axis % labels.ndim for axis in axes} & varying
        if not mixed:
            return labels
        reason = cause if isinstance(cause, str) else f"{describe_node(cause)} mixes them"
        if mixed == varying:
            self.ties.protect(labels, reason)
            return None
        first = labels[tuple(slice(1 if axis in mixed else None) for axis in range(labels.ndim))]
        self.ties.tie(labels, first)
        return self._simplify(first, reason)

    def tie_blocks(self, labels: Labels, axis: int, count: int, node: ir.Node) -> Labels:
        """Tie the labels into `count` equal blocks along an axis. Return one label for each."""
        if labels is None:
            return None
        other_axes = set(range(labels.ndim)) - {axis % labels.ndim}
        labels = self.tie_along(labels, other_axes, node)
        if labels is None:
            return None
        labels = self.tie_along(labels.reshape(count, -1), [1], node)
        return None if labels is None else labels.ravel()

    def tie_operands(self, node: ir.Node, operands: Sequence[tuple[int, Labels, Shape]]) -> Labels:
        """Tie the labels of inputs that are broadcast together, and return those of the result.

        Each operand is given by its slot, its labels and its shape.
        """
        rank = max(len(shape) for _, _, shape in operands)
        labelled = {
            slot: with_rank(labels, rank) for slot, labels, _ in operands if labels is not None
        }
        result = None
        for slot, labels in sorted(labelled.items(), key=lambda item: varying_axes(item[1])):
            if result is None:
                result = labels
            elif set(varying_axes(result)) & set(varying_axes(labels)):
                self.ties.tie(result, labels)
                result = compact(np.minimum(result, labels))
            else:  # The operands have units on different axes, and only one axis can be cut.
                self.protect(labels, f"{describe_node(node)} spreads them over other units")
                del labelled[slot]
        if result is not None:
            for slot, _, shape in operands:
                if slot not in labelled:
                    self._require_same_cut(node, slot, result, shape)
        return result

    def tie_input(self, node: ir.Node, slot: int, labels: np.ndarray) -> None:
        """Make an optional input, such as a bias, lose the same positions as `labels`."""
        if optional_input(node, slot) is None:
            return
        input_labels = self.input_labels(node, slot)
        if input_labels is None:
            self._require_same_cut(node, slot, labels, self.shapes.of(node.inputs[slot]))
        else:
            self.ties.tie(labels, input_labels)

    def _require_same_cut(self, node: ir.Node, slot: int, labels: np.ndarray, shape: Shape) -> None:
        """Slice an unlabelled input with `labels` if it is a constant, and otherwise pin them."""
        value = node.inputs[slot]
        assert value is not None
        for axis in varying_axes(labels):
            input_axis = axis - (labels.ndim - len(shape))
            if input_axis < 0 or shape[input_axis] == 1:
                continue  # The input is broadcast along this axis.
            if is_constant(value):
                self.add_cut_point(ConstantAxis(name_of(node), slot, input_axis), labels, axis)
            else:
                cause = describe_node(node)
                reason = f"{cause} ties them to {name_of(value)!r}, which cannot be cut"
                self.pins.append(PinnedAxis(labels, axis, reason, (value, input_axis)))

    def add_cut_point(self, point: CutPoint, labels: np.ndarray, axis: int) -> None:
        """Record a place that has to be edited if units are cut from this axis of the labels."""
        self.cut_points.append(LabelledCutPoint(point, labels, axis))

    def add_size_input(
        self, node: ir.Node, slot: int, labels: np.ndarray, axes: Iterable[int]
    ) -> None:
        """Record that a node's input lists the sizes of these axes of the labels."""
        piece_lengths = self.shapes.piece_lengths(node.inputs[slot])
        for entry, axis in enumerate(axes):
            if labels.shape[axis] > 1:
                point = SizeEntry(name_of(node), slot, entry, piece_lengths)
                self.add_cut_point(point, labels, axis % labels.ndim)

    def add_count_attribute(self, node: ir.Node, name: str, labels: np.ndarray) -> None:
        """Record that an attribute, if the node has it, shrinks in step with a vector of labels."""
        if name in node.attributes:
            self.add_cut_point(CountAttribute(name_of(node), name), labels, 0)

    def all_label_arrays(self) -> list[np.ndarray]:
        """Return the labels of every tensor and every cut point, each array once."""
        arrays = [*self.labels.values(), *(entry.labels for entry in self.cut_points)]
        return list({id(labels): labels for labels in arrays}.values())


def _cannot_follow(node: ir.Node) -> str:
    return f"they cannot be followed through {describe_node(node)}"
