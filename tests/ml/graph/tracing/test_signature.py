"""`@trace(signature=...)`."""

import pickle

import numpy as np
import pytest

from ndspark.ml import losses
from ndspark.ml.graph import trace
from ndspark.ml.graph.model.binding import model_inputs, model_outputs
from ndspark.spark_ext.errors import UserError
from tests.ml.graph.models import model, run

X = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
ROWS_OF_THREE = (np.float32, ["N", 3])


def shifted(x, y, scale=2.0):
    return (x - y) * scale


@pytest.mark.parametrize(
    "signature",
    [
        {"x": ROWS_OF_THREE, "y": ROWS_OF_THREE},
        [ROWS_OF_THREE, ROWS_OF_THREE],
        ROWS_OF_THREE,
        (X, X),
    ],
)
def test_a_signature_exports_before_any_call(signature):
    function = pickle.loads(pickle.dumps(trace(signature=signature, opset=15)(shifted)))
    exported = function.to_onnx(scale=3.0)
    assert exported.opset_import[0].version == 15
    assert [str(port) for port in model_inputs(exported)] == ["float32 [N, 3]"] * 2
    assert model_outputs(exported)[0].dtype == np.float32
    np.testing.assert_array_equal(run(exported, x=X, y=X[::-1])["output"], (X - X[::-1]) * 3)


def test_calls_take_the_declared_types_or_are_refused():
    function = trace(shifted, signature=ROWS_OF_THREE)
    for y in (np.ones((5, 3), np.uint8), [[1, 1, 1]] * 5, X**0):
        np.testing.assert_array_equal(function(X, y), (X - 1) * 2, strict=True)
    assert len(function.versions) == 1
    outer = trace(lambda a: function(a, a * 0))
    np.testing.assert_array_equal(outer(np.ones((2, 3), np.int8)), X[:2] ** 0 * 2, strict=True)
    with pytest.raises(UserError, match=r"y is float64.*np.asarray\(y, np.float32\)"):
        function(X, X.astype(float))
    with pytest.raises(UserError, match=r"\[5, 2\], but the signature says \[N, 3\]"):
        function(X[:, :2], X[:, :2])
    with pytest.raises(UserError, match="with N = 5"):
        function(X, X[:1])
    with pytest.raises(UserError, match="signature says int8"):
        trace(shifted, signature=np.int8)([1.5], [300])


def test_a_dtype_alone_leaves_the_rank_to_the_call():
    function = trace(shifted, signature=[np.float64, "float64"])
    with pytest.raises(UserError, match="each input's dtype and shape"):
        function.to_onnx()
    assert function(X[0], X[1]).dtype == np.float64
    assert model_inputs(function.to_onnx())[0].shape == ("x_0",)


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ({"z": ROWS_OF_THREE}, "no parameter named 'z'"),
        ([ROWS_OF_THREE] * 4, "4 types for 3 parameters"),
        ({"x": "real"}, "expected a dtype"),
        ({"x": (np.float32, 3)}, "expected a dtype"),
        ((np.float32, ["N", 2**40]), "past the limit"),
    ],
)
def test_a_bad_signature_is_explained(signature, message):
    with pytest.raises(UserError, match=message):
        trace(shifted, signature=signature).to_onnx()


def test_an_axis_that_python_reads_needs_a_size():
    def total(x):
        return sum(x[:, i] for i in range(x.shape[1]))

    with pytest.raises(UserError, match="Give it a size"):
        trace(total, signature=(np.float32, ["N", "C"])).to_onnx()
    actual = run(trace(total, signature=ROWS_OF_THREE).to_onnx(), x=X)["output"]
    np.testing.assert_array_equal(actual, total(X))


def test_a_loss_takes_its_labels_type_from_its_signature():
    @trace(signature=[ROWS_OF_THREE, (np.int64, ["N"])])
    def picked(prediction, label):
        return prediction[np.arange(len(label)), label]

    actual = run(losses.attach(model("y = Neg(x)"), picked), x=X, label=np.full(5, 2))["loss"]
    np.testing.assert_array_equal(actual, -X[:, 2])


def test_sizes_may_be_numpys_and_minus_one_is_any_size():
    double = trace(lambda x: x * 2, signature=(np.float32, [-1, np.int64(3)]))
    dims = double.to_onnx().graph.input[0].type.tensor_type.shape.dim
    assert [dim.dim_value for dim in dims] == [0, 3]
    np.testing.assert_array_equal(double(X), X * 2)
    for size in (0, -2, 1.5):
        with pytest.raises(UserError, match=f"an axis of {size},"):
            trace(lambda x: x, signature=(np.float32, [size]))
