"""A text classifier's answers are those of transformers' pipeline. test_export.py has photos'."""

from dataclasses import replace

import pytest
import transformers as tf

import ndspark as nd
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting.from_transformers import make_card
from ndspark.ml.tasks import SingleLabelClassification
from tests.ml.answering.columns import computed
from tests.ml.hub import checkpoints
from tests.ml.hub.checkpoints import TEXTS

PAIRS = {"text": TEXTS, "text_pair": TEXTS[::-1]}


def exported(folder, names):
    source = checkpoints.bert(folder, id2label=dict(enumerate(names)))
    return source, nd.export(folder)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("classifier"), ["sad", "calm", "glad", "cross"])


def both(source, model, problem_type, **options):
    """Return our answers and the pipeline's for pairs, if the weights were trained for this."""
    source.config.problem_type = problem_type
    problem = make_card(SingleLabelClassification(), source.config.to_dict()).problem
    replace(Card.of(model), problem=problem).write(model)
    pipeline = tf.pipeline("text-classification", source, tokenizer=checkpoints.tokenizer())
    rows = [dict(zip(PAIRS, pair, strict=True)) for pair in zip(*PAIRS.values(), strict=True)]
    inputs = {name: name for name in PAIRS}
    ours = computed(model, PAIRS, inputs=inputs, **options).to_pylist()
    return zip(ours, pipeline(rows, top_k=None, truncation=True, max_length=40), strict=True)


def test_one_class(classifier):
    for ours, (best, *_) in both(*classifier, None):
        assert list(ours) == ["logits", "prediction", "confidence"]
        assert ours["prediction"] == best["label"]
        assert ours["confidence"] == pytest.approx(best["score"], abs=1e-5)


@pytest.mark.parametrize("threshold", [0, 0.3, 0.5, 0.7, 1])
def test_several_classes(classifier, threshold):
    for ours, theirs in both(*classifier, "multi_label_classification", threshold=threshold):
        assert ours["prediction"] == [one["label"] for one in theirs if one["score"] > threshold]


def test_several_values(classifier):
    for ours, theirs in both(*classifier, "regression"):
        values = {one["label"]: one["score"] for one in theirs}
        expected = [values[name] for name in classifier[0].config.id2label.values()]
        assert ours["prediction"] == pytest.approx(expected, abs=1e-5)


def test_one_score_gets_a_sigmoid_unless_it_is_a_regressors(tmp_path):
    reranker = exported(tmp_path, ["LABEL_0"])
    for problem_type in (None, "regression"):
        for ours, (theirs,) in both(*reranker, problem_type):
            assert ours["prediction"] == pytest.approx(theirs["score"], abs=1e-5)
