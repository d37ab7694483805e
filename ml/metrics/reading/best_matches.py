"""Look for one detector's objects among another's, whatever their scores."""

import numpy as np

from ndspark.ml.metrics.reading.boxes import Detections
from ndspark.spark_ext.numeric.boxes import pairwise_iou

_LEAST_IOU = 0.5


def best_matches(
    objects: Detections, chosen: np.ndarray, others: Detections
) -> tuple[np.ndarray, np.ndarray]:
    """For each chosen object, return the best score and overlap of the others that match it."""
    boxes = objects.boxes[chosen]
    overlaps = pairwise_iou(boxes, others.boxes)
    overlaps[(boxes[:, None] == others.boxes).all(-1)] = 1  # Even a box with no area is itself.
    matches = (overlaps >= _LEAST_IOU) & (objects.labels[chosen, None] == others.labels)
    return (matches * others.scores).max(1, initial=0), (matches * overlaps).max(1, initial=0)
