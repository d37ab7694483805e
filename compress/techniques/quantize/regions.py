"""Choose the tensors that stay in 8 bits between convolutions, so that no float work parts them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, NetworkNode

_MOVES = {"MaxPool", "Resize", "Reshape", "Transpose", "Split", "Slice", "Pad"}  # they keep a grid
_COMPUTES = {"Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"}
_CLAMPS = ("Relu", "Clip")  # a grid does their work


@dataclass(frozen=True)
class Regions:
    """`grids` names, for each quantised tensor, the one whose range gives its grid."""

    grids: dict[str, str]
    entries: dict[str, list[str]]  # those that only these nodes read in 8 bits, and others in float


def leading_to(network: Network, ends: Collection[str]) -> set[str]:
    """Return these tensors, and those from which a grid can be carried to them."""
    leading, carry = set(ends), {*_MOVES, *_COMPUTES, *_CLAMPS, "Squeeze", "Unsqueeze"}
    for node in reversed(network.nodes) if ends else ():
        if node.op_type in carry and not leading.isdisjoint(node.output):
            leading.update(node.input)
    return leading


def find_regions(network: Network, convolutions: Sequence[Layer]) -> Regions:
    """Quantise what the convolutions read and write, and each way from one to another that only
    integer operators lie on. Other tensors stay float, so one grid never has to hold both boxes
    and confidences, or anything beside a mask."""
    results = {use.result for layer in convolutions for use in layer.uses}
    sources = {use.source for layer in convolutions for use in layer.uses}
    leading = leading_to(network, sources)
    grids, entries = dict[str, str](), dict[str, list[str]]()
    for node in network.nodes:
        first = node.output[0]
        data = node.input[:1] if node.op_type in _MOVES or first in results else node.input
        known = all(name in grids or name in sources for name in data)
        inside = known and not node.domain and any(name in grids for name in data)
        if first in results or (inside and node.op_type in _COMPUTES and first in leading):
            for name in (name for name in data if name not in grids):
                entries.setdefault(name, []).append(first)
            after = network.only_reader(first)
            if after and after.op_type in _CLAMPS and (first in results or node.op_type == "Add"):
                first = after.output[0]
            grids[first] = first
        elif inside and _keeps_grid(network, node) and not leading.isdisjoint(node.output):
            made = node.output if node.op_type == "Split" else [first]
            grids.update(dict.fromkeys(made, grids[data[0]]))
    # Entries come first: they find their readers by name, and a grid on an output renames one.
    return Regions({name: name for name in entries} | grids, entries)


def _keeps_grid(network: Network, node: NetworkNode) -> bool:
    """Cubic resizing overshoots its input's range, and a padding value may lie outside it."""
    if node.op_type == "Pad":
        values = filter(None, node.input[2:3])
        return all(name in network.constants and not network.array(name).any() for name in values)
    return node.op_type in _MOVES and node.attributes.get("mode") != "cubic"


def float_pools(network: Network, regions: Regions) -> list[str]:
    """Return the results of the poolings that onnxruntime's integer kernels must not take.

    The average refuses `dilations`, and counts what `ceil_mode` adds as padding. The maximum is
    twenty times slower after a float layer, whose channels come first.
    """
    return [
        node.output[0]
        for node in network.nodes
        if (node.op_type == "MaxPool" and node.output[0] in regions.entries)
        or (node.op_type == "AveragePool" and _is_uneven(node))
    ]


def _is_uneven(pool: NetworkNode) -> bool:
    padded = pool.attributes.get("ceil_mode") and pool.attributes.get("count_include_pad")
    return "dilations" in pool.attributes or bool(padded)
