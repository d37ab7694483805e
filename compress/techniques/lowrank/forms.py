"""The factorisations as shapes: which stages each has, and which ranks. No numbers yet."""

import math
from typing import Any, NamedTuple

from ndspark.compress.graph import footprint
from ndspark.compress.graph.footprint import Change, Factor, SizedFactor, is_simd_aligned
from ndspark.compress.graph.layers import Layer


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


def methods(layer: Layer) -> list[str]:
    if layer.taps == 1 or layer.is_wide:
        return ["svd"]
    splits = 1 < layer.kernel[-1] < layer.taps
    return ["svd", *["spatial"] * splits, "tucker1", "tucker2", "cp"]


def change(layer: Layer, choice: Choice) -> Change:
    axes, first, last = tuple(range(len(layer.kernel))), choice.ranks[0], choice.ranks[-1]
    stages = {
        "svd": (Factor(first, axes), Factor(0)),
        "spatial": (Factor(first, axes[-1:]), Factor(0, axes[:-1])),
        "tucker1": (Factor(first), Factor(0, axes)),
        "tucker2": (Factor(first), Factor(last, axes), Factor(0)),
        "cp": (Factor(first), Factor(first, axes, depthwise=True), Factor(0)),
    }
    return Change(factors=stages[choice.method])


def factors(layer: Layer, choice: Choice) -> list[SizedFactor]:
    return footprint.sized_factors(layer, change(layer, choice))


def parameters(layer: Layer, choice: Choice) -> Any:
    return footprint.parameters(layer, change(layer, choice))


def ranks_up_to(layer: Layer, limit: int) -> list[int]:
    """Return the ranks worth telling apart: steps of 2%, and all that are `is_simd_aligned`."""
    steps = {round(1.02**power) for power in range(int(math.log(max(limit, 1), 1.02)) + 1)}
    if len(layer.kernel) == 2 and layer.groups == 1:
        # With other channel counts, onnxruntime leaves its blocked layout, at half the speed.
        steps = {rank if rank < 8 else rank - rank % 4 for rank in steps}
    return sorted(steps.union(filter(is_simd_aligned, range(1, limit + 1))))
