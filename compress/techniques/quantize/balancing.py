"""Even out the ranges of the channels between convolutions, which one grid must hold.

A channel may be scaled in the layers that write it and scaled back in those that read it, if only
operators that commute with a positive factor lie between. That changes no output, and costs no
time. It is cross-layer equalisation (Nagel et al., 2019), by activations and through sums.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ndspark.compress.graph.editor import apply_edits, set_constants
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, NetworkNode, Tensors
from ndspark.compress.graph.partial import PartialSession
from ndspark.compress.techniques.base import WorkingModel

_STRENGTH = 0.6  # at 1 the channels' ranges are equal, and the readers' weights bear it all
_FLOOR = 1 / 12  # of the largest range. A few rows say little of a channel that is rarely active
_KEEP_CHANNELS = {"Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Identity"}
_MAY_KEEP_THEM = {"ReduceMean", "Reshape", "Flatten", "Squeeze"}  # if only a row of them is left


@dataclass
class _Stream:
    """Tensors whose channels must be scaled alike."""

    tensors: list[str]
    writers: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)


def balanced(working: WorkingModel, batches: Sequence[Tensors]) -> Network:
    network, streams = working.network, _streams(working)
    if not streams:
        return network
    peaks: Tensors = {}
    part = PartialSession(network, [name for stream in streams for name in stream.tensors])
    for feeds in batches:
        for name, value in part(feeds).items():
            others = tuple(axis for axis in range(value.ndim) if axis != 1)
            peak = np.maximum(value.max(others, initial=0), -value.min(others, initial=0))
            peaks[name] = np.maximum(peaks.get(name, 0), peak)
    arrays: Tensors = {}
    for stream in streams:
        shares = np.max([peaks[n] / (peaks[n].max() or 1) for n in stream.tensors], axis=0)
        if np.isfinite(shares).all():
            _scale(network, stream, np.maximum(shares, _FLOOR) ** _STRENGTH, arrays)
    found = apply_edits(network, functools.partial(set_constants, arrays))
    # Shapes cannot tell a mean over the channels from one over an axis of their size.
    read = {layer.uses[0].result for stream in streams for layer in stream.readers}
    before, after = (PartialSession(one, read - set(peaks))(batches[0]) for one in (network, found))
    same = (np.abs(after[n] - x).max() <= 1e-3 * np.abs(x).max() for n, x in before.items())
    return found if all(same) else network


def _scale(network: Network, stream: _Stream, divisors: np.ndarray, arrays: Tensors) -> None:
    def multiply(name: str, factors: np.ndarray) -> None:
        arrays[name] = arrays.get(name, network.array(name)) * factors

    for layer in stream.writers:
        multiply(layer.weight, 1 / divisors.reshape(-1, *[1] * (len(layer.kernel) + 1)))
        for bias in filter(None, network.producers[layer.uses[0].result].input[2:]):
            multiply(bias, 1 / divisors)
    for layer in stream.readers:
        shape = (layer.groups, layer.outputs, layer.taps, layer.inputs)
        factors = np.broadcast_to(divisors.reshape(layer.groups, 1, 1, -1), shape)
        multiply(layer.weight, layer.to_stored_layout(factors.reshape(*shape[:2], -1)))


def _streams(working: WorkingModel) -> list[_Stream]:
    network, seen, found = working.network, set[str](), []
    layers = {x.uses[0].result: x for x in working.free if x.refit_target and x.itemsize == 4}
    for start in (name for name, layer in layers.items() if layer.kind == "conv"):
        if start not in seen:
            stream, closed = _follow(working, layers, start)
            seen.update(stream.tensors)
            if closed and stream.readers and not set(stream.tensors) & set(network.outputs):
                found.append(stream)
    return found


def _follow(working: WorkingModel, layers: dict[str, Layer], start: str) -> tuple[_Stream, bool]:
    """Return all that is tied to a tensor, and whether layers alone write and read it."""
    network, stream, closed = working.network, _Stream([start]), True
    for name in stream.tensors:  # it grows
        tied, maker = list[str](), network.producers.get(name)
        if maker and (layer := layers.get(name)) and layer.kind == "conv":
            own = (
                len(network.readers[n]) == 1 and n in network.constants
                for n in maker.input[2:]
                if n
            )
            closed &= all(own)
            stream.writers.append(layer)
        elif maker and (sources := _carries(working, maker)):
            tied += sources
        else:
            closed = False
        for node in network.readers.get(name, ()):
            layer, flat = layers.get(node.output[0]), len(working.probes[0].get(name, ())) == 2
            if layer and node.input[0] == name and not node.attributes.get("transA"):
                closed &= layer.kind == "conv" or (flat and name not in node.input[1:])
                stream.readers.append(layer)
            elif name in _carries(working, node):
                tied.append(node.output[0])
            else:
                closed &= node.op_type == "Shape"
        stream.tensors += [other for other in dict.fromkeys(tied) if other not in stream.tensors]
    return stream, closed


def _carries(working: WorkingModel, node: NetworkNode) -> Sequence[str]:
    """Return the inputs whose channels' factors the node passes on to its output."""
    sources = node.input if node.op_type == "Add" else node.input[:1]
    shapes = [working.probes[0].get(name, ()) for name in (node.output[0], *sources)]
    if node.domain or min(map(len, shapes)) < 2 or len({shape[:2] for shape in shapes}) > 1:
        return ()
    if node.op_type == "Add":
        return sources if len(set(shapes)) == 1 else ()
    pooled = node.op_type in _MAY_KEEP_THEM and math.prod(shapes[0][2:]) == 1
    return sources if pooled or node.op_type in _KEEP_CHANNELS else ()
