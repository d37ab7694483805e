"""Zero-shot classification, against transformers' pipeline on a tiny entailment model."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import transformers
from scipy.special import expit, softmax

import ndspark as nd
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.hub.card import Card
from ndspark.spark_ext import UserError
from tests.ml.feeding import models
from tests.ml.feeding.models import run_plan
from tests.ml.hub import checkpoints

CLASSES = ("contradiction", "neutral", "entailment")
TEXTS = [*checkpoints.TEXTS, "the {} cat", "the cat sat " * 9]
LABELS = ["cat", "a {dog}", "the weather"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("entailment")
    network = checkpoints.bert(folder, id2label=dict(enumerate(CLASSES)))
    return network, nd.export(str(folder))


def named(exported, classes=CLASSES):
    """Return the pipeline and the export, with these names for the model's classes."""
    network, original = exported
    network.config.label2id = {name: number for number, name in enumerate(classes)}
    tokenizer = checkpoints.tokenizer(model_max_length=40)
    pipeline = transformers.pipeline("zero-shot-classification", network, tokenizer=tokenizer)
    model = onnx.ModelProto()
    model.CopyFrom(original)
    replace(Card.of(model), classes=classes).write(model)
    return pipeline, model


def scores_of(pipeline, texts, labels, **options):
    found = [pipeline(text, labels, **options) for text in texts]
    return np.array([[one["scores"][one["labels"].index(n)] for n in labels] for one in found])


@pytest.mark.parametrize(
    "classes",
    [CLASSES, ("ENTAILMENT", "NEUTRAL", "CONTRADICTION"), ("not_entailment", "Entails", "other")],
)
def test_the_scores_are_the_pipelines(exported, classes):
    pipeline, model = named(exported, classes)
    # The last label's hypothesis takes more than half of the limit, and still only the text is cut.
    outputs, facts = run_plan(model, {"s": TEXTS}, candidate_labels=LABELS)
    expected = scores_of(pipeline, TEXTS, LABELS)
    np.testing.assert_allclose(softmax(outputs["logits"], 1), expected, atol=1e-5)
    assert [row.cut for row in facts] == [False, True, False, True, False, True]

    outputs, _ = run_plan(model, {"s": TEXTS}, candidate_labels="cat", template="a {} is")
    expected = scores_of(pipeline, TEXTS, ["cat"], hypothesis_template="a {} is")
    np.testing.assert_allclose(expit(outputs["logits"]), expected, atol=1e-5)


@pytest.mark.parametrize("labels", [["no", "cat", "the"], ["no"]])
def test_the_answers_are_the_pipelines(exported, labels):
    pipeline, model = named(exported)
    classify = nd.load(model, candidate_labels=", ".join(labels), prefix="a: ")
    with pytest.warns(UserWarning, match="cut"):
        answers = classify(TEXTS)
    expected = [pipeline(f"a: {text}", labels) for text in TEXTS]
    assert answers["prediction"].tolist() == [one["labels"][0] for one in expected]
    confidences = [one["scores"][0] for one in expected]
    np.testing.assert_allclose(answers["confidence"], confidences, atol=1e-5)


def test_each_window_fits_beside_the_longest_hypothesis(exported):
    pipeline, model = named(exported)
    cells = {"s": ["a cat", "the cat sat " * 9]}
    chunks, facts = run_plan(model, cells, candidate_labels=LABELS, long_texts="chunks")
    pooled, _ = run_plan(model, cells, candidate_labels=LABELS, long_texts="mean")
    assert [(len(row.windows) > 1, row.cut) for row in facts] == [(False, False), (True, False)]
    for row, logits, mean in zip(facts, chunks["logits"], pooled["logits"], strict=True):
        texts = [window.text for window in row.windows]
        np.testing.assert_allclose(
            softmax(logits, 1), scores_of(pipeline, texts, LABELS), atol=1e-5
        )
        weights = [len(pipeline.tokenizer.tokenize(text)) for text in texts]
        np.testing.assert_allclose(mean, np.average(logits, 0, weights), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template": "It is {}."}, "needs labels"),
        ({"candidate_labels": "a,b", "template": "It is {label}."}, "where the label goes"),
        ({"candidate_labels": []}, "no candidate labels"),
        ({"candidate_labels": "a,,b"}, "is '', expected a word"),
        ({"candidate_labels": [1, 2]}, "is 1, expected a word"),
        ({"candidate_labels": "a, b,a"}, "'a' is given 2 times"),
    ],
)
def test_bad_labels_and_templates_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        ScoringOptions(**options)


def test_what_cannot_judge_a_hypothesis_is_refused(exported):
    def refused(model, message, labels="a,b", **options):
        with pytest.raises(UserError, match=message):
            run_plan(model, {"s": ["a"]}, candidate_labels=labels, **options)

    refused(named(exported, ("bad", "fair", "good"))[1], "its classes are bad, fair, good")
    refused(models.text("embed"), "this model's task is 'embed'")
    _, model = named(exported)
    refused(model, "leaves no room for a text", labels=["a " * 40])
    refused(model, "second text of the pair", inputs={"text": "s", "text_pair": "s"})
    next(node for node in model.graph.node if "logits" in node.output).output[0] = "raw"
    model.graph.node.add(op_type="Softmax", input=["raw"], output=["logits"])
    refused(model, "compared by their logits")
