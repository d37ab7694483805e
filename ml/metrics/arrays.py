"""Small NumPy helpers that the metrics share."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.tasks.base import PhotoSize

_CHANNEL_COUNTS = (1, 3, 4)  # These are grey, RGB and RGBA.


def is_text(values: np.ndarray) -> bool:
    """Say whether an array holds strings, as NumPy's own or as Python objects."""
    return values.dtype.kind in "OU"


def is_among(labels: np.ndarray, values: Iterable[Any]) -> np.ndarray:
    """Say for each label whether it is one of the values. Text never equals a number."""
    found = np.zeros(labels.shape, bool)
    for value in values:
        if isinstance(value, str) == is_text(labels):
            found |= labels == value
    return found


def stack_rows(rows: Rows) -> np.ndarray | None:
    """Return the rows as one array, or None if they differ in shape."""
    if not isinstance(rows, np.ndarray) and len({np.shape(row) for row in rows}) > 1:
        return None
    return np.asarray(rows)


def squeeze_rows(rows: np.ndarray) -> np.ndarray:
    """Drop each axis of size 1, except the first, which counts the rows."""
    return rows.reshape(len(rows), *(size for size in rows.shape[1:] if size != 1))


def photo_size(cell: Any) -> PhotoSize | None:
    """Return the height and width of a cell that holds pixels, with its channels first or last."""
    shape: Any = getattr(cell, "shape", ())
    if len(shape) == 4 and shape[0] == 1:  # It is a batch of one photo.
        shape = shape[1:]
    if len(shape) != 3:
        return None
    if shape[2] in _CHANNEL_COUNTS:
        return shape[:2]
    if shape[0] in _CHANNEL_COUNTS:
        return shape[1:]
    return None


def unique_pairs(
    first: np.ndarray, second: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Do what `np.unique(..., return_inverse=True)` does, for the pairs `(first[i], second[i])`.

    Return the first and the second halves of the distinct pairs, in order, and the index of each
    original pair among them.
    """
    first_values, first_index = np.unique(first, return_inverse=True)
    second_values, second_index = np.unique(second, return_inverse=True)
    codes, inverse = np.unique(first_index * len(second_values) + second_index, return_inverse=True)
    first_of_pair, second_of_pair = np.divmod(codes, max(len(second_values), 1))
    return first_values[first_of_pair], second_values[second_of_pair], inverse


def indices_by_value(values: np.ndarray) -> list[np.ndarray]:
    """Return the indices at which `values` is 0, then those at which it is 1, and so on."""
    return np.split(np.argsort(values, kind="stable"), np.bincount(values).cumsum()[:-1])


def divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide, with 0 where the denominator is 0."""
    zeros = np.zeros(np.broadcast(numerator, denominator).shape)
    return np.divide(numerator, denominator, zeros, where=denominator != 0)


def suffix_sums(values: np.ndarray) -> np.ndarray:
    """Return for each index the sum of the values from there to the end."""
    return values[::-1].cumsum()[::-1]
