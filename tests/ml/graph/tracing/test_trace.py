"""`trace` as a user meets it: versions, export, shapes, writes in place, and refusals."""

import pickle
import re
from collections import namedtuple
from pathlib import Path

import numpy as np
import onnx
import pytest
import scipy.linalg
import scipy.special
from numpy.lib import NumpyVersion
from pyspark import cloudpickle
from scipy.special import expit, softmax

from ndspark.ml import losses
from ndspark.ml.graph import trace
from ndspark.ml.graph.running.runtime import make_session
from ndspark.ml.graph.tracing import rules  # noqa: F401  (fills RULES)
from ndspark.ml.graph.tracing.registry import RULES, function_name
from ndspark.ml.graph.tracing.tensor import FORWARDED_METHODS
from ndspark.spark_ext.errors import UserError

X = np.arange(12, dtype=np.float32).reshape(4, 3)
CLASS_WEIGHTS = np.array([1.0, 2.0, 4.0])


def run(model, **feed):
    return make_session(model).run(None, feed)[0]


def dims(value):
    """Return the size, the name or else None for each axis of an input or output."""
    return [d.dim_value or d.dim_param or None for d in value.type.tensor_type.shape.dim]


def log_likelihood(y, s, eps=1e-6):
    p = np.clip(expit(-s), eps, 1 - eps)
    return np.sum((1 - y) * np.log(1 - p) + y * np.log(p), keepdims=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_known_values(dtype):
    squared = trace(lambda x, y: np.sum((x - y) ** 2, keepdims=True))
    actual = squared(np.array([0, 1, 2], dtype), np.array([0.5, 1, 2.5], dtype))
    np.testing.assert_array_equal(actual, np.array([0.5], dtype), strict=True)

    with np.errstate(over="ignore"):
        y, s = np.array([0, 1, 0, 1], dtype), np.array([1e-50, 1e50, 0, 1], dtype)
    traced = trace(log_likelihood)
    assert traced(y, s) == pytest.approx(-16.51507, abs=1e-5)
    assert run(traced.to_onnx(y, s, eps=1e-4), y=y, s=s) == pytest.approx(-11.90990, abs=1e-5)

    lagged = trace(lambda x, lag=1: x[lag:] - x[:-lag])
    actual = lagged(np.array([[0, 1], [2, 3], [4, 5], [10, 21]], dtype), lag=2)
    np.testing.assert_array_equal(actual, np.array([[4, 4], [8, 18]], dtype), strict=True)


def test_compiles_once_for_each_dtype_rank_and_keyword_value():
    calls = []

    @trace
    def scaled(x, by=1):
        calls.append((x.dtype, x.ndim, len(x.shape)))
        return x * by / x.shape[-1]

    for x in (X, X[:1], X.T, X[:0]):
        np.testing.assert_allclose(scaled(x), x / x.shape[-1])
    scaled(x=X, by=1)
    assert calls == [(np.float32, 2, 2)]
    scaled(X[0])
    scaled(X.astype(float))
    scaled(X, 2)
    scaled(X, by=2)  # This shares the version of the call before.
    scaled(X, 2.0)
    assert len(scaled.versions) == len(calls) == 5
    assert repr(scaled.versions[3]) == "(x: float32 [?, ?], by=2)"


def test_keywords_that_are_equal_but_differ_and_lists_that_change():
    shifted = trace(lambda x, by=0: x + np.array(by))
    x, by = np.array([True]), [1]
    assert [shifted(x, v).dtype for v in (True, 1, 1.0)] == [bool, np.int64, np.float64]
    assert shifted(x, by) == 2
    by[0] = 5
    assert shifted(x, by) == 6
    assert shifted(x, np.array([7])) == 8
    with pytest.raises(UserError, match="'by' holds a object"):
        shifted(x, object())


def test_a_captured_variable_that_is_assigned_anew():
    scale, calls = 2, 0

    def inner(x):
        return x * scale

    @trace
    def outer(x, shift=X[0]):
        nonlocal calls
        calls += 1
        return inner(x) + shift

    assert (outer(X)[0, 1], outer(X)[0, 1], calls) == (3, 3, 1)
    scale = 5
    assert (outer(X)[0, 1], len(outer.versions)) == (6, 1)
    assert [value.name for value in outer.to_onnx().graph.input] == ["x"]


@pytest.mark.skipif(NumpyVersion(np.__version__) < "2.4.0", reason="ufuncs have no signature")
def test_a_ufunc_is_traced_as_it_is():
    np.testing.assert_allclose(trace(np.tanh)(X), np.tanh(X), rtol=1e-6)


def test_a_function_with_no_signature_is_refused_with_the_way_out():
    with pytest.raises(UserError, match=r"cannot trace max.*`lambda x: max\(x\)`"):
        trace(max)


def test_a_global_named_like_an_attribute_is_not_captured():
    scope = {}
    traced = trace(eval("lambda x: x.astype(x.dtype)", scope))
    for dtype in (np.float32, np.float64):
        scope["dtype"] = dtype
        traced(X.astype(dtype))
    assert len(traced.versions) == 2


def test_only_a_function_is_traced():
    with pytest.raises(UserError, match="expected a function to trace, found int"):
        trace(17)


def test_a_key_picks_a_version():
    traced = trace(log_likelihood)
    with pytest.raises(UserError, match="not compiled yet"):
        traced.to_onnx()
    doubles = X.astype(np.float64)
    traced(X, X)
    traced(X, X, eps=1e-4)
    traced(doubles, doubles)
    assert traced.to_onnx(key=np.float64) == traced.to_onnx(doubles, doubles)
    first_input = traced.to_onnx(key=np.float64).graph.input[0]
    assert first_input.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE
    expected = traced.to_onnx(X, X, eps=1e-4)
    assert traced.to_onnx(key=np.float32, eps=1e-4) == expected
    assert traced.to_onnx(key=(np.float32, 1e-4)) == expected
    assert traced.to_onnx(key=traced.versions[1]) == expected
    with pytest.raises(UserError, match=r"(?s)ambiguous.*eps=1e-06.*eps=0.0001"):
        traced.to_onnx(key=np.float32)
    with pytest.raises(UserError, match=r"(?s)no version.*float64"):
        traced.to_onnx(key=np.int64)
    mixed = trace(log_likelihood)
    labels = X.astype(np.int64)
    mixed(labels, X)
    mixed(labels, doubles)
    assert mixed.to_onnx(key="float64") == mixed.to_onnx(labels, doubles)


@pytest.mark.parametrize("opset", [13, 17, 18, 21, 23])
def test_opsets(opset):
    def function(x):
        return x.reshape(len(x), -1, 1).max(1) + x.mean() + (x > 3).astype(int).sum()

    model = trace(opset=opset)(function).to_onnx(X)
    assert model == trace(function).to_onnx(X, opset=opset)
    assert [entry.version for entry in model.opset_import] == [opset]
    np.testing.assert_allclose(run(model, x=X[:2]), function(X[:2]))


def test_the_default_opset_and_those_that_cannot_serve():
    traced = trace(lambda x: x & 1)
    assert traced.to_onnx(np.arange(3)).opset_import[0].version == 18
    with pytest.raises(UserError, match="opset 17 has no operator BitwiseAnd"):
        traced.to_onnx(opset=17)
    with pytest.raises(UserError, match="from 13"):
        traced.to_onnx(opset=9)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(x[:, i] * i for i in range(x.shape[1])),
        lambda x: x + 1 if x.shape[1] == 3 else x - 1,
        lambda x: x * float(x[:, 1:].shape[1]),
        lambda x: x * {3: 1, 5: 2}[x.shape[1]],
        lambda x: x * int(np.sqrt(x.reshape(len(x), -1).shape[1])),
        lambda x: x * np.linspace(0, 1, x.T.shape[0]),
        lambda x: x * int(f"{x.shape[1]}"),
        lambda x: x * len(list(x.T)),
    ],
)
def test_a_size_that_python_saw_gets_a_version_of_its_own(function):
    traced, wide = trace(function), np.ones((2, 5), np.float32)
    for x in (X, wide, X[:2], wide[:1]):
        np.testing.assert_allclose(traced(x), function(x), strict=True)
    assert [version.shapes for version in traced.versions] == [{"x": (None, 3)}, {"x": (None, 5)}]
    assert dims(traced.to_onnx(wide).graph.input[0]) == ["x_0", 5]


