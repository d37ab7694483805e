"""MLflow models, as MLflow itself runs them: in `load_model`, in its server and in `spark_udf`."""

import base64
import io
import json
import subprocess
import sys
import uuid
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import pytest
from scipy.special import expit, softmax

import ndspark as nd
from ndspark.ml import graph
from ndspark.ml.graph.model import weights
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.mlflow_origin import import_mlflow
from ndspark.ml.hub.pixels import ImagePrep
from tests.ml.feeding import models
from tests.servers import ROOT

CLASSES = ("entailment", "neutral", "contradiction", "fourth", "fifth")
TAGS = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")
TEXTS = [text for text in models.sentences(12) if text]
X = np.random.default_rng(0).normal(size=(4, 2, 3))

pytestmark = pytest.mark.filterwarnings("ignore:Texts cut")


def text_model(task, output, classes=None, **fields):
    """Return `models.text` with only this output, under the name that the task needs."""
    model = models.text(None)
    (other,) = [value for value in model.graph.output if value.name != output]
    model.graph.output.remove(other)
    name = "embedding" if task == "embed" else "logits"
    model = graph.rename(model, {other.name: "unused", output: name})
    replace(Card.of(models.text(task)), classes=classes, **fields).write(model)
    return model


def classifier(**fields):
    return text_model("classify", "embedding", CLASSES, **fields)


def means(texts):
    return np.array([models.TABLE[models.ids(text)].mean(axis=0) for text in texts])


def detector():
    """Its one box has the photo's brightness as its score."""
    model = models.parsed(
        """(float[N,3,4,4] pixel_values)
            => (float[N,1,4] boxes, float[N,1] scores, int64[N,1] labels) {
            mean = ReduceMean<axes = [1,2,3]>(pixel_values) scores = Squeeze(mean, last)
            column = Unsqueeze(scores, two) boxes = Mul(column, corners)
            labels = Cast<to = 7>(scores) }""",
        last=[2, 3],
        two=[2],
        corners=np.float32([0, 0, 1, 1]),
    )
    Card("detect", ("cat",), image=ImagePrep("exact", (4, 4))).write(model)
    return model


def photo(brightness):
    file = io.BytesIO()
    PIL.Image.new("RGB", (10, 20), (brightness,) * 3).save(file, "PNG")
    return file.getvalue()


def arrays():
    return models.parsed(
        "(float[N,2,3] x, float[N,1] shift) => (float[N,2,3] y) "
        "{ column = Unsqueeze(shift, two) y = Add(x, column) }",
        two=[2],
    )


@pytest.fixture
def saved(tmp_path):
    def save(model, name="model"):
        return nd.save(model, tmp_path / name, format="mlflow")

    return save


@pytest.fixture
def served(saved):
    return lambda model, name="model": import_mlflow().pyfunc.load_model(saved(model, name))


def test_a_classifier_takes_texts_or_pairs_and_gives_answers(served):
    model = served(classifier())
    assert model.metadata.get_input_schema().required_input_names() == ["text"]
    found = model.predict(pd.DataFrame({"text": [*TEXTS, None]}, index=range(5, len(TEXTS) + 6)))
    assert list(found) == ["prediction", "confidence", "logits", "error"]
    assert found.index[0] == 5 and found.iloc[-1, :3].isna().all()
    assert found["error"].isna().tolist() == [True] * len(TEXTS) + [False]
    shares = softmax(means(TEXTS), axis=1)
    assert found["prediction"][:-1].tolist() == [CLASSES[best] for best in shares.argmax(axis=1)]
    np.testing.assert_allclose(found["confidence"][:-1], shares.max(axis=1), atol=1e-6)

    # MLflow makes one row of a dict of lists.
    pairs = model.predict({"text": ["w1", "w2"], "text_pair": ["w3", "w4"]})
    expected = models.TABLE[[[1, 3, 1, 5], [1, 4, 1, 6]]].mean(axis=1)
    np.testing.assert_allclose(np.stack(pairs["logits"]), expected, atol=1e-6)
    assert model.predict(pd.DataFrame({"text": []}, dtype=object)).empty


def test_the_options_that_apply_to_a_model_are_its_params(served):
    def names(model):
        return [spec.name for spec in model.metadata.get_params_schema().params]

    data = pd.DataFrame({"text": TEXTS})
    embedder = served(text_model("embed", "embedding"), "embedder")
    assert names(embedder) == ["errors", "prefix", "long_texts"]
    found = embedder.predict(data, params={"prefix": "w9 "})["embedding"]
    np.testing.assert_allclose(np.stack(found), means([f"w9 {text}" for text in TEXTS]), atol=1e-6)
    with pytest.raises(nd.UserError, match="chunks do not fit"):
        embedder.predict(data, params={"long_texts": "chunks"})

    several = served(classifier(problem="multi_label"), "several")
    found = several.predict(data, params={"threshold": 0.6})["prediction"]
    assert list(map(set, found)) == [
        set(np.compress(expit(m) > 0.6, CLASSES)) for m in means(TEXTS)
    ]

    options = {"candidate_labels": ["w1", "w2", "w3"], "template": "w5 {}"}
    found = served(classifier(), "entailment").predict(data, params=options)
    expected = nd.load(classifier(), **options)(data)
    pd.testing.assert_frame_equal(found[["prediction", "confidence"]], expected.iloc[:, -2:])


