"""Even out the ranges of the channels between convolutions, since they must share one scale.

A channel may be divided by a positive factor in the layers that write it, and multiplied by it in
those that read it, if only operators that commute with such a factor lie between, as ReLU does.
That changes no output, and costs no time. This is cross-layer equalisation (Nagel et al., 2019),
except that the factors come from activations instead of weights, and pass through residual sums.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ndspark.compress.graph.editor import apply_edits, set_constants
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, NetworkNode, Tensors
from ndspark.compress.graph.partial import PartialSession
from ndspark.compress.graph.probing import Shape
from ndspark.compress.techniques.base import WorkingModel

# At a strength of 1 the ranges would be equal, and all their unevenness would go into the weights.
_STRENGTH = 0.6
# A few rows say little about a channel that is rarely active, so its peak is taken to be at least
# this share of the largest channel's.
_MIN_RELATIVE_PEAK = 1 / 12
_TOLERANCE = 1e-3  # No layer's result may change by more than this share of its peak.

_CHANNELWISE = {"Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Identity"}
# These keep the channels apart too, if their result has one value for each channel of a row.
_CHANNELWISE_IF_POOLED = {"ReduceMean", "Reshape", "Flatten", "Squeeze"}


@dataclass
class _LinkedTensors:
    """Tensors whose channels must all be scaled alike, with the layers around them."""

    tensors: list[str]
    writers: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)
    can_scale: bool = True  # It is false once anything else is found to write or read them.


def equalise(working: WorkingModel, batches: Sequence[Tensors]) -> Network:
    """Return an equivalent network in which channels have more similar peaks on these batches."""
    network = working.network
    groups = _find_linked_tensors(working)
    if not groups:
        return network
    peaks = _channel_peaks(network, [name for group in groups for name in group.tensors], batches)
    constants: Tensors = {}
    for group in groups:
        relative_peaks = np.max([_relative(peaks[name]) for name in group.tensors], axis=0)
        if np.isfinite(relative_peaks).all():
            divisors = np.maximum(relative_peaks, _MIN_RELATIVE_PEAK) ** _STRENGTH
            for name, factors in _constant_factors(network, group, divisors):
                constants[name] = constants.get(name, network.array(name)) * factors
    equalised = apply_edits(network, functools.partial(set_constants, constants))

    # Shapes cannot tell a mean over the channels from one over another axis of the same size. So
    # check the readers' results, apart from those that were themselves scaled.
    results = {layer.uses[0].result for group in groups for layer in group.readers}
    if _give_same_values(network, equalised, results - set(peaks), batches[0]):
        return equalised
    return network


def _channel_peaks(network: Network, names: Sequence[str], batches: Sequence[Tensors]) -> Tensors:
    """Return the largest absolute value in each channel of these tensors."""
    session = PartialSession(network, names)
    peaks: Tensors = {}
    for feeds in batches:
        for name, value in session(feeds).items():
            other_axes = (0, *range(2, value.ndim))
            peak = np.maximum(value.max(other_axes, initial=0), -value.min(other_axes, initial=0))
            peaks[name] = np.maximum(peaks.get(name, 0), peak)
    return peaks


def _relative(peaks: np.ndarray) -> np.ndarray:
    largest = peaks.max()
    return peaks if largest == 0 else peaks / largest


def _constant_factors(
    network: Network, group: _LinkedTensors, divisors: np.ndarray
) -> list[tuple[str, np.ndarray]]:
    """Return what to multiply weights and biases by, to divide the channels by `divisors`."""
    factors = []
    for layer in group.writers:
        other_axes = [1] * (1 + len(layer.kernel))  # The weight is (outputs, inputs, *kernel).
        factors.append((layer.weight, 1 / divisors.reshape(-1, *other_axes)))
        if bias := _conv_bias(network.producers[layer.uses[0].result]):
            factors.append((bias, 1 / divisors))
    for layer in group.readers:
        shape = (layer.groups, layer.outputs, layer.taps, layer.inputs)
        by_input = np.broadcast_to(divisors.reshape(layer.groups, 1, 1, -1), shape)
        factors.append((layer.weight, layer.to_stored_layout(by_input)))
    return factors


def _conv_bias(conv: NetworkNode) -> str:
    """Return the name of a Conv's bias, which is empty if it has none."""
    return conv.input[2] if len(conv.input) > 2 else ""


