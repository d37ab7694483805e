"""Trace one NumPy call: run it on the examples, then let its rule say how ONNX computes it.

Every operator, method and NumPy function that is applied to a traced tensor arrives at
`trace_call`. So do the NumPy calls that rules themselves make.
"""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ndspark.ml.graph.tracing import kernels
from ndspark.ml.graph.tracing.refusals import refuse
from ndspark.ml.graph.tracing.registry import RULES, ShapedExpr, TracingRule, function_name
from ndspark.ml.graph.tracing.value import (
    INPUT_VALUES,
    TracedValue,
    dependencies_of,
    find_traced,
    is_traced,
    map_traced,
    to_examples,
)

# The names that NumPy gives to a function's first parameter when that is an array.
_ARRAY_PARAMETERS = ("a", "A", "arr", "array", "ary", "m", "x")
# The answers of these functions depend on neither values nor sizes, so the examples give them.
_TYPE_QUERIES = (np.ndim, np.result_type, np.iscomplexobj)
# Indexing with only these gives a view. An integer array or a mask gives a copy.
_BASIC_INDEX_TYPES = (int, np.integer, slice, type(None), type(...))


def trace_call(
    tensor_class: type[TracedValue], function: Callable, args: Sequence[Any], kwargs: dict
) -> Any:
    """Trace `function(*args, **kwargs)`, and return its results as traced tensors.

    `tensor_class` is `TracedTensor`, which is passed in because its module imports this one.
    """
    out = kwargs.pop("out", None)
    if out is not None:
        target = out[0] if type(out) is tuple else out
        return _trace_call_into(target, function, args, kwargs)

    operands = list(find_traced([args, kwargs]))
    for operand in operands:
        operand.catch_up_with_writes()
    if function is np.shape and is_traced(args[0]):
        return args[0].shape
    if function is np.size and is_traced(args[0]):
        return _size(*args, **kwargs)
    if function in _TYPE_QUERIES:
        return function(*to_examples(args))
    if function in RULES:
        return _apply_rule(tensor_class, function, args, kwargs, operands)
    return _call_without_rule(function, args, kwargs, operands)


def _size(array: TracedValue, axis: Any = None) -> Any:
    return array.size if axis is None else array.shape[axis]


def _trace_call_into(
    target: Any, function: Callable, args: Sequence[Any], kwargs: dict
) -> TracedValue:
    """Trace a call with `out=target`, as `target += x` makes, as a call and an assignment."""
    if not is_traced(target):
        raise refuse(
            f"{function_name(function)} writing into a plain array",
            "Write `a = a + b` for `a += b`, or make `a` with np.zeros_like(a_tensor).",
        )
    result = trace_call(type(target), function, args, kwargs)
    # `out=` forbids casts that an assignment allows, such as float to int. Let NumPy raise that.
    function(*to_examples(args), **to_examples(kwargs), out=target.example.copy())
    target[...] = result
    return target


def _call_without_rule(
    function: Callable, args: Sequence[Any], kwargs: dict, operands: list[TracedValue]
) -> Any:
    """Run an unsupported function at once, if it needs only constants and sizes that can be fixed.

    An example is `np.linspace(0, 1, x.shape[1])`. Its result is a plain array.
    """
    name = function_name(function)
    if INPUT_VALUES in dependencies_of(operands):
        raise refuse(name)
    args, kwargs = map_traced([args, kwargs], lambda tensor: _read_only(tensor.concretize(name)))
    return function(*args, **kwargs)


def _read_only(example: Any) -> Any:
    """Protect an example against writes, which would never reach the graph."""
    if isinstance(example, np.ndarray):
        return np.broadcast_to(example, example.shape)
    return example


