"""Every supported function against NumPy: values, dtype and shape, over dtypes and sizes.

A case is Python source in the arrays `x` and `y`, most often a tuple of several calls. `compare`
runs it both in NumPy and as a traced function.
"""

# ruff: noqa: E501

import re
import warnings

import numpy as np
import pytest
from scipy import special

from ndspark.ml.graph import trace
from ndspark.ml.graph.tracing import rules  # noqa: F401  (fills RULES)
from ndspark.ml.graph.tracing.registry import RULES, function_name
from ndspark.spark_ext.errors import UserError

DTYPES = [
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "float32",
    "float64",
]
COMMON_DTYPES = ["bool", "uint8", "int64", "float32", "float64"]
UFUNCS = {function_name(f).replace("scipy.", ""): f for f in RULES if isinstance(f, np.ufunc)}
# matmul is a ufunc, but not an elementwise one. Its cases are in AXIS_CASES.
del UFUNCS["np.matmul"]

INTEGERS = [dtype for dtype in DTYPES if "float" not in dtype]
# NumPy computes float functions of these dtypes in float64.
WIDE_DTYPES = ["int32", "uint32", "int64", "uint64", "float64"]
# The only refusals that are allowed: a pattern for the case, and the dtypes that it is refused for.
REFUSED = {
    r"np\.arc(sin|cos|tan)\(": WIDE_DTYPES,
    r"erf": [*INTEGERS, "float16", *WIDE_DTYPES],
    r"np\.power\(x, y|2 \*\* x|reciprocal": INTEGERS,
    r"max|min|ptp|sort|median|x < -1|x\.shape\[0\] >": ["uint64"],
}

