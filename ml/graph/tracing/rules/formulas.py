"""Formulas for the ufuncs that ONNX lacks, or defines otherwise than NumPy.

Each takes expressions of one dtype. Many are longer than the textbook's formula, because that
would overflow, or lose its digits near 0, where NumPy does not.
"""

import functools
import math

import numpy as np

from ndspark.ml.graph.authoring.expression import Expr
from ndspark.ml.graph.tracing import kernels, workarounds
from ndspark.ml.graph.tracing.kernels import cast, ops, where
from ndspark.ml.graph.tracing.refusals import refuse

# From here on x² + 1 rounds to x² even in float64, so arcsinh(x) is log(2x).
_ARCSINH_LARGE = 1e9
_SHIFT_BITS = 64  # Every shift is done in uint64.


def is_finite(x: Expr) -> Expr:
    return ops.Less(ops.Abs(x), np.inf)


def trunc(x: Expr) -> Expr:
    return where(ops.Less(x, 0), ops.Ceil(x), ops.Floor(x))


def log1p(x: Expr) -> Expr:
    """Compute log(1 + x), and for small x correct it by the rounding error of 1 + x."""
    one_plus_x = ops.Add(x, 1)
    relative_error = ops.Div(ops.Sub(ops.Sub(one_plus_x, 1), x), one_plus_x)
    return ops.Sub(ops.Log(one_plus_x), where(ops.Less(ops.Abs(x), 1), relative_error, 0))


def expm1(x: Expr) -> Expr:
    """Compute exp(x) - 1. For small x, scaling it by x / log(exp(x)) cancels its rounding error."""
    exp = ops.Exp(x)
    direct = ops.Sub(exp, 1)
    corrected = where(ops.Equal(exp, 1), x, ops.Mul(direct, ops.Div(x, ops.Log(exp))))
    return where(ops.Less(ops.Abs(x), 1), corrected, direct)


def logarithm(x: Expr, base: int) -> Expr:
    """Compute a logarithm that is exact at the powers of the base, as floor(log2(x)) needs."""
    approximate = ops.Div(ops.Log(x), math.log(base))
    nearest_integer = ops.Round(approximate)
    return where(ops.Equal(ops.Pow(base, nearest_integer), x), nearest_integer, approximate)


def logaddexp(a: Expr, b: Expr) -> Expr:
    """Compute log(exp(a) + exp(b)) as max(a, b) + log1p(exp(-|a - b|))."""
    # The difference of two equal infinities must be 0 here, not NaN.
    difference = where(ops.Equal(a, b), 0, ops.Sub(a, b))
    return ops.Add(ops.Max(a, b), log1p(ops.Exp(ops.Neg(ops.Abs(difference)))))


def cosh(x: Expr) -> Expr:
    """Compute (exp(x) + exp(-x)) / 2 from exp(|x| / 2), as exp(x) overflows before cosh does."""
    root = ops.Exp(ops.Mul(ops.Abs(x), 0.5))
    return ops.Add(ops.Mul(ops.Mul(root, 0.5), root), ops.Div(ops.Div(0.5, root), root))


def arcsinh(x: Expr) -> Expr:
    """Compute log(x + sqrt(x² + 1)), in one form for ordinary x and one where x² may overflow."""
    magnitude = ops.Abs(x)
    square = ops.Mul(magnitude, magnitude)
    root_minus_one = ops.Div(square, ops.Add(ops.Sqrt(ops.Add(square, 1)), 1))
    ordinary = log1p(ops.Add(magnitude, root_minus_one))
    large = ops.Add(ops.Log(magnitude), math.log(2))
    return ops.Mul(ops.Sign(x), where(ops.Less(magnitude, _ARCSINH_LARGE), ordinary, large))


def arctanh(x: Expr) -> Expr:
    return ops.Mul(ops.Sub(log1p(x), log1p(ops.Neg(x))), 0.5)


def hypot(a: Expr, b: Expr) -> Expr:
    """Compute sqrt(a² + b²) with the larger operand factored out, so that no square overflows."""
    larger = ops.Max(ops.Abs(a), ops.Abs(b))
    smaller = ops.Min(ops.Abs(a), ops.Abs(b))
    ratio = where(ops.Equal(larger, 0), 0, ops.Div(smaller, larger))
    result = ops.Mul(larger, ops.Sqrt(ops.Add(ops.Mul(ratio, ratio), 1)))
    return where(ops.Or(ops.IsInf(a), ops.IsInf(b)), np.inf, result)


