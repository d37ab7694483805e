"""The table from each supported NumPy or SciPy function to the rule that traces it.

The modules of `rules` fill the table with `@rule`, and `dispatch` looks each call up in it.
"""

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ndspark.ml.graph.authoring.expression import Expr


class ShapedExpr(NamedTuple):
    """An expression with its shape, which a rule returns if it writes ONNX operators itself.

    Each size is an int or a traced size. Where a rule has neither, as for the length of `x[1:]`,
    it gives the size's `Dependencies`. The graph then reads that size from the result's shape.
    """

    expr: Expr
    shape: Sequence[Any]


@dataclass(frozen=True)
class TracingRule:
    """How one NumPy function is traced. `rule` explains the fields."""

    build: Callable[..., Any]
    signature: inspect.Signature
    returns_view: bool


RULES: dict[Any, TracingRule] = {}


def rule(*functions: Any, returns_view: bool = False) -> Callable[[Callable], Callable]:
    """Register the decorated `build(expected, *args, **kwargs)` as the rule for these functions.

    `expected` is NumPy's own result on the examples, and the other arguments are those of the
    traced call. A call with an argument that `build` lacks is refused. `build` returns a
    `ShapedExpr`, or a traced tensor that it made with other NumPy calls, or a list of these.
    `returns_view` says that NumPy's result may share memory with the array argument.
    """

    def register(build: Callable) -> Callable:
        for function in functions:
            RULES[function] = TracingRule(build, inspect.signature(build), returns_view)
        return build

    return register


def with_assignment(array: np.ndarray, key: Any, value: Any) -> np.ndarray:
    """Return a copy of the array after `array[key] = value`.

    Assignment is traced as a call of this function, so that it has a rule like any other call.
    """
    if isinstance(array, np.ndarray):
        array = array.copy()
    array[key] = value
    return array


def function_name(function: Any) -> str:
    """Return what an error calls a function, such as `np.linalg.norm` or `np.add.reduce`."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return f"{function_name(owner)}.{function.__name__}"
    if function in (operator.getitem, with_assignment):
        return "indexing"
    module = getattr(function, "__module__", None)
    if not module:
        # SciPy's ufuncs, unlike NumPy's, do not say which module they are from.
        module = "scipy.special"
    return f"{public_module(module).replace('numpy', 'np')}.{function.__name__}"


def public_module(module: str) -> str:
    """Drop the private part of a module's name: `scipy.special._basic` gives `scipy.special`."""
    return module.partition("._")[0]
