"""Read a photo's annotations as its true boxes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndspark.ml.metrics.answered import Answered
from ndspark.ml.metrics.reading.numbering import Numbering, check_range
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.numeric.boxes import areas


@dataclass(frozen=True)
class Truth:
    boxes: np.ndarray
    labels: np.ndarray
    crowd: np.ndarray
    area: np.ndarray


@dataclass(frozen=True)
class TruthReader:
    numbering: Numbering
    width: int | None

    def numbers(self, labels: np.ndarray) -> np.ndarray:
        numbers = self.numbering.numbers(labels)
        if self.width:
            check_range(numbers, self.width)
        return numbers

    def read(self, answered: Answered) -> list[Truth]:
        return list(map(self._row, answered.truth()))

    def _row(self, cell: Any) -> Truth:
        """Take a list of annotations, or one mapping with a list for each of their fields."""
        if not isinstance(cell, Mapping):
            cell = [item.asDict() if hasattr(item, "asDict") else item for item in _listed(cell)]
            if all(isinstance(item, Mapping) for item in cell):
                names = cell[0] if cell else ("box", "label")
                cell = {name: [item[name] for item in cell] for name in names}
        if not isinstance(cell, Mapping) or not {"box", "label"} <= cell.keys():
            raise UserError(
                "mean average precision needs a list of annotations in each row, each with a box "
                "and a label, as ingesting a COCO file writes them."
            )
        boxed = [i for i, box in enumerate(cell["box"]) if box is not None]
        boxes = np.array([list(cell["box"][i]) for i in boxed], float).reshape(-1, 4)
        crowd, area = (
            [cell[name][i] if name in cell else None for i in boxed] for name in ("crowd", "area")
        )
        given = np.array(area, float)
        labels = self.numbers(np.array([cell["label"][i] for i in boxed]))
        sizes = np.where(np.isnan(given), areas(boxes), given)
        return Truth(boxes, labels, np.array(crowd, bool), sizes)


def _listed(cell: Any) -> Any:
    return cell if isinstance(cell, list | tuple | np.ndarray) and np.ndim(cell) else [cell]
