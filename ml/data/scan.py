"""Read a row group as the table's columns: by their present names and types, with partitions."""

import copy
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import types as T

from ndspark.ml.data import conform, storage
from ndspark.spark_ext.conform import FieldLookup, SchemaMismatch
from ndspark.spark_ext.conform import conform as conform_array
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage.table import DataFile

WHOLE = 32 * 2**20  # a row group larger than this is streamed
_STEP = 8 * 2**20


@dataclass(frozen=True)
class Column:
    name: str
    stored_name: str  # differs under Delta's column mapping
    data_type: T.DataType
    arrow_type: pa.DataType
    kind: str | None
    is_delta: bool
    field_id: int | None = None  # under Delta's mapping mode `id`
    decoded_as: T.DataType | None = None  # if its images are not to come as they are: see `photos`

    def __post_init__(self) -> None:
        object.__setattr__(self, "arrow_type", conform.held_type(self.arrow_type, self.data_type))


@dataclass(frozen=True)
class Group:
    """A row group, and which of its rows are live: not deleted, and passed by the filter."""

    file: DataFile
    footer: bytes
    index: int
    rows: int
    size: int  # an estimate of the bytes of the wanted columns, once read, for all its rows
    live: int
    mask: bytes | None = None  # a bit for each row, unless all are live

    def is_live(self) -> np.ndarray:
        if self.mask is None:
            return np.ones(self.rows, bool)
        return np.unpackbits(np.frombuffer(self.mask, np.uint8), count=self.rows).view(bool)


class Leaves:
    """A file's Parquet columns, by the top-level column that each belongs to."""

    def __init__(
        self, stream: pa.NativeFile, footer: bytes, buffer_size: int = 0, verify: bool = False
    ) -> None:
        self.metadata = storage.parse_footer(footer)
        self.reader = pq.ParquetFile(
            stream,
            metadata=self.metadata,
            buffer_size=buffer_size,
            pre_buffer=False,
            coerce_int96_timestamp_unit="us",
            page_checksum_verification=verify,
        ).reader
        self._numbers: dict[str | None, list[int]] = {}
        for number, path in enumerate(self.reader.column_paths):
            self._numbers.setdefault(path[0], []).append(number)

    def of(self, *columns: Column) -> list[int]:
        return [n for column in columns for n in self._numbers.get(self.name_of(column), ())]

    def name_of(self, column: Column) -> str | None:
        """Return what this file calls a column, if it has it."""
        if column.field_id is None and column.stored_name in self._numbers:
            return column.stored_name
        try:
            return self._names.find(column.stored_name, column.field_id)
        except SchemaMismatch as error:
            raise OSError(f"{error}. Write it again with one of them") from None

    @functools.cached_property
    def is_julian(self) -> bool:
        return conform.is_julian(self.metadata.metadata or {})

    @functools.cached_property
    def _names(self) -> FieldLookup:
        return FieldLookup(filter(None, self._numbers), self.reader.schema_arrow)


def extent(chunk: pq.ColumnChunkMetaData) -> range:
    """Return the bytes of the file that a column chunk takes."""
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return range(start, start + chunk.total_compressed_size)


class Scan:
    """One row group of an open file."""

    def __init__(self, source: storage.Source, group: Group, verify: bool) -> None:
        """`verify` has Arrow check the pages that it decodes."""
        self.source, self.group, self.verify = source, group, verify
        # How many rows to decode at a time: all, unless they are large.
        self.step = group.rows if group.size <= WHOLE else max(1, group.rows * _STEP // group.size)
        self._leaves: dict[bool, Leaves] = {}

    def by(self, step: int) -> "Scan":
        """Return a scan that shares this one's readers, which cost time for every column."""
        other = copy.copy(self)
        other.step = step
        return other

    def held(self) -> "Scan":
        """Return a scan like `by`'s, whose file on disk keeps the ranges that it is to hold."""
        other = copy.copy(self)
        if isinstance(self.source, storage.LocalSource):
            other.source, other._leaves[self.is_whole] = (
                storage.HeldSource(self.source),
                self.leaves,
            )
        return other

    @property
    def is_whole(self) -> bool:
        return self.step >= self.group.rows

    @property
    def leaves(self) -> Leaves:
        if self.is_whole not in self._leaves:
            stream, buffer_size = self.source.stream, 0 if self.is_whole else 2**20
            self._leaves[self.is_whole] = Leaves(
                stream, self.group.footer, buffer_size, self.verify
            )
        return self._leaves[self.is_whole]

    def chunk(self, number: int) -> pq.ColumnChunkMetaData:
        return self.leaves.metadata.row_group(self.group.index).column(number)

    def hold(self, numbers: Sequence[int]) -> None:
        """Fetch these leaves in as few requests as can be."""
        if self.is_whole:
            self.source.hold(extent(self.chunk(number)) for number in numbers)

    def stored(self, numbers: Sequence[int]) -> Iterator[pa.RecordBatch]:
        """Yield these leaves as the file has them."""
        self.hold(numbers)
        seen = 0
        for batch in self.leaves.reader.iter_batches(self.step, [self.group.index], numbers, False):
            if (seen := seen + len(batch)) > self.group.rows:
                break
            yield batch
        if seen != self.group.rows:
            raise OSError(f"a row group holds {seen} rows, expected {self.group.rows}")

    def read(self, columns: Sequence[Column]) -> Iterator[tuple[range, dict[str, pa.Array]]]:
        """Yield consecutive spans of rows, dead ones too, each with its columns."""
        partition = self.group.file.partition
        numbers = self.leaves.of(*(column for column in columns if column.name not in partition))
        batches = self.stored(numbers) if numbers else [pa.table({"": pa.nulls(self.group.rows)})]
        start = 0
        for batch in batches:
            found = dict(zip(batch.schema.names, batch.columns, strict=True))
            arrays = {c.name: self._column(c, found, len(batch)) for c in columns}
            yield range(start, start + len(batch)), arrays
            start += len(batch)

    def _column(self, column: Column, found: dict[str | None, pa.Array], count: int) -> pa.Array:
        file = self.group.file
        if column.name in file.partition:
            return pa.repeat(pa.scalar(file.partition[column.name], column.arrow_type), count)
        array = found.get(self.leaves.name_of(column))
        if array is None:  # the column was added after this file was written
            return pa.nulls(count, column.arrow_type)
        if self.leaves.is_julian and conform.has_early_dates(array):
            raise UserError(
                f"column {column.name!r} has early dates in {file.uri}, which Spark wrote by its "
                "old calendar. Read the table with read_table, and write it again."
            )
        try:
            return conform_array(
                array, column.arrow_type, column.data_type if column.is_delta else None
            )
        except (SchemaMismatch, pa.ArrowException):
            where = "log" if column.is_delta else "first file"
            raise UserError(
                f"column {column.name!r} is {array.type} in {file.uri}, but {column.arrow_type} "
                f"in the table's {where}. Write all files with one schema."
            ) from None
