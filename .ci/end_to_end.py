"""Use an installed ndspark as a user would, and check its results against NumPy.

Run it in an empty folder. It needs no extra. Beside Spark 3.5, it checks the parts that work
without Spark, and that the others are refused.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pyspark
import tiny_models
import tokenizers

import ndspark as nd
from ndspark.compress import compress
from ndspark.ml import losses
from ndspark.ml.data import Reader
from ndspark.ml.graph import merge, trace

# A frozen table names files on S3. They are not read, and a closed port stands in for the store.
os.environ.update(AWS_ENDPOINT_URL="http://127.0.0.1:1", AWS_EC2_METADATA_DISABLED="true")
os.environ.update(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy")
os.environ["NDSPARK_CACHE"] = os.path.abspath("cache")

ROOT = Path(__file__).parents[1]
FROZEN = ROOT / "tests" / "frozen"
rng = np.random.default_rng(0)
X = rng.normal(size=(200, 32)).astype("float32")
# The weight has rank 4, so it can be factorised with no loss.
WEIGHT = (rng.normal(size=(32, 4)) @ rng.normal(size=(4, 32))).astype("float32")
Y = X @ WEIGHT
MODEL = trace(lambda x: x @ WEIGHT, signature={"x": (np.float32, ["N", 32])}).to_onnx()


def run(model, **inputs):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)[0]


def check_frozen_tables_open():
    for name in ("v1_parquet", "v1_bare_parquet", "v1_delta"):
        [batch] = Reader(FROZEN / name, columns=["array", "point"])
        assert sorted(batch["array"].tolist()) == [[[0, 1.5]], [[1, 1.5]]]
        assert batch["point"].tolist() == [[7, 8, 9]] * 2


def check_compression_without_spark():
    small = compress(MODEL, keep=0.5, data=X).model
    assert small.ByteSize() < 0.7 * MODEL.ByteSize()
    np.testing.assert_allclose(run(small, x=X), Y, atol=0.01)


def check_a_loss():
    scored = losses.attach(MODEL, losses.squared)
    np.testing.assert_allclose(run(scored, x=X, label=Y + 2), 4, rtol=1e-4)


def check_an_old_operator_keeps_its_meaning():
    """Before opset 13, Hardmax treats its axis and all later ones as a single axis."""
    old = onnx.parser.parse_model(
        '<ir_version: 6, opset_import: ["": 11]> '
        "g (float[N, 4, 8] x) => (float[N, 4, 8] y) { y = Hardmax<axis = 1>(x) }"
    )
    flatten = trace(lambda y: y.reshape(-1, 32), signature={"y": (np.float32, ["N", 4, 8])})
    merged = merge(old, flatten.to_onnx())
    np.testing.assert_array_equal(run(merged, x=X.reshape(-1, 4, 8)), np.eye(32)[X.argmax(axis=1)])


def check_answers_without_spark(case):
    found = nd.load(case.model)(case.cells)
    check_answers(found.to_dict("records"), case)


def check_answers(rows, case):
    shares = np.exp(case.logits) / np.exp(case.logits).sum(axis=1, keepdims=True)
    best = [tiny_models.CLASSES[index] for index in shares.argmax(axis=1)]
    assert [row["prediction"] for row in rows] == best
    np.testing.assert_allclose([row["confidence"] for row in rows], shares.max(axis=1), atol=1e-5)


def check_entities():
    """The text is past the model's limit, and tokenizers 1 gives no offsets of its own."""
    text = "The  cats PLAYING! 東京 café " * 5
    (entities,) = nd.load(tiny_models.tagger(), outputs=["entities"])([text])["entities"]
    expected = [("cats", "PET", n * 27 + 5) for n in range(5)]
    expected += [("café", "PLACE", n * 27 + 22) for n in range(5)]
    found = [(entity["text"], entity["type"], entity["start"]) for entity in entities]
    assert found == sorted(expected, key=lambda entity: entity[2]), found


def check_the_guide_to_plain_onnxruntime(case):
    """The guide's first program must work on each version of tokenizers, and for an old card."""
    nd.save(case.model, "reviews.onnx", overwrite=True)
    guide = (ROOT / "docs" / "guides" / "serve-a-model.md").read_text()
    program = {}
    exec(guide.split("```python")[1].split("```")[0], program)
    np.testing.assert_allclose(program["run"](case.cells), case.logits, atol=1e-5)