def _give_same_values(
    original: Network, changed: Network, names: Collection[str], feeds: Tensors
) -> bool:
    before = PartialSession(original, names)(feeds)
    after = PartialSession(changed, names)(feeds)
    return all(
        np.abs(after[name] - value).max() <= _TOLERANCE * np.abs(value).max()
        for name, value in before.items()
    )


def _find_linked_tensors(working: WorkingModel) -> list[_LinkedTensors]:
    """Return the groups of tensors that convolutions write, and whose channels can be scaled."""
    network = working.network
    layers = {
        layer.uses[0].result: layer
        for layer in working.free
        if layer.refit_target and layer.itemsize == 4
    }
    tracer = _LinkTracer(network, layers, working.probes)
    groups = []
    seen: set[str] = set()
    for result, layer in layers.items():
        if layer.kind == "conv" and result not in seen:
            group = tracer.trace(result)
            seen.update(group.tensors)
            if group.can_scale and group.readers and set(group.tensors).isdisjoint(network.outputs):
                groups.append(group)
    return groups


@dataclass(frozen=True)
class _LinkTracer:
    """Follows a tensor's channels up and down the graph, as far as the layers around them."""

    network: Network
    layers: Mapping[str, Layer]  # those whose weights may be scaled, by their result
    probes: Sequence[Mapping[str, Shape]]

    def trace(self, start: str) -> _LinkedTensors:
        group = _LinkedTensors([start])
        for tensor in group.tensors:  # The loop goes on to the tensors that it appends.
            upstream = self._visit_producer(tensor, group)
            downstream = self._visit_readers(tensor, group)
            for linked in (*upstream, *downstream):
                if linked not in group.tensors:
                    group.tensors.append(linked)
        return group

    def _visit_producer(self, tensor: str, group: _LinkedTensors) -> Sequence[str]:
        """Note the layer that writes a tensor, or return the tensors its channels come from."""
        network = self.network
        layer = self.layers.get(tensor)
        if layer and layer.kind == "conv":
            group.writers.append(layer)
            bias = _conv_bias(network.producers[tensor])
            if bias and (bias not in network.constants or len(network.readers[bias]) != 1):
                group.can_scale = False
            return ()
        producer = network.producers.get(tensor)
        sources = self._channelwise_inputs(producer) if producer else ()
        if not sources:
            group.can_scale = False
        return sources

    def _visit_readers(self, tensor: str, group: _LinkedTensors) -> Sequence[str]:
        """Note the layers that read a tensor, and return the tensors that its channels go on to."""
        linked = []
        for node in self.network.readers.get(tensor, ()):
            layer = self.layers.get(node.output[0])
            if layer and node.input[0] == tensor and not node.attributes.get("transA"):
                group.readers.append(layer)
                # A matrix sums over the last axis, which has the channels only if there are two.
                sums_channels = len(self._shape(tensor)) == 2 and tensor not in node.input[1:]
                if layer.kind != "conv" and not sums_channels:
                    group.can_scale = False
            elif tensor in self._channelwise_inputs(node):
                linked.append(node.output[0])
            elif node.op_type != "Shape":
                group.can_scale = False
        return linked

    def _channelwise_inputs(self, node: NetworkNode) -> Sequence[str]:
        """Return the inputs whose channels, if all are scaled alike, scale the node's result so."""
        sources = node.input if node.op_type == "Add" else node.input[:1]
        result_shape = self._shape(node.output[0])
        source_shapes = [self._shape(name) for name in sources]
        if node.domain or len(result_shape) < 2:
            return ()
        if any(shape[:2] != result_shape[:2] for shape in source_shapes):  # (rows, channels)
            return ()
        if node.op_type == "Add":
            passes_on = all(shape == result_shape for shape in source_shapes)
        elif node.op_type in _CHANNELWISE_IF_POOLED:
            passes_on = math.prod(result_shape[2:]) == 1
        else:
            passes_on = node.op_type in _CHANNELWISE
        return sources if passes_on else ()

    def _shape(self, tensor: str) -> Shape:
        return self.probes[0].get(tensor, ())
