"""Open a table for loading: its columns and live row groups, as plain data that pickles.

A live row is one that the loader will give out: it is not deleted, it passes the filter, and it is
in the chosen part. Every footer is read here, so that the length of an epoch is exact.
"""

import hashlib
import logging
import warnings
import zlib
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from pyspark.errors import PySparkTypeError
from pyspark.sql import types as T

from ndspark.ml.data.batches import images
from ndspark.ml.data.batches.annotations import AnnotationScaler
from ndspark.ml.data.options import DEFAULT_CACHE_MB, LoaderOptions
from ndspark.ml.data.parquet import footers, page_headers, sources
from ndspark.ml.data.parquet.cache import BlockCache
from ndspark.ml.data.parquet.columns import LoaderColumn, in_memory_type, with_variant_types
from ndspark.ml.data.parquet.scan import LeafColumns, RowGroup, byte_range
from ndspark.ml.data.sampling.balance import ClassBalancer, GroupLabels
from ndspark.ml.data.sampling.selection import RowSelection
from ndspark.spark_ext import conform, files, kinds
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage import class_names
from ndspark.spark_ext.storage.table import DataFile, Table
from ndspark.spark_ext.versions import to_arrow_type

# The least bytes that a value takes in memory, by Parquet's physical type. Any other counts as 8.
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}
_ROW_OVERHEAD = 32  # bytes of the indices that order a row


@dataclass(frozen=True)
class ReadPlan:
    """All that a loader, or any of its workers, needs to know about a table."""

    uri: str
    version: int | None
    columns: tuple[LoaderColumn, ...]
    groups: tuple[RowGroup, ...]  # only those with live rows
    scaler: AnnotationScaler
    fingerprint: str  # of the files and their live rows; a copy of the table has the same
    balancer: ClassBalancer | None = None  # if the classes are to be balanced

    @property
    def live_rows(self) -> list[int]:
        """The number of live rows in each row group."""
        return [group.live_rows for group in self.groups]

    @property
    def live_bytes(self) -> list[int]:
        """The memory that each row group's live rows take.

        The shuffled order depends on these numbers, so saved states need them never to change.
        """
        return [
            group.size * group.live_rows // group.rows + _ROW_OVERHEAD * group.live_rows
            for group in self.groups
        ]


@dataclass(frozen=True)
class _FilePlan:
    """What one file adds to the plan."""

    file: DataFile
    groups: list[RowGroup]  # only those with live rows
    labels: list[GroupLabels]  # for each of those, if the classes are to be balanced
    checksum: int


def open_plan(table: Table, options: LoaderOptions, is_temporary: bool = False) -> ReadPlan:
    """Check a table's footers, and find its live rows.

    `is_temporary` marks a DataFrame's table. Its fingerprint goes by the rows alone, since the
    names and footers of its files differ each time that it is written.
    """
    readable = _readable_columns(table)
    columns = images.with_decoders(_requested_columns(table, readable, options.columns), options)
    scaler = AnnotationScaler(columns, options)
    selection = RowSelection(table, readable, options)
    data_files = [file for file in table.files if selection.may_match(file)]
    names = [column.name for column in (*columns, *selection.columns)]
    check_class_numbers(replace(table, files=tuple(data_files)), names)
    cache = None if is_temporary else _open_cache(table, options)

    def plan_file(file: DataFile) -> _FilePlan:
        with sources.open_source(file) as source:
            footer, tail = sources.read_footer(source)
            if cache:
                source.file = cache.attach(file, tail)
            footers.check(source, footer, [*columns, *selection.columns])
            checksum = _checksum_of_rows(source, footer) if is_temporary else zlib.crc32(tail)
            groups, labels = selection.apply(source, _row_groups(source, footer, columns))
            return _FilePlan(file, groups, labels, checksum)

    if files.is_remote(table.uri):
        with ThreadPoolExecutor(32) as pool:
            file_plans = list(pool.map(plan_file, data_files))
    else:  # On disk the work is mostly Python's, so threads would only contend for the GIL.
        file_plans = [plan_file(file) for file in data_files]
    groups = tuple(group for file_plan in file_plans for group in file_plan.groups)
    labels = [labels for file_plan in file_plans for labels in file_plan.labels]
    fingerprint = _fingerprint(table, file_plans, with_names=not is_temporary)
    balancer = ClassBalancer(labels) if labels else None
    return ReadPlan(table.uri, table.version, scaler.columns, groups, scaler, fingerprint, balancer)


def _fingerprint(table: Table, file_plans: list[_FilePlan], with_names: bool) -> str:
    """Hash what identifies the live rows. Saved states hold the result, so it must not change."""
    digest = hashlib.sha256(str(table.version).encode())
    for file_plan in file_plans:
        if file_plan.groups:
            name = file_plan.file.uri.removeprefix(table.uri) if with_names else ""
            digest.update(f"{name} {file_plan.file.size} {file_plan.checksum}".encode())
        for group in file_plan.groups:
            digest.update(f" {group.index} {group.live_rows} ".encode() + (group.live_bits or b""))
    return digest.hexdigest()[:16]


