"""Round a matrix in blocks, each with its own scale and zero point. Arrays in, arrays out.

A weight is `(outputs, inputs)`, and its blocks lie along the inputs. While it is rounded, it is
held as `(blocks, BLOCK_SIZE, outputs)`, so that each input's weights are contiguous.
"""

import math
from dataclasses import dataclass

import numpy as np

from ndspark.compress.techniques.blockwise.covariance import FactoredCovariance
from ndspark.compress.techniques.quantize import gptq

BLOCK_SIZE = 32

# A column's scale follows these powers of the size of its weights, and of the size of its input.
_WEIGHT_POWER = 0.7
_INPUT_POWER = 0.35
_RANGE_SHARES = (1.0, 0.94, 0.88)  # A block may clip the ends of its range, to get a finer scale.
_MIN_BLOCK_SCALE = 1e-4  # This is still a normal number in float16.
# To bound memory, a weight is rounded in parts of about so many values. But GPTQ loops over the
# inputs for each part, so there is at most one part for every so many outputs.
_VALUES_PER_PART = 2**21
_OUTPUTS_PER_PART = 512


@dataclass(frozen=True)
class BlockwiseWeight:
    """A rounded weight, which stands for `(values - zero_points) * scales * column_scales`.

    If the inputs do not fill the last block, its remaining values stand for zeros.
    """

    bits: int
    values: np.ndarray  # uint8 (outputs, blocks, BLOCK_SIZE)
    zero_points: np.ndarray  # uint8 (outputs, blocks)
    scales: np.ndarray  # float16 (outputs, blocks), of which the largest is about 2**10
    column_scales: np.ndarray  # float32 (inputs,)

    def dequantise(self) -> np.ndarray:
        """Return the weight in float32, as `(outputs, inputs)`."""
        centred = self.values.astype(np.float32) - self.zero_points[..., None]
        padded = (centred * self.scales[..., None]).reshape(len(centred), -1)
        return padded[:, : len(self.column_scales)] * self.column_scales


def round_in_blocks(
    weight: np.ndarray, bits: int, covariance: FactoredCovariance | None = None
) -> BlockwiseWeight:
    """Round a weight by GPTQ, or if its inputs' covariance is unknown, to the nearest values."""
    max_integer = 2**bits - 1
    column_scales = _column_scales(weight, covariance, bits)
    feedback = error_costs = None
    if covariance:
        # Dividing a column by its scale is like multiplying its input by that.
        input_scales = column_scales / column_scales.max()
        feedback = gptq.feedback_matrix(covariance.upper * input_scales[covariance.order, None])
        if bits < 8:  # With 256 levels, a search for better block parameters gains too little.
            error_costs = _error_costs(covariance.residual_energies * input_scales**2)

    part_count = min(
        math.ceil(weight.size / _VALUES_PER_PART), math.ceil(len(weight) / _OUTPUTS_PER_PART)
    )
    all_values, all_zero_points, all_scales = [], [], []
    for part in np.array_split(weight, part_count):
        blocks = _to_blocks(part, column_scales)
        if error_costs is None:
            scales, zero_points = _min_max_block_params(blocks, max_integer)
        else:
            scales, zero_points = _search_block_params(blocks, max_integer, error_costs)
        values = np.clip(np.rint(blocks / scales[:, None]) + zero_points[:, None], 0, max_integer)
        if covariance and feedback is not None:
            by_input = values.reshape(-1, len(part))  # This is a view.
            by_input[covariance.order] = _gptq_integers(
                blocks, covariance.order, feedback, scales, zero_points, max_integer
            )
        all_values.append(values.transpose(2, 0, 1).astype(np.uint8))
        all_zero_points.append(zero_points.T.astype(np.uint8))
        all_scales.append(scales.T.astype(np.float16))
    return BlockwiseWeight(
        bits,
        np.concatenate(all_values),
        np.concatenate(all_zero_points),
        np.concatenate(all_scales),
        column_scales,
    )


def one_bit_errors(weight: np.ndarray, covariance: FactoredCovariance | None) -> np.ndarray:
    """Predict each output's mean squared error, if each block's scale were its whole range.

    For any number of bits, divide that by `(2**bits - 1)**2`. With no covariance, the result is the
    mean squared error of each row's weights themselves, which is what a table's look-up returns.
    """
    column_scales = _column_scales(weight, covariance, bits=0)
    inputs = len(column_scales)
    energies = covariance.undamped_residual_energies() if covariance else 1 / inputs
    scaled_energies = energies * column_scales.astype(float) ** 2
    block_energies = np.add.reduceat(scaled_energies, range(0, inputs, BLOCK_SIZE))
    errors = []
    for part in np.array_split(weight, math.ceil(weight.size / _VALUES_PER_PART)):
        ranges = np.ptp(_to_blocks(part, column_scales), axis=1)  # (blocks, outputs)
        errors.append(block_energies @ ranges**2 / 12)  # Rounding's variance is scale**2 / 12.
    return np.concatenate(errors)