def _apply_rule(
    tensor_class: type[TracedValue],
    function: Callable,
    args: Sequence[Any],
    kwargs: dict,
    operands: list[TracedValue],
) -> Any:
    """Trace a call of a supported function. `operands` are the traced tensors in its arguments."""
    rule = RULES[function]
    bound = _bind_to_rule(rule, function, args, kwargs)
    expected = function(*to_examples(args), **to_examples(kwargs))

    # Where NumPy returns the very array that it was given, as np.asarray does, so does the trace.
    # A later write through either name then reaches both.
    is_first_operand = bool(operands) and expected is operands[0].example
    if is_first_operand and type(expected) is np.ndarray and not rule.returns_view:
        return operands[0]

    bound.arguments["expected"] = expected
    _trace_array_argument(tensor_class, bound)
    try:
        built = rule.build(*bound.args, **bound.kwargs)
    except kernels.MissingKernel as error:
        why = f"{error}. Convert with .astype(np.float32), if that is precise enough."
        raise refuse(function_name(function), why) from None

    has_several_results = type(expected) in (list, tuple)
    pairs = zip(built, expected, strict=True) if has_several_results else [(built, expected)]
    results = [
        _to_tensor(tensor_class, function, result, example, operands) for result, example in pairs
    ]
    if rule.returns_view:
        _mark_views(results, function, args, operands)
    return type(expected)(results) if has_several_results else results[0]


def _bind_to_rule(
    rule: TracingRule, function: Callable, args: Sequence[Any], kwargs: dict
) -> inspect.BoundArguments:
    """Match a call's arguments to the rule's parameters, with None for `expected` for now."""
    try:
        return rule.signature.bind(None, *args, **kwargs)
    except TypeError as error:
        supported = ", ".join(list(rule.signature.parameters)[1:])
        why = f"{error}. It takes: {supported}."
        raise refuse(f"this call of {function_name(function)}", why) from None


def _trace_array_argument(tensor_class: type[TracedValue], bound: inspect.BoundArguments) -> None:
    """Make the call's first argument a traced tensor if it is an array, as rules count on that.

    It may be a constant or a list, as in `np.take(table, x)` or `np.mean([x, y])`.
    """
    names = list(bound.arguments)[1:]
    if names and names[0] in _ARRAY_PARAMETERS:
        bound.arguments[names[0]] = tensor_class.from_value(bound.arguments[names[0]])


def _to_tensor(
    tensor_class: type[TracedValue],
    function: Callable,
    result: Any,
    example: Any,
    operands: list[TracedValue],
) -> TracedValue:
    """Make a rule's result a traced tensor of NumPy's dtype, and check its shape against NumPy."""
    if type(result) is not ShapedExpr:
        result = tensor_class.from_value(result)
    expr = kernels.cast(result.expr, np.asarray(example).dtype)
    example_shape = np.shape(example)
    shape = []
    for axis, (size, example_size) in enumerate(zip(result.shape, example_shape, strict=False)):
        if type(size) is frozenset:
            # The rule gave only what this size depends on, so the graph reads it from the result.
            size = tensor_class(kernels.axis_size(expr, axis), example_size, (), size)
        shape.append(size)
    if len(result.shape) != len(example_shape) or to_examples(tuple(shape)) != example_shape:
        raise refuse(f"this call of {function_name(function)}", "Its shape would not be NumPy's.")
    return tensor_class(expr, example, tuple(shape), dependencies_of(operands))


def _mark_views(
    results: list[TracedValue], function: Callable, args: Sequence[Any], operands: list[TracedValue]
) -> None:
    """Tie results that may be views to the array whose memory they would share in NumPy."""
    key = None
    if function is operator.getitem:
        key = args[1] if type(args[1]) is tuple else (args[1],)
        if not all(isinstance(item, _BASIC_INDEX_TYPES) for item in key):
            return
    base = _viewed_argument(args, operands)
    if base is None:
        return
    for result in results:
        if not isinstance(result.example, np.ndarray):
            # A scalar, such as x[0, 0], is always a copy.
            return
        if is_traced(base):
            result.mark_as_view(base, key)
        else:
            result.writable = False


def _viewed_argument(args: Sequence[Any], operands: list[TracedValue]) -> Any:
    """Return the argument of which a result may be a view, or None if there is none."""
    if not args:
        return operands[0]
    if type(args[0]) is str:
        # These are the subscripts of np.einsum, which gives a view only of a single operand.
        return args[1] if len(args) == 2 else None
    return args[0]
