"""Sample the rows of a user's table or DataFrame.

Each row gets a `key`, which is a hash of its inputs and the seed. A sample is the rows with the
smallest keys, in that order. So it is random, has no duplicates, and does not depend on how the
table is sorted or partitioned.
"""

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F
from pyspark.sql.types import (
    ArrayType,
    DataType,
    MapType,
    StringType,
    StructType,
)

from ndspark.ml.answering.decoding import decode
from ndspark.ml.evaluation.label_scan import stored_names
from ndspark.ml.evaluation.search.keys import as_text
from ndspark.spark_ext import convert, files, kinds
from ndspark.spark_ext.arrays import NDArrayType
from ndspark.spark_ext.errors import explain_spark_errors
from ndspark.spark_ext.spark import connectors, named, sessions, tables
from ndspark.spark_ext.storage import catalog
from ndspark.spark_ext.versions import bytes_of

# The sample passes through the driver a page at a time.
_PAGE_BYTES = 2**26
_MIN_PAGE_ROWS = 16

_LISTED = "_ndspark_listed"


class UserTable:
    """The user's table or DataFrame. Its columns are known before Spark has started."""

    def __init__(self, data: DataFrame | files.Location, spark: Any = None) -> None:
        """`spark` is a session, or a function that starts one. Only a table's name needs it now."""
        if named.is_name(data):
            session = spark() if callable(spark) else spark
            if session is None:
                session = sessions.session(None, None, **named.session_options(data))
            data = tables.scan(session, tables.opened(session, data))
        self.data = data if isinstance(data, DataFrame) else catalog.open_table(data)
        self.columns = list(self.data.schema.names)

    def type_of(self, column: str) -> type[DataType]:
        """Return the class of a column's type, such as that of all arrays."""
        return type(kinds.restored(self.data.schema[column].dataType))

    def scan(self, spark: SparkSession) -> "TableSource":
        """Read the rows on the DataFrame's own session, or else the given one."""
        data = self.data
        if isinstance(data, DataFrame):
            return TableSource(data, data.schema)
        return TableSource(tables.scan(spark, data), data.schema)


def session_for(
    user_tables: Sequence[UserTable], given: Callable[[], SparkSession | None]
) -> SparkSession:
    """Return a DataFrame's own session, or the `given` one, or else one that reads the tables."""
    stored = []
    for table in user_tables:
        if isinstance(table.data, DataFrame):
            return table.data.sparkSession
        stored.append(table.data)
    needs = connectors.needed(*(table.uri for table in stored))
    needs["delta"] = any(table.format == "delta" for table in stored)
    return given() or sessions.session(None, None, **needs)


