"""Rules for NumPy's ufuncs, such as `np.add` and `np.exp`, and so for Python's operators too.

All ufuncs broadcast and promote alike, so one function does that for them. Each needs only a
formula, which maps the expressions of its operands to that of its result.

Each rule's `expected` is NumPy's own result on the examples. `rules/__init__.py` has the contract.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ndspark.ml.graph.authoring.expression import Expr
from ndspark.ml.graph.tracing import kernels
from ndspark.ml.graph.tracing.kernels import cast, ops, where
from ndspark.ml.graph.tracing.refusals import refuse
from ndspark.ml.graph.tracing.registry import ShapedExpr, rule
from ndspark.ml.graph.tracing.rules import formulas
from ndspark.ml.graph.tracing.rules.operands import as_tensor, broadcast_shapes
from ndspark.ml.graph.tracing.tensor import TracedTensor
from ndspark.ml.graph.tracing.value import is_python_number

Formula = Callable[..., Expr]


def register_ufuncs(table: dict[Any, Formula]) -> None:
    """Register ufuncs by their formulas, which get operands of the dtype that NumPy would use."""
    for ufunc, formula in table.items():
        rule(ufunc)(functools.partial(_apply_formula, ufunc, formula))


def _apply_formula(
    ufunc: np.ufunc, formula: Formula, expected: Any, *args: Any, dtype: Any = None
) -> ShapedExpr:
    """The rule of every ufunc: promote the operands as NumPy does, and apply the formula."""
    operands = [as_tensor(value) for value in args]
    dtypes = _promoted_dtypes(ufunc, operands, dtype)
    exprs = [cast(x.expr, promoted) for x, promoted in zip(operands, dtypes, strict=True)]
    if dtypes[0] == np.float16:
        # NumPy too computes float16 in float32, and rounds once at the end. `dispatch` does that
        # rounding, when it casts the result to the dtype of `expected`.
        exprs = [cast(expr, np.float32) for expr in exprs]
    return ShapedExpr(formula(*exprs), broadcast_shapes(*(x.shape for x in operands)))


def _promoted_dtypes(ufunc: np.ufunc, operands: list[TracedTensor], dtype: Any) -> list[np.dtype]:
    """Return the dtype in which NumPy would read each operand, given the call's `dtype=`."""
    # `resolve_dtypes` takes the types `int` and `float` themselves for weakly promoted numbers.
    operand_types = [
        type(x.example) if is_python_number(x) and x.dtype != bool else x.dtype for x in operands
    ]
    unconstrained_inputs = (None,) * len(operands)
    signature = (*unconstrained_inputs, None if dtype is None else np.dtype(dtype))
    *input_dtypes, _ = ufunc.resolve_dtypes((*operand_types, None), signature=signature)
    if ufunc in _COMPARISONS and all(x.dtype.kind in "iu" for x in operands):
        common_dtype = _integer_dtype_for_both(ufunc, operands)
        return [common_dtype, common_dtype]
    return input_dtypes


def _integer_dtype_for_both(ufunc: np.ufunc, operands: list[TracedTensor]) -> np.dtype:
    """Return an integer dtype that holds both sides of a comparison.

    NumPy compares integers by value, even a uint8 array with -1 or 300.
    """
    dtypes = []
    for x in operands:
        # A traced size is a Python number too, but its value varies with the inputs.
        is_literal = is_python_number(x) and not x.dependencies
        dtypes.append(np.min_scalar_type(x.example) if is_literal else x.dtype)
    common_dtype = np.result_type(*dtypes)
    if common_dtype.kind != "f":
        return common_dtype
    # The smallest type of a large positive literal is uint64, though it may fit int64 too.
    if all(np.can_cast(x.dtype, np.int64) for x in operands):
        return np.dtype(np.int64)
    raise refuse(f"np.{ufunc.__name__} of uint64 and a signed integer", "Give both one dtype.")


def _by_dtype(
    default: Formula, *, boolean: Formula | None = None, floating: Formula | None = None
) -> Formula:
    """Return a formula that uses `boolean` for bools, `floating` for floats, and else `default`."""

    def formula(*operands: Expr) -> Expr:
        kind = operands[0].dtype.kind
        if kind == "b" and boolean is not None:
            return boolean(*operands)
        if kind == "f" and floating is not None:
            return floating(*operands)
        return default(*operands)

    return formula


def _on_truth_values(formula: Formula) -> Formula:
    """Extend a formula for bools to numbers, of which all but 0 are true."""
    return lambda *operands: formula(*(cast(operand, bool) for operand in operands))