REDUCTIONS = (
    "sum prod max amax min amin any all count_nonzero ptp mean var std nansum nanmean nanmax nanmin"
)
AXIS_CASES = [
    *(
        f"np.{f}(x), np.{f}(x, 1), np.{f}(x, axis=(0, -1), keepdims=True), np.{f}(x, axis=())"
        for f in REDUCTIONS.split()
    ),
    *(f"np.{f}(x, 0), np.{f}(x[0, 0, 0])" for f in ("sum", "prod", "any", "all", "mean")),
    *(
        f"np.{f}(x), np.{f}(x, -1), np.{f}(x, 0, keepdims=True), np.{f}(x, keepdims=True)"
        for f in ("argmax", "argmin", "median")
    ),
    *(
        f"np.{f}.reduce(x), np.{f}.reduce(x, axis=(1, 2), keepdims=True)"
        for f in ("add", "multiply", "maximum", "minimum", "logical_and", "logical_or")
    ),
    "x.max(-1), x.argmin(1), x.min(axis=1)",
    "np.mean([x, y], 0), np.max([x, y], axis=0), np.sum((x, y)), np.linalg.norm([x, y], axis=0)",
    "x.sum(1, dtype=np.float64), x.mean(-1), x.std(axis=2, ddof=1), x.var(0, ddof=3)",
    "np.cumsum(x), x.cumsum(1), np.diff(x), np.diff(x, 2, axis=0)",
    "np.sort(x), np.sort(x, 0), np.sort(x, None), np.argsort(x, 1, kind='stable')",
    "np.average(x), np.average(x, 1, abs(y * 1.0) + 1), np.average(x, -1, np.arange(x.shape[2]) + 1)",
    "np.linalg.norm(x), np.linalg.norm(x, axis=-1, keepdims=True), np.linalg.norm(x, 'fro', (1, 2))",
    "[np.linalg.norm(x, p, 1) for p in (0, 1, 2, 3, np.inf, -np.inf)]",
    "x @ y.mT, np.matmul(x, y[0].T), x @ y[0, 0], x[0, :, 0] @ y, x[0, 0] @ y[0, 0]",
    "x[:, 0].T @ y[:, 1], x[:, 0, 0] @ y[:, 0], x[:, 0] @ np.ones(x.shape[2], np.float32)",
    "np.dot(x, y.mT), x.dot(np.ones((x.shape[2], 2))), np.dot(x, 2), np.dot(x[:, 0, 0], y[:, 0, 0])",
    "np.inner(x, y), np.outer(x, y[:, 0]), np.tensordot(x, y, ([0, 2], [0, 2]))",
    "np.einsum('nij,nkj->nik', x, y), np.einsum('...j,...j', x, y), np.einsum('bac', x)",
    "np.einsum('nij,nik,nil->jl', x, y, x, optimize=True), np.einsum('nii', x[:, :2, :2])",
    "np.einsum('n...,n...->...', x, y[:, :1]), np.einsum('i,j', x[:, 0, 0], y[:, 0, 0])",
]
SOFTMAX_CASES = [
    f"special.{f}(x), special.{f}(x, axis=1), special.{f}(x, -1), special.{f}(x, (1, 2))"
    for f in ("softmax", "log_softmax", "logsumexp")
]
PROMOTION_CASES = [
    "1 - x, x * 2, 2.5 * x, x / 2, 1 / x, x + True, x + np.float32(1), x * np.ones(1, np.int8)",
    "x // 3, 7 // x, x % 3, 7 % x, *divmod(x, y), x // 0.1, x % -2.5",
    "x ** 2 * 1.0, x ** 3, x ** 0, x ** 0.5, x ** -1.0, 2.0 ** x",
    "2 ** x",
    "-x, +x, abs(x), -(-x)",
    "~x, x & y, 1 | x, x ^ y, x << 1, 64 >> x",
    "x == y, x != 1, 1 < x, x <= 0.5, x >= 300, (x > 0) & (y < 1)",
    "x < -1, x == -1",
    "x.shape[0] > x, x / x.shape[0], x * len(x), x * (x.shape[1] / 2), x / np.sqrt(x.shape[2])",
    "x + x.size, x - x.shape[1] ** -1, x * (x.ndim + np.ndim(x) + np.size(x, 1) + np.shape(x)[0])",
    "x + y.astype(np.int8), x * y.astype(np.float32), np.add(x, y, dtype=np.float64)",
    "[np.astype(x > 0, t) for t in (np.uint8, float)] + [x.astype(t) for t in (bool, 'f2', 'f4')]",
    "x.astype(np.float16).astype(np.float64), x.astype(bool).astype(x.dtype)",
    "np.where(x > 0, x, 0), np.where(y, 1.5, x), np.where(x, 1, 2), np.where(y[:, :1], x, y)",
    "np.clip(x, 0, 1), x.clip(0.5), np.clip(x, None, 2), np.clip(x, y, 2), np.clip(x, 3, 1)",
    "np.clip(x, -1000, 1000), np.clip(x, min=np.float64(0.1), max=1), np.clip(x, 0, np.nan)",
    "np.nan_to_num(x), np.nan_to_num(x, nan=1, posinf=2), np.isclose(x, y), np.isclose(x, 1, atol=1)",
]
ROUNDING_CASES = ["np.round(x), x.round(1), np.around(x, -1)"]
MOVEMENT_CASES = [
    "x[0], x[-1, 1], x[..., 0], x[:, None, ..., None], x[0, 1, -1], x[()], x[...]",
    "x[1:], x[:-2], x[::2, 1:-1], x[5:1], x[-99:99], x[: len(x) // 2], x[:, x.shape[1] - 1]",
    "x[::-1], x[:, ::-2], x[-99::-1], x[99:0:-1], x[-1:-3:-1], x[:-99:-3], x[len(x) - 2 :: -1]",
    "x[:, [0, -1]], x[..., [[0], [1]]], x[:, [0, 1], [1, 0]], x[:, 0, [1, 1]], x[:, []]",
    "x[0, :, [1, 0]], x[[0, 1], :, [[1], [0]]], x[[0], None, 1], x[:, [0], ..., [1]], x[[1, 0], 1:]",
    "x[np.arange(len(x)), (y[:, 0, 0] > 0) * 1], x[np.arange(x.shape[0]), :, 0]",
    "x[:, 0][np.arange(len(x)), (y[:, 0, 0] > 0) * -1], x[:, 0][np.arange(len(x)), [1]]",
    "x[:, 0][np.arange(len(y[1:])), (y[:, 0, 0] > 0)[1:] * 1], x[:1, 0][np.arange(1), [0, 1]]",
    "x[:, 0][np.arange(len(k := (y[1:, 0, 0] > 0) * 1)), k]",
    "x[y > 0], x[y[:, 0, 0] > 0], x[y[..., 0] > 0, 1:], x[:, y.any((0, 2))], x[x > 0].sum()",
    "*np.nonzero(x), *np.where(y[:, 0]), np.eye(2)[(x > 0) * 1], np.array([5, 7])[(x > 0) * 1]",
    "np.take(x, [1, 0], 1), x.take(-1), np.take([1.5, 2], (x > 0) * 1)",
    "np.take_along_axis(x, (y > 0) * 1, 1), np.take_along_axis(x, (y[:1, :, :1] > 0) * -1, -1)",
    "np.take_along_axis(x[:1], (y > 0) * 1, 2), np.take_along_axis(x, (y[:, 0, 0] > 0) * 1, None)",
    "x.reshape(-1), x.reshape(x.shape[0], -1), np.reshape(x, (-1, x.shape[2])), x.flatten()",
    "x.reshape(x.shape[:1] + (x.shape[1] * x.shape[2],)), np.ravel(x), x.reshape(x.shape[::-1])",
    "x.reshape(-1, np.prod(x.shape[1:])), x[0, 0, 0].reshape(1, 1), x[:1, :1, :1].reshape(())",
    "x.T, x.transpose(1, 0, 2), np.transpose(x, (-1, 0, 1)), np.matrix_transpose(x), np.copy(x)",
    "np.swapaxes(x, 0, -1), np.moveaxis(x, 0, -1), np.moveaxis(x, [0, 1], [2, 0])",
    "np.expand_dims(x, (0, -1)), np.squeeze(x[:, :1], 1), x.sum(0, keepdims=True).squeeze()",
    "np.atleast_1d(x.any()), np.atleast_2d(x[:, 0, 0]), np.broadcast_to(x[:, :1], (2, *x.shape))",
    "np.flip(x), np.flip(x, 1), np.fliplr(x), np.flipud(x), np.triu(x), np.tril(x, -1)",
    "np.concatenate([x, y]), np.concatenate((x, y * 1.5), -1), np.concatenate([x, [1]], None)",
    "np.stack([x, y]), np.stack([x, y], axis=-1), np.hstack([x, y]), np.vstack([x[:, 0, 0]] * 2)",
    "np.column_stack([x[:, 0], y[:, 0, 0]]), np.append(x, 1), np.append(x, y, 1)",
    "np.dstack([x, y]), np.dstack([x[:, 0, 0]] * 2), np.select([x > 1, y > 0], [x, 2.5], -1)",
    "*np.split(x, [1, -1], axis=2), *np.split(np.hstack([x, y]), 2, 1)",
    "np.tile(x, 2), np.tile(x, (2, 1, 1, 3)), np.repeat(x, 2, 1), x.repeat(2), x.repeat(len(x), -1)",
    "np.roll(x, 1), np.roll(x, -7, 0), np.roll(x, (1, 2), (1, 2))",
    "np.pad(x, 1), np.pad(x, ((0, 0), (1, 2), (0, x.shape[2])), constant_values=1)",
    "[np.pad(x, ((0, 0), (1, 7), (2, 0)), mode) for mode in ('edge', 'reflect', 'wrap')]",
    "np.zeros_like(x), np.ones_like(x, float), np.full_like(x, 2.5), np.empty_like(x)[:0]",
    "np.zeros(x.shape), np.ones((len(x), 1), x.dtype), np.full(len(x), x.any()), np.empty(len(x))[:0]",
    "np.arange(1, len(x), 2), np.eye(len(x)), np.eye(x.shape[1], 2, 1, dtype=x.dtype)",
    "np.array([x, y]), np.asarray(x, np.float32), np.asanyarray(x.shape), np.ascontiguousarray(x.T)",
    "*(row * 2 for row in x.T), np.linspace(0, 1, x.shape[1])",
]


