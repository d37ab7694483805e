"""Sort the arguments of a call into the graph's inputs and the settings that are built into it.

Arrays are inputs. Numbers, strings, tuples and the like are settings: the traced function sees
their real values, so each new value needs a new version. `cache_key` says which calls share one.
"""

import enum
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from ndspark.ml.graph.tracing.value import to_plain_array
from ndspark.spark_ext.errors import UserError

_SCALAR_SETTINGS = (
    type(None),
    type(...),
    int,
    float,
    str,
    bytes,
    slice,
    range,
    np.generic,
    np.dtype,
)


class FunctionSetting:
    """Marks a callable object that may be passed as a setting, as a plain function may.

    `Traced` derives from it, so that one traced function can be an argument of another.
    """


def split_arguments(
    function_name: str, bound: inspect.BoundArguments
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Return the call's input arrays and its settings, by name and in the parameters' order."""
    parameters = bound.signature.parameters
    inputs: dict[str, np.ndarray] = {}
    settings: dict[str, Any] = {}

    # Defaults count as settings, so that passing the default value explicitly compiles nothing new.
    for name, parameter in parameters.items():
        if name not in bound.arguments and isinstance(
            parameter.default, (*_SCALAR_SETTINGS, tuple)
        ):
            settings[name] = parameter.default

    def sort_argument(name: str, value: Any, required: bool) -> None:
        if not _is_input(value, required):
            settings[name] = value
        elif name in inputs:
            raise UserError(f"two inputs of {function_name} would be named {name!r}. Rename one.")
        else:
            inputs[name] = to_plain_array(value)

    map_arguments(bound, sort_argument)
    positions = {name: position for position, name in enumerate(parameters)}
    ordered_names = sorted(settings, key=lambda name: positions.get(name, len(positions)))
    return inputs, {name: settings[name] for name in ordered_names}


def map_arguments(
    bound: inspect.BoundArguments, visit: Callable[[str, Any, bool], Any]
) -> dict[str, Any]:
    """Return `bound.arguments` with `visit(name, value, required)` in place of each argument.

    The items of `*xs` are visited as `xs0`, `xs1` and so on, and those of `**kwargs` by their keys.
    `required` is true for a positional argument that has no default.
    """
    mapped: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        parameter = bound.signature.parameters[name]
        is_positional = parameter.kind not in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
        required = is_positional and parameter.default is parameter.empty
        if parameter.kind is parameter.VAR_POSITIONAL:
            mapped[name] = tuple(
                visit(f"{name}{i}", item, required) for i, item in enumerate(value)
            )
        elif parameter.kind is parameter.VAR_KEYWORD:
            mapped[name] = {key: visit(key, item, required) for key, item in value.items()}
        else:
            mapped[name] = visit(name, value, required)
    return mapped


def _is_input(value: Any, required: bool) -> bool:
    # A list or a NumPy scalar may be data, as in `f([1, 2])`, or a setting, as in `axes=[1, 2]`.
    if isinstance(value, np.generic | list):
        return required
    return hasattr(value, "__array__") and not isinstance(value, type)


def cache_key(inputs: Mapping[str, np.ndarray], settings: Mapping[str, Any]) -> Hashable:
    """Return a key that is equal for calls with the same dtypes, ranks and settings."""
    return (
        tuple((name, array.dtype, array.ndim) for name, array in inputs.items()),
        tuple((name, _setting_key(name, value)) for name, value in settings.items()),
    )


def _setting_key(name: str, value: Any) -> Any:
    """Return a snapshot of a setting, which a later change to a list or dict does not affect.

    It includes the type, because 1, 1.0 and True are equal but lead to different dtypes.
    """
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else value
        return type(value), tuple(_setting_key(name, item) for item in items)
    if isinstance(value, np.generic):
        return type(value), value.tobytes()
    if isinstance(value, _SCALAR_SETTINGS):
        return type(value), repr(value)
    if isinstance(value, enum.Enum | type | np.ufunc | FunctionSetting) or inspect.isroutine(value):
        return value
    raise UserError(
        f"the argument {name!r} holds a {type(value).__name__}. Pass each array as an argument of "
        "its own, and settings as numbers, strings, functions, or tuples and dicts of these."
    )
