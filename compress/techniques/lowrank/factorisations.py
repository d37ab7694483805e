"""The methods of factorising a layer, and the shapes of their factors. No weights are read here."""

import math
from typing import Any, NamedTuple

from ndspark.compress.graph import footprint
from ndspark.compress.graph.footprint import Change, Factor, SizedFactor, is_simd_aligned
from ndspark.compress.graph.layers import Layer

_RANK_RATIO = 1.02  # Ranks that differ by less than 2% are not worth telling apart.


class Factorisation(NamedTuple):
    """A method, with the number of channels that each group has between its factors.

    The factors of each method are these, in running order:

    - `svd`: the whole kernel, then pointwise.
    - `spatial`: 1×k, then k×1.
    - `tucker1`: pointwise, then the whole kernel.
    - `tucker2`: pointwise, the whole kernel, pointwise.
    - `cp`: pointwise, a depthwise kernel, pointwise.
    """

    method: str
    ranks: tuple[int, ...]  # `tucker2` has an input rank and an output rank. The others have one.


def methods_for(layer: Layer) -> list[str]:
    """Return the methods that suit a layer.

    Without a kernel they would all equal `svd`. A wide layer's covariance is that of its outputs,
    which serves only `svd`.
    """
    if layer.taps == 1 or layer.is_wide:
        return ["svd"]
    can_split_kernel = 1 < layer.kernel[-1] < layer.taps
    if can_split_kernel:
        return ["svd", "spatial", "tucker1", "tucker2", "cp"]
    return ["svd", "tucker1", "tucker2", "cp"]


def of_rank_one(method: str) -> Factorisation:
    """Return a method's smallest factorisation."""
    return Factorisation(method, (1, 1) if method == "tucker2" else (1,))


def layer_change(layer: Layer, factorisation: Factorisation) -> Change:
    """Describe a factorisation's factors in the terms that budgets price."""
    axes = tuple(range(len(layer.kernel)))
    rank = factorisation.ranks[0]
    output_rank = factorisation.ranks[-1]
    outputs = 0  # The last factor always has the layer's outputs, so its width is not read.
    factors = {
        "svd": (Factor(rank, axes), Factor(outputs)),
        "spatial": (Factor(rank, axes[-1:]), Factor(outputs, axes[:-1])),
        "tucker1": (Factor(rank), Factor(outputs, axes)),
        "tucker2": (Factor(rank), Factor(output_rank, axes), Factor(outputs)),
        "cp": (Factor(rank), Factor(rank, axes, depthwise=True), Factor(outputs)),
    }
    return Change(factors=factors[factorisation.method])


def factor_shapes(layer: Layer, factorisation: Factorisation) -> list[SizedFactor]:
    """Return the channel counts and kernel axes of each factor, in running order."""
    return footprint.sized_factors(layer, layer_change(layer, factorisation))


def count_parameters(layer: Layer, factorisation: Factorisation) -> Any:
    """Count the factors' weights. The ranks may be arrays, which gives an array of counts."""
    return footprint.parameters(layer, layer_change(layer, factorisation))


def ranks_to_try(layer: Layer, max_rank: int) -> list[int]:
    """Return rising ranks about 2% apart, and all the sizes that suit SIMD kernels among them."""
    max_power = int(math.log(max(max_rank, 1), _RANK_RATIO))
    ranks = {round(_RANK_RATIO**power) for power in range(max_power + 1)}
    if len(layer.kernel) == 2 and layer.groups == 1:
        # Unless a 2D convolution has under 8 channels or a multiple of 4, onnxruntime cannot use
        # its blocked memory layout, and runs at half the speed.
        ranks = {rank if rank < 8 else rank - rank % 4 for rank in ranks}
    ranks.update(rank for rank in range(1, max_rank + 1) if is_simd_aligned(rank))
    return sorted(ranks)
