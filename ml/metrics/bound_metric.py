"""The base classes of bound metrics, which are metrics tied to one model's outputs.

Every metric has the form `f(sum of numerators / sum of weights)`. Each key of the rows'
contributions, such as a class, gives one *term*: a numerator and a weight. `f` is the identity for
all but perplexity. A subclass says what a row contributes, and how a key's term follows from that.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ndspark.ml.metrics.contributions import Contributions, Observation
from ndspark.ml.metrics.exact_sums import ExactSum
from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.metrics.row_errors import RowErrors
from ndspark.ml.tasks.probabilities import Reading

KeySums = Sequence[ExactSum]  # It holds the sum of each number over one key's contributions.
Totals = Mapping[Any, KeySums]  # It holds those sums for every key.
Terms = tuple[np.ndarray, np.ndarray]  # These are numerators, and their weights.

# This is the `unseen_change` of an agreement that falls by degrees, whereas a class is either right
# or wrong. With 1, not even equal models would pass at one point on fewer than 370 rows.
GRADUAL_CHANGE = 0.25


class BoundMetric(ABC):
    """A bound metric. Subclass `AdditiveMetric`, `MeanMetric` or `RankingMetric`."""

    higher = True
    """Whether a higher value is better."""

    relative = False
    """Whether a point of drop is a percent of the baseline's value. Otherwise it is 0.01."""

    least = 0.0
    """The lowest value that it can have."""

    unseen_change = 1.0
    """How far a row that the sample missed is taken to differ, at least. See `intervals`."""

    design_effect = 1.0
    """How many times larger its variance is than if each row's contribution were independent."""

    gates = True
    """Whether its value is a single number, so that it has a drop and can decide a gate."""

    needs_label = True

    reads_whole_texts = False
    """Whether it looks at every word of a long text, if `Predictions.whole_texts` has them."""

    undefined: str | None = None
    """The error to show if the weights sum to 0. With None, the value is then just missing."""

    outputs: Sequence[str] = ()
    """The model's outputs that it reads."""

    @abstractmethod
    def observe(self, predictions: Predictions) -> Observation:
        """Return a chunk's contributions, for each reading that the chunk allows."""

    @abstractmethod
    def row_errors(self, predictions: Predictions) -> RowErrors:
        """Return how wrong each row of a chunk is, for a report to choose its examples."""

    def check_labels(self, labels: np.ndarray) -> None:  # noqa: B027
        """Refuse label values that the model could never predict, before the model is run."""

    def terms(self, sums: np.ndarray, reading: Reading) -> Terms:
        """Turn each key's sums, `(keys, numbers)`, into its numerator and its weight."""
        return sums[:, 0], sums[:, 1]

    def ratio_and_weight(self, totals: Totals, reading: Reading) -> tuple[float, float]:
        """Return the sum of the numerators over the sum of the weights, and the latter."""
        if not totals:
            return math.nan, 0.0
        return pool_terms(self.terms(np.array(list(totals.values()), np.float64), reading))

    def value_and_slope(self, ratio: float) -> tuple[float, float]:
        """Return the metric's value for this ratio, and its derivative by the ratio."""
        return ratio, 1.0

    def check_totals(self, totals: Totals) -> None:  # noqa: B027
        """Refuse a value if the totals of all the rows show that the labels were misread."""

    def report_entries(
        self, name: str, value: float, totals: Totals, reading: Reading
    ) -> dict[str, Any]:
        """Return what `evaluate` gives for this metric. Every key starts with `name`."""
        return {name: value}


def pool_terms(terms: Terms) -> tuple[float, float]:
    """Return the sum of the numerators over the sum of the weights, and the latter."""
    numerators, weights = terms
    total_weight = math.fsum(weights)
    ratio = math.fsum(numerators) / total_weight if total_weight else math.nan
    return ratio, total_weight


class AdditiveMetric(BoundMetric):
    """A metric whose terms follow from sums. A row has at most one contribution to each key."""

    def leave_one_out(
        self,
        contributions: Contributions,
        key_sums: Sequence[KeySums],
        key_index: np.ndarray,
        reading: Reading,
    ) -> Terms:
        """Return for each contribution its key's term, less that term without the contribution.

        Contribution `i` is part of the sums `key_sums[key_index[i]]`.
        """
        sums = np.array(key_sums, np.float64)
        numerators, weights = self.terms(sums, reading)
        numerators_without, weights_without = self.terms(
            sums[key_index] - contributions.values, reading
        )
        return numerators[key_index] - numerators_without, weights[key_index] - weights_without


class MeanMetric(AdditiveMetric):
    """The mean of some values. Each row contributes the sum of its own values, and their count."""

    def ratio_and_weight(self, totals: Totals, reading: Reading) -> tuple[float, float]:
        total, count = totals.get(0, (0, 0))
        mean = float(total / count) if count else math.nan
        return mean, float(count)

    def leave_one_out(
        self,
        contributions: Contributions,
        key_sums: Sequence[KeySums],
        key_index: np.ndarray,
        reading: Reading,
    ) -> Terms:
        return contributions.values[:, 0], contributions.values[:, 1]


class RankingMetric(BoundMetric):
    """A metric that sorts each key's contributions, and so needs them all in one place."""

    @abstractmethod
    def term(self, contributions: Contributions) -> tuple[float, ...]:
        """Return one key's numerator and weight, from all of that key's contributions.

        Any further numbers are for `check_totals`.
        """

    @abstractmethod
    def leave_one_out(self, contributions: Contributions) -> Terms:
        """Return for each contribution of one key the term, less the term without it.

        Sorting again for each would take quadratic time, so subclasses use closed forms.
        """
