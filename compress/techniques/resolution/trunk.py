"""Find the picture that a network's convolutions read, and the sizes to which it could shrink.

The *trunk* is the part of the network between the picture and the global pool.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, NetworkNode
from ndspark.compress.graph.partial import PartialSession
from ndspark.compress.graph.probing import Shape
from ndspark.compress.techniques.base import WorkingModel
from ndspark.compress.techniques.resolution import sizes
from ndspark.compress.techniques.resolution.maps import FixedSizeError, MapFollower, ShrunkenMaps
from ndspark.compress.techniques.resolution.sizes import Size
from ndspark.ml.graph.model import binding

OPSET = 18  # the first in which Resize can antialias

_CHANNELS_FIRST = (0, 1, 2, 3)
_NORMALISING = ("Add", "Sub", "Mul", "Div")
_PASSING_ON = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout", "Transpose")


class Picture(NamedTuple):
    """The tensor that is resized. `order` lists its axes of rows, channels, height and width."""

    name: str
    order: tuple[int, ...]

    @property
    def axes(self) -> tuple[int, ...]:
        return self.order[2:]


class Features(NamedTuple):
    """A pooled tensor that can be corrected, and the dense layer that reads it, if there is one."""

    name: str
    row_shape: Shape
    dtype: np.dtype
    head: Layer | None

    @property
    def may_shift(self) -> bool:
        """Whether a constant can be added to it. A layer with no bias has no place for one."""
        return self.head is None or bool(self.head.bias)


@dataclass(frozen=True)
class Trunk:
    """All that is known of a network that can take a smaller picture."""

    picture: Picture
    dtype: np.dtype
    size: Size  # of a typical row's picture
    is_free: bool  # whether pictures may have other sizes
    step: int  # The sides of a smaller picture are multiples of this.
    maps: Mapping[Size, ShrunkenMaps]  # for each smaller size that fits, from the largest down
    probes: Sequence[Mapping[str, Shape]]
    features: Sequence[Features]
    macs: int  # of the whole network, for one row


def first_convolution(network: Network) -> NetworkNode | None:
    """Return the first convolution that slides over two axes."""
    for node in network.nodes:
        if node.op_type == "Conv" and node.input[0] in network.activations:
            weight = network.constants.get(node.input[1])
            axes = node.attributes.get("kernel_shape") or (weight.shape[2:] if weight else ())
            if len(axes) == 2:
                return node
    return None


def find_trunk(working: WorkingModel) -> Trunk:
    """Return the network's trunk, or raise a `FixedSizeError` that says why it has none."""
    network, probes = working.network, working.probes
    convolution = first_convolution(network)
    if convolution is None:
        raise FixedSizeError("it has no convolution over a picture's height and width")
    if not probes or working.costs is None:
        raise FixedSizeError("the size of its pictures is unknown")
    picture = _find_picture(network, convolution, probes[0])
    height, width = (probes[0][picture.name][axis] for axis in picture.axes)
    follower = MapFollower(network, probes)

    def follow(size: Size) -> ShrunkenMaps:
        return follower.follow(picture.name, dict(zip(picture.axes, size, strict=True)))

    try:
        whole = follow((height, width))
    except FixedSizeError:
        if _has_attention(network):
            raise FixedSizeError(
                "it has attention, and a transformer's positions are tied to its picture's size"
            ) from None
        raise
    for name in network.outputs:
        if name in whole.lengths:
            raise FixedSizeError(
                f"its output {name!r} has a value for each position, as a detector's or a "
                "segmenter's has"
            )

    shortest_map = min(min(lengths.values()) for lengths in whole.lengths.values())
    step, maps = sizes.fitting_sizes((height, width), shortest_map, follow)
    if network.opset < OPSET:
        raise FixedSizeError(f"a smooth resize needs opset {OPSET}: export it again with that")
    weight = network.constants.get(convolution.input[1])
    return Trunk(
        picture=picture,
        dtype=np.dtype(weight.dtype.numpy() if weight else np.float32),
        size=(height, width),
        is_free=_may_have_other_sizes(network, picture, probes),
        step=step,
        maps=maps,
        probes=probes,
        features=_find_features(working, whole),
        macs=working.costs.total_macs,
    )


