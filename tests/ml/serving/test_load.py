"""`nd.load` gives what `predict` adds, for every form of argument and any spread of the work."""

import inspect
import io
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pandas as pd
import PIL.Image
import pytest

import ndspark as nd
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.pixels import ImagePrep
from ndspark.ml.serving.sessions import shrinking_parts
from tests.ml.feeding import models
from tests.ml.feeding.models import TABLE, parsed

pytestmark = pytest.mark.filterwarnings("ignore:Texts cut")

TEXTS = ["w1 w2", "w3", "w4 w5 w6"]


def embedded(texts):
    return np.stack([TABLE[models.ids(text)].mean(axis=0) for text in texts])


def assert_embeds(frame, texts):
    np.testing.assert_allclose(np.stack(frame.embedding), embedded(texts), atol=1e-6)


def brightest_channel():
    model = parsed(
        """(float[N,3,4,4] pixel_values) => (float[N,3] logits)
        { logits = ReduceMean<axes = [2,3], keepdims = 0>(pixel_values) }"""
    )
    Card("classify", ("red", "green", "blue"), image=ImagePrep("exact", (4, 4))).write(model)
    return model


@pytest.fixture(scope="module")
def embedder():
    return nd.load(models.text("embed"), outputs=["embedding"], threads=3)


def test_it_has_every_option_of_predict():
    options = {
        name: parameter.default
        for name, parameter in inspect.signature(nd.predict).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    own = {name: one.default for name, one in inspect.signature(nd.load).parameters.items()}
    assert options.items() <= own.items()


@pytest.mark.parametrize(
    ("model", "cells", "options"),
    [
        (models.text("embed"), [*TEXTS, None, "w7 " * 30], {"long_texts": "chunks"}),
        (
            brightest_channel(),
            [nd.Image.from_array(np.eye(3, dtype="u1")[[[2]]]).data, None, b"no photo"],
            {"errors": "null"},
        ),
    ],
)
def test_the_columns_are_those_of_predict(spark, model, cells, options):
    df = spark.createDataFrame([(cell,) for cell in cells], ["cell"]).coalesce(1)
    predicted = nd.predict(df, model, inputs="cell", **options).drop("cell")
    loaded = nd.load(model, **options)
    assert loaded.schema.simpleString() == predicted.schema.simpleString()
    found = loaded(cells).astype(object).replace({np.nan: None}).to_dict("records")
    np.testing.assert_equal(found, [row.asDict(recursive=True) for row in predicted.collect()])


@pytest.mark.parametrize(
    "form", [list, tuple, iter, np.array, pd.Series, lambda texts: pd.Series(texts, dtype="string")]
)
def test_texts_in_any_sequence(embedder, form):
    assert_embeds(embedder(form(TEXTS)), TEXTS)
    assert_embeds(embedder(text=form(TEXTS)), TEXTS)


def test_one_text_and_no_text(embedder):
    assert_embeds(embedder("w1 w2"), ["w1 w2"])
    assert list(embedder([]).columns) == ["embedding"]
    assert len(embedder([])) == 0


def test_a_table_keeps_its_index_and_a_missing_text_gives_a_null(embedder):
    table = pd.DataFrame({"id": range(4), "text": ["w1", None, np.nan, pd.NA]}, index=list("dcbb"))
    for frame in (embedder(table), embedder(table.text)):
        assert list(frame.index) == list("dcbb")
        assert frame.embedding.isna().tolist() == [False, True, True, True]
    assert_embeds(embedder([{"text": text} for text in TEXTS]), TEXTS)


def test_inputs_chooses_among_the_columns_of_a_table():
    table = pd.DataFrame({"text": TEXTS[::-1], "review": TEXTS})
    for inputs in ("review", {"text": "review"}):
        model = nd.load(models.text("embed"), inputs=inputs)
        for frame in (model(table), model(TEXTS), model(text=TEXTS)):
            assert_embeds(frame, TEXTS)


def test_pairs_are_keywords_and_one_text_goes_with_every_row():
    first, others = embedded(["w9"])[0], embedded(TEXTS)
    cosines = others @ first / np.linalg.norm(others, axis=1) / np.linalg.norm(first)
    for inputs in (None, ["text", "text_pair"]):
        model = nd.load(models.text("embed"), inputs=inputs)
        np.testing.assert_allclose(model(text="w9", text_pair=TEXTS).score, cosines, atol=1e-6)


def test_photos_in_every_form(tmp_path):
    pixels = np.zeros((5, 7, 3), np.uint8)
    pixels[..., 1] = 200
    path = tmp_path / "green.png"
    PIL.Image.fromarray(pixels).save(path)
    model = nd.load(brightest_channel())
    with PIL.Image.open(path) as opened:
        data = path.read_bytes()
        forms = [pixels, path, str(path), data, io.BytesIO(data), nd.Image(path), opened]
        assert model(forms).prediction.tolist() == ["green"] * 7
        assert [model(form).prediction.tolist() for form in forms] == [["green"]] * 7
    with pytest.raises(nd.UserError, match="open for text"):
        model(io.StringIO(str(path)))
    assert model(np.stack([pixels, np.roll(pixels, 1, 2)])).prediction.tolist() == ["green", "blue"]
    failed = nd.load(brightest_channel(), errors="null")([tmp_path / "none.png", path])
    assert failed.prediction.tolist() == [None, "green"]
    assert "none.png" in failed.error[0]


def test_arrays_and_numbers():
    model = nd.load(
        parsed(
            """(float[N,3] x, int64[N] n) => (float[N,3] y, int64[N] twice)
            { y = Neg(x) twice = Add(n, n) }"""
        )
    )
    x = np.arange(6.0).reshape(2, 3)
    frame = model(x=x, n=[2**61 + 1, None])
    assert frame.twice.tolist() == [2**62 + 2, None]
    assert frame.y[0].dtype == np.float32
    frame = model(x.tolist(), n=pd.Series([1, 2], dtype="Int64"))
    np.testing.assert_array_equal(np.stack(frame.y), -x)
    assert frame.twice.dtype == np.int64


def test_one_vector_is_one_row_and_a_table_of_features_is_shown_the_way():
    model = nd.load(parsed("(float[N,3] x) => (float[N,3] y) { y = Neg(x) }"))
    table = pd.DataFrame(np.arange(9.0).reshape(3, 3), columns=list("abc"))
    for row in ([3, 4, 5], table.to_numpy()[1], table.iloc[1]):
        assert np.stack(model(row).y).tolist() == [[-3, -4, -5]]
    for rows in (table.to_numpy().tolist(), pd.Series(list(table.to_numpy()))):
        np.testing.assert_array_equal(np.stack(model(rows).y), -table)
    with pytest.raises(nd.UserError, match="to_numpy"):
        model(table)


def test_a_model_with_no_batch_axis_takes_each_row_whole():
    model = nd.load(
        parsed("(float[T,2] x) => (float[T] y) { y = ReduceMax<axes = [1], keepdims = 0>(x) }")
    )
    assert [row.tolist() for row in model([np.eye(2), np.ones((3, 2))]).y] == [[1, 1], [1, 1, 1]]
    assert model(np.eye(2)).y.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ([], {}, r"model\(text=\[...\]\)"),
        ([], {"txet": TEXTS}, "Did you mean 'text'"),
        ([TEXTS], {"batch_size": 2}, r"nd.load\(source, batch_size="),
        ([TEXTS], {"text": TEXTS}, "each of its inputs once"),
        ([[("w1", "w2")]], {}, "text_pair="),
        ([np.array([["w1 w2", "w3"]])], {}, "text_pair="),
        ([set(TEXTS)], {}, "type set"),
        ([[1.5]], {}, "takes a text"),
        ([], {"text": TEXTS, "text_pair": TEXTS[:2]}, "text has 3, text_pair has 2"),
        ([], {"text": pd.Series(["w1"]), "text_pair": pd.Series(["w1"], [7])}, "different indices"),
    ],
)
def test_bad_arguments_are_refused(arguments, keywords, message):
    with pytest.raises(nd.UserError, match=message):
        nd.load(models.text("embed"))(*arguments, **keywords)


