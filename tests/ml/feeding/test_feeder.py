"""Raw cells to batches and back, against each row prepared and run by hand."""

import io
import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image as PIL

from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.graph.running import runtime
from ndspark.ml.hub.card import Card
from ndspark.spark_ext import Image, UserError
from tests.ml.feeding import models
from tests.ml.feeding.models import TABLE, ids, parsed, sentences


def feed_and_run(model, cells, inputs=None, size=None, **options):
    """Return the gathered outputs and the batches, by a feeder that has been pickled."""
    feeder = pickle.loads(pickle.dumps(Feeder(model, list(cells), inputs, **options)))
    session, batches = runtime.make_session(model), feeder.batches(cells, size)
    results = [dict(zip(feeder.outputs, session.run(None, b.feeds), strict=True)) for b in batches]
    return feeder.gather(batches, results), batches


@pytest.mark.parametrize("size", [None, 1, 7])
@pytest.mark.parametrize("shape", ["N,T", "3,T", "N,12", "2,12"])
def test_padding_changes_no_row(shape, size):
    texts = sentences(60)
    outputs, batches = feed_and_run(models.text("tokens", shape), {"s": texts}, size=size)
    for text, logits, mean in zip(texts, outputs["logits"], outputs["embedding"], strict=True):
        np.testing.assert_array_equal(logits, TABLE[ids(text)])
        np.testing.assert_allclose(mean, TABLE[ids(text)].mean(0), atol=1e-6)
    assert sum(batch.mask.sum() for batch in batches) == sum(len(ids(text)) for text in texts)
    assert [f.cut for f in Feeder.facts(batches)] == [len(t.split()) > 11 for t in texts]


def test_texts_of_like_lengths_share_a_batch():
    _, batches = feed_and_run(models.text("embed"), {"s": sentences(500)})
    assert len(batches) < 25
    assert sum(b.mask.sum() for b in batches) > 0.9 * sum(b.mask.size for b in batches)


def test_an_embedders_pair_gives_its_cosine():
    cells = {"a": sentences(20), "b": sentences(20, seed=1)}
    outputs, batches = feed_and_run(models.text("embed"), cells, {"text": "a", "text_pair": "b"})
    a, b = (np.array([TABLE[ids(text)].mean(0) for text in cells[name]]) for name in "ab")
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    assert list(outputs) == ["score"]
    np.testing.assert_allclose(outputs["score"], cosines, atol=1e-6)
    cut = [max(len(x.split()), len(y.split())) > 11 for x, y in zip(*cells.values(), strict=True)]
    assert [facts.cut for facts in Feeder.facts(batches)] == cut


def test_a_classifier_reads_a_pair_together():
    _, (batch,) = feed_and_run(models.text("classify"), {"text": ["w1 w2"], "text_pair": ["w3"]})
    assert batch.feeds["input_ids"].tolist() == [[*ids("w1 w2"), *ids("w3")]]


def test_words_and_token_ids_feed_a_text_model_too():
    _, batches = feed_and_run(
        models.text("tokens"), {"s": [["w1", "w2 w3"], np.array(["w4"], object)]}
    )
    assert [f.words.tolist() for f in Feeder.facts(batches)] == [[-1, 0, 1, 1], [-1, 0]]
    tokens = [np.array([1, 5]), np.array([1, 6, 7])]
    masks = [np.ones_like(row) for row in tokens]
    for cells in ({"t": tokens}, {"input_ids": tokens, "attention_mask": masks, "text": ["", ""]}):
        outputs, _ = feed_and_run(models.text("tokens"), cells)
        for logits, row in zip(outputs["logits"], tokens, strict=True):
            np.testing.assert_array_equal(logits, TABLE[row])


def test_token_ids_that_are_padded_already_give_what_their_texts_give():
    texts = sentences(20)
    padded = np.array([np.pad(ids(text), (0, 12 - len(ids(text)))) for text in texts])
    outputs, _ = feed_and_run(models.text("embed"), {"t": padded})
    expected = [TABLE[ids(text)].mean(0) for text in texts]
    np.testing.assert_allclose(outputs["embedding"], expected, atol=1e-6)