def test_the_server_takes_photos_as_bytes_and_never_as_paths(served, tmp_path):
    from mlflow.pyfunc import scoring_server

    model = served(detector())
    photos = [base64.b64encode(data).decode() for data in (photo(204), photo(51), b"no photo")]
    request = {
        "dataframe_split": {"columns": ["image"], "data": [[data] for data in photos]},
        "params": {"errors": "null"},
    }
    schema = model.metadata.get_input_schema()
    reply = scoring_server.invocations(json.dumps(request), "application/json", model, schema)
    bright, dark, bad = json.loads(reply.response)["predictions"]
    (found,) = bright["objects"]
    assert found["box"] == pytest.approx({"xmin": 0, "ymin": 0, "xmax": 8, "ymax": 16})
    assert (found["category"], found["score"]) == ("cat", pytest.approx(0.8))
    assert dark["objects"] == [] and dark["error"] is None and bad["error"]
    request = {"inputs": {"image": [base64.b64encode(photo(204)).decode()]}}
    reply = scoring_server.invocations(json.dumps(request), "application/json", model, schema)
    assert json.loads(reply.response)["predictions"][0]["objects"] == [found]

    (tmp_path / "private.png").write_bytes(photo(204))
    with pytest.raises(nd.UserError, match="bytes of a photo"):
        model.predict(pd.DataFrame({"image": [str(tmp_path / "private.png")]}))


def test_arrays_come_as_lists_or_as_numpy_arrays(served):
    model = served(arrays())
    for cells in (X.tolist(), list(X.astype(np.float32))):
        found = model.predict(pd.DataFrame({"x": cells, "shift": np.arange(4.0)}))
        np.testing.assert_allclose(np.stack(found["y"]), X + np.arange(4)[:, None, None], atol=1e-6)


def test_spark_udf_with_its_default_type(spark, saved):
    texts = [TEXTS[0], None, TEXTS[1]]
    photos = [photo(204), None, photo(51)]
    rows = list(zip(texts, photos, X[:3].tolist(), [1.0, 2.0, 3.0], strict=True))
    df = spark.createDataFrame(rows, "text string, image binary, x array<array<double>>, s double")

    def score(model, *columns):
        """Each function has a query of its own, so that one worker serves them all."""
        udf = import_mlflow().pyfunc.spark_udf(spark, saved(model, uuid.uuid4().hex))
        return [result for (result,) in df.coalesce(1).select(udf(*columns)).collect()]

    scores = means(TEXTS[:2])
    first, null, last = score(classifier(), "text")
    assert [first.prediction, last.prediction] == [CLASSES[row.argmax()] for row in scores]
    assert first.error is None and null == (None, None, None, "an input is null.")

    first, null, last = score(text_model("embed", "embedding"), "text")
    np.testing.assert_allclose([first.embedding, last.embedding], scores, atol=1e-6)
    assert null.embedding is None

    tagger = text_model("tokens", "logits", TAGS)
    first, null, _ = score(tagger, "text")
    entities = nd.load(tagger)(TEXTS[0])["entities"][0]
    assert entities and [entity.asDict() for entity in first.entities] == entities
    assert null.entities == []

    bright, null, dark = score(detector(), "image")
    assert bright.objects[0].box.ymax == pytest.approx(16) and dark.objects == null.objects == []
    np.testing.assert_allclose(score(arrays(), "x", "s")[2].y, X[2] + 3, atol=1e-6)


def test_the_folder_has_no_pickle_and_its_wheel_installs(saved, tmp_path):
    folder = Path(saved(classifier()))
    (wheel,) = folder.glob("wheels/*")
    assert {path.name for path in folder.iterdir()} == {
        *("MLmodel", "model.onnx", "ndspark.json", "wheels"),
        *("requirements.txt", "conda.yaml", "python_env.yaml"),
    }
    requirements = (folder / "requirements.txt").read_text().splitlines()
    pins = [f"{name}=={version(name)}" for name in ("mlflow-skinny", "onnxruntime", "tokenizers")]
    assert set(requirements) >= {f"wheels/{wheel.name}", *pins}
    assert not any(line.startswith(("torch", "transformers")) for line in requirements)

    target = tmp_path / "installed"
    install = ["pip", "install", "--quiet", "--offline", "--no-cache", "--no-deps"]
    where = ["--python", sys.executable, "--target", target]
    subprocess.run([ROOT / ".venv/bin/uv", *install, *where, wheel], check=True)
    loader = import_mlflow().models.Model.load(folder).flavors["python_function"]["loader_module"]
    assert loader == "ndspark.ml.publishing.pyfunc"  # Saved models name it, so it must not move.
    installed = target / "ndspark/ml/publishing/pyfunc.py"
    assert installed.read_bytes() == (ROOT / "ml/publishing/pyfunc.py").read_bytes()


def test_a_model_too_large_for_one_file(mlflow, monkeypatch):
    monkeypatch.setattr(weights, "ONE_FILE_BYTES", 0)
    matrix = np.random.default_rng(0).normal(size=(3, 200)).astype(np.float32)
    model = models.parsed("(float[N,3] x) => (float[N,200] y) { y = MatMul(x, w) }", w=matrix)
    uri = nd.save(model, "models:/large")
    assert Path(mlflow.artifacts.download_artifacts(uri), "model.onnx.data").exists()
    data = pd.DataFrame({"x": X[:, 0].tolist()})
    for found in (mlflow.pyfunc.load_model(uri).predict(data), nd.load(uri)(data)):
        np.testing.assert_allclose(np.stack(found["y"]), X[:, 0] @ matrix, atol=1e-5)


def test_a_model_that_no_signature_describes_is_refused(saved, tmp_path):
    model = models.parsed("(float[] x) => (float[] y) { y = Neg(x) }")
    with pytest.raises(nd.UserError, match=r"its input 'x' is .* known number of axes"):
        saved(model)
    assert not list(tmp_path.iterdir())
