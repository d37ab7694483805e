"""Notice a detector that numbers its classes unlike the table, where no names relate the two.

Many detectors count from 0, while COCO's ids count from 1 and have gaps. Such a model finds the
objects, but calls each class by another number, always lower or always higher.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ndspark.ml.metrics.reading.box_matching import IOU_50, IOU_THRESHOLDS, MatchedPhoto
from ndspark.ml.metrics.reading.class_mapping import ClassMapping
from ndspark.ml.metrics.reading.name_matching import HOW_TO_MATCH_NUMBERS
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.numeric.boxes import pairwise_iou


class Votes(NamedTuple):
    """What the model calls one true class. Each photo in which it finds that class has one vote."""

    total: int
    winner: int  # This is the class that it gives most often.
    for_winner: int

    @classmethod
    def of(cls, found_as: np.ndarray) -> "Votes":
        """Count the classes that `classes_found_as` gave for this class."""
        classes, counts = np.unique(found_as[~np.isnan(found_as)], return_counts=True)
        if not len(classes):
            return cls(0, 0, 0)
        return cls(int(counts.sum()), int(classes[counts.argmax()]), int(counts.max()))


def is_assumed(mapping: ClassMapping) -> bool:
    """Say whether neither names nor the user vouch for how the labels map to the classes."""
    return not (mapping.has_names or mapping.has_ids or mapping.match_numbers)


def classes_found_as(photo: MatchedPhoto, classes: np.ndarray) -> np.ndarray:
    """Return for each true class that of the best box on one of its objects, or NaN if none is."""
    detections, truth = photo.detections, photo.truth
    if not len(detections.scores):
        return np.full(len(classes), np.nan)
    ious = pairwise_iou(detections.boxes, truth.boxes[~truth.is_crowd])
    is_of_class = truth.labels[~truth.is_crowd, None] == classes  # It is (objects, classes).
    is_on_class = (ious >= IOU_THRESHOLDS[IOU_50]) @ is_of_class  # It is (boxes, classes).
    best_boxes = is_on_class.argmax(0)  # The boxes are sorted by falling score.
    return np.where(is_on_class.any(0), detections.labels[best_boxes], np.nan)


def check(votes_by_class: Mapping[int, Votes]) -> None:
    """Refuse a model that calls most of what it finds by numbers that are shifted one way.

    `votes_by_class` has each class of the annotations. A model that is merely bad errs both ways,
    or calls several classes by one number.
    """
    found = {true: votes for true, votes in sorted(votes_by_class.items()) if votes.total}
    total = sum(votes.total for votes in found.values())
    # Where the ids have gaps, only those after the first gap are shifted, which may be few.
    places = {true: place for place, true in enumerate(sorted(votes_by_class))}
    closes_gaps = {votes.winner - places[true] for true, votes in found.items()} in ({0}, {1})
    for direction in (-1, 1):
        shifted = _shifted_classes(found, direction)
        is_most = 2 * sum(found[true].for_winner for true in shifted) > total
        if is_most or (shifted and closes_gaps):
            pairs = ", ".join(f"{true} as {found[true].winner}" for true in shifted[:4])
            raise UserError(
                f"the model finds the table's classes under other numbers ({pairs}), so the two "
                "seem to number them differently. List what the model's classes stand for, in "
                "order, as names or as the table's ids: --set classes=1,2,3 or classes=FILE.txt. "
                + HOW_TO_MATCH_NUMBERS
            )


def _shifted_classes(found: Mapping[int, Votes], direction: int) -> list[int]:
    """Return the classes that the model calls by a lower number (-1), or by a higher one (1).

    Where several are called by one number, only the class with the most votes for it counts.
    """
    by_winner: dict[int, int] = {}
    for true in sorted(
        found, key=lambda true: (found[true].for_winner, found[true].winner == true)
    ):
        by_winner[found[true].winner] = true
    return sorted(true for winner, true in by_winner.items() if np.sign(winner - true) == direction)
