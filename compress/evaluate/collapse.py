"""Notice when a slice of an output no longer follows the original's, however small that slice is.

An overall error can hide this. In a detector's output, for example, the confidences may all have
been rounded to zero, while the boxes beside them, which are far larger numbers, are right.
"""

from collections.abc import Collection

import numpy as np

from ndspark.compress.graph.patches import unpadded_positions
from ndspark.ml.graph.model.binding import Port

# For an output and an axis, an array of `(6, slices)`. For each slice along the axis it holds the
# count of values, and the sums of the original, its square, the new value, its square, and the
# squared error.
SliceSums = dict[tuple[str, int], np.ndarray]

_WHOLE_OUTPUT = 0  # In place of an axis, this makes the whole output one slice.
_MAX_SLICES = 4096
_MIN_VALUES = 16  # A slice with fewer is not judged.
_FLAT_VARIANCE = 0.02  # A slice has gone flat if it keeps less than this share of its variance.
_SMALL_ERROR = 0.01  # A squared error within this share of the mean square is never a collapse.
_TOLERATED_SLICES = 0.02  # An output is reported if more than this share of its slices collapse.
_LISTED_SLICES = 8


def add_batch(
    sums: SliceSums, port: Port, original: np.ndarray, new: np.ndarray, mask: np.ndarray
) -> None:
    """Add both models' values of one output on one batch, without the padding."""
    if original.shape != new.shape or original.ndim == 0 or len(original) != len(mask):
        return
    if original.ndim <= 2:  # It has no axis of tokens, so only whole rows are padding.
        mask = np.asarray(mask.reshape(len(mask), -1).any(axis=1))
    counted = np.isfinite(original) & unpadded_positions(original.shape, mask)
    original = np.where(counted, original, 0).astype(np.float32)
    new = np.where(counted, new, 0).astype(np.float32)
    with np.errstate(all="ignore"):
        addends = [counted, original, original**2, new, new**2, (new - original) ** 2]
        for axis in _slice_axes(port, original.shape):
            summed_axes = None
            if axis != _WHOLE_OUTPUT:
                summed_axes = tuple(other for other in range(original.ndim) if other != axis)
            batch_sums = np.array([addend.sum(axis=summed_axes, dtype=float) for addend in addends])
            merge_sums(sums, {(port.name, axis): batch_sums.reshape(len(addends), -1)})


def merge_sums(sums: SliceSums, more: SliceSums) -> None:
    """Add the sums of other rows, in place. Those with another number of slices are left out."""
    for key, addend in more.items():
        total = sums.setdefault(key, np.zeros_like(addend))
        if total.shape == addend.shape:
            total += addend


def collapsed_places(sums: SliceSums, on_one_scale: Collection[str]) -> dict[str, str]:
    """Return the outputs that have collapsed, each with the words for where, unless all over.

    In the outputs `on_one_scale`, a slice counts by its variance. An unused class or an idle
    feature may then go flat.
    """
    places: dict[str, str] = {}
    for (name, axis), output_sums in sums.items():
        slice_count = output_sums.shape[1]
        collapsed = _collapsed_slices(output_sums)
        weights = _variances(output_sums) if name in on_one_scale else np.ones(slice_count)
        if name in places or weights[collapsed].sum() <= _TOLERATED_SLICES * weights.sum():
            continue
        places[name] = ""
        if len(collapsed) < slice_count:
            listed = ", ".join(map(str, collapsed[:_LISTED_SLICES]))
            if len(collapsed) > _LISTED_SLICES:
                listed += " and more"
            places[name] = f" at {listed} on axis {axis}"
    return places


def describe(output: str, place: str, *, is_finite: bool = True) -> str:
    if not is_finite:
        return (
            f"The output {output!r} has collapsed: it has NaN or infinity, unlike the original's."
        )
    return f"The output {output!r} has collapsed{place}: it no longer follows the original's."


def describe_lost_results(output: str, points: float) -> str:
    return (
        f"The output {output!r} has collapsed: a search by it loses {points:.0f} points of "
        "agreement with the original's."
    )


def _slice_axes(port: Port, shape: tuple[int, ...]) -> list[int]:
    """Return the second axis and the last, where channels usually lie, if their sizes are fixed."""
    declared = port.shape or (None, *shape[1:])
    axes = []
    for axis in sorted({1, len(shape) - 1}):
        is_fixed = 0 < axis < len(declared) and isinstance(declared[axis], int)
        if is_fixed and shape[axis] <= _MAX_SLICES:
            axes.append(axis)
    return axes or [_WHOLE_OUTPUT]


def _variances(sums: np.ndarray) -> np.ndarray:
    """Return the variance of each slice of the original."""
    mean, mean_square = sums[1:3] / np.maximum(sums[0], 1)
    return np.nan_to_num(mean_square - mean**2, posinf=0).clip(min=0)


def _collapsed_slices(sums: np.ndarray) -> np.ndarray:
    """Return the slices that have gone flat, or are further off than the original varies."""
    counts = sums[0]
    with np.errstate(all="ignore"):
        mean_square, new_mean, new_mean_square, squared_error = sums[2:] / counts
        variance = _variances(sums)
        varies = variance > 1e-12 * np.nanmax(mean_square, initial=0)
        is_flat = new_mean_square - new_mean**2 < _FLAT_VARIANCE * variance
        # These are negated below, so that an error of NaN counts as large.
        follows = squared_error <= variance
        is_close = squared_error <= _SMALL_ERROR * mean_square
    return np.flatnonzero((counts >= _MIN_VALUES) & varies & (is_flat | ~follows) & ~is_close)
