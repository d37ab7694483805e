"""Count a network's multiply-accumulates (MACs), from the shapes that its tensors have on a row."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ndspark.compress.graph.footprint import Change, sized_factors
from ndspark.compress.graph.layers import RECURRENT, Layer, LayerUse
from ndspark.compress.graph.network import Network, NetworkNode, Tensors
from ndspark.compress.graph.probing import Shape, probe_shapes
from ndspark.ml.graph.model import binding

_CONVOLUTIONS = ("Conv", "ConvInteger", "FusedConv")
_MATRIX_PRODUCTS = ("Gemm", "MatMul", "MatMulInteger", "FusedGemm", "FusedMatMul")
_COUNTED = (*_CONVOLUTIONS, *_MATRIX_PRODUCTS, *RECURRENT, "ConvTranspose", "Einsum", "Attention")


@dataclass(frozen=True)
class Costs:
    """The work that a network does for one row, and the tensor shapes that it was counted from."""

    total_macs: int
    node_macs: Mapping[str, int]  # by the name of the node's first output
    shapes: Mapping[str, Shape]
    rows: int  # the batch size of `shapes`: 1, unless the export fixed another

    @classmethod
    def from_shapes(cls, network: Network, shapes: Mapping[str, Shape]) -> "Costs":
        """Count the MACs of the nodes that depend on the inputs. Others run only once."""
        rows = binding.fixed_batch(network.input_ports) or 1
        batch_macs = {}
        for node in network.nodes:
            outputs = [name for name in node.output if name]
            depends_on_inputs = any(name in network.activations for name in outputs)
            if node.op_type in _COUNTED and len(node.input) > 1 and depends_on_inputs:
                batch_macs[outputs[0]] = _count_macs(node, shapes)
        node_macs = {name: macs // rows for name, macs in batch_macs.items()}
        return cls(sum(batch_macs.values()) // rows, node_macs, shapes, rows)

    @classmethod
    def measure(cls, network: Network, feeds: Tensors) -> "Costs":
        """Run the network on `feeds` to find its shapes, and count its MACs from those."""
        return cls.from_shapes(network, probe_shapes(network, feeds)[0])

    def position_shape(self, layer: Layer, use: LayerUse, strided: Sequence[int]) -> list[int]:
        """Return the shape of the grid of positions at which a layer is applied, the batch first.

        Along the spatial axes in `strided` the grid has the size of a convolution's output, and
        along the others that of its input. A matrix's positions are counted on one axis.
        """
        result = self.shapes[use.result]
        if layer.kind != "conv":
            return [math.prod(result[:-1])]
        spatial_sizes = enumerate(zip(self.shapes[use.source][2:], result[2:], strict=True))
        grid = [after if axis in strided else before for axis, (before, after) in spatial_sizes]
        return [result[0], *grid]

    def layer_macs(self, layer: Layer, change: Change) -> int:
        """Return the MACs for one row that a layer would have after a change."""
        factors = sized_factors(layer, change)
        total = 0
        for use in layer.uses:
            # A look-up reads rows of its first factor, and multiplies nothing there.
            multiplied = factors[1:] if use.is_lookup else factors
            for factor in multiplied:
                positions = math.prod(self.position_shape(layer, use, factor.strided + factor.axes))
                total += positions * factor.size(layer)
        return math.ceil(total * change.share * change.positions / self.rows)

    def count_positions(self, layer: Layer) -> int:
        """Return the number of positions at which a layer is applied for one row."""
        axes = range(len(layer.kernel))
        total = sum(math.prod(self.position_shape(layer, use, axes)) for use in layer.uses)
        return max(total // self.rows, 1)

    def count_values(self, names: Iterable[str]) -> int:
        """Return the number of values that these tensors hold for one row."""
        return sum(math.prod(self.shapes.get(name, ())) for name in names) // self.rows


@dataclass(frozen=True)
class MeanCosts:
    """The mean work for a row, where rows have several lengths."""

    by_length: Sequence[Costs]
    weights: Sequence[float] = (1.0,)  # how much each length counts in the mean

    @property
    def total_macs(self) -> int:
        return round(self._mean(costs.total_macs for costs in self.by_length))

    def node_macs(self, result: str) -> float:
        return self._mean(costs.node_macs.get(result, 0) for costs in self.by_length)

    def layer_macs(self, layer: Layer, change: Change) -> int:
        return round(self._mean(costs.layer_macs(layer, change) for costs in self.by_length))

    def _mean(self, counts: Iterable[int]) -> float:
        return sum(weight * count for weight, count in zip(self.weights, counts, strict=True))


def _count_macs(node: NetworkNode, shapes: Mapping[str, Shape]) -> int:
    operands = [shapes.get(name, ()) for name in node.input[:3]]
    source, weight = operands[:2]
    result_size = math.prod(shapes.get(node.output[0], ()))
    if node.op_type in _CONVOLUTIONS:
        return result_size * math.prod(weight[1:])
    if node.op_type in _MATRIX_PRODUCTS:
        return result_size * source[-2 if node.attributes.get("transA") else -1]
    if node.op_type in RECURRENT:
        steps = math.prod(source[:2])  # the sequence's length times the batch size
        recurrent_weight = operands[2]
        return steps * (math.prod(weight) + math.prod(recurrent_weight))
    if node.op_type == "ConvTranspose":
        return math.prod(source) * math.prod(weight[1:])
    if node.op_type == "Attention":
        if node.domain:  # onnxruntime's operator of this name takes other inputs.
            return 0
        key_count = operands[1][-2]
        return (math.prod(source) + result_size) * key_count
    return _einsum_macs(node.attributes["equation"], operands)


def _einsum_macs(equation: str, operands: Sequence[Shape]) -> int:
    """Return the product of the sizes of all the distinct axes of an Einsum's operands."""
    # An axis is known by its letter, or within a "..." by its distance from the end of that.
    sizes: dict[str | int, int] = {}
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    for term, shape in zip(terms, operands, strict=False):
        before, _, after = term.partition("...")
        ellipsis_rank = len(shape) - len(before) - len(after)
        axes: list[str | int] = [*before, *range(-ellipsis_rank, 0), *after]
        for axis, size in zip(axes, shape, strict=True):
            sizes[axis] = max(size, sizes.get(axis, 0))
    return math.prod(sizes.values())
