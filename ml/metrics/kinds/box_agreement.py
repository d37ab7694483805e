"""How far two detectors agree, where there are no annotations to judge them by."""

import numpy as np

from ndspark.ml.metrics.bound_metric import MeanMetric
from ndspark.ml.metrics.contributions import Contributions, Observation
from ndspark.ml.metrics.kinds.detection import boxes_to_draw
from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.metrics.reading.annotations import TrueBoxes
from ndspark.ml.metrics.reading.box_matching import ALL_AREAS, IOU_50, match_boxes
from ndspark.ml.metrics.reading.boxes import CONFIDENT_SCORE, BoxReader, Detections
from ndspark.ml.metrics.reading.class_mapping import ClassMapping
from ndspark.ml.metrics.row_errors import RowCaption, RowErrors
from ndspark.spark_ext.numeric.boxes import areas


class BoxAgreement(MeanMetric):
    """The share of two models' confident boxes that the other has too: of one class, at IoU 0.5."""

    needs_label = False
    undefined = f"neither model finds a box with a score of {CONFIDENT_SCORE} or more."

    def __init__(
        self, reader: BoxReader, baseline_reader: BoxReader, mapping: ClassMapping
    ) -> None:
        self.reader = reader
        self.baseline_reader = baseline_reader
        self.mapping = mapping
        self.outputs = reader.outputs

    def read(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        """Return for each photo how many of both models' boxes are matched, and how many exist."""
        photos = _confident_by_photo(predictions, self.reader)
        if predictions.baseline is None:  # This is the baseline, which matches itself.
            totals = np.array([2 * len(photo.labels) for photo in photos])
            return totals, totals
        baseline_photos = _confident_by_photo(predictions.baseline, self.baseline_reader)
        matched_counts, total_counts = [], []
        for photo, baseline in zip(photos, baseline_photos, strict=True):
            no_crowds = np.zeros(len(baseline.labels), bool)
            truth = TrueBoxes(
                baseline.boxes, baseline.labels, no_crowds, abs(areas(baseline.boxes))
            )
            matched_counts.append(2 * match_boxes(photo, truth).is_hit[:, ALL_AREAS, IOU_50].sum())
            total_counts.append(len(photo.labels) + len(baseline.labels))
        return np.array(matched_counts), np.array(total_counts)

    def observe(self, predictions: Predictions) -> Observation:
        return {(): Contributions.one_per_row(*predictions.read_with(self))}

    def row_errors(self, predictions: Predictions) -> RowErrors:
        matched_counts, total_counts = predictions.read_with(self)

        def caption(row: int) -> RowCaption:
            photo = _confident_by_photo(predictions, self.reader)[row]
            boxes = boxes_to_draw(photo, self.mapping, predictions.photo_size(row))
            return RowCaption(f"{len(photo.labels)} boxes", predicted_boxes=boxes)

        return RowErrors((total_counts - matched_counts).astype(float), caption)


def _confident_by_photo(predictions: Predictions, reader: BoxReader) -> list[Detections]:
    likeliest = next(iter(predictions.read_with(reader).readings.values()))
    return [photo.confident() for photo in likeliest]
