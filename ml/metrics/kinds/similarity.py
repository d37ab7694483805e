"""Similarity metrics, which take the baseline's outputs in the place of labels."""

from dataclasses import dataclass

import numpy as np

from ndspark.ml.metrics.arrays import squeeze_rows, stack_rows
from ndspark.ml.metrics.bound_metric import MeanMetric
from ndspark.ml.metrics.contributions import Contributions, Observation
from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.metrics.reading.name_matching import Classes
from ndspark.ml.metrics.reading.scores import check_no_nan, unpack_class_maps
from ndspark.ml.metrics.row_errors import RowCaption, RowErrors
from ndspark.ml.tasks import Task
from ndspark.ml.tasks.probabilities import Reading
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.numeric.vectors import cosine

SIMILARITY_NAMES = ("agreement", "cosine", "divergence")


@dataclass(frozen=True)
class VectorReader:
    """Reads an output as one vector for each position, which is a row, a token or a pixel.

    A vector holds scores or features. If the model gives the class itself, it has just that.
    """

    output: str
    best_first: bool = False  # The output lists the top classes, so its first is the prediction.

    def read(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        """Return `(positions, values)`, and the row of each position. Padding is left out."""
        cells, _ = unpack_class_maps(predictions.outputs[self.output])
        stacked = stack_rows(cells)
        if stacked is not None:
            if self.best_first:
                stacked = stacked[:, 0]
            # A row is one position if it has a single vector of floats, or a single class.
            max_rank = 2 if stacked.dtype.kind == "f" else 1
            if squeeze_rows(stacked).ndim <= max_rank:
                check_no_nan(stacked)
                return stacked.reshape(len(stacked), -1), np.arange(len(stacked))

        by_row = [_row_vectors(cell, predictions, row) for row, cell in enumerate(cells)]
        if len({vectors.shape[1] for vectors in by_row}) > 1:
            # The last axis differs between rows, so it counts positions, with one value at each.
            by_row = [vectors.reshape(-1, 1) for vectors in by_row]
        rows = np.repeat(np.arange(len(by_row)), [len(vectors) for vectors in by_row])
        return np.concatenate(by_row), rows


def _row_vectors(cell: np.ndarray, predictions: Predictions, row: int) -> np.ndarray:
    """Return one row's output as `(positions, values)`."""
    cell = np.atleast_1d(cell)
    check_no_nan(cell)
    if cell.dtype.kind != "f":
        cell = cell[..., None]
    elif cell.ndim == 3:  # It is a map of pixels, with its classes first.
        cell = np.moveaxis(cell, 0, -1)
    vectors = cell.reshape(-1, cell.shape[-1])
    if cell.ndim == 2:  # The positions are tokens.
        return vectors[predictions.attention_mask(row, len(vectors))]
    is_real = predictions.pixel_mask(row)
    if is_real is not None and is_real.shape == cell.shape[:-1]:
        return vectors[is_real.ravel()]
    return vectors


def output_cosine(baseline: np.ndarray, candidate: np.ndarray) -> np.ndarray:
    """Return the cosine of two models' outputs along the last axis.

    Masked logits, which are infinite in the baseline, are left out. Two outputs that are both all
    zeros are equal, so they give 1.
    """
    unmasked = np.isfinite(baseline)
    return cosine(np.where(unmasked, baseline, 0), np.where(unmasked, candidate, 0), both_zero=1)


def _scalar_similarity(baseline: np.ndarray, candidate: np.ndarray) -> np.ndarray:
    """Return `2ab / (a² + b²)`. The cosine of two single numbers would compare only their signs."""
    a, b = baseline.astype(float), candidate.astype(float)
    return 1 - (a - b) ** 2 / np.maximum(a**2 + b**2, np.finfo(float).tiny)


class Similarity(MeanMetric):
    """The mean agreement, cosine or divergence of a model with the baseline, over all positions.

    The task defines agreement and divergence. The baseline is evaluated too, as a perfect match
    of itself, so that the candidate's drop is found as for any other metric.
    """

    needs_label = False

    def __init__(
        self,
        name: str,
        task: Task,
        reader: VectorReader,
        baseline: VectorReader,
        classes: Classes | None,
    ) -> None:
        self.name = name
        self.task = task
        self.reader = reader
        self.baseline = baseline
        self.classes = classes
        self.outputs = (reader.output,)
        self.higher = name != "divergence"

    def read(self, predictions: Predictions) -> dict[Reading, tuple[np.ndarray, np.ndarray]]:
        """Return the sum of the metric over each row's positions, and how many those are."""
        vectors, rows = predictions.read_with(self.reader)
        by_reading: dict[Reading, np.ndarray]
        if predictions.baseline is None:
            perfect = 1.0 if self.higher else 0.0
            by_reading = {(): np.full(len(vectors), perfect)}
        else:
            baseline_vectors, baseline_rows = predictions.baseline.read_with(self.baseline)
            if vectors.shape != baseline_vectors.shape or not np.array_equal(rows, baseline_rows):
                raise self._shape_error(predictions.baseline, predictions)
            by_reading = self._compare(baseline_vectors, vectors)
        counts = np.bincount(rows, minlength=predictions.count)
        return {
            reading: (np.bincount(rows, values, predictions.count), counts)
            for reading, values in by_reading.items()
        }

    def _shape_error(self, baseline: Predictions, candidate: Predictions) -> UserError:
        baseline_shape = list(np.shape(baseline.outputs[self.baseline.output][0]))
        candidate_shape = list(np.shape(candidate.outputs[self.reader.output][0]))
        return UserError(
            f"a row's output has shape {baseline_shape} in the baseline and {candidate_shape} in "
            "the candidate, and with no labels they must be alike. Give a label."
        )

    def _compare(self, baseline: np.ndarray, candidate: np.ndarray) -> dict[Reading, np.ndarray]:
        """Return the metric at each position, for each reading of the scores."""
        if baseline.dtype.kind != "f" or candidate.dtype.kind != "f":
            if self.name != "agreement":
                raise UserError(f"{self.name} needs scores, but the output is a class.")
            return {(): (baseline == candidate).all(1)}
        if self.name == "cosine" and candidate.shape[1] == 1:
            return {(): _scalar_similarity(baseline[:, 0], candidate[:, 0])}
        if self.name == "cosine":
            return {(): output_cosine(baseline, candidate)}
        compare = self.task.agreement if self.name == "agreement" else self.task.divergence
        readings = self.task.comparable(baseline, candidate)
        return {reading: compare(*pair) for reading, pair in readings.items()}

    def observe(self, predictions: Predictions) -> Observation:
        return {
            reading: Contributions.one_per_row(sums, counts)
            for reading, (sums, counts) in predictions.read_with(self).items()
        }

    def row_errors(self, predictions: Predictions) -> RowErrors:
        vectors, _ = predictions.read_with(self.reader)
        sums, counts = next(iter(predictions.read_with(self).values()))
        means = sums / np.maximum(counts, 1)
        one_position_per_row = counts.max() <= 1 and len(vectors) == len(counts)

        def caption(row: int) -> RowCaption:
            """Show the model's prediction if it has a short one, and else the row's metric."""
            if self.name == "cosine" or not one_position_per_row:
                return RowCaption(f"{self.name} {means[row]:.4g}")
            if vectors.shape[1] == 1:
                value = vectors[row, 0]
                return RowCaption(f"{value:.4g}" if vectors.dtype.kind == "f" else str(value))
            comparable, _ = next(iter(self.task.comparable(vectors, vectors).values()))
            return RowCaption(self.task.describe(comparable[row], self.classes))

        return RowErrors(1 - means if self.higher else means, caption)
