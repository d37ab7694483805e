"""Follow a picture's height and width through a graph, to learn what a smaller one would change.

A *map* is a tensor that has the picture's positions on some of its axes, such as a convolution's
output. A pool over all of those positions gives a tensor that no longer depends on the size.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from ndspark.compress.graph.network import SHAPE_OPERATORS, Network, NetworkNode
from ndspark.compress.graph.patches import SlidingWindow
from ndspark.compress.graph.probing import Shape, shapes_by_tensor
from ndspark.compress.graph.structure import operators
from ndspark.compress.graph.structure.shapes import ProbedShapes
from ndspark.ml.graph.editing.ir_nodes import qualified_op

Lengths = Mapping[int, int]  # the new length of each axis of a map that holds positions

_WINDOWS = ("Conv", "AveragePool", "MaxPool", "LpPool")
_GLOBAL_POOLS = ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
# These keep their first input's shape, and have no other input with a value for each position.
_SHAPE_KEEPING = {
    *operators.SOFTMAXES,
    *("BatchNormalization", "InstanceNormalization", "GroupNormalization", "LpNormalization"),
    *("LRN", "QuantizeLinear", "DequantizeLinear"),
}


class FixedSizeError(Exception):
    """A node cannot work on the smaller picture. The message is the reason to give the user."""


@dataclass
class ShrunkenMaps:
    """What becomes of a network's tensors when its picture has some size."""

    lengths: dict[str, Lengths] = field(default_factory=dict)  # by the name of each map
    pooled: list[str] = field(default_factory=list)  # the tensors in which maps end
    loses_edges: bool = False  # Some window misses a map's last row or column, and used not to.


