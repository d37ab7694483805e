"""Take array cells straight from a file, where they lie whole in uncompressed PLAIN pages.

This spares Parquet's decoder, which copies each blob twice. `locate` returns None for any chunk
that it does not fully recognise, and that chunk is then decoded in the general way.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ml.data import storage
from ml.data.scan import Column, Scan, extent
from spark_ext import cells
from spark_ext.catalog import DataFile

_LARGE = 2**16  # from this size, one system call for each cell costs less than one more copy
_PREFIX = 4  # each value follows its length
_DATA_PAGE, _DATA_PAGE_V2, _PLAIN = 0, 3, 0  # these and the field numbers are parquet.thrift's
_DAMAGED = "an array's bytes do not match its dtype and shape"


@dataclass(frozen=True)
class Layout:
    """Where the cells of one column chunk are. All have one dtype and shape."""

    dtype: np.dtype
    shape: tuple[int, ...]
    span: range  # the chunk's bytes
    starts: np.ndarray  # of each page's first value
    counts: np.ndarray  # of each page's values

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def offsets(self, rows: np.ndarray) -> np.ndarray:
        """Return where in the file these rows' values start."""
        stride = _PREFIX + self.size
        before = np.cumsum(self.counts) - self.counts
        return np.repeat(self.starts - before * stride, self.counts)[rows] + rows * stride


@dataclass(frozen=True)
class CellsOnDisk:
    """Large cells, left in their file until they can be read into their place in a batch."""

    file: DataFile
    dtype: np.dtype
    shape: tuple[int, ...]  # as of an ndarray of them all
    offsets: np.ndarray

    def __getitem__(self, rows: Any) -> "CellsOnDisk":
        offsets = self.offsets[rows]
        return CellsOnDisk(self.file, self.dtype, (len(offsets), *self.shape[1:]), offsets)

    def read_into(self, out: np.ndarray, places: np.ndarray) -> None:
        rows, prefix = out.reshape(len(out), -1).view(np.uint8), bytearray(_PREFIX)
        size = rows.shape[1]
        with storage.opened(self.file) as source:
            assert isinstance(source, storage.LocalSource)
            for offset, place in zip(self.offsets.tolist(), places.tolist(), strict=True):
                source.read_into(offset, [prefix, rows[place]], _PREFIX + size)
                if int.from_bytes(prefix, "little") != size:
                    raise OSError(_DAMAGED)


def take(scan: Scan, layout: Layout, rows: np.ndarray) -> np.ndarray | CellsOnDisk:
    source, offsets, shape = scan.source, layout.offsets(rows), (len(rows), *layout.shape)
    if _stays_on_disk(scan, layout.size):
        assert isinstance(source, storage.LocalSource)
        source.expect(layout.span)
        return CellsOnDisk(source.file, layout.dtype, shape, offsets)
    chunk = source.read(layout.span.start, len(layout.span))
    offsets -= layout.span.start
    if (_at_every_byte(chunk, np.dtype("<u4"))[offsets] != layout.size).any():
        raise OSError(_DAMAGED)
    taken = _at_every_byte(chunk, np.dtype((np.void, layout.size)))[offsets + _PREFIX]
    return taken.view(layout.dtype).reshape(shape)


def locate(scan: Scan, column: Column) -> Layout | None:
    numbers = cell_leaves(scan, column)
    if numbers is None:
        return None
    chunk = scan.chunk(numbers[2])
    if chunk.compression != "UNCOMPRESSED" or chunk.has_dictionary_page:
        return None
    if not scan.is_whole and not _stays_on_disk(
        scan, chunk.total_compressed_size // scan.group.rows
    ):
        return None
    found = {cells.common_layout(*batch.column(0).flatten()) for batch in scan.stored(numbers[:2])}
    common = found.pop()
    if found or common is None or common[0] not in cells.DTYPES or min(common[1], default=1) < 1:
        return None
    dtype, shape, span = cells.DTYPES[common[0]], common[1], extent(chunk)
    size = math.prod(shape) * dtype.itemsize
    if not scan.is_whole and not _stays_on_disk(scan, size):
        return None
    optional = scan.leaves.metadata.schema.column(numbers[2]).max_definition_level > 0
    pages = _pages(scan.source, span, _PREFIX + size, optional)
    if not pages or sum(count for _, count in pages) != scan.group.rows:
        return None
    return Layout(dtype, shape, span, *np.array(pages).T)


def cell_leaves(scan: Scan, column: Column) -> list[int] | None:
    """Return the leaves of an array column, if they are dtype, shape and data in that order."""
    numbers = scan.leaves.of(column)
    leaves = [scan.leaves.metadata.schema.column(number) for number in numbers]
    found = [(leaf.logical_type.type == "STRING", leaf.max_repetition_level) for leaf in leaves]
    usual = found == [(True, 0), (False, 1), (False, 0)] and leaves[2].physical_type == "BYTE_ARRAY"
    return numbers if usual else None


def page_header(source: storage.Source, offset: int, stop: int) -> tuple[dict, bytes, int]:
    """Return a page's header by field number, the bytes just after it, and their offset.

    The header is empty if it cannot be parsed.
    """
    for guess in (256, 2**14):  # statistics may make it long
        data = bytes(source.read(offset, min(guess, stop - offset)))
        try:
            header, length = _thrift_struct(data, 0)
        except (IndexError, RecursionError):
            continue
        if length + 4 <= len(data):
            return header, data[length:], offset + length
    return {}, b"", offset


def _pages(source: storage.Source, span: range, stride: int, optional: bool) -> list[tuple]:
    """Return each page's first value and count, if its values fill it exactly: so none is null."""
    pages, offset = [], span.start
    while offset < span.stop:
        header, body, start = page_header(source, offset, span.stop)
        size, first, second = header.get(3), header.get(5), header.get(8)
        if header.get(1) == _DATA_PAGE and isinstance(first, dict) and first.get(2) == _PLAIN:
            count = first.get(1, 0)
            levels = 4 + int.from_bytes(body[:4], "little") if optional else 0
        elif (
            header.get(1) == _DATA_PAGE_V2 and isinstance(second, dict) and second.get(4) == _PLAIN
        ):
            count, levels = second.get(1, 0), second.get(5, 0) + second.get(6, 0)
        else:
            return []
        if count < 1 or size != levels + count * stride:
            return []
        pages.append((start + levels, count))
        offset = start + size
    return pages if offset == span.stop else []


def _stays_on_disk(scan: Scan, size: int) -> bool:
    return isinstance(scan.source, storage.LocalSource) and size >= _LARGE


def _at_every_byte(buffer: pa.Buffer, dtype: np.dtype) -> np.ndarray:
    """Return a view whose element i is the item that starts at byte i."""
    return np.ndarray(buffer.size - dtype.itemsize + 1, dtype, buffer, strides=(1,))


def _thrift_struct(data: bytes, at: int) -> tuple[dict, int]:
    """Parse the part of Thrift's compact protocol that page headers use."""
    fields: dict[int, Any] = {}
    number = 0
    while tag := data[at]:
        at += 1
        number, kind = number + (tag >> 4), tag & 15
        if tag < 16 or kind not in (1, 2, 5, 6, 8, 12):
            raise IndexError(f"unexpected Thrift tag {tag}")
        if kind == 12:
            fields[number], at = _thrift_struct(data, at)
        elif kind > 2:  # 1 and 2 are booleans, which have no more bytes
            value, at = _varint(data, at)
            if kind == 8:
                at += value
            else:
                fields[number] = (value >> 1) ^ -(value & 1)
    return fields, at + 1


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 128:
        value |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
    return value | data[at] << shift, at + 1
