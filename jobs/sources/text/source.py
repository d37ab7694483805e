"""What CSV and JSON Lines share: rows are spilled as text, and typed once all have been seen."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa
from pyspark.sql import SparkSession
from pyspark.sql import types as T

from ndspark.jobs.sources.source import SourceRows, column_types
from ndspark.jobs.sources.spill import SpillFile
from ndspark.spark_ext.storage.table import Table


class Conversion(NamedTuple):
    """The columns of the table, how to make them from spilled texts, and what to tell the user."""

    fields: list[T.StructField]
    convert: Callable[[list[pa.Array]], list[pa.Array]]
    notes: list[str]


class TextSource(ABC):
    """A source whose constructor has spilled its rows, and has seen which types hold them."""

    _spill: SpillFile

    @abstractmethod
    def conversion(self, table_types: dict[str, T.DataType]) -> Conversion:
        """Choose the columns' types. Those in `table_types` are kept if they hold the values."""

    def read(self, spark: SparkSession, table: Table | None) -> SourceRows:
        fields, convert, notes = self.conversion(column_types(table))
        df = self._spill.to_dataframe(spark, fields, convert)
        return SourceRows(df, self._spill.row_count, notes)

    def to_arrow(self, types: dict[str, T.DataType]) -> pa.Table:
        """Return all the rows in this process. `types` are kept if they hold the values."""
        fields, convert, _ = self.conversion(types)
        names = [field.name for field in fields]
        batches = (pa.record_batch(convert(texts), names) for texts in self._spill.batches())
        return pa.Table.from_batches(batches)
