"""Change a batch a little, so that a row teaches something new each time that it comes again.

Images are shifted, and texts have some of their tokens replaced. The teacher runs on the changed
batch, so the change need not preserve a row's class or meaning.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ndspark.compress.data.crops import image_inputs
from ndspark.compress.graph.network import Tensors
from ndspark.compress.graph.patches import unpadded_positions

_MAX_SHIFT = 1 / 28  # This is the furthest that an image moves, as a share of its side.

_TOKEN_INPUT = "input_ids"
_MAX_REPLACED_SHARE = 0.4  # Each text has a random share of its tokens replaced, up to this.


def can_augment(feeds: Tensors) -> bool:
    """Say whether these inputs hold images or tokens."""
    return bool(image_inputs(feeds)) or _has_tokens(feeds)


def augment(feeds: Tensors, mask: np.ndarray, seed: Sequence[int], augmentation: int) -> Tensors:
    """Return a batch's inputs under the augmentation of this number. Number 0 changes nothing.

    The same seed and number always give the same result, so augmented inputs need not be stored.
    """
    augmented = dict(feeds)
    if augmentation == 0:
        return augmented
    for name, channel_axis in image_inputs(feeds).items():
        # Each input gets the same random numbers, so that all the images of a row move together.
        random = np.random.default_rng([*seed, augmentation])
        shifted = _shift_images(np.moveaxis(feeds[name], channel_axis, 1), random)
        augmented[name] = np.ascontiguousarray(np.moveaxis(shifted, 1, channel_axis))
    if _has_tokens(feeds):
        random = np.random.default_rng([*seed, augmentation])
        augmented[_TOKEN_INPUT] = _replace_tokens(feeds[_TOKEN_INPUT], mask, random)
    return augmented


def _has_tokens(feeds: Tensors) -> bool:
    return _TOKEN_INPUT in feeds and feeds[_TOKEN_INPUT].ndim == 2


def _replace_tokens(
    tokens: np.ndarray, mask: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Replace some tokens at random. Padding stays, and so do each text's first and last tokens.

    Half of the new tokens are drawn from the batch. The others are drawn from the whole range
    between its lowest and highest ids, so that the student also meets words that no row has.
    """
    # A token may be replaced if neither it nor one of its two neighbours is padding.
    is_text = np.pad(unpadded_positions(tokens.shape, mask), [(0, 0), (1, 1)])
    is_inner = is_text[:, :-2] & is_text[:, 1:-1] & is_text[:, 2:]
    shares = random.uniform(0, _MAX_REPLACED_SHARE, (len(tokens), 1))
    is_replaced = is_inner & (random.random(tokens.shape) < shares)
    result = tokens.copy()
    count = is_replaced.sum()
    if count:
        inner_tokens = tokens[is_inner]
        from_batch = random.choice(inner_tokens, count)
        from_range = random.integers(inner_tokens.min(), inner_tokens.max(), count, endpoint=True)
        result[is_replaced] = np.where(random.random(count) < 0.5, from_batch, from_range)
    return result


def _shift_images(images: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Shift each image of `(rows, channels, height, width)`, and repeat its edge into the gap."""
    sides = images.shape[2:]
    max_shifts = np.maximum(np.rint(_MAX_SHIFT * np.array(sides)), 1).astype(int)
    padded = np.pad(images, [(0, 0), (0, 0), *((shift, shift) for shift in max_shifts)], "edge")
    # A shifted image is a crop of the padded one. These are all the crops, by their corner.
    crops = sliding_window_view(padded, sides, (2, 3))  # (rows, channels, tops, lefts, *sides)
    tops, lefts = random.integers(2 * max_shifts + 1, size=(len(images), 2)).T
    return crops[np.arange(len(images)), :, tops, lefts]
