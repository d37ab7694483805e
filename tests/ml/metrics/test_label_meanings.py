"""Labels mean what their source says, and padding counts for nothing."""

import numpy as np
import pytest
from scipy.special import softmax
from seqeval import metrics as seqeval
from sklearn import metrics as sk

from ndspark.ml.feeding.batch import RowFacts
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.pixels import ImagePrep
from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.metrics.reading.label_names import DeclaredNames, UnpairedNames
from ndspark.spark_ext.errors import UserError
from tests.ml.metrics.measuring import bound, measured

TAGS = ("B-X", "O", "I-X")


def declared(*names):
    return DeclaredNames(enumerate(names))


def folders(*numbers):
    return {number: f"{number:03}" for number in numbers}


def named(*classes):
    return {"card": Card("classify", classes)}


@pytest.mark.parametrize(
    ("stored", "answers", "more"),
    [
        (declared("c", "a", "b"), [2, 0, 1], named("A", "B", "C")),
        (declared("c", "a", "b"), [0, 1, 2], named("LABEL_0", "LABEL_1", "LABEL_2")),
        (declared("neg", "neutral", "pos"), [0, 1, 2], named("NEGATIVE", "NEUTRAL", "POSITIVE")),
        (declared("crane", "dog", "crane2"), [0, 1, 2], named("crane", "dog", "crane")),
        (declared("0", "1", "2"), [0, 1, 2], named("a", "b", "c")),
        (declared("1", "2", "3"), [0, 1, 2], named("a", "b", "c")),
        (folders(0, 2), [0, 2], {}),
        (folders(1, 2), [1, 2], {}),
        (folders(1, 2, 3), [0, 1, 2], {}),
        (folders(3, 10, 70), [0, 1, 2], named("a", "b", "c")),
        (folders(1, 2, 10), [0, 2, 1], named("1", "10", "2")),
        ({0: "1", 1: "10", 2: "2"}, [0, 2, 1], {"match": "names"}),
        ({0: "1", 1: "10", 2: "2"}, [0, 1, 2], {"match": "numbers"}),
        ({0: "1_cat", 1: "2_dog", 2: "3_ant"}, [0, 1, 2], {}),
        ({0: "a380", 1: "b52", 2: "c130"}, [0, 1, 2], {}),
        (declared("3 stars", "2 stars", "1 star"), [0, 1, 2], {}),
    ],
)
def test_a_perfect_model_scores_one(stored, answers, more):
    logits, labels = 3 * np.eye(3, dtype="f4")[answers], np.array(list(stored))
    assert measured("accuracy", logits, labels, stored=stored, **more) == 1
    loss = measured("cross_entropy", logits, labels, stored=stored, **more)
    assert loss == pytest.approx(sk.log_loss(answers, softmax(logits, 1), labels=range(3)), 1e-5)


def test_the_numbers_within_names_can_be_matched():
    stored = dict(enumerate(sorted(f"class_{n}" for n in range(12))))
    logits = np.eye(12, dtype="f4")[[int(name[6:]) for name in stored.values()]]
    assert measured("accuracy", logits, np.arange(12), stored=stored, match="names") == 1


@pytest.mark.parametrize(
    ("outputs", "stored", "more", "message"),
    [
        (np.eye(3), {0: "1", 1: "10", 2: "2"}, {}, "number 1 to the class named '10'.*match=names"),
        (np.eye(12), dict(enumerate(sorted(f"c_{n}" for n in range(12)))), {}, "named 'c_10'"),
        (np.eye(12), dict(enumerate(sorted(f"{n + 1}_a" for n in range(12)))), {}, "named '10_a'"),
        (np.eye(3), folders(1, 2), named("a", "b", "c"), "'001' is none of"),
        (np.eye(3), declared("a", "x", "c"), named("a", "b", "c"), "'x' is none of"),
        (np.arange(3), folders(1, 2, 3), {}, "counts from 0 or from 1"),
        (np.eye(3), UnpairedNames([(0, "a"), (0, "b")]), named("a", "b", "c"), "--label category"),
    ],
)
def test_an_ambiguous_numbering_is_refused(outputs, stored, more, message):
    with pytest.raises(UserError, match=message):
        measured("accuracy", outputs, np.ones(3, int), stored=stored, **more)


def test_a_category_that_is_about_something_else_is_passed_over():
    stored = UnpairedNames([(0, "books"), (1, "books"), (1, "a")])
    assert measured("accuracy", np.eye(2), np.arange(2), stored=stored, **named("a", "b")) == 1


def test_a_declared_class_that_never_occurs_need_not_be_the_models():
    stored, labels = declared("b", "unsupervised", "a"), np.array([2, 0, -1])
    assert measured("accuracy", np.eye(2)[[0, 1, 1]], labels, stored=stored, **named("a", "b")) == 1