class TableSource:
    """The `RowSource` for rows that Spark reads."""

    def __init__(self, frame: DataFrame, schema: StructType, *, keeps_copies: bool = False) -> None:
        """With `keeps_copies`, rows with equal inputs get different keys, and so all count."""
        self._frame = frame
        self._schema = schema
        self._keeps_copies = keeps_copies
        self.spark = frame.sparkSession
        self.columns = list(schema.names)

    def sample(
        self,
        inputs: Sequence[str],
        label: str | None,
        limit: int,
        seed: int,
        image_columns: Collection[str] = (),
    ) -> tuple[int, Iterator[Mapping[str, Any]]]:
        """Choose up to `limit` distinct, usable rows. Return their count, and then the rows."""
        names = distinct_columns(inputs, label)
        frame = self.keyed_rows(inputs, names, seed)
        with explain_spark_errors():
            keys = frame.select("key").distinct().orderBy("key").limit(limit).toArrow()
        return len(keys), self._fetch(frame, names, keys.column(0).to_pylist(), image_columns)

    def keyed_rows(self, inputs: Sequence[str], names: Sequence[str], seed: int) -> DataFrame:
        """Return the columns in `names` of the usable rows, and the `key` made from their `inputs`.

        A row is usable unless it has a null, or all its inputs are empty. The columns hold their
        stored form, and are renamed `c0`, `c1` and so on, so that no name of the user's can clash.
        """
        aliases = {name: _alias(index) for index, name in enumerate(names)}
        stored = [
            convert.unwrap(convert.column(name), self._schema[name].dataType).alias(alias)
            for name, alias in aliases.items()
        ]
        frame = self._frame.select(*stored)
        for alias in aliases.values():  # `dropna` would also hide NaN, which is an error to report.
            frame = frame.where(F.col(alias).isNotNull())
        is_empty = [_is_empty(aliases[name], self._schema[name].dataType) for name in inputs]
        frame = frame.where(~functools.reduce(operator.and_, is_empty))
        key = F.xxhash64(F.lit(seed).cast("long"), *(aliases[name] for name in inputs))
        if self._keeps_copies:
            others = [F.col(aliases[name]).cast("string") for name in names if name not in inputs]
            key = F.xxhash64(
                key, F.row_number().over(Window.partitionBy(key).orderBy(key, *others))
            )
        return frame.withColumn("key", key)

    def with_copies(self) -> "TableSource":
        return TableSource(self._frame, self._schema, keeps_copies=True)

    def types(self, names: Sequence[str]) -> dict[str, DataType]:
        """Return the types as which these columns are decoded."""
        return {name: kinds.restored(self._schema[name].dataType) for name in names}

    def class_names(self, label: str) -> Mapping[int, str] | None:
        """Return the name of each class number, if the table has them."""
        return stored_names(self._frame, label)

    def count_by(self, column: str, needed: Sequence[str], limit: int, seed: int) -> dict[str, int]:
        """Return the values with the smallest hashes, as text, and how many rows have each."""
        rows = self._frame
        for name in (column, *needed):
            rows = rows.where(convert.column(name).isNotNull())
        counts = rows.groupBy(as_text(column).alias("value")).count()
        in_order = counts.orderBy(F.xxhash64(F.lit(seed).cast("long"), "value"), "value")
        with explain_spark_errors():
            return dict(in_order.limit(limit).collect())

    def restricted(
        self, column: str, values: Collection[str], *, exclude: bool = False
    ) -> "TableSource":
        """Return the rows whose cell, as text, is among the values. `exclude` gives the rest."""
        listed = self.spark.createDataFrame(pa.table({_LISTED: pa.array(values, pa.string())}))
        is_listed = as_text(column) == F.col(_LISTED)
        how = "left_anti" if exclude else "left_semi"
        rows = self._frame.join(F.broadcast(listed), is_listed, how)
        return TableSource(rows, self._schema, keeps_copies=self._keeps_copies)

    def _fetch(
        self, frame: DataFrame, names: list[str], keys: list[int], image_columns: Collection[str]
    ) -> Iterator[Mapping[str, Any]]:
        """Yield the row for each of these sorted keys. Each page of rows is one Spark job."""
        with explain_spark_errors():
            row_bytes = max(bytes_of(frame.limit(1).toArrow()), 1)
        page_rows = max(_PAGE_BYTES // row_bytes, _MIN_PAGE_ROWS)
        # Rows with equal inputs may differ in their label. Taking the least makes that repeatable.
        aliases = list(map(_alias, range(len(names))))
        ordered = [  # Spark cannot order maps, such as those from documents to their grades.
            F.map_entries(alias) if isinstance(self._schema[name].dataType, MapType) else alias
            for name, alias in zip(names, aliases, strict=True)
        ]
        least_row = F.min_by(F.struct(*aliases), F.struct(*ordered)).alias("row")
        for start in range(0, len(keys), page_rows):
            page_keys = keys[start : start + page_rows]
            rows = frame.where(F.col("key").between(page_keys[0], page_keys[-1]))
            with explain_spark_errors():
                page = rows.groupBy("key").agg(least_row).select("key", "row.*").toArrow()
            cells = decode_keyed_rows(page, self.types(names), image_columns)
            for row in zip(*cells.values(), strict=True):
                yield dict(zip(cells, row, strict=True))


def distinct_columns(inputs: Sequence[str], label: str | None) -> list[str]:
    """Return the columns to read, each once. One column may feed several inputs."""
    return list(dict.fromkeys(inputs if label is None else [*inputs, label]))


def decode_keyed_rows(
    rows: pa.Table, types: Mapping[str, DataType], image_columns: Collection[str]
) -> Mapping[str, Any]:
    """Turn rows from `keyed_rows` into cells, by the user's column names and in the keys' order."""
    rows = rows.sort_by("key")
    arrays = [rows[_alias(index)].combine_chunks() for index in range(len(types))]
    cells, _ = decode(arrays, types, image_columns)
    return cells


def _alias(index: int) -> str:
    return f"c{index}"


def _is_empty(column: str, data_type: DataType) -> Column:
    """Say whether a stored cell holds no value, such as the tokens of a blank line."""
    if kinds.kind_of(data_type) == NDArrayType.kind:
        return F.array_contains(f"{column}.shape", 0)
    if isinstance(data_type, StringType):
        return F.trim(column) == ""
    if isinstance(data_type, ArrayType):
        return F.size(column) == 0
    return F.lit(False)
