"""Let a MatMul's integer weights do the work of its bias, which saves a pass over its result.

A layer's inputs have directions in which they hardly vary: a norm's output, for one, lies in a
plane. If their mean is not zero in such a direction, weights along it add a constant to the result.
Reading the integers with a lower zero point adds an *offset* to every input, at no cost, and so
moves the mean away from zero. The smaller the weights' change then is, the less noise it adds.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network
from ndspark.compress.techniques.quantize import rounding
from ndspark.compress.techniques.quantize.activations import UINT8_MAX, QuantisationParams
from ndspark.compress.techniques.quantize.rounding import Int8Weight

_MIN_INPUTS = 256  # Fewer seldom have a direction to spare.
_OFFSETS = (0, 8, 32)  # in steps of the input's scale
# These are shares of the variance that rounding adds to the result anyway. A large offset makes
# the weights harder to round, which the second number stands for.
_MOST_ADDED_NOISE, _NOISE_PER_STEP = 0.1, 0.002


class AbsorbedBias(NamedTuple):
    """A weight that needs no bias, if its input is dequantised with this zero point."""

    weight: Int8Weight
    zero_point: int


class _Change(NamedTuple):
    """What to add to the weights, at an offset of so many steps."""

    steps: int
    input_mean: np.ndarray  # (inputs,), with the offset
    amounts: np.ndarray  # (outputs,)
    direction: np.ndarray  # (inputs,)
    added_noise: float


def biased_result(network: Network, layer: Layer) -> str | None:
    """Return the result of the Add of a layer's bias, if the weights may take its place."""
    if layer.op_type != "MatMul" or layer.itemsize != 4 or layer.inputs < _MIN_INPUTS:
        return None
    add = network.only_reader(layer.uses[0].result)
    if add and layer.bias and layer.bias in add.input and network.array(layer.bias).ndim == 1:
        return add.output[0]
    return None


def absorb_bias(
    weight: np.ndarray,
    bias: np.ndarray,
    mean: np.ndarray,
    covariance: np.ndarray,
    params: QuantisationParams,
    max_integer: int,
) -> AbsorbedBias | None:
    """Round `(outputs, inputs)` to stand for the bias too. Return None if that adds much noise.

    `mean` and `covariance` are those of the layer's input, as `params` round it.
    """
    step_variance = params.scale**2 / 12
    weight_variances = rounding.channel_scales(weight[None], max_integer) ** 2 / 12
    noise = step_variance * np.vdot(weight, weight)
    noise += rounding.LEFT_BY_GPTQ * weight_variances.sum() * np.trace(covariance)

    noisy = covariance.copy()
    np.einsum("ii->i", noisy)[:] += step_variance
    cholesky = scipy.linalg.cho_factor(noisy, overwrite_a=True)

    def change_at(steps: int) -> _Change:
        """Make up for what each output's mean would be short of, by least squares."""
        offset = np.float32(steps * params.scale)
        missing = bias - offset * weight.sum(axis=1)
        direction = scipy.linalg.cho_solve(cholesky, mean + offset)
        strength = 1 + (mean + offset) @ direction
        added_noise = missing @ missing / strength / max(noise, 1e-30)
        return _Change(steps, mean + offset, missing / strength, direction, added_noise)

    sign = 1 if params.zero_point > UINT8_MAX // 2 else -1  # The zero point must stay in uint8.
    changes = [change_at(sign * steps) for steps in _OFFSETS]
    best = min(changes, key=lambda one: one.added_noise + _NOISE_PER_STEP * abs(one.steps))
    if not best.added_noise <= _MOST_ADDED_NOISE:
        return None
    changed = weight + np.outer(best.amounts, best.direction)
    second_moment = covariance + np.outer(best.input_mean, best.input_mean)
    rounded = rounding.round_by_gptq(changed[None], max_integer, second_moment[None])
    return AbsorbedBias(rounded, params.zero_point - best.steps)
