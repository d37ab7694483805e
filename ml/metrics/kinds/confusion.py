"""The confusion matrix. Only the cells that occur are counted, until a result needs them all."""

import math
from collections import Counter
from typing import Any

import numpy as np

from ndspark.ml.metrics.arrays import is_text
from ndspark.ml.metrics.bound_metric import AdditiveMetric, Totals
from ndspark.ml.metrics.contributions import Contributions
from ndspark.ml.metrics.kinds.classification import ClassificationMetric
from ndspark.ml.metrics.reading.class_predictions import (
    MULTI_LABEL,
    ClassPredictions,
    MultiLabelPredictions,
)
from ndspark.ml.tasks.probabilities import Reading
from ndspark.spark_ext.errors import UserError

_MAX_CLASSES = 2000

# A cell's key packs its true and its predicted class. Two numbers are shifted by `_OFFSET`, since
# they may be negative, and become the two digits of a number in `_BASE`. Names are joined as text.
_BASE = 2**31
_OFFSET = _BASE // 2
_SEPARATOR = "\x1f"

# With several labels in a row, the keys are classes, and this further key counts the rows.
_ROW_COUNT_KEY = -1


class ConfusionMatrix(ClassificationMetric, AdditiveMetric):
    """How often each true class is predicted as each class. It has no single value."""

    gates = False
    undefined = None

    def check_labels(self, labels: np.ndarray) -> None:
        super().check_labels(labels)
        _check_class_count(len(labels))

    def contributions(self, classes: ClassPredictions, row_count: int) -> Contributions:
        if isinstance(classes, MultiLabelPredictions):
            keys = np.full(row_count, _ROW_COUNT_KEY)
            row_counter = Contributions(classes.rows, keys, np.ones((row_count, 3), np.int64))
            return Contributions.concatenate([classes.counts_by_class(), row_counter])
        keys = _pack_cells(classes.truth, classes.predicted)
        return Contributions(classes.rows, keys, classes.counts[:, None])

    def ratio_and_weight(self, totals: Totals, reading: Reading) -> tuple[float, float]:
        return math.nan, 0.0

    def named_cells(self, totals: Totals) -> dict[tuple[str, str], int]:
        """Return the count for each true and predicted class's names, sorted by the true class."""
        class_name = self.reader.mapping.class_name
        cells = _cells(totals)
        named = Counter[tuple[str, str]]()
        for true, predicted in sorted(cells, key=lambda cell: _numbers_before_text(cell[0])):
            named[class_name(true), class_name(predicted)] += cells[true, predicted]
        return named

    def report_entries(
        self, name: str, value: float, totals: Totals, reading: Reading
    ) -> dict[str, Any]:
        """Lay the counts out as scikit-learn does: true classes down, and predicted ones across."""
        if MULTI_LABEL in reading:
            classes, matrix = _matrix_for_each_class(totals)
        else:
            classes, matrix = _dense_matrix(totals)
        if self.reader.mapping.classes:
            classes = list(map(self.reader.mapping.class_name, classes))
        return {name: matrix, f"{name}_classes": classes}


def _dense_matrix(totals: Totals) -> tuple[list[Any], list[Any]]:
    cells = _cells(totals)
    classes = sorted({class_ for cell in cells for class_ in cell}, key=_numbers_before_text)
    _check_class_count(len(classes))
    return classes, [[cells.get((true, predicted), 0) for predicted in classes] for true in classes]


def _matrix_for_each_class(totals: Totals) -> tuple[list[Any], list[Any]]:
    """Return the classes of a multi-label model, and a 2 × 2 matrix for each."""
    classes = sorted(key for key in totals if key != _ROW_COUNT_KEY)
    row_count = totals[_ROW_COUNT_KEY][0]
    matrices = []
    for key in classes:
        true_positives, labelled, predicted = totals[key]
        false_positives = predicted - true_positives
        false_negatives = labelled - true_positives
        true_negatives = row_count - labelled - false_positives
        matrices.append([[true_negatives, false_positives], [false_negatives, true_positives]])
    return classes, matrices


def _check_class_count(count: int) -> None:
    if count > _MAX_CLASSES:
        raise UserError(f"{count:,} classes occur, and a confusion matrix takes {_MAX_CLASSES:,}.")


def _numbers_before_text(class_: Any) -> tuple[bool, Any]:
    return isinstance(class_, str), class_


def _pack_cells(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    if is_text(truth):
        return truth + np.array(_SEPARATOR, object) + predicted
    if max(abs(truth).max(initial=0), abs(predicted).max(initial=0)) < _OFFSET:
        return (truth + _OFFSET) * _BASE + predicted + _OFFSET
    pairs = zip(truth, predicted, strict=True)  # Numbers too large to pack are joined as text.
    return np.array([f"{first}{_SEPARATOR}{second}" for first, second in pairs], object)


def _unpack_cell(key: Any) -> tuple[Any, Any]:
    if isinstance(key, str):
        true_name, _, predicted_name = key.partition(_SEPARATOR)
        return true_name, predicted_name
    true, predicted = divmod(key, _BASE)
    return true - _OFFSET, predicted - _OFFSET


def _cells(totals: Totals) -> dict[tuple[Any, Any], int]:
    """Return the count of each true class and predicted class that occur together."""
    return {_unpack_cell(key): int(sums[0]) for key, sums in totals.items()}
