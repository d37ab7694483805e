"""Find the residual branches of a graph, and drop them whole."""

import heapq
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.structure.operators import ELEMENTWISE, MIXERS, weight_of
from ndspark.compress.graph.structure.size_arguments import (
    add_axis_length,
)
from ndspark.compress.graph.structure.sizes import Shapes, Sizes
from ndspark.ml.graph.editing.editor import GraphEditor
from ndspark.ml.graph.editing.ir_nodes import (
    attribute,
    is_constant,
    name_of,
    qualified_op,
    values_read,
)

Recipe = tuple[int | tuple[str, int], ...]  # a shape, from numbers and other tensors' axes
_REACH = 16  # steps above a branch in which to look for its fork: a norm, written out, fits


@dataclass(frozen=True)
class ResidualBranch:
    """In `result = skip + value`, the part that makes `value`.

    `layers` has the results of the weighted layers that nothing else needs.
    """

    name: str
    result: str
    skip: str
    value: str
    layers: tuple[str, ...]
    shape_readers: tuple[tuple[str, Recipe], ...] = field(
        default=(), repr=False
    )  # by Shape's result


def find_branches(model: ir.Model, shapes: Shapes) -> list[ResidualBranch]:
    """Return each sum of two paths from one tensor, of which the shorter has one layer or none."""
    sizes, found = Sizes(model, shapes), []
    order = {node: index for index, node in enumerate(model.graph)}
    for node in model.graph:
        if (
            qualified_op(node) not in ("Add", "Sum")
            or len(node.inputs) != 2
            or not sizes.cover(node)
        ):
            continue
        if any(is_constant(value) for value in node.inputs):
            continue
        sides = [_Side(node, slot, sizes, order) for slot in (0, 1)]
        forks = sides[0].depths.keys() & sides[1].depths.keys()
        if not forks:
            continue
        depths = [min(side.depths[fork] for fork in forks) for side in sides]
        skip, side = sides if depths[0] < depths[1] else sides[::-1]
        layers = [one for one in sorted(side.nodes, key=order.__getitem__) if weight_of(one)]
        whole = sizes.every(skip.value) == sizes.every(node.outputs[0])
        if layers and whole and min(depths) <= 1 and depths[0] != depths[1]:
            found.append(
                ResidualBranch(
                    name=node.name or "",
                    result=name_of(node.outputs[0]),
                    skip=name_of(skip.value),
                    value=name_of(side.value),
                    layers=tuple(name_of(layer.outputs[0]) for layer in layers),
                    shape_readers=side.borrowed(),
                )
            )
    return found


def drop_branch(model: ir.Model, branch: ResidualBranch, constant: np.ndarray | None) -> None:
    """Replace a branch's value, in place, by a constant that broadcasts to it, or by nothing.

    A branch that went with another one, which held it, is passed over.
    """
    editor = GraphEditor(model)
    values = {name_of(value): value for node in model.graph for value in node.outputs}
    if branch.result not in values or (node := values[branch.result].producer()) is None:
        return
    values.update({name_of(value): value for value in model.graph.inputs})
    skip = values[branch.skip]
    if constant is None:
        editor.replace_operation(node, "Identity", [skip])
    else:
        mean = editor.add_constant(
            f"{node.name}/mean", np.asarray(constant, _dtype(values[branch.value]).numpy())
        )
        editor.replace_operation(node, "Add", [skip, mean])
    for name, recipe in branch.shape_readers:
        if name in values and (asker := values[name].producer()) is not None:
            editor.move_before(asker)
            parts = [
                editor.add_integers([size])
                if isinstance(size, int)
                else add_axis_length(editor, asker, values[size[0]], size[1])
                for size in recipe
            ]
            editor.replace_operation(asker, "Identity", [editor.add_node("Concat", parts, axis=0)])
    editor.finish()


