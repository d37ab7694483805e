"""Round a weight to int8, with a scale for each output channel. Arrays in, arrays out.

A weight is `(groups, outputs, patch)`. `max_integer` is the largest absolute value that it may get.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy.linalg

from ndspark.compress.graph.layers import Layer
from ndspark.compress.techniques.quantize import gptq

INT8_MAX = 127
# The largest integer weight that every CPU can multiply by. Without VNNI, x86 adds pairs of
# products in 16 bits, which larger weights would overflow.
SAFE_MAX = 63

_MAX_GPTQ_INPUTS = 1200  # A longer patch is rounded in parts, as time grows with this squared.
_DAMPING = 0.01  # of the median input's variance, added to a covariance's diagonal


@dataclass(frozen=True)
class Int8Weight:
    """A rounded weight. Its zero point is always 0."""

    values: np.ndarray  # int8 (groups, outputs, patch)
    scales: np.ndarray  # float32 (groups, outputs)

    def dequantise(self) -> np.ndarray:
        return self.values * self.scales[..., None]


def max_integer_for(layer: Layer, max_integer: int) -> int:
    """A depthwise kernel widens its products before it adds them, so it can use all 8 bits."""
    return INT8_MAX if layer.is_depthwise and layer.outputs == 1 else max_integer


def round_to_float16(weight: np.ndarray) -> tuple[np.ndarray, np.float32]:
    """Return float16 values, and the power of two by which they give the weight.

    float16 has all its digits only from 6e-5 to 65,504. So the largest weight is brought near the
    top of that range, which keeps the digits of weights that are up to 5e8 times as small.
    """
    _, exponent = np.frexp(max(weight.max(), -weight.min()))
    scale = np.ldexp(np.float32(1), max(exponent - 15, np.finfo(np.float32).minexp))
    return (weight / scale).astype(np.float16), scale


def channel_scales(weight: np.ndarray, max_integer: int) -> np.ndarray:
    """Return the scales, `(groups, outputs)`, that take each output's peak to `max_integer`."""
    peaks = np.maximum(weight.max(axis=2), -weight.min(axis=2))
    min_peak = 1e-4 * peaks.max() + 1e-20  # A channel of zeros needs a usable scale too.
    return (np.maximum(peaks, min_peak) / max_integer).astype(np.float32)


def round_to_nearest(weight: np.ndarray, max_integer: int) -> Int8Weight:
    scales = channel_scales(weight, max_integer)
    return Int8Weight(np.rint(weight / scales[..., None]).astype(np.int8), scales)


def round_by_gptq(
    weight: np.ndarray, max_integer: int, covariance: np.ndarray, taps: int = 1
) -> Int8Weight:
    """Round for the least output error, given the patches' covariance `(groups, patch, patch)`.

    The inputs with the most variance go first, while the most others can still make up for them.
    """
    scales = channel_scales(weight, max_integer)
    values = np.empty(weight.shape, np.int8)
    parts = _split_patch(weight.shape[2], taps)
    for group, group_covariance in enumerate(covariance):
        variances = np.diagonal(group_covariance)
        for part in parts:
            inputs = part[np.argsort(-variances[part], kind="stable")]
            scaled = (weight[group][:, inputs] / scales[group][:, None]).T.copy()
            part_covariance = group_covariance.take(inputs, 0).take(inputs, 1)
            values[group][:, inputs] = _gptq_integers(scaled, part_covariance, max_integer).T
    return Int8Weight(values, scales)


def _split_patch(patch_size: int, taps: int) -> list[np.ndarray]:
    """Split a patch's indices by channel, so that the closely correlated taps stay together."""
    by_tap = np.arange(patch_size).reshape(taps, -1)
    part_count = math.ceil(patch_size / _MAX_GPTQ_INPUTS)
    return [part.ravel() for part in np.array_split(by_tap, part_count, axis=1)]


def _gptq_integers(scaled: np.ndarray, covariance: np.ndarray, max_integer: int) -> np.ndarray:
    """Round `(inputs, outputs)` to whole numbers. The covariance is damped in place."""
    diagonal = np.einsum("ii->i", covariance)  # This is a view.
    diagonal += _DAMPING * np.median(diagonal) + 1e-3 * diagonal + 1e-20
    # The lower Cholesky factor of the reversed matrix, reversed again, is GPTQ's upper one.
    upper = scipy.linalg.cholesky(covariance[::-1, ::-1], lower=True)[::-1, ::-1]
    integers = np.empty_like(scaled)

    def round_input(index: int, aim: np.ndarray) -> np.ndarray:
        # On short rows, this is much quicker than `np.clip`.
        return np.minimum(np.maximum(np.rint(aim), -max_integer), max_integer, out=integers[index])

    gptq.round_in_turn(scaled, gptq.feedback_matrix(upper), round_input)
    return integers
