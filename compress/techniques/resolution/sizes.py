"""Choose the sizes and the crops that a picture may be shrunk to."""

import math
from collections.abc import Callable

import numpy as np

from ndspark.compress.techniques.resolution.maps import FixedSizeError, ShrunkenMaps

Size = tuple[int, int]  # height, width

_LEAST_SIDE_SHARE = 0.25
_MOST_SIZES = 12
_LEAST_STEPS = 8  # A side is at least so many steps long, so that there are sizes to choose from.


def fitting_sizes(
    size: Size, shortest_map: int, follow: Callable[[Size], ShrunkenMaps]
) -> tuple[int, dict[Size, ShrunkenMaps]]:
    """Return the step between the sizes, and the maps of each smaller size, from the largest down.

    A side that is a multiple of the network's total stride is halved exactly at every stage. With
    half of that stride as the step, only the last stage gets an odd side. Padding that was worked
    out for even sides may not allow that, and the step is then the whole stride. Sizes at which
    the edge of a map would go unread are left out, if there are others.
    """
    side = min(size)
    stride = 2 ** max(round(math.log2(side / shortest_map)), 0)
    step = max(min(stride // 2, 2 ** int(math.log2(max(side // _LEAST_STEPS, 1)))), 1)
    step *= math.ceil(side * (1 - _LEAST_SIDE_SHARE) / (step * _MOST_SIZES))
    reason = f"its pictures of {size[0]}×{size[1]} are too small to shrink"
    while True:
        maps: dict[Size, ShrunkenMaps] = {}
        misfits = []
        for smaller in _multiples(size, step):
            try:
                maps[smaller] = follow(smaller)
            except FixedSizeError as error:
                misfits.append(smaller)
                reason = str(error)
        # Sizes may also fail just by being too small, which a larger step would not mend.
        if maps and (step >= stride or all(misfit < min(maps) for misfit in misfits)):
            whole = {smaller: one for smaller, one in maps.items() if not one.loses_edges}
            return step, whole or maps
        if step >= stride:
            raise FixedSizeError(reason)
        step *= 2


def _multiples(size: Size, step: int) -> list[Size]:
    """Return the smaller sizes of about the same proportions, whose sides are multiples of step."""
    side = min(size)
    sides = range((side - 1) // step * step, math.ceil(side * _LEAST_SIDE_SHARE) - 1, -step)
    scaled = [
        np.minimum(np.round(np.multiply(size, new / side / step)) * step, size) for new in sides
    ]
    return [(int(height), int(width)) for height, width in scaled]


def tighter_crop(size: Size, smaller: Size) -> Size:
    """Return the centre crop that does half of the shrinking, and leaves the rest to the resize.

    Objects then stay nearer the apparent size that the network knows, but the edges are lost.
    """
    height, width = (
        side - 2 * round((side - math.sqrt(side * new)) / 2)
        for side, new in zip(size, smaller, strict=True)
    )
    return height, width
