"""Find the residual branches of a graph, and drop them whole."""

import heapq
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.structure.operators import ELEMENTWISE, MIXING, layer_weight
from ndspark.compress.graph.structure.shapes import ProbedShapes, ShapesByTensor, shape_slice
from ndspark.compress.graph.structure.size_arguments import add_axis_length
from ndspark.ml.graph.editing.editor import GraphEditor
from ndspark.ml.graph.editing.ir_nodes import (
    attribute,
    is_constant,
    name_of,
    qualified_op,
    values_read,
)

# A way to compute a shape. Each entry is a fixed size, or the name and an axis of another tensor.
ShapeRecipe = tuple[int | tuple[str, int], ...]

# How many nodes above a branch to look for where it forks off. A norm that is written out fits.
_MAX_FORK_DISTANCE = 16
_WEIGHTLESS = ELEMENTWISE | MIXING  # The search for a fork goes through these operators.


@dataclass(frozen=True)
class ResidualBranch:
    """In `result = skip + value`, the nodes that compute `value`. Tensors are given by name."""

    name: str
    result: str
    skip: str
    value: str
    layers: tuple[str, ...]  # the results of the branch's layers, which nothing else needs
    # The Shape nodes outside the branch that read a tensor inside it, each by the name of its
    # output, with a way to compute that output once the branch is gone.
    shape_readers: tuple[tuple[str, ShapeRecipe], ...] = field(default=(), repr=False)


def find_branches(model: ir.Model, shapes: ShapesByTensor) -> list[ResidualBranch]:
    """Return each sum of two paths from one tensor, of which the shorter has one layer or none."""
    probed = ProbedShapes(model, shapes)
    order = {node: index for index, node in enumerate(model.graph)}
    branches = (_branch_at(node, probed, order) for node in model.graph)
    return [branch for branch in branches if branch is not None]


def _branch_at(
    node: ir.Node, shapes: ProbedShapes, order: dict[ir.Node, int]
) -> ResidualBranch | None:
    """Return the branch that ends in this node, if the node is a residual sum."""
    if qualified_op(node) not in ("Add", "Sum") or len(node.inputs) != 2:
        return None
    if not shapes.are_known_for(node) or any(map(is_constant, node.inputs)):
        return None
    paths = [_OperandPath(node, slot, shapes, order) for slot in (0, 1)]
    forks = paths[0].depths.keys() & paths[1].depths.keys()
    if not forks:
        return None
    depths = {path: min(path.depths[fork] for fork in forks) for path in paths}
    skip, branch = sorted(paths, key=lambda path: depths[path])
    if depths[skip] > 1 or depths[skip] == depths[branch]:
        return None
    layers = sorted(filter(layer_weight, branch.nodes), key=lambda layer: order[layer])
    skip_is_broadcast = shapes.in_each_probe(skip.value) != shapes.in_each_probe(node.outputs[0])
    if not layers or skip_is_broadcast:
        return None
    return ResidualBranch(
        name=name_of(node),
        result=name_of(node.outputs[0]),
        skip=name_of(skip.value),
        value=name_of(branch.value),
        layers=tuple(name_of(layer.outputs[0]) for layer in layers),
        shape_readers=branch.outside_shape_readers(),
    )


def drop_branch(model: ir.Model, branch: ResidualBranch, constant: np.ndarray | None) -> None:
    """Replace a branch's value, in place, with a constant that broadcasts to it, or with nothing.

    If the branch lay inside another one that has already been dropped, nothing happens.
    """
    computed = {name_of(value) for node in model.graph for value in node.outputs}
    if branch.result not in computed:
        return
    editor = GraphEditor(model)
    add = editor.node(branch.result)
    if constant is None:
        editor.replace_operation(add, "Identity", [branch.skip])
    else:
        dtype = _find_dtype(editor.value(branch.value)).numpy()
        mean = editor.add_constant(f"{add.name}/mean", np.asarray(constant, dtype))
        editor.replace_operation(add, "Add", [branch.skip, mean])
    for name, recipe in branch.shape_readers:
        if name in computed:
            _replace_shape_node(editor, editor.node(name), recipe)
    editor.finish()


def _replace_shape_node(editor: GraphEditor, node: ir.Node, recipe: ShapeRecipe) -> None:
    editor.move_before(node)
    sizes = []
    for entry in recipe:
        if isinstance(entry, int):
            sizes.append(editor.add_integers([entry]))
        else:
            tensor, axis = entry
            sizes.append(add_axis_length(editor, node, editor.value(tensor), axis))
    editor.replace_operation(node, "Identity", [editor.add_node("Concat", sizes, axis=0)])


def _find_dtype(value: ir.Value | None) -> ir.DataType:
    """Return a tensor's type, following the graph upward until some node or value states it."""
    while value is not None and value.dtype is None:
        node = value.producer()
        assert node is not None
        if node.op_type == "Cast":
            return ir.DataType(attribute(node, "to"))
        if node.op_type == "ConstantOfShape":
            return attribute(node, "value").dtype if node.attributes else ir.DataType.FLOAT
        has_type_of_second_input = node.op_type in ("CastLike", "DequantizeLinear", "Where")
        value = node.inputs[1 if has_type_of_second_input else 0]
    assert value is not None and value.dtype is not None
    return value.dtype


