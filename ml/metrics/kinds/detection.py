"""COCO's mean average precision of a detector's boxes."""

import math
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ndspark.ml.metrics.arrays import is_text, suffix_sums
from ndspark.ml.metrics.bound_metric import RankingMetric, Terms, Totals
from ndspark.ml.metrics.contributions import Contributions, Observation
from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.metrics.reading import box_numbering
from ndspark.ml.metrics.reading.annotations import TrueBoxes
from ndspark.ml.metrics.reading.box_frames import as_xyxy
from ndspark.ml.metrics.reading.box_matching import (
    ALL_AREAS,
    AREA_RANGES,
    IOU_50,
    IOU_THRESHOLDS,
    BoxMatcher,
    MatchedPhoto,
)
from ndspark.ml.metrics.reading.boxes import CONFIDENT_SCORE, Detections
from ndspark.ml.metrics.reading.class_mapping import ClassMapping
from ndspark.ml.metrics.row_errors import NamedBox, RowCaption, RowErrors
from ndspark.ml.tasks.base import PhotoSize
from ndspark.ml.tasks.probabilities import Reading

# Each metric averages over these of the `IOU_THRESHOLDS`.
IOU_INDICES = {"map": range(10), "map50": [0], "map75": [5]}

_MAX_BOXES_DRAWN = 30
_RECALL_POINTS = np.linspace(0, 1, 101)  # COCO averages the precision at these recalls.
_THRESHOLD_BITS = 2 ** np.arange(len(IOU_THRESHOLDS))


class _BoxColumns(NamedTuple):
    """The numbers of `MeanAveragePrecision`'s contributions."""

    score: np.ndarray
    photo_id: np.ndarray  # This and the next order the boxes that have equal scores.
    place_in_photo: np.ndarray
    hit_bits: np.ndarray  # This and the next have a bit for each IoU threshold.
    ignored_bits: np.ndarray
    object_count: np.ndarray
    found_as: np.ndarray  # It is the class that the model gives those objects, or NaN if none.


class _PrecisionCurve(NamedTuple):
    """One class's boxes that count at one IoU threshold, from the highest score down."""

    indices: np.ndarray  # These say where the boxes are among the contributions.
    is_hit: np.ndarray
    precision: np.ndarray  # Each is the precision of all the boxes so far.


