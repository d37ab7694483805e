"""What the probe batches show of a graph: its tensors' shapes, and the sizes computed from them."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ndspark.ml.graph.editing.ir_nodes import (
    attribute,
    constant_array,
    default_opset,
    is_constant,
    name_of,
    optional_input,
    qualified_op,
)

Shape = tuple[int, ...]
Shapes = Mapping[str, tuple[Shape, ...]]

_SMALL = 64  # elements; lists of sizes are no longer
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Floor": np.floor,
    "Div": lambda a, b: np.true_divide(a, b).astype(a.dtype),
    **dict.fromkeys(("Identity", "Reshape", "Squeeze", "Unsqueeze"), lambda a, *_: a),
}


class Sizes:
    """The probes' shapes. Where one probe is enough, it is that with the fewest axes of 1."""

    def __init__(self, model: ir.Model, shapes: Shapes) -> None:
        self.opset = default_opset(model)
        self._shapes = shapes
        self._probes = min(map(len, shapes.values()), default=1)
        self._best = max(
            range(self._probes),
            key=lambda probe: sum(size > 1 for all_ in shapes.values() for size in all_[probe]),
        )
        self._values: dict[tuple[ir.Value, int], np.ndarray | None] = {}

    def every(self, value: ir.Value | None) -> tuple[Shape, ...]:
        """Return the shape in each probe, or none if it is unknown or its rank varies."""
        if value is not None and value.const_value is not None:
            return (tuple(value.const_value.shape.numpy()),) * self._probes
        shapes = self._shapes.get(name_of(value), ())
        return shapes if len({len(shape) for shape in shapes}) == 1 else ()

    def cover(self, node: ir.Node) -> bool:
        """Tell whether the shapes of a node's inputs, and of the outputs in use, are known."""
        used = [value for value in node.outputs[1:] if value.uses()]
        values = [value for value in (*node.inputs, *node.outputs[:1], *used) if value is not None]
        return all(self.every(value) for value in values)

    def of(self, value: ir.Value | None) -> Shape:
        return tuple(self.every(value)[self._best])

    def static(self, value: ir.Value | None, axis: int) -> bool:
        return len({shape[axis] for shape in self.every(value)}) == 1

    def same(self, first: ir.Value | None, second: ir.Value | None, axis: int) -> bool:
        pairs = zip(self.every(first), self.every(second), strict=True)
        return all(one[axis] == other[axis] for one, other in pairs)

    def groups(self, node: ir.Node) -> list[tuple[range, range]]:
        """Pair the runs of a reshape's input and output axes that hold the same elements."""

        def ends(value: ir.Value | None) -> dict[Shape, int]:
            shapes = self.every(value)
            axes = range(1, len(shapes[0]) + 1)
            return {tuple(math.prod(shape[:end]) for shape in shapes): end for end in axes}

        before, after = ends(node.inputs[0]), ends(node.outputs[0])
        groups, i, j = [], 0, 0
        for elements, end in before.items():
            if elements in after:
                groups.append((range(i, end), range(j, after[elements])))
                i, j = end, after[elements]
        return groups

    def integers(self, node: ir.Node, name: str, slot: int, default: Any = None) -> Any:
        """Return an argument that is an attribute or an input, by opset. None if it varies."""
        if name in node.attributes:
            return np.ravel(attribute(node, name)).tolist()
        if (value := optional_input(node, slot)) is None:
            return default
        found = [self._value(value, probe) for probe in range(self._probes)]
        if found[0] is None or any(one is None or (one != found[0]).any() for one in found):
            return None
        return found[0].ravel().tolist()

    def parts(self, value: ir.Value | None) -> tuple[int, ...]:
        """Return the lengths of the pieces that a list of sizes is joined from."""
        node = None if value is None else value.producer()
        if node is not None and qualified_op(node) == "Concat" and self.cover(node):
            return tuple(self.of(part)[0] for part in node.inputs)
        return self.of(value)

    def entries_read(self, value: ir.Value) -> set[int]:
        """Return which entries of a list of sizes are used."""
        entries, read = range(self.of(value)[0]), set[int]()
        if value.is_graph_output():
            return set(entries)
        for node, slot in value.uses():
            kind = qualified_op(node) if slot == 0 and node.graph is value.graph else ""
            if kind == "Gather" and (indices := self.integers(node, "indices", 1)):
                read.update(entries[index] for index in indices)
            elif kind == "Slice" and (taken := self._taken(node)):
                read.update(entries[taken])
            else:
                return set(entries)
        return read

    def _taken(self, node: ir.Node) -> slice | None:
        starts, ends = self.integers(node, "starts", 1), self.integers(node, "ends", 2)
        plain = starts and ends and self.integers(node, "steps", 4, [1]) == [1]
        return slice(starts[0], ends[0]) if plain else None

    def _value(self, value: ir.Value, probe: int) -> np.ndarray | None:
        if (value, probe) not in self._values:
            found, shapes = None, self.every(value)
            if shapes and math.prod(shapes[probe]) <= _SMALL:
                found = (
                    constant_array(value)
                    if is_constant(value)
                    else self._compute(value.producer(), probe)
                )
            self._values[value, probe] = None if found is None else np.reshape(found, shapes[probe])
        return self._values[value, probe]

    def _compute(self, node: ir.Node | None, probe: int) -> np.ndarray | None:
        if node is None:
            return None
        kind, get = qualified_op(node), functools.partial(attribute, node)
        if kind == "Shape" and (shapes := self.every(node.inputs[0])):
            return np.array(shapes[probe][get("start") : get("end")], np.int64)
        if kind not in (*_ARITHMETIC, "Cast", "Concat", "Gather", "Slice"):
            return None
        inputs: list[Any] = [self._value(one, probe) for one in node.inputs if one is not None]
        if any(one is None or one.ndim > 1 for one in inputs):
            return None
        if kind == "Cast":
            return inputs[0].astype(ir.DataType(get("to")).numpy())
        if kind == "Concat":
            return np.concatenate(inputs)
        if kind == "Gather":
            return inputs[0][inputs[1]]
        if kind == "Slice":
            return inputs[0][taken] if (taken := self._taken(node)) else None
        return _ARITHMETIC[kind](*inputs)
