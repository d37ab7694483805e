"""A model's predicted classes beside the true ones. Classification metrics are computed from these.

A *position* is whatever gets one class: a row, a token or a pixel. The single-label and multi-label
classes have the same methods, so that most metrics need not tell them apart.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from ndspark.ml.metrics.contributions import Contributions
from ndspark.ml.metrics.reading.scores import softmax, softmax_sort_keys
from ndspark.ml.metrics.row_errors import RowCaption, RowErrors
from ndspark.ml.tasks.probabilities import Reading
from ndspark.spark_ext.errors import UserError

MULTI_LABEL = "multi-label"  # This word is in the name of each reading of several classes per row.
NO_ANSWER = -100  # This is predicted for a word that the model never read. It is no class.

_MISTAKES_SHOWN = 3  # A caption lists this many of a row's commonest mistakes.


class AlignedRow(NamedTuple):
    """One row's output and labels, each with one entry for every token or pixel."""

    outputs: np.ndarray  # An entry is a score for each class, a single score, or a class.
    labels: np.ndarray
    is_map: bool = False  # The positions are pixels, and not tokens.
    class_count: int | None = None  # It is set for pixels whose class was chosen from scores.
    unread: np.ndarray | None = None  # It flags the words whose outputs only hold their places.

    def unread_flags(self) -> np.ndarray:
        return np.zeros(len(self.labels), bool) if self.unread is None else self.unread


class OneVsRest(NamedTuple):
    """A yes-or-no problem for each of `classes`. The other two are `(positions, classes)`."""

    classes: np.ndarray
    scores: np.ndarray
    is_positive: np.ndarray