def _checksum_of_rows(source: sources.FileSource, footer: bytes) -> int:
    """Return a checksum of all but the footer, whose lists each JVM writes in another order."""
    return page_headers.crc_of_range(source.read, range(source.file.size - len(footer)), step=2**23)


def check_class_numbers(table: Table, column_names: Sequence[str]) -> None:
    """Refuse a column whose numbers stand for other classes in some file."""
    labelled = {path[0] for path in class_names.by_path(table.schema)}
    names = labelled & set(column_names)
    if names and table.format == "parquet":
        for name, error in class_names.conflicts(table).items():
            if name in names:
                raise UserError(error)


def _open_cache(table: Table, options: LoaderOptions) -> BlockCache | None:
    if options.cache is None:
        return None
    if files.is_remote(options.cache):
        raise UserError(f"cache is {options.cache}, expected a folder on this machine's disk.")
    if not files.is_remote(table.uri):
        warnings.warn(f"{table.uri} is on disk, so it is read with no cache.", stacklevel=5)
        return None
    return BlockCache(options.cache, options.cache_mb or DEFAULT_CACHE_MB)


def _readable_columns(table: Table) -> dict[str, LoaderColumn]:
    """Return the columns that Arrow has a type for. Any other is an error only if it is read.

    A Parquet table's columns take their types from its first file, and not from its Spark schema,
    which has neither uint8 nor lists of a fixed size.
    """
    is_delta = table.format == "delta"
    file_types = {}
    if table.files and not is_delta:
        with sources.open_source(table.files[0]) as source:
            footer, _ = sources.read_footer(source)
            schema = LeafColumns(source.stream, footer).reader.schema_arrow
            file_types = {f.name: f.type for f in schema if f.name not in table.partition_by}
    columns = {}
    for field in table.schema:
        name, data_type = field.name, with_variant_types(field.dataType)
        if name in table.partition_by and isinstance(data_type, T.AnsiIntervalType):
            data_type = T.StringType()  # An interval is left as its folder's name spells it.
        try:
            stored_type = file_types[name] if name in file_types else to_arrow_type(data_type)
            arrow_type = in_memory_type(stored_type, data_type)
        except PySparkTypeError:
            continue
        columns[name] = LoaderColumn(
            name=name,
            stored_name=conform.physical_name(field) if is_delta else name,
            data_type=data_type,
            arrow_type=arrow_type,
            kind=kinds.kind_of(data_type),
            is_delta=is_delta,
            field_id=conform.field_id(field) if is_delta else None,
        )
    return columns


def _requested_columns(
    table: Table, readable: dict[str, LoaderColumn], names: Sequence[str] | None
) -> tuple[LoaderColumn, ...]:
    """Return the columns of these names, by default all, or refuse a name that cannot be read."""
    names = list(table.schema.names if names is None else names)
    counts = Counter(table.schema.names)
    for name in names:
        if counts[name] > 1:
            raise UserError(
                f"{table.uri} has two columns named {name!r}. Leave them out with columns=[...]."
            )
        if name not in readable:
            found = kinds.describe(table.column_type(name))  # This refuses an unknown name.
            raise UserError(
                f"column {name!r} is {found}, which a loader cannot read. "
                "Leave it out with columns=[...]."
            )
    if not names or len(set(names)) < len(names):
        raise UserError(f"columns is {names}, expected one or more names, each once.")
    for name in set(names) & set(table.local_time_partitions):
        logging.getLogger("ndspark").warning(
            "%s does not record the time zone of its partition column %r. It is read in this "
            "machine's, as Spark does by default. Set TZ if it was written in another.",
            table.uri,
            name,
        )
    return tuple(readable[name] for name in names)


def _row_groups(
    source: sources.FileSource, footer: bytes, columns: Sequence[LoaderColumn]
) -> list[RowGroup]:
    """Return a file's row groups that are not empty, with all their rows still counted as live."""
    leaves = LeafColumns(source.stream, footer)
    metadata = leaves.metadata
    leaf_numbers = leaves.numbers_of(*columns)
    file = replace(
        source.file, deleted=None
    )  # Each row group gets its own, smaller record of them.
    if file.rows not in (None, metadata.num_rows):
        raise OSError(f"it has {metadata.num_rows} rows, but the table's log says {file.rows}")
    groups = []
    blob_bytes: dict[int, int] = {}  # by leaf; measured on the first row group that needs it
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        if not group.num_rows:
            continue
        # A chunk's stored size understates its memory if its values are encoded, or repeat.
        size = 0
        for leaf in leaf_numbers:
            chunk = group.column(leaf)
            value_bytes = _VALUE_BYTES.get(chunk.physical_type, 8)
            has_dictionary = chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page
            if has_dictionary and metadata.schema.column(leaf).logical_type.type != "STRING":
                if leaf not in blob_bytes:
                    blob_bytes[leaf] = page_headers.mean_dictionary_entry(source, byte_range(chunk))
                value_bytes = blob_bytes[leaf]
            size += max(chunk.total_uncompressed_size, chunk.num_values * value_bytes)
        groups.append(RowGroup(file, footer, index, group.num_rows, size, group.num_rows))
    return groups
