"""Compile one version of a function: call it on traced tensors, and collect its results.

This is the only step that runs the user's Python code. `function` calls it when no cached version
fits a call.
"""

import functools
import importlib
import inspect
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ndspark.ml.graph.authoring.expression import Expr, tensor_type
from ndspark.ml.graph.model.binding import Dim
from ndspark.ml.graph.tracing import kernels
from ndspark.ml.graph.tracing.arguments import map_arguments
from ndspark.ml.graph.tracing.rebind import copy_with_proxies
from ndspark.ml.graph.tracing.refusals import raise_first_refusal, refuse
from ndspark.ml.graph.tracing.tensor import TracedTensor
from ndspark.ml.graph.tracing.value import INPUT_VALUES, InputAxis, is_traced
from ndspark.ml.graph.tracing.versions import CompiledVersion, Repack


class _TracedInput:
    """One input of the graph, with its axes and the traced tensor that the function gets for it."""

    def __init__(self, name: str, example: np.ndarray):
        self._example_shape = example.shape
        self._axes = [InputAxis(name, index) for index in range(example.ndim)]
        expr = Expr(name, example.dtype)
        shape = tuple(
            TracedTensor(kernels.axis_size(expr, axis.index), size, (), frozenset([axis]))
            for axis, size in zip(self._axes, example.shape, strict=True)
        )
        self.tensor = TracedTensor(expr, example.view(), shape, frozenset([INPUT_VALUES]))

    def dims(self) -> list[int | str]:
        """Return the size of each axis that the trace fixed, and a name like `x_0` for the rest."""
        return [
            size if axis.fixed else f"{axis.input_name}_{axis.index}"
            for axis, size in zip(self._axes, self._example_shape, strict=True)
        ]

    def fixed_sizes(self) -> tuple[int | None, ...]:
        return tuple(dim if isinstance(dim, int) else None for dim in self.dims())


def compile_version(
    function: Callable,
    bound: inspect.BoundArguments,
    arrays: Mapping[str, np.ndarray],
    settings: dict[str, Any],
) -> CompiledVersion:
    """Trace one call of the function. `arrays` and `settings` are the arguments in `bound`."""
    # This registers the rules. It is put off until now because they import SciPy, which is slow.
    importlib.import_module(f"{__package__}.rules")

    inputs = {name: _TracedInput(name, array) for name, array in arrays.items()}

    def traced_argument(name: str, value: Any, _required: bool) -> Any:
        return inputs[name].tensor if name in inputs else value

    bound.arguments = map_arguments(bound, traced_argument)
    with raise_first_refusal(), np.errstate(all="ignore"), warnings.catch_warnings():
        # A warning such as a division by zero would be about the examples, not about the graph.
        warnings.simplefilter("ignore", RuntimeWarning)
        result = copy_with_proxies(function)(*bound.args, **bound.kwargs)
        outputs, repack = _unpack_result(result, input_names=inputs)
        output_exprs = {name: tensor.expr for name, tensor in outputs.items()}

    return CompiledVersion(
        dtypes={name: array.dtype for name, array in arrays.items()},
        shapes={name: traced.fixed_sizes() for name, traced in inputs.items()},
        keywords=settings,
        input_types={name: tensor_type(arrays[name].dtype, inputs[name].dims()) for name in inputs},
        output_types={
            name: tensor_type(tensor.dtype, _output_dims(tensor, inputs.values()))
            for name, tensor in outputs.items()
        },
        output_exprs=output_exprs,
        repack=repack,
    )


def _unpack_result(
    result: Any, input_names: Iterable[str]
) -> tuple[dict[str, TracedTensor], Repack]:
    """Return the graph's outputs by name, and how to put their values back in the result's form."""
    # An input and an output of a graph cannot have the same name.
    stem = "result" if any(name.startswith("output") for name in input_names) else "output"
    repack: Repack
    if isinstance(result, dict):
        outputs = result
        repack = functools.partial(_repack_dict, list(result))
    elif hasattr(result, "_fields"):  # It is a named tuple.
        outputs = result._asdict()
        repack = type(result)._make
    elif isinstance(result, list | tuple):
        outputs = {f"{stem}_{i}": item for i, item in enumerate(result)}
        repack = type(result)
    else:
        outputs = {stem: result}
        repack = operator.itemgetter(0)
    if not outputs or any(value is None for value in outputs.values()):
        raise refuse("a function that returns nothing", "Return an array, or a tuple or dict.")
    return {str(name): TracedTensor.from_value(value) for name, value in outputs.items()}, repack


def _repack_dict(keys: list[Any], values: list[np.ndarray]) -> dict[Any, np.ndarray]:
    return dict(zip(keys, values, strict=True))


def _output_dims(output: TracedTensor, inputs: Iterable[_TracedInput]) -> list[Dim]:
    """Return the shape to declare for an output.

    A size that was passed on from an input keeps that axis's name or fixed size. One that the graph
    computes is None. Sizes are matched by identity, since `==` on them would itself be traced.
    """
    input_dims = {
        id(size): dim
        for traced in inputs
        for size, dim in zip(traced.tensor.shape, traced.dims(), strict=True)
    }
    return [input_dims.get(id(size)) if is_traced(size) else size for size in output.shape]
