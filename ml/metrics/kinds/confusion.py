"""The confusion matrix. It is kept sparse until it is asked for."""

import math
from collections import Counter
from typing import Any

import numpy as np

from ndspark.ml.metrics.kinds.counts import OfClasses
from ndspark.ml.metrics.measure import Items, Summed, Totals
from ndspark.ml.metrics.reading.answers import Answers, Marks
from ndspark.ml.metrics.reading.numbering import is_text
from ndspark.ml.tasks.probabilities import Reading
from ndspark.spark_ext.errors import UserError

_MOST = 2000  # classes in a matrix
_SPAN = 2**31  # a key holds a true class and a guessed one, each from -_SPAN / 2


class Confusion(OfClasses, Summed):
    gates = False
    undefined = None

    def check(self, labels: np.ndarray) -> None:
        super().check(labels)
        _check_count(len(labels))

    def items(self, answers: Answers | Marks, reading: Reading, count: int) -> Items:
        if isinstance(answers, Marks):  # the key -1 counts the rows
            rows = Items(answers.rows, np.full(count, -1), np.ones((count, 3), np.int64))
            return Items.joined([answers.by_class(), rows])
        truth, guess = answers.truth, answers.guess
        if is_text(truth):
            keys = truth + np.array("\x1f", object) + guess
        elif max(abs(truth).max(initial=0), abs(guess).max(initial=0)) < _SPAN // 2:
            keys = (truth + _SPAN // 2) * _SPAN + guess + _SPAN // 2
        else:
            keys = np.array([f"{a}\x1f{b}" for a, b in zip(truth, guess, strict=True)], object)
        return Items(answers.rows, keys, answers.counts[:, None])

    def quotient(self, totals: Totals, reading: Reading) -> tuple[float, float]:
        return math.nan, 0.0

    def cells(self, totals: Totals) -> dict[tuple[Any, Any], int]:
        """Return the count of each true class and guessed one that occur together."""
        return {_pair(key): int(sums[0]) for key, sums in totals.items()}

    def named_cells(self, totals: Totals) -> dict[tuple[str, str], int]:
        """Return the cells under the classes' names, in the order of the classes."""
        name, cells = self.reader.numbering.name, Counter[tuple[str, str]]()
        for pair, count in sorted(self.cells(totals).items(), key=lambda c: _order(c[0][0])):
            cells[name(pair[0]), name(pair[1])] += count
        return cells

    def results(self, name: str, value: float, totals: Totals, reading: Reading) -> dict[str, Any]:
        """Lay the counts out as scikit-learn does: true classes down, and guessed ones across."""
        matrix: list[Any] = []
        if "several" in reading:
            classes, rows = sorted(key for key in totals if key >= 0), totals[-1][0]
            for hit, true, guessed in (totals[key] for key in classes):
                matrix.append([[rows - true - guessed + hit, guessed - hit], [true - hit, hit]])
        else:
            cells = self.cells(totals)
            classes = sorted({side for pair in cells for side in pair}, key=_order)
            _check_count(len(classes))
            matrix = [[cells.get((true, guess), 0) for guess in classes] for true in classes]
        if self.reader.numbering.classes:
            classes = list(map(self.reader.numbering.name, classes))
        return {name: matrix, f"{name}_classes": classes}


def _check_count(classes: int) -> None:
    if classes > _MOST:
        raise UserError(f"{classes:,} classes occur, and a confusion matrix takes {_MOST:,}.")


def _order(value: Any) -> tuple[bool, Any]:
    return isinstance(value, str), value


def _pair(key: Any) -> tuple[Any, Any]:
    if isinstance(key, str):
        return key.partition("\x1f")[::2]
    return key // _SPAN - _SPAN // 2, key % _SPAN - _SPAN // 2
