"""Read a detector's outputs as boxes in the photo's pixels.

Detectors give their results in one of four layouts:

- three outputs: boxes, scores and labels;
- two outputs: boxes, and a score for each class;
- one output of six numbers per box: the box, a score and a label;
- one raw output, as YOLO's: the box, perhaps an objectness, and a score for each class.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.metrics.reading.box_frames import BoxFrame
from ndspark.ml.tasks.probabilities import Reading
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.numeric.boxes import non_max_suppression

BOX_FORMS = ("xyxy", "yxyx", "xywh", "cxcywh")
CONFIDENT_SCORE = 0.5  # Reports draw the boxes with such a score, and agreement counts only those.

# These defaults for raw outputs are the usual ones for validating a YOLO model.
_RAW_SCORE_THRESHOLD = 0.001
_RAW_NMS_IOU = 0.7
_MAX_BOXES_BEFORE_NMS = 30_000
_MAX_BOXES_AFTER_NMS = 300

_MAX_NORMALISED_COORDINATE = 2  # Boxes that run from 0 to 1 may stick out of the photo a little.


@dataclass(frozen=True)
class Detections:
    """The boxes that a model finds in one photo. Each array has an entry per box."""

    boxes: np.ndarray  # They are xyxy.
    scores: np.ndarray
    labels: np.ndarray

    def __getitem__(self, selection: np.ndarray) -> "Detections":
        return Detections(self.boxes[selection], self.scores[selection], self.labels[selection])

    def confident(self) -> "Detections":
        return self[self.scores >= CONFIDENT_SCORE]


class DetectionReadings(NamedTuple):
    """A chunk's detections, photo by photo, for each reading of their coordinates."""

    readings: dict[Reading, list[Detections]]
    class_count: int | None  # It is known if the model gave a score for each class.


