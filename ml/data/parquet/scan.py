"""Decode a row group with pyarrow, as the table's columns: by their present names and types.

Parquet stores a nested column as several flat ones, its leaves. An array column has three: dtype,
shape and data. A chunk is one leaf's bytes within one row group.
"""

import copy
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ndspark.ml.data.parquet import calendars
from ndspark.ml.data.parquet.columns import LoaderColumn
from ndspark.ml.data.parquet.sources import BufferedLocalSource, FileSource, LocalSource
from ndspark.spark_ext.conform import FieldLookup, SchemaMismatch, conform
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage import table
from ndspark.spark_ext.storage.table import DataFile

STREAMING_THRESHOLD = 32 * 2**20  # A row group of more bytes is decoded in several steps.
_STREAMING_STEP_BYTES = 8 * 2**20
_STREAMING_BUFFER_BYTES = 2**20

# Row groups keep their footers as bytes, which take far less memory than parsed ones.
_parse_footer = functools.lru_cache(maxsize=256)(table.parse_footer)


@dataclass(frozen=True)
class RowGroup:
    """A row group, and which of its rows are live: not deleted, and chosen by the options."""

    file: DataFile
    footer: bytes
    index: int  # within the file
    rows: int
    size: int  # an estimate of the bytes that the requested columns take in memory, for all rows
    live_rows: int
    live_bits: bytes | None = None  # a bit for each row, unless all are live

    def live_mask(self) -> np.ndarray:
        """Return a boolean for each row."""
        if self.live_bits is None:
            return np.ones(self.rows, bool)
        return np.unpackbits(np.frombuffer(self.live_bits, np.uint8), count=self.rows).view(bool)


class LeafColumns:
    """A Parquet reader on one file, and the numbers of the leaves of each top-level column."""

    def __init__(
        self, stream: pa.NativeFile, footer: bytes, buffer_size: int = 0, verify: bool = False
    ) -> None:
        self.metadata = _parse_footer(footer)
        self.reader = pq.ParquetFile(
            stream,
            metadata=self.metadata,
            buffer_size=buffer_size,
            pre_buffer=False,
            coerce_int96_timestamp_unit="us",
            page_checksum_verification=verify,
        ).reader
        self._numbers_by_name: dict[str | None, list[int]] = {}
        for number, path in enumerate(self.reader.column_paths):
            self._numbers_by_name.setdefault(path[0], []).append(number)

    def numbers_of(self, *columns: LoaderColumn) -> list[int]:
        """Return the leaves of these columns. A column that the file lacks has none."""
        return [
            number
            for column in columns
            for number in self._numbers_by_name.get(self.name_in_file(column), ())
        ]

    def name_in_file(self, column: LoaderColumn) -> str | None:
        """Return what this file calls a column, if it has it."""
        if column.field_id is None and column.stored_name in self._numbers_by_name:
            return column.stored_name
        try:
            return self._lookup.find(column.stored_name, column.field_id)
        except SchemaMismatch as error:
            raise OSError(f"{error}. Write it again with one of them") from None

    @functools.cached_property
    def uses_legacy_calendar(self) -> bool:
        return calendars.uses_legacy_calendar(self.metadata.metadata or {})

    @functools.cached_property
    def _lookup(self) -> FieldLookup:
        return FieldLookup(filter(None, self._numbers_by_name), self.reader.schema_arrow)


def byte_range(chunk: pq.ColumnChunkMetaData) -> range:
    """Return the bytes of the file that a column chunk takes."""
    start = chunk.data_page_offset
    if chunk.dictionary_page_offset:  # Some writers give 0 where there is no dictionary.
        start = min(start, chunk.dictionary_page_offset)
    return range(start, start + chunk.total_compressed_size)


