"""What the text sources share: rows are spilled as text, and typed once all have been seen."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
from pyspark.sql import SparkSession
from pyspark.sql import types as T

from ndspark.jobs.sources.local_rows import LocalRows
from ndspark.jobs.sources.source import ROW_NUMBER, SourceRows, column_types
from ndspark.jobs.sources.spill import SpillFile
from ndspark.jobs.sources.text.parts import Part
from ndspark.jobs.sources.text.values import ColumnProfile
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage.table import Table


class Conversion(NamedTuple):
    """The columns of the table, how to make them from spilled texts, and what to tell the user."""

    fields: list[T.StructField]
    convert: Callable[[list[pa.Array]], list[pa.Array]]
    notes: list[str]


class TextSource(ABC):
    """The rows of some parts, one after another, and a last column for each `key=value` folder."""

    def __init__(self, source: str, parts: Sequence[Part], column_count: int = 1) -> None:
        self._column_count = column_count
        self._keys = [ColumnProfile(key) for key in parts[0].partition]
        self._spill = SpillFile(self._all_batches(parts), column_count + len(self._keys))
        if not self._spill.row_count:
            raise UserError(f"{source} has no rows.")

    @abstractmethod
    def _batches(self, path: str) -> Iterator[list[pa.Array]]:
        """Check one file, and yield its rows as batches of text columns."""

    @abstractmethod
    def _conversion(self, table_types: dict[str, T.DataType]) -> Conversion:
        """Choose the columns' types. Those in `table_types` are kept if they hold the values."""

    def read(self, spark: SparkSession, table: Table | None) -> SourceRows:
        fields, convert, notes = self._conversion_with_keys(column_types(table))
        df = self._spill.to_dataframe(spark, fields, convert)
        return SourceRows(df, self._spill.row_count, notes)

    def to_arrow(self, types: dict[str, T.DataType]) -> pa.Table:
        """Return all the rows in this process. `types` are kept if they hold the values."""
        return pa.Table.from_batches(self.read_locally(types).batches).drop_columns(ROW_NUMBER)

    def read_locally(self, types: dict[str, T.DataType]) -> LocalRows:
        """Return the rows as a stream in this process, with no use of Spark."""
        fields, convert, notes = self._conversion_with_keys(types)
        schema = T.StructType(fields).add(ROW_NUMBER, "long")
        columns = (batch.columns for batch in self._spill.batches())
        batches = (
            pa.record_batch([*convert(texts), rows], schema.names) for *texts, rows in columns
        )
        return LocalRows(schema, batches, self._spill.row_count, self._spill.task_count, notes)

    def _all_batches(self, parts: Sequence[Part]) -> Iterator[list[pa.Array]]:
        for path, partition in parts:
            for profile, value in zip(self._keys, partition.values(), strict=True):
                profile.observe(pa.array([value]))
            for columns in self._batches(path):
                yield [*columns, *(pa.repeat(text, len(columns[0])) for text in partition.values())]

    def _conversion_with_keys(self, table_types: dict[str, T.DataType]) -> Conversion:
        fields, convert, notes = self._conversion(table_types)
        formats = [key.choose_format(table_types.get(key.name), ".") for key in self._keys]
        names = [key.name for key in self._keys]
        key_fields = list(map(T.StructField, names, (item.type for item in formats)))
        count = self._column_count  # The executors get this closure, so it must not hold `self`.

        def convert_all(columns: list[pa.Array]) -> list[pa.Array]:
            keys = zip(formats, columns[count:], strict=True)
            return [*convert(columns[:count]), *(item.parse(texts) for item, texts in keys)]

        return Conversion(fields + key_fields, convert_all, notes)
