"""Rows through models of every layout, against NumPy on each row alone."""

import numpy as np
import onnx
import pytest

from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.feeding.independence import RoundingBehaviour
from ndspark.ml.feeding.plan import RowPlan
from ndspark.ml.graph.running import runtime
from ndspark.spark_ext.errors import UserError

X = np.array([[1, -1, -2], [-1, -2, -3], [3, -1, 2], [-5, 4, -1], [-1, -1, 6]], np.float32)
RAGGED = [X[0], X[1, :2], X[2], X[3, :0], X[4, :2]]


def ints(name, *values):
    return f"{name} = Constant<value_ints = {list(values)}>() "


FLAT = ints("s", -1) + "f = Reshape(x, s) "
POSITIVE = "z = Constant<value = float {0}>() keep = Greater(f, z) "
PICKED = "y = Compress<axis = 1>(x, keep) f = ReduceMax<axes = [0], keepdims = 0>(x) "
COUNT = "ones = Cast<to = 7>(keep) n = ReduceSum(ones) " + ints("b", 0)


def score(signature, body, rows):
    """Return the output `y` for each row, from a model in ONNX's text syntax."""
    text = f'<ir_version: 8, opset_import: ["": 17]> g {signature} {{ {body} }}'
    model = onnx.parser.parse_model(text)
    return run(model, {"x": rows})["y"]


def run(model, cells):
    feeder = Feeder(model, list(cells))
    plan = RowPlan.of(feeder, list(feeder.results), RoundingBehaviour.of(model), None)
    return plan.run(runtime.make_session(model), cells)[0]


@pytest.mark.parametrize(
    ("signature", "body", "rows", "expected"),
    [
        ("(float[N,3] x) => (float[unk__7,3] y)", "y = Neg(x)", X, np.negative),
        ("(float[2,3] x) => (float[2,3] y)", "y = Neg(x)", X, np.negative),
        ("(float[N,L] x) => (float[N,L] y)", "y = Neg(x)", RAGGED, np.negative),
        ("(float[3] x) => (float[3] y)", "y = Neg(x)", X, np.negative),
        ("(float[L] x) => (float[L] y)", "y = Neg(x)", RAGGED, np.negative),
        ("(float[N,3] x) => (float y)", "y = ReduceSum<keepdims = 0>(x)", X, np.sum),
        ("(float[N,3] x) => (float[?] y)", FLAT + "y = Neg(f)", X, np.negative),
        ("(float[N,3] x) => (float[3,N] y)", "y = Transpose(x)", X[:3], lambda r: r[:, None]),
        ("(float[N,3] x) => (float[N,3] y)", ints("s", 1, 3) + "y = Reshape(x, s)", X, np.copy),
        # X has as many positive values as rows, though not one in each.
        *(
            (f"(float[{n},3] x) => (float[?] y)", FLAT + POSITIVE + body, X, expected)
            for n in ("N", 1)
            for body, expected in [
                ("y = Compress(f, keep)", lambda r: r[r > 0]),
                (COUNT + "y = Slice(f, b, n)", lambda r: r[: (r > 0).sum()]),
            ]
        ),
        # A detector may keep a batch axis before its detections, and list its nodes in any order.
        *(
            (f"(float[{n},3] x) => (float[{n},K] y)", PICKED + POSITIVE, X, lambda r: r[r > 0])
            for n in ("N", 1)
        ),
    ],
)
def test_each_row_gets_its_own_result(signature, body, rows, expected):
    for output, row in zip(score(signature, body, rows), rows, strict=True):
        np.testing.assert_array_equal(output, expected(row), strict=True)


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ("(float[N,3] x) => (float[N] y)", "its own name"),
        ("(float[2,3] x) => (float[K] y)", "exactly 2 rows"),
        ("(float[N,4] x) => (float[K] y)", r"float32 \[3\].*float32 \[N, 4\]"),
    ],
)
def test_what_cannot_be_told_apart_is_refused(signature, message):
    with pytest.raises(UserError, match=message):
        score(signature, FLAT + POSITIVE + "y = Compress(f, keep)", X)


def test_text_beside_rows_of_several_shapes():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (string[N] a, float[N,L] b) => (string[N] c, float[N,L] d) { c = Identity(a) d = Neg(b) }
    """)
    words = np.array(["a", "bb", "", "dddd", "é"], object)
    assert list(run(model, {"a": words, "b": RAGGED})["c"]) == list(words)
