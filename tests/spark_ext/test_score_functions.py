"""The functions of a model's outputs, in Python and SQL, against NumPy, SciPy and torchvision."""

import numpy as np
import onnx
import pyarrow as pa
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F
from scipy import special
from scipy.spatial import distance

import ndspark as nd
from ndspark.ml.hub.card import Card
from ndspark.spark_ext import UserError, cells
from ndspark.spark_ext import functions as N
from ndspark.spark_ext.functions import _classes, _nms, _scores
from ndspark.spark_ext.functions._kernels import Kernel
from tests.ml.graph.models import model

RNG = np.random.default_rng(0)
NAMES = ["cat", "dog", "it's", "日本", "eel", "fox"]


@pytest.fixture
def table(spark, tmp_path):
    def make(rows, names):
        nd.write_table(spark.createDataFrame(rows, names).coalesce(1), tmp_path / "t")
        (df := nd.read_table(spark, tmp_path / "t")).createOrReplaceTempView("t")
        return df

    return make


def call(kernel, *columns):
    """Run a function's kernel as Spark would, on rows of ndarrays or of plain values."""
    arrays = [cells.from_numpy(c) if isinstance(c[0], np.ndarray) else pa.array(c) for c in columns]
    return kernel.function(*arrays)


def ranked(scores, k):
    return [(i, scores[i]) for i in np.argsort(-scores.astype(float), kind="stable")[:k]]


@pytest.mark.parametrize("column", ["array", "list", "vector"])
def test_python_and_sql_agree_with_numpy_on_each_kind_of_column(column, spark, table):
    vectors = [RNG.normal(size=n).astype("f4") * 9 for n in (6, 6, 2, 6, 4)]
    others = [RNG.normal(size=len(v)) for v in vectors]
    held = {"array": nd.view, "list": np.ndarray.tolist, "vector": Vectors.dense}[column]
    rows = [(held(v), nd.view(w)) for v, w in zip(vectors, others, strict=True)]
    df = table([*rows, (None, rows[0][1])], ["v", "w"])
    python = [N.argmax("v"), N.top_k("v", 3), N.class_name(N.argmax("v"), NAMES), N.softmax("v")]
    python += [N.sigmoid("v"), N.l2_normalize("v"), N.dot("v", "w"), N.cosine("w", "v")]
    sql = """SELECT argmax(v), top_k(v, 3), class_name(argmax(v), NAMES), softmax(v), sigmoid(v),
        l2_normalize(v), dot(v, w), cosine(w, v) FROM t"""
    for result in (df.select(*python), spark.sql(sql.replace("NAMES", f"array{tuple(NAMES)}"))):
        *found, null = result.collect()
        assert null == (None,) * 8
        for row, v, w in zip(found, vectors, others, strict=True):
            assert row[:3] == (v.argmax(), ranked(v, 3), NAMES[v.argmax()])
            assert row[3].dtype == ("f4" if column == "array" else "f8")
            v = v.astype(float)
            expected = special.softmax(v), special.expit(v), v / np.linalg.norm(v)
            np.testing.assert_allclose(row[3:6], expected, rtol=2e-7)
            np.testing.assert_allclose(row[6:], [v @ w, 1 - distance.cosine(v, w)], rtol=1e-12)


def test_axes_literals_and_a_models_own_names(spark, table, tmp_path):
    tokens, query = RNG.normal(size=(4, 6)), RNG.normal(size=6)
    df = table([(nd.view(tokens), nd.view(tokens[:1]), 2)], ["tokens", "first", "k"])
    Card("classify", tuple(NAMES)).write(exported := model("y = Neg(x)"))
    onnx.save(exported, tmp_path / "m.onnx")
    row = df.select(
        N.argmax("tokens", -1),
        F.expr("argmax_along(tokens, 0)"),
        N.softmax("tokens", 0),
        N.dot("first", query),
        F.expr("cosine(array(1.0, 0), array(1, 1))"),
        N.top_k("first", "k"),
        N.class_name("k", tmp_path / "m.onnx"),
        N.class_name(F.lit(5.0), exported),
    ).first()
    np.testing.assert_array_equal(row[0], tokens.argmax(-1), strict=True)
    np.testing.assert_array_equal(row[1], tokens.argmax(0), strict=True)
    np.testing.assert_allclose(row[2], special.softmax(tokens, 0), rtol=1e-13)
    np.testing.assert_allclose(row[3:5], [tokens[0] @ query, 0.5**0.5], rtol=1e-13)
    assert row[5:] == (ranked(tokens[0], 2), NAMES[2], NAMES[5])
    best = df.select(F.inline(N.top_k("first", 2))).select(N.class_name("index", NAMES)).collect()
    assert best == [(NAMES[i],) for i, _ in ranked(tokens[0], 2)]