class _OperandPath:
    """The part of a graph that serves only to compute one operand of a sum."""

    def __init__(
        self, add: ir.Node, slot: int, shapes: ProbedShapes, order: dict[ir.Node, int]
    ) -> None:
        value, other_operand = add.inputs[slot], add.inputs[1 - slot]
        assert value is not None and other_operand is not None and add.graph is not None
        self._shapes = shapes
        self._order = order
        # These tensors outlive the path, so a shape can be put together from their axes.
        graph_inputs = [value for value in add.graph.inputs if not is_constant(value)]
        self._lasting_tensors = [*graph_inputs, other_operand]
        self._recipes: dict[ir.Node, ShapeRecipe] = {}

        self.value = value
        self.nodes = self._find_exclusive_nodes()
        # The fewest layers between the operand and each tensor in the path or just above it.
        self.depths = self._measure_depths()

    def outside_shape_readers(self) -> tuple[tuple[str, ShapeRecipe], ...]:
        """Return the Shape nodes outside the path that read a tensor in it, with their recipes."""
        return tuple(
            (name_of(node.outputs[0]), recipe)
            for node, recipe in self._recipes.items()
            if node not in self.nodes and node.predecessors()[0] in self.nodes
        )

    def _find_exclusive_nodes(self) -> set[ir.Node]:
        """Go up from the operand, the last node first, and take each that only taken nodes need."""
        nodes = set()
        uses_in_path = Counter([self.value])
        last = self.value.producer()
        queue = [(-self._order[last], last)] if last else []
        queued = {last}
        while queue:
            _, node = heapq.heappop(queue)
            if any(self._is_needed_elsewhere(value, uses_in_path) for value in node.outputs):
                continue
            nodes.add(node)
            for value in values_read(node):
                if not self._recipe_for(node):
                    uses_in_path[value] += 1
                producer = value.producer()
                if producer is not None and producer in self._order and producer not in queued:
                    queued.add(producer)
                    heapq.heappush(queue, (-self._order[producer], producer))
        return nodes

    def _is_needed_elsewhere(self, value: ir.Value, uses_in_path: Counter[ir.Value]) -> bool:
        """Say whether a value has a use outside the path. A replaceable Shape is not counted."""
        if value.is_graph_output():
            return True
        uses = [node for node, _ in value.uses() if not self._recipe_for(node)]
        return uses_in_path[value] < len(uses)

    def _recipe_for(self, node: ir.Node) -> ShapeRecipe | None:
        """If the node is a Shape that could do without its input, note how, and return that."""
        if qualified_op(node) != "Shape" or node not in self._order or not node.predecessors():
            return None
        # Two axes are taken to be the same if their lengths agree in every probe.
        known_axes = {}
        for tensor in reversed(self._lasting_tensors):
            producer = tensor.producer()
            if producer is None or self._order[producer] < self._order[node]:
                for axis, lengths in enumerate(self._lengths_by_axis(tensor)):
                    known_axes[lengths] = (name_of(tensor), axis)
        recipe: list[int | tuple[str, int]] = []
        for lengths in self._lengths_by_axis(node.inputs[0])[shape_slice(node)]:
            if len(set(lengths)) == 1:
                recipe.append(int(lengths[0]))
            elif lengths in known_axes:
                recipe.append(known_axes[lengths])
            else:
                return None
        if not recipe:
            return None
        self._recipes[node] = tuple(recipe)
        return self._recipes[node]

    def _lengths_by_axis(self, value: ir.Value | None) -> list[tuple[int, ...]]:
        return list(zip(*self._shapes.in_each_probe(value), strict=True))

    def _measure_depths(self) -> dict[ir.Value, int]:
        depths = {self.value: 0}
        for node in sorted(self.nodes, key=lambda node: self._order[node], reverse=True):
            _record_input_depths(node, depths)
        # The fork may lie above the path, behind a norm that another branch reads too.
        frontier = [value for value in depths if value.producer() not in self.nodes]
        for _ in range(_MAX_FORK_DISTANCE):
            producers = dict.fromkeys(value.producer() for value in frontier)
            frontier = []
            for producer in producers:
                if producer is not None and qualified_op(producer) in _WEIGHTLESS:
                    frontier += _record_input_depths(producer, depths)
        return depths


def _record_input_depths(node: ir.Node, depths: dict[ir.Value, int]) -> list[ir.Value]:
    """Give a node's data inputs the depth of its outputs, plus 1 for a layer, and return them."""
    output_depths = [depths[value] for value in node.outputs if value in depths]
    if not output_depths or qualified_op(node) == "Shape":
        return []
    is_layer = layer_weight(node) is not None
    depth = min(output_depths) + (1 if is_layer else 0)
    data_inputs = node.inputs[:1] if is_layer else node.inputs
    inputs = [value for value in data_inputs if value is not None and not is_constant(value)]
    for value in inputs:
        depths[value] = min(depths.get(value, depth), depth)
    return inputs
