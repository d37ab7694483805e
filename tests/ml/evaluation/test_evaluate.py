"""evaluate on Spark, over tables read from files."""

import io
import json
import pickle
import re
from dataclasses import replace

import numpy as np
import pytest
from onnx import numpy_helper
from PIL import Image as PIL
from pyspark.sql import functions as F
from scipy import stats
from scipy.special import softmax
from seqeval import metrics as seqeval
from skl2onnx import to_onnx
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression

from ndspark.ml import losses
from ndspark.ml.graph.model.binding import Port
from ndspark.ml.hub.card import Card
from ndspark.ml.inference import Metric, compare, evaluate
from ndspark.spark_ext import Image, Mask, UserError, read_table, view, write_table
from tests.ml.feeding import models
from tests.ml.scoring.rows import LABELS, NULL, PIXELS, SAME, X, model


def test_evaluate_agrees_with_scikit_learn_however_it_is_partitioned(df):
    def miss(prediction, label):
        return np.sum(abs(prediction[:, 0] - label))

    graph = losses.graph_for("cross_entropy", Port("y", np.dtype("float32"), ("N", 4)))
    metrics = ["accuracy", "top2", "f1", "auc", "cross_entropy", miss, graph]
    found = evaluate(df, SAME, label="label", metrics=metrics)
    x, y = np.delete(X, NULL, 0).astype(float), np.delete(LABELS, NULL)
    assert found == {
        "accuracy": sk.accuracy_score(y, x.argmax(1)),
        "top2": sk.top_k_accuracy_score(y, x, k=2),
        "f1": pytest.approx(sk.f1_score(y, x.argmax(1), average="macro"), abs=1e-15),
        "auc": pytest.approx(sk.roc_auc_score(y, softmax(x, 1), multi_class="ovr"), abs=1e-15),
        "cross_entropy": pytest.approx(sk.log_loss(y, softmax(x, 1)), rel=1e-6),
        "miss": pytest.approx(sk.mean_absolute_error(y, x[:, 0])),
        "loss": found["cross_entropy"],
        "rows": 89,
        "skipped": 1,
    }
    assert evaluate(df.repartition(5), SAME, label="label", metrics=metrics, batch_size=3) == found
    attached = losses.attach(SAME, "cross_entropy")
    again = evaluate(df, attached, label="label", inputs="x", metrics=["loss"])
    assert again["loss"] == found["loss"]


def test_evaluate_probabilities_against_labels_that_are_doubles(df):
    soft = model("(float[N,4] x) => (float[N,4] y) { p = Softmax(x) y = Identity(p) }")
    rows = df.withColumn("label", F.col("label") * 1.0)
    metrics = {"named": "cross_entropy", "given": losses.cross_entropy}
    found = evaluate(rows, soft, label="label", inputs="a.list", metrics=metrics)
    assert found["named"] == found["given"]
    assert found["named"] == pytest.approx(sk.log_loss(LABELS, softmax(X, 1)), rel=1e-6)


def test_evaluate_a_single_score(df):
    top = model("""(float[N,4] x) => (float[N,1] y, float[N,4] other)
        { y = ReduceMean<axes = [1]>(x) other = Neg(x) }""")
    rows = df.withColumn("odd", F.col("label") % 2 == 1)
    metrics = ["auc", "f1", "squared"]
    found = evaluate(rows, top, label="odd", inputs="a.list", output="y", metrics=metrics)
    y, score = LABELS % 2, X.mean(1)
    expected = sk.roc_auc_score(y, score), sk.f1_score(y, score > 0), np.mean((y - score) ** 2)
    np.testing.assert_allclose([found[name] for name in metrics], expected, rtol=1e-12)


