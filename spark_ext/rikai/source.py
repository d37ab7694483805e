"""`format("rikai")`: a Python data source over our Parquet tables and Rikai's.

Rikai is an earlier library for arrays and images in Spark, whose users can move to ndspark: see
docs/reference/rikai.md. Spark finds the schema, plans the tasks and reads the rows in separate
processes, so only plain data passes between those steps.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession
from pyspark.sql import types as T
from pyspark.sql.datasource import DataSource, DataSourceReader, InputPartition

from ndspark.spark_ext import files, kinds
from ndspark.spark_ext.conform import FieldLookup, conform
from ndspark.spark_ext.errors import UserError, blame_table_file, unknown
from ndspark.spark_ext.rikai.writer import RikaiWriter
from ndspark.spark_ext.storage import foreign
from ndspark.spark_ext.storage.catalog import open_table
from ndspark.spark_ext.storage.table import DataFile, Table
from ndspark.spark_ext.versions import to_arrow_schema

_BLOCK_SIZE_OPTION = "rikai.block.size"  # the bytes of a row group, when writing
_DEFAULT_BLOCK_SIZE = 8 * 2**20
_BYTES_PER_TASK = 128 * 2**20
_BYTES_PER_BATCH = 16 * 2**20
_MAX_ROWS_PER_BATCH = 10_000


def register_source(spark: SparkSession) -> None:
    """Make `format("rikai")` available in a session."""

    # Spark runs a data source in a scratch folder. A local class is pickled with its attributes,
    # so this one carries the driver's folder along, for relative paths.
    class RikaiSourceOfDriver(RikaiSource):
        working_folder = os.getcwd()

    try:
        spark.dataSource.register(RikaiSourceOfDriver)
    except AnalysisException as error:
        # After `newSession`, Spark finds the source that the active session has registered.
        if error.getCondition() != "DATA_SOURCE_ALREADY_EXISTS":
            raise


class RikaiSource(DataSource):
    """Checks the options of a read or a write, and makes its reader or writer."""

    working_folder: str

    @classmethod
    def name(cls) -> str:
        return "rikai"

    def schema(self) -> T.StructType:
        return kinds.restored(self._open_table().schema)

    def reader(self, schema: T.StructType) -> DataSourceReader:
        table = self._open_table()
        for name in schema.names:
            table.column_type(name)  # This refuses a column that only the user's schema has.
        return _RikaiReader(table.files, schema, table.foreign)

    def writer(self, schema: T.StructType, overwrite: bool) -> RikaiWriter:
        self._check_options("path", _BLOCK_SIZE_OPTION)
        uri = self._uri()
        block_size = self.options.get(_BLOCK_SIZE_OPTION, str(_DEFAULT_BLOCK_SIZE))
        if not block_size.isdecimal():
            raise UserError(f"{_BLOCK_SIZE_OPTION} is {block_size!r}, expected a number of bytes.")
        return RikaiWriter(uri, kinds.stored(schema), overwrite, int(block_size))

    def _open_table(self) -> Table:
        self._check_options("path")
        table = open_table(self._uri())
        if table.format != "parquet":
            raise UserError(f"{table.uri} is a Delta table. Open it with ndspark.read_table.")
        return table

    def _check_options(self, *allowed: str) -> None:
        for option in self.options:
            if option not in allowed:
                raise unknown("option", option, allowed)

    def _uri(self) -> str:
        path = os.path.expanduser(self.options.get("path", ""))
        if not path:
            raise UserError('format("rikai") needs a location: give one to load or save.')
        is_uri = "://" in path or path.startswith("file:/")
        return files.normalize(path if is_uri else os.path.join(self.working_folder, path))


@dataclass
class _FileSplit(InputPartition):
    """One task's input: run number `index` of the `count` equal runs of a file's row groups."""

    file: DataFile | None  # None for a table with no files, since Spark needs at least one task
    index: int = 0
    count: int = 1

    def row_groups(self, total: int) -> range:
        return range(total * self.index // self.count, total * (self.index + 1) // self.count)


@dataclass
class _RikaiReader(DataSourceReader):
    """Reads a table's files with pyarrow, as batches of the schema that Spark asked for."""

    data_files: tuple[DataFile, ...]
    schema: T.StructType
    foreign_types: dict[str, pa.DataType]  # for the columns that Spark cannot read as they are

    def partitions(self) -> list[_FileSplit]:
        splits = []
        for file in self.data_files:
            count = file.size // _BYTES_PER_TASK + 1
            splits += [_FileSplit(file, index, count) for index in range(count)]
        self.data_files = ()  # Spark sends the reader with every task, so keep it small.
        return splits or [_FileSplit(None)]

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        assert isinstance(partition, _FileSplit)
        file = partition.file
        if file is None:
            return
        footer = file.footer()
        spark_schema = to_arrow_schema(self.schema)
        stored_schema = to_arrow_schema(kinds.stored(self.schema))
        with files.open_file(file.uri) as source, blame_table_file(file.uri):
            parquet = pq.ParquetFile(
                source,
                metadata=footer,
                # The default, nanoseconds, overflows outside the years 1677 to 2262.
                coerce_int96_timestamp_unit="us",
                page_checksum_verification=True,
            )
            lookup = FieldLookup(parquet.schema_arrow.names)
            names_in_file = [lookup.find(name) for name in stored_schema.names]
            present = [name for name in names_in_file if name is not None]
            for index in partition.row_groups(footer.num_row_groups):
                batch_rows = _rows_per_batch(footer.row_group(index))
                for batch in parquet.iter_batches(batch_rows, row_groups=[index], columns=present):
                    columns = [
                        self._column(batch, name, field, file)
                        for name, field in zip(names_in_file, stored_schema, strict=True)
                    ]
                    stored_batch = pa.record_batch(columns, schema=stored_schema)
                    yield pa.record_batch(_RelabelledBatch(stored_batch, spark_schema))

    def _column(
        self, batch: pa.RecordBatch, name_in_file: str | None, field: pa.Field, file: DataFile
    ) -> pa.Array:
        """Return one column as `field`: from the batch, from the file's partition, or as nulls."""
        if name_in_file is None or field.name in file.partition:
            value = pa.scalar(file.partition.get(field.name)).cast(field.type)
            return pa.repeat(value, len(batch))
        array = batch[name_in_file]
        if field.name in self.foreign_types:
            return foreign.decode(array, self.foreign_types[field.name]).cast(field.type)
        # Rikai's pandas writer stores float64 where its schema says float32, so allow rounding.
        return conform(array, field.type, lossless=False)


def _rows_per_batch(group: pq.RowGroupMetaData) -> int:
    rows = group.num_rows * _BYTES_PER_BATCH // max(group.total_byte_size, 1)
    return int(min(rows + 1, _MAX_ROWS_PER_BATCH))


@dataclass
class _RelabelledBatch:
    """Gives a batch another schema of the same layout, through Arrow's C interface.

    A cast would refuse a null MLlib vector, because Spark declares its field `type` as required.
    """

    batch: pa.RecordBatch
    schema: pa.Schema

    def __arrow_c_array__(self, requested_schema: object = None) -> tuple[object, object]:
        _old_schema, data = self.batch.__arrow_c_array__()
        return self.schema.__arrow_c_schema__(), data