@dataclass(frozen=True)
class BoxReader:
    """Decodes a detector's outputs. The fields from `form` on are the settings of those names."""

    boxes_output: str
    scores_output: str | None
    labels_output: str | None
    frame: BoxFrame
    class_count: int | None  # It is known if the model's classes are named.
    form: str
    objectness: bool | None = None
    activation: str | None = None
    background: int | None = None
    nms: float | None = None
    threshold: float | None = None

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the outputs that it reads."""
        names = (self.boxes_output, self.scores_output, self.labels_output)
        return tuple(name for name in names if name)

    def read(self, predictions: Predictions) -> DetectionReadings:
        """Return each photo's boxes in its own pixels.

        Where the frame is not given and all coordinates are small, they may run from 0 to 1 or be
        pixels, so there are two readings.
        """
        decoded = [self.decode(predictions, row) for row in range(predictions.count)]
        photos = [detections for detections, _ in decoded]
        readings: dict[Reading, list[Detections]] = {}
        if self._may_be_normalised(photos, predictions):
            readings["unit",] = self._in_photo_pixels(photos, predictions, normalised=True)
        if self.frame.name != "unit":
            try:
                readings[()] = self._in_photo_pixels(photos, predictions, normalised=False)
            except UserError:
                if not readings:
                    raise
        _, class_count = decoded[0]
        return DetectionReadings(readings, class_count)

    def _may_be_normalised(self, photos: list[Detections], predictions: Predictions) -> bool:
        if self.frame.name is not None:
            return self.frame.name == "unit"
        are_small = all((abs(photo.boxes) <= _MAX_NORMALISED_COORDINATE).all() for photo in photos)
        return are_small and all(
            predictions.photo_size(row) for row, photo in enumerate(photos) if len(photo.boxes)
        )

    def _in_photo_pixels(
        self, photos: list[Detections], predictions: Predictions, normalised: bool
    ) -> list[Detections]:
        return [
            replace(
                photo,
                boxes=self.frame.to_photo(photo.boxes, predictions.photo_size(row), normalised),
            )
            for row, photo in enumerate(photos)
        ]

    def decode(self, predictions: Predictions, row: int) -> tuple[Detections, int | None]:
        """Return one photo's boxes, still in the model's frame, and any count of classes."""
        boxes, scores, labels = self._boxes_scores_and_labels(predictions, row)
        _check_decoded(boxes, scores, labels)

        class_count = None
        threshold, nms_iou = -np.inf, 1.0  # A model that chose labels has filtered its boxes too.
        if labels is None:
            class_count = scores.shape[1]
            scores, labels = self._best_class_of_each_box(scores)
            threshold = _RAW_SCORE_THRESHOLD
            if self.scores_output is None:
                nms_iou = _RAW_NMS_IOU
        if self.threshold is not None:
            threshold = self.threshold
        if self.nms is not None:
            nms_iou = self.nms

        kept = scores > threshold
        corners = self._to_xyxy(boxes.reshape(-1, 4)[kept])
        detections = Detections(corners, scores[kept], labels[kept].astype(np.int64))
        if nms_iou < 1:
            detections = _suppress_overlaps(detections, nms_iou)
        return detections, class_count

    def _boxes_scores_and_labels(
        self, predictions: Predictions, row: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Return three arrays with an entry per box. With no labels, each class has a score."""
        boxes = _output_of_rank(predictions, self.boxes_output, row, 2)
        if self.scores_output is None:
            if self.form != "cxcywh" and boxes.shape[1] == 6 and self.objectness is None:
                return boxes[:, :4], boxes[:, 4], boxes[:, 5]
            return *self._split_raw_output(boxes), None

        labels = None
        if self.labels_output:
            scores = _output_of_rank(predictions, self.scores_output, row, 1)
            labels = _output_of_rank(predictions, self.labels_output, row, 1)
        else:
            scores = _output_of_rank(predictions, self.scores_output, row, 2)
        # Some models put the axis of the boxes last.
        if boxes.shape[1] != 4 and boxes.shape[0] == 4:
            boxes = boxes.T
        if len(scores) != len(boxes):
            scores = scores.T
        return boxes, scores, labels

    def _split_raw_output(self, output: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Split YOLO's single output into boxes and the scores of each class.

        v8 gives `(4 + classes, boxes)`. v5 and v7 give `(boxes, 5 + classes)`, where the fifth
        number is an objectness that scales the scores of the classes.
        """
        widths = (self.class_count + 4, self.class_count + 5) if self.class_count else ()
        fits_the_classes = any(size in widths for size in output.shape)
        if fits_the_classes:
            has_boxes_last = output.shape[0] in widths
        else:
            # A box takes at least five numbers, and there are usually more boxes than that.
            has_boxes_last = output.shape[1] < 5 or 5 <= output.shape[0] < output.shape[1]
        if has_boxes_last:
            output = output.T

        width = output.shape[1]
        objectness = self.objectness
        if objectness is None and (fits_the_classes or has_boxes_last or width == 5):
            objectness = self.class_count is not None and width == self.class_count + 5
        if objectness is None or width < (6 if objectness else 5):
            raise UserError(
                f"cannot read the output {self.boxes_output!r}, which has {width} numbers for "
                "each box. Name the scores with --set scores=OUTPUT. For YOLO's single output, say "
                "if an objectness follows the box: --set objectness=true (v5, v7) or false."
            )
        scores = output[:, 5:] * output[:, 4:5] if objectness else output[:, 4:]
        return output[:, :4], scores

    def _best_class_of_each_box(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each box's highest probability, and its class, which is never the background."""
        if self.activation == "softmax":
            scores = softmax(scores, 1)
        elif self.activation == "sigmoid":
            scores = expit(scores)
        if ((scores < 0) | (scores > 1)).any():
            raise UserError(
                "the scores for each class are no probabilities. Pass --set activation=sigmoid, "
                "or activation=softmax with background=CLASS (-1 for the last)."
            )
        class_count = scores.shape[1]
        if self.background is not None:
            scores = np.where(np.arange(class_count) == self.background % class_count, -1, scores)
        labels = scores.argmax(1) if class_count else np.zeros(len(scores))
        return scores.max(1, initial=-1), labels

    def _to_xyxy(self, boxes: np.ndarray) -> np.ndarray:
        if self.form in ("xywh", "cxcywh"):
            corner, size = boxes[:, :2], boxes[:, 2:]
            if self.form == "cxcywh":
                corner = corner - size / 2
            return np.hstack([corner, corner + size])
        # A few boxes may be inverted by chance. If most of many are, the form is a wrong one.
        is_inverted = (boxes[:, 2:] < boxes[:, :2]).any(1)
        if len(boxes) > 3 and is_inverted.mean() > 0.5:
            raise UserError(
                f"most of a photo's boxes end before they start, read as {self.form}. "
                "Give their form: --set form=cxcywh or form=xywh."
            )
        return boxes[:, [1, 0, 3, 2]] if self.form == "yxyx" else boxes


def _output_of_rank(predictions: Predictions, name: str, row: int, rank: int) -> np.ndarray:
    """Return one photo's output with `rank` axes, by adding or dropping axes of size 1."""
    cell = np.array(predictions.outputs[name][row], float, ndmin=rank)
    while cell.ndim > rank and 1 in cell.shape:
        cell = cell.squeeze(cell.shape.index(1))
    if cell.ndim > rank:
        raise UserError(
            f"the output {name!r} has shape {list(cell.shape)} for a photo, expected "
            f"{rank} axes. Say which output is which, with --set boxes=, scores= and labels=."
        )
    return cell


def _check_decoded(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray | None) -> None:
    lengths = {len(array) for array in (boxes, scores, labels) if array is not None}
    if len(lengths) > 1 or (boxes.size and boxes.shape[1] != 4):
        raise UserError(
            f"a photo has boxes of shape {list(boxes.shape)} and scores of "
            f"{list(scores.shape)}, expected 4 numbers, a score and a label for each box."
        )
    if np.isnan(scores).any() or np.isnan(boxes).any():
        raise UserError("the model gave NaN for a box or its score.")


def _suppress_overlaps(detections: Detections, iou: float) -> Detections:
    """Drop each box that overlaps a better one of its class by more than `iou`."""
    kept = non_max_suppression(
        detections.boxes,
        detections.scores,
        iou,
        groups=detections.labels,
        max_candidates=_MAX_BOXES_BEFORE_NMS,
        max_kept=_MAX_BOXES_AFTER_NMS,
    )
    return detections[kept]