def _column_scales(
    weight: np.ndarray, covariance: FactoredCovariance | None, bits: int
) -> np.ndarray:
    """Return what to divide each column by: less where its input is large or its weights small.

    This is AWQ (Lin et al., 2023), except that an input's size is the part that GPTQ cannot cancel.
    """
    weight_sizes = np.sqrt(np.einsum("oi,oi->i", weight, weight, dtype=float) / len(weight))
    scales = np.maximum(weight_sizes, weight_sizes.max() / 1e3 + 1e-30) ** _WEIGHT_POWER
    if covariance:
        scales /= covariance.residual_energies ** (_INPUT_POWER / 2)
    # A factor for all the columns brings the blocks' largest scale to about 2**10, so that those
    # fit in float16 whatever the size of the weights.
    peaks = np.maximum(weight.max(axis=0), -weight.min(axis=0))
    largest = (peaks / scales).max()
    if largest == 0:
        largest = 1 / scales.max()
    return (scales * largest / 2 ** (bits + 9)).astype(np.float32)


def _to_blocks(weight: np.ndarray, column_scales: np.ndarray) -> np.ndarray:
    """Divide a weight's columns by their scales, and pad it to `(blocks, BLOCK_SIZE, outputs)`."""
    outputs, inputs = weight.shape
    padded = np.zeros((math.ceil(inputs / BLOCK_SIZE) * BLOCK_SIZE, outputs), np.float32)
    np.divide(weight.T, column_scales[:, None], out=padded[:inputs])
    return padded.reshape(-1, BLOCK_SIZE, outputs)


def _error_costs(energies: np.ndarray) -> np.ndarray:
    """Return the relative cost of a squared error at each input, as `(blocks, 1, BLOCK_SIZE)`."""
    # The energies are laid out in blocks as if they were a weight with one output.
    return _to_blocks(energies[None] / energies.max(), np.ones(len(energies), np.float32)).mT


def _block_ranges(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each block's lowest and highest value, widened to include zero."""
    return np.minimum(blocks.min(axis=1), 0), np.maximum(blocks.max(axis=1), 0)


def _centred_params(
    low: np.ndarray, high: np.ndarray, range_share: float, max_integer: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scales and the unrounded zero points that cover the middle of each range."""
    scales = np.maximum((high - low) * range_share / max_integer, _MIN_BLOCK_SCALE)
    scales = scales.astype(np.float16).astype(np.float32)  # as they will be stored
    return scales, (max_integer - (high + low) / scales) / 2


def _min_max_block_params(blocks: np.ndarray, max_integer: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the scales and zero points, each `(blocks, outputs)`, that span the blocks."""
    low, high = _block_ranges(blocks)
    scales, zero_points = _centred_params(low, high, 1.0, max_integer)
    return scales, np.clip(np.rint(zero_points), 0, max_integer)


def _search_block_params(
    blocks: np.ndarray, max_integer: int, error_costs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Try a few scales, each with two zero points, and return the best pair for every block."""
    low, high = _block_ranges(blocks)
    tried_scales, tried_zero_points, losses = [], [], []
    for range_share in _RANGE_SHARES:
        scales, unrounded = _centred_params(low, high, range_share, max_integer)
        scaled = blocks / scales[:, None]
        rounded = np.rint(scaled)
        for round_up in (0, 1):
            zero_points = np.clip(np.floor(unrounded) + round_up, 0, max_integer)
            lowest = -zero_points[:, None]
            errors = np.minimum(np.maximum(rounded, lowest), lowest + max_integer) - scaled
            losses.append((error_costs @ (errors * errors))[:, 0] * scales**2)
            tried_scales.append(scales)
            tried_zero_points.append(zero_points)
    best = np.argmin(losses, axis=0)
    return np.choose(best, tried_scales), np.choose(best, tried_zero_points)


def _gptq_integers(
    blocks: np.ndarray,
    order: np.ndarray,
    feedback: np.ndarray,
    scales: np.ndarray,
    zero_points: np.ndarray,
    max_integer: int,
) -> np.ndarray:
    """Round the inputs in `order`, each by its block's parameters. Return them in that order."""
    weight = blocks.reshape(-1, blocks.shape[2])[order]  # (inputs, outputs)
    block_of = order // BLOCK_SIZE
    integers = np.empty_like(weight)

    def round_input(index: int, aim: np.ndarray) -> np.ndarray:
        scale = scales[block_of[index]]
        zero_point = zero_points[block_of[index]]
        integers[index] = np.minimum(np.maximum(np.rint(aim / scale) + zero_point, 0), max_integer)
        return (integers[index] - zero_point) * scale

    gptq.round_in_turn(weight, feedback, round_input)
    return integers
