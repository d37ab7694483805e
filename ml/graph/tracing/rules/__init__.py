"""How ONNX computes each supported NumPy and SciPy function. Importing this registers the rules.

A rule has the parameters of its function, under NumPy's names so that keywords reach them, and
leaves out those that are not supported. In front of them it has `expected`, which is NumPy's own
result on the examples. `dispatch` calls it, and these hold for every rule:

- NumPy has already accepted the call, so a rule does not check its arguments again.
- A first argument that is an array arrives as a traced tensor. Others may be constants or lists.
- The result is cast to `expected.dtype` afterwards. So a rule may ignore a `dtype` argument.
- A rule either writes ONNX operators and returns a `ShapedExpr`, or is written in NumPy. Its NumPy
  calls on traced tensors are traced in their turn, by other rules. `like=tensor` makes NumPy hand
  over a call such as `np.arange`, which has no array argument.
- A size may be traced, and then `if m == n` would fix input axes, or be refused. So rules compare
  sizes with `is`, and take the general path where that fails.

`operands` has helpers for the arguments, and `formulas` those for `ufuncs` and `special`.
"""

from ndspark.ml.graph.tracing.rules import (
    creation,
    einsum,
    elementwise,
    indexing,
    joining,
    products,
    reductions,
    shapes,
    special,
    statistics,
    ufuncs,
)

__all__ = [
    "creation",
    "einsum",
    "elementwise",
    "indexing",
    "joining",
    "products",
    "reductions",
    "shapes",
    "special",
    "statistics",
    "ufuncs",
]
