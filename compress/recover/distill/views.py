"""Change a batch a little, so that a row which comes again teaches something new."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ndspark.compress.graph.network import Tensors
from ndspark.compress.graph.patches import unpadded_positions

_CHANNELS = (1, 3, 4)
_LEAST_SIDE = 16
_SHIFT = 1 / 28  # of a side
_TOKENS = "input_ids"
_SWAPPED = 0.4  # the most of a text's tokens


def pictures(feeds: Tensors) -> dict[str, int]:
    """Return the axis of channels of each input that is a batch of pictures."""
    found = {}
    for name, array in feeds.items():
        for axis, sides in ((3, array.shape[1:3]), (1, array.shape[2:])) if array.ndim == 4 else ():
            if array.shape[axis] in _CHANNELS and min(sides) >= _LEAST_SIDE:
                found[name] = axis
    return found


def varies(feeds: Tensors) -> bool:
    return bool(pictures(feeds)) or np.ndim(feeds.get(_TOKENS, 0)) == 2


def view(feeds: Tensors, mask: np.ndarray, seed: Sequence[int], number: int) -> Tensors:
    """Return one view of a batch, the same for the same seed. View 0 is the batch itself."""
    changed = dict(feeds)
    for name, axis in pictures(feeds).items() if number else ():
        random = np.random.default_rng([*seed, number])  # so that all of a row's move together
        moved = _shifted(np.moveaxis(feeds[name], axis, 1), random)
        changed[name] = np.ascontiguousarray(np.moveaxis(moved, 1, axis))
    if number and np.ndim(feeds.get(_TOKENS, 0)) == 2:
        changed[_TOKENS] = _swapped(feeds[_TOKENS], mask, np.random.default_rng([*seed, number]))
    return changed


def _swapped(tokens: np.ndarray, mask: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Put other tokens in some places. Padding, and each text's two ends, stay.

    Half are the batch's. The others are any in their range, so words that no row has are taught.
    """
    real = np.pad(unpadded_positions(tokens.shape, mask), [(0, 0), (1, 1)])
    inner = real[:, :-2] & real[:, 1:-1] & real[:, 2:]
    shares = random.uniform(0, _SWAPPED, (len(tokens), 1))
    chosen, changed = inner & (random.random(tokens.shape) < shares), tokens.copy()
    if count := chosen.sum():
        common = random.choice(tokens[inner], count)
        rare = random.integers(tokens[inner].min(), tokens[inner].max(), count, endpoint=True)
        changed[chosen] = np.where(random.random(count) < 0.5, common, rare)
    return changed


def _shifted(images: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Move each of `(rows, channels, height, width)`, and repeat its edge into the gap."""
    reach = np.maximum(np.rint(_SHIFT * np.array(images.shape[2:])), 1).astype(int)
    padded = np.pad(images, [(0, 0), (0, 0), *zip(reach, reach, strict=True)], "edge")
    down, right = random.integers(2 * reach + 1, size=(len(images), 2)).T
    windows = sliding_window_view(padded, images.shape[2:], (2, 3))
    return windows[np.arange(len(images)), :, down, right]
