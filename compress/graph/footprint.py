"""Sites, and what a candidate does to the size of the layers. Techniques speak it to budgets."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network

Candidate = tuple[Any, ...]  # only its technique reads it, and JSON must be able to hold it


@dataclass(frozen=True)
class Passage:
    """The work between a site's layers, such as attention, whose cost shrinks with the site."""

    name: str
    results: tuple[str, ...]  # of its nodes
    parameters: int


@dataclass(frozen=True, eq=False)
class Site:
    """A place where one technique chooses one candidate, or none.

    The statistics of `layers` are gathered for it: their ranges, and their covariances if asked.
    """

    technique: str
    name: str
    layers: tuple[Layer, ...]
    covariances: bool = True
    passage: Passage | None = None
    detail: Any = None  # the technique's own


class Skipped(NamedTuple):
    """Something that a technique found and cannot change."""

    name: str
    kind: str
    reason: str


class Factor(NamedTuple):
    """One of the products that stand for a layer. The last has the layer's outputs as `width`."""

    width: int
    axes: tuple[int, ...] = ()  # on which it has the layer's kernel, stride, padding and dilation
    depthwise: bool = False


@dataclass(frozen=True)
class WeightFormat:
    """A way to hold a layer's weights. If its time differs, `convert` gives a network that form."""

    name: str
    weight_bytes: float
    channel_bytes: tuple[int, int]  # beside each input, and each output
    convert: Callable[[Network], Network] | None = field(compare=False)


class Change(NamedTuple):
    """What becomes of a layer or a passage. Several techniques' changes combine."""

    inputs: int = 0  # channels removed from each group
    outputs: int = 0
    factors: tuple[Factor, ...] | None = None
    weight_format: WeightFormat | None = None
    share: float = 1.0  # of its cost that remains: 0 for a layer that is gone


Footprint = Mapping[str, Change]  # by the name of a layer or a passage


def combine_changes(changes: Iterable[Change]) -> Change:
    inputs, outputs, stages, storage, share = Change()
    for more in changes:
        inputs, outputs, share = inputs + more.inputs, outputs + more.outputs, share * more.share
        stages, storage = more.factors or stages, more.weight_format or storage
    return Change(inputs, outputs, stages, storage, share)


class SizedFactor(NamedTuple):
    """A stage with its sizes. `strided` are the axes that earlier stages have already shrunk."""

    outputs: int
    inputs: int
    axes: tuple[int, ...]
    depthwise: bool
    strided: tuple[int, ...]

    def taps(self, layer: Layer) -> int:
        return math.prod(layer.kernel[axis] for axis in self.axes)

    def size(self, layer: Layer) -> int:
        return layer.groups * self.outputs * self.taps(layer) * self.inputs


def sized_factors(layer: Layer, change: Change) -> list[SizedFactor]:
    """Return what the changed layer computes, in running order."""
    stages = change.factors or (Factor(0, tuple(range(len(layer.kernel)))),)
    inputs, strided, found = layer.inputs - change.inputs, tuple[int, ...](), []
    for index, (width, axes, depthwise) in enumerate(stages):
        width = width if index < len(stages) - 1 else layer.outputs - change.outputs
        found.append(SizedFactor(width, 1 if depthwise else inputs, axes, depthwise, strided))
        inputs, strided = width, strided + axes
    return found


def parameters(layer: Layer, change: Change) -> Any:
    """Count the changed layer's weights. Widths may be arrays, to count many at once."""
    count = sum(product.size(layer) for product in sized_factors(layer, change))
    return count if change.share == 1 else round(count * change.share)


def is_simd_aligned(width: int) -> bool:
    """Say whether a width fills SIMD blocks: 8, then multiples of 16, four in each octave."""
    return width in (4, 8) or width % max(16, 2 ** (int(width).bit_length() - 3)) == 0


def explain_skips(reasons: Iterable[str]) -> str:
    """Return the commonest reasons for leaving layers, as sentences to end a message with."""
    return "".join(f" Left {count}: {why}." for why, count in Counter(reasons).most_common(3))
