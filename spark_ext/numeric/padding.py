"""Stack arrays of different sizes into one batch, by padding them."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def stack_padded(
    arrays: Sequence[np.ndarray] | np.ndarray, fill: Any = 0, *, min_length: int = 0
) -> np.ndarray:
    """Stack one or more arrays, each padded with `fill` at the end of every axis.

    The arrays must have the same number of axes, at least one. The result takes the dtype of the
    first array, and the largest size along each axis. The arrays' first axis is padded to at least
    `min_length`, so `stack_padded(token_ids, pad_id, min_length=128)` has the shape (rows, 128)
    unless a row is longer.

    NumPy raises `MemoryError` or `ValueError` if the result is too large to allocate.
    """
    shapes = [array.shape for array in arrays]
    length, *other_sizes = map(max, zip(*shapes, strict=True))
    batch = np.full((len(arrays), max(length, min_length), *other_sizes), fill, arrays[0].dtype)
    if other_sizes:
        for row, array in zip(batch, arrays, strict=True):
            row[tuple(map(slice, array.shape))] = array
    else:  # Vectors, such as token ids, are the common case, and a plain slice is faster.
        for index, array in enumerate(arrays):
            batch[index, : len(array)] = array
    return batch