def test_declared_lists_are_lists_of_classes():
    card = Card("classify", ("a", "b"), problem="multi_label")
    logits, labels = np.array([[2.0, 2], [2, -2], [-2, -2]]), np.array([[0, 1], [1, -1], [-1, -1]])
    assert measured("accuracy", logits, labels, card=card, stored=declared("b", "a")) == 1


@pytest.mark.parametrize(
    ("classes", "answers"),
    [(TAGS, [1, 0, 2, 1]), (("LABEL_0", "LABEL_1", "LABEL_2"), [0, 1, 2, 0])],
)
def test_tags_are_read_by_their_declared_names(classes, answers):
    logits, labels = [np.eye(3)[answers]], [np.array([0, 1, 2, -1])]
    stored = declared("O", "B-X", "I-X")
    assert measured("entity_f1", logits, labels, card=Card("tokens", classes), stored=stored) == 1


@pytest.mark.parametrize("read", [[0, 1, 2], [3, 4, 5]])
def test_words_past_the_limit_are_missed(read):
    true = ["B-X", "O", "B-X", "I-X", "O", "B-X"]
    numbers = np.array([TAGS.index(tag) for tag in true])
    logits = [np.eye(3)[[1, *numbers[read]]]]
    facts = {"facts": [RowFacts(words=np.array([-1, *read]), cut=True)]}

    def score(name, classes):
        return measured(name, logits, [numbers], card=Card("tokens", classes), facts=facts)

    predicted = [tag if word in read else "O" for word, tag in enumerate(true)]
    assert score("entity_f1", TAGS) == pytest.approx(seqeval.f1_score([true], [predicted]))
    assert score("accuracy", TAGS) == sk.accuracy_score(true, predicted)
    parts_of_speech = ("NOUN", "VERB", "ADJ")
    answers = [number if word in read else -1 for word, number in enumerate(numbers)]
    assert score("accuracy", parts_of_speech) == 0.5
    expected = sk.f1_score(numbers, answers, labels=range(3), average="macro")
    assert score("f1", parts_of_speech) == pytest.approx(expected)
    for name in ("top2", "auc", "ece"):
        with pytest.raises(UserError, match="past the model's limit"):
            score(name, TAGS)


@pytest.mark.parametrize("pad", [0, -100])
def test_padded_tags_count_in_no_metric(pad):
    rng = np.random.default_rng(0)
    real = np.arange(5) < np.array([[2], [5], [3]])
    logits, labels = rng.normal(size=(3, 5, 4)).astype("f4"), rng.integers(0, 4, (3, 5))
    facts = {"facts": [RowFacts(real=row) for row in real]} if pad == 0 else None
    true, scores = labels[real], logits[real]
    for name, expected in {
        "accuracy": sk.accuracy_score(true, scores.argmax(1)),
        "cross_entropy": sk.log_loss(true, softmax(scores, 1), labels=range(4)),
    }.items():
        padded = np.where(real, labels, pad)
        found = measured(name, logits, padded, 1, facts, card=Card("tokens"))
        assert found == pytest.approx(expected, 1e-5)


def test_the_mean_of_an_output_leaves_padding_out():
    facts = {"facts": [RowFacts(real=np.array([True, True, False]))]}
    assert measured("loss", {"loss": [np.array([1.0, 2, 90])]}, [0], facts=facts) == 1.5


def test_a_segmenter_that_reduces_labels():
    rng = np.random.default_rng(0)
    logits, masks = rng.normal(size=(3, 4, 5, 6)), rng.choice([0, 1, 2, 3, 4, 255], (3, 5, 6))
    card = Card("segment", image=ImagePrep("inside", (6, 6), reduce_labels=True))
    kept = (masks != 0) & (masks != 255)
    true, scores = masks[kept] - 1, np.moveaxis(logits, 1, -1)[kept]
    expected = pytest.approx(sk.jaccard_score(true, scores.argmax(1), average="macro"))
    assert measured("miou", logits, masks.astype("u1"), card=card) == expected
    reduced = np.where(kept, masks - 1, 255)
    assert measured("miou", logits, reduced, card=card, match="numbers", ignore=255) == expected
    loss = measured("cross_entropy", logits, masks.astype("u1"), card=card)
    assert loss == pytest.approx(sk.log_loss(true, softmax(scores, 1)))
    with pytest.raises(UserError, match="label is 5, expected 1 to 4"):
        measured("miou", logits, np.full((3, 5, 6), 5), card=card)


def test_padded_pixels_are_no_class():
    answers = np.random.default_rng(0).integers(0, 3, (2, 4, 6))
    real = np.broadcast_to(np.arange(6) < 4, answers.shape)
    assert measured("miou", answers, np.where(real, answers, -100)) == 1
    with pytest.raises(UserError, match=r"label is 255.*ignore=255"):
        measured("miou", answers, np.where(real, answers, 255))
    masked = Predictions(2, {"y": answers}, answers * real, inputs={"pixel_mask": real})
    (counts,) = bound("pixel_accuracy", {"y": answers}).observe(masked).values()
    assert counts.values.tolist() == [[16, 16], [16, 16]]