class MeanAveragePrecision(RankingMetric):
    """COCO's mean average precision, for objects of all sizes or of one.

    The keys are classes. A photo contributes each of its predicted boxes. For each class of its
    true objects, it also contributes their count, in an entry that is ignored as a box.
    """

    def __init__(self, matcher: BoxMatcher, name: str, size: str) -> None:
        self.matcher = matcher
        self.mapping = matcher.annotation_reader.mapping
        self.iou_indices = IOU_INDICES[name]
        self.area_index = list(AREA_RANGES).index(size)
        self.outputs = matcher.box_reader.outputs
        self.checks_numbering = self.area_index == ALL_AREAS and box_numbering.is_assumed(
            self.mapping
        )
        if self.area_index == ALL_AREAS:  # It is no error if a table has no object of some size.
            self.undefined = "the annotations hold no box that is not a crowd."

    def check_labels(self, labels: np.ndarray) -> None:
        self.matcher.annotation_reader.class_numbers(
            labels if is_text(labels) else labels[labels >= 0]  # The others may only be padding.
        )

    def observe(self, predictions: Predictions) -> Observation:
        observation = {}
        for reading, photos in predictions.read_with(self.matcher).items():
            pieces = [
                self._photo_contributions(photo, row, _photo_id(predictions, photo, row))
                for row, photo in enumerate(photos)
            ]
            observation[reading] = Contributions.concatenate(pieces)
        return observation

    def _photo_contributions(self, photo: MatchedPhoto, row: int, photo_id: int) -> Contributions:
        is_hit = photo.is_hit[:, self.area_index]
        is_ignored = photo.is_ignored[:, self.area_index]
        box_count = len(is_hit)
        boxes = _BoxColumns(
            score=photo.detections.scores,
            photo_id=np.full(box_count, photo_id),
            place_in_photo=np.arange(box_count),
            hit_bits=is_hit @ _THRESHOLD_BITS,
            ignored_bits=is_ignored @ _THRESHOLD_BITS,
            object_count=np.zeros(box_count),
            found_as=np.full(box_count, np.nan),
        )
        kept = ~is_ignored[:, self.iou_indices].all(1)

        target_labels = photo.truth.labels[photo.is_target[self.area_index]]
        classes, object_counts = np.unique(target_labels, return_counts=True)
        zeros = np.zeros(len(classes))
        always_ignored = np.full(len(classes), _THRESHOLD_BITS.sum())
        found_as = np.full(len(classes), np.nan)
        if self.checks_numbering:
            found_as = box_numbering.classes_found_as(photo, classes)
        objects = _BoxColumns(zeros, zeros, zeros, zeros, always_ignored, object_counts, found_as)

        keys = np.concatenate([photo.detections.labels[kept], classes])
        values = np.vstack([np.column_stack(boxes)[kept], np.column_stack(objects)])
        return Contributions(np.full(len(keys), row, np.int32), keys, values)

    def _curves(self, columns: _BoxColumns) -> Iterator[_PrecisionCurve]:
        """Yield one class's precision curve for each of the metric's IoU thresholds."""
        # The last key sorts first. The bits come into it so that even twins have a fixed order.
        ties = (columns.ignored_bits, columns.hit_bits, columns.place_in_photo, columns.photo_id)
        order = np.lexsort((*ties, -columns.score))
        hit_bits = columns.hit_bits.astype(int)
        ignored_bits = columns.ignored_bits.astype(int)
        for bit in self.iou_indices:
            indices = order[(ignored_bits[order] >> bit) & 1 == 0]
            is_hit = (hit_bits[indices] >> bit) & 1
            yield _PrecisionCurve(indices, is_hit, is_hit.cumsum() / np.arange(1, len(is_hit) + 1))

    def term(self, contributions: Contributions) -> tuple[float, ...]:
        """Return a class's average precision and its weight, and then its `box_numbering.Votes`."""
        columns = _BoxColumns(*contributions.values.T)
        object_count = columns.object_count.sum()
        votes = box_numbering.Votes.of(columns.found_as)
        if not object_count:
            return 0.0, 0.0, *votes
        total = 0.0
        for curve in self._curves(columns):
            recall = curve.is_hit.cumsum() / object_count
            # The precision is 0 at a recall that is never reached.
            precision = _interpolated(np.append(curve.precision, 0))
            total += precision[np.searchsorted(recall, _RECALL_POINTS)].mean()
        return total / len(self.iou_indices), 1.0, *votes

    def leave_one_out(self, contributions: Contributions) -> Terms:
        """Take the average precision as S / T, which leaves COCO's grid of recalls aside.

        S is the sum of the interpolated precision at each hit, and T counts the true objects.
        Without a photo that adds s to S and t to T, it falls by `(s - t * S / T) / (T - t)`.
        """
        columns = _BoxColumns(*contributions.values.T)
        object_count = columns.object_count.sum()
        changes = np.zeros(contributions.count)
        if not object_count:
            return changes, changes
        for curve in self._curves(columns):
            interpolated = _interpolated(curve.precision)
            changes[curve.indices] += _effects_on_precision_sum(curve, interpolated)
            changes -= columns.object_count * (curve.is_hit @ interpolated) / object_count

        _, photo = np.unique(contributions.rows, return_inverse=True)
        in_other_photos = object_count - np.bincount(photo, columns.object_count)[photo]
        changes = changes / len(self.iou_indices) / np.maximum(in_other_photos, 1)
        changes[in_other_photos == 0] = 0
        # Without the only photo that has the class, the class loses its whole term.
        holds_every_object = columns.object_count == object_count
        if holds_every_object.any():
            changes[holds_every_object], *_ = self.term(contributions)
        return changes, holds_every_object.astype(float)

    def report_entries(
        self, name: str, value: float, totals: Totals, reading: Reading
    ) -> dict[str, Any]:
        if self.area_index != ALL_AREAS:
            return {name: None if math.isnan(value) else value}
        by_class = {
            self.mapping.class_name(number): float(average_precision)
            for number, (average_precision, weight, *_) in sorted(totals.items())
            if weight
        }
        return {name: value, f"{name}_by_class": by_class}

    def check_totals(self, totals: Totals) -> None:
        votes_by_class = {
            number: box_numbering.Votes(*map(int, votes))
            for number, (_, weight, *votes) in totals.items()
            if weight
        }
        box_numbering.check(votes_by_class)

    def row_errors(self, predictions: Predictions) -> RowErrors:
        """Count each photo's false boxes and missed objects. A loose box misses in part."""
        photos = next(iter(predictions.read_with(self.matcher).values()))
        outcomes = [_PhotoOutcome.of(photo) for photo in photos]

        def caption(row: int) -> RowCaption:
            photo, outcome, size = photos[row], outcomes[row], predictions.photo_size(row)
            return RowCaption(
                f"{outcome.hits} found, {outcome.false_boxes} false",
                f"{outcome.objects} objects",
                boxes_to_draw(photo.detections.confident(), self.mapping, size),
                boxes_to_draw(photo.truth, self.mapping, size),
            )

        return RowErrors(np.array([outcome.error for outcome in outcomes], float), caption)