def test_a_warning_counts_the_texts_that_were_cut(embedder):
    with pytest.warns(UserWarning, match=r"\b70\b"):
        embedder(["w1 " * 30, "w1"] * 70)


def test_many_rows_from_many_threads_keep_their_order(embedder):
    jobs = [models.sentences(count, seed=count) for count in (1, 5, 47, 48, 300, 301)]
    with ThreadPoolExecutor(4) as pool:
        for frame, texts in zip(pool.map(embedder, jobs), jobs, strict=True):
            assert_embeds(frame, texts)


def test_a_few_long_texts_are_spread_over_the_threads():
    costs = np.random.default_rng(0).permutation([2000] * 100 + [50] * 1900)
    parts = shrinking_parts(costs, shares=8, step=4)
    assert sorted(np.concatenate(parts)) == list(range(2000))
    assert max(costs[part].sum() for part in parts) <= costs.sum() / 8


@pytest.mark.parametrize(
    ("bad", "message"),
    [(1.5, r"holds 1\.5"), ("\ud800", "tokeniser failed")],
    ids=["number", "surrogate"],
)
def test_a_bad_row_among_many(bad, message, monkeypatch):
    monkeypatch.setattr("ndspark.ml.serving.sessions._SLOW_MODEL_BYTES", 0)
    texts = models.sentences(200)
    texts[77] = bad
    with pytest.raises(nd.UserError, match=message):
        nd.load(models.text("embed"), threads=2)(texts)
    frame = nd.load(models.text("embed"), threads=2, errors="null")(texts)
    assert frame.error.dropna().index.tolist() == [77]
    assert_embeds(frame.drop(77), texts[:77] + texts[78:])


def test_a_loaded_model_and_its_pickle_outlast_the_file(tmp_path):
    weights = np.random.default_rng(0).normal(size=(300, 2)).astype("f4")
    graph = "(int64[N] ids) => (float[N,2] y) { y = Gather(w, ids) }"
    onnx.save(parsed(graph, w=weights), tmp_path / "m.onnx")
    model = nd.load(tmp_path / "m.onnx", threads=2)
    pickled = pickle.dumps(model)
    onnx.save(parsed(graph, w=np.zeros((310, 2), "f4")), tmp_path / "m.onnx")
    for one in (model, pickle.loads(pickled)):
        np.testing.assert_array_equal(np.stack(one(np.arange(300)).y), weights)


def test_it_needs_no_java_imports_nothing_slow_and_survives_a_fork(tmp_path):
    onnx.save(models.text("embed"), tmp_path / "m.onnx")
    script = f"""
import os, signal, sys, ndspark as nd, pyspark
model = nd.load({str(tmp_path / "m.onnx")!r}, threads=2)
assert len(model(["w1"])) == 1
if not os.fork():
    signal.alarm(120)
    sys.exit(len(model(["w1"] * 42)))
assert os.waitstatus_to_exitcode(os.wait()[1]) == 42
assert pyspark.SparkContext._gateway is None
print(*sorted({{"scipy", "sympy", "onnx_ir", "torch", "huggingface_hub"}} & set(sys.modules)))
"""
    environment = {**os.environ, "PATH": "", "JAVA_HOME": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.strip() == ""