class _Side:
    """The nodes that only one operand of a sum needs, and how many layers lie on the way."""

    def __init__(self, add: ir.Node, slot: int, sizes: Sizes, order: dict[ir.Node, int]) -> None:
        value, other = add.inputs[slot], add.inputs[1 - slot]
        assert value is not None and other is not None and add.graph is not None
        self.value, self._sizes, self._order = value, sizes, order
        self._lenders = [*(one for one in add.graph.inputs if not is_constant(one)), other]
        self.nodes: set[ir.Node] = set()
        self._askers: dict[ir.Node, Recipe] = {}
        self._collect()
        self.depths = self._measure()

    def borrowed(self) -> tuple[tuple[str, Recipe], ...]:
        return tuple(
            (name_of(node.outputs[0]), recipe)
            for node, recipe in self._askers.items()
            if node not in self.nodes and node.predecessors()[0] in self.nodes
        )

    def _collect(self) -> None:
        """Take nodes from the last to the first, each if all its real uses are taken."""
        taken = Counter([self.value])
        node = self.value.producer()
        queue = [(-self._order[node], node)] if node else []
        queued = {node}
        while queue:
            _, node = heapq.heappop(queue)
            if any(one.is_graph_output() or taken[one] < self._uses(one) for one in node.outputs):
                continue
            self.nodes.add(node)
            for value in values_read(node):
                taken[value] += not self._recipe(node)
                if (maker := value.producer()) in self._order and maker not in queued:
                    assert maker is not None
                    queued.add(maker)
                    heapq.heappush(queue, (-self._order[maker], maker))

    def _uses(self, value: ir.Value) -> int:
        return sum(not self._recipe(node) for node, _ in value.uses())

    def _recipe(self, node: ir.Node) -> Recipe | None:
        """Say how a Shape node can do without its input, if it can."""
        if qualified_op(node) != "Shape" or node not in self._order or not node.predecessors():
            return None
        axes = {
            sizes: (name_of(value), axis)
            for value in reversed(self._lenders)
            if (maker := value.producer()) is None or self._order[maker] < self._order[node]
            for axis, sizes in enumerate(zip(*self._sizes.every(value), strict=True))
        }
        wanted = list(zip(*self._sizes.every(node.inputs[0]), strict=True))
        wanted = wanted[attribute(node, "start") : attribute(node, "end")]
        if not wanted or any(len(set(sizes)) > 1 and sizes not in axes for sizes in wanted):
            return None
        recipe = tuple(axes[sizes] if len(set(sizes)) > 1 else int(sizes[0]) for sizes in wanted)
        self._askers[node] = recipe
        return recipe

    def _measure(self) -> dict[ir.Value, int]:
        """Return the fewest layers between the operand and each tensor in or just above it."""
        depths = {self.value: 0}

        def climb(node: ir.Node) -> list[ir.Value]:
            below = [depths[value] for value in node.outputs if value in depths]
            if not below or qualified_op(node) == "Shape":
                return []
            layer = weight_of(node) is not None
            inputs = [
                one for one in node.inputs[: 1 if layer else None] if one and not is_constant(one)
            ]
            for value in inputs:
                depths[value] = min(depths.get(value, len(self._order)), min(below) + layer)
            return inputs

        for node in sorted(self.nodes, key=self._order.__getitem__, reverse=True):
            climb(node)
        above = [value for value in depths if value.producer() not in self.nodes]
        for _ in range(_REACH):
            makers = dict.fromkeys(value.producer() for value in above)
            above = [one for node in makers if node and _plain(node) for one in climb(node)]
        return depths


def _plain(node: ir.Node) -> bool:
    return qualified_op(node) in ELEMENTWISE or qualified_op(node) in MIXERS


def _dtype(value: ir.Value | None) -> ir.DataType:
    """Return a tensor's type, which is that of its first operand unless it is noted or cast."""
    while value is not None and value.dtype is None and (node := value.producer()) is not None:
        if node.op_type == "Cast":
            return ir.DataType(attribute(node, "to"))
        if node.op_type == "ConstantOfShape":
            return attribute(node, "value").dtype if node.attributes else ir.DataType.FLOAT
        value = node.inputs[node.op_type in ("CastLike", "DequantizeLinear", "Where")]
    assert value is not None and value.dtype is not None
    return value.dtype