def edge_values(dtype):
    """Return the values at which formulas tend to fail. For floats, inf, -inf and NaN come last."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        top, small = np.finfo(dtype).max, np.finfo(dtype).smallest_normal
        sizes = [0, 1e-3, 0.1, 0.499, 0.5, 0.999, 1, 1.5, 2.5, 3, 8, 20, 80, 1000, 1e-20, small]
        return np.array([*sizes, *np.negative(sizes), top, -top, np.inf, -np.inf, np.nan], dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [0, 1, 2, 3, 7, 64, 100, -1, -2, -7, low, low + 1, high, high - 1, high // 3]
    return np.array([value for value in values if value >= low], dtype)


def sample(rng, dtype, shape, edges):
    """Return random small values, or with `edges` also non-finite floats or extreme integers."""
    values = edge_values(dtype)
    if values.dtype.kind == "f":
        array = (rng.normal(size=shape) * 2).astype(dtype)
        non_finite_share = 0.15 if edges else 0
        is_non_finite = rng.random(shape) < non_finite_share
        return np.where(is_non_finite, rng.choice(values[-3:], shape), array)
    if not edges:
        values = values[abs(values * 1.0) < 8]
    return rng.choice(values, shape)


def random_inputs(dtype, edges=True):
    """Yield pairs `x, y`: an ordinary one, one of other sizes, a batch of one and an empty one."""
    rng = np.random.default_rng(0)
    shapes = [((2, 3, 4), False), ((5, 2, 3), edges), ((1, 3, 4), False), ((0, 3, 4), False)]
    for shape, with_edges in shapes:
        yield sample(rng, dtype, shape, with_edges), sample(rng, dtype, shape, with_edges)


def compare(case, dtype, inputs, slack=0):
    """Compile on the first input, then check each input on which NumPy gives an answer.

    Return how many inputs were checked. `slack` is the absolute tolerance, as a multiple of the
    relative one, for results that can cancel to near 0.
    """
    function = eval(f"lambda x, y: ({case})", {"np": np, "special": special})
    traced = trace(function)
    checked = 0
    for x, y in inputs:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                numpy_results = function(x, y)
            except (TypeError, ValueError, IndexError, OverflowError):
                continue
        try:
            traced_results = traced(x, y)
        except UserError as error:
            allowed = any(re.search(p, case) and dtype in types for p, types in REFUSED.items())
            assert allowed and "cannot trace" in str(error), f"{dtype} {x.shape}: {error}"
            return 0
        if type(numpy_results) not in (tuple, list):
            traced_results, numpy_results = [traced_results], [numpy_results]
        for i, (actual, expected) in enumerate(zip(traced_results, numpy_results, strict=True)):
            assert_same(
                actual, np.asarray(expected), slack, f"output {i}, {dtype} {x.shape}", dtype
            )
        checked += 1
    return checked


def assert_same(actual, expected, slack, note, dtype):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), note
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, note)
        return
    limits = np.finfo(expected.dtype)
    eps = max(limits.eps, np.finfo(dtype).eps) if slack and "float" in dtype else limits.eps
    rtol = float(eps) * (4 if eps > 1e-4 else 16)
    atol = float(limits.smallest_normal) + slack * rtol
    np.testing.assert_allclose(
        actual.astype(float), expected.astype(float), rtol, atol, err_msg=note
    )


@pytest.mark.parametrize("name", UFUNCS)
def test_ufunc_on_every_pair_of_edge_values(name):
    case = f"{name}(x)" if UFUNCS[name].nin == 1 else f"{name}(x, y)"
    slack = 1 if name == "np.logaddexp" else 0
    checked = 0
    for dtype in DTYPES:
        x, y = np.meshgrid(edge_values(dtype), edge_values(dtype))
        checked += compare(case, dtype, [(x, y), (x[:0], y[:0]), (x[:1], y)], slack)
    assert checked


@pytest.mark.parametrize("case", PROMOTION_CASES)
def test_promotion_and_operators(case):
    grids = {dtype: np.meshgrid(edge_values(dtype), edge_values(dtype), [0]) for dtype in DTYPES}
    inputs = {dtype: [(x.astype(dtype), y.astype(dtype))] for dtype, (x, y, _) in grids.items()}
    if "astype(np.int8)" in case:  # a float out of an integer's range has no defined value
        inputs = {dtype: random_inputs(dtype, edges=False) for dtype in DTYPES}
    assert sum(compare(case, dtype, inputs[dtype]) for dtype in DTYPES)


@pytest.mark.parametrize("case", AXIS_CASES)
def test_along_axes(case):
    dtypes = [*COMMON_DTYPES, "int32", "uint64", "float16"]
    exact = not re.search("mean|var|std|average|median|float64|norm", case)
    inputs = {d: random_inputs(d, edges=exact or "float" in d) for d in dtypes}
    assert sum(compare(case, dtype, inputs[dtype], slack=8) for dtype in dtypes)


@pytest.mark.parametrize("case", SOFTMAX_CASES + ROUNDING_CASES)
def test_on_ordinary_values(case):
    assert sum(
        compare(case, d, random_inputs(d, edges=False), slack=1)
        for d in ("int64", "float32", "float64")
    )


@pytest.mark.parametrize("case", MOVEMENT_CASES)
def test_moving_values(case):
    assert all(compare(case, dtype, random_inputs(dtype)) for dtype in ("bool", "int16", "float64"))


def test_every_rule_has_a_case():
    cases = " ".join(
        [
            *UFUNCS,
            *AXIS_CASES,
            *SOFTMAX_CASES,
            *PROMOTION_CASES,
            *ROUNDING_CASES,
            *MOVEMENT_CASES,
            "indexing",
        ]
    )
    names = {function_name(function).replace("scipy.", "") for function in RULES}
    assert not {name for name in names if not re.search(rf"{re.escape(name)}\b", cases)}
