"""Numbers against numbers, and sums that no division of the rows can change."""

from fractions import Fraction

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import r2_score

from ndspark.ml.metrics.exact_sums import exact_sums
from ndspark.spark_ext.errors import UserError
from tests.ml.metrics.measuring import measured


@pytest.mark.parametrize("offset", [0, 1e9])
@pytest.mark.parametrize("shape", [(200,), (200, 3)])
def test_correlations_with_ties_and_far_from_zero(offset, shape):
    rng = np.random.default_rng(0)
    labels = rng.normal(size=shape).round(1) + offset
    outputs = labels + rng.normal(size=shape).round(1)
    x, y = (side.reshape(200, -1) - offset for side in (outputs, labels))
    pairs = list(zip(x.T, y.T, strict=True))
    for name, value in {
        "pearson": np.mean([stats.pearsonr(*pair).statistic for pair in pairs]),
        "spearman": np.mean([stats.spearmanr(*pair).statistic for pair in pairs]),
        "r2": r2_score(y, x),
    }.items():
        assert measured(name, outputs, labels) == pytest.approx(value, abs=1e-13)
        assert measured(name, outputs[::-1], labels[::-1], 17) == measured(name, outputs, labels)


def test_sums_are_exact():
    rng = np.random.default_rng(0)
    values = rng.normal(size=300) * 10.0 ** rng.integers(-300, 300, 300)
    values[:4], which = (1e308, 5e-324, -1e308, np.inf), np.r_[0, 0, 0, 2, rng.integers(0, 2, 296)]
    expected = [sum(map(Fraction, values[which == index])) for index in (0, 1)]
    assert exact_sums(values, which, 3) == [*expected, np.inf]


def test_a_loss_takes_its_own_settings():
    outputs, labels = np.array([[0.0], [5.0]]), np.array([1.0, 0.0])
    assert measured("huber", outputs, labels, delta=2) == (0.5 + 8) / 2


@pytest.mark.parametrize(
    ("outputs", "labels", "message"),
    [
        (np.ones((2, 4)), np.ones(2), r"shape \[4\] and its label \[\].*text_pair"),
        (np.array([1, np.nan]), np.ones(2), "is nan"),
    ],
)
def test_what_cannot_be_correlated(outputs, labels, message):
    with pytest.raises(UserError, match=message):
        measured("spearman", outputs, labels)