def fmod(a: Expr, b: Expr) -> Expr:
    """Return the remainder of a division toward zero, which has the sign of `a`."""
    if a.dtype.kind == "f":
        return ops.Mod(a, b, fmod=1)
    _, rest = workarounds.divide_integers(a, b)
    return rest


def remainder(a: Expr, b: Expr) -> Expr:
    """Return the remainder of a division that rounds down, which has the sign of `b`."""
    rest = fmod(a, b)
    return where(_was_rounded_up(rest, b), ops.Add(rest, b), rest)


def floor_divide(a: Expr, b: Expr) -> Expr:
    if a.dtype.kind != "f":
        quotient, rest = workarounds.divide_integers(a, b)
        return ops.Sub(quotient, cast(_was_rounded_up(rest, b), a.dtype))
    # As in NumPy, the quotient comes from the remainder. floor(a / b) would make 1 // 0.1 ten,
    # but the float 0.1 is a little over a tenth, so it is nine.
    rest = fmod(a, b)
    quotient = ops.Sub(ops.Div(ops.Sub(a, rest), b), cast(_was_rounded_up(rest, b), a.dtype))
    # That is a whole number but for rounding errors, so take the nearest one.
    floor = ops.Floor(quotient)
    nearest = ops.Add(floor, cast(ops.Greater(ops.Sub(quotient, floor), 0.5), a.dtype))
    return where(ops.Equal(b, 0), ops.Div(a, b), nearest)


def _was_rounded_up(rest: Expr, divisor: Expr) -> Expr:
    """Say where a division toward zero, which left `rest`, gave one more than the floor.

    That is where it was not exact, and the quotient is negative.
    """
    signs_differ = ops.Xor(ops.Less(rest, 0), ops.Less(divisor, 0))
    return ops.And(ops.Not(ops.Equal(rest, 0)), signs_differ)


def power(a: Expr, b: Expr) -> Expr:
    """Compute `a ** b`. Integers need a constant exponent, as Pow is exact only for floats."""
    constant_exponent = None
    if isinstance(b.source, np.ndarray) and b.source.ndim == 0:
        constant_exponent = b.source.item()
    if a.dtype.kind != "f":
        if constant_exponent is None:
            raise refuse(
                "np.power of integers with an array of exponents", "Make the base a float."
            )
        if constant_exponent < 0:  # NumPy refuses this too, unless the example is empty.
            raise refuse("np.power of integers with a negative exponent", "Make the base a float.")
        return _integer_power(a, constant_exponent)
    if constant_exponent == 2:
        return ops.Mul(a, a)
    if constant_exponent == 0.5:
        return ops.Sqrt(a)
    return ops.Pow(a, b)


def _integer_power(base: Expr, exponent: int) -> Expr:
    """Raise to a power by repeated squaring, which wraps around on overflow as NumPy does."""
    if exponent == 0:
        return ops.Add(ops.Mul(base, 0), 1)
    factors = []
    while exponent:
        if exponent % 2:
            factors.append(base)
        base = ops.Mul(base, base)
        exponent //= 2
    return functools.reduce(ops.Mul, factors)


def shift(a: Expr, b: Expr, direction: str) -> Expr:
    """Shift bits to the "LEFT" or "RIGHT".

    BitShift takes only unsigned types, and only counts below their width. NumPy takes any count,
    and shifts ones into a negative number from the left. To get those ones, the number's bits are
    inverted before and after the shift, by an XOR with a mask.
    """
    bits = cast(a, np.uint64)
    count = cast(b, np.uint64)
    if direction == "RIGHT" and a.dtype.kind == "i":
        mask = ops.Neg(cast(ops.Less(a, 0), np.uint64))  # -1 has all its bits set.
    else:
        mask = kernels.constant(0, np.uint64)
    safe_count = ops.Min(count, _SHIFT_BITS - 1)
    shifted = ops.BitShift(ops.BitwiseXor(bits, mask), safe_count, direction=direction)
    return ops.BitwiseXor(where(ops.Less(count, _SHIFT_BITS), shifted, 0), mask)
