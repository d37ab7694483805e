"""`max_drop` by each task's own metric. An outside library judges the result on fresh rows."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image as PIL
from pyspark.sql import Row
from scipy.special import log_softmax
from scipy.stats import spearmanr
from seqeval.metrics import f1_score
from sklearn.metrics import f1_score as f1_of_labels
from sklearn.metrics import jaccard_score

import ndspark as nd
from ndspark.compress import compress
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.text import TextPrep
from tests.compress import zoo
from tests.compress.zoo import build, normal
from tests.ml.feeding import models
from tests.ml.metrics import photos

POINTS = 4
TAGS = ("O", "B-A", "I-A", "B-B", "I-B")


def check(result, model, metric, score):
    """`score` is in points. The result is smaller, and uses some of what it may lose."""
    report = result.report
    assert report["metric"] == metric
    assert report["confirmation"]["drop"] < POINTS
    assert report["after"]["parameters"] < 0.9 * report["before"]["parameters"]
    assert 0.02 < score(model) - score(result.model) < POINTS


def per_token(classes, task, **card):
    model = build(
        f"""g (int64[N, T] input_ids) => (float[N, T, {classes}] logits) {{
            e = Gather(table, input_ids) up = MatMul(e, w1)
            a = Tanh(up) logits = MatMul(a, w2) }}""",
        table=normal(22, 16),
        w1=(16, 96),
        w2=(96, classes),
    )
    Card(task, **card).write(model)
    return model


def test_mean_iou_of_a_segmenter_from_palette_masks(spark, tmp_path):
    model = build(
        """g (float[N, 3, 6, 6] x) => (float[N, 4, 6, 6] logits) {
            a = Conv<pads=[1, 1, 1, 1]>(x, w1) b = Tanh(a) logits = Conv(b, w2) }""",
        w1=zoo.weight((48, 3, 3, 3), decay=0.8) / 4,
        w2=normal(4, 48, 1, 1),
    )
    x, fresh = normal(600, 3, 6, 6), normal(300, 3, 6, 6, seed=1)

    def masks(one, x):
        return zoo.run(one, {"x": x})[0].argmax(axis=1)

    def score(one):
        pair = (masks(side, fresh).ravel() for side in (model, one))
        return 100 * jaccard_score(*pair, average="macro")

    def png(mask):
        picture = PIL.fromarray(np.uint8(mask))
        picture.putpalette([200, 0, 0, 0, 90, 0, 0, 0, 50, 7, 7, 7])
        picture.save(file := io.BytesIO(), "PNG")
        return nd.Image(file.getvalue())

    rows = [(nd.view(row), png(mask)) for row, mask in zip(x, masks(model, x), strict=True)]
    nd.write_table(spark.createDataFrame(rows, ["x", "mask"]), data := tmp_path / "rows")
    check(
        compress(model, max_drop=POINTS, metric="miou", data=data, label="mask"),
        model,
        "miou",
        score,
    )


def test_entity_f1_of_a_tagger_from_a_table_of_ragged_rows(spark, tmp_path):
    model = build(
        """g (float[N, T, 16] x) => (float[N, T, 5] logits) {
            up = MatMul(x, w1) a = Tanh(up) logits = MatMul(a, w2) }""",
        w1=zoo.weight((16, 96), decay=0.8) / 2,
        w2=normal(96, 5),
    )
    Card("tokens", classes=TAGS).write(model)
    rows, fresh = (
        [normal(4 + n % 4, 16, seed=n) for n in range(1500)],
        normal(4000, 8, 16, seed=1501),
    )

    def tags(one, x):
        return np.array(TAGS)[zoo.run(one, {"x": x})[0].argmax(axis=2)].tolist()

    everything = iter(tags(model, np.concatenate(rows)[None])[0])
    x = pa.array([row.tolist() for row in rows], pa.list_(pa.list_(pa.float32())))
    table = pa.table({"x": x, "tags": [[next(everything) for _ in row] for row in rows]})
    pq.write_table(table, tmp_path / "rows.parquet")
    data = spark.read.parquet(str(tmp_path / "rows.parquet"))
    result = compress(model, max_drop=POINTS, data=data, label="tags")
    check(result, model, "entity_f1", lambda m: 100 * f1_score(tags(model, fresh), tags(m, fresh)))


def text_tagger():
    """Return a tagger of the words w0 to w19, which reads 11 of them at once."""
    model = per_token(len(TAGS), "tokens")
    tokenizer = Card.of(models.text("tokens")).text.tokenizer
    Card("tokens", TAGS, text=TextPrep(tokenizer, {"input_ids": 0}, models.LIMIT)).write(model)
    return model


def test_a_tagger_with_no_labels_is_held_to_its_entities_past_the_limit_too():
    model, random = text_tagger(), np.random.default_rng(0)
    # The first window holds only w0 and w1, so cut texts would hide the changes to other words.
    numbers = np.hstack([random.integers(0, 2, (300, 11)), random.integers(0, 20, (300, 30))])
    texts = [" ".join(f"w{number}" for number in row) for row in numbers]
    result = compress(model, max_drop=40, data={"text": texts})

    def tags(one):
        return np.array(TAGS)[zoo.run(one, {"input_ids": numbers + 2})[0].argmax(axis=2)].tolist()

    agreement = 100 * f1_score(tags(model), tags(result.model))
    assert 60 < agreement < 97
    assert result.report["after"]["agreement"] == pytest.approx(agreement, abs=2.5)
    assert result.report["point"].startswith("A point is 0.01 of agreement")


def test_a_tagger_that_finds_nothing_cannot_be_held_to_its_entities():
    model = text_tagger()
    best = zoo.run(model, {"input_ids": np.arange(2, 22)[None]})[0][0].argmax(axis=1)
    outside = [f"w{number}" for number in np.flatnonzero(best == TAGS.index("O"))]
    texts = [" ".join(outside[:1] * count) for count in range(1, 20)]
    with pytest.raises(nd.UserError, match="finds none in the held-out rows"):
        compress(model, max_drop=POINTS, data={"text": texts})


def test_perplexity_of_a_language_model_needs_no_label():
    model, random = per_token(22, "language"), np.random.default_rng(0)
    after = log_softmax(zoo.run(model, {"input_ids": np.arange(22)[None]})[0][0], axis=1)
    ids = np.zeros((1500, 12), np.int64)
    for at in range(1, 12):  # text that the model itself would write
        ids[:, at] = (after[ids[:, at - 1]] + random.gumbel(size=(1500, 22))).argmax(axis=1)

    def perplexity(one):
        chances = log_softmax(zoo.run(one, {"input_ids": ids[1000:, :-1]})[0], axis=2)
        return np.exp(-np.take_along_axis(chances, ids[1000:, 1:, None], axis=2).mean())

    result = compress(model, max_drop=POINTS, data={"input_ids": ids[:1000]})
    check(result, model, "perplexity", lambda one: -100 * perplexity(one) / perplexity(model))


def test_spearman_of_an_embedder_on_pairs_of_texts():
    model = models.text("embed")
    del model.graph.output[1]
    model.graph.node[-1].output[0] = "mean"
    head = build(
        "g () => () { up = MatMul(mean, w1) a = Tanh(up) embedding = MatMul(a, w2) }",
        w1=normal(5, 96),
        w2=normal(96, 5, seed=1),
    ).graph
    model.graph.node.extend(head.node)
    model.graph.initializer.extend(head.initializer)

    def cosines(one, *sides):
        ids = [[models.ids(text) for text in side] for side in sides]
        ids = np.array(
            [[np.pad(row, (0, models.LIMIT - len(row))) for row in side] for side in ids]
        )
        a, b = (zoo.run(one, {"input_ids": x, "attention_mask": np.sign(x)})[0] for x in ids)
        return np.vecdot(a, b) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)

    a, b, *fresh = (models.sentences(3000, seed) for seed in range(4))
    data, inputs = {"a": a, "b": b, "y": cosines(model, a, b)}, {"text": "a", "text_pair": "b"}
    result = compress(model, max_drop=POINTS, data=data, inputs=inputs, label="y")
    truth = cosines(model, *fresh)
    check(result, model, "spearman", lambda one: 100 * spearmanr(cosines(one, *fresh), truth)[0])


def test_mean_average_precision_of_a_detector_from_a_table_of_annotations(spark, tmp_path):
    model = build(
        """g (float[N, 16] x) => (float[N, 3, 4] boxes, float[N, 3] scores, int64[N, 3] labels)
        <int64[3] shape = {-1, 3, 4}, int64[1] last = {2}> {
            up = MatMul(x, w1) a = Tanh(up)
            moves = MatMul(a, w2) each = Reshape(moves, shape) boxes = Add(each, anchors)
            raw = MatMul(a, w3) kinds = Reshape(raw, shape) chances = Softmax(kinds)
            scores = ReduceMax<axes=[2], keepdims=0>(chances)
            labels = ArgMax<axis=2, keepdims=0>(chances) }""",
        w1=zoo.weight((16, 96), decay=0.7) / 2,
        w2=normal(96, 12),
        w3=normal(96, 12, seed=1),
        anchors=np.float32([[20, 20, 60, 60], [100, 20, 140, 70], [50, 100, 90, 130]]),
    )

    def annotations(x):
        boxes, _, labels = (found.tolist() for found in zoo.run(model, {"x": x}))
        return [
            [
                {"box": b, "label": n, "crowd": False, "area": 1600.0}
                for b, n in zip(*row, strict=True)
            ]
            for row in zip(boxes, labels, strict=True)
        ]

    def score(one):
        found = dict(zip(("boxes", "scores", "labels"), zoo.run(one, {"x": fresh}), strict=True))
        return 100 * photos.coco(annotations(fresh), found)[0]["map"]

    x, fresh = normal(1200, 16), normal(200, 16, seed=1)
    objects = [[Row(box=nd.Box2d(*o["box"]), label=o["label"]) for o in r] for r in annotations(x)]
    rows = list(zip(map(nd.view, x), objects, strict=True))
    nd.write_table(spark.createDataFrame(rows, ["x", "objects"]), data := tmp_path / "rows")
    result = compress(model, max_drop=POINTS, metric="map", data=data, label="objects")
    check(result, model, "map", score)


def tagger(last="Identity"):
    """Its first label is true of nearly every row, so its best class never changes."""
    return build(
        f"""g (float[N, 32] x) => (float[N, 6] logits) {{ a = MatMul(x, w) b = Relu(a)
            c = MatMul(b, v) d = Add(c, bias) logits = {last}(d) }}""",
        w=zoo.weight((32, 64), decay=0.75) / 2,
        v=normal(64, 6) / 4,
        bias=np.float32([30, 0, 0, 0, 0, 0]),
    )


@pytest.mark.parametrize("known_by", ["card", "sigmoid"])
def test_a_multi_label_model_keeps_every_label(known_by):
    model, threshold = tagger("Sigmoid"), 0.5
    if known_by == "card":
        model, threshold = tagger(), 0
        Card("classify", problem="multi_label").write(model)
    fresh = {"x": normal(4000, 32, seed=1)}

    def agreement(one):
        before, after = (zoo.run(side, fresh)[0] > threshold for side in (model, one))
        return 100 * (before == after).all(axis=1).mean()

    result = compress(model, max_drop=POINTS, data=normal(4000, 32))
    check(result, model, None, agreement)
    assert result.report["score"] == "kl"


def test_labels_with_several_classes_in_a_row_are_judged_by_f1():
    model, x, fresh = tagger(), normal(4000, 32), normal(4000, 32, seed=1)

    def tags(one, x):
        return (zoo.run(one, {"x": x})[0] > 0).astype(int)

    def score(one):
        return 100 * f1_of_labels(tags(model, fresh), tags(one, fresh), average="macro")

    result = compress(model, max_drop=POINTS, data={"x": x, "y": tags(model, x)}, label="y")
    check(result, model, "f1", score)