class MapFollower:
    """Works out the maps' sizes for any size of the picture, without running the network."""

    def __init__(self, network: Network, probes: Sequence[Mapping[str, Shape]]) -> None:
        self._network = network
        self._shapes = probes[0]
        self._probed = ProbedShapes(network.model, shapes_by_tensor(probes))

    def follow(self, picture: str, lengths: Lengths) -> ShrunkenMaps:
        """Return the maps that come from a picture of this size, or raise `FixedSizeError`."""
        maps = ShrunkenMaps({picture: lengths})
        for node, ir_node in zip(self._network.nodes, self._network.model.graph, strict=True):
            if node.op_type in SHAPE_OPERATORS or maps.lengths.keys().isdisjoint(node.reads):
                continue
            after = self._lengths_after(node, ir_node, maps.lengths)
            if after is None or any(length < 1 for length in after.values()):
                raise FixedSizeError(
                    f"its {node.op_type} node {node.name!r} needs feature maps of their present "
                    "size"
                )
            maps.loses_edges |= self._misses_edge(node, maps.lengths)
            # Only an axis that was longer than 1 can shrink.
            shape = self._shapes[node.output[0]]
            after = {axis: length for axis, length in after.items() if shape[axis] > 1}
            if after:
                maps.lengths.update((name, after) for name in node.output if name)
            else:
                maps.pooled.append(node.output[0])
        return maps

    def _misses_edge(self, node: NetworkNode, known: Mapping[str, Lengths]) -> bool:
        """Windows that tile a map without overlap leave out what does not fill a whole one."""
        if node.op_type not in _WINDOWS or node.attributes.get("ceil_mode"):
            return False
        source = self._shapes[node.input[0]]
        if is_global_window(node, source):
            return False
        window = SlidingWindow.from_node(node, self._kernel(node), source[2:])
        return any(
            window.kernel[axis - 2] == (stride := window.strides[axis - 2])
            and length % stride > source[axis] % stride
            for axis, length in known[node.input[0]].items()
        )

    def _kernel(self, node: NetworkNode) -> Sequence[int]:
        return node.attributes.get("kernel_shape") or self._shapes[node.input[1]][2:]

    def _lengths_after(
        self, node: NetworkNode, ir_node: ir.Node, known: Mapping[str, Lengths]
    ) -> Lengths | None:
        """Return the lengths of a node's output, or None if it cannot take the smaller maps."""
        op = qualified_op(ir_node)
        if not self._probed.are_known_for(ir_node):
            return None
        if op in operators.ELEMENTWISE or op in operators.NORMS or op == "Concat":
            return self._after_combining(node, known)
        if node.input[0] not in known or any(name in known for name in node.reads[1:]):
            return None
        lengths, rank = known[node.input[0]], len(self._shapes[node.input[0]])
        if op in _SHAPE_KEEPING:
            return lengths
        if op in _WINDOWS:
            return self._after_window(node, lengths)
        if op in _GLOBAL_POOLS:
            return {axis: length for axis, length in lengths.items() if axis < 2}
        if op in operators.REDUCTIONS:
            reduced = operators.mixed_axes(ir_node, self._probed)
            keeps_axes = node.attributes.get("keepdims", 1)
            remaining = [axis for axis in range(rank) if keeps_axes or axis not in reduced]
            return {remaining.index(axis): n for axis, n in lengths.items() if axis not in reduced}
        if op == "Transpose":
            order = operators.permutation(ir_node, rank)
            return {order.index(axis): length for axis, length in lengths.items()}
        if op in operators.RESHAPES:
            return self._after_reshape(node, lengths)
        if op in ("MatMul", "Gemm") and rank - 1 in lengths:
            raise _flattened(node)
        if op in ("Pad", "MatMul", "Split", "Slice", "Gather"):
            return self._after_same_axes(node, lengths)
        return None

    def _after_combining(self, node: NetworkNode, known: Mapping[str, Lengths]) -> Lengths | None:
        """All inputs must be equally long on the axes of positions, unless they are broadcast."""
        result = self._shapes[node.output[0]]
        inputs = [(name, self._shapes[name]) for name in node.input if name]
        lengths = {
            axis + len(result) - len(shape): length
            for name, shape in inputs
            for axis, length in known.get(name, {}).items()
        }
        for axis, length in lengths.items():
            for name, shape in inputs:
                own = axis - len(result) + len(shape)
                is_broadcast = node.op_type != "Concat" and (own < 0 or shape[own] == 1)
                if is_broadcast:
                    continue
                if shape[own] != result[axis] or known.get(name, {}).get(own) != length:
                    return None
        return lengths

    def _after_window(self, node: NetworkNode, lengths: Lengths) -> Lengths | None:
        source = self._shapes[node.input[0]]
        if min(lengths) < 2:
            return None
        if is_global_window(node, source):
            return {}
        sides = [lengths.get(axis, source[axis]) for axis in range(2, len(source))]
        window = SlidingWindow.from_node(node, self._kernel(node), sides)
        return dict(enumerate(window.output_sizes, start=2))

    def _after_reshape(self, node: NetworkNode, lengths: Lengths) -> Lengths:
        """Axes of positions may be joined and moved, but not split or joined with other axes."""
        source, result = self._shapes[node.input[0]], self._shapes[node.output[0]]
        after: dict[int, int] = {}
        for axis, length in lengths.items():
            start = math.prod(source[:axis])
            target = next(i for i in range(len(result)) if math.prod(result[: i + 1]) > start)
            after[target] = after.get(target, 1) * length
        for target in after:
            first, last = math.prod(result[:target]), math.prod(result[: target + 1])
            joined = [source[axis] for axis in lengths if first <= math.prod(source[:axis]) < last]
            if math.prod(joined) != result[target]:
                raise _flattened(node)
        return after

    def _after_same_axes(self, node: NetworkNode, lengths: Lengths) -> Lengths | None:
        """Handle a node that works on other axes, or that pads the axes of positions."""
        source, result = self._shapes[node.input[0]], self._shapes[node.output[0]]
        if len(source) != len(result):
            return None
        added = {axis: result[axis] - source[axis] for axis in lengths}
        if node.op_type != "Pad" and any(added.values()):
            return None
        return {axis: length + added[axis] for axis, length in lengths.items()}


def is_global_window(node: NetworkNode, source: Shape) -> bool:
    """Say whether a node is a global pool, written with a kernel of the size of its input."""
    if node.op_type not in ("AveragePool", "MaxPool") or len(node.output) > 1:
        return False
    kernel = node.attributes["kernel_shape"]
    window = SlidingWindow.from_node(node, kernel, source[2:])
    covers_input = tuple(kernel) == tuple(source[2:]) and max(window.output_sizes) == 1
    return covers_input and not any(before for before, _ in window.pads)


def _flattened(node: NetworkNode) -> FixedSizeError:
    return FixedSizeError(
        f"its node {node.name!r} flattens a feature map with no global pool, so what follows "
        "needs every position"
    )