def test_slices_come_worst_first_and_null_is_one(df):
    rows = df.withColumn("part", F.nullif(F.col("id") % 3, F.lit(2)))
    metrics = ["accuracy", "auc", "confusion"]
    found = evaluate(
        rows,
        SAME,
        label="word",
        metrics={m: Metric(m, classes=list("abcd")) for m in metrics},
        by="part",
    )
    expected = []
    for part, value in enumerate([0, 1, None]):
        own = [i for i in range(part, 90, 3) if i != NULL]
        x, y = X[own].astype(float), LABELS[own]
        auc = sk.roc_auc_score(y, softmax(x, 1), multi_class="ovr")
        expected.append(
            {
                "value": value,
                "accuracy": sk.accuracy_score(y, x.argmax(1)),
                "auc": pytest.approx(auc, abs=1e-14),
                "confusion": sk.confusion_matrix(y, x.argmax(1)).tolist(),
                "confusion_classes": list("abcd"),
                "rows": len(own),
                "skipped": 30 - len(own),
            }
        )
    assert found["slices"] == sorted(expected, key=lambda entry: entry["accuracy"])
    assert pickle.loads(pickle.dumps(found)) == json.loads(json.dumps(found)) == found
    for entry in found["slices"]:  # its interval is widened for the three slices
        hits = np.arange(entry["rows"]) < round(entry["accuracy"] * entry["rows"])
        low, high = stats.ttest_1samp(hits * 1.0, 0).confidence_interval(1 - 0.05 / 3)
        shown = re.findall(
            rf"{entry['accuracy']:.4f}<small>([\d.]+) to ([\d.]+)", found._repr_html_()
        )
        assert float(shown[0][0]) <= low + 1e-4 < high - 1e-4 <= float(shown[0][1]) < high + 0.1


@pytest.mark.parametrize("zipmap", [True, False])
def test_a_scikit_learn_export_is_scored_by_its_own_classes(df, zipmap):
    labels = 10 - 3 * LABELS
    fitted = LogisticRegression().fit(X, labels)
    export = to_onnx(fitted, X[:1], options={"zipmap": zipmap})
    rows = df.withColumn("y", 10 - 3 * F.col("label"))
    metrics = ["accuracy", "auc", "cross_entropy"]
    found = evaluate(rows, export, label="y", inputs="a.list", metrics=metrics)
    probabilities = fitted.predict_proba(X)
    auc, loss = (
        sk.roc_auc_score(labels, probabilities, multi_class="ovr"),
        sk.log_loss(labels, probabilities),
    )
    assert [found[name] for name in metrics] == pytest.approx([fitted.score(X, labels), auc, loss])


def test_texts_by_their_models_task(spark, tmp_path):
    first, second = models.sentences(40), models.sentences(40, seed=1)
    tags = ("O", "B-X", "I-X", "B-Y", "I-Y")
    words = [text.split() for text in first]
    true = [[tags[int(word[1:]) % 5] for word in row] for row in words]
    rows = list(zip(first, second, map(float, LABELS), words, true, strict=False))
    schema = "a string, b string, score double, words array<string>, tags array<string>"
    write_table(spark.createDataFrame(rows, schema), tmp_path / "t")
    texts, kept = read_table(spark, tmp_path / "t"), models.LIMIT - 1

    pair = {"text": "a", "text_pair": "b"}
    a, b = (
        np.array([models.TABLE[models.ids(t)].mean(0) for t in side]) for side in (first, second)
    )
    cosines = np.vecdot(a, b) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    assert evaluate(texts, models.text("embed"), label="score", inputs=pair) == {
        "spearman": pytest.approx(stats.spearmanr(cosines, LABELS[:40]).statistic),
        "rows": 40,
        "skipped": 0,
        "cut": sum(
            max(len(x.split()), len(y.split())) > kept for x, y in zip(first, second, strict=True)
        ),
    }

    tagger = models.text("tokens")
    replace(Card.of(tagger), classes=tags).write(tagger)
    predicted = [[tags[models.TABLE[int(word[1:]) + 2].argmax()] for word in row] for row in words]
    assert any(len(row) > kept for row in words)  # Those are read in windows, and so are not cut.
    assert evaluate(texts, tagger, label="tags", inputs="words") == {
        "entity_f1": pytest.approx(seqeval.f1_score(true, predicted)),
        "rows": 40,
        "skipped": 0,
        "cut": 0,
    }

    other = models.text("tokens")
    replace(Card.of(tagger), classes=tags).write(other)
    table = models.TABLE.copy()
    table[2:6] = table[6:10]
    other.graph.initializer[0].CopyFrom(numpy_helper.from_array(table, "table"))
    changed = [[tags[table[int(word[1:]) + 2].argmax()] for word in row] for row in words]
    comparison = compare(texts, tagger, other, inputs="a")
    agreement = comparison.report["metrics"]["agreement"]
    assert agreement["candidate"] == pytest.approx(seqeval.f1_score(predicted, changed))
    assert re.search(r"Candidate</b> (w\d+ )+\(\w+\)", comparison._repr_html_())


