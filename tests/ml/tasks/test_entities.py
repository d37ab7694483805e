"""`entities`, against transformers' pipeline on a model that reads any text in one piece."""

import random
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
import torch
import transformers as tf
from seqeval.scheme import BILOU, IOB1, IOBES, Tokens

from ndspark.ml.hub.card import Card
from ndspark.ml.hub.text import TextPrep
from ndspark.ml.tasks.answers import AnswerSetup
from ndspark.ml.tasks.entities import ScoredText, entities_of
from tests.ml.answering.columns import computed
from tests.ml.feeding.models import parsed
from tests.ml.hub import tokenizer_cases as cases

pytestmark = pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")

TAGS = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")
LIMIT = 24


def tagger(family, tags=TAGS, ending="logits = Identity(scores)", output="float[N,T,C]", **text):
    """Return the pipeline and an ONNX model with a limit, whose scores depend on a token alone."""
    backend = tokenizers.Tokenizer.from_str(cases.FAMILIES[family])
    config = tf.BertConfig(
        vocab_size=backend.get_vocab_size(),
        hidden_size=16,
        num_hidden_layers=0,
        initializer_range=0.5,
        max_position_embeddings=2000,
        id2label=dict(enumerate(tags)),
    )
    torch.manual_seed(0)
    source = tf.BertForTokenClassification(config).eval().requires_grad_(False)
    source.bert.embeddings.position_embeddings.weight.zero_()
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")
    pipeline = tf.pipeline("ner", source, tokenizer=tokenizer, aggregation_strategy="first")
    model = parsed(
        f"""(int64[N,T] input_ids) => ({output.replace("C", str(len(tags)))} logits)
        {{ scores = Gather(table, input_ids) {ending} }}""",
        table=source(torch.arange(config.vocab_size)[None]).logits[0].numpy(),
    )
    prep = TextPrep(cases.FAMILIES[family], {"input_ids": 0}, LIMIT, **text)
    Card("tokens", tags, text=prep).write(model)
    return pipeline, model


def entities(model, texts, **options):
    return computed(model, {"text": texts}, **options)["entities"].to_pylist()


def assert_as_the_pipeline(found, expected, text):
    assert [(one["type"], one["start"], one["end"], one["text"]) for one in found] == [
        (one["entity_group"], one["start"], one["end"], text[one["start"] : one["end"]])
        for one in expected
    ], text
    confidences = [one["confidence"] for one in found]
    np.testing.assert_allclose(confidences, [one["score"] for one in expected], atol=1e-6)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["bert", "mpnet", "roberta", "t5", "llama"])
def test_entities_of_short_and_long_texts_are_the_pipelines(family, side):
    pipeline, model = tagger(family, cut_side=side)
    texts = cases.awkward_texts(20, most_parts=3) + cases.awkward_texts(5, most_parts=60)
    found = entities(model, [*texts, "", None])
    assert found[-2:] == [[], None]
    assert sum(map(len, found[:-1])) > 50
    for text, of_text in zip(texts, found[:-2], strict=True):
        assert_as_the_pipeline(of_text, pipeline(text), text)


@pytest.mark.parametrize("tags", [("NOUN", "VERB", "S", "U", "O"), ("O", "I-PER", "I-LOC")])
def test_neighbours_of_one_class_are_joined_if_no_prefix_parts_them(tags):
    pipeline, model = tagger("mpnet", tags)
    texts = cases.awkward_texts(5, most_parts=20)
    for text, found in zip(texts, entities(model, texts), strict=True):
        assert_as_the_pipeline(found, pipeline(text), text)


def test_a_graph_may_end_in_probabilities_or_in_a_class():
    pipeline, with_softmax = tagger("bert", ending="logits = Softmax<axis = -1>(scores)")
    ending = "logits = ArgMax<axis = -1, keepdims = 0>(scores)"
    _, with_argmax = tagger("bert", ending=ending, output="int64[N,T]")
    text = "the cat sat, and a dog, then 12 of them, ran far away from it"
    (found,) = entities(with_softmax, [text])
    assert_as_the_pipeline(found, pipeline(text), text)
    assert entities(with_argmax, [text]) == [[one | {"confidence": None} for one in found]]


