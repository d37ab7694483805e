"""predict on texts and photos in a table: from Python, in SQL, in a Pipeline and on a stream."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.feature import SQLTransformer
from pyspark.sql import functions as F

from ndspark.ml.inference import OnnxModel, predict, register_model
from ndspark.ml.scoring import peeking
from ndspark.spark_ext import Image, UserError, read_table, view, write_table
from ndspark.spark_ext.errors import explain_spark_errors
from tests.ml.feeding import models
from tests.ml.feeding.models import TABLE, ids, parsed

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Texts cut:UserWarning")
ROWS, NULL, CORRUPT = 50, 4, (1, 30, 31)
TEXTS, OTHERS = models.sentences(ROWS), models.sentences(ROWS, seed=1)
MEANS = np.array([TABLE[ids(text)].mean(0) for text in TEXTS])
X = np.random.default_rng(0).normal(size=(ROWS, 2)).astype(np.float32)
NEGATE = parsed("(float[N,2] x) => (float[N,2] y) { y = Neg(x) }")
DOUBLE = parsed("(float[N,2] x) => (float[N,2] y) { y = Add(x, x) }")
FROZEN = Path(__file__).parents[2] / "frozen" / "onnx_model_v1"


def photo(i):
    whole = Image.from_array(np.full((3 + i % 4, 5 + i % 3, 3), 5 * i, np.uint8))
    return Image(whole.data[:40]) if i in CORRUPT else whole


def box(i):
    return [np.array([5 + i % 3, 3 + i % 4] * 2) * 5 * i / 255]


@pytest.fixture(scope="module")
def path(spark, tmp_path_factory):
    rows = [
        (i, None if i == NULL else TEXTS[i], OTHERS[i], None if i == NULL else photo(i), view(X[i]))
        for i in range(ROWS)
    ]
    path = tmp_path_factory.mktemp("raw") / "table"
    write_table(spark.createDataFrame(rows, ["id", "sentence", "other", "photo", "x"]), path)
    return path


@pytest.fixture
def df(spark, path):
    return read_table(spark, path)


def by_id(df):
    return sorted(df.collect(), key=lambda row: row.id)


def test_texts_and_their_pairs(df):
    outputs = ["embedding", "logits", "cut"]
    scored = predict(df, models.text("embed"), inputs="sentence", outputs=outputs)
    scored = predict(
        scored, models.text("embed"), inputs={"text": "sentence", "text_pair": "other"}
    )
    for row in by_id(scored.drop("photo")):
        if row.id == NULL:
            assert (row.embedding, row.logits, row.cut, row.score) == (None,) * 4
            continue
        np.testing.assert_array_equal(row.logits, TABLE[ids(row.sentence)])
        np.testing.assert_allclose(row.embedding, MEANS[row.id], atol=1e-6)
        a, b = MEANS[row.id], TABLE[ids(row.other)].mean(0)
        assert row.score == pytest.approx(a @ b / np.linalg.norm(a) / np.linalg.norm(b), abs=1e-6)
        assert row.cut == (len(row.sentence.split()) >= models.LIMIT)


def test_a_corrupt_photo_ends_the_job_or_only_its_row(df):
    rows = by_id(predict(df, models.detector(), inputs="photo", errors="null"))
    assert [row.id for row in rows if row.error] == list(CORRUPT)
    for row in rows:
        if row.id in (NULL, *CORRUPT):
            assert row.boxes is None
            assert row.id == NULL or "corrupt" in row.error
        else:
            np.testing.assert_allclose(row.boxes, box(row.id), atol=1e-5)
    lazy = predict(df, models.detector(), inputs="photo")
    assert len(lazy.where(F.col("id") == 0).collect()) == 1
    with pytest.raises(UserError, match="corrupt"), explain_spark_errors():
        lazy.collect()


def test_a_row_that_the_model_fails_on_gets_the_reason(df):
    lookup = parsed("(int64[N] id) => (float[N,5] y) { y = Gather(table, id) }", table=TABLE)
    for row in by_id(predict(df.select("id").where("id < 26"), lookup, errors="null")):
        if row.id < len(TABLE):
            assert (row.y.tolist(), row.error) == (TABLE[row.id].tolist(), None)
        else:
            assert (row.y, "out of data bounds" in row.error) == (None, True)
    with pytest.warns(UserWarning, match="each of the first rows failed: column 'sentence'"):
        predict(df, lookup, inputs="sentence", errors="null")
    with pytest.raises(UserError, match="CPUExecutionProvider"):
        predict(df, lookup, errors="null", provider="Nope")


def test_only_one_large_row_comes_to_the_driver(df, monkeypatch):
    assert len(peeking.first_rows(df, ["x", "photo"], 8)[0][0]) == 8
    monkeypatch.setattr(peeking, "_LARGE_ROW_BYTES", 50)
    assert len(peeking.first_rows(df, ["x", "photo"], 8)[0][0]) == 1


def test_the_driver_says_that_rows_leak(df):
    centred = parsed("""(float[N,2] x) => (float[N,2] y)
        { m = ReduceMean<axes = [0]>(x) y = Add(x, m) }""")
    with pytest.warns(UserWarning, match="each row runs alone"):
        scored = predict(df.select("id", "x"), centred, pre=NEGATE)
    np.testing.assert_array_equal([row.y for row in by_id(scored)], -2 * X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"errors": "skip"}, "expected 'raise' or 'null'"),
        ({"errors": "null", "outputs": {"y": "Error"}}, "already a column 'Error'"),
        ({"outputs": "cut"}, "no model output named 'cut'"),
        ({"batch_size": 0}, "1 or more"),
    ],
)
def test_mistakes_are_named(df, options, message):
    with pytest.raises(UserError, match=message):
        predict(df, NEGATE, **options)


def test_a_model_is_a_function_in_sql(spark, df):
    df.createOrReplaceTempView("raw_rows")
    weighted = parsed("(float[N,2] x, float[N,1] k) => (float[N,2] y) { y = Mul(x, k) }")
    register_model(spark, "embed", models.text("embed"), outputs="embedding")
    register_model(spark, "alike", models.text("embed"), inputs=["text", "text_pair"])
    register_model(spark, "find", models.detector(), errors="null")
    register_model(spark, "weighted", weighted, inputs=["k", "x"])
    query = """SELECT id, embed(sentence) v, alike(other, other) s, find(photo) f,
        weighted(1.5, x) w FROM raw_rows WHERE id <> 4"""
    for row in by_id(spark.sql(query)):
        np.testing.assert_allclose(row.v, MEANS[row.id], atol=1e-6)
        np.testing.assert_array_equal(row.w, 1.5 * X[row.id])
        assert row.s == pytest.approx(1)
        assert (row.f.error is not None) == (row.id in CORRUPT)
        assert row.f.error or np.allclose(row.f.boxes, box(row.id), atol=1e-5)
    with (
        pytest.raises(UserError, match=r"embed takes \(text\), but was given 2"),
        explain_spark_errors(),
    ):
        spark.sql("SELECT embed(sentence, other) FROM raw_rows").collect()


def test_a_pipeline_saves_and_loads_with_its_models(df, tmp_path, monkeypatch):
    monkeypatch.setattr("ndspark.ml.scoring.transformer._PIECE_BYTES", 8)
    onnx.save(NEGATE, tmp_path / "model.onnx")
    stage = OnnxModel(model=tmp_path / "model.onnx", pre=DOUBLE, inputs="x", outputs={"y": "z"})
    stages = [stage, SQLTransformer(statement="SELECT id, z FROM __THIS__")]
    Pipeline(stages=stages).fit(df).save(str(tmp_path / "saved"))
    (tmp_path / "model.onnx").unlink()
    loaded = PipelineModel.load(str(tmp_path / "saved"))
    assert loaded.stages[0].uid == stage.uid
    np.testing.assert_array_equal([row.z for row in by_id(loaded.transform(df))], -2 * X)


def test_a_stage_saved_in_version_1_loads_and_a_newer_one_is_refused(df, tmp_path):
    stage = OnnxModel.load(str(FROZEN))
    np.testing.assert_array_equal([row.z for row in by_id(stage.transform(df))], -X)
    (metadata,) = shutil.copytree(FROZEN, tmp_path / "newer").glob("metadata/*.txt")
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"ndsparkFormat": 3}))
    with pytest.raises(UserError, match="Upgrade"):
        OnnxModel.load(str(tmp_path / "newer"))


def test_inference_does_not_import_mllib():
    code = "import sys, ndspark.ml.inference; sys.exit('pyspark.ml' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_stream_is_scored_once_across_restarts(spark, df, tmp_path):
    rows, source, sink = df.select("id", "sentence"), tmp_path / "in", str(tmp_path / "out")
    stream = spark.readStream.schema(rows.schema)
    for part in ("id < 20", "id >= 20"):
        rows.where(part).write.mode("append").parquet(str(source))
        scored = predict(stream.parquet(str(source)), models.text("embed"), inputs="sentence")
        writer = scored.writeStream.option("checkpointLocation", str(tmp_path / "state"))
        writer.trigger(availableNow=True).start(sink).awaitTermination()
    found = by_id(read_table(spark, sink))
    assert [row.id for row in found] == list(range(ROWS))
    vectors = [row.embedding for row in found if row.id != NULL]
    np.testing.assert_allclose(vectors, np.delete(MEANS, NULL, 0), atol=1e-6)
