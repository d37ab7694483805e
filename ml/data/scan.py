"""Read a row group as the table's columns: by their present names and types, with partitions."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import types as T
from pyspark.sql.pandas.types import to_arrow_type

from ml.data import storage
from spark_ext.catalog import DataFile
from spark_ext.delta_log import physical_name
from spark_ext.errors import UserError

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


def arrow_type(data_type: T.DataType) -> pa.DataType:
    return to_arrow_type(data_type, timezone="UTC")


class Leaves:
    """A file's Parquet columns, by the top-level column that each belongs to."""

    def __init__(self, stream: pa.NativeFile, footer: bytes, buffer_size: int = 0) -> None:
        self.metadata = storage.parse_footer(footer)
        self.reader = pq.ParquetFile(
            stream,
            metadata=self.metadata,
            buffer_size=buffer_size,
            pre_buffer=False,
            coerce_int96_timestamp_unit="us",
        ).reader
        self._numbers: dict[str, list[int]] = {}
        for number, path in enumerate(self.reader.column_paths):
            self._numbers.setdefault(path[0], []).append(number)

    def of(self, *columns: Column) -> list[int]:
        return [n for column in columns for n in self._numbers.get(column.stored_name, ())]


def extent(chunk: pq.ColumnChunkMetaData) -> range:
    """Return the bytes of the file that a column chunk takes."""
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return range(start, start + chunk.total_compressed_size)


class Scan:
    """One row group of an open file."""

    def __init__(self, source: storage.Source, group: Group, step: int | None = None) -> None:
        """`step` is how many rows to decode at a time: by default all, unless they are large."""
        self.source, self.group = source, group
        if step is None:
            step = group.rows if group.size <= WHOLE else max(1, group.rows * _STEP // group.size)
        self.step = step
        self.is_whole = step >= group.rows
        self._leaves: Leaves | None = None

    @property
    def leaves(self) -> Leaves:
        if self._leaves is None:
            buffer_size = 0 if self.is_whole else 2**20
            self._leaves = Leaves(self.source.stream, self.group.footer, buffer_size)
        return self._leaves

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
            seen += len(batch)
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

    def _column(self, column: Column, found: dict[str, pa.Array], count: int) -> pa.Array:
        file = self.group.file
        if column.name in file.partition:
            return pa.repeat(pa.scalar(file.partition[column.name], column.arrow_type), count)
        array = found.get(column.stored_name)
        if array is None:  # the column was added after this file was written
            return pa.nulls(count, column.arrow_type)
        if column.is_delta:
            return _logical(array, column.data_type)
        if array.type == column.arrow_type:
            return array
        if not _loses(array.type, column.arrow_type):
            with suppress(pa.ArrowException):
                return array.cast(column.arrow_type)
        raise UserError(
            f"column {column.name!r} is {array.type} in {file.uri}, but {column.arrow_type} "
            "in the table's first file. Write all files with one schema."
        )


def _loses(found: pa.DataType, wanted: pa.DataType) -> bool:
    """Tell the casts that Arrow calls safe, but that round a value or change what it means."""
    if hasattr(found, "value_type"):  # a list or a dictionary
        return _loses(found.value_type, getattr(wanted, "value_type", wanted))
    if pa.types.is_struct(found) and pa.types.is_struct(wanted):
        types = {field.name: field.type for field in wanted}
        return any(_loses(f.type, types[f.name]) for f in found if f.name in types)
    if pa.types.is_floating(found) and pa.types.is_floating(wanted):
        return bool(found.bit_width > wanted.bit_width)
    return not pa.types.is_null(found) and _is_number(found) != _is_number(wanted)


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _logical(array: pa.Array, data_type: T.DataType) -> pa.Array:
    """Apply what a Delta table has changed since a file was written: names, fields and widths."""
    if isinstance(data_type, T.StructType):
        stored = {field.name: array.field(n) for n, field in enumerate(array.type)}
        children = [
            _logical(stored[physical_name(field)], field.dataType)
            if physical_name(field) in stored
            else pa.nulls(len(array), arrow_type(field.dataType))
            for field in data_type
        ]
        return pa.StructArray.from_arrays(children, data_type.names, mask=_nulls(array))
    if isinstance(data_type, T.ArrayType):
        values = _logical(array.values, data_type.elementType)
        return pa.ListArray.from_arrays(array.offsets.cast(pa.int32()), values, mask=_nulls(array))
    if isinstance(data_type, T.MapType):
        keys = _logical(array.keys, data_type.keyType)
        items = _logical(array.items, data_type.valueType)
        return pa.MapArray.from_arrays(array.offsets, keys, items, mask=_nulls(array))
    return array.cast(arrow_type(data_type))


def _nulls(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None