def _find_picture(
    network: Network, convolution: NetworkNode, shapes: Mapping[str, Shape]
) -> Picture:
    """Walk back from the first convolution, through padding, transposes and normalisation.

    The resize must come before any padding. Of the places that remain, the best is the earliest
    with its channels first, since that is the graph's own input if the model has a card.
    """
    places = [Picture(convolution.input[0], _CHANNELS_FIRST)]
    channels = shapes[convolution.input[0]][1]
    while node := network.producers.get(places[-1].name):
        order = places[-1].order
        sources = [name for name in node.input if name in network.activations]
        if node.op_type == "Pad":
            places = [Picture(node.input[0], order)]
        elif node.op_type == "Transpose":
            permutation = node.attributes.get("perm", _CHANNELS_FIRST[::-1])
            places.append(Picture(node.input[0], tuple(permutation[axis] for axis in order)))
        elif node.op_type in (*_NORMALISING, "Identity") and len(sources) == 1:
            others = [shapes[name] for name in node.input if name not in sources]
            keeps_shape = shapes[sources[0]] == shapes[node.output[0]]
            if not keeps_shape or any(np.prod(shape) > channels for shape in others):
                break
            places.append(Picture(sources[0], order))
        else:
            break
    return next((one for one in places[::-1] if one.order == _CHANNELS_FIRST), places[0])


def varies(name: str, probes: Sequence[Mapping[str, Shape]]) -> bool:
    """Say whether a row of a tensor has another shape in some probe."""
    return len({probe[name][1:] for probe in probes}) > 1


def _may_have_other_sizes(
    network: Network, picture: Picture, probes: Sequence[Mapping[str, Shape]]
) -> bool:
    """A model with free axes may fail on the other size that was probed, yet take a third."""
    is_untried = any(
        not all(isinstance(length, int) for length in (port.shape or ())[1:])
        and not varies(port.name, probes)
        and picture.name in network.downstream([port.name])
        for port in network.input_ports
    )
    return is_untried or varies(picture.name, probes)


def _has_attention(network: Network) -> bool:
    return any(
        node.op_type == "Attention"
        or (node.op_type == "MatMul" and all(name in network.activations for name in node.input))
        for node in network.nodes
    )


def _find_features(working: WorkingModel, whole: ShrunkenMaps) -> list[Features]:
    """Return the last pools' results that go into a free layer, or into no layer at all.

    A correction before any other node would stand in the way of pruning those channels.
    """
    network = working.network
    heads = {layer.uses[0].source: layer for layer in working.free if _can_be_head(network, layer)}
    layer_results = {use.result for layer in working.layers for use in layer.uses}
    found = []
    for name in whole.pooled:
        later = network.downstream([name])
        if not later.isdisjoint(whole.lengths):  # It is a gate, as in squeeze-and-excitation.
            continue
        while (reader := network.only_reader(name)) and reader.op_type in _PASSING_ON:
            name = reader.output[0]
        shape = working.probes[0][name]
        if len(shape) < 2 or shape[0] != (binding.fixed_batch(network.input_ports) or 1):
            continue
        head = heads.get(name) if network.only_reader(name) else None
        if (head and head.inputs == np.prod(shape[1:])) or later.isdisjoint(layer_results):
            found.append((name, shape[1:], head))
    values = PartialSession(network, [name for name, *_ in found])(working.row)
    return [
        Features(name, row_shape, values[name].dtype, head)
        for name, row_shape, head in found
        if values[name].dtype.kind == "f"
    ]


def _can_be_head(network: Network, layer: Layer) -> bool:
    if layer.skip_reason or not layer.refit_target or layer.groups * layer.taps > 1:
        return False
    return not network.producers[layer.uses[0].result].attributes.get("transA")