@pytest.mark.parametrize("family", ["mpnet", "roberta"])
def test_offsets_are_in_the_text_as_it_was_given(family):
    """The pipeline gets the text that the tokeniser sees, in which each "İ" is two characters."""
    pipeline, model = tagger(family, ("B-X", "B-Y"), strip=True, lower=True)
    text = "\n The İİ İzmir CAT, sat İ" * 4 + " "
    seen = text.strip().lower()
    (found,) = entities(model, [text])
    expected = [seen[one["start"] : one["end"]] for one in pipeline(seen)]
    assert len(expected) > 3
    assert [one["text"].lower() for one in found] == expected
    assert all(one["text"] == text[one["start"] : one["end"]] for one in found)


def test_a_prefix_is_no_part_of_any_entity():
    pipeline, model = tagger("roberta", ("B-X", "B-Y"))
    text = "cat sat on the mat, " * 5 + "and ran"
    (found,) = entities(model, [text], prefix="a b: ")
    expected = [one for one in pipeline("a b: " + text) if one["start"] >= 5]
    moved = [one | {"start": one["start"] - 5, "end": one["end"] - 5} for one in expected]
    assert_as_the_pipeline(found, moved, text)


def test_words_are_joined_with_spaces_and_token_ids_have_no_entities():
    pipeline, model = tagger("mpnet")
    words = ["The", "cats", "", "sat", "on", "12", "mats", "in", "Paris"] * 4
    (found,) = entities(model, [words])
    assert_as_the_pipeline(found, pipeline(words, is_split_into_words=True)[0], " ".join(words))
    assert entities(model, [np.array([0, 9, 7, 1])]) == [None]


def scored(classes, count):
    """Return a text whose words are one letter and one token each, and have these classes."""
    places = np.arange(len(classes))
    offsets = np.stack([places, places + 1], 1)
    return ScoredText("x" * len(classes), np.eye(count)[classes], offsets, places)


@pytest.mark.parametrize("scheme", [IOB1, IOBES, BILOU])
def test_each_tagging_scheme_gives_the_entities_that_seqeval_finds(scheme):
    def spelled(kind, length, follows_its_kind):
        prefixes = {
            IOB1: ("B" if follows_its_kind else "I") + "I" * (length - 1),
            IOBES: "S" if length == 1 else "B" + "I" * (length - 2) + "E",
            BILOU: "U" if length == 1 else "B" + "I" * (length - 2) + "L",
        }
        return ["O"] if kind == "O" else [f"{prefix}-{kind}" for prefix in prefixes[scheme]]

    rng, tags = random.Random(0), ["O"]
    for _ in range(60):
        kind = rng.choice(["O", "PER", "A-B"])
        tags += spelled(kind, rng.randint(1, 3), tags[-1][2:] == kind)
    names = sorted(set(tags))
    text = scored([names.index(tag) for tag in tags], len(names))
    (found,) = entities_of([text], AnswerSetup("", names)).to_pylist()
    expected = [(one.tag, one.start, one.end) for one in Tokens(tags, scheme).entities]
    assert [(one["type"], one["start"], one["end"]) for one in found] == expected


def test_an_entity_never_runs_into_the_next_row_and_a_nan_gives_a_null():
    inside, broken = scored([2, 2], 3), scored([1], 3)
    broken.scores[0, 0] = np.nan
    setup = AnswerSetup("", TAGS[:3])
    found = entities_of([inside, inside, broken, inside], setup).to_pylist()
    assert [row and [one["text"] for one in row] for row in found] == [["xx"], ["xx"], None, ["xx"]]
    unnamed = entities_of([inside], replace(setup, classes=None)).to_pylist()
    assert unnamed[0][0]["type"] == "2"
