"""predict and evaluate on Spark, over tables read from files."""

from decimal import Decimal

import numpy as np
import onnx
import pytest
from pyspark.sql import functions as F
from scipy.special import softmax
from sklearn import metrics as sk

from ml import losses
from ml.graph import weights
from ml.graph.binding import Port
from ml.inference import evaluate, predict
from spark_ext import Image, UserError, read_table, view, write_table

RNG = np.random.default_rng(0)
X = (RNG.integers(-8, 8, (90, 4)) / 4).astype(np.float32)  # with ties
LABELS = np.where(RNG.random(90) < 0.5, X.argmax(1), RNG.integers(0, 4, 90))
PIXELS = [RNG.integers(0, 256, (2 + i % 3, 3, 3), np.uint8) for i in range(90)]
NULL = 7


def model(text):
    head = '<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 3]> g '
    return onnx.parser.parse_model(head + text)


SAME = model("(float[N,4] x) => (float[N,4] y) { y = Identity(x) }")


@pytest.fixture(scope="module")
def df(spark, tmp_path_factory):
    rows = [
        (
            i,
            None if i == NULL else view(X[i]),
            X[i].tolist(),
            Image.from_array(PIXELS[i]),
            int(LABELS[i]),
            Decimal(i) / 2,
            "abcd"[LABELS[i]],
        )
        for i in range(len(X))
    ]
    path = tmp_path_factory.mktemp("inference") / "table"
    names = ["id", "x", "a.list", "image", "label", "price", "word"]
    write_table(spark.createDataFrame(rows, names), path)
    return read_table(spark, path)


def test_predict_takes_every_kind_of_column_and_output(df):
    mixed = model("""
        (float[3,4] u, float[3,4] v, float[3,1] k, float[3,1] p) => (float[3,4] y, int64[3] best)
        { y = Sum(u, v, k, p)  best = ArgMax<axis = 1, keepdims = 0>(y) }""")
    detector = model("""(uint8[N,H,W,3] image) => (int64[K,4] found) <float t = {235}>
        { f = Cast<to = 1>(image) m = Greater(f, t) i = NonZero(m) found = Transpose(i) }""")
    tabular = model("""
        (string[N] word, float[N,4] v) => (string[N] echo, seq(map(int64, float)) odds)
        { echo = Identity(word) odds = ai.onnx.ml.ZipMap<classlabels_int64s = [5,6,7,8]>(v) }""")
    whole = model("(float[4] x) => (float[4] y, float[4] unused) { y = Neg(x) unused = Abs(x) }")
    scored = predict(df, mixed, inputs={"u": "x", "v": "a.list", "k": "id", "p": "price"})
    scored = predict(predict(scored, detector), tabular, inputs={"v": "x"}, batch_size=5)
    scored = predict(scored, whole, inputs="y", outputs={"y": "minus.y"})
    assert scored.columns == [*df.columns, "y", "best", "found", "echo", "odds", "minus.y"]
    rows = sorted(scored.collect(), key=lambda row: row.id)
    assert len(rows) == len(X)
    assert {0, 1, 2} <= {len(row.found) for row in rows}
    for i, row in enumerate(rows):
        np.testing.assert_array_equal(row.found, np.argwhere(PIXELS[i][None] > 235), strict=True)
        if i == NULL:
            assert (row.y, row.best, row.odds, row["minus.y"]) == (None,) * 4
            continue
        np.testing.assert_array_equal([row.y, -row["minus.y"]], [2 * X[i] + 1.5 * i] * 2)
        assert (row.best, row.echo) == (X[i].argmax(), row.word)
        assert row.odds == dict(zip([5, 6, 7, 8], X[i], strict=True))


def test_a_model_past_the_limit_reaches_the_executors(df, monkeypatch):
    monkeypatch.setattr(weights, "ONE_FILE_BYTES", 1000)
    monkeypatch.setattr("ml.scoring.scorer.ONE_FILE_BYTES", 1000)
    w = RNG.integers(-3, 3, (4, 200)).astype(np.float32)
    wide = model("(float[N,4] x) => (float[N,200] y) { y = MatMul(x, w) }")
    wide.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    only_null, first = predict(df.where(F.col("id").isin(NULL, 80)), wide).orderBy("id").collect()
    assert only_null.y is None
    np.testing.assert_array_equal(first.y, X[80] @ w)


