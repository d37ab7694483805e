"""Measures that count classes: for each row, token or pixel alike."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ndspark.ml.metrics.answered import Answered
from ndspark.ml.metrics.measure import (
    Items,
    Mean,
    Measure,
    Misses,
    Observation,
    Parts,
    Summed,
    Totals,
    ratio,
)
from ndspark.ml.metrics.reading.answers import Answers, Marks
from ndspark.ml.metrics.reading.classes import ClassReader
from ndspark.ml.tasks.probabilities import Reading
from ndspark.spark_ext.errors import UserError


class OfClasses(Measure):
    undefined: str | None = "every label is ignored."

    def __init__(self, reader: ClassReader) -> None:
        self.reader, self.outputs = reader, (reader.output,)

    def observe(self, answered: Answered) -> Observation:
        found = answered.view(self.reader).items()
        return {reading: self.items(answers, reading, answered.count) for reading, answers in found}

    def items(self, answers: Answers | Marks, reading: Reading, count: int) -> Items:
        raise NotImplementedError

    def misses(self, answered: Answered) -> Misses:
        return self.reader.misses(answered)

    def check(self, labels: np.ndarray) -> None:
        self.reader.check(labels)


class OfOneClass(OfClasses):
    """A measure that has no meaning for several labels in a row."""

    what: str

    def observe(self, answered: Answered) -> Observation:
        found = answered.view(self.reader).items()
        seen = {r: self.items(a, r, answered.count) for r, a in found if isinstance(a, Answers)}
        if not seen:
            raise UserError(
                f"a row has several labels or none, but {self.what} needs one class or a one-hot "
                "vector. Use f1, precision, recall or average_precision."
            )
        return seen


class Accuracy(OfClasses, Mean):
    def items(self, answers: Answers | Marks, reading: Reading, count: int) -> Items:
        return Items.each(*answers.hits(count))


class TopK(OfOneClass, Mean):
    what = "top-k"

    def __init__(self, reader: ClassReader, k: int) -> None:
        super().__init__(reader)
        self.k = k

    def items(self, answers: Any, reading: Reading, count: int) -> Items:
        """Count the classes ahead of the true one. As in scikit-learn, the later wins a tie."""
        scores, truth = answers.scores, answers.truth[:, None]
        if scores is None or scores.ndim != 2:
            raise UserError("top-k needs a score for each class, but the output is one value.")
        own = np.take_along_axis(scores, truth, 1)
        ahead = ((scores > own) | (scores == own) & (np.arange(scores.shape[1]) > truth)).sum(1)
        hits = np.bincount(answers.rows, ahead < self.k, count)
        return Items.each(hits, np.bincount(answers.rows, minlength=count))


def _share(score: str, hit: np.ndarray, true: np.ndarray, guessed: np.ndarray) -> Parts:
    if score == "f1":
        return 2 * hit, true + guessed
    return hit, {"precision": guessed, "recall": true, "iou": true + guessed - hit}[score]


class Overlap(OfClasses, Summed):
    """Precision, recall, F1 or IoU. With no `average`, class 1's of two, and else the macro one."""

    def __init__(self, reader: ClassReader, score: str, average: str | None) -> None:
        super().__init__(reader)
        self.score, self.average = score, average

    def observe(self, answered: Answered) -> Observation:
        seen = {}
        for reading, answers in answered.view(self.reader).items():
            items = answers.by_class()
            two = isinstance(answers, Answers) and answers.width in (None, 2)
            if not self.average and two and set(items.keys.tolist()) <= {0, 1}:
                none = Items(np.zeros(1, np.int32), np.ones(1, int), np.zeros((1, 3), int))
                seen[*reading, "binary"] = Items.joined([items[items.keys == 1], none])
            seen[reading] = items
        return seen

    def parts(self, sums: np.ndarray, reading: Reading) -> Parts:
        hit, true, guessed = sums.T
        above, below = _share(self.score, hit, true, guessed)
        if self.average == "micro":
            return above, below
        weights = true
        if self.average != "weighted":
            weights = ((true + guessed > 0) | bool({"several", "binary"} & set(reading))) * 1.0
        return ratio(above, below) * weights, weights

    def quotient(self, totals: Totals, reading: Reading) -> tuple[float, float]:
        """Where scikit-learn would divide by zero, it gives 0."""
        value, weight = super().quotient(totals, reading)
        return (value, weight) if weight or not totals else (0.0, 1.0)


def entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Yield each entity's type, start and end, reading IOB or IOBES tags as conlleval does."""
    start, kind, closed = None, "", False
    for index, tag in enumerate([*tags, "O"]):
        mark, name = tag[:1], tag[2:]
        if start is not None and (closed or mark in "OBS" or name != kind):
            yield kind, start, index
            start = None
        if start is None and mark != "O":
            start, kind = index, name
        closed = mark in "ES"


class EntityF1(OfOneClass, Mean):
    what = "entity_f1"
    undefined = "entity_f1 found no entity in the labels or in the model's answers."

    def items(self, answers: Any, reading: Reading, count: int) -> Items:
        sides = []
        for classes in (answers.truth, answers.guess):
            values, which = np.unique(classes, return_inverse=True)
            tags = [self._tag(value) for value in values.tolist()]
            sides.append([tags[index] for index in which.tolist()])
        ends = np.cumsum(np.bincount(answers.rows, minlength=count)).tolist()
        counts = []
        for start, end in itertools.pairwise([0, *ends]):
            true, guessed = (set(entities(side[start:end])) for side in sides)
            counts.append((2 * len(true & guessed), len(true) + len(guessed)))
        return Items.each(*np.array(counts).T)

    def _tag(self, value: Any) -> str:
        tag = self.reader.numbering.name(value)
        if tag != "O" and not (tag[:1] in "BIES" and tag[1:2] in "-_"):
            raise UserError(
                f"entity_f1 needs tags such as O, B-PER and I-PER, but a class is {tag!r}. "
                "Name the model's classes in order, with --set classes=O,B-PER,I-PER."
            )
        return tag


class Calibration(OfClasses, Summed):
    """The expected calibration error, over bins of equal width."""

    higher = False

    def __init__(self, reader: ClassReader, bins: int) -> None:
        super().__init__(reader)
        self.edges = np.linspace(0, 1, bins + 1)[1:-1]

    def items(self, answers: Answers | Marks, reading: Reading, count: int) -> Items:
        claims, true = answers.confidence(reading)
        values = np.column_stack([(claims - true).ravel(), np.ones(claims.size)])
        rows = np.repeat(answers.rows, claims.shape[1])
        return Items(rows, np.searchsorted(self.edges, claims.ravel()), values).added()

    def parts(self, sums: np.ndarray, reading: Reading) -> Parts:
        return abs(sums[:, 0]), sums[:, 1]
