"""An existing table as a source: a Parquet file or folder, a Delta table or a catalog table."""

import json

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.jobs.sources.images import labels
from ndspark.jobs.sources.source import ROW_NUMBER, SourceRows
from ndspark.spark_ext import convert, read_table
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import tables
from ndspark.spark_ext.storage import class_names
from ndspark.spark_ext.storage.table import Table

# `monotonically_increasing_id` counts rows in its low 33 bits, and has the partition above them.
_ROW_BITS = 33


class ExistingTable:
    """Any table that `read_table` opens.

    Numbering its rows takes a pass of its own, so they get `ROW_NUMBER` only if `numbered` is set.
    """

    def __init__(self, spark: SparkSession | None, source: str, *, numbered: bool) -> None:
        self._table = tables.opened(spark, source)
        self._numbered = numbered
        if not self._table.rows:
            raise UserError(f"{source} has no rows.")

    def read(self, spark: SparkSession, table: Table | None) -> SourceRows:
        df = read_table(spark, self._table.uri, version=self._table.version)
        if table is not None:
            _check_same_categories(spark, self._table, table)
            df = _with_table_classes(df, table)
        if self._numbered:
            df = _with_row_numbers(df)
        return SourceRows(df, self._table.rows)


def _check_same_categories(spark: SparkSession, source: Table, table: Table) -> None:
    """Refuse rows whose `label` and `category` pair up otherwise than those of the table."""
    table_classes = labels.read_table_classes(spark, table, only_one_to_one=True)
    if table_classes:
        classes = labels.read_table_classes(spark, source, only_one_to_one=True)
        names = {number: name for name, number in classes.items()}
        labels.check_same_numbers(names, table_classes, source.uri)


def _with_table_classes(df: DataFrame, table: Table) -> DataFrame:
    """Renumber the classes that a column names, so that each has the number that the table gives.

    Names within a struct, and classes that the table lacks, are left for the append to refuse.
    """
    table_names = {field.name: class_names.of_field(field) for field in table.schema}
    for field in df.schema:
        names, expected = class_names.of_field(field), table_names.get(field.name)
        if not names or not expected or names == expected or not set(names) <= set(expected):
            continue
        numbers = F.lit([expected.index(name) for name in names])
        renumbered = _renumbered(convert.column(field.name), field.dataType, numbers)
        metadata = {**field.metadata, class_names.KEY: json.dumps(expected)}
        df = df.withColumn(field.name, renumbered).withMetadata(field.name, metadata)
    return df


def _renumbered(value: Column, data_type: T.DataType, numbers: Column) -> Column:
    """Look a label, or each in a list, up in `numbers`. One that is no class, as -1, is kept."""
    if isinstance(data_type, T.ArrayType):
        return F.transform(value, lambda item: _renumbered(item, data_type.elementType, numbers))
    return F.coalesce(F.get(numbers, value.cast("int")).cast(data_type), value)


def _with_row_numbers(df: DataFrame) -> DataFrame:
    """Number the rows from 0 with no gaps and no shuffle, by shifting each partition's ids."""
    partition_id = F.spark_partition_id()
    row_counts = dict(map(tuple, df.groupBy(partition_id).count().collect()))
    shifts = []
    rows_before = 0
    for partition in range(max(row_counts) + 1):
        first_id = partition << _ROW_BITS
        shifts.append(F.lit(rows_before - first_id).cast("long"))
        rows_before += row_counts.get(partition, 0)
    shift = F.get(F.array(*shifts), partition_id)
    return df.withColumn(ROW_NUMBER, F.monotonically_increasing_id() + shift)
