"""The factorisations as shapes: which factors each has, and what they cost. No numbers yet."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from compress.layers import Layer

Extent = tuple[tuple[int, ...], tuple[int, ...]]  # the positions along each axis: in, then out


class Choice(NamedTuple):
    """A factorisation and the ranks, in each group, between its factors.

    - `svd`: the whole kernel, then pointwise.
    - `spatial`: 1×k, then k×1.
    - `tucker1`: pointwise, then the whole kernel.
    - `tucker2`: pointwise, the whole kernel, pointwise.
    - `cp`: pointwise, a depthwise kernel, pointwise.
    """

    method: str
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Factor:
    """`axes` are those on which it has the layer's kernel, stride, padding and dilation."""

    outputs: int
    inputs: int
    axes: tuple[int, ...] = ()
    depthwise: bool = False

    def taps(self, layer: Layer) -> int:
        return math.prod(layer.kernel[axis] for axis in self.axes)

    def size(self, layer: Layer) -> int:
        return layer.groups * self.outputs * self.taps(layer) * self.inputs


def methods(layer: Layer) -> list[str]:
    if layer.taps == 1 or layer.wide:
        return ["svd"]
    splits = 1 < layer.kernel[-1] < layer.taps
    return ["svd", *["spatial"] * splits, "tucker1", "tucker2", "cp"]


def factors(layer: Layer, choice: Choice | None) -> list[Factor]:
    """Return the factors in running order. With no choice, the layer is its only factor."""
    axes, inputs, outputs = tuple(range(len(layer.kernel))), layer.inputs, layer.outputs
    if choice is None:
        return [Factor(outputs, inputs, axes)]
    first, last = choice.ranks[0], choice.ranks[-1]
    match choice.method:
        case "svd":
            return [Factor(first, inputs, axes), Factor(outputs, first)]
        case "spatial":
            return [Factor(first, inputs, axes[-1:]), Factor(outputs, first, axes[:-1])]
        case "tucker1":
            return [Factor(first, inputs), Factor(outputs, first, axes)]
        case "tucker2":
            return [Factor(first, inputs), Factor(last, first, axes), Factor(outputs, last)]
    return [Factor(first, inputs), Factor(first, 1, axes, depthwise=True), Factor(outputs, first)]


def parameters(layer: Layer, choice: Choice | None) -> int:
    return sum(factor.size(layer) for factor in factors(layer, choice))


def macs(layer: Layer, choice: Choice | None, extents: Sequence[Extent]) -> int:
    """Count multiply-accumulates over the layer's uses. An extent's first axis is the batch."""
    total = 0
    for use, (before, after) in zip(layer.uses, extents, strict=True):
        chain = factors(layer, choice)[:: -1 if use.flipped else 1]
        sizes = list(before)
        for factor in chain[use.lookup :]:
            for axis in factor.axes:
                sizes[axis + 1] = after[axis + 1]
            total += math.prod(sizes) * factor.size(layer)
    return total


def ranks_up_to(layer: Layer, limit: int) -> list[int]:
    """Return the ranks worth telling apart: steps of 2%, and all that are `aligned`."""
    steps = {round(1.02**power) for power in range(int(math.log(max(limit, 1), 1.02)) + 1)}
    if len(layer.kernel) == 2 and layer.groups == 1:
        # With other channel counts, onnxruntime leaves its blocked layout, at half the speed.
        steps = {rank if rank < 8 else rank - rank % 4 for rank in steps}
    return sorted(steps.union(filter(aligned, range(1, limit + 1))))


def aligned(rank: int) -> bool:
    """Say whether a rank fills SIMD blocks: 8, then multiples of 16, four in each octave."""
    return rank in (4, 8) or rank % max(16, 2 ** (int(rank).bit_length() - 3)) == 0