def test_outputs_keep_their_container_and_batch_axis():
    Pair = namedtuple("Pair", "low high")
    assert trace(lambda x: Pair(x.min(), x.max()))(X) == Pair(0, 11)
    traced = trace(lambda *xs: {"same": xs[0], "rows": xs[1].sum(1), "one": 1})
    assert list(traced(X, X)) == ["same", "rows", "one"]
    actual = {value.name: dims(value) for value in traced.to_onnx().graph.output}
    assert actual == {"same": ["xs0_0", "xs0_1"], "rows": ["xs1_0"], "one": []}


def helper(x):
    return softmax(x, axis=1)[np.arange(len(x)), 0]


def test_helpers_tables_and_traced_functions_inside():
    def function(x, y):
        assert isinstance(x, np.ndarray) and isinstance(x.shape[0], int)
        noise = np.random.default_rng(0).normal()
        return helper(x) * CLASS_WEIGHTS[y] + (CLASS_WEIGHTS / 2)[y] + losses.squared(x, -x) + noise

    traced, y = trace(function), np.array([2, 0, 1, 1])
    for rows in (4, 2):
        np.testing.assert_allclose(traced(X[:rows], y[:rows]), function(X[:rows], y[:rows]), 1e-6)
    assert len(traced.versions) == 1


