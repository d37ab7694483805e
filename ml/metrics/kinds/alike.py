"""Measures of a model against the baseline's answers, in place of labels."""

from dataclasses import dataclass

import numpy as np

from ndspark.ml.metrics.answered import Answered, squeezed, stacked
from ndspark.ml.metrics.kinds import detection
from ndspark.ml.metrics.measure import Items, Mean, Misses, Observation, Remark
from ndspark.ml.metrics.reading.annotations import Truth
from ndspark.ml.metrics.reading.answers import check_scores
from ndspark.ml.metrics.reading.boxes import BoxReader, Found
from ndspark.ml.metrics.reading.classes import as_scores
from ndspark.ml.metrics.reading.numbering import Classes, Numbering
from ndspark.ml.metrics.reading.positions import attended
from ndspark.ml.tasks import Task
from ndspark.ml.tasks.probabilities import Reading
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.numeric import vectors
from ndspark.spark_ext.numeric.boxes import areas

NAMES = ("agreement", "cosine", "divergence")


@dataclass(frozen=True)
class VectorReader:
    output: str
    best_first: bool = False  # The output lists the top classes, so its first is the answer.

    def read(self, answered: Answered) -> tuple[np.ndarray, np.ndarray]:
        """Return (positions, classes or features), and each position's row. Padding is left out."""
        cells, _ = as_scores(answered.outputs[self.output])
        whole = stacked(cells)
        if self.best_first and whole is not None:
            whole = whole[:, 0]
        if whole is not None and squeezed(whole).ndim <= (2 if whole.dtype.kind == "f" else 1):
            check_scores(whole)
            return whole.reshape(len(whole), -1), np.arange(len(whole))
        found = []
        for row, cell in enumerate(map(np.atleast_1d, cells)):
            check_scores(cell)
            if cell.dtype.kind != "f":
                cell = cell[..., None]
            elif cell.ndim == 3:  # a map, with its classes first
                cell = np.moveaxis(cell, 0, -1)
            flat = cell.reshape(-1, cell.shape[-1])
            found.append(flat[attended(answered, row, len(flat))] if cell.ndim == 2 else flat)
        if len({vectors.shape[1] for vectors in found}) > 1:
            found = [vectors.reshape(-1, 1) for vectors in found]
        return np.concatenate(found), np.repeat(np.arange(len(found)), list(map(len, found)))


def output_cosine(baseline: np.ndarray, candidate: np.ndarray) -> np.ndarray:
    """Return the cosine of two models' outputs along the last axis.

    Masked logits, which are infinite in the baseline, are left out. Two outputs that are both all
    zeros are equal, so they give 1.
    """
    unmasked = np.isfinite(baseline)
    first, second = np.where(unmasked, baseline, 0), np.where(unmasked, candidate, 0)
    return vectors.cosine(first, second, both_zero=1)


