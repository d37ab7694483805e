"""Read a DataFrame's first rows on the driver, without running out of memory if they are large."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.ml.answering.decoding import Types, decode
from ndspark.ml.scoring.columns import feed
from ndspark.spark_ext import convert

_LARGE_ROW_BYTES = 2**22
_NUMBER_BYTES = 8


def first_rows(df: DataFrame, names: Iterable[str], count: int) -> tuple[list[pa.Array], Types]:
    """Read up to `count` rows in which none of these columns is null, as an array for each column.

    Large rows are left out. If the first rows are all large, just one of them is read.
    """
    selected, types = feed(df, names)
    rows = convert.to_structs(df.select(*selected)).dropna()
    is_small = _estimate_bytes(F.struct(*rows.columns), rows.schema) < _LARGE_ROW_BYTES
    # Large rows become nulls. To filter them out would scan a table of large rows to its end.
    small_or_null = rows.select(*(F.when(is_small, F.col(n)).alias(n) for n in rows.columns))
    head = small_or_null.limit(count).toArrow()
    table = head.drop_null()
    if len(head) and not len(table):
        table = rows.limit(1).toArrow()
    return [column.combine_chunks() for column in table.columns], types


def first_row(df: DataFrame, names: Iterable[str]) -> dict[str, Any] | None:
    """Return the decoded cells of the first row that has no null in these columns, if any."""
    arrays, types = first_rows(df, names, 1)
    if not len(arrays[0]):
        return None
    cells, _ = decode(arrays, types)
    return {name: rows[0] for name, rows in cells.items()}


def _estimate_bytes(value: Column, data_type: T.DataType) -> Column:
    """Return an expression for a value's rough size. Each item of a list counts as one number."""
    if isinstance(data_type, T.StructType):
        fields = (_estimate_bytes(value[field.name], field.dataType) for field in data_type)
        return sum(fields, F.lit(0))
    if isinstance(data_type, T.ArrayType):
        return _NUMBER_BYTES * F.coalesce(F.size(value), F.lit(0)).cast("long")
    if isinstance(data_type, T.BinaryType | T.StringType):
        return F.coalesce(F.octet_length(value), F.lit(0)).cast("long")
    return F.lit(_NUMBER_BYTES)