def _photo_id(predictions: Predictions, photo: MatchedPhoto, row: int) -> int:
    """Return a photo's id, or else a hash that does not depend on where the row is in the table."""
    if predictions.order is None:
        return zlib.crc32(photo.truth.boxes.tobytes())
    return predictions.order[row]


def _interpolated(precision: np.ndarray) -> np.ndarray:
    """Return for each box the highest precision from there on, as COCO smooths the curve."""
    return np.maximum.accumulate(precision[::-1])[::-1]


def _effects_on_precision_sum(curve: _PrecisionCurve, interpolated: np.ndarray) -> np.ndarray:
    """Return how much each box adds to the sum of the interpolated precisions at the hits.

    A hit adds its own. Each hit takes that precision from a *peak*: the next box at which the curve
    is as high. And every box moves the precision p of each peak from its own place on, by
    `(is_hit - p) / (n - 1)`, where the peak is the n-th box.
    """
    count = len(curve.is_hit)
    places = np.arange(count)
    peak_places = np.where(curve.precision == interpolated, places, count)
    next_peak = np.minimum.accumulate(peak_places[::-1])[::-1]
    hits_by_peak = np.bincount(next_peak, curve.is_hit, count)
    peak_weights = hits_by_peak / np.maximum(places, 1)
    gain_of_a_hit = interpolated + suffix_sums(peak_weights)
    return curve.is_hit * gain_of_a_hit - suffix_sums(peak_weights * curve.precision)


class _PhotoOutcome(NamedTuple):
    """How a photo's confident boxes fare. The counts are at an IoU of 0.5."""

    hits: int
    false_boxes: int
    objects: int
    error: float

    @classmethod
    def of(cls, photo: MatchedPhoto) -> "_PhotoOutcome":
        is_confident = photo.detections.scores >= CONFIDENT_SCORE
        counted = is_confident & ~photo.is_ignored[:, ALL_AREAS, IOU_50]
        is_hit = photo.is_hit[counted, ALL_AREAS]  # It is (boxes, thresholds).
        hits = int(is_hit[:, IOU_50].sum())
        objects = int(photo.is_target[ALL_AREAS].sum())
        missed = objects - is_hit.sum() / len(IOU_THRESHOLDS)
        return cls(hits, len(is_hit) - hits, objects, error=missed + len(is_hit) - hits)


def boxes_to_draw(
    objects: Detections | TrueBoxes, mapping: ClassMapping, size: PhotoSize | None
) -> list[NamedBox]:
    """Return boxes for a report to draw. There are none if the photo's size is unknown."""
    if size is None:
        return []
    boxes = objects.boxes[:_MAX_BOXES_DRAWN] / as_xyxy(size)
    names = map(mapping.class_name, objects.labels[:_MAX_BOXES_DRAWN])
    return list(zip(boxes.tolist(), names, strict=True))
