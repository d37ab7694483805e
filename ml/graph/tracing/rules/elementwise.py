"""Rules for the functions that work element by element but are not ufuncs, such as `np.where`.

`expected` is NumPy's own result on the example values: `rules/__init__.py` has a rule's contract.
"""

import operator
from typing import Any

import numpy as np

from ndspark.ml.graph.tracing.kernels import ops, where
from ndspark.ml.graph.tracing.registry import ShapedExpr, rule
from ndspark.ml.graph.tracing.rules.operands import as_expr, as_tensor, broadcast_shapes
from ndspark.ml.graph.tracing.value import is_python_number


@rule(np.where)
def _where(expected: Any, condition: Any, x: Any = None, y: Any = None, /) -> Any:
    if x is None:
        return np.nonzero(condition)
    expr = where(as_expr(condition, bool), as_expr(x, expected.dtype), as_expr(y, expected.dtype))
    shapes = [as_tensor(value).shape for value in (condition, x, y)]
    return ShapedExpr(expr, broadcast_shapes(*shapes))


@rule(np.select)
def _select(expected: Any, condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    result: Any = as_tensor(default).astype(expected.dtype)
    # The first condition that holds wins, so it is applied last.
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = np.where(condition, as_tensor(choice).astype(expected.dtype), result)
    return result


@rule(np.clip)
def _clip(
    expected: Any, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    low = min if a_min is None else a_min
    high = max if a_max is None else a_max
    bounds = [as_tensor(bound) for bound in (low, high) if bound is not None]
    if expected.dtype.kind in "iu" and any(map(is_python_number, bounds)):
        return _clip_integers(a, low, high, expected.dtype)

    # One Clip node serves the usual case. The test `low <= high` also rules out a bound of NaN.
    are_constant_scalars = not any(bound.ndim or bound.dependencies for bound in bounds)
    if len(bounds) == 2 and are_constant_scalars and low <= high:
        exprs = [as_expr(value, expected.dtype) for value in (a, low, high)]
        return ShapedExpr(ops.Clip(*exprs), a.shape)
    if expected.dtype.kind == "f":
        a = a.astype(expected.dtype)
    return _apply_bounds(a, low, high)


def _clip_integers(array: Any, low: Any, high: Any, dtype: np.dtype) -> Any:
    """Clip to Python ints, which may lie outside the dtype, as -1000 does for uint8."""
    limits = np.iinfo(dtype)
    if type(low) is int and low <= limits.min:
        low = None
    if type(high) is int and high >= limits.max:
        high = None
    widest_dtype = np.uint64 if dtype == np.uint64 else np.int64
    return _apply_bounds(array.astype(widest_dtype), low, high)


def _apply_bounds(array: Any, low: Any, high: Any) -> Any:
    if low is not None:
        array = np.maximum(array, low)
    if high is not None:
        array = np.minimum(array, high)
    return array


@rule(np.round, np.around)
def _round(expected: Any, a: Any, decimals: Any = 0) -> Any:
    decimals = operator.index(decimals)
    if a.dtype.kind in "iu" and decimals >= 0:
        return a
    scale = 10.0 ** abs(decimals)
    if decimals > 0:
        return np.rint(a * scale) / scale
    return np.rint(a / scale) * scale


@rule(np.nan_to_num)
def _nan_to_num(
    expected: Any, x: Any, *, nan: Any = 0, posinf: Any = None, neginf: Any = None
) -> Any:
    if x.dtype.kind != "f":
        return x
    largest = np.finfo(x.dtype).max
    result = np.where(x == np.inf, largest if posinf is None else posinf, x)
    result = np.where(x == -np.inf, -largest if neginf is None else neginf, result)
    return np.where(np.isnan(x), nan, result)


@rule(np.isclose)
def _isclose(
    expected: Any, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Any:
    # Multiplying by 1.0 makes integers floats, so that the difference cannot wrap around.
    b = operator.mul(as_tensor(b), 1.0)
    within_tolerance = abs(a - b) <= atol + rtol * abs(b)
    close = (within_tolerance & np.isfinite(b)) | np.equal(a, b)
    if equal_nan:
        return close | (np.isnan(a) & np.isnan(b))
    return close
