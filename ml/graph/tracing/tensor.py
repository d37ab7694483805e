"""`TracedTensor`, which a traced function gets in place of each array.

It has an array's methods and operators, and the hooks through which NumPy hands over calls such
as `np.exp(x)`. They all lead to `dispatch`, except where Python needs a real value: those lead to
`concretize`. The tensor's state is in its base class, in `value`.
"""

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ndspark.ml.graph.tracing.dispatch import trace_call
from ndspark.ml.graph.tracing.refusals import refuse
from ndspark.ml.graph.tracing.registry import public_module, with_assignment
from ndspark.ml.graph.tracing.value import (
    TracedValue,
    is_python_number,
    is_traced,
    map_traced,
    to_examples,
)

# Each of these methods is the NumPy function of the same name, with the array as first argument.
FORWARDED_METHODS = (
    "all", "any", "argmax", "argmin", "argsort", "copy", "cumsum", "dot", "max", "mean", "min",
    "nonzero", "prod", "ravel", "repeat", "round", "squeeze", "std", "sum", "swapaxes", "take",
    "var",
)  # fmt: skip

# Python's operators by the names of their methods, and the ufunc that each stands for. These also
# have a reflected and an in-place form, such as `__radd__` and `__iadd__`.
_ARITHMETIC_OPERATORS: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
# The comparisons and the unary operators have only their plain form.
_OTHER_OPERATORS: dict[str, np.ufunc] = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
}