def test_a_worker_opens_one_session_on_its_tasks_cores(df):
    def sessions(batches):
        import pyarrow as pa

        from ml.scoring import scorer as module

        list(batches)
        scorer({"x": X})
        opened = module._session.cache_info().misses
        scorer({"x": X})
        session = module._session(scorer.shipments, 1, ())
        threads = session.get_session_options().intra_op_num_threads
        again = module._session.cache_info().misses - opened
        yield pa.record_batch({"threads": [threads], "again": [again]})

    from ml.scoring.scorer import Model

    prepared = Model(SAME)
    scorer = prepared.send(df.sparkSession, prepared.plan({"x": "x"}, ["y"], None), None)
    found = df.select("id").mapInArrow(sessions, "threads long, again long").collect()
    assert {tuple(row) for row in found} == {(1, 0)}


def test_evaluate_agrees_with_scikit_learn_however_it_is_partitioned(df):
    def miss(prediction, label):
        return np.sum(abs(prediction[:, 0] - label))

    graph = losses.graph_for("cross_entropy", Port("y", np.dtype("float32"), ("N", 4)))
    asked = ["accuracy", "top2", "f1", "auc", "cross_entropy", miss, graph]
    found = evaluate(df, SAME, label="label", metrics=asked)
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
    assert evaluate(df.repartition(5), SAME, label="label", metrics=asked, batch_size=3) == found
    attached = losses.attach(SAME, "cross_entropy")
    again = evaluate(df, attached, label="label", inputs="x", metrics=["loss"])
    assert again["loss"] == found["loss"]


def test_evaluate_probabilities_against_labels_that_are_doubles(df):
    soft = model("(float[N,4] x) => (float[N,4] y) { p = Softmax(x) y = Identity(p) }")
    rows = df.withColumn("label", F.col("label") * 1.0)
    asked = {"named": "cross_entropy", "given": losses.cross_entropy}
    found = evaluate(rows, soft, label="label", inputs="a.list", metrics=asked)
    assert found["named"] == found["given"]
    assert found["named"] == pytest.approx(sk.log_loss(LABELS, softmax(X, 1)), rel=1e-6)


def test_evaluate_a_single_score(df):
    top = model("""(float[N,4] x) => (float[N,1] y, float[N,4] other)
        { y = ReduceMean<axes = [1]>(x) other = Neg(x) }""")
    rows = df.withColumn("odd", F.col("label") % 2 == 1)
    asked = ["auc", "f1", "squared"]
    found = evaluate(rows, top, label="odd", inputs="a.list", output="y", metrics=asked)
    y, score = LABELS % 2, X.mean(1)
    expected = sk.roc_auc_score(y, score), sk.f1_score(y, score > 0), np.mean((y - score) ** 2)
    np.testing.assert_allclose([found[name] for name in asked], expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda df: predict(df, SAME, outputs={"y": "ID"}), "already a column 'ID'"),
        (lambda df: predict(X, SAME), "found numpy.ndarray"),
        (lambda df: predict(df, SAME, inputs=["x"]), "or one column"),
        (lambda df: evaluate(df, SAME, label="id", metrics=losses.kl), "kl from .* column 'id'"),
        (lambda df: predict(df, SAME, outputs=["z"]), "no model output named 'z'"),
        (lambda df: predict(df.select(F.struct("id").alias("x")), SAME), "struct<id:bigint>"),
        (lambda df: evaluate(df, SAME, label="label", metrics=["acuracy"]), "mean 'accuracy'"),
        (lambda df: evaluate(df, SAME, label="label", provider="Nope"), "CPUExecutionProvider"),
        (
            lambda df: evaluate(df, SAME, label="id", inputs="image"),
            r"uint8 \[\d, 3, 3\].*\[N, 4\]",
        ),
        (lambda df: evaluate(df.where("id = 7"), SAME, label="label"), "no rows"),
    ],
)
def test_mistakes_are_named(df, attempt, message):
    with pytest.raises(UserError, match=message):
        attempt(df)
