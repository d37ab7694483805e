"""Kernels of real numbers, which accept ndarray columns, Spark arrays and MLlib vectors alike."""

import functools
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import types as T

from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.functions._batch import apply_stacked, argument_types
from ndspark.spark_ext.functions._kernels import Kernel, parameter_names


def numeric_kernel(
    name: str, returns: T.DataType, **scalars: type
) -> Callable[[Callable[..., pa.Array]], Kernel]:
    """Return a decorator that makes a `Kernel` of a function from stacked rows to an Arrow array.

    `scalars` names the parameters that take one Python number for all rows, such as `axis=int`.
    Spark passes even a literal as a column. If such a column's values differ, the function is
    called on one row at a time.
    """

    def decorate(function: Callable[..., pa.Array]) -> Kernel:
        def call(parameters: list[str], *values: Any) -> pa.Array:
            arguments: dict[str, Any] = {
                parameter: _real_numbers(rows, name)
                for parameter, rows in zip(parameters, values, strict=True)
            }
            scalar_columns = {key: arguments[key] for key in scalars if key in arguments}
            row_count = len(values[0])
            if row_count > 1 and any((rows != rows[0]).any() for rows in scalar_columns.values()):
                results = []
                for row in range(row_count):
                    results.append(call(parameters, *(rows[[row]] for rows in values)))
                return pa.concat_arrays(results)
            for key, rows in scalar_columns.items():
                arguments[key] = _as_scalar(rows[0], scalars[key], f"{name}'s {key}")
            with np.errstate(all="ignore"):
                return function(**arguments)

        def run(*columns: pa.Array) -> pa.Array:
            call_group = functools.partial(call, parameter_names(function, name, columns))
            return apply_stacked(call_group, list(columns), argument_types(columns), returns)

        return Kernel(run, returns, name)

    return decorate


def require_rank(rows: np.ndarray, rank: int, function_name: str, advice: str = "") -> np.ndarray:
    """Return stacked rows with exactly `rank` axes each, or refuse them.

    A row's extra leading axes are dropped if their size is 1, as a model's batch axis is.
    """
    shape = rows.shape[1:]
    extra_axes = len(shape) - rank
    if extra_axes < 0 or any(size != 1 for size in shape[:extra_axes]):
        expected = ("one number", "a vector", "a matrix")[rank]
        message = f"{function_name} got an array of shape {shape}, expected {expected}. {advice}"
        raise UserError(message.strip())
    return rows.reshape(len(rows), *shape[extra_axes:])


def _real_numbers(rows: Any, function_name: str) -> np.ndarray:
    """Return an argument as an array of real numbers, or refuse it."""
    if isinstance(rows, list):
        raise UserError(
            f"an array given to {function_name} is ragged or holds a null, expected numbers."
        )
    if isinstance(rows, dict):
        content = "a struct"
    elif rows.dtype.kind in "biuf":
        return rows
    elif rows.dtype != object:
        content = f"{rows.dtype} values"
    elif all(isinstance(value, Decimal) for value in rows.flat):
        return rows.astype(float)  # In SQL, a literal such as 1.5 is a decimal.
    else:
        content = "text or other values"
    raise UserError(f"{function_name} got {content}, expected real numbers.")


def _as_scalar(value: np.ndarray, scalar_type: type, description: str) -> Any:
    """Return one row's value as an `int` or a `float`, or refuse it if that would change it."""
    if np.ndim(value) or not np.isfinite(value) or scalar_type(value) != value:
        raise UserError(f"{description} is {value}, expected one {scalar_type.__name__}.")
    return scalar_type(value)
