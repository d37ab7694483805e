"""Metrics that count right and wrong classes, whether of rows, tokens or pixels."""

from abc import abstractmethod

import numpy as np

from ndspark.ml.metrics.arrays import divide_or_zero
from ndspark.ml.metrics.bound_metric import AdditiveMetric, BoundMetric, MeanMetric, Terms, Totals
from ndspark.ml.metrics.contributions import Contributions, Observation
from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.metrics.reading.class_predictions import (
    MULTI_LABEL,
    ClassPredictions,
    SingleLabelPredictions,
)
from ndspark.ml.metrics.reading.classes import ClassReader
from ndspark.ml.metrics.row_errors import RowErrors
from ndspark.ml.tasks.probabilities import Reading
from ndspark.spark_ext.errors import UserError

_BINARY = "binary"  # This word is in the name of a reading that counts only class 1 out of two.


class ClassificationMetric(BoundMetric):
    """A metric of predicted classes against true ones."""

    reads_whole_texts = True
    undefined: str | None = "every label is ignored."

    def __init__(self, reader: ClassReader) -> None:
        self.reader = reader
        self.outputs = (reader.output,)

    @abstractmethod
    def contributions(self, classes: ClassPredictions, row_count: int) -> Contributions:
        """Return what a chunk's rows contribute, under one reading."""

    def observe(self, predictions: Predictions) -> Observation:
        return {
            reading: self.contributions(classes, predictions.count)
            for reading, classes in predictions.read_with(self.reader).items()
        }

    def row_errors(self, predictions: Predictions) -> RowErrors:
        likeliest = next(iter(predictions.read_with(self.reader).values()))
        return likeliest.row_errors(predictions.count, self.reader.mapping.class_name)

    def check_labels(self, labels: np.ndarray) -> None:
        self.reader.check_labels(labels)


class SingleLabelMetric(ClassificationMetric):
    """A metric that has no meaning where a row has several labels."""

    display_name: str

    def observe(self, predictions: Predictions) -> Observation:
        observation = {
            reading: self.contributions(classes, predictions.count)
            for reading, classes in predictions.read_with(self.reader).items()
            if isinstance(classes, SingleLabelPredictions)
        }
        if not observation:
            raise UserError(
                f"a row has several labels or none, but {self.display_name} needs one class or a "
                "one-hot vector. Use f1, precision, recall or average_precision."
            )
        return observation


class Accuracy(ClassificationMetric, MeanMetric):
    """The share of positions whose class is right."""

    def contributions(self, classes: ClassPredictions, row_count: int) -> Contributions:
        return Contributions.one_per_row(*classes.correct_and_total(row_count))


class TopKAccuracy(SingleLabelMetric, MeanMetric):
    """The share of positions whose true class is among the k with the highest scores."""

    display_name = "top-k"

    def __init__(self, reader: ClassReader, k: int) -> None:
        super().__init__(reader)
        self.k = k

    def contributions(self, classes: ClassPredictions, row_count: int) -> Contributions:
        assert isinstance(classes, SingleLabelPredictions)
        scores, truth = classes.required_scores("top-k"), classes.truth[:, None]
        if scores.ndim != 2:
            raise UserError("top-k needs a score for each class, but the output is one value.")
        true_score = np.take_along_axis(scores, truth, 1)
        # As in scikit-learn, the later class wins a tie.
        wins_a_tie = (scores == true_score) & (np.arange(scores.shape[1]) > truth)
        classes_ahead = ((scores > true_score) | wins_a_tie).sum(1)
        correct = np.bincount(classes.rows, classes_ahead < self.k, row_count)
        return Contributions.one_per_row(correct, np.bincount(classes.rows, minlength=row_count))


class ClassAverage(ClassificationMetric, AdditiveMetric):
    """Precision, recall, F1 or IoU, averaged over the classes as scikit-learn does.

    The keys are classes, each with counts of its true positives, labels and predictions. `average`
    is "macro", "micro" or "weighted". With None, it is class 1's score where there are two classes,
    and otherwise the macro average.
    """

    def __init__(self, reader: ClassReader, score: str, average: str | None) -> None:
        super().__init__(reader)
        self.score = score
        self.average = average

    def contributions(self, classes: ClassPredictions, row_count: int) -> Contributions:
        return classes.counts_by_class()

    def observe(self, predictions: Predictions) -> Observation:
        """A chunk with only two classes also gets a binary reading. Others may yet have more."""
        observation = {}
        for reading, classes in predictions.read_with(self.reader).items():
            counts = self.contributions(classes, predictions.count)
            if not self.average and _may_be_binary(classes, counts):
                observation[*reading, _BINARY] = _counts_of_class_1(counts)
            observation[reading] = counts
        return observation

    def terms(self, sums: np.ndarray, reading: Reading) -> Terms:
        true_positives, labelled, predicted = sums.T
        numerators, denominators = self._fraction(true_positives, labelled, predicted)
        if self.average == "micro":
            return numerators, denominators
        if self.average == "weighted":
            weights = labelled
        elif MULTI_LABEL in reading or _BINARY in reading:
            weights = np.ones(len(sums))  # Here a class counts even if it never occurs.
        else:
            weights = (labelled + predicted > 0).astype(float)
        return divide_or_zero(numerators, denominators) * weights, weights

    def _fraction(
        self, true_positives: np.ndarray, labelled: np.ndarray, predicted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the numerator and the denominator of each class's score."""
        if self.score == "precision":
            return true_positives, predicted
        if self.score == "recall":
            return true_positives, labelled
        if self.score == "f1":
            return 2 * true_positives, labelled + predicted
        return true_positives, labelled + predicted - true_positives  # This is IoU.

    def ratio_and_weight(self, totals: Totals, reading: Reading) -> tuple[float, float]:
        ratio, weight = super().ratio_and_weight(totals, reading)
        if totals and not weight:  # Where scikit-learn would divide by zero, it gives 0.
            return 0.0, 1.0
        return ratio, weight


def _may_be_binary(classes: ClassPredictions, counts: Contributions) -> bool:
    if not isinstance(classes, SingleLabelPredictions) or classes.class_count not in (None, 2):
        return False
    return set(counts.keys.tolist()) <= {0, 1}


def _counts_of_class_1(counts: Contributions) -> Contributions:
    """Keep class 1's counts, and add zeros so that its key exists even if it never occurs."""
    zeros = Contributions(
        rows=np.zeros(1, np.int32), keys=np.ones(1, int), values=np.zeros((1, 3), int)
    )
    return Contributions.concatenate([counts[counts.keys == 1], zeros])


class CalibrationError(ClassificationMetric, AdditiveMetric):
    """The expected calibration error: the mean gap between stated probabilities and outcomes.

    The keys are bins of probability, of equal width. Each has the sum of its gaps, and their count.
    """

    higher = False

    def __init__(self, reader: ClassReader, bins: int) -> None:
        super().__init__(reader)
        self.inner_edges = np.linspace(0, 1, bins + 1)[1:-1]

    def contributions(self, classes: ClassPredictions, row_count: int) -> Contributions:
        probabilities, outcomes = classes.confidences()
        rows = np.repeat(classes.rows, probabilities.shape[1])
        bins = np.searchsorted(self.inner_edges, probabilities.ravel())
        gaps = (probabilities - outcomes).ravel()
        values = np.column_stack([gaps, np.ones(len(gaps))])
        return Contributions(rows, bins, values).summed_by_row_and_key()

    def terms(self, sums: np.ndarray, reading: Reading) -> Terms:
        return abs(sums[:, 0]), sums[:, 1]
