"""Windows, pooling and prefixes, against each window's text prepared and run by hand."""

import itertools
import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax
from tokenizers import Tokenizer, pre_tokenizers, processors, trainers
from tokenizers.models import BPE

from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.feeding.spans import SpanFinder
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.text import TextPrep
from ndspark.ml.tasks.entities import WHOLE_TEXT
from ndspark.spark_ext import UserError
from tests.ml.feeding import models
from tests.ml.feeding.models import LIMIT, TABLE, ids, run_plan

PAIR = {"text": "a", "text_pair": "b"}


def words(count, seed=0):
    return " ".join(f"w{n}" for n in np.random.default_rng(seed).integers(0, 20, count))


TEXTS = [words(count, seed=count) for count in (3, 40, 0, 11, 12, 200)]


def embed(text):
    return TABLE[ids(text)].mean(0)


def with_card(model, **text_settings):
    card = Card.of(model)
    replace(card, text=replace(card.text, **text_settings)).write(model)
    return model


@pytest.mark.parametrize(("prefix", "before"), [(None, "w1 "), ("", ""), ("w2 w3 ", "w2 w3 ")])
def test_a_prefix_takes_the_place_of_the_prompt_on_both_texts_of_a_pair(prefix, before):
    model = with_card(models.text("embed"), prompt="w1 ")
    outputs, _ = run_plan(model, {"a": TEXTS}, prefix=prefix)
    expected = np.array([embed(before + text) for text in TEXTS])
    np.testing.assert_allclose(outputs["embedding"], expected, atol=1e-6)

    outputs, _ = run_plan(model, {"a": TEXTS, "b": TEXTS[::-1]}, inputs=PAIR, prefix=prefix)
    unit = expected / np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(outputs["score"], (unit * unit[::-1]).sum(1), atol=1e-6)


def test_a_pooling_that_skips_its_prompt_takes_only_a_prefix_of_as_many_tokens():
    model = with_card(models.text("embed"), prompt="w1 ")
    replace(Card.of(model), pooling_skips_prompt=True).write(model)
    outputs, _ = run_plan(model, {"a": ["w5"]}, prefix="w2 ")
    np.testing.assert_allclose(outputs["embedding"], [embed("w2 w5")], atol=1e-6)
    for prefix in ("", "w2 w3 "):
        with pytest.raises(UserError, match="as its default prompt"):
            run_plan(model, {"a": ["w5"]}, prefix=prefix)


@pytest.mark.parametrize("shape", ["N,T", "3,12"])
def test_chunks_have_the_outputs_of_their_own_texts_and_mean_pools_them(shape):
    model = models.text("embed", shape)
    chunks, facts = run_plan(model, {"a": TEXTS}, long_texts="chunks", prefix="w1 ")
    pooled, pooled_facts = run_plan(model, {"a": TEXTS}, long_texts="mean", prefix="w1 ")
    cut, _ = run_plan(model, {"a": TEXTS}, prefix="w1 ")
    assert list(pooled) == ["embedding"]  # The logits of each token have no mean.
    assert not any(row.cut for row in facts + pooled_facts)
    for row, text in enumerate(TEXTS):
        windows = facts[row].windows
        assert (len(windows) == 1) == (len(text.split()) <= LIMIT - 2)
        assert [window.text for window in windows] == [text[w.start : w.end] for w in windows]
        expected = [embed("w1 " + window.text) for window in windows]
        np.testing.assert_allclose(chunks["embedding"][row], expected, atol=1e-6)
        if len(windows) == 1:
            np.testing.assert_array_equal(pooled["embedding"][row], cut["embedding"][row])
        else:
            mean = np.average(expected, 0, [len(window.text.split()) for window in windows])
            np.testing.assert_allclose(pooled["embedding"][row], mean, atol=1e-6)


def test_the_mean_of_a_normalised_embedder_has_a_length_of_one():
    model = models.text("embed")
    model.graph.node[-1].output[0] = "mean"
    model.graph.node.add(op_type="LpNormalization", input=["mean"], output=["embedding"])
    outputs, _ = run_plan(model, {"a": TEXTS}, long_texts="mean")
    np.testing.assert_allclose(np.linalg.norm(outputs["embedding"], axis=1), 1, atol=1e-6)

    cells = {"a": TEXTS, "b": TEXTS[::-1]}
    pairs, _ = run_plan(model, cells, inputs=PAIR, long_texts="mean")
    cosines = (outputs["embedding"] * outputs["embedding"][::-1]).sum(1)
    np.testing.assert_allclose(pairs["score"], cosines, atol=1e-6)


def test_the_mean_of_log_probabilities_is_the_log_softmax_of_the_mean_logits():
    def pooled(last_operator):
        model = models.text("classify")
        del model.graph.output[1]
        model.graph.node.add(op_type=last_operator, input=["embedding"], output=["scores"])
        model.graph.output[0].name = "scores"
        return run_plan(model, {"a": TEXTS}, long_texts="mean")[0]["scores"]

    expected = log_softmax(pooled("Identity"), axis=1)
    np.testing.assert_allclose(pooled("LogSoftmax"), expected, atol=1e-6)


