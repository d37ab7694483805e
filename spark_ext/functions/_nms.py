"""Non-maximum suppression of a detector's boxes."""

import numpy as np
import pyarrow as pa
from pyspark.sql import Column
from pyspark.sql import types as T

from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.functions._batch import list_array
from ndspark.spark_ext.functions._kernels import ColumnOrName
from ndspark.spark_ext.functions._numbers import numeric_kernel, require_rank
from ndspark.spark_ext.numeric.boxes import non_max_suppression


def nms(
    boxes: ColumnOrName,
    scores: ColumnOrName,
    iou_threshold: ColumnOrName | float = 0.5,
    labels: ColumnOrName | None = None,
) -> Column:
    """Return the indices of the boxes to keep, the best first, as `array<bigint>`.

    A box goes if its IoU with a better one that is kept is above `iou_threshold`. With `labels`,
    only boxes of one class compete. A box is xmin, ymin, xmax and ymax.
    """
    if labels is None:
        return _nms(boxes, scores, iou_threshold)
    return _nms(boxes, scores, iou_threshold, labels)


@numeric_kernel("nms", T.ArrayType(T.LongType()), iou_threshold=float)
def _nms(
    boxes: np.ndarray,
    scores: np.ndarray,
    iou_threshold: float = 0.5,
    labels: np.ndarray | None = None,
) -> pa.Array:
    """Suppress boxes of shape (rows, boxes, 4). A row with a NaN in it gives null."""
    if not 0 <= iou_threshold <= 1:
        raise UserError(f"nms's iou_threshold is {iou_threshold}, expected a number from 0 to 1.")
    scores = require_rank(scores, 1, "nms", "Give one score for each box.").astype(float)
    labels = np.zeros(scores.shape) if labels is None else require_rank(labels, 1, "nms")
    # An empty Spark array has lost its inner axis of 4.
    boxes = require_rank(boxes, 2, "nms") if boxes.size else np.zeros((len(boxes), 0, 4))
    if boxes.shape != (*scores.shape, 4) or labels.shape != scores.shape:
        raise UserError(
            f"nms got boxes of shape {boxes.shape[1:]}, expected ({scores.shape[1]}, 4): "
            "one box, and one label if any, for each score."
        )
    inverted = (boxes[..., 2:] < boxes[..., :2]).any(2)
    if inverted.any():
        raise UserError(
            f"nms got the box {boxes[inverted][0].tolist()}, whose size is negative. "
            "Give xmin, ymin, xmax and ymax, not a centre or a size."
        )
    has_nan = np.isnan(scores).any(1) | np.isnan(boxes).any((1, 2))
    rows, indices = _suppress_in_each_row(boxes, scores, labels, iou_threshold)
    valid = ~has_nan[rows]
    lengths = np.bincount(rows[valid], minlength=len(boxes))
    return list_array(pa.array(indices[valid]), lengths, has_nan)


def _suppress_in_each_row(
    boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row of each box that is kept and its index there, by row and then by score.

    All rows go through one call, in which each class of each row is a group of its own.
    """
    row_count, boxes_per_row = scores.shape
    classes, class_numbers = np.unique(labels.ravel(), return_inverse=True, equal_nan=False)
    rows = np.repeat(np.arange(row_count), boxes_per_row)
    groups = rows * len(classes) + class_numbers
    kept = non_max_suppression(boxes.reshape(-1, 4), scores.ravel(), threshold, groups=groups)
    kept = kept[np.argsort(rows[kept], kind="stable")]
    return rows[kept], kept - rows[kept] * boxes_per_row
