"""The state of a traced tensor: its expression, example, shape and dependencies, and its views.

`tensor.TracedTensor` adds NumPy's methods and operators to this. The two are apart because those
methods call `dispatch`, which needs the state.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ndspark.ml.graph.authoring.expression import Expr
from ndspark.ml.graph.tracing.refusals import check_dtype, refuse


@dataclass(eq=False)
class InputAxis:
    """One axis of one of the graph's inputs.

    It is `fixed` once Python code has read its size, since the graph then holds for that size only.
    """

    input_name: str
    index: int
    fixed: bool = False


# Among a tensor's dependencies, this marker stands for the values of any input, not for a size.
INPUT_VALUES = InputAxis("", -1)

Dependencies = frozenset[InputAxis]


@dataclass
class _WriteCounter:
    """Counts the writes in place to an array's memory. The array and its views share one."""

    count: int = 0


class TracedValue(ABC):
    """An array, or the size of an axis, while a function is traced.

    - `expr` says how the graph computes it.
    - `example` is what NumPy computed for it from the example inputs. For a size, and for
      arithmetic on sizes, that is a Python number.
    - `shape` has an int for each axis of constant size, and a traced size for each other axis.
    - `dependencies` are the input axes whose sizes it depends on, or include `INPUT_VALUES`. A
      constant has none.

    ONNX has no writes in place. So after `x[0] = 1`, the same object `x` holds a new expression.
    In NumPy that write would also change every view of the same memory. Here a view that is a
    slice catches up by slicing again, and any other view is refused if it is read afterwards.
    """

    def __init__(self, expr: Expr, example: Any, shape: tuple, dependencies: Dependencies):
        self.example = example
        self.dependencies = dependencies
        # A view of a plain array is not writable, since the write would never reach that array.
        self.writable = True
        self._expr = expr
        self._shape = shape
        self._writes = _WriteCounter()
        self._writes_applied = 0
        # This is `(base, key)` if the value is the view `base[key]`.
        self._slice_of: tuple[TracedValue, Any] | None = None

    @classmethod
    def from_value(cls, value: Any) -> Self:
        """Return a traced tensor for a constant, or for a list that may hold traced tensors."""
        if is_traced(value):
            return value
        if contains_traced(value):
            items: list[Any] = [cls.from_value(item) for item in value]
            stacked: Any = np.stack(items)
            return stacked
        array = to_plain_array(value).copy()
        example = value if is_python_number(value) else array
        return cls(Expr(array, array.dtype), example, array.shape, frozenset())

    @abstractmethod
    def __getitem__(self, key: Any) -> Self: ...

    @abstractmethod
    def __setitem__(self, key: Any, value: Any) -> None: ...

    @property
    def expr(self) -> Expr:
        self.catch_up_with_writes()
        return self._expr

    @property
    def shape(self) -> tuple:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> Any:
        return multiply_sizes(self._shape)

    @property
    def dtype(self) -> Any:
        return self._expr.dtype

    def concretize(self, use: str) -> Any:
        """Return the real value to Python code, and fix the input axes that it depends on.

        A value that depends on the inputs' values or on a batch axis is refused. `use` names the
        construct that needs it, for that error.
        """
        self.catch_up_with_writes()
        if INPUT_VALUES in self.dependencies:
            raise refuse(use, "It needs the values of a tensor, which only the graph will have.")
        batched_inputs = [axis.input_name for axis in self.dependencies if axis.index == 0]
        if batched_inputs:
            raise refuse(
                use,
                f"It needs {min(batched_inputs)}.shape[0] as a Python number, but the batch axis "
                "is dynamic. Keep that size to arithmetic, slices and NumPy calls.",
            )
        for axis in self.dependencies:
            axis.fixed = True
        return self.example

    def mark_as_view(self, base: "TracedValue", key: Any = None) -> None:
        """Record that this may share memory with `base`. With a key, it is exactly `base[key]`."""
        self.writable = base.writable
        self._writes = base._writes
        self._writes_applied = base._writes_applied
        self._slice_of = None if key is None else (base, key)

    def overwrite(self, new_contents: "TracedValue") -> None:
        """Carry out a write in place. A slice passes the write on to the array that it is from."""
        if self._slice_of is None:
            self._writes.count += 1
        else:
            base, key = self._slice_of
            base[key] = new_contents
        self._take_contents(new_contents)

    def catch_up_with_writes(self) -> None:
        """Apply the writes that were made through other views of the same memory, or refuse."""
        if self._writes_applied == self._writes.count:
            return
        if self._slice_of is None:
            raise refuse(
                "an array that was changed in place through another view of its memory",
                "Write `a = a + b` for `a += b`, or `.copy()` the view.",
            )
        base, key = self._slice_of
        self._take_contents(base[key])

    def _take_contents(self, other: "TracedValue") -> None:
        self._expr = other._expr
        self.example = other.example
        self.dependencies = other.dependencies
        self._writes_applied = self._writes.count


def is_traced(value: Any) -> bool:
    return issubclass(type(value), TracedValue)


def is_python_number(value: Any) -> bool:
    """Say whether a value is a Python bool, int or float, or a traced tensor that stands for one.

    NumPy promotes these weakly: beside an array, they take on the array's dtype.
    """
    if is_traced(value):
        value = value.example
    return type(value) in (bool, int, float)


def multiply_sizes(sizes: Iterable[Any]) -> Any:
    """Return the product of sizes. A lone size comes back as it is, with no Mul in the graph."""
    sizes = list(sizes)
    return math.prod(sizes[1:], start=sizes[0]) if sizes else 1


def to_plain_array(value: Any) -> np.ndarray:
    """Return an untraced value as an array that a graph can take, in native byte order."""
    if isinstance(value, np.ma.MaskedArray | np.matrix):
        raise refuse(f"a {type(value).__name__}", "Pass a plain array.")
    array = np.asarray(value)
    check_dtype(array.dtype)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _children(value: Any) -> Sequence[Any]:
    """Return the items of a list, tuple, dict or slice. Any other value has none."""
    if type(value) is slice:
        return (value.start, value.stop, value.step)
    if type(value) is dict:
        return list(value.values())
    return value if isinstance(value, list | tuple) else ()


def find_traced(value: Any) -> Iterator[Any]:
    """Yield the traced tensors in a value, at any depth of lists, tuples, dicts and slices."""
    if is_traced(value):
        yield value
    for child in _children(value):
        yield from find_traced(child)


def contains_traced(value: Any) -> bool:
    return next(find_traced(value), None) is not None


def map_traced(value: Any, replace: Callable[[TracedValue], Any]) -> Any:
    """Return a copy of a nested value, with `replace(tensor)` in place of each traced tensor."""
    if is_traced(value):
        return replace(value)
    children = [map_traced(child, replace) for child in _children(value)]
    if not children:
        return value
    if type(value) is dict:
        return dict(zip(value, children, strict=True))
    if type(value) is slice:
        return slice(*children)
    return tuple(children) if isinstance(value, tuple) else children


def to_examples(value: Any) -> Any:
    """Return a copy of a nested value, with each traced tensor replaced by its example."""
    return map_traced(value, lambda tensor: tensor.example)


def dependencies_of(*values: Any) -> Dependencies:
    """Return all that the traced tensors in these nested values depend on."""
    return frozenset().union(*(tensor.dependencies for tensor in find_traced(values)))
