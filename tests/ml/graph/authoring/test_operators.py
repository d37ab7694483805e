"""`op`: ONNX operators as nested calls."""

import numpy as np
import onnx
import pytest
from onnx import helper

from ndspark.ml.graph import op
from ndspark.ml.graph.running.runtime import make_session
from ndspark.spark_ext.errors import UserError

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def run(result, opset=18, **feed):
    return make_session(result.to_onnx(feed, opset=opset)).run(None, feed)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nested_operators_with_a_dynamic_batch(dtype):
    x, y = np.array([0, 1, 2], dtype), np.array([0.5, 1, 2.5], dtype)
    model = op.ReduceSum(op.Pow(op.Sub("X", "Y"), 2)).to_onnx({"X": x, "Y": y})
    assert model.opset_import[0].version == 18
    session = make_session(model)
    np.testing.assert_array_equal(session.run(None, {"X": x, "Y": y})[0], dtype([0.5]), strict=True)
    assert session.run(["output"], {"X": x[:1], "Y": y[:1]})[0] == 0.25


def test_every_operator_is_there():
    names = {s.name for s in onnx.defs.get_all_schemas() if s.domain in ("", "ai.onnx.ml")}
    assert all(callable(getattr(op, name)) for name in names)
    assert names <= set(dir(op)) and not hasattr(op, "Subtract")
    np.testing.assert_array_equal(run(op.Scaler("X", offset=[1], scale=[2]), X=X)[0], (X - 1) * 2)


@pytest.mark.parametrize("opset", [11, 13, 18, 21])
def test_a_keyword_is_an_attribute_or_an_input_as_the_opset_has_it(opset):
    result = op.ReduceMax(op.Clip(op.Mul("X", 2), max=15), axes=[1], keepdims=0)
    np.testing.assert_array_equal(run(result, opset, X=X)[0], [6, 14, 15])


def test_constants_and_attributes():
    fill = op.ConstantOfShape(op.Shape("X"), value=np.float32([2]))
    result = op.Cast(op.Where(op.Less("X", 5), fill, op.LeakyRelu(op.Neg("X"), alpha=1)), to=int)
    np.testing.assert_array_equal(
        run(result, X=X)[0], np.where(X < 5, 2, -X).astype(int), strict=True
    )
    np.testing.assert_array_equal(
        run(op.MatMul(op.Reshape("X", [-1, 3]), X), X=X)[0], X.reshape(4, 3) @ X
    )
    assert run(op.Equal("S", ["a"]), 19, S=np.array(["a", "b"]))[0].tolist() == [True, False]


def test_several_outputs_and_shared_nodes():
    values, indices = op.TopK("X", [1])
    left, right = op.Split("X", [1, 3], axis=1)
    outputs = {"indices": indices, "sum": op.Add(values, left), "right": right}
    model = op.to_onnx({"X": (np.float32, ["rows", 4])}, outputs)
    results = make_session(model).run(list(outputs), {"X": X})
    for actual, expected in zip(results, [[[3]] * 3, X[:, 3:] + X[:, :1], X[:, 1:]], strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert [node.op_type for node in model.graph.node].count("TopK") == 1
    assert len(run(op.Unique("X", outputs=4), X=X)) == 4


def test_control_flow():
    double = op.Mul("X", 2)
    branch = op.If("flag", then_branch=op.Neg(double), else_branch=op.Add(double, 1))
    for flag, expected in ((True, 0 * X), (False, 4 * X + 1)):
        np.testing.assert_array_equal(
            run(op.Add(branch, double), X=X, flag=np.array(flag))[0], expected
        )
    body = op.to_onnx(
        {"i": (np.int64, []), "go": (bool, []), "v": X},
        {"again": op.Identity("go"), "next": op.Mul("v", 2)},
    )
    result = op.Add(op.Loop(3, True, op.Mul("X", 1), body=body), 1)
    np.testing.assert_array_equal(run(result, X=X)[0], 8 * X + 1)


def test_an_input_as_an_output():
    (actual,) = make_session(op.to_onnx({"X": X}, {"copy": "X"})).run(["copy"], {"X": X})
    np.testing.assert_array_equal(actual, X)


def test_a_rank_that_only_the_examples_tell():
    np.testing.assert_array_equal(run(op.Reshape("X", "to"), X=X, to=np.array([12]))[0], X.ravel())


def test_depth_and_names_that_look_generated():
    result = op.Neg("Neg_0")
    for _ in range(3000):
        result = op.Neg(result)
    model = result.to_onnx({"Neg_0": helper.make_tensor_type_proto(1, [2])}, "Neg_1")
    assert len({node.output[0] for node in model.graph.node} - {"Neg_0"}) == 3002


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: op.Subb("X"), "Did you mean 'Sub'"),
        (lambda: op.Sub("X", "Z"), "no input named 'Z'"),
        (lambda: op.Sub("X", X.astype(float)), r"Sub\(float32 .*, float64 \[3, 4\]\)"),
        (lambda: op.Sub("X"), "Sub"),
        (lambda: op.Relu("X", 1), "at most 1"),
        (lambda: op.Softmax("X", axes=1), "Did you mean 'axis'"),
        (lambda: op.Gelu("X"), "opset 18 has no operator Gelu"),
        (lambda: op.Add(op.Shape("X"), 0.5), "takes int64"),
        (lambda: op.Neg(op.TopK("X", [1])), "2 values as one input"),
        (lambda: op.Add("X", [[1], [1, 2]]), "rows differ in length"),
        (lambda: op.to_onnx([X], {"y": op.Neg("X")}), "expected {name: array}"),
        (lambda: op.to_onnx({"X": X}, [op.Neg("X")]), "expected {name: result}"),
        (lambda: op.to_onnx({"X": X}, {"y": X}), "output 'y' is ndarray"),
    ],
)
def test_mistakes(build, message):
    with pytest.raises(UserError, match=message):
        build().to_onnx({"X": X})
