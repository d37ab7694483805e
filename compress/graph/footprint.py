"""The terms in which a technique tells a budget what it would do to a model.

A technique finds sites, and has candidates for each. A candidate's footprint says how the sizes of
the layers would change. Any budget can price a footprint without knowing the technique.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network

# One choice for a site, such as a rank. Only its technique reads it, and it must suit JSON.
Candidate = tuple[Any, ...]


@dataclass(frozen=True)
class Passage:
    """The nodes between the layers of a site, such as attention's, whose cost shrinks with it."""

    name: str
    results: tuple[str, ...]  # the first output of each node
    parameters: int  # the number of the site's values, such as biases, outside any layer's weight


@dataclass(frozen=True, eq=False)
class Site:
    """A place in the model where one technique chooses one candidate, or none."""

    technique: str
    name: str
    layers: tuple[Layer, ...]  # the layers whose statistics are gathered for the site
    covariances: bool = True  # whether those statistics include covariances, or only ranges
    passage: Passage | None = None
    detail: Any = None  # whatever else the technique needs to remember about the site


class Skipped(NamedTuple):
    """Something that a technique found and cannot change, with the reason to give the user."""

    name: str
    kind: str  # "layer", or what it is in the plural, such as "heads" or "tokens"
    reason: str
    technique: str = ""  # The job fills this in.


class Factor(NamedTuple):
    """One of the smaller layers that replace a factorised layer, and run one after another."""

    width: int  # its output channels. The last factor has the layer's own, whatever this says
    axes: tuple[int, ...] = ()  # where it has the layer's kernel, stride, padding and dilation
    depthwise: bool = False


@dataclass(frozen=True)
class WeightFormat:
    """A way to store a layer's weights, such as int8 with a scale for each channel."""

    name: str
    weight_bytes: float  # the size of one weight
    channel_bytes: tuple[int, int]  # the extra bytes for each input channel and each output channel
    # Puts a network's layers in this format, to be timed. None if they would run as fast as before.
    convert: Callable[[Network], Network] | None = field(compare=False)


class Overhead(NamedTuple):
    """The work for one row of the nodes that a candidate adds, such as a Resize."""

    follows: str  # the tensor that they start from. If another site shrinks it, they shrink too
    macs: float = 0
    values: float = 0  # how many they write. Each takes about as long as one sum of an Add


class FewerPositions(NamedTuple):
    """What a candidate does to the number of tokens or pixels that a network computes."""

    # The share of its values that each shrunken tensor keeps. For attention's scores, that is the
    # square of the share of the tokens.
    shares: Mapping[str, float]
    overhead: Overhead | None = None


class Change(NamedTuple):
    """What a candidate does to one layer or passage. The default changes nothing."""

    inputs: int = 0  # the input channels that are removed from each group
    outputs: int = 0  # the output channels that are removed from each group
    factors: tuple[Factor, ...] | None = None
    weight_format: WeightFormat | None = None
    share: float = 1.0  # the share of its cost that remains, which is 0 if it is removed
    positions: float = 1.0  # the share of its work that remains, as it has fewer tokens or pixels
    overhead: Overhead | None = None  # for the piece that stands for the nodes that a site adds


Footprint = Mapping[str, Change]  # by the name of a layer or a passage


def combine_changes(changes: Iterable[Change]) -> Change:
    """Return the joint effect of several changes to one layer."""
    total = Change()
    for change in changes:
        total = Change(
            total.inputs + change.inputs,
            total.outputs + change.outputs,
            change.factors or total.factors,
            change.weight_format or total.weight_format,
            total.share * change.share,
            total.positions * change.positions,
            change.overhead or total.overhead,
        )
    return total


class SizedFactor(NamedTuple):
    """A `Factor` with its channel counts in each group worked out for a particular layer."""

    outputs: int
    inputs: int
    axes: tuple[int, ...]
    depthwise: bool
    strided: tuple[int, ...]  # the spatial axes on which earlier factors have applied the stride

    def taps(self, layer: Layer) -> int:
        """Return the number of positions in the factor's kernel."""
        return math.prod(layer.kernel[axis] for axis in self.axes)

    def size(self, layer: Layer) -> int:
        """Return the number of the factor's weights."""
        return layer.groups * self.outputs * self.taps(layer) * self.inputs


def sized_factors(layer: Layer, change: Change) -> list[SizedFactor]:
    """Return the changed layer's factors in running order. An unfactorised layer has just one."""
    factors = change.factors or (Factor(0, tuple(range(len(layer.kernel)))),)
    sized = []
    inputs = layer.inputs - change.inputs
    strided: tuple[int, ...] = ()
    for index, (width, axes, depthwise) in enumerate(factors):
        is_last = index == len(factors) - 1
        outputs = layer.outputs - change.outputs if is_last else width
        sized.append(SizedFactor(outputs, 1 if depthwise else inputs, axes, depthwise, strided))
        inputs = outputs
        strided += axes
    return sized


def parameters(layer: Layer, change: Change) -> Any:
    """Count the changed layer's weights. Factors' widths may be arrays, to count many at once."""
    count = sum(factor.size(layer) for factor in sized_factors(layer, change))
    return count if change.share == 1 else round(count * change.share)


def is_simd_aligned(width: int) -> bool:
    """Say whether a channel count is one of the sizes that are tried when speed is what counts.

    They fill SIMD registers: 4, 8, and multiples of 16, thinned to four in each doubling.
    """
    step = max(16, 2 ** (int(width).bit_length() - 3))
    return width in (4, 8) or width % step == 0


def explain_skips(reasons: Iterable[str]) -> str:
    """Return the commonest reasons for skipping layers, as sentences to end a message with."""
    commonest = Counter(reasons).most_common(3)
    return "".join(f" Left {count}: {reason}." for reason, count in commonest)
