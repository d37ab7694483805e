"""Take array cells straight from a file, where they lie whole in uncompressed PLAIN pages.

This spares Parquet's decoder, which copies each blob twice. `locate` returns None for any chunk
that it does not fully recognise, and that chunk is then decoded in the general way.
"""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ml.data import storage
from ml.data.scan import Column, Scan, extent
from spark_ext import cells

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

    def offsets(self) -> np.ndarray:
        """Return where in the file each row's value starts."""
        stride = _PREFIX + self.size
        before = self.counts.cumsum() - self.counts
        origins = (self.starts - before * stride).repeat(self.counts)
        return origins + np.arange(len(origins)) * stride


@dataclass(slots=True)
class Cells:
    """Cells left where they lie, in files or a copy of their chunk, until a batch needs them."""

    layout: Layout
    home: np.ndarray  # the file of each row, or else a cell at every byte of the chunk
    offsets: np.ndarray

    @property
    def dtype(self) -> np.dtype:
        return self.layout.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.offsets), *self.layout.shape

    @property
    def is_on_disk(self) -> bool:
        return self.home.dtype.kind == "O"

    def __getitem__(self, rows: Any) -> "Cells":
        home = self.home[rows] if self.is_on_disk else self.home
        return Cells(self.layout, home, self.offsets[rows])

    def compacted(self) -> "Cells | np.ndarray":
        """Let go of the chunk's other cells."""
        if self.is_on_disk:
            return self
        return self.home[self.offsets].view(self.dtype).reshape(self.shape)


def joined(pieces: Sequence[Any]) -> Cells | None:
    """Return the pieces as one, if all are cells on disk. They must have one dtype and shape."""
    if not all(isinstance(piece, Cells) and piece.is_on_disk for piece in pieces):
        return None
    homes, offsets = zip(*((piece.home, piece.offsets) for piece in pieces), strict=True)
    return Cells(pieces[0].layout, np.concatenate(homes), np.concatenate(offsets))


def read_into(out: np.ndarray, stored: Cells, places: np.ndarray, together: Callable) -> None:
    """Fill these rows of `out` from disk.

    A mapped file would be a little faster. But its pages would count as the process's memory, and
    a file that is cut short would kill the process.
    """
    size, homes = stored.layout.size, stored.home.tolist()
    target = out.reshape(-1).view(np.uint8).data
    tasks = iter(list(zip(homes, stored.offsets.tolist(), (places * size).tolist(), strict=True)))

    def read() -> None:
        prefix = bytearray(_PREFIX)
        for file, offset, start in tasks:
            try:
                buffers: list[Any] = [prefix, target[start : start + size]]
                if os.preadv(numbers[file.uri], buffers, offset) != _PREFIX + size:
                    raise OSError("it ends early")
                if int.from_bytes(prefix, "little") != size:
                    raise OSError(_DAMAGED)
            except OSError as error:
                raise storage.failure(file, error) from None

    with storage.descriptors(homes) as numbers:
        together(read)


def take(scan: Scan, layout: Layout) -> Cells:
    """Return all the cells of a chunk, having read it unless they are large."""
    source, span, size = scan.source, layout.span, layout.size
    if _stays_on_disk(scan, size):
        assert isinstance(source, storage.LocalSource)
        source.expect(span)
        return Cells(layout, np.full(scan.group.rows, source.file, object), layout.offsets())
    chunk = source.read(span.start, len(span))
    for start, count in zip(layout.starts.tolist(), layout.counts.tolist(), strict=True):
        prefixes = np.ndarray(count, "<u4", chunk, start - span.start, _PREFIX + size)
        if prefixes.tobytes() != size.to_bytes(_PREFIX, "little") * count:
            raise OSError(_DAMAGED)
    home = np.ndarray(chunk.size - size + 1, (np.void, size), chunk, strides=(1,))
    return Cells(layout, home, layout.offsets() + (_PREFIX - span.start))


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
