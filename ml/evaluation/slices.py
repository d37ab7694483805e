"""Slices: the sets of rows that share a value of the column `by`. Null is a value like any other.

Rows are matched to slices by a *key*, which is the value cast to text. Unlike a date or a float,
text compares the same in Spark and in Python.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import types as T

from ndspark.spark_ext import convert, kinds
from ndspark.spark_ext.errors import UserError, unknown

MAX_SLICES = 1000


def check_slice_column(schema: T.StructType, by: str) -> None:
    """Refuse a column that does not exist, or whose values are not simple ones."""
    if by not in schema.names:
        raise unknown("column", str(by), schema.names)
    data_type = schema[by].dataType
    if not isinstance(data_type, T.AtomicType) or isinstance(data_type, T.BinaryType):
        raise UserError(
            f"column {by!r} is {kinds.describe(data_type)}, which cannot name slices. "
            "Expected text, numbers, booleans or dates."
        )


def key_column(by: str) -> Column:
    return convert.column(by).cast("string")


def find_slices(df: DataFrame, by: str) -> dict[str | None, Any]:
    """Return each slice's value under its key. A slice's number is its place in this order."""
    rows = df.select(key_column(by)).distinct().limit(MAX_SLICES + 1).collect()
    if len(rows) > MAX_SLICES:
        raise UserError(
            f"column {by!r} has more than {MAX_SLICES:,} different values, too many to slice by. "
            "Choose a column of few values, or group this one's into ranges first."
        )
    keys = sorted((row[0] for row in rows), key=lambda key: (key is None, key))
    return {key: _json_value(key, df.schema[by].dataType) for key in keys}


def _json_value(key: str | None, data_type: T.DataType) -> Any:
    """Turn a key back into a number or a boolean. What JSON cannot hold stays text."""
    if key is None:
        return None
    if isinstance(data_type, T.BooleanType):
        return key == "true"
    if isinstance(data_type, T.IntegralType):
        return int(key)
    if isinstance(data_type, T.NumericType) and math.isfinite(float(key)):
        return float(key)
    return key


def slice_numbers(row_keys: pa.Array, slice_keys: Sequence[str | None]) -> np.ndarray:
    """Return the number of each row's slice, on an executor."""
    numbers = pc.index_in(row_keys, pa.array(slice_keys, row_keys.type))
    if numbers.null_count:
        raise UserError("the slices changed between two readings. Write the rows to a table.")
    return numbers.to_numpy().astype(np.int16)
