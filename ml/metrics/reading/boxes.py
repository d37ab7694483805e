"""Read a detector's outputs as boxes in the photo's pixels."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax

from ndspark.ml.hub.pixels import ImagePrep
from ndspark.ml.metrics.answered import Answered
from ndspark.ml.tasks.probabilities import Reading
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.numeric.boxes import non_max_suppression

FORMS = ("xyxy", "yxyx", "xywh", "cxcywh")
FRAMES = ("photo", "unit", "stretched", "letterbox")
_BEFORE_NMS, _AFTER_NMS = 30_000, 300  # boxes


@dataclass(frozen=True)
class Found:
    boxes: np.ndarray  # (K, 4), xyxy
    scores: np.ndarray
    labels: np.ndarray


def _suppressed(found: Found, iou: float) -> Found:
    kept = non_max_suppression(
        found.boxes,
        found.scores,
        iou,
        groups=found.labels,
        max_candidates=_BEFORE_NMS,
        max_kept=_AFTER_NMS,
    )
    return Found(found.boxes[kept], found.scores[kept], found.labels[kept])


@dataclass(frozen=True)
class BoxReader:
    """The fields up to `size` are the settings that a user may give."""

    boxes: str
    scores: str | None
    labels: str | None
    form: str
    objectness: bool | None = None
    activation: str | None = None
    background: int | None = None
    nms: float | None = None
    threshold: float | None = None
    frame: str | None = None
    size: tuple[int, int] | None = None  # of the model's input
    prep: ImagePrep | None = None
    classes: int | None = None

    def read(self, answered: Answered) -> tuple[dict[Reading, list[Found]], int | None]:
        """Return each row's boxes, and the number of classes if the scores show it."""
        decoded = [self.decoded(answered, row) for row in range(answered.count)]
        rows = [found for found, _ in decoded]
        seen: dict[Reading, list[Found]] = {}
        if self.frame == "unit" or (
            self.frame is None and all((abs(found.boxes) <= 2).all() for found in rows)
        ):
            sized = all(answered.size(i) or not len(f.boxes) for i, f in enumerate(rows))
            if sized or self.frame:
                seen["unit",] = [
                    self._placed(f, answered.size(i), True) for i, f in enumerate(rows)
                ]
        if self.frame != "unit":
            try:
                seen[()] = [self._placed(f, answered.size(i), False) for i, f in enumerate(rows)]
            except UserError:
                if not seen:
                    raise
        return seen, decoded[0][1]

    def decoded(self, answered: Answered, row: int) -> tuple[Found, int | None]:
        boxes = self._cell(answered, self.boxes, row, 2)
        labels, width = None, None
        if self.scores is None:
            boxes, scores, labels = self._single(boxes)
        else:
            scores = self._cell(answered, self.scores, row, 1 if self.labels else 2)
            labels = self._cell(answered, self.labels, row, 1) if self.labels else None
            boxes = boxes.T if boxes.shape[1] != 4 == len(boxes) else boxes
            scores = scores.T if len(scores) != len(boxes) else scores
        counts = {len(part) for part in (boxes, scores, labels) if part is not None}
        if len(counts) > 1 or (boxes.size and boxes.shape[1] != 4):
            raise UserError(
                f"a photo has boxes of shape {list(boxes.shape)} and scores of "
                f"{list(scores.shape)}, expected 4 numbers, a score and a label for each box."
            )
        if np.isnan(scores).any() or np.isnan(boxes).any():
            raise UserError("the model gave NaN for a box or its score.")
        raw = labels is None
        if labels is None:
            scores, labels, width = self._best(scores)
        least = self.threshold if self.threshold is not None else 0.001 if raw else -np.inf
        kept = scores > least
        found = Found(self._corners(boxes.reshape(-1, 4)[kept]), scores[kept], labels[kept])
        iou = self.nms if self.nms is not None else 0.7 if self.scores is None and raw else 1
        return _suppressed(found, iou) if iou < 1 else found, width

    def _cell(self, answered: Answered, name: str, row: int, rank: int) -> np.ndarray:
        cell = np.array(answered.outputs[name][row], float, ndmin=rank)
        while cell.ndim > rank and 1 in cell.shape:
            cell = cell.squeeze(cell.shape.index(1))
        if cell.ndim > rank:
            raise UserError(
                f"the output {name!r} has shape {list(cell.shape)} for a photo, expected "
                f"{rank} axes. Say which output is which, with --set boxes=, scores= and labels=."
            )
        return cell

    def _single(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Split one output: a box, score and label in each row, or YOLO's box and class scores."""
        if self.form != "cxcywh" and table.shape[1] == 6 and self.objectness is None:
            return table[:, :4], table[:, 4], table[:, 5]
        fits = [
            n in ((self.classes + 4, self.classes + 5) if self.classes else ()) for n in table.shape
        ]
        first = fits[0] if any(fits) else table.shape[1] < 5 or 5 <= len(table) < table.shape[1]
        table, objectness = table.T if first else table, self.objectness
        if objectness is None and (any(fits) or first or table.shape[1] == 5):
            objectness = table.shape[1] == (self.classes or -5) + 5
        if table.shape[1] < 5 + bool(objectness) or objectness is None:
            raise UserError(
                f"cannot read the output {self.boxes!r}, which has {table.shape[1]} numbers for "
                "each box. Name the scores with --set scores=OUTPUT. For YOLO's single output, say "
                "if an objectness follows the box: --set objectness=true (v5, v7) or false."
            )
        return table[:, :4], table[:, 5:] * table[:, 4:5] if objectness else table[:, 4:], None

    def _best(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        if self.activation:
            scores = softmax(scores, 1) if self.activation == "softmax" else expit(scores)
        if ((scores < 0) | (scores > 1)).any():
            raise UserError(
                "the scores for each class are no probabilities. Pass --set activation=sigmoid, "
                "or activation=softmax with background=CLASS (-1 for the last)."
            )
        width = scores.shape[1]
        if self.background is not None:
            scores = np.where(np.arange(width) == self.background % width, -1, scores)
        return scores.max(1, initial=-1), scores.argmax(1) if width else scores.sum(1), width

    def _corners(self, boxes: np.ndarray) -> np.ndarray:
        start, size = boxes[:, :2], boxes[:, 2:]
        if self.form in ("xywh", "cxcywh"):
            start = start - size / 2 if self.form == "cxcywh" else start
            return np.hstack([start, start + size])
        if len(boxes) > 3 and (size < start).any(1).mean() > 0.5:
            raise UserError(
                f"most of a photo's boxes end before they start, read as {self.form}. "
                "Give their form: --set form=cxcywh or form=xywh."
            )
        return boxes[:, [1, 0, 3, 2]] if self.form == "yxyx" else boxes

    def _placed(self, found: Found, photo: tuple[int, int] | None, unit: bool) -> Found:
        """Move boxes from the frame that the model gives them in to the photo's pixels."""
        labels = found.labels.astype(np.int64)
        known = self.frame not in (None, "photo") or unit
        if not len(labels) or self.frame == "photo" or not (photo or known):
            return Found(found.boxes, found.scores, labels)
        if photo is None:
            raise UserError("the photos' sizes are unknown. Add the columns height and width.")
        own = np.array(photo, float)
        shown = canvas = own  # the sizes of the photo as the model saw it, and of its input
        centred = self.frame == "letterbox"
        if self.frame in ("stretched", "letterbox"):
            canvas = np.array(self.size, float)
            shown = (own * (canvas / own).min()).round().clip(1) if centred else canvas
        elif self.prep:
            shown, centred = np.array(self.prep.resized(*photo), float), bool(self.prep.crop)
            canvas = np.array(self.prep.shape or shown, float)
        elif self.size and self.size != photo and not unit:
            raise UserError(
                f"the model takes {self.size[1]} × {self.size[0]} pixels and a photo has "
                f"{photo[1]} × {photo[0]}. Say where its boxes lie: --set frame=stretched, "
                "frame=letterbox or frame=photo."
            )
        before = centred * np.trunc((canvas - shown) / 2)  # an odd pixel goes below or to the right
        scale, margin, full = (np.tile(sides[::-1], 2) for sides in (own / shown, before, canvas))
        return Found((found.boxes * (full if unit else 1) - margin) * scale, found.scores, labels)
