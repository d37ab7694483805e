"""Classes for each row, against scikit-learn."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from ndspark.ml.hub.card import Card
from ndspark.spark_ext.errors import UserError
from tests.ml.metrics.measuring import measured, results

SCORES = {"f1": sk.f1_score, "precision": sk.precision_score, "recall": sk.recall_score}
PETS = Card("classify", ("Tabby cat, tabby", "dog", "gold_fish"))


def close(value):
    return pytest.approx(value, abs=1e-14)


def averages(labels, predictions):
    found = {"accuracy": sk.accuracy_score(labels, predictions)}
    for name, score in SCORES.items():
        for average in ("macro", "micro", "weighted"):
            found[f"{name}_{average}"] = score(
                labels, predictions, average=average, zero_division=0
            )
        found[name] = found[f"{name}_macro"]
    return found


@pytest.mark.parametrize("seed", range(3))
def test_many_classes_with_ties_and_an_absent_class(seed):
    rng = np.random.default_rng(seed)
    scores, labels = rng.integers(0, 4, (60, 6)).astype(np.float32), rng.integers(0, 5, 60)
    predictions, words = scores.argmax(1), np.array(list("abcdef"), object)
    for pair in [
        (scores, labels),
        (scores[:, :, None], np.eye(6)[labels]),
        (predictions, labels[:, None] * 1.0),
        (words[predictions], words[labels]),
    ]:
        for name, value in averages(labels, predictions).items():
            assert measured(name, *pair) == close(value), name
        assert measured("confusion", *pair) == sk.confusion_matrix(labels, predictions).tolist()
    top = sk.top_k_accuracy_score(labels, scores, k=3, labels=range(6))
    assert measured("top3", scores, labels) == top
    probabilities, members = softmax(scores.astype(float), 1)[:, :5], np.eye(5)[labels]
    assert measured("auc", scores, labels) == close(sk.roc_auc_score(members, probabilities))
    expected = sk.average_precision_score(members, probabilities)
    assert measured("average_precision", scores, labels) == close(expected)


def test_two_classes_as_logits_probabilities_or_a_pair():
    rng = np.random.default_rng(0)
    logits, labels = np.sort(rng.normal(size=50)), rng.random(50) < 0.4
    expected = {name: score(labels, logits > 0) for name, score in SCORES.items()}
    expected["auc"] = sk.roc_auc_score(labels, logits)
    expected["average_precision"] = sk.average_precision_score(labels, logits)
    for scores in (logits, expit(logits[:, None]), np.stack([0 * logits, logits], 1)):
        for name, value in expected.items():  # some pieces hold only logits from 0 to 1
            assert measured(name, scores, labels, pieces=25) == close(value), name
    assert measured("f1", logits, labels * 2 - 1) == close(expected["f1"])
    assert measured("accuracy", logits > 0, labels) == sk.accuracy_score(labels, logits > 0)


@pytest.mark.parametrize("width", [2, 4])
def test_logits_whose_softmax_rounds_to_0_or_1_are_ranked_apart(width):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, width, 80)
    logits = 900 * (rng.normal(size=(80, width)) + np.eye(width)[labels])
    others = [np.logaddexp.reduce(np.delete(logits, c, 1), 1) for c in range(width)]
    expected = sk.roc_auc_score(np.eye(width)[labels], logits - np.transpose(others))
    assert measured("auc", logits, labels) == close(expected)


def test_one_row_of_logits_that_looks_like_probabilities_is_still_logits():
    logits, labels = np.array([[0.1, 0.9], [0, 1.5], [0, 0.5], [3, 0]]), np.array([0, 1, 0, 0])
    assert measured("auc", logits, labels, pieces=4) == 1


def test_several_labels_as_indicators_numbers_or_names():
    rng = np.random.default_rng(1)
    indicators = rng.random((90, 3)) < 0.4
    indicators[:30] = np.eye(3)[rng.integers(0, 3, 30)]  # the first piece looks one-hot
    logits = rng.normal(size=(90, 3)) + 2 * indicators - 1
    lists = [np.flatnonzero(row) for row in indicators]
    names = [np.array(["tabby", "Dog", "gold fish"], object)[row] for row in lists]
    expected = averages(indicators, logits > 0)
    expected["auc"] = sk.roc_auc_score(indicators, logits)
    expected["average_precision"] = sk.average_precision_score(indicators, logits)
    for pair in [
        (logits, indicators),
        (expit(logits), indicators * 1.0),
        (logits, lists),
        (logits, names),
    ]:
        for name, value in expected.items():
            assert measured(name, *pair, card=PETS) == close(value), name
        matrices = sk.multilabel_confusion_matrix(indicators, logits > 0).tolist()
        assert measured("confusion", *pair, card=PETS) == matrices


@pytest.mark.parametrize("bins", [15, 4])
def test_calibration(bins):
    rng = np.random.default_rng(2)
    logits, labels = 2 * rng.normal(size=(300, 2)), rng.integers(0, 2, 300)

    def expected(true, claimed):
        seen, said = calibration_curve(true, claimed, n_bins=bins)
        counts = np.histogram(claimed, bins, (0, 1))[0]
        return close(np.average(abs(seen - said), weights=counts[counts > 0]))

    probabilities, settings = softmax(logits, 1), {} if bins == 15 else {"bins": bins}
    top = expected(logits.argmax(1) == labels, probabilities.max(1))
    assert measured("ece", logits, labels, **settings) == top
    assert measured("ece", probabilities, labels, **settings) == top
    one = logits[:, 0]
    assert measured("ece", one, labels, **settings) == expected(labels, expit(one))


def test_labels_are_matched_to_the_models_names(tmp_path):
    logits = np.eye(3)[[0, 1, 2, 2]]
    names = np.array(["tabby", "DOG", "gold fish", "dog"], object)
    assert measured("accuracy", logits, names, card=PETS) == 0.75
    stored, numbers = {0: "dog", 1: "gold fish", 2: "tabby"}, np.array([2, 0, 1, 0])
    assert measured("accuracy", logits, numbers, card=PETS, stored=stored) == 0.75
    assert measured("accuracy", logits, numbers, card=PETS, stored=stored, match="numbers") == 0
    (tmp_path / "c.txt").write_bytes("tabby \r\ndog\r\ngold fish\r\n\r\n".encode("utf-8-sig"))
    for classes in ("tabby,dog,gold fish", str(tmp_path / "c.txt")):
        assert measured("accuracy", logits, numbers, stored=stored, classes=classes) == 0.75
    assert measured("accuracy", logits, numbers, card=PETS, names=[*stored.values()]) == 0.75
    assert measured("accuracy", logits, np.array([7, 5, 9, 5]), classes=[7, 5, 9]) == 0.75
    loss = measured("cross_entropy", logits, numbers, card=PETS, stored=stored)
    assert loss == pytest.approx(sk.log_loss([0, 1, 2, 1], softmax(logits, 1)))
    assert results("confusion", logits, names, card=PETS)["confusion_classes"] == [*PETS.classes]


FOLDER = {"stored": {number: str(number) for number in range(10)}}
WIDE = Card("classify", tuple(f"thing {number}" for number in range(1000)))


@pytest.mark.parametrize(
    ("outputs", "labels", "more", "message"),
    [
        (np.ones((1, 3)), [3], {}, "label is 3, expected 0 to 2"),
        (np.ones((1, 3)), [0.5], {}, "label is 0.5"),
        (np.ones(1), [2], {}, "single score"),
        (np.ones((1, 3)), ["cat"], {}, "'cat'.*no class names"),
        (np.ones((1, 3)), ["dogs"], {"card": PETS}, "'dogs' is none of.*nearest is 'dog'"),
        (np.ones((1, 2)), ["a"], {"classes": "a,a"}, "classes 0, 1 alike"),
        (np.ones((1, 3)), [0], {"classes": "a,b"}, "2 classes were named"),
        (np.ones((1, 3)), [[0.5, 0.5, 0]], {}, "one-hot"),
        (np.ones((1, 3, 2)), [0], {}, r"shape \[3, 2\]"),
        (np.full((1, 3), np.nan), [0], {}, "NaN"),
        (np.ones((1, 1000)), [0], FOLDER, "10 classes 0 to 9.*1,000.*match=numbers"),
        (np.ones((1, 1000)), [0], FOLDER | {"card": WIDE}, "10 classes 0 to 9.*match=numbers"),
        (np.ones((1, 3)), [0], {"ignor": 1}, "Did you mean 'ignore'"),
        (np.ones((1, 3)), [0], {"match": "both"}, "expected names or numbers"),
    ],
)
def test_what_cannot_be_scored(outputs, labels, more, message):
    with pytest.raises(UserError, match=message):
        measured("accuracy", outputs, np.array(labels), **more)
