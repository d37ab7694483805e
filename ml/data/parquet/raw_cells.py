"""Array cells that stay in their stored bytes, on disk or in memory, until a batch needs them.

The module `pages` finds them.
"""

import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from ndspark.ml.data.parquet import page_headers, sources
from ndspark.ml.data.resources import allocate
from ndspark.spark_ext.storage.table import DataFile

LENGTH_BYTES = 4  # In a PLAIN page, each value starts with its length.
WRONG_LENGTH = "an array's bytes do not match its dtype and shape"
# If no more than this lies between a page's start and a cell, one system call reads both.
_MAX_LEADING_BYTES = 256

# Calls a function on one or more threads at once, and returns when all have finished. The calls
# share their work by taking items from one iterator.
RunOnThreads = Callable[[Callable[[], None]], None]


@dataclass(slots=True)
class CellPage:
    """A page of cells in a file."""

    file: DataFile
    header: page_headers.PageHeader  # has no checksum if none is to be checked
    verified_at: int | None = None  # the file's change time when the page last passed its checksum


@dataclass(frozen=True)
class CellLayout:
    """Where the cells of one column chunk lie in its file. All have one dtype and shape."""

    dtype: np.dtype
    shape: tuple[int, ...]
    span: range  # the chunk's bytes
    page_starts: np.ndarray  # the offset of each page's first value
    page_counts: np.ndarray  # the number of values in each page
    pages: np.ndarray  # of `CellPage` objects

    @property
    def cell_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def value_offsets(self) -> np.ndarray:
        """Return the offset in the file of each row's value, which starts with its length."""
        stride = LENGTH_BYTES + self.cell_bytes
        rows_before = self.page_counts.cumsum() - self.page_counts
        # Row n of the chunk lies n strides past the origin of its page.
        origins = (self.page_starts - rows_before * stride).repeat(self.page_counts)
        return origins + np.arange(len(origins)) * stride


@dataclass(slots=True)
class RawCells:
    """Some rows' cells. Like an ndarray it has a dtype and a shape, and indexing selects rows.

    On disk, `storage` has the `CellPage` of each row, and `offsets` the place of each row's value
    in its file. In memory, `storage` is a view of the chunk, and `storage[offsets]` are the cells.
    """

    layout: CellLayout
    storage: np.ndarray
    offsets: np.ndarray

    @property
    def dtype(self) -> np.dtype:
        return self.layout.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.offsets), *self.layout.shape

    @property
    def is_on_disk(self) -> bool:
        return self.storage.dtype.kind == "O"

    def __getitem__(self, rows: Any) -> "RawCells":
        storage = self.storage[rows] if self.is_on_disk else self.storage
        return RawCells(self.layout, storage, self.offsets[rows])

    def compact(self) -> "RawCells | np.ndarray":
        """Copy cells in memory out of their chunk, so that its other cells can be freed."""
        if self.is_on_disk:
            return self
        return self.storage[self.offsets].view(self.dtype).reshape(self.shape)


def concatenate_on_disk(pieces: Sequence[Any]) -> RawCells | None:
    """Join pieces of one dtype and shape, or return None unless all are cells on disk."""
    if not all(isinstance(piece, RawCells) and piece.is_on_disk for piece in pieces):
        return None
    pages = np.concatenate([piece.storage for piece in pieces])
    return RawCells(pieces[0].layout, pages, np.concatenate([piece.offsets for piece in pieces]))


def read_into(
    out: np.ndarray, cells: RawCells, out_rows: np.ndarray, run_on_threads: RunOnThreads
) -> None:
    """Read cells from disk into these rows of `out`.

    A memory map would be a little faster. But its pages would count as the process's memory, and a
    file that is cut short would kill the process.
    """
    size = cells.layout.cell_bytes
    pages = cells.storage.tolist()
    out_bytes = out.reshape(-1).view(np.uint8).data
    # Several threads can safely share an iterator over a list.
    tasks = iter(list(zip(pages, cells.offsets.tolist(), (out_rows * size).tolist(), strict=True)))

    with _open_files(page.file for page in pages) as open_files:

        def read_cells() -> None:
            for page, offset, start in tasks:
                descriptor, change_time = open_files[page.file.uri]
                try:
                    _read_cell(
                        page, descriptor, change_time, offset, out_bytes[start : start + size]
                    )
                except OSError as error:
                    raise sources.read_error(page.file, error) from None

        run_on_threads(read_cells)


def _read_cell(
    page: CellPage, descriptor: int, change_time: int, offset: int, cell: memoryview
) -> None:
    """Read the value at `offset` into `cell`.

    Unless its page has passed its checksum since the file last changed, the rest of the page is
    read and checked too.
    """
    body = page.header.body
    needs_check = page.header.checksum is not None and page.verified_at != change_time
    start = body.start if needs_check and offset - body.start <= _MAX_LEADING_BYTES else offset
    leading = bytearray(offset - start + LENGTH_BYTES)  # ends with the value's length
    if os.preadv(descriptor, [leading, cell], start) != len(leading) + len(cell):
        raise OSError("it ends early")
    if needs_check:
        read = functools.partial(_read_bytes, descriptor)
        crc = page_headers.crc_of_range(read, range(body.start, start))
        crc = crc32(cell, crc32(leading, crc))
        crc = page_headers.crc_of_range(
            read, range(offset + LENGTH_BYTES + len(cell), body.stop), crc
        )
        page_headers.check_crc(page.header, crc)
        page.verified_at = change_time
    if int.from_bytes(leading[-LENGTH_BYTES:], "little") != len(cell):
        raise OSError(WRONG_LENGTH)


def _read_bytes(descriptor: int, offset: int, size: int) -> memoryview:
    buffer = allocate((size,), np.dtype(np.uint8)).data
    return buffer[: os.preadv(descriptor, [buffer], offset)]


@contextmanager
def _open_files(files: Iterable[DataFile]) -> Iterator[dict[str, tuple[int, int]]]:
    """Open files on disk, and yield the descriptor and the change time of each, by URI.

    This costs a fraction of `sources.open_source`, which matters since it is done for every batch.
    """
    descriptors: dict[str, int] = {}
    try:
        for file in files:
            if file.uri not in descriptors:
                try:
                    descriptors[file.uri] = os.open(file.uri, os.O_RDONLY)
                except OSError as error:
                    raise sources.read_error(file, error) from None
        yield {uri: (number, sources.change_time(number)) for uri, number in descriptors.items()}
    finally:
        for descriptor in descriptors.values():
            os.close(descriptor)