class RowGroupScan:
    """Reads one row group of an open file. With `verify`, Arrow checks the pages' checksums."""

    def __init__(self, source: FileSource, group: RowGroup, verify: bool) -> None:
        self.source = source
        self.group = group
        self.verify = verify
        self.rows_per_step = group.rows
        if group.size > STREAMING_THRESHOLD:
            self.rows_per_step = max(1, group.rows * _STREAMING_STEP_BYTES // group.size)
        # A reader is slow to make for a wide table, so copies of this scan share this dict. It has
        # up to two readers, by whether they stream.
        self._leaves: dict[bool, LeafColumns] = {}

    def with_step(self, rows: int) -> "RowGroupScan":
        """Return a scan that decodes so many rows at a time."""
        other = copy.copy(self)
        other.rows_per_step = rows
        return other

    def buffered(self) -> "RowGroupScan":
        """Return a scan whose `source` keeps prefetched ranges in memory, even if it is on disk."""
        other = copy.copy(self)
        if isinstance(self.source, LocalSource):
            # Make the shared reader now, so that it reads the file directly and not the buffers.
            self._leaves[self.is_streamed] = self.leaves
            other.source = BufferedLocalSource(self.source)
        return other

    @property
    def is_streamed(self) -> bool:
        """Whether the row group is decoded in several steps."""
        return self.rows_per_step < self.group.rows

    @property
    def leaves(self) -> LeafColumns:
        is_streamed = self.is_streamed
        if is_streamed not in self._leaves:
            buffer_size = _STREAMING_BUFFER_BYTES if is_streamed else 0
            self._leaves[is_streamed] = LeafColumns(
                self.source.stream, self.group.footer, buffer_size, self.verify
            )
        return self._leaves[is_streamed]

    def chunk(self, leaf: int) -> pq.ColumnChunkMetaData:
        return self.leaves.metadata.row_group(self.group.index).column(leaf)

    def prefetch(self, leaves: Sequence[int]) -> None:
        """Fetch these leaves in few requests, unless the row group is too large to hold at once."""
        if not self.is_streamed:
            self.source.prefetch(byte_range(self.chunk(leaf)) for leaf in leaves)

    def read_leaves(self, leaves: Sequence[int]) -> Iterator[pa.RecordBatch]:
        """Yield these leaves under the file's own names and types."""
        self.prefetch(leaves)
        batches = self.leaves.reader.iter_batches(
            self.rows_per_step, [self.group.index], leaves, use_threads=False
        )
        rows = 0
        for batch in batches:
            rows += len(batch)
            if rows > self.group.rows:
                break
            yield batch
        if rows != self.group.rows:
            raise OSError(f"a row group holds {rows} rows, expected {self.group.rows}")

    def read(self, columns: Sequence[LoaderColumn]) -> Iterator[tuple[range, dict[str, pa.Array]]]:
        """Yield consecutive ranges of all rows, live or not, each with its arrays by column."""
        partition = self.group.file.partition
        leaves = self.leaves.numbers_of(*(c for c in columns if c.name not in partition))
        # If the file holds none of the columns, a dummy batch still gives the number of rows.
        batches = (
            self.read_leaves(leaves) if leaves else [pa.table({"": pa.nulls(self.group.rows)})]
        )
        start = 0
        for batch in batches:
            stored = dict(zip(batch.schema.names, batch.columns, strict=True))
            arrays = {c.name: self._table_column(c, stored, len(batch)) for c in columns}
            yield range(start, start + len(batch)), arrays
            start += len(batch)

    def _table_column(
        self, column: LoaderColumn, stored: dict[str | None, pa.Array], rows: int
    ) -> pa.Array:
        """Return a column with the table's type, from the file's arrays or its partition."""
        file = self.group.file
        if column.name in file.partition:
            return pa.repeat(pa.scalar(file.partition[column.name], column.arrow_type), rows)
        array = stored.get(self.leaves.name_in_file(column))
        if array is None:  # The column was added after this file was written.
            return pa.nulls(rows, column.arrow_type)
        if self.leaves.uses_legacy_calendar and calendars.has_early_dates(array):
            raise UserError(
                f"column {column.name!r} has early dates in {file.uri}, which Spark wrote by its "
                "old calendar. Read the table with read_table, and write it again."
            )
        try:
            return conform(array, column.arrow_type, column.data_type if column.is_delta else None)
        except (SchemaMismatch, pa.ArrowException):
            where = "log" if column.is_delta else "first file"
            raise UserError(
                f"column {column.name!r} is {array.type} in {file.uri}, but {column.arrow_type} "
                f"in the table's {where}. Write all files with one schema."
            ) from None
