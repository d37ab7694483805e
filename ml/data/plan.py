"""Open a table for loading: its columns and live row groups, as plain data that pickles."""

import hashlib
import os
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ml.data import pages, storage
from ml.data.filters import Filter
from ml.data.scan import Column, Group, Leaves, arrow_type, extent
from spark_ext import files, kinds
from spark_ext.catalog import DataFile, Table, open_table
from spark_ext.delta_log import physical_name
from spark_ext.errors import UserError, unknown

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}  # any other counts as 8
_ROW_OVERHEAD = 32  # bytes of the indices that order a row


@dataclass(frozen=True)
class Plan:
    uri: str
    version: int | None
    columns: tuple[Column, ...]
    groups: tuple[Group, ...]  # only those with live rows
    fingerprint: str  # of the files, their last bytes and the live rows; a copy has the same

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


def open_plan(
    uri: files.Location,
    names: Sequence[str] | None,
    expression: pc.Expression | None,
    version: int | None,
) -> Plan:
    table = open_table(uri, version)
    known = _columns(table)
    wanted = _chosen(known, names)
    condition = None if expression is None else Filter(expression, list(known.values()))
    listed = [file for file in table.files if condition is None or condition.may_match(file)]

    def describe(file: DataFile) -> tuple[list[Group], int]:
        with storage.opened(file) as source:
            footer, tail = storage.read_tail(source)
            groups = _groups(source, footer, wanted)
            return _live(source, groups, condition), zlib.crc32(tail)

    if files.is_s3(table.uri):
        with ThreadPoolExecutor(32) as pool:
            described = list(pool.map(describe, listed))
    else:  # mostly Python, so threads would only contend
        described = [describe(file) for file in listed]
    digest = hashlib.sha256(str(table.version).encode())
    for file, (groups, checksum) in zip(listed, described, strict=True):
        if groups:
            digest.update(f"{file.uri.removeprefix(table.uri)} {file.size} {checksum}".encode())
        for group in groups:
            digest.update(f" {group.index} {group.live} ".encode() + (group.mask or b""))
    every = tuple(group for groups, _ in described for group in groups)
    return Plan(table.uri, table.version, wanted, every, digest.hexdigest()[:16])


def _columns(table: Table) -> dict[str, Column]:
    """Type Parquet columns by the first file: Spark has no uint8, nor lists of a fixed size."""
    is_delta = table.format == "delta"
    stored = {}
    if table.files and not is_delta:
        with storage.opened(table.files[0]) as source:
            leaves = Leaves(source.stream, storage.read_tail(source)[0])
            stored = {field.name: field.type for field in leaves.reader.schema_arrow}
    columns = {}
    for field in table.schema:
        found = None if field.name in table.partition_by else stored.get(field.name)
        if found in (None, pa.string_view(), pa.binary_view()):  # Arrow cannot take rows of views
            found = arrow_type(field.dataType)
        elif pa.types.is_dictionary(found):
            found = found.value_type
        name = physical_name(field) if is_delta else field.name
        kind = kinds.kind_of(field.dataType)
        columns[field.name] = Column(field.name, name, field.dataType, found, kind, is_delta)
    return columns


def _chosen(known: dict[str, Column], names: Sequence[str] | None) -> tuple[Column, ...]:
    names = list(known if names is None else names)
    for name in names:
        if name not in known:
            raise unknown("column", name, known)
    if not names or len(set(names)) < len(names):
        raise UserError(f"columns is {names}, expected one or more names, each once.")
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
                    blob_widths[number] = _mean_entry(source, extent(chunk))
                width = blob_widths[number]
            size += max(chunk.total_uncompressed_size, chunk.num_values * width)
        groups.append(Group(file, footer, index, group.num_rows, size, group.num_rows))
    return groups


def _mean_entry(source: storage.Source, span: range) -> int:
    """Return the mean size in a dictionary of blobs. Repeated blobs take no room until read."""
    header = pages.page_header(source, span.start, span.stop)[0]
    return int(header.get(2, 0) // max(1, header.get(7, {}).get(1, 1)))


def _live(source: storage.Source, groups: list[Group], condition: Filter | None) -> list[Group]:
    deleted = source.file.deleted
    if deleted is None and condition is None:
        return [group for group in groups if group.rows]
    kept, start = [], 0
    for group in (group for group in groups if group.rows):
        live = np.ones(group.rows, bool) if condition is None else condition.passes(source, group)
        if deleted is not None:
            first, last = np.searchsorted(deleted, [start, start + group.rows])
            live[deleted[first:last] - start] = False
        start += group.rows
        if live.all():
            kept.append(group)
        elif live.any():
            kept.append(replace(group, live=int(live.sum()), mask=np.packbits(live).tobytes()))
    return kept
