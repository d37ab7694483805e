"""Rules for the functions of `scipy.special`. Most are ufuncs, and so need only a formula.

`expected` is NumPy's own result on the example values: `rules/__init__.py` has a rule's contract.
"""

from typing import Any

import numpy as np
from scipy import special

from ndspark.ml.graph.authoring.expression import Expr
from ndspark.ml.graph.tracing import workarounds
from ndspark.ml.graph.tracing.kernels import ops, where
from ndspark.ml.graph.tracing.registry import ShapedExpr, rule
from ndspark.ml.graph.tracing.rules import formulas
from ndspark.ml.graph.tracing.rules.operands import as_expr, normalize_axes
from ndspark.ml.graph.tracing.rules.ufuncs import register_ufuncs

# A float32 overflows near exp(88). A ratio whose logarithm is within this bound has not.
_SAFE_LOG_RATIO = 80


def _log_expit(x: Expr) -> Expr:
    """Compute log(sigmoid(x)) as min(x, 0) - log1p(exp(-|x|)), which cannot overflow."""
    return ops.Sub(ops.Min(x, 0), formulas.log1p(ops.Exp(ops.Neg(ops.Abs(x)))))


def _logit(p: Expr) -> Expr:
    """Compute log(p / (1 - p)). That loses digits near 0.5, where 2 arctanh(2p - 1) does not."""
    direct = ops.Log(ops.Div(p, ops.Sub(1, p)))
    by_arctanh = ops.Mul(formulas.arctanh(ops.Sub(ops.Mul(p, 2), 1)), 2)
    # 2p - 1 is exact from 0.25 upward, but would round a smaller p.
    return where(ops.Less(p, 0.25), direct, by_arctanh)


def _times_logarithm(x: Expr, y: Expr, logarithm: Expr) -> Expr:
    """Multiply `x` by a logarithm of `y`, and give 0 wherever `x` is 0, unless `y` is NaN."""
    y_is_number = ops.Equal(y, y)
    return where(ops.And(ops.Equal(x, 0), y_is_number), 0, ops.Mul(x, logarithm))


def _entr(x: Expr) -> Expr:
    """Compute -x log(x), which SciPy defines as minus infinity for a negative x."""
    return where(ops.Less(x, 0), -np.inf, ops.Neg(_times_logarithm(x, x, ops.Log(x))))


def _rel_entr(x: Expr, y: Expr) -> Expr:
    """Compute x log(x / y), with SciPy's values where `x` or `y` is not positive."""
    result = ops.Mul(x, _log_of_ratio(x, y))
    result = where(ops.Or(ops.Less(x, 0), ops.LessOrEqual(y, 0)), np.inf, result)
    result = where(ops.And(ops.Equal(x, 0), ops.GreaterOrEqual(y, 0)), 0, result)
    return where(ops.Or(ops.IsNaN(x), ops.IsNaN(y)), np.nan, result)


def _log_of_ratio(x: Expr, y: Expr) -> Expr:
    """Compute log(x / y) accurately, also where the ratio is near 1 or would overflow."""
    ratio = ops.Div(x, y)
    direct = ops.Log(ratio)
    is_in_range = ops.Less(ops.Abs(direct), _SAFE_LOG_RATIO)
    far_from_one = where(is_in_range, direct, ops.Sub(ops.Log(x), ops.Log(y)))
    near_one = formulas.log1p(ops.Div(ops.Sub(x, y), y))
    return where(ops.And(ops.Greater(ratio, 0.5), ops.Less(ratio, 2)), near_one, far_from_one)


register_ufuncs(
    {
        special.expit: workarounds.sigmoid,
        special.log_expit: _log_expit,
        special.logit: _logit,
        special.erf: ops.Erf,
        special.xlogy: lambda x, y: _times_logarithm(x, y, ops.Log(y)),
        special.xlog1py: lambda x, y: _times_logarithm(x, y, formulas.log1p(y)),
        special.entr: _entr,
        special.rel_entr: _rel_entr,
    }
)


@rule(special.softmax)
def _softmax(expected: Any, x: Any, axis: Any = None) -> Any:
    """Use ONNX's Softmax where it applies, which is to floats along one axis."""
    axes = normalize_axes(axis, x.ndim)
    if len(axes) == 1 and x.dtype.kind == "f":
        return ShapedExpr(ops.Softmax(x.expr, axis=axes[0]), x.shape)
    exponentials = np.exp(x - np.max(x, axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


@rule(special.log_softmax)
def _log_softmax(expected: Any, x: Any, axis: Any = None) -> Any:
    axes = normalize_axes(axis, x.ndim)
    if len(axes) == 1 and x.dtype.kind == "f":
        return ShapedExpr(workarounds.log_softmax(as_expr(x, expected.dtype), axes[0]), x.shape)
    shifted = x - np.max(x, axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@rule(special.logsumexp)
def _logsumexp(expected: Any, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = np.atleast_1d(a.astype(expected.dtype))
    maximum = np.max(a, axis, keepdims=True)
    # Each maximum would add 1 to the sum, and round the small terms away. So the maxima are
    # counted apart, and the rest goes through log1p.
    is_maximum = a == maximum
    count = is_maximum.sum(axis, dtype=expected.dtype, keepdims=True)
    rest = np.where(is_maximum, 0, np.exp(a - maximum)).sum(axis, keepdims=True)
    result = np.log1p(rest / count) + np.log(count) + maximum
    result = np.where(np.isinf(maximum), maximum, result)
    return result if keepdims else np.squeeze(result, tuple(normalize_axes(axis, a.ndim)))
