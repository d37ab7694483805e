"""Match a detector's boxes to the true ones, by the rules of COCO's evaluation (pycocotools)."""

from dataclasses import dataclass

import numpy as np

from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.metrics.reading.annotations import AnnotationReader, TrueBoxes
from ndspark.ml.metrics.reading.boxes import BoxReader, Detections
from ndspark.ml.metrics.reading.class_mapping import check_class_range
from ndspark.ml.tasks.probabilities import Reading
from ndspark.spark_ext.numeric.boxes import areas, pairwise_iou

# COCO matches boxes apart for each of these thresholds, and for each range of an object's area.
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
AREA_RANGES = {
    "all": (0, 1e10),
    "small": (0, 32**2),
    "medium": (32**2, 96**2),
    "large": (96**2, 1e10),
}
ALL_AREAS = 0  # This is the index of "all" among the ranges.
IOU_50 = 0  # This is the index of 0.5 among the thresholds.

_MAX_BOXES_PER_CLASS = 100  # In each photo, only so many count.
_MIN_AREAS, _MAX_AREAS = np.array(list(AREA_RANGES.values())).T[:, :, None]  # Each is (ranges, 1).


@dataclass(frozen=True)
class MatchedPhoto:
    """The outcome for each box of one photo. One that is neither a hit nor ignored is false."""

    detections: Detections
    """The boxes that count, from the highest score down."""

    truth: TrueBoxes

    is_hit: np.ndarray
    """Whether a box is a true positive, as `(boxes, area ranges, thresholds)`."""

    is_ignored: np.ndarray
    """Whether a box is left out, in the same shape.

    It is if it matches an object that need not be found, or matches none and is out of the range.
    """

    is_target: np.ndarray
    """Whether an object must be found, as `(area ranges, objects)`. A crowd never must."""


def match_boxes(detections: Detections, truth: TrueBoxes) -> MatchedPhoto:
    """Give each box, from the highest score down, the free true box that it overlaps most.

    All area ranges and thresholds are matched at once, each with its own set of free true boxes.
    """
    detections = _best_first(detections)
    is_target = ~truth.is_crowd & (truth.areas >= _MIN_AREAS) & (truth.areas <= _MAX_AREAS)
    box_areas = areas(detections.boxes)
    out_of_range = (box_areas < _MIN_AREAS) | (box_areas > _MAX_AREAS)
    is_ignored = np.repeat(out_of_range.T[:, :, None], len(IOU_THRESHOLDS), axis=2)
    is_hit = np.zeros_like(is_ignored)
    is_free = np.ones((len(AREA_RANGES), len(IOU_THRESHOLDS), len(truth.labels)), bool)

    same_class = detections.labels[:, None] == truth.labels
    ious = pairwise_iou(detections.boxes, truth.boxes, truth.is_crowd) * same_class
    overlaps = ious >= IOU_THRESHOLDS[IOU_50]
    for box in np.flatnonzero(overlaps.any(1)):
        # Sort the nearby objects by falling IoU. As in pycocotools, the later one wins a tie.
        nearby = np.flatnonzero(overlaps[box])
        nearby = nearby[np.argsort(ious[box, nearby], kind="stable")][::-1]
        # These two are (area ranges, thresholds, nearby objects).
        available = is_free[:, :, nearby] & (ious[box, nearby] >= IOU_THRESHOLDS[:, None])
        available_targets = available & is_target[:, None, nearby]

        matches_any = available.any(2)
        is_hit[box] = available_targets.any(2)
        is_ignored[box] = np.where(matches_any, ~is_hit[box], is_ignored[box])
        # A box takes the best target, and another object only if there is no target.
        best = np.where(is_hit[box], available_targets.argmax(2), available.argmax(2))
        taken = nearby[best][matches_any]
        is_free[*np.nonzero(matches_any), taken] = truth.is_crowd[taken]  # A crowd stays free.
    return MatchedPhoto(detections, truth, is_hit, is_ignored, is_target)


def _best_first(detections: Detections) -> Detections:
    """Sort a photo's boxes by falling score, and drop those past the limit for their class."""
    order = np.argsort(-detections.scores, kind="stable")
    if len(order) > _MAX_BOXES_PER_CLASS:
        labels = detections.labels[order]
        surplus = [
            np.flatnonzero(labels == label)[_MAX_BOXES_PER_CLASS:] for label in np.unique(labels)
        ]
        order = np.delete(order, np.concatenate(surplus))
    return detections[order]


@dataclass(frozen=True)
class BoxMatcher:
    """Reads and matches a chunk's boxes, once for all the metrics that have the same readers."""

    box_reader: BoxReader
    annotation_reader: AnnotationReader

    def read(self, predictions: Predictions) -> dict[Reading, list[MatchedPhoto]]:
        readings, class_count = predictions.read_with(self.box_reader)
        truths = predictions.read_with(self.annotation_reader)
        if class_count:
            for truth in truths:
                check_class_range(truth.labels, class_count)
        # If the annotations run from 0 to 1 as well, the model's boxes are taken as they are.
        truth_is_normalised = any((abs(truth.boxes) <= 1).all(1).any() for truth in truths)
        if truth_is_normalised and len(readings) > 1:
            readings = {(): readings[()]}
        return {
            reading: list(map(match_boxes, photos, truths)) for reading, photos in readings.items()
        }