def _skipping_nan(formula: Formula) -> Formula:
    """Change a formula of two operands to give the other operand where one is NaN."""
    return lambda a, b: where(ops.IsNaN(a), b, where(ops.IsNaN(b), a, formula(a, b)))


def _identity(x: Expr) -> Expr:
    return x


def _all_false(x: Expr) -> Expr:
    """Return False for each element."""
    return ops.Less(x, x)


def _all_true(x: Expr) -> Expr:
    """Return True for each element of an array that cannot hold NaN."""
    return ops.Equal(x, x)


def _to_radians(x: Expr) -> Expr:
    return ops.Mul(x, math.pi / 180)


def _to_degrees(x: Expr) -> Expr:
    return ops.Mul(x, 180 / math.pi)


_COMPARISONS: dict[Any, Formula] = {
    np.equal: ops.Equal,
    np.not_equal: lambda a, b: ops.Not(ops.Equal(a, b)),
    np.less: ops.Less,
    np.less_equal: ops.LessOrEqual,
    np.greater: ops.Greater,
    np.greater_equal: ops.GreaterOrEqual,
}
register_ufuncs(_COMPARISONS)
register_ufuncs(
    {
        np.add: _by_dtype(ops.Add, boolean=ops.Or),
        np.subtract: ops.Sub,
        np.multiply: _by_dtype(ops.Mul, boolean=ops.And),
        np.divide: ops.Div,
        np.floor_divide: formulas.floor_divide,
        np.remainder: formulas.remainder,
        np.fmod: formulas.fmod,
        np.power: formulas.power,
        np.float_power: formulas.power,
        np.negative: kernels.negative,
        np.positive: _identity,
        np.absolute: _by_dtype(ops.Abs, boolean=_identity),
        np.fabs: ops.Abs,
        np.sign: ops.Sign,
        np.square: lambda x: ops.Mul(x, x),
        np.sqrt: ops.Sqrt,
        np.reciprocal: ops.Reciprocal,
        np.hypot: formulas.hypot,
        np.maximum: ops.Max,
        np.minimum: ops.Min,
        np.fmax: _by_dtype(ops.Max, floating=_skipping_nan(ops.Max)),
        np.fmin: _by_dtype(ops.Min, floating=_skipping_nan(ops.Min)),
        np.floor: _by_dtype(_identity, floating=ops.Floor),
        np.ceil: _by_dtype(_identity, floating=ops.Ceil),
        np.trunc: _by_dtype(_identity, floating=formulas.trunc),
        np.rint: ops.Round,
        np.exp: ops.Exp,
        np.exp2: lambda x: ops.Pow(2, x),
        np.expm1: formulas.expm1,
        np.log: ops.Log,
        np.log1p: formulas.log1p,
        np.log2: lambda x: formulas.logarithm(x, 2),
        np.log10: lambda x: formulas.logarithm(x, 10),
        np.logaddexp: formulas.logaddexp,
        np.deg2rad: _to_radians,
        np.radians: _to_radians,
        np.rad2deg: _to_degrees,
        np.degrees: _to_degrees,
        np.sin: ops.Sin,
        np.cos: ops.Cos,
        # onnxruntime has no Tan or Sinh for float64, so they are built from other operators.
        np.tan: lambda x: ops.Div(ops.Sin(x), ops.Cos(x)),
        np.arcsin: ops.Asin,
        np.arccos: ops.Acos,
        np.arctan: ops.Atan,
        np.sinh: lambda x: ops.Mul(ops.Tanh(x), formulas.cosh(x)),
        np.cosh: formulas.cosh,
        np.tanh: ops.Tanh,
        np.arcsinh: formulas.arcsinh,
        np.arctanh: formulas.arctanh,
        np.isnan: _by_dtype(_all_false, floating=ops.IsNaN),
        np.isinf: _by_dtype(_all_false, floating=ops.IsInf),
        np.isfinite: _by_dtype(_all_true, floating=formulas.is_finite),
        np.logical_and: _on_truth_values(ops.And),
        np.logical_or: _on_truth_values(ops.Or),
        np.logical_xor: _on_truth_values(ops.Xor),
        np.logical_not: _on_truth_values(ops.Not),
        np.bitwise_and: _by_dtype(ops.BitwiseAnd, boolean=ops.And),
        np.bitwise_or: _by_dtype(ops.BitwiseOr, boolean=ops.Or),
        np.bitwise_xor: _by_dtype(ops.BitwiseXor, boolean=ops.Xor),
        np.invert: _by_dtype(ops.BitwiseNot, boolean=ops.Not),
        np.left_shift: lambda a, b: formulas.shift(a, b, "LEFT"),
        np.right_shift: lambda a, b: formulas.shift(a, b, "RIGHT"),
    }
)
