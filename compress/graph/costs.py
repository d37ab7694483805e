"""Count a network's multiply-accumulates, from the shapes that its tensors have on one row."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ndspark.compress.graph.footprint import Change, sized_factors
from ndspark.compress.graph.layers import RECURRENT, Layer, LayerUse
from ndspark.compress.graph.network import Network, NetworkNode, Tensors
from ndspark.compress.graph.probing import Shape, probe_shapes
from ndspark.ml.graph.model import binding

_CONVOLUTIONS = ("Conv", "ConvInteger", "FusedConv")
_MATRICES = ("Gemm", "MatMul", "MatMulInteger", "FusedGemm", "FusedMatMul")
_PRODUCTS = (*_CONVOLUTIONS, *_MATRICES, *RECURRENT, "ConvTranspose", "Einsum", "Attention")


def _macs(node: NetworkNode, shapes: Mapping[str, tuple[int, ...]]) -> int:
    op, options = node.op_type, node.attributes
    source, weight, *more = (shapes.get(name, ()) for name in node.input[:3])
    results = math.prod(shapes.get(node.output[0], ()))
    if op in _CONVOLUTIONS:
        return results * math.prod(weight[1:])
    if op in _MATRICES:
        return results * source[-2 if options.get("transA") else -1]
    if op in RECURRENT:
        return math.prod(source[:2]) * (math.prod(weight) + math.prod(more[0]))
    if op == "ConvTranspose":
        return math.prod(source) * math.prod(weight[1:])
    if op == "Attention":  # onnxruntime's operator of this name takes other inputs
        return 0 if node.domain else (math.prod(source) + results) * weight[-2]
    sizes: dict[str | int, int] = {}  # of an Einsum's letters, and of the axes of its "..."
    terms = options["equation"].replace(" ", "").partition("->")[0].split(",")
    for term, shape in zip(terms, (source, weight, *more), strict=False):
        before, _, after = term.partition("...")
        axes: list[str | int] = [*before, *range(len(before + after) - len(shape), 0), *after]
        sizes.update({a: max(size, sizes.get(a, 0)) for a, size in zip(axes, shape, strict=True)})
    return math.prod(sizes.values())


@dataclass(frozen=True)
class Costs:
    """MACs for one row, in all and by each node's result. `shapes` are for `rows`."""

    total_macs: int
    node_macs: Mapping[str, int]
    shapes: Mapping[str, Shape]
    rows: int

    @classmethod
    def from_shapes(cls, network: Network, shapes: Mapping[str, Shape]) -> "Costs":
        rows = binding.fixed_batch(network.input_ports) or 1
        macs = {
            next(filter(None, node.output)): _macs(node, shapes)
            for node in network.nodes
            if node.op_type in _PRODUCTS
            and node.input[1:]
            and network.activations.keys() & node.output
        }
        return cls(
            sum(macs.values()) // rows, {n: m // rows for n, m in macs.items()}, shapes, rows
        )

    @classmethod
    def measure(cls, network: Network, feeds: Tensors) -> "Costs":
        return cls.from_shapes(network, probe_shapes(network, feeds)[0])

    def position_shape(self, layer: Layer, use: LayerUse, strided: Sequence[int]) -> list[int]:
        """Return the positions along each axis, the batch first, once `strided` have shrunk."""
        result = self.shapes[use.result]
        if layer.kind != "conv":
            return [math.prod(result[:-1])]
        sizes = zip(self.shapes[use.source][2:], result[2:], strict=True)
        return [result[0], *(pair[axis in strided] for axis, pair in enumerate(sizes))]

    def layer_macs(self, layer: Layer, change: Change) -> int:
        total = 0
        for use in layer.uses:
            for product in sized_factors(layer, change)[use.is_lookup :]:
                positions = math.prod(
                    self.position_shape(layer, use, product.strided + product.axes)
                )
                total += positions * product.size(layer)
        return math.ceil(total * change.share / self.rows)

    def count_positions(self, layer: Layer) -> int:
        """How many patches one row gives the layer."""
        axes = range(len(layer.kernel))
        return max(
            sum(math.prod(self.position_shape(layer, u, axes)) for u in layer.uses) // self.rows, 1
        )

    def count_values(self, names: Iterable[str]) -> int:
        """How many values these tensors hold for one row."""
        return sum(math.prod(self.shapes.get(name, ())) for name in names) // self.rows