def test_each_window_of_a_passage_is_read_beside_the_whole_query():
    model = models.text("classify")
    cells = {"a": ["w1 w2", words(30)], "b": [words(50), words(50)]}
    outputs, facts = run_plan(model, cells, inputs=PAIR, long_texts="chunks")
    assert [row.cut for row in facts] == [False, True]  # The second query is too long to repeat.
    for query, row, logits in zip([ids("w1 w2"), None], facts, outputs["logits"], strict=True):
        assert row.windows[-1].end == len(cells["b"][0])
        for window, found in zip(row.windows, logits, strict=True):
            passage = ids(window.text)
            np.testing.assert_array_equal(found[-len(passage) :], TABLE[passage])
            if query:
                np.testing.assert_array_equal(found[: -len(passage)], TABLE[query])


@pytest.mark.parametrize("cut_side", ["right", "left"])
def test_a_token_task_scores_the_whole_text_while_its_outputs_stay_cut(cut_side):
    model = with_card(models.text("tokens"), cut_side=cut_side)
    cut, cut_facts = run_plan(model, {"a": TEXTS})
    outputs, facts = run_plan(model, {"a": TEXTS}, ["logits", WHOLE_TEXT])
    assert [row.cut for row in facts] == [row.cut for row in cut_facts]
    for row, text in enumerate(TEXTS):
        np.testing.assert_array_equal(outputs["logits"][row], cut["logits"][row])
        whole = outputs[WHOLE_TEXT][row]
        assert [text[start:end] for start, end in whole.offsets] == text.split()
        np.testing.assert_array_equal(whole.scores, TABLE[[ids(w)[1] for w in text.split()]])

    outputs, facts = run_plan(model, {"a": TEXTS[-1:]}, [WHOLE_TEXT], long_texts="chunks")
    for window, scored in zip(facts[0].windows, outputs[WHOLE_TEXT][0], strict=True):
        assert [scored.text[start:end] for start, end in scored.offsets] == window.text.split()


@pytest.mark.parametrize("seed", range(12))
def test_spans_cover_any_text_and_each_fits(seed):
    rng = np.random.default_rng(seed)
    parts = ["the", "cat", " ", " ", " ", "\n\n", "naïve", "東京都", "😀", "x" * 70, " " * 60, "."]
    tokenizer = Tokenizer(BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(["a the cat the cat. the naïve"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    limit, prompt = int(rng.integers(16, 100)), str(rng.choice(["", "query: "]))
    prep = TextPrep(tokenizer.to_str(), {"input_ids": 0}, limit, prompt=prompt)
    text = "".join(rng.choice(parts, rng.integers(30, 150)))

    spans = SpanFinder(prep).spans(text, limit - 1)
    assert (spans[0].start, spans[-1].end) == (0, len(text))
    for before, after in itertools.pairwise(spans):
        assert before.start < after.start <= before.end < after.end
    for span in spans:
        assert len(tokenizer.encode(prompt + text[span.start : span.end])) <= limit


def test_spans_are_even_overlap_and_end_between_words():
    prep = replace(Card.of(models.text("embed")).text, limit=101)
    text = words(230)
    parts = [text[span.start : span.end] for span in SpanFinder(prep).spans(text, 100)]
    assert [len(part.split()) for part in parts] == [85, 85, 84]
    assert parts[0].split()[-12:] == parts[1].split()[:12]
    assert all(f" {part} " in f" {text} " for part in parts)
    # A very long word that is one unknown token takes no windows of its own.
    assert len(SpanFinder(prep).spans("x" * 5000 + " " + text, 100)) == 3


@pytest.mark.parametrize(
    ("model", "cells", "options", "message"),
    [
        (models.detector(), [np.zeros((4, 4, 3), np.uint8)], {"prefix": ""}, "takes photos"),
        (models.detector(), [np.zeros((4, 4, 3), np.uint8)], {"long_texts": "mean"}, "photos"),
        (models.text("embed"), [["w1"]], {"prefix": "w2 "}, "a prefix needs whole texts"),
        (models.text("embed"), [np.array([1, 2])], {"prefix": "w2 "}, "a prefix needs whole"),
        (models.text("embed"), [np.array([1, 2])], {"long_texts": "mean"}, "needs whole texts"),
        (models.text("embed"), ["w1"], {"prefix": words(11)}, "leaves no room"),
        (models.text("tokens"), ["w1"], {"long_texts": "mean"}, "`entities` covers the whole"),
        (models.text("embed"), ["w1"], {"long_texts": "all"}, "mean"),
        (
            models.text("embed"),
            ["w1"],
            {"long_texts": "chunks", "inputs": {"text": "a", "text_pair": "a"}},
            "has no chunks",
        ),
    ],
)
def test_an_option_that_can_have_no_effect_is_refused(model, cells, options, message):
    with pytest.raises(UserError, match=message):
        run_plan(model, {"a": cells}, **options)


def test_batches_can_be_stored_and_name_the_tables_rows():
    feeder = Feeder(models.text("tokens"), ["a"], options=ScoringOptions(prefix="w1 "))
    feeder.read_whole_texts()
    batches = pickle.loads(pickle.dumps(feeder.batches({"a": TEXTS})))
    rows = np.concatenate([batch.rows for batch in batches])
    assert (np.bincount(rows) > 1).tolist() == [row.cut for row in feeder.facts(batches)]
