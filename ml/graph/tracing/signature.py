"""The input types that `@trace(signature=...)` declares ahead of any call.

They serve three purposes. A call's arguments are converted to them, `to_onnx()` makes its examples
from them, and the exported model gets their sizes and axis names.
"""

import inspect
import math
import numbers
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnx

from ndspark.ml.graph.authoring.expression import tensor_type
from ndspark.ml.graph.model.binding import Dim, Port, shape_text
from ndspark.ml.graph.tracing.value import is_traced, to_plain_array
from ndspark.spark_ext.errors import UserError, unknown

# NumPy really computes on an example, so one that is made from a declared shape has these limits.
_MAX_EXAMPLE_ELEMENTS = 2**27
_MAX_EXAMPLE_RANK = 32
# The size of an example on a dynamic axis. A size of 1 would broadcast, and so hide shape errors.
_DYNAMIC_EXAMPLE_SIZE = 2


class DeclaredType(NamedTuple):
    """The declared type of one input.

    `dims` is None if any rank will do. `example` is the array that the type was given as, if any.
    """

    dtype: np.dtype
    dims: tuple[Dim, ...] | None
    example: np.ndarray | None = None

    def make_example(self, name: str) -> np.ndarray:
        """Return an array of this type on which to trace the input `name`."""
        if self.example is not None:
            return self.example
        shape = [dim if isinstance(dim, int) else _DYNAMIC_EXAMPLE_SIZE for dim in self.dims or ()]
        if math.prod(shape) > _MAX_EXAMPLE_ELEMENTS or len(shape) > _MAX_EXAMPLE_RANK:
            raise UserError(
                f"{name} is {shape_text(self.dims)}, past the limit for tracing: "
                f"{_MAX_EXAMPLE_RANK} axes and {_MAX_EXAMPLE_ELEMENTS:,} elements. "
                "Give large axes a name in place of a size."
            )
        return np.zeros(shape, self.dtype)


