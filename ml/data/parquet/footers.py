"""Refuse a footer that contradicts itself, before a loader plans by it.

No checksum covers a footer, but it says most things twice. Also, pyarrow aborts the process when
Python asks it for a damaged column chunk or statistic, so those are tested here first.
"""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ndspark.ml.data.parquet import page_headers, thrift
from ndspark.ml.data.parquet.columns import LoaderColumn
from ndspark.ml.data.parquet.scan import LeafColumns, byte_range
from ndspark.ml.data.parquet.sources import FileSource
from ndspark.spark_ext.storage.table import PARQUET_MAGIC

MAX_ROWS = 2**31 - 1  # in a row group
# A chunk that claims to expand past both of these limits is believed only if its pages agree.
_SUSPICIOUS_BYTES = 2**26
_SUSPICIOUS_RATIO = 2**10

# The numbers of fields in parquet.thrift: first those of ColumnMetaData, and then of Statistics.
_PATH_IN_SCHEMA, _DATA_PAGE_OFFSET, _STATISTICS = 3, 9, 12
_NEW_BOUND_BY_OLD = {1: 5, 2: 6}  # The maximum and the minimum each have an old and a new field.
# The types whose statistics a filter uses, and the bytes of one bound, if that is fixed.
_BOUND_BYTES = {"INT32": 4, "INT64": 8, "BYTE_ARRAY": None}


def check(source: FileSource, footer: bytes, columns: Sequence[LoaderColumn]) -> None:
    """Check the row counts, and all that the footer says of these columns."""
    leaves = LeafColumns(source.stream, footer)
    metadata, file = leaves.metadata, source.file
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    counts = [group.num_rows for group in groups]
    _require(min(counts, default=0) >= 0 and sum(counts) == metadata.num_rows, "the rows")
    _require(all(group.num_columns == metadata.num_columns for group in groups), "the columns")
    if max(counts, default=0) > MAX_ROWS:
        raise OSError(f"a row group declares {max(counts):,} rows, but the limit is {MAX_ROWS:,}")

    stored = [column for column in columns if column.name not in file.partition]
    leaf_numbers = sorted(set(leaves.numbers_of(*stored)))
    if not all(leaves.numbers_of(column) for column in stored):
        # A column that the file seems to lack may be there under a damaged name, so check them all.
        leaf_numbers = list(range(metadata.num_columns))
    nonempty = [index for index, count in enumerate(counts) if count]
    if not leaf_numbers or not nonempty:
        return
    _let_arrow_check_chunks(metadata, file.size, nonempty, leaf_numbers)
    spans = []
    for number in leaf_numbers:
        leaf = metadata.schema.column(number)
        for index in nonempty:
            chunk = groups[index].column(number)
            is_consistent = _is_consistent(source, leaf, chunk, counts[index])
            _require(is_consistent, f"the column {leaf.path!r}")
            spans.append(byte_range(chunk))
    # The chunks must lie between the leading magic and the footer, and must not overlap.
    spans.sort(key=lambda span: span.start)
    spans = [range(len(PARQUET_MAGIC)), *spans, range(file.size - len(footer), file.size)]
    _require(all(a.stop <= b.start for a, b in itertools.pairwise(spans)), "where columns lie")


def min_and_max(footer: bytes, chunk: pq.ColumnChunkMetaData) -> tuple[Any, Any] | None:
    """Return the least and greatest value of a flat column's chunk, if they can be relied on."""
    raw = _raw_statistics(footer, chunk.path_in_schema).get(chunk.data_page_offset)
    if raw is None or chunk.physical_type not in _BOUND_BYTES:
        return None
    width = _BOUND_BYTES[chunk.physical_type]
    for old, new in _NEW_BOUND_BY_OLD.items():
        copies = [raw[field] for field in (old, new) if field in raw]
        if any(type(copy) is not bytes or width not in (None, len(copy)) for copy in copies):
            return None
        if len(set(copies)) > 1:
            return None
    statistics = chunk.statistics  # Only now is it safe to ask pyarrow for them.
    if statistics is None or not statistics.has_min_max:
        return None
    try:
        return (statistics.min, statistics.max) if statistics.min <= statistics.max else None
    except (ValueError, OverflowError):  # The text is not UTF-8, or the date is out of range.
        return None


def _require(condition: bool, about: str) -> None:
    if not condition:
        raise OSError(f"its footer is damaged: it contradicts itself about {about}")


def _is_consistent(
    source: FileSource, leaf: pq.ColumnSchema, chunk: pq.ColumnChunkMetaData, rows: int
) -> bool:
    """Tell whether a chunk's record agrees with the schema, its row group and its pages."""
    value_count = chunk.num_values
    stored_size = chunk.total_compressed_size
    size = chunk.total_uncompressed_size
    if chunk.path_in_schema not in (leaf.path, "") or chunk.physical_type != leaf.physical_type:
        return False
    # A row has exactly one value, or at least one if the leaf is within a list. Nulls count.
    if value_count < rows or (value_count > rows and not leaf.max_repetition_level):
        return False
    if stored_size <= 0 or size < 0:
        return False
    if chunk.compression == "UNCOMPRESSED" and size != stored_size:
        # Either the writer was careless about sizes, or the codec is damaged. A page tells which.
        first = next(page_headers.walk(source, byte_range(chunk)))
        if first.uncompressed_size != len(first.body):
            return False
    if max(size, 8 * value_count) <= max(_SUSPICIOUS_BYTES, _SUSPICIOUS_RATIO * stored_size):
        return True
    source.prefetch([byte_range(chunk)])
    pages = list(page_headers.walk(source, byte_range(chunk)))
    data_pages = [page for page in pages if page.page_type != page_headers.DICTIONARY_PAGE]
    size_agrees = size <= stored_size + sum(page.uncompressed_size for page in pages)
    return bool(size_agrees and value_count == sum(page.value_count for page in data_pages))


def _let_arrow_check_chunks(
    metadata: pq.FileMetaData, file_size: int, groups: list[int], leaves: list[int]
) -> None:
    """Start Arrow's reader on each row group, since it reports a damaged chunk as an exception.

    The reader gets a dummy file that is already closed. So with sound chunks, it fails at its first
    read, and says that the file is closed.
    """
    with pa.BufferReader(pa.foreign_buffer(0, file_size)) as stream:
        reader = pq.ParquetFile(stream, metadata=metadata, buffer_size=64, pre_buffer=False).reader
    for group in groups:
        try:
            next(reader.iter_batches(1, [group], leaves, use_threads=False), None)
        except (OSError, pa.ArrowInvalid) as error:
            if "closed" not in str(error):
                raise OSError(f"its footer is damaged: {error}") from None


@functools.lru_cache(maxsize=64)
def _raw_statistics(footer: bytes, name: str) -> dict[int, dict[int, Any]]:
    """Return a flat column's unparsed statistics, by the offset of each chunk's first data page.

    Parsing a whole footer in Python is slow. So this searches for the bytes of the column's path,
    which is a list of one string, and parses only the fields that follow it.
    """
    path = rb"\x19\x18[\x80-\xff]?[\x00-\x7f]" + re.escape(name.encode())
    statistics = {}
    for match in re.finditer(path, footer):
        parsed = thrift.parse_struct(footer, match.end(), previous_field=_PATH_IN_SCHEMA)
        if parsed is None:
            continue
        fields, _ = parsed
        if type(fields.get(_DATA_PAGE_OFFSET)) is int and type(fields.get(_STATISTICS)) is dict:
            statistics[fields[_DATA_PAGE_OFFSET]] = fields[_STATISTICS]
    return statistics