# Each of these functions writes in place in a way that the trace must reproduce.


def alias(x):
    y = x * 1
    z = y
    y += 1
    np.multiply(y, 2, out=y)
    return z


def scalars(x):
    total = before = x.sum()
    total += 1
    return total - before


def assignments(x):
    y = np.zeros_like(x)
    y[:, 0] = x[:, 1]
    y[1:, 1:] += x[:-1, :1]
    y[0][2] = 7
    y[x > 9] = -1
    y[:, ::-1] *= np.arange(3)
    y[y > 8] *= 2
    y[np.arange(len(x)), [0]] -= 1
    y[:, [1, 1]] = x[:, :2]
    return y


def copy_and_view(x):
    y = x.copy()
    picked, part = y[:, [0]], y[:, 1]
    picked -= 100
    part /= 2
    return y


def overlapping_views(x):
    left, right = x[:, :2], x[:, 1:]
    left += 1
    x *= 2
    right[:, 0] -= left[:, 1]
    return left + right


def narrowing(x):
    x += np.float64(0.1) * np.ones(3)
    return x


@pytest.mark.parametrize(
    "function", [alias, scalars, assignments, copy_and_view, overlapping_views, narrowing]
)
def test_writes_in_place(function):
    traced = trace(function)
    for x in (X.copy(), X[1:3].copy()):
        before = x.copy()
        np.testing.assert_array_equal(traced(x), function(x.copy()), strict=True)
        np.testing.assert_array_equal(x, before)


# Each of these functions must be refused.


def stale_base(x):
    y = x * 1
    flat = y.reshape(-1)
    flat += 1
    return y


def stale_view(x):
    transposed = x.T
    x *= 2
    return transposed


def into_plain(x):
    total = np.zeros(3)
    total += x[0]
    return total


def into_view_of_plain(x):
    total = np.zeros(9)
    part = total[: x.shape[1]]
    part += x[0]
    return total


