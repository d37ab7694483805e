"""Rules for the functions that make arrays, of a traced size or from traced tensors.

`expected` is NumPy's own result on the example values: `rules/__init__.py` has a rule's contract.
"""

from typing import Any

import numpy as np

from ndspark.ml.graph.tracing.kernels import ops
from ndspark.ml.graph.tracing.refusals import refuse
from ndspark.ml.graph.tracing.registry import ShapedExpr, rule
from ndspark.ml.graph.tracing.rules.operands import as_expr, as_tensor
from ndspark.ml.graph.tracing.value import dependencies_of


@rule(np.full)
def _full(expected: Any, shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    return np.broadcast_to(as_tensor(fill_value).astype(expected.dtype), shape)


@rule(np.zeros, np.empty)
def _zeros(expected: Any, shape: Any, dtype: Any = None) -> Any:
    return _full(expected, shape, 0)


@rule(np.ones)
def _ones(expected: Any, shape: Any, dtype: Any = None) -> Any:
    return _full(expected, shape, 1)


@rule(np.full_like)
def _full_like(
    expected: Any, a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None
) -> Any:
    return _full(expected, a.shape if shape is None else shape, fill_value)


@rule(np.zeros_like, np.empty_like)
def _zeros_like(expected: Any, a: Any, dtype: Any = None) -> Any:
    return _full(expected, a.shape, 0)


@rule(np.ones_like)
def _ones_like(expected: Any, a: Any, dtype: Any = None) -> Any:
    return _full(expected, a.shape, 1)


@rule(np.arange)
def _arange(
    expected: Any, start: Any, /, stop: Any = None, step: Any = 1, dtype: Any = None
) -> ShapedExpr:
    bounds = (0, start, step) if stop is None else (start, stop, step)
    if any(as_tensor(bound).dtype.kind == "f" for bound in bounds):
        raise refuse("np.arange with a traced size and a float", "Scale a range of integers.")
    expr = ops.Range(*(as_expr(bound, np.int64) for bound in bounds))
    dependencies = dependencies_of(bounds)
    return ShapedExpr(expr, [dependencies if dependencies else len(expected)])


@rule(np.eye)
def _eye(expected: Any, N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Any:
    return _diagonal_numbers(N, N if M is None else M) == k


@rule(np.triu)
def _triu(expected: Any, m: Any, k: Any = 0) -> Any:
    return np.where(_diagonal_numbers(*_matrix_shape(m)) >= k, m, m.dtype.type(0))


@rule(np.tril)
def _tril(expected: Any, m: Any, k: Any = 0) -> Any:
    return np.where(_diagonal_numbers(*_matrix_shape(m)) <= k, m, m.dtype.type(0))


def _diagonal_numbers(rows: Any, columns: Any) -> Any:
    """Return the matrix of `column - row`: 0 on the main diagonal, and positive above it."""
    tensor = as_tensor(rows)
    return np.arange(columns, like=tensor) - np.arange(rows, like=tensor)[:, None]


def _matrix_shape(array: Any) -> tuple[Any, Any]:
    """Return the sizes of the last two axes. NumPy takes a vector for each row of a square."""
    if array.ndim == 1:
        return array.shape[0], array.shape[0]
    return array.shape[-2:]


@rule(np.array, np.asarray, np.asanyarray)
def _array(expected: Any, object: Any, dtype: Any = None, *, copy: Any = None) -> Any:
    return as_tensor(object)


@rule(np.ascontiguousarray, returns_view=True)
def _ascontiguousarray(expected: Any, a: Any, dtype: Any = None) -> Any:
    return np.atleast_1d(a)


@rule(np.astype)
def _astype(expected: Any, x: Any, dtype: Any, /, *, copy: bool = True) -> Any:
    """Leave the work to `dispatch`, which casts every rule's result to NumPy's dtype."""
    return x


@rule(np.copy)
def _copy(expected: Any, a: Any) -> Any:
    """Leave the work to `dispatch`, which makes a new tensor of every rule's result."""
    return a
