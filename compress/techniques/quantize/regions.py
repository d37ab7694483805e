"""Choose the tensors around int8 convolutions that are quantised.

Converting between float and uint8 takes time, so a tensor should stay in 8 bits all the way from
one convolution to the next. An *integer region* is a set of convolutions, with the operators
between them that have integer kernels too. All other tensors stay float. So one scale never has to
hold both a detector's boxes and its confidences, or anything beside an attention mask.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, NetworkNode
from ndspark.compress.techniques.quantize.choices import tensors_that_decide
from ndspark.compress.techniques.quantize.gating import (
    GatedActivation,
    excitation_gates,
    gated_activations,
    tensors_before_gates,
)

# These move the values of their first input about, so their result can keep its parameters.
_REARRANGING = {"MaxPool", "Resize", "Reshape", "Transpose", "Split", "Slice", "Pad"}
# These have integer kernels, and their result needs parameters of its own.
_COMPUTING = {"Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"}
# Quantising to the range of these operators' result does their work, so onnxruntime drops them.
_CLAMPING = {"Relu", "Clip"}
_SQUEEZING = {"GlobalAveragePool", "ReduceMean"}
_PASSING_QUANTISATION_ON = _REARRANGING | _COMPUTING | _CLAMPING | {"Squeeze", "Unsqueeze"}


@dataclass(frozen=True)
class IntegerRegions:
    """The tensors that get a QuantizeLinear and a DequantizeLinear."""

    # For each of them, the tensor whose range gives its parameters: itself, or an earlier one.
    range_sources: dict[str, str] = field(default_factory=dict)
    # The float tensors that enter a region, each with the results of the nodes that read it there.
    # Its other readers still get it in float.
    entries: dict[str, list[str]] = field(default_factory=dict)
    integer_results: set[str] = field(default_factory=set)  # of the nodes that work in 8 bits
    gated: dict[str, GatedActivation] = field(default_factory=dict)  # those in 8 bits, by source
    # Where only a gated activation reads a tensor, all values below this one give it zero.
    floors: dict[str, float] = field(default_factory=dict)
    gates: set[str] = field(default_factory=set)  # the entries that are squeeze-and-excitation's

    def floor(self, tensor: str) -> float:
        return self.floors.get(tensor, -math.inf)


def find_regions(network: Network, convolutions: Sequence[Layer]) -> IntegerRegions:
    """Quantise what these convolutions read and write, and the integer paths between them."""
    if not convolutions:
        return IntegerRegions()
    finder = _RegionFinder(network, convolutions)
    for node in network.nodes:
        finder.visit(node)
    found = finder.regions
    # Entries must be written first. They find their readers by the names of those nodes' results,
    # and quantising a result that is an output of the graph renames it.
    entries = {name: name for name in found.entries}
    return replace(found, range_sources=entries | found.range_sources)


class _RegionFinder:
    """Visits a network's nodes in running order, and adds those that can work in 8 bits."""

    def __init__(self, network: Network, convolutions: Sequence[Layer]) -> None:
        self.regions = IntegerRegions()
        self._network = network
        self._convolutions = {layer.uses[0].result: layer for layer in convolutions}
        self._conv_sources = {layer.uses[0].source for layer in convolutions}
        # Squeeze-and-excitation's own layers are in float, but its pooling reads a large tensor.
        before_gates = (network.producers[name] for name in tensors_before_gates(network))
        squeezed = {node.output[0] for node in before_gates if node.op_type in _SQUEEZING}
        before_a_conv = integer_paths_to(network, self._conv_sources | squeezed)
        self._before_a_conv = before_a_conv - tensors_that_decide(network)
        self._gates = excitation_gates(network)
        self._gated = gated_activations(network)
        self._in_activations: set[NetworkNode] = set()
        self._pictures: set[str] = set()  # the quantised tensors known to have two spatial axes

    def visit(self, node: NetworkNode) -> None:
        result = node.output[0]
        if layer := self._convolutions.get(result):
            self._add_computing(node, node.input[:1], is_picture=len(layer.kernel) == 2)
            return
        if node in self._in_activations or self._before_a_conv.isdisjoint(node.output):
            return
        takes_one = node.op_type in _REARRANGING or node.op_type == "ReduceMean"
        operands = node.input[:1] if takes_one else node.input
        if node.domain or not self._may_join(operands):
            return
        is_picture = not self._pictures.isdisjoint(operands) and node.op_type != "Reshape"
        if node.op_type in _COMPUTING or (is_picture and _is_spatial_mean(self._network, node)):
            self._add_computing(node, operands, is_picture=is_picture)
        elif _keeps_range(self._network, node):
            results = node.output if node.op_type == "Split" else [result]
            sources = self.regions.range_sources
            sources.update(dict.fromkeys(results, sources[operands[0]]))
            self.regions.integer_results.add(result)
            if is_picture:
                self._pictures.update(results)

    def _may_join(self, operands: Sequence[str]) -> bool:
        """A node may join a region that it reads from, if its other operands suit 8 bits."""
        floats = [name for name in operands if name not in self.regions.range_sources]
        return len(floats) < len(operands) and all(
            name in self._conv_sources or name in self._gates for name in floats
        )

    def _add_computing(
        self, node: NetworkNode, operands: Sequence[str], *, is_picture: bool
    ) -> None:
        """Add a node whose result has a range of its own, and the activation that follows it."""
        regions, result = self.regions, node.output[0]
        regions.integer_results.add(result)
        for name in operands:
            if name not in regions.range_sources:
                regions.entries.setdefault(name, []).append(result)
                regions.gates.update(self._gates & {name})
        if node.op_type in ("Conv", "Add"):
            result = after_clamp(self._network, result)
        results = [result]
        if activation := self._gated.get(result):
            self._in_activations.update(activation.nodes)
            regions.floors[result] = -activation.saturation
            if activation.result in self._before_a_conv:
                regions.gated[result] = activation
                results.append(activation.result)
        regions.range_sources.update((name, name) for name in results)
        if is_picture:
            self._pictures.update(results)


def integer_paths_to(network: Network, ends: Collection[str]) -> set[str]:
    """Return `ends`, and the tensors that reach them through operators that can work in 8 bits."""
    tensors = set(ends)
    if not tensors:
        return tensors
    in_activations = {node for one in gated_activations(network).values() for node in one.nodes}
    for node in reversed(network.nodes):
        if tensors.isdisjoint(node.output):
            continue
        is_integer = node.op_type in _PASSING_QUANTISATION_ON or node in in_activations
        if is_integer or _is_spatial_mean(network, node):
            tensors.update(node.input)
    return tensors


def after_clamp(network: Network, tensor: str) -> str:
    """Return the result of the Relu or Clip that alone reads a tensor, or else the tensor."""
    reader = network.only_reader(tensor)
    return reader.output[0] if reader and reader.op_type in _CLAMPING else tensor


def _is_spatial_mean(network: Network, node: NetworkNode) -> bool:
    """Say whether a node does to a batch of pictures what GlobalAveragePool does."""
    if node.op_type != "ReduceMean" or not node.attributes.get("keepdims", 1):
        return False
    axes = node.attributes.get("axes", ())
    if len(node.input) > 1 and node.input[1] in network.constants:
        axes = network.array(node.input[1]).tolist()
    return sorted(axis % 4 for axis in axes) == [2, 3]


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
