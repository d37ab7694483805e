"""An existing table as a source: a Parquet file or folder, a Delta table or a catalog table."""

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from ndspark.jobs.sources.source import ROW_NUMBER, SourceRows
from ndspark.spark_ext import read_table
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import tables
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
        if self._numbered:
            df = _with_row_numbers(df)
        return SourceRows(df, self._table.rows)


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
