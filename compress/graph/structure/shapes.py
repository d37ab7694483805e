"""Look up the shapes that a graph's tensors had on several probe batches.

The batches differ in size, so comparing them shows which axes are fixed. Small integer tensors that
are computed from shapes, such as the target of a Reshape, are worked out here too. Such a vector is
called a *list of sizes*. A *slot* is the index of one of a node's inputs.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.probing import Shape
from ndspark.ml.graph.editing.ir_nodes import (
    attribute,
    constant_array,
    default_opset,
    is_constant,
    name_of,
    optional_input,
    producer_of,
    qualified_op,
)

ShapesByTensor = Mapping[str, tuple[Shape, ...]]  # each tensor's shape in every probe

_MAX_EVALUATED_SIZE = 64  # A tensor with more elements is taken for data, and not for sizes.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Floor": np.floor,
    # The cast rounds a quotient of integers towards zero, as ONNX does and `//` does not.
    "Div": lambda dividend, divisor: np.true_divide(dividend, divisor).astype(dividend.dtype),
    # These keep the elements as they are, and every result is given its probed shape afterwards.
    **dict.fromkeys(("Identity", "Reshape", "Squeeze", "Unsqueeze"), lambda data, *_: data),
}


class ProbedShapes:
    """The shapes of a model's tensors in each probe."""

    def __init__(self, model: ir.Model, shapes: ShapesByTensor) -> None:
        self.opset = default_opset(model)
        self._shapes = shapes
        self._probe_count = min(map(len, shapes.values()), default=1)
        # An axis of length 1 looks as if it were broadcast, so prefer the probe with the fewest.
        self._main_probe = max(range(self._probe_count), key=self._count_long_axes)
        self._evaluated: dict[tuple[ir.Value, int], np.ndarray | None] = {}

    def _count_long_axes(self, probe: int) -> int:
        return sum(size > 1 for shapes in self._shapes.values() for size in shapes[probe])

    def in_each_probe(self, value: ir.Value | None) -> tuple[Shape, ...]:
        """Return a tensor's shape in each probe, or nothing if it is unknown or its rank varies."""
        if value is not None and value.const_value is not None:
            return (tuple(value.const_value.shape.numpy()),) * self._probe_count
        shapes = self._shapes.get(name_of(value), ())
        return shapes if len({len(shape) for shape in shapes}) == 1 else ()

    def of(self, value: ir.Value | None) -> Shape:
        """Return a tensor's shape in one probe, which is the same probe for all tensors."""
        return tuple(self.in_each_probe(value)[self._main_probe])

    def rank(self, value: ir.Value | None) -> int:
        return len(self.of(value))

    def lengths(self, value: ir.Value | None, axis: int) -> tuple[int, ...]:
        """Return the length of one axis of a tensor in each probe."""
        return tuple(shape[axis] for shape in self.in_each_probe(value))

    def is_static(self, value: ir.Value | None, axis: int) -> bool:
        """Say whether an axis has the same length in every probe."""
        return len(set(self.lengths(value, axis))) == 1

    def same_length(self, first: ir.Value | None, second: ir.Value | None, axis: int) -> bool:
        """Say whether two tensors are equally long on an axis in every probe."""
        return self.lengths(first, axis) == self.lengths(second, axis)

    def are_known_for(self, node: ir.Node) -> bool:
        """Say whether the shapes of a node's inputs, and of the outputs in use, are known."""
        extra_outputs = [value for value in node.outputs[1:] if value.uses()]
        values = (*node.inputs, *node.outputs[:1], *extra_outputs)
        return all(self.in_each_probe(value) for value in values if value is not None)

    def reshape_groups(self, node: ir.Node) -> list[tuple[range, range]]:
        """Pair each run of a reshape's input axes with the output axes that hold its elements.

        From `(N, T, 12)` to `(N * T, 3, 4)`, axes 0 and 1 pair with 0, and axis 2 with 1 and 2.
        """
        input_ends = self._ends_by_element_count(node.inputs[0])
        output_ends = self._ends_by_element_count(node.outputs[0])
        groups = []
        input_start = output_start = 0
        for element_counts, input_end in input_ends.items():
            if element_counts in output_ends:
                output_end = output_ends[element_counts]
                groups.append((range(input_start, input_end), range(output_start, output_end)))
                input_start, output_start = input_end, output_end
        return groups

    def _ends_by_element_count(self, value: ir.Value | None) -> dict[tuple[int, ...], int]:
        """Map the product of a tensor's first `end` sizes, in each probe, to the largest `end`."""
        shapes = self.in_each_probe(value)
        ends = range(1, len(shapes[0]) + 1)
        return {tuple(math.prod(shape[:end]) for shape in shapes): end for end in ends}

    def integers(self, node: ir.Node, name: str, slot: int, default: Any = None) -> Any:
        """Return the list that a node takes as the attribute `name` or as its input `slot`.

        Return `default` if it has neither, and None if the list is unknown or differs by probe.
        """
        if name in node.attributes:
            return np.ravel(attribute(node, name)).tolist()
        value = optional_input(node, slot)
        if value is None:
            return default
        first, *others = (self._evaluate(value, probe) for probe in range(self._probe_count))
        if first is None or any(other is None or (other != first).any() for other in others):
            return None
        return first.ravel().tolist()

    def piece_lengths(self, sizes: ir.Value | None) -> tuple[int, ...]:
        """Return the lengths of the pieces that a list of sizes is concatenated from.

        A list that no Concat makes is one piece.
        """
        node = producer_of(sizes)
        if node is not None and qualified_op(node) == "Concat" and self.are_known_for(node):
            return tuple(self.of(piece)[0] for piece in node.inputs)
        return self.of(sizes)

    def entries_read(self, sizes: ir.Value) -> set[int]:
        """Return the indices of those entries of a list of sizes that the graph may use."""
        entries = range(self.of(sizes)[0])
        if sizes.is_graph_output():
            return set(entries)
        read: set[int] = set()
        for node, slot in sizes.uses():
            # Only a Gather or a Slice of the list, outside any subgraph, is known to read a part.
            if slot != 0 or node.graph is not sizes.graph:
                return set(entries)
            if qualified_op(node) == "Gather" and (indices := self.integers(node, "indices", 1)):
                read.update(entries[index] for index in indices)
            elif qualified_op(node) == "Slice" and (bounds := self._vector_slice(node)):
                read.update(entries[bounds])
            else:
                return set(entries)
        return read

    def _vector_slice(self, node: ir.Node) -> slice | None:
        """Return what a Slice takes of a vector, if its bounds are known and its step is 1."""
        starts = self.integers(node, "starts", slot=1)
        ends = self.integers(node, "ends", slot=2)
        if not starts or not ends or self.integers(node, "steps", slot=4, default=[1]) != [1]:
            return None
        return slice(starts[0], ends[0])

    def _evaluate(self, value: ir.Value, probe: int) -> np.ndarray | None:
        """Return a small tensor's contents in a probe, if constants and shapes decide them."""
        if (value, probe) not in self._evaluated:
            shapes = self.in_each_probe(value)
            if not shapes or math.prod(shapes[probe]) > _MAX_EVALUATED_SIZE:
                contents = None
            elif is_constant(value):
                contents = constant_array(value)
            else:
                contents = self._evaluate_node(value.producer(), probe)
            if contents is not None:
                contents = np.reshape(contents, shapes[probe])
            self._evaluated[value, probe] = contents
        return self._evaluated[value, probe]

    def _evaluate_node(self, node: ir.Node | None, probe: int) -> np.ndarray | None:
        if node is None:
            return None
        op = qualified_op(node)
        if op == "Shape" and (shapes := self.in_each_probe(node.inputs[0])):
            return np.array(shapes[probe][shape_slice(node)], np.int64)
        if op not in (*_ARITHMETIC, "Cast", "Concat", "Gather", "Slice"):
            return None
        inputs: list[Any] = [self._evaluate(value, probe) for value in node.inputs if value]
        if any(array is None or array.ndim > 1 for array in inputs):
            return None
        if op == "Cast":
            return inputs[0].astype(ir.DataType(attribute(node, "to")).numpy())
        if op == "Concat":
            return np.concatenate(inputs)
        if op == "Gather":
            return inputs[0][inputs[1]]
        if op == "Slice":
            bounds = self._vector_slice(node)
            return None if bounds is None else inputs[0][bounds]
        return _ARITHMETIC[op](*inputs)


def shape_slice(shape_node: ir.Node) -> slice:
    """Return the range of its input's axes whose sizes a Shape node gives."""
    return slice(attribute(shape_node, "start"), attribute(shape_node, "end"))
