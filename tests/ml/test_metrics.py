"""Tallies against scikit-learn. AUC's ranking is Spark's work, and is tested with it."""

from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from sklearn import metrics as sk

from ml import metrics
from spark_ext.errors import UserError


def measured(name, predictions, labels, pieces=3):
    tally = Counter()
    for rows in np.array_split(np.arange(len(labels)), pieces):
        metrics.Classified(predictions[rows], labels[rows]).add_to(tally, [name])
    return metrics.classification(tally, name)


@pytest.mark.parametrize("seed", range(5))
def test_many_classes_with_ties_and_an_absent_class(seed):
    rng = np.random.default_rng(seed)
    scores, labels = rng.integers(0, 4, (60, 6)).astype(np.float32), rng.integers(0, 5, 60)
    guesses = scores.argmax(1)
    expected = {f"f1_{a}": sk.f1_score(labels, guesses, average=a) for a in ("micro", "weighted")}
    expected["f1"] = sk.f1_score(labels, guesses, average="macro")
    expected["accuracy"] = sk.accuracy_score(labels, guesses)
    words = np.array(list("abcdef"), object)
    for name, value in expected.items():
        for pair in [
            (scores, labels),
            (scores[:, :, None], np.eye(6)[labels]),
            (guesses, labels[:, None] * 1.0),
            (words[guesses], words[labels]),
        ]:
            assert measured(name, *pair) == pytest.approx(value, abs=1e-15)
    assert measured("top3", scores, labels) == sk.top_k_accuracy_score(
        labels, scores, k=3, labels=range(6)
    )


def test_two_classes_as_logits_probabilities_or_a_pair():
    rng = np.random.default_rng(0)
    logits, labels = np.sort(rng.normal(size=50)), rng.random(50) < 0.4
    expected = pytest.approx(sk.f1_score(labels, logits > 0), abs=1e-15)
    for scores in (logits, 1 / (1 + np.exp(-logits[:, None])), np.stack([0 * logits, logits], 1)):
        assert measured("f1", scores, labels, pieces=25) == expected
    assert measured("f1", logits, labels * 2 - 1) == expected
    assert measured("accuracy", logits > 0, labels) == sk.accuracy_score(labels, logits > 0)


@pytest.mark.parametrize("pieces", [1, 7, 300])
def test_a_mean_is_exact_in_any_pieces(pieces):
    rng = np.random.default_rng(0)
    values = rng.normal(size=300) * 10.0 ** rng.integers(-300, 300, 300)
    values[:3] = 1e308, 5e-324, -1e308
    tally = Counter()
    for part in np.array_split(values, pieces):
        metrics.add_values(tally, "loss", part)
    assert metrics.mean(tally, "loss") == float(sum(map(Fraction, values)) / 300)
    metrics.add_values(tally, "loss", [np.inf])
    assert metrics.mean(tally, "loss") == np.inf


@pytest.mark.parametrize(
    ("predictions", "labels", "message"),
    [
        (np.ones((1, 3)), [3], "label is 3, expected 0 to 2"),
        (np.ones((1, 3)), [0.5], "label is 0.5"),
        (np.ones(1), [2], "single score"),
        (np.ones((1, 3)), ["cat"], "'cat'"),
        (np.ones((1, 3)), [[1, 1, 0]], "one-hot"),
        (np.ones((1, 3, 2)), [0], r"shape \[3, 2\]"),
        (np.full((1, 3), np.nan), [0], "NaN"),
    ],
)
def test_labels_that_cannot_be_scored(predictions, labels, message):
    with pytest.raises(UserError, match=message):
        metrics.Classified(predictions, np.array(labels))