def check_a_folder_for_sentence_transformers(case):
    embedder = tiny_models.as_embedder(case.model)
    folder = nd.save(embedder, "embedder", format="sentence-transformers", overwrite=True)
    found = nd.load(folder)(case.cells)["embedding"]
    np.testing.assert_allclose(np.stack(found), case.logits, atol=1e-5)


def check_old_spark_is_refused():
    np.save("x.npy", X)
    command = Path(sys.executable).with_name("ndspark")
    job = subprocess.run([command, "ingest", "x.npy", "t"], capture_output=True, text=True)
    assert job.returncode == 2 and "needs Spark 4.0 to 4.3" in job.stderr, job.stderr
    subprocess.run([command, "--help"], check=True, stdout=subprocess.DEVNULL)


def check_arrays(spark):
    """Write a table of arrays, load it, and score it from Python and from SQL."""
    from ndspark.ml.inference import register_model

    boxes = [nd.Box2d(0, 0, 2, 3)]
    rows = [(n, nd.view(x), int(Y[n].argmax()), boxes) for n, x in enumerate(X)]
    nd.write_table(spark.createDataFrame(rows, ["id", "x", "label", "boxes"]), "rows")
    batch = next(iter(Reader("rows", columns=["id", "x"])))
    np.testing.assert_array_equal(batch["x"], X[batch["id"]])

    df = nd.read_table(spark, "rows")
    register_model(spark, "model", MODEL)
    scored = nd.predict(df, MODEL).selectExpr("*", "model(x)").orderBy("id").collect()
    assert scored[0].boxes == boxes
    for column in (-1, -2):  # the result of the SQL function, and that of predict
        np.testing.assert_allclose([row[column] for row in scored], Y, atol=1e-4)
    assert nd.evaluate(df, MODEL, label="label")["accuracy"] == 1


def check_classifier(spark, case):
    """Score, evaluate and compress a model that takes raw texts or photos."""
    labels = case.logits.argmax(axis=1)
    labels[::4] = case.logits[::4].argmin(axis=1)  # so that the accuracy is 0.75
    rows = [(n, cell, int(labels[n])) for n, cell in enumerate(case.cells)]
    nd.write_table(spark.createDataFrame(rows, ["id", "raw", "label"]), case.name)
    df = nd.read_table(spark, case.name)

    def score(model):
        scored = nd.predict(df, model, inputs="raw").drop("raw").collect()
        return sorted(scored, key=lambda row: row.id)

    scored = score(case.model)
    np.testing.assert_allclose([row.logits for row in scored], case.logits, atol=1e-5)
    check_answers(scored, case)
    figures = nd.evaluate(df, case.model, inputs="raw", label="label")
    assert figures["accuracy"] == 0.75, figures
    assert figures.get("cut", 0) == case.rows_cut, figures

    small = compress(case.model, keep=0.5, data=df, inputs="raw", label="label").model
    assert tiny_models.count_weights(small) <= 0.5 * tiny_models.count_weights(case.model)
    np.testing.assert_allclose([row.logits for row in score(small)], case.logits, atol=1e-3)


check_frozen_tables_open()
check_compression_without_spark()
check_a_loss()
check_an_old_operator_keeps_its_meaning()
texts, photos = tiny_models.text_classifier(), tiny_models.photo_classifier()
check_answers_without_spark(texts)
check_answers_without_spark(photos)
check_entities()
check_the_guide_to_plain_onnxruntime(texts)
check_a_folder_for_sentence_transformers(texts)
if pyspark.__version__ < "4":
    check_old_spark_is_refused()
else:
    spark = nd.session("local[1]", {"spark.ui.enabled": False, "spark.sql.shuffle.partitions": 1})
    check_arrays(spark)
    check_classifier(spark, texts)
    check_classifier(spark, photos)
print(
    f"Passed on pyspark {pyspark.__version__}, tokenizers {tokenizers.__version__} "
    f"and Python {sys.version.split()[0]}"
)