class Alike(Mean):
    """Agreement, cosine or divergence. The baseline is its own perfect match."""

    needs_label = False

    def __init__(
        self,
        name: str,
        task: Task,
        reader: VectorReader,
        baseline: VectorReader,
        classes: Classes | None,
    ) -> None:
        self.name, self.task, self.classes = name, task, classes
        self.reader, self.baseline = reader, baseline
        self.outputs, self.higher = (reader.output,), name != "divergence"

    def read(self, answered: Answered) -> dict[Reading, tuple[np.ndarray, np.ndarray]]:
        """Return the sum of each row's values, and their count."""
        own, rows = answered.view(self.reader)
        each: dict[Reading, np.ndarray] = {(): np.full(len(own), float(self.higher))}
        if answered.baseline is not None:
            other, other_rows = answered.baseline.view(self.baseline)
            if own.shape != other.shape or not np.array_equal(rows, other_rows):
                sides = ((answered.baseline, self.baseline), (answered, self.reader))
                shapes = (list(np.shape(side.outputs[r.output][0])) for side, r in sides)
                raise UserError(
                    "a row's output has shape {} in the baseline and {} in the candidate, and with "
                    "no labels they must be alike. Give a label.".format(*shapes)
                )
            each = self._values(other, own)
        counts = np.bincount(rows, minlength=answered.count)
        return {r: (np.bincount(rows, v, answered.count), counts) for r, v in each.items()}

    def _values(self, other: np.ndarray, own: np.ndarray) -> dict[Reading, np.ndarray]:
        if own.dtype.kind != "f" or other.dtype.kind != "f":
            if self.name != "agreement":
                raise UserError(f"{self.name} needs scores, but the output is a class.")
            return {(): (own == other).all(1)}
        if self.name == "cosine" and own.shape[1] == 1:  # two numbers' cosine is only their signs
            a, b = other[:, 0].astype(float), own[:, 0].astype(float)
            return {(): 1 - (a - b) ** 2 / np.maximum(a**2 + b**2, np.finfo(float).tiny)}
        if self.name == "cosine":
            return {(): output_cosine(other, own)}
        compare = self.task.agreement if self.name == "agreement" else self.task.divergence
        readings = self.task.comparable(other, own)
        return {reading: compare(*sides) for reading, sides in readings.items()}

    def observe(self, answered: Answered) -> Observation:
        return {reading: Items.each(*sums) for reading, sums in answered.view(self).items()}

    def misses(self, answered: Answered) -> Misses:
        outputs, _ = answered.view(self.reader)
        sums, counts = next(iter(answered.view(self).values()))
        means = sums / np.maximum(counts, 1)

        def remark(row: int) -> Remark:
            if self.name == "cosine" or counts.max() > 1 or len(outputs) != len(counts):
                return Remark(f"{self.name} {means[row]:.4g}")
            if outputs.shape[1] == 1:
                value = outputs[row, 0]
                return Remark(f"{value:.4g}" if outputs.dtype.kind == "f" else str(value))
            comparable, _ = next(iter(self.task.comparable(outputs, outputs).values()))
            return Remark(self.task.describe(comparable[row], self.classes))

        return 1 - means if self.higher else means, remark


class AlikeBoxes(Mean):
    """The share of both models' sure boxes that the other has too: of one class, at IoU 0.5."""

    needs_label = False
    undefined = f"neither model finds a box with a score of {detection.SURE} or more."

    def __init__(self, reader: BoxReader, baseline: BoxReader, numbering: Numbering) -> None:
        self.reader, self.baseline, self.numbering = reader, baseline, numbering
        self.outputs = tuple(filter(None, (reader.boxes, reader.scores, reader.labels)))

    @staticmethod
    def _sure(answered: Answered, reader: BoxReader) -> list[Found]:
        readings, _ = answered.view(reader)
        return list(map(detection.sure, next(iter(readings.values()))))

    def read(self, answered: Answered) -> tuple[np.ndarray, np.ndarray]:
        own = self._sure(answered, self.reader)
        others = self._sure(answered.baseline, self.baseline) if answered.baseline else own
        counts = []
        for found, other in zip(own, others, strict=True):
            none = np.zeros(len(other.labels), bool)
            truth = Truth(other.boxes, other.labels, none, abs(areas(other.boxes)))
            hits = len(none) if found is other else detection.match(found, truth)[1][:, 0, 0].sum()
            counts.append((2 * hits, len(found.labels) + len(none)))
        shared, boxes = np.array(counts).T
        return shared, boxes

    def observe(self, answered: Answered) -> Observation:
        return {(): Items.each(*answered.view(self))}

    def misses(self, answered: Answered) -> Misses:
        shared, boxes = answered.view(self)

        def remark(row: int) -> Remark:
            found = self._sure(answered, self.reader)[row]
            names = list(map(self.numbering.name, found.labels))
            drawn = detection.drawn(found.boxes, names, answered.size(row))
            return Remark(f"{len(names)} boxes", boxes=drawn)

        return (boxes - shared) * 1.0, remark
