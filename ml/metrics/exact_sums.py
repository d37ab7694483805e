"""Add floats with no rounding, so that a sum is the same in any order and any grouping."""

from fractions import Fraction

import numpy as np

from ndspark.ml.metrics.arrays import unique_pairs

ExactSum = int | Fraction | float  # It is a float only if it is infinite or NaN.

_SIGNIFICAND_BITS = 53  # A float64 has this many.
# A significand is summed in two halves, so that an int64 holds the sum of 2**36 of them.
_HALF_BITS = 26


def exact_sums(values: np.ndarray, bins: np.ndarray, bin_count: int) -> list[ExactSum]:
    """Do what `np.bincount(bins, values, bin_count)` does, but exactly."""
    if values.dtype.kind != "f" or _are_small_integers(values):
        totals = np.zeros(bin_count, np.int64)
        np.add.at(totals, bins, values.astype(np.int64))
        return list[ExactSum](totals.tolist())
    finite = np.isfinite(values)
    sums = _sums_of_finite(values[finite], bins[finite], bin_count)
    for index, value in zip(bins[~finite].tolist(), values[~finite].tolist(), strict=True):
        sums[index] += value
    return sums


def _are_small_integers(values: np.ndarray) -> bool:
    return bool(((abs(values) < 2**_HALF_BITS) & (values == np.floor(values))).all())


def _sums_of_finite(values: np.ndarray, bins: np.ndarray, bin_count: int) -> list[ExactSum]:
    """Sum floats as integers, since each is an integer significand times a power of two.

    NumPy adds the significands that share a bin and an exponent. Python's integers, which have no
    limit, then add those few sums, each shifted by its exponent.
    """
    fractions, exponents = np.frexp(values.astype(np.float64))
    significands = np.ldexp(fractions, _SIGNIFICAND_BITS).astype(np.int64)
    lowest_exponent = int(exponents.min(initial=0))
    pair_bins, pair_shifts, pair_index = unique_pairs(bins, exponents - lowest_exponent)

    high_halves, low_halves = np.divmod(significands, 2**_HALF_BITS)
    high_sums, low_sums = np.zeros((2, len(pair_bins)), np.int64)
    np.add.at(high_sums, pair_index, high_halves)
    np.add.at(low_sums, pair_index, low_halves)

    numerators = [0] * bin_count
    for index, shift, high, low in zip(
        pair_bins.tolist(), pair_shifts.tolist(), high_sums.tolist(), low_sums.tolist(), strict=True
    ):
        numerators[index] += ((high << _HALF_BITS) + low) << shift
    denominator = 2 ** (_SIGNIFICAND_BITS - lowest_exponent)
    return [Fraction(numerator, denominator) for numerator in numerators]
