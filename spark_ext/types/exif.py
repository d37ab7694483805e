"""What each of the eight EXIF orientations does to a picture's stored pixels."""

from typing import NamedTuple

import numpy as np


class ExifTransform(NamedTuple):
    """The steps that turn stored pixels upright, in the order in which they apply."""

    swap_axes: bool
    flip_left_right: bool
    flip_top_bottom: bool


UPRIGHT = 1  # This is the orientation of a picture that is stored as it is shown.
TRANSFORMS = {
    1: ExifTransform(swap_axes=False, flip_left_right=False, flip_top_bottom=False),
    2: ExifTransform(swap_axes=False, flip_left_right=True, flip_top_bottom=False),
    3: ExifTransform(swap_axes=False, flip_left_right=True, flip_top_bottom=True),
    4: ExifTransform(swap_axes=False, flip_left_right=False, flip_top_bottom=True),
    5: ExifTransform(swap_axes=True, flip_left_right=False, flip_top_bottom=False),
    6: ExifTransform(swap_axes=True, flip_left_right=True, flip_top_bottom=False),
    7: ExifTransform(swap_axes=True, flip_left_right=True, flip_top_bottom=True),
    8: ExifTransform(swap_axes=True, flip_left_right=False, flip_top_bottom=True),
}


def valid_orientation(tag_value: object) -> int:
    """Return the orientation that a file's tag gives, or `UPRIGHT` if the tag is not valid."""
    for orientation in TRANSFORMS:
        if tag_value == orientation:
            return orientation
    return UPRIGHT


def swaps_axes(orientation: int) -> bool:
    """Tell whether a picture's width and height change places when it is turned upright."""
    return TRANSFORMS[orientation].swap_axes


def turn_upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of stored pixels, height × width × ..., as a viewer shows them."""
    transform = TRANSFORMS[orientation]
    if transform.swap_axes:
        values = values.swapaxes(0, 1)
    if transform.flip_left_right:
        values = values[:, ::-1]
    if transform.flip_top_bottom:
        values = values[::-1]
    return values
