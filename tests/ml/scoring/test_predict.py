"""predict on Spark, over a table read from files."""

import numpy as np
import onnx
import pytest
from pyspark.sql import functions as F

from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.graph.model import weights
from ndspark.ml.inference import predict
from ndspark.ml.scoring.scorer import Model
from ndspark.spark_ext import UserError
from tests.ml.scoring.rows import NULL, PIXELS, RNG, SAME, X, model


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
    monkeypatch.setattr("ndspark.ml.scoring.scorer.ONE_FILE_BYTES", 1000)
    w = RNG.integers(-3, 3, (4, 200)).astype(np.float32)
    wide = model("(float[N,4] x) => (float[N,200] y) { y = MatMul(x, w) }")
    wide.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    only_null, first = predict(df.where(F.col("id").isin(NULL, 80)), wide).orderBy("id").collect()
    assert only_null.y is None
    np.testing.assert_array_equal(first.y, X[80] @ w)


def test_a_worker_opens_one_session_on_its_tasks_cores(df):
    def sessions(batches):
        import pyarrow as pa

        from ndspark.ml.scoring import executor

        list(batches)
        scorer.plan.run(scorer.session(), {"x": X})
        opened = executor._open_session.cache_info().misses
        scorer.plan.run(scorer.session(), {"x": X})
        session = executor._open_session(scorer.shipped_files, 1, None, False, False)
        threads = session.get_session_options().intra_op_num_threads
        again = executor._open_session.cache_info().misses - opened
        yield pa.record_batch({"threads": [threads], "again": [again]})

    scoring_model = Model(SAME)
    options = ScoringOptions()
    plan = scoring_model.make_plan(scoring_model.make_feeder(["x"], options), ["y"], options)
    scorer = scoring_model.send_to_executors(df.sparkSession, plan, options)
    found = df.select("id").mapInArrow(sessions, "threads long, again long").collect()
    assert {tuple(row) for row in found} == {(1, 0)}


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda df: predict(df, SAME, outputs={"y": "ID"}), "already a column 'ID'"),
        (lambda df: predict(X, SAME), "found numpy.ndarray"),
        (lambda df: predict(df, SAME, inputs=["x"]), "or one column"),
        (lambda df: predict(df, SAME, outputs=["z"]), "no model output named 'z'"),
        (lambda df: predict(df.select(F.struct("id").alias("x")), SAME), "struct<id:bigint>"),
    ],
)
def test_mistakes_are_named(df, attempt, message):
    with pytest.raises(UserError, match=message):
        attempt(df)
