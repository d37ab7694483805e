"""Choose the tensors around int8 convolutions that are quantised.

Converting between float and uint8 takes time, so a tensor should stay in 8 bits all the way from
one convolution to the next. An *integer region* is a set of convolutions, with the operators
between them that have integer kernels too. All other tensors stay float. So one scale never has to
hold both a detector's boxes and its confidences, or anything beside an attention mask.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, NetworkNode

# These move the values of their first input about, so their result can keep its parameters.
_REARRANGING = {"MaxPool", "Resize", "Reshape", "Transpose", "Split", "Slice", "Pad"}
# These have integer kernels, and their result needs parameters of its own.
_COMPUTING = {"Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"}
# Quantising to the range of these operators' result does their work, so onnxruntime drops them.
_CLAMPING = {"Relu", "Clip"}
_PASSING_QUANTISATION_ON = _REARRANGING | _COMPUTING | _CLAMPING | {"Squeeze", "Unsqueeze"}


@dataclass(frozen=True)
class IntegerRegions:
    """The tensors that get a QuantizeLinear and a DequantizeLinear."""

    # For each of them, the tensor whose range gives its parameters: itself, or an earlier one.
    range_sources: dict[str, str]
    # The float tensors that enter a region, each with the results of the nodes that read it there.
    # Its other readers still get it in float.
    entries: dict[str, list[str]]


def find_regions(network: Network, convolutions: Sequence[Layer]) -> IntegerRegions:
    """Quantise what these convolutions read and write, and the integer paths between them."""
    conv_results = {use.result for layer in convolutions for use in layer.uses}
    conv_sources = {use.source for layer in convolutions for use in layer.uses}
    before_a_conv = integer_paths_to(network, conv_sources)
    range_sources: dict[str, str] = {}
    entries: dict[str, list[str]] = {}
    for node in network.nodes:
        result = node.output[0]
        is_conv = result in conv_results
        operands = node.input[:1] if is_conv or node.op_type in _REARRANGING else node.input
        float_operands = [name for name in operands if name not in range_sources]
        # A node may join a region that it reads from, if its other operands are quantised anyway.
        may_join = (
            not node.domain
            and len(float_operands) < len(operands)
            and conv_sources.issuperset(float_operands)
        )
        if is_conv or (may_join and node.op_type in _COMPUTING and result in before_a_conv):
            for name in float_operands:
                entries.setdefault(name, []).append(result)
            if is_conv or node.op_type == "Add":
                result = _after_clamp(network, result)
            range_sources[result] = result
        elif may_join and _keeps_range(network, node) and not before_a_conv.isdisjoint(node.output):
            results = node.output if node.op_type == "Split" else [result]
            range_sources.update(dict.fromkeys(results, range_sources[operands[0]]))
    # Entries must be written first. They find their readers by the names of those nodes' results,
    # and quantising a result that is an output of the graph renames it.
    return IntegerRegions({name: name for name in entries} | range_sources, entries)


def integer_paths_to(network: Network, ends: Collection[str]) -> set[str]:
    """Return `ends`, and the tensors that reach them through operators that can work in 8 bits."""
    tensors = set(ends)
    if not tensors:
        return tensors
    for node in reversed(network.nodes):
        if node.op_type in _PASSING_QUANTISATION_ON and not tensors.isdisjoint(node.output):
            tensors.update(node.input)
    return tensors


def _after_clamp(network: Network, tensor: str) -> str:
    """Return the result of the Relu or Clip that alone reads a tensor, or else the tensor."""
    reader = network.only_reader(tensor)
    return reader.output[0] if reader and reader.op_type in _CLAMPING else tensor


def _keeps_range(network: Network, node: NetworkNode) -> bool:
    """Say whether a node only rearranges values, so that its result lies in its input's range."""
    if node.op_type == "Pad":  # Zero is the only padding value that every range is sure to hold.
        value = node.input[2] if len(node.input) > 2 else ""
        return not value or (value in network.constants and not network.array(value).any())
    overshoots = node.attributes.get("mode") == "cubic"
    return node.op_type in _REARRANGING and not overshoots


def float_pooling_results(network: Network, regions: IntegerRegions) -> list[str]:
    """Return the results of the pooling nodes that onnxruntime must not run on integer kernels."""
    if not regions.range_sources:
        return []
    results = []
    for node in network.nodes:
        # Straight after a float layer, whose channels come first, this is twenty times slower.
        is_slow = node.op_type == "MaxPool" and node.output[0] in regions.entries
        if is_slow or (node.op_type == "AveragePool" and _breaks_integer_average(node)):
            results.append(node.output[0])
    return results


def _breaks_integer_average(pool: NetworkNode) -> bool:
    """Say whether the integer kernel would refuse an AveragePool, or compute something else.

    It refuses `dilations`, and it counts the positions that `ceil_mode` adds as padding.
    """
    miscounts = pool.attributes.get("ceil_mode") and pool.attributes.get("count_include_pad")
    return "dilations" in pool.attributes or bool(miscounts)
