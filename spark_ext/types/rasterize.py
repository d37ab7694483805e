"""Turn COCO's two descriptions of a region, run lengths and polygons, into pixels.

Run lengths count the pixels outside and inside the region in turn, starting outside. The results
equal those of `pycocotools.mask`, pixel for pixel, and the tests check that.

pycocotools is not used here, because its C code is not memory-safe. Version 2.0.11 crashes on a NaN
or a huge coordinate, returns uninitialised memory for runs that are too short, and writes past a
buffer for some valid masks of over 50 million pixels.
"""

import numpy as np
from numpy.typing import ArrayLike

from ndspark.spark_ext.errors import UserError

# COCO traces a polygon's outline on a *fine grid*, with this many points to a pixel.
_POINTS_PER_PIXEL = 5
_MAX_OUTLINE_PIXELS = 2_000_000  # Tracing takes memory in proportion to an outline's length.
_MAX_COORDINATE = 2**18  # Up to here, float32 has several values to each step of the fine grid.


def to_run_lengths(inside: np.ndarray) -> np.ndarray:
    """Return the run lengths of a boolean vector."""
    changes = np.flatnonzero(np.diff(inside, prepend=False))
    return np.diff(changes, prepend=0, append=len(inside))


def from_run_lengths(runs: np.ndarray) -> np.ndarray:
    """Return the uint8 vector of zeros and ones that run lengths describe."""
    return np.repeat((np.arange(len(runs)) % 2).astype(np.uint8), runs)


def decompress_run_lengths(text: str | bytes) -> list[int]:
    """Read the run lengths in COCO's compressed string.

    Each character's code, less 48, has six bits. The low five are a digit of a signed number, whose
    least significant digit comes first. The sixth says that more digits follow. From the fourth
    number on, each is the difference between its run and the run two places before.
    """
    codes = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    runs: list[int] = []
    number = bits_read = 0
    for code in codes:
        if not 48 <= code < 48 + 64 or bits_read > 30:  # No run needs over seven digits.
            raise UserError(f"a mask's counts are not in COCO's compressed form: {text[:40]!r}.")
        has_more, digit = divmod(code - 48, 32)
        number += digit << bits_read
        bits_read += 5
        if has_more:
            continue
        if digit >= 16:  # The top bit of the last digit is the sign, in two's complement.
            number -= 1 << bits_read
        if len(runs) > 2:
            number += runs[-2]
        runs.append(number)
        number = bits_read = 0
    if bits_read:
        raise UserError("a mask's compressed counts end in the middle of a number.")
    return runs


def polygon_to_float32(polygon: ArrayLike) -> np.ndarray:
    """Check a polygon, and return it in float32, as it is stored, covering the same pixels.

    A coordinate such as 10.1 lies exactly between two points of the fine grid, so the nearest
    float32 may round to the other point. Such a coordinate takes the neighbouring float32 instead.
    """
    try:
        coordinates = np.asarray(polygon, np.float64)
        is_flat_list = coordinates.ndim == 1 and len(coordinates) % 2 == 0
    except (TypeError, ValueError, OverflowError):
        is_flat_list = False
    if not is_flat_list or not (abs(coordinates) < _MAX_COORDINATE).all():
        raise UserError(
            f"a polygon is {polygon!s:.80}, expected a flat list x0, y0, x1, y1, ... "
            f"of numbers within ±{_MAX_COORDINATE:,}."
        )
    nearest = coordinates.astype(np.float32)
    grid_error = _to_fine_grid(coordinates) - _to_fine_grid(nearest)
    return np.nextafter(nearest, nearest + grid_error.astype(np.float32))


def fill_polygons(polygons: list[np.ndarray], height: int, width: int) -> np.ndarray:
    """Return the union of the polygons as uint8 height × width.

    Going down each column of pixels, every crossing of an outline switches between outside and
    inside. So the gaps between a polygon's crossings, in column-major order, are its run lengths.
    """
    column_major = np.zeros(height * width, np.uint8)
    for polygon in polygons:
        if len(polygon) < 6:  # Fewer than three points enclose nothing.
            continue
        x, y = _trace_outline(polygon)
        crossings = np.sort(_column_crossings(x, y, height, width))
        if len(crossings):
            inside = from_run_lengths(np.diff(crossings, prepend=crossings[0]))
            column_major[crossings[0] : crossings[-1]] |= inside
    return np.ascontiguousarray(column_major.reshape(width, height).T)


def _to_fine_grid(coordinates: np.ndarray) -> np.ndarray:
    """Round coordinates to the fine grid as COCO does: add a half, and truncate toward zero."""
    return (coordinates.astype(np.float64) * _POINTS_PER_PIXEL + 0.5).astype(np.int64)


def _trace_outline(polygon: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the x and the y of each point of the fine grid along the polygon's edges, in order."""
    starts = _to_fine_grid(polygon).reshape(-1, 2)  # (edges, 2)
    ends = np.roll(starts, -1, axis=0)
    spans = abs(ends - starts)
    steps = spans.max(axis=1)  # An edge is walked along its longer axis, one point at a time.
    if steps.sum() > _MAX_OUTLINE_PIXELS * _POINTS_PER_PIXEL:
        raise UserError(f"a polygon's outline is past the limit of {_MAX_OUTLINE_PIXELS:,} pixels.")

    # An edge's points are computed from its origin, the end that is lower on its longer axis. So
    # they round the same way in whichever direction the edge is walked.
    is_steep = spans[:, 1] > spans[:, 0]
    is_backward = np.where(is_steep, starts[:, 1] > ends[:, 1], starts[:, 0] > ends[:, 0])
    origins = np.where(is_backward[:, None], ends, starts)
    far_ends = np.where(is_backward[:, None], starts, ends)
    slopes = (far_ends - origins) / np.maximum(steps, 1)[:, None]

    # From here on, the arrays have an element for each point of the outline.
    point_counts = steps + 1
    edges = np.repeat(np.arange(len(steps)), point_counts)
    first_points = np.cumsum(point_counts) - point_counts
    from_start = np.arange(len(edges)) - first_points[edges]
    from_origin = np.where(is_backward[edges], steps[edges] - from_start, from_start)
    x, y = (origins[edges] + slopes[edges] * from_origin[:, None] + 0.5).astype(np.int64).T
    return x, y


def _column_crossings(x: np.ndarray, y: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return the column-major position of each pixel where an outline crosses a column's middle."""
    middle = _POINTS_PER_PIXEL // 2
    column, offset = np.divmod(np.minimum(x[1:], x[:-1]), _POINTS_PER_PIXEL)
    crosses = (x[1:] != x[:-1]) & (offset == middle) & (column >= 0) & (column < width)
    row = (np.minimum(y[1:], y[:-1]) + middle) // _POINTS_PER_PIXEL
    return (column * height + row.clip(0, height))[crosses]
