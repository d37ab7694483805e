"""Read a photo's annotations as its true boxes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.metrics.reading.class_mapping import ClassMapping, check_class_range
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.numeric.boxes import areas


@dataclass(frozen=True)
class TrueBoxes:
    """The annotated objects of one photo. Each array has an entry per object."""

    boxes: np.ndarray  # They are xyxy, in the photo's pixels.
    labels: np.ndarray  # They are the model's class numbers.
    is_crowd: np.ndarray  # COCO marks a region that holds many objects as a crowd.
    areas: np.ndarray  # Each is the annotation's own, as of its mask, or else that of its box.


@dataclass(frozen=True)
class AnnotationReader:
    """Reads the label column of a detection table."""

    mapping: ClassMapping
    class_count: int | None  # This is the model's, if it is known before the model runs.

    def class_numbers(self, labels: np.ndarray) -> np.ndarray:
        """Return the model's number for each label, or refuse one that it has no class for."""
        numbers = self.mapping.to_numbers(labels)
        if self.class_count:
            check_class_range(numbers, self.class_count)
        return numbers

    def read(self, predictions: Predictions) -> list[TrueBoxes]:
        return [self._true_boxes(cell) for cell in predictions.required_labels()]

    def _true_boxes(self, cell: Any) -> TrueBoxes:
        fields = _as_lists_by_field(cell)
        with_box = [index for index, box in enumerate(fields["box"]) if not _is_absent(box)]

        def values_of(name: str) -> list[Any]:
            return [fields[name][index] if name in fields else None for index in with_box]

        boxes = np.array([list(box) for box in values_of("box")], float).reshape(-1, 4)
        stated_areas = np.array(values_of("area"), float)  # A missing area becomes NaN.
        return TrueBoxes(
            boxes,
            self.class_numbers(np.array(values_of("label"))),
            np.array(values_of("crowd"), bool),
            np.where(np.isnan(stated_areas), areas(boxes), stated_areas),
        )


def _is_absent(box: Any) -> bool:
    """Say whether a box is null, or only pads a list, with 0 or less for each coordinate."""
    return box is None or max(box) <= 0


def _as_lists_by_field(cell: Any) -> Mapping[str, Sequence[Any]]:
    """Return a row's annotations as a list for each field, which is how a loader gives them.

    The cell may also be a list of annotations, each a mapping or a Spark `Row`.
    """
    if not isinstance(cell, Mapping):
        is_list = isinstance(cell, list | tuple | np.ndarray) and np.ndim(cell) > 0
        items = cell if is_list else [cell]
        annotations = [item.asDict() if hasattr(item, "asDict") else item for item in items]
        if all(isinstance(annotation, Mapping) for annotation in annotations):
            names = list(annotations[0]) if annotations else ["box", "label"]
            cell = {name: [annotation[name] for annotation in annotations] for name in names}
    if not isinstance(cell, Mapping) or not {"box", "label"} <= cell.keys():
        raise UserError(
            "mean average precision needs a list of annotations in each row, each with a box "
            "and a label, as ingesting a COCO file writes them."
        )
    return cell