@dataclass(frozen=True)
class SingleLabelPredictions:
    """One true and one predicted class at each position. Each array has an entry per position."""

    rows: np.ndarray
    """The row that each position belongs to, in ascending order."""

    truth: np.ndarray
    predicted: np.ndarray

    counts: np.ndarray
    """How many positions an entry stands for. It is 1, except that equal pixels share an entry."""

    scores: np.ndarray | None = None
    """The model's scores: `(positions, classes)`, or `(positions,)` for class 1 out of two."""

    class_count: int | None = None
    """The number of classes. It is None if the model gives the class itself."""

    are_logits: bool = True
    """Whether the scores are logits. Otherwise they are probabilities."""

    unread: np.ndarray | None = None
    """Which positions are words that the model never read, if any are. There are then no scores."""

    def with_unread(self, unread: np.ndarray, answer: Any) -> "SingleLabelPredictions":
        """Return these predictions with `answer` for each word that the model never read."""
        predicted = np.where(unread, answer, self.predicted)
        return replace(self, predicted=predicted, scores=None, unread=unread)

    def correct_and_total(self, row_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return for each row how many of its positions are right, and how many it has."""
        correct = self.counts * (self.truth == self.predicted)
        return (
            np.bincount(self.rows, correct, row_count),
            np.bincount(self.rows, self.counts, row_count),
        )

    def counts_by_class(self) -> Contributions:
        """Return for each row and class its true positives, its labels and its predictions."""
        zeros = np.zeros_like(self.counts)
        correct = self.counts * (self.truth == self.predicted)
        of_true_class = np.column_stack([correct, self.counts, zeros])
        of_predicted_class = np.column_stack([zeros, zeros, self.counts])
        predictions = Contributions(self.rows, self.predicted, of_predicted_class)
        if self.unread is not None:
            predictions = predictions[self.predicted != NO_ANSWER]
        pieces = [Contributions(self.rows, self.truth, of_true_class), predictions]
        return Contributions.concatenate(pieces).summed_by_row_and_key()

    def one_vs_rest(self, metric_name: str) -> OneVsRest:
        """Set each class against the rest. Of two classes, only class 1 is taken."""
        scores = self.required_scores(metric_name)
        classes = np.array([1]) if self.class_count == 2 else np.arange(self.class_count or 0)
        if scores.ndim == 1:
            class_scores = scores[:, None]
        elif self.are_logits:
            class_scores = softmax_sort_keys(scores)[:, classes]
        else:
            class_scores = scores[:, classes]
        return OneVsRest(classes, class_scores, self.truth[:, None] == classes)

    def confidences(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the probability that the model states, and whether it came true: `(positions, 1)`.

        That is the probability of the best class, or for a single score that of class 1.
        """
        probabilities = self._probabilities()
        if probabilities.ndim == 2:
            return probabilities.max(1)[:, None], (self.truth == self.predicted)[:, None]
        return probabilities[:, None], self.truth[:, None] == 1

    def row_errors(self, row_count: int, class_name: Callable[[Any], str]) -> RowErrors:
        """Return each row's share of wrong positions.

        Rows that have a single position would tie. So, where there are scores, their error also
        counts the probability that the true class did not get.
        """
        correct, total = self.correct_and_total(row_count)
        errors = (total - correct) / np.maximum(total, 1)
        if total.max() > 1:
            return RowErrors(errors, lambda row: RowCaption(self._mistakes(row, class_name)))

        probabilities = None
        if self.scores is not None and self.scores.ndim == 2:
            probabilities = self._probabilities()
            errors[self.rows] += 1 - probabilities[np.arange(len(probabilities)), self.truth]

        def caption(row: int) -> RowCaption:
            if not total[row]:
                return RowCaption("ignored")
            position = int(np.searchsorted(self.rows, row))
            prediction = class_name(self.predicted[position])
            if probabilities is not None:
                prediction += f" ({probabilities[position].max():.0%})"
            return RowCaption(prediction, class_name(self.truth[position]))

        return RowErrors(errors, caption)

    def _mistakes(self, row: int, class_name: Callable[[Any], str]) -> str:
        """Say how many of a row's tokens or pixels are right, and list its commonest mistakes."""
        in_row = self.rows == row
        mistakes = Counter[tuple[Any, Any]]()
        for index in np.flatnonzero(in_row & (self.truth != self.predicted)):
            mistakes[self.truth[index], self.predicted[index]] += int(self.counts[index])
        total = int(self.counts[in_row].sum())
        phrases = [f"{total - mistakes.total():,} of {total:,} right"]
        for (true, predicted), count in mistakes.most_common(_MISTAKES_SHOWN):
            phrases.append(f"{count:,} {class_name(true)} as {class_name(predicted)}")
        return ", ".join(phrases)

    def _probabilities(self) -> np.ndarray:
        scores = self.required_scores("ece").astype(np.float64)
        if not self.are_logits:
            return scores
        return softmax(scores) if scores.ndim == 2 else expit(scores)

    def required_scores(self, metric_name: str) -> np.ndarray:
        """Return the scores, or explain why this metric cannot have any."""
        if self.unread is not None:
            raise UserError(
                f"{metric_name} needs scores for every word, but some have no token, or lie past "
                "the model's limit. Leave out such rows, or use entity_f1, f1 or accuracy, which "
                "count such words as missed."
            )
        if self.scores is None:
            raise UserError(
                f"{metric_name} needs scores for each row or token, but the output is a class or a "
                "map of pixels. Choose another output or metric."
            )
        return self.scores


@dataclass(frozen=True)
class MultiLabelPredictions:
    """Any number of true and predicted classes for each row. The arrays are `(rows, classes)`."""

    truth: np.ndarray
    predicted: np.ndarray
    scores: np.ndarray
    are_logits: bool

    @property
    def rows(self) -> np.ndarray:
        return np.arange(len(self.truth), dtype=np.int32)

    def correct_and_total(self, row_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Count each row as one position, which is right only if all its labels are."""
        return (self.truth == self.predicted).all(1).astype(float), np.ones(row_count)

    def counts_by_class(self) -> Contributions:
        """Return for each row and class its true positives, its labels and its predictions."""
        included = self.truth | self.predicted
        included[0] = True  # A class that never occurs counts too, so the first row lists them all.
        counts = np.stack([self.truth & self.predicted, self.truth, self.predicted], -1)[included]
        rows, classes = np.nonzero(included)
        return Contributions(rows, classes, counts.astype(np.int64))

    def one_vs_rest(self, metric_name: str) -> OneVsRest:
        return OneVsRest(np.arange(self.truth.shape[1]), self.scores, self.truth)

    def confidences(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each label's probability, and whether the row has that label."""
        probabilities = expit(self.scores) if self.are_logits else self.scores
        return probabilities, self.truth

    def row_errors(self, row_count: int, class_name: Callable[[Any], str]) -> RowErrors:
        """Return each row's share of wrong labels."""

        def names(is_chosen: np.ndarray) -> str:
            return ", ".join(map(class_name, np.flatnonzero(is_chosen))) or "none"

        def caption(row: int) -> RowCaption:
            return RowCaption(names(self.predicted[row]), names(self.truth[row]))

        return RowErrors((self.truth != self.predicted).mean(1), caption)


ClassPredictions = SingleLabelPredictions | MultiLabelPredictions
ClassReadings = dict[Reading, ClassPredictions]  # The likeliest reading comes first.
