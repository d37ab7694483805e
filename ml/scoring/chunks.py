"""Bring a DataFrame's columns to Python, and decode them a bounded piece at a time."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.ml.feeding.plan import RowPlan
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.running.rows import Rows
from ndspark.spark_ext import ImageType, columns, convert, kinds
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.versions import to_arrow_type

Types = Mapping[str, T.DataType]

_CHUNK_BYTES = 2**24  # of decoded inputs and outputs at a time
_SAMPLED_BYTES = 2**22  # of each row, where several come to the driver
_PLAIN = (T.NumericType, T.BooleanType, T.StringType, T.BinaryType)


def _holds_tensors(data_type: T.DataType) -> bool:
    if isinstance(data_type, T.ArrayType):
        return _holds_tensors(data_type.elementType)
    return isinstance(data_type, _PLAIN) or kinds.udt_of(data_type) is not None


def _without_decimals(data_type: T.DataType) -> T.DataType:
    if isinstance(data_type, T.ArrayType):
        return T.ArrayType(_without_decimals(data_type.elementType), data_type.containsNull)
    return T.DoubleType() if isinstance(data_type, T.DecimalType) else data_type


def fed_type(name: str, data_type: T.DataType) -> T.DataType:
    """Return the type to decode a column as."""
    if not _holds_tensors(data_type):
        raise UserError(
            f"column {name!r} is {kinds.describe(data_type)}, which a model cannot take. "
            "Expected arrays, images, numbers, text, or lists of them."
        )
    return kinds.restored(_without_decimals(data_type))


def feed(df: DataFrame, names: Iterable[str]) -> tuple[list[Column], dict[str, T.DataType]]:
    """Return the columns to send to Python, each once, and the types to decode them as."""
    selected: list[Column] = []
    types = {}
    for name in dict.fromkeys(names):
        data_type = df.schema[name].dataType
        types[name] = fed_type(name, data_type)
        value = convert.column(name)  # a UDT reaches Arrow as its struct, with no conversion
        if (plain := _without_decimals(data_type)) != data_type:
            value = value.cast(plain)
        selected.append(value.alias(f"c{len(selected)}"))
    return selected, types


def decode(
    arrays: Sequence[pa.Array], types: Types, pictures: Collection[str] = ()
) -> tuple[dict[str, Rows], np.ndarray | None]:
    """Decode the rows that have no null. If some have one, also return which have none.

    The images in `pictures` stay files, so that only one at a time is at its full size.
    """
    valid = None
    if any(array.null_count for array in arrays):
        mask = functools.reduce(pc.and_, (array.is_valid() for array in arrays))
        arrays, valid = [array.filter(mask) for array in arrays], np.asarray(mask)
    cells: dict[str, Rows] = {}
    for (name, data_type), array in zip(types.items(), arrays, strict=True):
        if name in pictures and isinstance(data_type, ImageType):
            cells[name] = data_type.objects(array)
            continue
        if not kinds.udt_of(data_type) and "decimal" in str(array.type):
            array = array.cast(to_arrow_type(data_type))  # from SQL, where 1.5 is a decimal
        _check_text(array, name)
        values = columns.to_numpy(array, data_type) if len(array) else []
        cells[name] = list(columns.rows(values)) if isinstance(values, dict) else values
    return cells, valid


def _check_text(array: pa.Array, column: str) -> None:
    """Spark lets a string hold any bytes."""
    if pa.types.is_list(array.type):
        _check_text(array.flatten(), column)  # a slice of lists still holds its neighbours' items
    elif pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
        try:
            array.validate(full=True)
        except pa.ArrowInvalid:
            raise UserError(
                f"column {column!r} holds a text that is not UTF-8. Read its file in the right "
                "encoding, or mend it with Spark's make_valid_utf8."
            ) from None


def first_rows(df: DataFrame, names: Iterable[str], count: int) -> tuple[list[pa.Array], Types]:
    """Read a few rows in which none of these columns is null. Of large rows, read only one."""
    selected, types = feed(df, names)
    rows = convert.to_structs(df.select(*selected)).dropna()
    small = _bytes(F.struct(*rows.columns), rows.schema) < _SAMPLED_BYTES
    # A filter in place of the nulls would search a table of large rows to its end.
    blanked = rows.select(*(F.when(small, F.col(name)).alias(name) for name in rows.columns))
    found = blanked.limit(count).toArrow()
    table = found.drop_null()
    if len(found) and not len(table):
        table = rows.limit(1).toArrow()
    return [column.combine_chunks() for column in table.columns], types


def _bytes(value: Column, data_type: T.DataType) -> Column:
    """Roughly: what lies within a list's items is not counted."""
    if isinstance(data_type, T.StructType):
        return sum((_bytes(value[f.name], f.dataType) for f in data_type), F.lit(0))
    if isinstance(data_type, T.ArrayType):
        return 8 * F.coalesce(F.size(value), F.lit(0)).cast("long")
    sized = isinstance(data_type, T.BinaryType | T.StringType)
    return F.coalesce(F.octet_length(value), F.lit(0)).cast("long") if sized else F.lit(8)


def first_row(df: DataFrame, names: Iterable[str]) -> dict[str, Any] | None:
    arrays, types = first_rows(df, names, 1)
    cells, _ = decode(arrays, types)
    return {name: rows[0] for name, rows in cells.items()} if len(arrays[0]) else None


def size_of(rows: Rows) -> int:
    """Return the bytes of a column's tensors."""
    if isinstance(rows, np.ndarray):
        return rows.nbytes
    return sum(getattr(cell, "nbytes", 8) for cell in rows)


class Chunks:
    """Cut batches into pieces that stay small when decoded: a short URI may be a large picture.

    Otherwise they are large, so that texts find others of their length.
    """

    def __init__(self, plan: RowPlan) -> None:
        self._unit = binding.fixed_batch(plan.feeder.ports) or plan.runner.batch_size or 1
        # A language model gives a vocabulary of logits for each token of the next, longer text.
        self._most = 4 if plan.feeder.task.large_outputs else 2**16
        self._rows = min(self._most, 4 if plan.feeder.pictures else 16)

    def of(self, arrays: Sequence[pa.Array]) -> Iterator[list[pa.Array]]:
        start = 0
        while start < len(arrays[0]):
            rows = max(self._rows // self._unit, 1) * self._unit
            yield [array.slice(start, rows) for array in arrays]
            start += rows

    def learn(self, decoded: Sequence[Rows], prepared: int = 0) -> None:
        """Size the next piece by what this one came to, with `prepared` bytes of model inputs."""
        size = sum(map(size_of, decoded)) + prepared
        fitting = _CHUNK_BYTES * len(decoded[0]) // max(size, 1) + 1
        self._rows = min(32 * self._rows, self._most, fitting)
