"""A class for each pixel or token, against scikit-learn and seqeval."""

from dataclasses import replace

import numpy as np
import onnxruntime as ort
import pytest
from scipy.ndimage import zoom
from seqeval import metrics as seqeval
from sklearn import metrics as sk

from ndspark.ml.feeding.batch import RowFacts
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.hub.card import Card
from ndspark.ml.metrics.local_evaluator import LocalEvaluator
from ndspark.spark_ext.errors import UserError
from tests.ml.feeding import models
from tests.ml.metrics.measuring import measured


def check_pixels(outputs, labels, predictions, **settings):
    true, predicted = (
        np.concatenate([np.ravel(m) for m in side]) for side in (labels, predictions)
    )
    true, predicted = true[true != 255], predicted[true != 255]
    for name, value in {
        "miou": sk.jaccard_score(true, predicted, average="macro"),
        "dice": sk.f1_score(true, predicted, average="macro"),
        "pixel_accuracy": sk.accuracy_score(true, predicted),
    }.items():
        found = measured(name, outputs, labels, ignore=255, **settings)
        assert found == pytest.approx(value, abs=1e-14), name


def test_maps_of_any_layout_and_size_with_an_ignored_label():
    rng = np.random.default_rng(0)
    logits = [rng.normal(size=(5, 6 + row % 2, 8)).astype("f4") for row in range(7)]
    labels = [rng.choice([0, 1, 2, 3, 255], cell.shape[1:]).astype("u1") for cell in logits]
    labels[2][:] = 255
    predictions = [cell.argmax(0) for cell in logits]
    check_pixels(logits, labels, predictions)
    check_pixels([np.moveaxis(cell, 0, -1) for cell in logits], labels, predictions)
    check_pixels(predictions, labels, predictions)
    grey = [np.repeat(label[..., None], 3, 2) for label in labels]
    assert measured("miou", logits, grey, ignore=255) == measured(
        "miou", logits, labels, ignore=255
    )
    with pytest.raises(UserError, match=r"label is 255, expected 0 to 4.*ignore=255"):
        measured("miou", logits, labels)

    masks = [np.where(label == 255, 255, label % 2) for label in labels]
    check_pixels([cell[:1] for cell in logits], masks, [cell[0] > 0 for cell in logits])
    probabilities = [abs(np.tanh(cell[0])) for cell in logits]
    check_pixels(probabilities, masks, [cell > 0.5 for cell in probabilities])


def test_a_segmenters_small_map_is_enlarged_before_the_best_class_is_taken():
    rng = np.random.default_rng(1)
    logits, labels = rng.normal(size=(4, 6, 3, 4)).astype("f4"), rng.integers(0, 6, (4, 9, 20))
    logits[:, 4] -= 9
    large = zoom(logits, (1, 1, 3, 5), order=1, grid_mode=True, mode="nearest")
    check_pixels(logits, labels, large.argmax(1), card=Card("segment"))
    with pytest.raises(UserError, match=r"\[6, 3, 4\] and its label \[9, 20\].*resize=true"):
        measured("miou", logits, labels)


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
def test_entities_are_read_as_seqeval_reads_them(prefixes):
    rng = np.random.default_rng(2)
    tags = np.array(["O", *(f"{m}-{kind}" for m in prefixes for kind in ("PER", "A-B"))], object)
    labels = [rng.integers(0, len(tags), rng.integers(1, 9)) for _ in range(80)]
    logits = [rng.normal(size=(len(row), len(tags))) + 2 * np.eye(len(tags))[row] for row in labels]
    for row in labels[::3]:
        row[1:2] = -100
    kept = [row != -100 for row in labels]
    true = [tags[row[k]].tolist() for row, k in zip(labels, kept, strict=True)]
    predicted = [tags[cell.argmax(1)[k]].tolist() for cell, k in zip(logits, kept, strict=True)]
    for name, score in {"entity_f1": seqeval.f1_score, "accuracy": seqeval.accuracy_score}.items():
        found = measured(name, logits, labels, pieces=80, classes=list(tags))
        assert found == pytest.approx(score(true, predicted), abs=1e-14)


def test_words_past_the_limit_are_read_in_windows():
    tags = np.array(["O", "B-X", "I-X", "B-Y", "I-Y"], object)
    model = models.text("tokens")
    replace(Card.of(model), classes=tuple(tags)).write(model)
    feeder, session = Feeder(model, ["words"]), ort.InferenceSession(model.SerializeToString())
    feeder.read_whole_texts()
    rng = np.random.default_rng(0)
    numbers = [rng.integers(0, 20, length) for length in (3, models.LIMIT, 70)]
    # The last word of each row is empty, and so has no token.
    words = [[*(f"w{number}" for number in row), ""] for row in numbers]
    predicted = [[*tags[models.TABLE[row + 2].argmax(1)], "O"] for row in numbers]
    true = [[tag if rng.random() < 0.8 else "B-X" for tag in row] for row in predicted]
    batches = feeder.batches({"words": words})
    results = [{"logits": session.run(["logits"], batch.feeds)[0]} for batch in batches]
    evaluator = LocalEvaluator(model)

    def entity_f1(labels):
        cells = [np.array(row, object) for row in labels]
        return evaluator.value([evaluator.observe(feeder, batches, results, cells)])

    assert entity_f1(true) == pytest.approx(seqeval.f1_score(true, predicted), abs=1e-14)
    with pytest.raises(UserError, match="71 words but 72 labels"):
        entity_f1([*true[:2], [*true[2], "O"]])


def test_a_word_takes_the_class_of_its_first_token():
    card = Card("tokens", ("O", "B-X", "I-X"))
    logits, words = [np.eye(3)[[0, 1, 0, 2, 0, 0]]], np.array([-1, 0, 0, 1, 2, -1])

    def entity_f1(labels, cut=False):
        facts = {"facts": [RowFacts(words=words, cut=cut)]}
        return measured("entity_f1", logits, [np.array(labels, object)], card=card, facts=facts)

    assert entity_f1(["B-X", "I-X", "O"]) == 1
    assert entity_f1(["B-X", "I-X", "B-X", "B-X"], cut=True) == 2 * 1 / (3 + 1)
    with pytest.raises(UserError, match="3 words but 4 labels"):
        entity_f1(["O"] * 4)
    with pytest.raises(UserError, match="needs tags such as O"):
        measured("entity_f1", logits, [np.zeros(6, int)])
