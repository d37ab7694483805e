"""Find the tensors of integer regions whose channels can each have a scale of their own.

Integer kernels allow one scale for a whole tensor. But around depthwise convolutions, some channels
are a hundred times as large as others. So such a tensor is stored with a *divisor* for each
channel. The convolution that writes it divides at no cost, since it has a scale for each output
anyway, and those that read it take the divisors into their weights. ReLU and pooling pass them on.
So does a hard-swish or SiLU, if its gate is computed from the undivided values.
Squeeze-and-excitation's gate is tiny and in float, so it can even change them on the way.

`equalisation` does the like to the float model, where that changes no output and adds no node.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, NetworkNode
from ndspark.compress.techniques.quantize.regions import IntegerRegions, after_clamp

_POOLING = {"MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean"}
_IN_ACTIVATIONS = {"Relu", "Clip", "HardSwish", "Gelu", "Sigmoid", "HardSigmoid", "Mul", "Div"}


@dataclass(frozen=True)
class SharedDivisors:
    """Tensors whose channels all have the same divisors."""

    tensors: Sequence[str]  # Each is computed from an earlier one.
    main: Sequence[str]  # the first, and its gated activation. The others pool or pad those.
    # Those that have a range of their own, each with the value below which nothing matters.
    floors: Mapping[str, float]
    readers: Sequence[Layer]  # the integer convolutions that take the divisors into their weights


@dataclass(frozen=True)
class ChannelGroup:
    """The tensors that the divisors of a convolution's result, or of a region's entry, reach."""

    channels: int
    spatial_axes: int
    parts: Sequence[SharedDivisors]  # With a gate, those before it and those after it.
    gate: str | None
    has_activation: bool  # Its gate then takes time to undo the division.

    @property
    def tensors(self) -> list[str]:
        shared = [name for part in self.parts for name in part.tensors]
        return [*shared, self.gate] if self.gate else shared

    @property
    def calibrated_tensors(self) -> list[str]:
        """The tensors that have a range of their own."""
        shared = [name for part in self.parts for name in part.floors]
        return [*shared, self.gate] if self.gate else shared

    @property
    def readers(self) -> list[Layer]:
        return [layer for part in self.parts for layer in part.readers]


def find_channel_groups(
    network: Network, convolutions: Sequence[Layer], regions: IntegerRegions
) -> list[ChannelGroup]:
    """Return the groups around depthwise convolutions and gates, and before tokens."""
    tracer = _GroupTracer(network, regions, {one.uses[0].result: one for one in convolutions})
    groups = {}
    for layer in convolutions:
        (use,) = layer.uses
        if use.source in regions.entries:
            groups[use.source] = tracer.trace(use.source, layer.groups * layer.inputs, layer)
        if _can_divide_result(network, use.result):
            result = after_clamp(network, use.result)
            groups[result] = tracer.trace(result, layer.groups * layer.outputs, layer)

    def is_uneven(start: str, group: ChannelGroup) -> bool:
        has_gate = group.gate is not None or start in regions.floors
        feeds_depthwise = any(layer.is_depthwise for layer in group.readers)
        ends_region = not group.readers and _is_rearranged(network, start)
        return has_gate or feeds_depthwise or ends_region or _follows_depthwise(network, start)

    return [group for start, group in groups.items() if group and is_uneven(start, group)]


def feeds_a_matrix(network: Network, tensor: str) -> bool:
    """Say whether a matrix product reads a tensor, and so takes its last axis for the channels."""
    return any(node.op_type in ("MatMul", "Gemm") for node in network.readers.get(tensor, ()))


def _is_rearranged(network: Network, tensor: str) -> bool:
    """Say whether a feature map is laid out anew, as tokens or as a detector's candidates.

    No norm has evened out the channels of such a map, and no later weight can equalise them.
    """
    readers = network.readers.get(tensor, ())
    return any(node.op_type in ("Reshape", "Transpose") for node in readers)


def _follows_depthwise(network: Network, tensor: str) -> bool:
    """Say whether a tensor comes from a depthwise convolution, through elementwise nodes alone."""
    node = network.producers.get(tensor)
    while node and node.op_type in _IN_ACTIVATIONS:
        node = network.producers.get(node.input[0])
    if node is None or node.op_type != "Conv" or node.input[1] not in network.constants:
        return False
    return node.attributes.get("group", 1) > 1 and network.constants[node.input[1]].shape[1] == 1


def _can_divide_result(network: Network, result: str) -> bool:
    """Say whether a convolution's bias is stored, and any Clip after it starts at zero.

    ReLU6's upper limit needs no change. No divisor exceeds 1, so the limit only clips values that
    lie beyond their channel's calibrated range.
    """
    if any(name and name not in network.constants for name in network.producers[result].input[2:]):
        return False
    clamp = network.only_reader(result)
    if clamp is None or clamp.op_type != "Clip":
        return True
    low = clamp.input[1] if len(clamp.input) > 1 else ""
    return low in network.constants and not network.array(low).any()


@dataclass(frozen=True)
class _GroupTracer:
    """Follows a tensor's channels through the integer nodes that read it."""

    network: Network
    regions: IntegerRegions
    convolutions: Mapping[str, Layer]  # by their results

    def trace(self, start: str, channels: int, layer: Layer) -> ChannelGroup | None:
        """Return the group that starts beside `layer`, or None if a node cannot take divisors."""
        before, products = self._follow(start)
        if before is None or channels == 1 or len(products) > 1:
            return None
        has_activation = start in self.regions.gated
        group = ChannelGroup(channels, len(layer.kernel), [before], None, has_activation)
        if not products:
            return group
        (gate,) = self.regions.gates.intersection(products[0].input)
        after, later_products = self._follow(products[0].output[0])
        if after is None or later_products:
            return None
        return replace(group, parts=[before, after], gate=gate)

    def _follow(self, start: str) -> tuple[SharedDivisors | None, list[NetworkNode]]:
        """Return what shares a tensor's divisors, and the nodes that multiply that by a gate."""
        regions = self.regions
        tensors, readers, products = [start], [], []
        for tensor in tensors:  # The loop goes on to the tensors that it appends.
            if tensor in self.network.outputs or feeds_a_matrix(self.network, tensor):
                return None, []
            if tensor in regions.gated:
                tensors.append(regions.gated[tensor].result)
                continue
            for node in self.network.readers.get(tensor, ()):
                result = node.output[0]
                if result in self.convolutions:
                    readers.append(self.convolutions[result])
                elif result not in regions.integer_results:
                    continue
                elif not regions.gates.isdisjoint(node.input):
                    products.append(node)
                elif self._keeps_channels_apart(node):
                    tensors.append(result)
                else:
                    return None, []
        calibrated = [name for name in tensors if regions.range_sources[name] == name]
        floors = {name: regions.floor(name) for name in calibrated}
        main = tensors[:2] if start in regions.gated else [start]
        return SharedDivisors(tensors, main, floors, readers), products

    def _keeps_channels_apart(self, node: NetworkNode) -> bool:
        if node.op_type != "Pad":
            return node.op_type in _POOLING
        if any(node.input[3:]) or node.input[1] not in self.network.constants:
            return False
        return not self.network.array(node.input[1]).reshape(2, -1)[:, 1].any()