def catches_the_refusal(x):
    try:
        return np.fft.fft(x).real
    except ValueError:
        return x


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x if x.sum() > 0 else -x, "Python `if`"),
        (lambda x: max(x.sum(), 0), "Python `if`"),
        (lambda x: x if len(x) > 1 else -x, "batch axis"),
        (lambda x: x * float(x.T.shape[1]), "batch axis"),
        (lambda x: x * int(x.reshape(-1, 2).shape[0]), "batch axis"),
        (lambda x: sum(row for row in x), "loop"),
        (lambda x: x[:, :1].squeeze(), "np.squeeze"),
        (lambda x: x * float(x[0, 0]), r"float\(\)"),
        (lambda x: range(x[x > 1].shape[0]), "values of a tensor"),
        (lambda x: x.sum().item(), r"\.item"),
        (lambda x: np.float32(x), "conversion"),
        (lambda x: np.unique(x), "np.unique"),
        (lambda x: np.linalg.svd(x), "np.linalg.svd"),
        (lambda x: np.cbrt(x), "np.cbrt"),
        (lambda x: np.add.accumulate(x), "np.add.accumulate"),
        (lambda x: scipy.special.gammaln(x), "scipy.special.gammaln"),
        (lambda x: scipy.linalg.expm(x[:3]), "scipy.linalg"),
        (lambda x: np.sum(x, where=x > 0), "np.sum.*where"),
        (lambda x: np.exp(x, where=x > 0, out=x), "np.exp.*where"),
        (lambda x: x.reshape(-1, order="F"), "order='F'"),
        (lambda x: np.arctan(x.astype(np.float64)), "np.arctan.*float64"),
        (lambda x: x * 1j, "complex"),
        (lambda x: x + np.random.rand(3), "random.rand"),
        (lambda x: x + np.random.default_rng().random(), "default_rng"),
        (lambda x: None, "returns nothing"),
        (stale_base, "in place"),
        (stale_view, "in place"),
        (into_plain, "np.add writing into a plain array"),
        (into_view_of_plain, "view of a plain array"),
        (catches_the_refusal, "np.fft.fft"),
    ],
)
def test_refusals_name_the_cause(function, named):
    traced = trace(function)
    with pytest.raises(UserError, match=f"cannot trace.*{named}"):
        traced(X)
    assert not traced.versions


def test_a_negative_power_of_integers_is_refused_even_if_the_example_is_empty():
    with pytest.raises(UserError, match="negative exponent"):
        trace(lambda x: x**-1)(np.zeros(0, np.int32))


def test_narrow_integers_compare_with_a_literal_that_only_int64_holds():
    values = np.array([-5, 0, 2**31 - 1], np.int32)
    assert trace(lambda x: x < 2**40)(values).tolist() == [True, True, True]


def test_numpy_errors_stay_numpy_errors():
    def add_half(x):
        x += 0.5
        return x

    with pytest.raises(TypeError, match="Cannot cast"):
        trace(add_half)(np.arange(3))
    with pytest.raises(ValueError, match="broadcast"):
        trace(lambda x: x + x.T)(X)


def test_a_deep_graph_and_pickling():
    def deep(x):
        for _ in range(1500):
            x = x + 1
        return x

    traced = trace(deep)
    onnx.checker.check_model(traced.to_onnx(X))
    assert pickle.loads(pickle.dumps(losses.huber)) is losses.huber
    small = trace(lambda x: x + 1)
    np.testing.assert_array_equal(small(X), pickle.loads(cloudpickle.dumps(small))(X))


def test_functions_that_a_release_pickled_still_load():
    # These are `trace(abs, signature={"x": ("float32", ["N", 3])}, opset=15)` and `losses.huber`.
    by_value = (
        b"cndspark.ml.graph.tracing.function\nTraced\np0\n(c__builtin__\nabs\np1\nI15\n(dp2\nVx\n"
        b"p3\n(Vfloat32\np4\n(lp5\nVN\np6\naI3\natp7\nstp8\nRp9\n."
    )
    by_name = b"cndspark.ml.losses.builtin\nhuber\np0\n."
    traced = pickle.loads(by_value)
    np.testing.assert_array_equal(traced(-X), X, strict=True)
    model = traced.to_onnx()
    assert model.opset_import[0].version == 15
    assert dims(model.graph.input[0]) == ["N", 3]
    assert pickle.loads(by_name) is losses.huber


def test_a_traced_function_can_be_a_setting_of_another():
    traced = trace(lambda x, loss: loss(x, 0 * x))
    assert traced(X, losses.squared) == pytest.approx(np.mean(X**2))
    assert traced(X, losses.absolute) == pytest.approx(np.mean(X))


def test_the_manual_lists_exactly_what_is_supported():
    page = (Path(__file__).parents[4] / "docs" / "reference" / "tracing.md").read_text()
    table = page.partition("## Supported functions")[2].partition("\n#")[0]
    listed = set()
    for prefix, names in re.findall(r"^\| [^|]*`([\w.]*\.)` *\|(.*)\|$", table, re.MULTILINE):
        listed |= {prefix + name for name in re.findall(r"`([\w.]+)`", names)}
    methods = [*FORWARDED_METHODS, "astype", "clip", "flatten", "reshape", "transpose"]
    supported = {function_name(function) for function in RULES} - {"indexing"}
    assert listed == supported | {f"x.{name}" for name in methods}