def test_a_text_of_no_tokens_gives_no_logits():
    model = models.text("language")
    card = Card.of(model)
    bare = json.dumps(json.loads(card.text.tokenizer) | {"post_processor": None})
    replace(card, text=replace(card.text, tokenizer=bare)).write(model)
    for texts in (["", "w1"], [""]):
        outputs, batches = feed_and_run(model, {"s": texts})
        assert [row.shape for row in outputs["logits"]] == [(len(text) // 2, 5) for text in texts]
        assert batches[0].only(0).feeds["attention_mask"].tolist() == [[0]]


def test_classes_as_many_as_tokens_are_not_trimmed():
    model = models.text("tokens")
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_param = "classes"
    model.graph.output[1].type.tensor_type.shape.dim[2].dim_param = "classes"
    outputs, _ = feed_and_run(model, {"s": ["w1 w2 w3 w4", "w1"]})
    assert [row.shape for row in outputs["logits"]] == [(5, 5), (2, 5)]
    assert outputs["embedding"].shape == (2, 5)


def test_pictures_of_any_form_and_size_get_boxes_in_their_own_pixels():
    arrays = [np.full((4 + i, 9 - i, 3), 51 * i, np.uint8) for i in range(4)]
    file = io.BytesIO()
    PIL.fromarray(arrays[3]).save(file, "PNG")
    cells = [arrays[0], PIL.fromarray(arrays[1]), Image.from_array(arrays[2]), file.getvalue()]
    outputs, batches = feed_and_run(models.detector(), {"photo": cells})
    assert len(batches) == 1
    for i, boxes in enumerate(outputs["boxes"]):
        np.testing.assert_allclose(boxes, [np.array([9 - i, 4 + i] * 2) * i / 5], atol=1e-5)


def test_a_preprocessing_graph_takes_rows_of_any_size():
    pre = parsed("""(uint8[N,H,W,3] image) => (float[N,3] mean)
        { f = Cast<to = 1>(image) mean = ReduceMean<axes = [1,2], keepdims = 0>(f) }""")
    model = parsed("(float[N,3] x) => (float[N,3] y) { y = Neg(x) }")
    rows = [np.full((2 + i % 3, 2, 3), i, np.uint8) for i in range(7)]
    outputs, batches = feed_and_run(model, {"p": [Image.from_array(row) for row in rows]}, pre=pre)
    assert len(batches) == 1
    np.testing.assert_array_equal(outputs["y"], -np.arange(7.0)[:, None].repeat(3, 1))


def test_a_sample_is_padded_beside_a_mask_and_to_a_fixed_length():
    tokens = [np.arange(1, 2 + i % 5) for i in range(16)]
    cells = {"input_ids": tokens, "attention_mask": [np.ones_like(row) for row in tokens]}
    for shape in ("N,T", "3,12"):
        outputs, batches = feed_and_run(models.text(None, shape), cells, size=32, strict=True)
        assert len(batches) == (2 if shape == "N,T" else 6)
        assert sum(batch.mask.sum() for batch in batches) == sum(map(len, tokens))
        for logits, row in zip(outputs["logits"], tokens, strict=True):
            np.testing.assert_array_equal(logits, TABLE[row])


PLAIN = parsed("(float[N,2] x) => (float[N,2] y) { y = Neg(x) }")


@pytest.mark.parametrize(
    ("model", "rows", "strict", "message"),
    [
        (PLAIN, np.ones((3, 2), np.uint8), True, "holds uint8"),
        (PLAIN, [np.array([1, np.nan])], True, "column 'c' holds NaN"),
        (PLAIN, [[1.0, None]], False, "holds nulls"),
        (PLAIN, [[[1.0], [2.0, 3.0]]], False, "unequal lengths"),
        (models.text("embed"), np.array([0.5]), False, "'c' holds 0.5, but .* takes a text"),
        (models.detector(), ["a.jpg"], False, "holds 'a.jpg', but .* takes images.* to_image"),
        (models.detector(), [b"not a picture"], False, "corrupt"),
    ],
)
def test_wrong_cells_are_named(model, rows, strict, message):
    with pytest.raises(UserError, match=message):
        Feeder(model, ["c"], strict=strict).batches({"c": rows})
