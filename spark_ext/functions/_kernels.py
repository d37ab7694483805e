"""Kernels: Python functions of Arrow arrays that run as Spark UDFs, from Python and from SQL.

An Arrow UDF receives a UDT as its plain struct. So a kernel recognises an argument by the names of
its fields, and accepts the structs that a table stores as well as the UDT.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.spark_ext import kinds
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.versions import arrow_udf, to_arrow_type

ColumnOrName = Column | str
_MAX_RESULT_BYTES = 16 * 2**20  # A row kernel hands its results to Spark once they pass this size.


@dataclass(frozen=True)
class Kernel:
    """A function that takes an Arrow array for each argument, and returns an Arrow array.

    If it `streams`, it yields its result in several arrays, to bound the memory that they take.
    `name` is its name in SQL.
    """

    function: Callable[..., Any]
    returns: T.DataType | str
    name: str
    streams: bool = False

    def udf(self) -> Any:
        """Return the function as a Spark UDF."""
        function = self.function

        # Spark tells which kind of UDF a function is from its type hints.
        def run_batch(*columns: pa.Array) -> pa.Array:
            return function(*columns)

        def run_stream(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
            for batch in batches:
                columns = batch if isinstance(batch, tuple) else (batch,)
                yield from function(*columns)

        run = run_stream if self.streams else run_batch
        run.__name__ = self.name
        return arrow_udf(run, self.returns)

    def __call__(self, *arguments: Any) -> Column:
        """Apply the kernel to columns. Arguments are converted as by `as_column`."""
        return self.udf()(*map(as_column, arguments))


def as_column(value: Any) -> Column:
    """Return a string as the column of that name, and any other plain value as a literal."""
    return F.col(value) if isinstance(value, str) else F.lit(value)


def batch_kernel(name: str, returns: T.DataType) -> Callable[[Callable[..., pa.Array]], Kernel]:
    """Return a decorator that makes a `Kernel` of a function of Arrow arrays."""
    return lambda function: Kernel(function, returns, name)


def row_kernel(name: str, returns: T.DataType) -> Callable[[Callable[..., Any]], Kernel]:
    """Return a decorator that makes a `Kernel` of a function of one row's Python values.

    The kernel streams, since a result such as a decoded image can be far larger than its arguments.
    A null in a required argument gives null. A null in an optional one gives it its default.
    """

    def decorate(function: Callable[..., Any]) -> Kernel:
        def run(*columns: pa.Array) -> Iterator[pa.Array]:
            arrow_type = to_arrow_type(returns)
            results = []
            size = 0
            for result in _call_on_each_row(function, name, columns):
                stored = returns.toInternal(result)
                results.append(stored)
                size += _approximate_bytes(stored)
                if size > _MAX_RESULT_BYTES:
                    yield pa.array(results, arrow_type)
                    results = []
                    size = 0
            if results:
                yield pa.array(results, arrow_type)

        return Kernel(run, returns, name, streams=True)

    return decorate


def parameter_names(
    function: Callable[..., Any], sql_name: str, columns: Sequence[pa.Array]
) -> list[str]:
    """Return the parameter that each column fills, or refuse too few or too many columns."""
    signature = inspect.signature(function)
    try:
        return list(signature.bind(*columns).arguments)
    except TypeError as error:
        raise UserError(f"{sql_name}({', '.join(signature.parameters)}): {error}.") from None


def deserialize_argument(struct: Any, udt: kinds.BuiltinType) -> Any:
    """Return the object that one row's struct stores, or refuse an argument of another type."""
    names = udt.sqlType().names
    if isinstance(struct, dict) and set(struct) == set(names):
        return udt.deserialize([struct[name] for name in names])
    type_name = f"struct<{','.join(struct)}>" if isinstance(struct, dict) else type(struct).__name__
    raise UserError(f"an argument is of type {type_name}, expected {udt.kind}.")


def argument_structs(column: pa.Array, udt: Any) -> pa.StructArray:
    """Return a column as the structs of `udt`, or refuse an argument of another type."""
    names = udt.sqlType().names
    if pa.types.is_null(column.type):
        return pa.nulls(len(column), to_arrow_type(udt))
    if not pa.types.is_struct(column.type) or set(column.type.names) != set(names):
        raise UserError(f"an argument is of type {column.type}, expected {udt.simpleString()}.")
    return column if column.type.names == names else column.cast(to_arrow_type(udt))


def _call_on_each_row(
    function: Callable[..., Any], sql_name: str, columns: Sequence[pa.Array]
) -> Iterator[Any]:
    """Yield the function's result for each row, or None where a required argument is null."""
    names = parameter_names(function, sql_name, columns)
    parameters = inspect.signature(function).parameters.values()
    required = {parameter.name for parameter in parameters if parameter.default is parameter.empty}
    for row in zip(*columns, strict=True):
        arguments = {
            name: value.as_py() for name, value in zip(names, row, strict=True) if value.is_valid
        }
        yield function(**arguments) if required <= arguments.keys() else None


def _approximate_bytes(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_approximate_bytes, value))
    return len(value) if isinstance(value, bytes | bytearray | str) else 8