def parse_signature(
    signature: Any, parameters: Mapping[str, inspect.Parameter]
) -> dict[str, DeclaredType]:
    """Return the types by parameter, from a dict, a list in order, or one type for all."""
    if signature is None:
        return {}
    names = [
        name
        for name, parameter in parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    if isinstance(signature, Mapping):
        specs = signature
    elif isinstance(signature, list | tuple) and not _is_dtype_and_shape(signature):
        if len(signature) > len(names):
            raise UserError(
                f"the signature has {len(signature)} types for {len(names)} parameters."
            )
        specs = dict(zip(names, signature, strict=False))
    else:
        required = [name for name in names if parameters[name].default is inspect.Parameter.empty]
        specs = dict.fromkeys(required, signature)
    if not specs:
        raise UserError("the signature covers no parameter. Give it as {parameter: type}.")
    for name in specs:
        if name not in names:
            raise unknown("parameter", str(name), names)
    return {name: _parse_type(name, spec) for name, spec in specs.items()}


def _is_dtype_and_shape(spec: Any) -> bool:
    """Tell one `(dtype, shape)` from a list of the types of two parameters."""
    return (
        isinstance(spec, list | tuple)
        and len(spec) == 2
        and isinstance(spec[0], type | np.dtype | str)
        and isinstance(spec[1], list | tuple)
        and all(isinstance(dim, str | numbers.Number | None) for dim in spec[1])
    )


def _parse_type(name: str, spec: Any) -> DeclaredType:
    """Read the type of one parameter: an example array, `(dtype, shape)` or a dtype."""
    if isinstance(spec, np.ndarray):
        example = to_plain_array(spec)
        example_dims = ("N", *example.shape[1:]) if example.ndim else ()
        return DeclaredType(example.dtype, example_dims, example)
    dtype = spec
    dims = None
    if _is_dtype_and_shape(spec):
        dtype = spec[0]
        dims = tuple(_parse_dim(name, dim) for dim in spec[1])
    if isinstance(dtype, type | np.dtype | str):
        with suppress(TypeError):  # NumPy raises this for a string that names no dtype.
            return DeclaredType(to_plain_array(np.zeros((), dtype)).dtype, dims)
    raise UserError(
        f"the signature gives {name} as {spec!r}, expected a dtype, an example array, "
        'or (dtype, shape) such as (np.float32, ["N", 3]).'
    )


def _parse_dim(name: str, dim: Any) -> Dim:
    if isinstance(dim, str | None):
        return dim
    if not isinstance(dim, numbers.Integral) or dim == 0 or dim < -1:
        raise UserError(
            f"the signature gives {name} an axis of {dim}, expected a positive size, a name, "
            "or None or -1 for any size."
        )
    return None if dim == -1 else int(dim)


def convert_arguments(
    bound: inspect.BoundArguments, declared_types: Mapping[str, DeclaredType]
) -> None:
    """Convert the arguments in place to their declared dtypes, and check their shapes."""
    named_sizes: dict[str, int] = {}
    for name, (dtype, dims, _) in declared_types.items():
        value = bound.arguments.get(name)
        if value is None:
            continue
        array = value if is_traced(value) else to_plain_array(value)
        if not _converts_safely(value, array, dtype):
            raise UserError(
                f"{name} is {array.dtype}, but the signature says {dtype}. "
                f"Convert it with np.asarray({name}, np.{dtype})."
            )
        shape = np.shape(value.example if is_traced(value) else array)
        if dims is not None and not _match_shape(shape, dims, named_sizes):
            known = "".join(f", with {d} = {named_sizes[d]}" for d in dims if d in named_sizes)
            raise UserError(
                f"{name} has the shape {shape_text(shape)}, but the signature says "
                f"{shape_text(dims)}{known}."
            )
        bound.arguments[name] = array.astype(dtype, copy=False)


def _converts_safely(value: Any, array: Any, dtype: np.dtype) -> bool:
    """Say whether an argument, which is `array` as an array, may be converted to the dtype."""
    if hasattr(value, "dtype"):
        return np.can_cast(array.dtype, dtype)
    # Python's numbers have no width of their own, so they need only keep their values.
    with np.errstate(all="ignore"):
        return dtype.kind == "f" or np.array_equal(array.astype(dtype), array)


def _match_shape(
    shape: tuple[int, ...], dims: tuple[Dim, ...], named_sizes: dict[str, int]
) -> bool:
    """Say whether a shape fits the declared one, and add its named axes to `named_sizes`.

    Axes with the same name must have the same size, also in different arguments.
    """
    if len(shape) != len(dims):
        return False
    for size, dim in zip(shape, dims, strict=True):
        required = named_sizes.setdefault(dim, size) if isinstance(dim, str) else dim
        if required is not None and size != required:
            return False
    return True


def apply_declared_shapes(
    model: onnx.ModelProto, declared_types: Mapping[str, DeclaredType]
) -> None:
    """Change a traced model in place to have the declared sizes and axis names.

    The trace names axes such as `x_0`. An output axis with such a name is changed with its input's.
    """
    new_dims: dict[Dim, Dim] = {}
    for value in model.graph.input:
        declared = declared_types.get(value.name)
        if declared is None or declared.dims is None:
            continue
        pairs = zip(Port.of(value).shape or (), declared.dims, strict=True)
        for axis, (traced_dim, declared_dim) in enumerate(pairs):
            if isinstance(traced_dim, int) and traced_dim != declared_dim:
                raise UserError(
                    f"{model.graph.name} needs {value.name}.shape[{axis}] to be fixed, "
                    "but that axis is declared as dynamic. Give it a size."
                )
            new_dims[traced_dim] = declared_dim if declared_dim else traced_dim
        _replace_dims(value, new_dims)
    for value in model.graph.output:
        _replace_dims(value, new_dims)


def _replace_dims(value: onnx.ValueInfoProto, new_dims: Mapping[Dim, Dim]) -> None:
    port = Port.of(value)
    dims = [new_dims.get(dim, dim) for dim in port.shape or ()]
    value.type.CopyFrom(tensor_type(port.dtype, dims))
