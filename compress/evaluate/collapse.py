"""Notice when a part of an output no longer follows the original's, however small that part is."""

from collections.abc import Iterator, Mapping

import numpy as np

from ndspark.compress.graph.patches import unpadded_positions
from ndspark.ml.graph.model.binding import Port

SliceSums = dict[tuple[str, int], np.ndarray]  # by output and axis: (6, size), as in `add`

_MOST_PARTS = 4096
_FEWEST = 16  # values of a part, to judge it by


def add_batch(
    sums: SliceSums, port: Port, old: np.ndarray, new: np.ndarray, mask: np.ndarray
) -> None:
    """Add a batch. The parts lie along the second axis and the last, if those have fixed sizes."""
    if old.shape != new.shape or old.ndim == 0 or len(old) != len(mask):
        return
    rows = np.asarray(mask.reshape(len(mask), -1).any(axis=1))
    real = np.isfinite(old) & unpadded_positions(old.shape, mask if old.ndim > 2 else rows)
    old, new = (np.where(real, side, 0).astype(np.float32) for side in (old, new))
    dims = port.shape or (None, *old.shape[1:])
    axes = {a for a in (1, old.ndim - 1) if 0 < a < len(dims) and isinstance(dims[a], int)}
    axes = {axis for axis in axes if old.shape[axis] <= _MOST_PARTS} or {0}
    with np.errstate(all="ignore"):
        values = [real, old, old**2, new, new**2, (new - old) ** 2]
        for axis in axes:
            others = tuple(other for other in range(old.ndim) if other != axis or not axis)
            more = np.array([value.sum(axis=others, dtype=float) for value in values]).reshape(
                6, -1
            )
            merge_sums(sums, {(port.name, axis): more})


def merge_sums(sums: SliceSums, more: SliceSums) -> None:
    """Add the sums of other rows, in place."""
    for key, addend in more.items():
        total = sums.setdefault(key, np.zeros_like(addend))
        if total.shape == addend.shape:
            total += addend


def describe_collapses(sums: Mapping[tuple[str, int], np.ndarray]) -> Iterator[str]:
    """Describe each output with parts that have gone flat, or are further off than they vary."""
    told = set()
    for (name, axis), (count, *totals) in sums.items():
        with np.errstate(all="ignore"):
            old, old_square, new, new_square, error = totals / count
            spread = old_square - old**2
            alive = (count >= _FEWEST) & (spread > 1e-12 * np.nanmax(old_square, initial=0))
            off = ~(error <= spread) | (new_square - new**2 < 0.02 * spread)
            parts = np.flatnonzero(alive & off & ~(error <= 0.01 * old_square))
        if len(parts) > 0.02 * len(count) and name not in told:
            told.add(name)
            listed = ", ".join(map(str, parts[:8])) + (" and more" if len(parts) > 8 else "")
            where = f" at {listed} on axis {axis}" if len(parts) < len(count) else ""
            yield f"The output {name!r} has collapsed{where}: it no longer follows the original's."