def test_ties_extremes_and_nan():
    scores = RNG.integers(0, 4, (50, 9)).astype("u1")
    ks = RNG.integers(1, 12, 50).tolist()
    for given in (ks, [4] * 50):
        found = call(_scores._top_k, scores, given).to_pylist()
        assert [[tuple(pair.values()) for pair in row] for row in found] == list(
            map(ranked, scores, given)
        )
    odd = [np.array([1, np.nan]), np.zeros(0), np.array([-np.inf, 1e308])]
    assert call(_scores._argmax, odd).to_pylist() == [None, None, 1]
    assert call(_scores._argmax_along, odd, [0] * 3).is_valid().to_pylist() == [False, False, True]
    assert call(_scores._top_k, odd, [1] * 3).to_pylist() == [
        None,
        [],
        [{"index": 1, "score": 1e308}],
    ]
    wide = np.array([[3e300, -4e300], [3e-300, -4e-300], [0, 0]])
    np.testing.assert_allclose(
        cells.to_numpy(call(_scores._l2_normalize, wide)), [[0.6, -0.8]] * 2 + [[0, 0]]
    )
    assert call(_scores._cosine, wide, wide).to_pylist() == pytest.approx([1, 1, 0], abs=1e-15)
    assert cells.to_numpy(call(_scores._softmax, wide))[0].tolist() == [1, 0]
    assert cells.to_numpy(call(_scores._sigmoid, wide))[0].tolist() == [1, 0]
    bytes_ = np.full((1, 3), 200, "u1")
    assert call(_scores._dot, bytes_, bytes_).to_pylist() == [120_000]


def test_nms_keeps_what_torchvision_keeps(spark, table):
    import torch
    from torchvision import ops

    def detections(count):
        starts = RNG.integers(0, 20, (count, 2))
        boxes = np.hstack([starts, starts + RNG.integers(0, 15, (count, 2))]).astype(float)
        return boxes, RNG.random(count), RNG.integers(0, 3, count)

    rows = [detections(count) for count in (40, 40, 7, 40, 0, 1, 40)]
    stored = [
        (*map(nd.view, row), [nd.Box2d(*box) for box in row[0]], row[1].tolist()) for row in rows
    ]
    df = table(stored, ["boxes", "scores", "labels", "objects", "listed"])
    found = df.select(
        N.nms("boxes", "scores"),
        F.expr("nms(objects, listed)"),
        N.nms("boxes", "scores", 0.1, "labels"),
        F.expr("nms(boxes, scores, 0.1, labels)"),
    ).collect()
    for row, given in zip(found, rows, strict=True):
        boxes, scores, labels = map(torch.from_numpy, given)
        plain, by_class = ops.nms(boxes, scores, 0.5), ops.batched_nms(boxes, scores, labels, 0.1)
        assert row == (plain.tolist(),) * 2 + (by_class.tolist(),) * 2
    assert len(found[0][2]) < len(found[0][0]) < 40


MATRIX, VECTOR = np.ones((1, 2, 3)), np.ones((1, 3))


@pytest.mark.parametrize(
    ("kernel", "columns", "message"),
    [
        (_scores._argmax, [MATRIX], r"shape \(2, 3\), expected a vector. Name an axis"),
        (_scores._argmax, [[[1.0, None]]], "holds a null"),
        (_scores._argmax, [["a"]], "expected real numbers"),
        (_scores._softmax, [VECTOR, [1]], "axis 1 of an array of shape"),
        (_scores._top_k, [VECTOR], "missing a required argument: 'k'"),
        (_scores._top_k, [VECTOR, [1.5]], "expected one int"),
        (_scores._top_k, [VECTOR, [0]], "1 or more"),
        (_scores._sigmoid, [[0.5]], r"Write 1 / \(1 \+ exp"),
        (_scores._dot, [VECTOR, [[1.0]]], "3 and 1 numbers"),
        (_nms._nms, [np.ones((1, 2, 4)), VECTOR], r"expected \(3, 4\)"),
        (_nms._nms, [[[[5, 5, 2, 2]]], [[1.0]]], "size is negative"),
        (_classes._class_name, [[2], [["a", "b"]]], "number 2, but the 2 names"),
        (_classes._class_name, [[-1], [["a", "b"]]], "number -1"),
        (_classes._class_name, [[0.5], [["a", "b"]]], "got 0.5"),
        (_classes._class_name, [VECTOR, [["a", "b"]]], "take argmax first"),
        (_classes._class_name, [[0], ["model.onnx"]], "expected names"),
    ],
)
def test_mistakes_are_explained(kernel, columns, message):
    with pytest.raises(UserError, match=message):
        call(kernel, *columns)


def test_each_row_may_have_its_own_classes():
    found = call(_classes._class_name, [1, 0, None, 0], [["a", "b"], None, ["c"], ["d"]])
    assert found.to_pylist() == ["b", None, None, "d"]


@pytest.mark.parametrize("classes", [model("y = Neg(x)"), {"0": "a"}, [], [1], "hf:a/b", b"\xff"])
def test_classes_that_are_no_names_are_refused(classes):
    with pytest.raises(UserError, match="list of names"):
        N.class_name("k", classes)


def test_registering_replaces_no_function(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other = spark.newSession()
    other.sql("CREATE TEMPORARY FUNCTION DOT(a INT, b INT) RETURNS INT RETURN a + b")
    other.udf.register("area", lambda side: side * side, "int")
    monkeypatch.setattr(_scores, "added", Kernel(abs, "int", "sqrt"), raising=False)
    with pytest.warns(UserWarning, match="ndspark's is nd_") as said:
        nd.register(other)
    query = (
        "SELECT dot(2, 3), area(3), sqrt(4), nd_dot(array(2), array(3)), nd_area(box2d(0, 0, 1, 2))"
    )
    assert other.sql(query).first() == (5, 9, 2, 6, 2)
    assert sum("nd_" in str(warning.message) for warning in said) == 3
