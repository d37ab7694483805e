"""ONNX operators on typed expressions, in which the rules are written: `ops.Add(x, 1)`.

Unlike the public `op`, these know each expression's dtype, and so can deal with the dtypes for
which onnxruntime 1.32 has no CPU kernel. The operator then runs in a wider type, never a narrower
one, and its result is cast back. `workarounds` deals with kernels that answer unlike NumPy.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ndspark.ml.graph.authoring.expression import Expr, OperatorCall, SinceOpset
from ndspark.ml.graph.tracing.refusals import check_dtype

_FLOATS = "float32 float64"
_INTEGERS = "int8 uint8 int16 uint16 int32 uint32 int64 uint64"
# Groups of operators, and the dtypes for which they have a working kernel, narrowest first. An
# operator that is not listed takes any dtype.
_KERNEL_GROUPS = {
    "Acos Asin Atan Erf": "float32",
    "Ceil Cos Exp Floor IsInf IsNaN Log LogSoftmax Pow Reciprocal Round": _FLOATS,
    "Sin Softmax Sqrt Tanh": _FLOATS,
    "Abs Add Div Mod Mul Sub Sign": f"{_INTEGERS} {_FLOATS}",
    "Greater GreaterOrEqual Less LessOrEqual": f"{_INTEGERS} {_FLOATS}",
    "Equal": f"bool {_INTEGERS} {_FLOATS}",
    "ArgMax ArgMin ReduceMax ReduceMin": f"uint8 int32 int64 {_FLOATS}",
    "Clip Max Min": f"uint8 int32 int64 uint64 {_FLOATS}",
    "CumSum MatMul Neg ReduceProd ReduceSum TopK": f"int32 int64 {_FLOATS}",
    "Where": f"uint8 int32 int64 {_FLOATS}",
    "BitShift": "uint64",
}
_KERNEL_DTYPES = {
    op_type: [np.dtype(dtype) for dtype in dtypes.split()]
    for op_types, dtypes in _KERNEL_GROUPS.items()
    for op_type in op_types.split()
}
# These give the same bits for uint64 as for int64, so the int64 kernel serves both.
_SAME_FOR_UNSIGNED = {"CumSum", "MatMul", "Neg", "Where"}
_RETURN_BOOL = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsInf", "IsNaN"}
_RETURN_INT64 = {"ArgMax", "ArgMin", "NonZero", "Shape", "Size"}

# As the end of a Slice, this means the end of the axis, whatever its size.
END_OF_AXIS = np.iinfo(np.int64).max


class MissingKernel(Exception):
    """No exact kernel exists for a dtype. `dispatch` refuses the NumPy call that needed it."""


def constant(value: Any, dtype: Any = np.int64) -> Expr:
    return Expr(np.array(value).astype(dtype), np.dtype(dtype))


def cast(x: Expr, dtype: Any) -> Expr:
    """Convert to a dtype. A constant is converted at once, with no Cast in the graph."""
    dtype = np.dtype(dtype)
    check_dtype(dtype)
    if x.dtype == dtype:
        return x
    if isinstance(x.source, np.ndarray):
        return constant(x.source, dtype)
    return Expr(OperatorCall("Cast", (x,), {"to": dtype}), dtype)


def call(op_type: str, *operands: Any, **keywords: Any) -> Expr:
    """Apply an operator to operands of one dtype, which Python numbers among them take on.

    Attributes, and inputs of another type such as indices, are passed by keyword.
    """
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Expr))
    wide_dtype = kernel_dtype(op_type, dtype)
    inputs = []
    for operand in operands:
        expr = operand if isinstance(operand, Expr) else constant(operand, dtype)
        inputs.append(cast(expr, wide_dtype))
    if op_type == "Where":
        # Where is the one operator whose input of another type comes first.
        inputs.insert(0, keywords.pop("condition"))
    operator_call = OperatorCall(op_type, tuple(inputs), keywords)
    if op_type in _RETURN_BOOL:
        return Expr(operator_call, np.dtype(bool))
    if op_type in _RETURN_INT64:
        return Expr(operator_call, np.dtype(np.int64))
    return cast(Expr(operator_call, wide_dtype), dtype)


def kernel_dtype(op_type: str, dtype: np.dtype) -> np.dtype:
    """Return the narrowest dtype in which the operator computes exact results for `dtype`."""
    for candidate in _KERNEL_DTYPES.get(op_type, [dtype]):
        # NumPy calls int64 to float64 a safe cast, but it rounds. So integers stay integers.
        if np.can_cast(dtype, candidate) and (dtype.kind == "f") == (candidate.kind == "f"):
            return candidate
    if dtype == np.uint64 and op_type in _SAME_FOR_UNSIGNED:
        return np.dtype(np.int64)
    raise MissingKernel(f"onnxruntime has no exact {op_type} for {dtype}")


class _TypedOperators:
    """Makes `ops.Add(x, 1)` mean `call("Add", x, 1)`."""

    def __getattr__(self, op_type: str) -> Callable[..., Expr]:
        return functools.partial(call, op_type)


ops = _TypedOperators()


def where(condition: Expr, if_true: Any, if_false: Any) -> Expr:
    return ops.Where(if_true, if_false, condition=condition)


def negative(x: Expr) -> Expr:
    """Negate, and cancel a double negation such as the one inside `expit(-x)`."""
    if isinstance(x.source, OperatorCall) and x.source.op_type == "Neg":
        return x.source.operands[0]
    return ops.Neg(x)


def axis_size(x: Expr, axis: int) -> Expr:
    return ops.Gather(ops.Shape(x), indices=axis)


def shape_with_unit_axis(x: Expr, axis: int) -> Expr:
    """Return the shape of `x` as a vector, with 1 in place of the size of one axis."""
    return ops.ScatterElements(ops.Shape(x), indices=[axis], updates=[1])


def reshape(x: Expr, shape: Expr) -> Expr:
    # Without `allowzero`, ONNX reads a size of 0 as "the same as the input's".
    return ops.Reshape(x, shape=shape, allowzero=SinceOpset(14, 1))


def flip(x: Expr, axis: int) -> Expr:
    return ops.Slice(x, starts=[-1], ends=[-END_OF_AXIS], axes=[axis], steps=[-1])


def reduce(op_type: str, x: Expr, axes: Sequence[int], keepdims: bool) -> Expr:
    """Apply an operator such as ReduceSum. No axes means no change, where to ONNX it means all."""
    if not axes:
        return x
    return call(op_type, x, axes=list(axes), keepdims=int(keepdims))


def reduce_any(mask: Expr, axes: Sequence[int], keepdims: bool) -> Expr:
    return reduce("ReduceMax", mask, axes, keepdims)
