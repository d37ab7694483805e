"""Resize a segmentation model's maps of scores or of classes to the size of a photo."""

import numpy as np


def best_classes(scores: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize scores of shape `(classes, height, width)`, and return each pixel's best class.

    One class is resized at a time, since all together may take gigabytes at the photo's size.
    """
    if scores.shape[1:] == shape:
        return scores.argmax(0)
    best_class = np.zeros(shape, np.int64)
    best_score = np.full(shape, -np.inf, np.float32)
    for number in _possible_winners(scores):
        plane = resize_map(scores[number], shape)
        best_class[plane > best_score] = number
        np.maximum(best_score, plane, out=best_score)
    return best_class


def _possible_winners(scores: np.ndarray) -> np.ndarray:
    """Return the classes that may be the best somewhere after resizing. Most cannot.

    A resized score is a blend of the scores at a square's four corners. So a class cannot win in a
    square if the best class of its first corner beats that class at all four.
    """
    padded = np.pad(scores, ((0, 0), (0, 1), (0, 1)), "edge")
    corners = [padded[:, :-1, :-1], padded[:, 1:, :-1], padded[:, :-1, 1:], padded[:, 1:, 1:]]
    first_corners_best = scores.argmax(0)[None]
    may_win = np.zeros(len(scores), bool)
    for corner in corners:
        may_win |= (corner >= np.take_along_axis(corner, first_corners_best, 0)).any((1, 2))
    return np.flatnonzero(may_win)


def resize_map(plane: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize a map of scores or of classes. Scores can be blended, and classes cannot."""
    if plane.dtype.kind == "f":
        return _resize_bilinear(plane, shape)
    return _resize_nearest(plane, shape)


def _resize_nearest(plane: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    indices = [
        ((np.arange(new_size) + 0.5) * old_size / new_size).astype(int)
        for old_size, new_size in zip(plane.shape, shape, strict=True)
    ]
    return plane[np.ix_(*indices)]


def _resize_bilinear(plane: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize as torch's `interpolate` does, with no antialiasing, one axis after the other."""
    plane = plane.astype(np.float32, copy=False)
    for axis, new_size in enumerate(shape):
        last = plane.shape[axis] - 1
        source = np.clip((np.arange(new_size) + 0.5) * (last + 1) / new_size - 0.5, 0, last)
        lower = source.astype(int)
        upper = np.minimum(lower + 1, last)
        upper_share = np.expand_dims((source - lower).astype(np.float32), 1 - axis)
        plane = plane.take(lower, axis) * (1 - upper_share) + plane.take(upper, axis) * upper_share
    return plane
