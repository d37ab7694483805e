"""Open a table for loading: its columns and live row groups, as plain data that pickles."""

import hashlib
import logging
import os
import warnings
import zlib
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

from pyspark.errors import PySparkTypeError
from pyspark.sql import types as T

from ndspark.ml.data import balance, footers, headers, photos, storage
from ndspark.ml.data.cache import Cache
from ndspark.ml.data.scan import Column, Group, Leaves, extent
from ndspark.ml.data.selection import Selection
from ndspark.ml.data.settings import CACHE_MB, Settings
from ndspark.spark_ext import files, kinds
from ndspark.spark_ext.conform import field_id, physical_name
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage.catalog import open_table
from ndspark.spark_ext.storage.table import DataFile, Table
from ndspark.spark_ext.versions import to_arrow_type

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}  # any other counts as 8
_ROW_OVERHEAD = 32  # bytes of the indices that order a row


@dataclass(frozen=True)
class Plan:
    uri: str
    version: int | None
    columns: tuple[Column, ...]
    groups: tuple[Group, ...]  # only those with live rows
    fingerprint: str  # of the files, their last bytes and the live rows; a copy has the same
    classes: balance.Classes | None = None  # of the live rows, if they are to be balanced

    @property
    def counts(self) -> list[int]:
        return [group.live for group in self.groups]

    @property
    def sizes(self) -> list[int]:
        """Return the bytes that each group's live rows take in memory. The order hangs on them."""
        return [g.size * g.live // g.rows + _ROW_OVERHEAD * g.live for g in self.groups]


def cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max(usable or 2, 2), 8)


def open_plan(uri: files.Location, settings: Settings, is_frame: bool = False) -> Plan:
    """`is_frame` is for a DataFrame's table, whose files have other names at each writing."""
    table = open_table(uri, settings.version)
    known = _columns(table)
    wanted = photos.decoded(_chosen(table, known, settings.columns), settings)
    selection = Selection(table, known, settings)
    listed = [file for file in table.files if selection.may_match(file)]
    cache = None if is_frame else _cache(table, settings)

    def describe(file: DataFile) -> tuple[list[Group], list[balance.Labels], int]:
        with storage.opened(file) as source:
            footer, tail = storage.read_tail(source)
            if cache:
                source.file = cache.entry(file, tail)
            footers.check(source, footer, [*wanted, *selection.columns])
            checksum = _of_rows(source, footer) if is_frame else zlib.crc32(tail)
            return *selection.live(source, _groups(source, footer, wanted)), checksum

    if files.is_remote(table.uri):
        with ThreadPoolExecutor(32) as pool:
            described = list(pool.map(describe, listed))
    else:  # mostly Python, so threads would only contend
        described = [describe(file) for file in listed]
    digest = hashlib.sha256(str(table.version).encode())
    for file, (groups, _, checksum) in zip(listed, described, strict=True):
        if groups:
            name = "" if is_frame else file.uri.removeprefix(table.uri)
            digest.update(f"{name} {file.size} {checksum}".encode())
        for group in groups:
            digest.update(f" {group.index} {group.live} ".encode() + (group.mask or b""))
    every = tuple(group for groups, _, _ in described for group in groups)
    labels = [own for _, found, _ in described for own in found]
    classes = balance.Classes(labels) if labels else None
    return Plan(table.uri, table.version, wanted, every, digest.hexdigest()[:16], classes)


def _of_rows(source: storage.Source, footer: bytes) -> int:
    """Return a checksum of all but the footer, whose lists each JVM writes in another order."""
    return headers.digest(source.read, range(source.file.size - len(footer)), step=2**23)


def _cache(table: Table, settings: Settings) -> Cache | None:
    if settings.cache is None:
        return None
    if files.is_remote(settings.cache):
        raise UserError(f"cache is {settings.cache}, expected a folder on this machine's disk.")
    if not files.is_remote(table.uri):
        warnings.warn(f"{table.uri} is on disk, so it is read with no cache.", stacklevel=5)
        return None
    return Cache(settings.cache, settings.cache_mb or CACHE_MB)


def _columns(table: Table) -> dict[str, Column]:
    """Return the columns that Arrow has a type for, so that no other stops a read.

    Parquet columns are typed by the first file: Spark has no uint8, nor lists of a fixed size.
    """
    is_delta = table.format == "delta"
    stored = {}
    if table.files and not is_delta:
        with storage.opened(table.files[0]) as source:
            leaves = Leaves(source.stream, storage.read_tail(source)[0])
            stored = {field.name: field.type for field in leaves.reader.schema_arrow}
    columns = {}
    for field in table.schema:
        name, data_type = field.name, field.dataType
        if name in table.partition_by and isinstance(data_type, T.AnsiIntervalType):
            data_type = T.StringType()  # as its folder's name has it
        found = None if name in table.partition_by else stored.get(name)
        with suppress(PySparkTypeError):
            columns[name] = Column(
                name,
                physical_name(field) if is_delta else name,
                data_type,
                to_arrow_type(data_type) if found is None else found,
                kinds.kind_of(data_type),
                is_delta,
                field_id(field) if is_delta else None,
            )
    return columns


def _chosen(
    table: Table, known: dict[str, Column], names: Sequence[str] | None
) -> tuple[Column, ...]:
    names = list(table.schema.names if names is None else names)
    counts = Counter(table.schema.names)
    for name in names:
        data_type = table.column_type(name)
        if counts[name] > 1:
            raise UserError(
                f"{table.uri} has two columns named {name!r}. Leave them out with columns=[...]."
            )
        if name not in known:
            raise UserError(
                f"column {name!r} is {kinds.describe(data_type)}, which a loader cannot read. "
                "Leave it out with columns=[...]."
            )
    if not names or len(set(names)) < len(names):
        raise UserError(f"columns is {names}, expected one or more names, each once.")
    for name in set(names) & set(table.local_time_partitions):
        logging.getLogger("ndspark").warning(
            "%s does not record the time zone of its partition column %r. It is read in this "
            "machine's, as Spark does by default. Set TZ if it was written in another.",
            *(table.uri, name),
        )
    return tuple(known[name] for name in names)


def _groups(source: storage.Source, footer: bytes, columns: Sequence[Column]) -> list[Group]:
    leaves = Leaves(source.stream, footer)
    file, metadata, numbers = (
        replace(source.file, deleted=None),
        leaves.metadata,
        leaves.of(*columns),
    )
    if file.rows not in (None, metadata.num_rows):
        raise OSError(f"it has {metadata.num_rows} rows, but the table's log says {file.rows}")
    groups = []
    blob_widths: dict[int, int] = {}
    for index in range(metadata.num_row_groups):
        group, size = metadata.row_group(index), 0
        for number in numbers if group.num_rows else ():
            chunk = group.column(number)
            width = _WIDTHS.get(chunk.physical_type, 8)
            is_bytes = chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page
            if is_bytes and metadata.schema.column(number).logical_type.type != "STRING":
                if number not in blob_widths:
                    blob_widths[number] = headers.mean_entry(source, extent(chunk))
                width = blob_widths[number]
            size += max(chunk.total_uncompressed_size, chunk.num_values * width)
        groups.append(Group(file, footer, index, group.num_rows, size, group.num_rows))
    return groups