def test_masks_through_a_preprocessing_graph_with_a_corrupt_photo(spark, tmp_path):
    masks = [pixels[..., 1] > 100 for pixels in PIXELS[:20]]
    rows = [(Image.from_array(p), Mask(m)) for p, m in zip(PIXELS, masks, strict=False)]
    rows[3] = (Image(rows[3][0].data[:40]), rows[3][1])
    write_table(spark.createDataFrame(rows, ["photo", "mask"]), tmp_path / "t")
    pre = model("(uint8[N,H,W,3] photo) => (float[N,H,W,3] x) { x = Cast<to = 1>(photo) }")
    bright = model("""(float[N,H,W,3] x) => (float[N,H,W] y) <float t = {200.5}>
        { top = ReduceMax<axes = [3], keepdims = 0>(x) y = Sub(top, t) }""")
    options = {"label": "mask", "metrics": "miou", "pre": pre}
    with pytest.raises(UserError, match="40 bytes"):
        evaluate(read_table(spark, tmp_path / "t"), bright, **options)
    found = evaluate(read_table(spark, tmp_path / "t"), bright, **options, errors="null")
    good = [i for i in range(20) if i != 3]
    true = np.concatenate([masks[i].ravel() for i in good])
    predicted = np.concatenate([PIXELS[i].max(2).ravel() > 200 for i in good])
    miou = pytest.approx(sk.jaccard_score(true, predicted, average="macro"))
    assert found == {"miou": miou, "rows": 19, "skipped": 0, "errors": 1}


def test_a_masks_file_gives_its_own_numbers_whatever_colours_it_shows(spark, tmp_path):
    rng = np.random.default_rng(0)
    scores, masks = rng.normal(size=(5, 3, 4, 6)).astype("f4"), rng.integers(0, 3, (5, 4, 6), "u1")
    masks[:, 0] = 255
    pictures = [PIL.fromarray(mask) for mask in masks]
    pictures[0].putpalette(rng.integers(0, 256, 768).tolist())
    pictures[1].putpalette(np.arange(256)[::-1].repeat(3).tolist())  # greys, but not the indices
    pictures[2], pictures[3] = PIL.fromarray(masks[2].astype("u2")), pictures[3].convert("RGB")
    rows = []
    for cell, picture in zip(scores, pictures, strict=True):
        picture.save(file := io.BytesIO(), "PNG")
        rows.append((view(cell), Image(file.getvalue())))
    rows[4] = (rows[4][0], Image(rows[4][1].data[:40]))
    write_table(spark.createDataFrame(rows, ["x", "mask"]), tmp_path / "t")
    same = model("(float[N,3,4,6] x) => (float[N,3,4,6] y) { y = Identity(x) }")
    options = {"label": "mask", "metrics": Metric("miou", ignore=255), "errors": "null"}
    found = evaluate(read_table(spark, tmp_path / "t"), same, **options)
    true, predicted = masks[:4, 1:].ravel(), scores[:4, :, 1:].argmax(1).ravel()
    miou = pytest.approx(sk.jaccard_score(true, predicted, average="macro"))
    assert found == {"miou": miou, "rows": 4, "skipped": 0, "errors": 1}
    first = sk.confusion_matrix(true[:18], predicted[:18])
    right, worst = np.trace(first), (first - np.diag(np.diag(first))).max()
    assert f"{right} of 18 right, {worst} " in found._repr_html_()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda df: evaluate(df, SAME, label="id", metrics=losses.kl), "kl from .* column 'id'"),
        (lambda df: evaluate(df, SAME, label="label", metrics=["acuracy"]), "mean 'accuracy'"),
        (lambda df: evaluate(df, SAME, label="label", provider="Nope"), "CPUExecutionProvider"),
        (
            lambda df: evaluate(df, SAME, label="id", inputs="image"),
            r"uint8 \[\d, 3, 3\].*\[N, 4\]",
        ),
        (lambda df: evaluate(df.where("id = 7"), SAME, label="label"), "no rows"),
        (lambda df: evaluate(df, SAME), "accuracy needs labels"),
        (lambda df: evaluate(df, SAME, label="id"), "label is 4, expected 0 to 3"),
        (lambda df: evaluate(df, SAME, label="label", by="x"), "cannot name slices"),
        (lambda df: evaluate(df, SAME, label="label", metrics="map"), "needs annotations"),
        (lambda df: evaluate(df, SAME, metrics="cosine"), "Use compare"),
        (lambda df: evaluate(df.where("label = 1"), SAME, label="label", metrics="auc"), "two"),
        (
            lambda df: evaluate(
                df.withColumn("n", F.explode(F.array_repeat("id", 12))).withColumn("n", F.rand(0)),
                SAME,
                label="label",
                by="n",
            ),
            "more than 1,000 different values",
        ),
    ],
)
def test_mistakes_are_named(df, attempt, message):
    with pytest.raises(UserError, match=message):
        attempt(df)
