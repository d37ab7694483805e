"""Answers in a DataFrame, a stored table, SQL and a Pipeline, and the count of cut texts."""

import json
import time

import duckdb
import numpy as np
import pytest
from onnx.utils import Extractor

import ndspark as nd
from ndspark.ml.answering.outline import ModelOutline
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.pixels import ImagePrep
from ndspark.ml.inference import OnnxModel, register_model
from ndspark.ml.scoring.cut_texts import count_cut_texts
from tests.ml.feeding import models
from tests.ml.feeding.models import TABLE, ids, parsed

NAMES = tuple("abcde")
TEXTS = models.sentences(30)
MEANS = np.array([TABLE[ids(text)].mean(0) for text in TEXTS])
CUT = sum(len(text.split()) >= models.LIMIT for text in TEXTS)


def classifier(problem="single_label"):
    embedder = models.text("embed")
    model = Extractor(embedder).extract_model(["input_ids", "attention_mask"], ["embedding"])
    Card("classify", NAMES, Card.of(embedder).text, problem=problem).write(model)
    return model


@pytest.fixture
def df(spark):
    return spark.createDataFrame([(text,) for text in TEXTS], "text string")


def test_answers_are_added_and_cut_texts_are_counted_on_the_driver(df):
    scored = nd.predict(df, classifier())
    assert scored.dtypes[2:] == [("prediction", "string"), ("confidence", "double")]
    with pytest.warns(UserWarning) as caught:
        rows = scored.collect()
    assert [row.prediction for row in rows] == [NAMES[best] for best in MEANS.argmax(1)]
    messages = [str(one.message) for one in caught if one.category is UserWarning]
    assert messages == [f"Texts cut at the model's limit: {CUT}."]

    # Half of a union's tasks run no model, so the count comes once the stage has ended.
    with pytest.warns(UserWarning, match=f"limit: {CUT}") as caught:
        scored.select("prediction").union(df).collect()
        for _ in range(300):
            if not any(one.category is UserWarning for one in caught):
                time.sleep(0.1)


def test_chunks_and_a_jobs_count_of_cut_texts(spark):
    texts = [" ".join(TEXTS), None, "w3", "w1 " * (models.LIMIT - 1)]
    df = spark.createDataFrame([(text,) for text in texts], "text string").coalesce(1)
    long, null, short, _ = nd.predict(df, classifier(), long_texts="chunks").collect()
    assert (null.chunks, len(short.chunks), long.chunks[-1].end) == (
        None,
        1,
        len(texts[0].rstrip()),
    )
    for chunk in long.chunks + short.chunks:
        mean = TABLE[ids(chunk.text)].mean(0)
        np.testing.assert_allclose(chunk.embedding, mean, atol=1e-6)
        assert chunk.prediction == NAMES[mean.argmax()]
    assert all(chunk.text == texts[0][chunk.start : chunk.end] for chunk in long.chunks)

    feeder = ModelOutline(classifier()).make_feeder(["text"], ScoringOptions(prefix="w2 "))
    assert count_cut_texts(df, feeder) == 2  # The prefix takes the last text past the limit.


def test_exploded_chunks_still_name_their_model(spark, df, tmp_path):
    embedder = models.text("embed")
    nd.write_table(nd.predict(df, embedder, long_texts="chunks"), tmp_path / "windows")
    chunks = nd.read_table(spark, tmp_path / "windows").selectExpr("inline(chunks)")
    record = chunks.schema["embedding"].metadata["ndspark.prediction"]
    whole = nd.predict(df, embedder).schema["embedding"].metadata["ndspark.prediction"]
    assert record == {**whole, "options": {"long_texts": "chunks"}}


def test_sql_and_a_pipeline_give_answers_only_on_request(spark, df, tmp_path):
    model = classifier("multi_label")
    expected = [sorted(np.compress(row > np.log(0.6 / 0.4), NAMES)) for row in MEANS]
    register_model(spark, "topics", model, outputs="prediction", threshold=0.6)
    register_model(spark, "raw", model)
    assert df.selectExpr("raw(text)").schema[0].dataType == nd.NDArrayType()
    assert OnnxModel(model=model).transform(df).columns == ["text", "embedding"]

    OnnxModel(model=model, outputs=["prediction"], threshold=0.6).save(str(tmp_path / "new"))
    scored = OnnxModel.load(str(tmp_path / "new")).transform(df)
    with pytest.warns(UserWarning, match="Texts cut"):
        rows = scored.selectExpr("prediction", "topics(text) topics").collect()
    assert [sorted(row.prediction) for row in rows] == expected
    assert [sorted(row.topics) for row in rows] == expected

    OnnxModel(model=model).save(str(tmp_path / "plain"))
    (metadata,) = (json.loads(path.read_text()) for path in tmp_path.glob("plain/metadata/*.txt"))
    assert (metadata["ndsparkFormat"], metadata["paramMap"]) == (1, {"errors": "raise"})


def test_objects_are_annotations(spark, tmp_path):
    detector = parsed(
        """(float[N,3,4,4] pixel_values)
        => (float[N,1,4] boxes, float[N,1] scores, int64[N,1] labels)
        { mean = ReduceMean<axes = [1,2,3]>(pixel_values) scores = Flatten(mean)
          column = Unsqueeze(scores, last) boxes = Mul(column, corners)
          up = Ceil(scores) labels = Cast<to = 7>(up) }""",
        last=[2],
        corners=np.float32([0, 0, 0.5, 1]),
    )
    Card("detect", NAMES, image=ImagePrep("exact", (4, 4))).write(detector)
    photos = [nd.Image.from_array(np.full((10, 20, 3), grey, np.uint8)) for grey in (255, 51)]
    df = spark.createDataFrame(list(enumerate([*photos, None])), ["id", "image"]).coalesce(1)
    nd.write_table(nd.predict(df, detector, outputs="objects"), tmp_path / "found")

    found = nd.read_table(spark, tmp_path / "found")
    bright, dark, missing = found.orderBy("id").collect()
    assert (bright.objects, dark.objects) == ([(nd.Box2d(0, 0, 10, 10), 1, "b", 1)], [])
    assert missing.objects is None
    assert nd.evaluate(found, detector, label="objects")["map"] == pytest.approx(1)
    query = "SELECT objects[1].box.xmax, objects[1].category FROM read_parquet(?) WHERE id = 0"
    assert duckdb.execute(query, [f"{tmp_path}/found/*.parquet"]).fetchall() == [(10, "b")]
