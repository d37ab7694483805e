"""Metrics of how well scores rank the rows, for each class against the rest."""

from typing import NamedTuple

import numpy as np

from ndspark.ml.metrics.arrays import divide_or_zero, suffix_sums
from ndspark.ml.metrics.bound_metric import RankingMetric, Terms
from ndspark.ml.metrics.contributions import Contributions, Observation
from ndspark.ml.metrics.kinds.classification import ClassificationMetric
from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.metrics.reading.class_predictions import ClassPredictions


class _OneVsRestMetric(ClassificationMetric, RankingMetric):
    """The mean of a value for each class. A class that has no value gets the weight 0.

    The keys are classes. A position contributes to each its score, and whether it has that class.
    """

    display_name: str

    def observe(self, predictions: Predictions) -> Observation:
        """Yes-or-no scores rank the same as probabilities and as logits, so one reading will do."""
        return {
            reading: self.contributions(classes, predictions.count)
            for reading, classes in predictions.read_with(self.reader).items()
            if "probabilities" not in reading
        }

    def contributions(self, classes: ClassPredictions, row_count: int) -> Contributions:
        ranked_classes, scores, is_positive = classes.one_vs_rest(self.display_name)
        rows = np.repeat(classes.rows, len(ranked_classes))
        keys = np.tile(ranked_classes, len(scores))
        values = np.column_stack([scores.ravel(), is_positive.ravel()])
        return Contributions(rows, keys.astype(np.int32), values.astype(np.float64, copy=False))


class _ScoreLevels(NamedTuple):
    """One class's distinct scores, which are numbered from the highest down."""

    level: np.ndarray  # This has the level of each contribution.
    positives: np.ndarray  # This and the next count the contributions at each level.
    negatives: np.ndarray

    @classmethod
    def of(cls, contributions: Contributions) -> "_ScoreLevels":
        scores, is_positive = contributions.values.T
        _, level = np.unique(-scores, return_inverse=True)
        positives = np.bincount(level, is_positive)
        return cls(level, positives, np.bincount(level) - positives)


def _count_above(counts: np.ndarray) -> np.ndarray:
    """Return for each level how many entries score higher, with its own ties counted as half."""
    return counts.cumsum() - counts / 2


class RocAuc(_OneVsRestMetric):
    """The area under the ROC curve: the share of positive-negative pairs in the right order."""

    display_name = "AUC"
    undefined = "AUC needs rows of at least two classes, but all have one label."

    def term(self, contributions: Contributions) -> tuple[float, float]:
        _, positives, negatives = _ScoreLevels.of(contributions)
        pairs = positives.sum() * negatives.sum()
        if not pairs:
            return 0.0, 0.0
        return float(negatives @ _count_above(positives) / pairs), 1.0

    def leave_one_out(self, contributions: Contributions) -> Terms:
        """Use DeLong's placement values: the share of each entry's own pairs in the right order.

        The area is the mean placement of the positives, and also that of the negatives. So without
        one of n positives or negatives, it falls by `(placement - area) / (n - 1)`.
        """
        level, positives, negatives = _ScoreLevels.of(contributions)
        positive_count, negative_count = positives.sum(), negatives.sum()
        if not (positive_count and negative_count):
            return np.zeros(len(level)), np.zeros(len(level))
        positive_placements = 1 - _count_above(negatives) / negative_count
        negative_placements = _count_above(positives) / positive_count
        area = negatives @ negative_placements / negative_count

        is_positive = contributions.values[:, 1] == 1
        placements = np.where(is_positive, positive_placements[level], negative_placements[level])
        others = np.where(is_positive, positive_count, negative_count) - 1
        # Without its only positive or only negative, the class loses its whole term.
        is_only_one = others == 0
        changes = np.where(is_only_one, area, divide_or_zero(placements - area, others))
        return changes, is_only_one.astype(float)


class AveragePrecision(_OneVsRestMetric):
    """The mean, over the positives, of the precision among all that score at least as high."""

    display_name = "average_precision"
    undefined = "average_precision needs a row that belongs to a class, but none does."

    def term(self, contributions: Contributions) -> tuple[float, float]:
        _, positives, negatives = _ScoreLevels.of(contributions)
        if not positives.any():
            return 0.0, 0.0
        precisions = positives.cumsum() / (positives + negatives).cumsum()
        return float(positives @ precisions) / positives.sum(), 1.0

    def leave_one_out(self, contributions: Contributions) -> Terms:
        """Leaving an entry out changes the precision at its own level and below, but not above."""
        level, positives, negatives = _ScoreLevels.of(contributions)
        positive_count = positives.sum()
        if not positive_count:
            return np.zeros(len(level)), np.zeros(len(level))
        hits = positives.cumsum()
        retrieved = (positives + negatives).cumsum()
        precision_sums = positives * hits / retrieved  # Each is the sum over one level's positives.
        sum_above = precision_sums.cumsum() - precision_sums

        # For each level, find the average precision without one positive of that level. That
        # positive's own precision goes from the sum too.
        precisions = divide_or_zero(hits - 1, retrieved - 1)
        total = sum_above + suffix_sums(positives * precisions) - precisions
        without_a_positive = divide_or_zero(total, positive_count - 1)
        # Do the same for a negative.
        precisions = divide_or_zero(hits, retrieved - 1)
        without_a_negative = (sum_above + suffix_sums(positives * precisions)) / positive_count

        is_positive = contributions.values[:, 1] == 1
        without = np.where(is_positive, without_a_positive[level], without_a_negative[level])
        is_only_positive = is_positive & (positive_count == 1)  # The class's weight goes with it.
        return precision_sums.sum() / positive_count - without, is_only_positive.astype(float)
