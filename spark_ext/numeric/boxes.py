"""Areas, intersection over union (IoU) and non-maximum suppression of upright boxes.

A box is its four corner coordinates: xmin, ymin, xmax and ymax. An array of boxes has them along
its last axis.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

# The four coordinates of a box, in order. Each is a float, a NumPy array or a Spark column.
Corners = Any


def area_of_corners(corners: Corners) -> Any:
    """Return a box's area, as the same kind of value as its coordinates."""
    xmin, ymin, xmax, ymax = corners
    return (xmax - xmin) * (ymax - ymin)


def intersection_and_union(
    first: Corners,
    second: Corners,
    minimum: Callable[[Any, Any], Any] = np.minimum,
    maximum: Callable[[Any, Any], Any] = np.maximum,
) -> tuple[Any, Any]:
    """Return the areas of the intersection and of the union of two boxes.

    `minimum` and `maximum` must suit the coordinates: pass `min` and `max` for floats, and
    `F.least` and `F.greatest` for Spark columns.
    """
    xmin = maximum(first[0], second[0])
    ymin = maximum(first[1], second[1])
    # Where the boxes do not meet, the intersection ends where it starts, and so has no area.
    xmax = maximum(minimum(first[2], second[2]), xmin)
    ymax = maximum(minimum(first[3], second[3]), ymin)
    intersection = (xmax - xmin) * (ymax - ymin)
    return intersection, area_of_corners(first) + area_of_corners(second) - intersection


def areas(boxes: np.ndarray) -> np.ndarray:
    """Return the area of each box: (..., 4) -> (...)."""
    return area_of_corners(_split_corners(boxes))


def iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the IoU of corresponding boxes, which broadcast: (..., 4), (..., 4) -> (...).

    The IoU is 0 where either box is empty, ends before it starts, or holds a NaN.
    """
    return _ratio(*intersection_and_union(_split_corners(first), _split_corners(second)))


def pairwise_iou(first: np.ndarray, second: np.ndarray, crowd: ArrayLike = False) -> np.ndarray:
    """Return the IoU of every pair of boxes: (N, 4), (M, 4) -> (N, M).

    `crowd` marks the boxes of `second` that are COCO's crowd regions. Against one of those, the
    intersection is divided by the area of the first box alone, as in
    `pairwise_iou(detections, annotations, is_crowd)`.
    """
    corners = _split_corners(first[:, None])
    intersection, union = intersection_and_union(corners, _split_corners(second))
    return _ratio(intersection, np.where(crowd, area_of_corners(corners), union))


def non_max_suppression(
    boxes: np.ndarray,
    scores: np.ndarray,
    threshold: float,
    *,
    groups: np.ndarray | None = None,
    max_candidates: int | None = None,
    max_kept: int | None = None,
) -> np.ndarray:
    """Return the indices of the boxes to keep, from the highest score down: (N, 4), (N) -> (kept).

    A box is dropped if its IoU with a better box that is kept is above `threshold`. Of two equal
    scores, the earlier is the better. Only boxes with the same value in `groups` compete, so a
    group can be a class, an image, or a class within an image.

    Only the best `max_candidates` boxes are considered, and only the best `max_kept` are returned.
    For example, YOLO's usual settings are
    `non_max_suppression(boxes, scores, 0.7, groups=labels, max_candidates=30_000, max_kept=300)`.
    """
    by_score = np.argsort(-scores, kind="stable")[:max_candidates]
    groups = np.zeros(len(by_score), np.int8) if groups is None else groups[by_score]

    # A box's rank is its position in `by_score`. The boxes that are neither kept nor dropped yet
    # are listed group after group, and by rank within each group.
    ranks = np.argsort(groups, kind="stable")
    groups = groups[ranks]
    corners = np.ascontiguousarray(boxes[by_score[ranks]].T, np.float64)  # (4, undecided)
    is_kept = np.zeros(len(by_score), bool)

    # Each round keeps the best undecided box of every group, and drops those that overlap it.
    while len(ranks):
        starts, sizes = _runs_of_equal_values(groups)
        is_kept[ranks[starts]] = True
        best_corners = corners[:, starts]
        if len(starts) > 1:  # the best box of a single group broadcasts as it is
            best_corners = best_corners.repeat(sizes, axis=1)
        suppressed = _ratio(*intersection_and_union(best_corners, corners)) > threshold
        undecided = ~suppressed
        undecided[starts] = False
        if max_kept is not None and np.count_nonzero(is_kept) > max_kept:
            # A box that ranks below `max_kept` kept ones can no longer be in the result.
            undecided &= ranks < np.flatnonzero(is_kept)[max_kept]
        ranks = ranks[undecided]
        groups = groups[undecided]
        corners = corners.compress(undecided, axis=1)
    return by_score[is_kept][:max_kept]


def _split_corners(boxes: np.ndarray) -> Corners:
    return boxes[..., 0], boxes[..., 1], boxes[..., 2], boxes[..., 3]


def _ratio(intersection: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Return `intersection / whole`, and 0 where there is no intersection."""
    return np.divide(intersection, whole, out=np.zeros(intersection.shape), where=intersection > 0)


def _runs_of_equal_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the length of each run of equal neighbours in a non-empty array."""
    is_edge = np.ones(len(values) + 1, bool)
    is_edge[1:-1] = values[1:] != values[:-1]
    (edges,) = is_edge.nonzero()
    return edges[:-1], edges[1:] - edges[:-1]