class TracedTensor(TracedValue):
    """Behaves like an array or a number, and records each operation on it in an expression.

    `isinstance` takes it for its example, so that a function that asks `isinstance(x, np.ndarray)`
    or `isinstance(n, int)` takes the same branch as it does untraced. The tracer's own code must
    therefore ask `is_traced(x)` or `type(x)`. Operators are added at the end of this module.
    """

    __class__ = property(lambda self: type(self.example))
    T = property(np.transpose)
    mT = property(np.matrix_transpose)

    def __array_function__(self, function: Callable, types: Any, args: Any, kwargs: Any) -> Any:
        return _trace(function, *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return _trace(function, *args, **kwargs)

    def __getitem__(self, key: Any) -> "TracedTensor":
        return _trace(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not self.writable:
            raise refuse("a write into a view of a plain array", "Write into a `.copy()` of it.")
        self.overwrite(_trace(with_assignment, self, key, value))

    def __divmod__(self, other: Any) -> tuple["TracedTensor", "TracedTensor"]:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __getattr__(self, name: str) -> Any:
        if name in FORWARDED_METHODS:
            return functools.partial(_trace, getattr(np, name), self)
        if name.startswith("_") or not hasattr(self.example, name):
            raise AttributeError(f"a traced tensor has no attribute {name!r}")
        if is_python_number(self):
            return getattr(self.concretize(f"`.{name}`"), name)
        raise refuse(f"`.{name}`")

    # These methods take other arguments than the NumPy function that they stand for.

    def astype(self, dtype: Any, *, copy: bool = True) -> "TracedTensor":
        # np.astype does not take a Python number, which is what the example of a size is.
        convert: Callable = np.array if is_python_number(self) else np.astype
        return _trace(convert, self, dtype, copy=copy)

    def clip(self, min: Any = None, max: Any = None, **kwargs: Any) -> "TracedTensor":
        return _trace(np.clip, self, min, max, **kwargs)

    def flatten(self, *args: Any, **kwargs: Any) -> "TracedTensor":
        return self.ravel(*args, **kwargs).copy()

    def reshape(self, *shape: Any, **kwargs: Any) -> "TracedTensor":
        return _trace(np.reshape, self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> "TracedTensor":
        if not axes:
            return _trace(np.transpose, self, None)
        return _trace(np.transpose, self, axes[0] if len(axes) == 1 else axes)

    # Python needs a real value from these methods, so each fixes input axes or is refused.

    def __bool__(self) -> bool:
        use = "a Python `if`, `while`, `and` or `or` on a tensor (use np.where)"
        return bool(self.concretize(use))

    def __index__(self) -> int:
        operator.index(self.example)  # A non-integer gets its usual TypeError, not a refusal.
        return operator.index(self.concretize("a tensor used as a Python int"))

    def __int__(self) -> int:
        return int(self.concretize("int() of a tensor"))

    def __float__(self) -> float:
        return float(self.concretize("float() of a tensor"))

    def __floor__(self) -> int:
        return math.floor(self.concretize("floor() of a tensor"))

    def __ceil__(self) -> int:
        return math.ceil(self.concretize("ceil() of a tensor"))

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.concretize("round() (use np.round)"), digits)

    def __hash__(self) -> int:
        return hash(self.concretize("a tensor used as a key"))

    def __len__(self) -> int:
        len(self.example)  # A scalar gets its usual TypeError, not a refusal.
        size = self.shape[0]
        return size.concretize("len() of, or a loop over, a tensor") if is_traced(size) else size

    def __iter__(self) -> Iterator["TracedTensor"]:
        return (self[i] for i in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = np.array(self.concretize(_describe_conversion()), dtype)
        # A caller that asked for no copy expects its writes to reach the tensor, and they cannot.
        array.flags.writeable = bool(copy)
        return array

    def __format__(self, spec: str) -> str:
        if is_python_number(self):
            return format(self.concretize("a tensor turned into text"), spec)
        return repr(self)

    def __str__(self) -> str:
        return format(self)

    def __repr__(self) -> str:
        return f"traced {self.dtype}, here of shape {np.shape(self.example)}"


def _trace(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    return trace_call(TracedTensor, function, args, kwargs)


def _describe_conversion() -> str:
    """Say what is converting a tensor to a plain array, for the error if that is refused.

    Many NumPy and SciPy functions begin with such a conversion. The one that the user called is
    the outermost of the library's frames on the stack.
    """
    description = "a conversion to a plain array (np.asarray(x), np.float32(x) or table[x])"
    frame: Any = sys._getframe(2)  # This is the caller of `__array__`.
    while frame and frame.f_globals.get("__name__", "").startswith(("numpy.", "scipy.")):
        description = f"{public_module(frame.f_globals['__name__'])}.{frame.f_code.co_qualname}"
        frame = frame.f_back
    return description


def _trace_operator(name: str, ufunc: np.ufunc, *operands: Any) -> Any:
    if all(is_python_number(operand) for operand in operands):
        return _trace_size_arithmetic(name, ufunc, operands)
    return _trace(ufunc, *operands)


def _trace_size_arithmetic(name: str, ufunc: np.ufunc, operands: tuple[Any, ...]) -> Any:
    """Trace an operator on sizes and Python numbers, whose result must be a Python number too.

    Otherwise `x / (x.shape[1] - 1)` would turn a float32 `x` into float64.
    """
    python_operator = getattr(operator, f"__{name}__")
    examples = to_examples(operands)
    # No ufunc matches Python in these two cases, so they are computed on the real numbers. Python
    # adds bools as ints, and its power of ints is a float or an int by the exponent's sign.
    has_bool = any(type(example) is bool for example in examples)
    has_traced_exponent = name == "pow" and is_traced(operands[1])
    if has_bool or has_traced_exponent:
        numbers = map_traced(operands, lambda size: size.concretize(f"`{name}` of a size"))
        return python_operator(*numbers)
    example = python_operator(*examples)
    if type(example) is float:
        result = _trace(ufunc, *operands, dtype=float)
    else:
        result = _trace(ufunc, *operands)
    result.example = example
    return result


def _add_operator(name: str, ufunc: np.ufunc) -> None:
    def method(*operands: Any) -> Any:
        return _trace_operator(name, ufunc, *operands)

    setattr(TracedTensor, f"__{name}__", method)


def _add_reflected_and_in_place(name: str, ufunc: np.ufunc) -> None:
    def reflected(self: TracedTensor, other: Any) -> Any:
        return _trace_operator(name, ufunc, other, self)

    def in_place(self: TracedTensor, other: Any) -> Any:
        if isinstance(self.example, np.ndarray):
            return _trace(ufunc, self, other, out=(self,))
        # Scalars are immutable, so `total += 1` gives a new one.
        return _trace_operator(name, ufunc, self, other)

    setattr(TracedTensor, f"__r{name}__", reflected)
    setattr(TracedTensor, f"__i{name}__", in_place)


for _name, _ufunc in (_ARITHMETIC_OPERATORS | _OTHER_OPERATORS).items():
    _add_operator(_name, _ufunc)
for _name, _ufunc in _ARITHMETIC_OPERATORS.items():
    _add_reflected_and_in_place(_name, _ufunc)
