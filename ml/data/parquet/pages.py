"""Find array cells where they lie whole in a file: in uncompressed pages with PLAIN encoding.

In such a page each value is a 4-byte length and then its bytes. If all cells have one dtype and
shape, the place of each follows from the page headers, so a batch can be filled straight from the
file. That spares Parquet's decoder, which copies each cell twice. Any chunk that `locate_cells`
does not fully recognise is left to that decoder.
"""

import math
from contextlib import suppress

import numpy as np
from zlib_ng.zlib_ng import crc32

from ndspark.ml.data.parquet import page_headers
from ndspark.ml.data.parquet.columns import LoaderColumn
from ndspark.ml.data.parquet.raw_cells import (
    LENGTH_BYTES,
    WRONG_LENGTH,
    CellLayout,
    CellPage,
    RawCells,
)
from ndspark.ml.data.parquet.scan import RowGroupScan, byte_range
from ndspark.ml.data.parquet.sources import FileSource, LocalSource
from ndspark.spark_ext import cells

# From this size on, a cell on disk is read on its own: a system call costs less than another copy.
_LARGE_CELL_BYTES = 2**16
# The dtype and shape leaves are remembered by their stored bytes, if they have no more than this.
_MAX_REMEMBERED_BYTES = 2**15
_MAX_REMEMBERED_GROUPS = 64

DtypeAndShape = tuple[str, tuple[int, ...]]
_remembered: dict[tuple, DtypeAndShape | None] = {}  # by `_decoding_key`


def locate_cells(scan: RowGroupScan, column: LoaderColumn, verify: bool) -> CellLayout | None:
    """Return where a row group's cells lie, or None if they need Parquet's decoder."""
    leaves = cell_leaves(scan, column)
    if leaves is None:
        return None
    data_leaf = leaves[2]
    chunk = scan.chunk(data_leaf)
    if chunk.compression != "UNCOMPRESSED" or chunk.has_dictionary_page:
        return None
    # A streamed chunk is too large to hold in memory, so its cells would have to stay on disk.
    # Their mean size tells that cheaply, before their shapes are decoded.
    mean_bytes = chunk.total_compressed_size // scan.group.rows
    if scan.is_streamed and not _stays_on_disk(scan, mean_bytes):
        return None
    common = common_dtype_and_shape(scan, leaves)
    if common is None:
        return None
    dtype_name, shape = common
    if dtype_name not in cells.DTYPES or min(shape, default=1) < 1:
        return None
    dtype = cells.DTYPES[dtype_name]
    cell_bytes = math.prod(shape) * dtype.itemsize
    if scan.is_streamed and not _stays_on_disk(scan, cell_bytes):
        return None

    span = byte_range(chunk)
    stride = LENGTH_BYTES + cell_bytes
    is_nullable = scan.leaves.metadata.schema.column(data_leaf).max_definition_level > 0
    scan.source.prefetch([span])
    headers = _exactly_filled_pages(scan.source, span, stride, is_nullable)
    if sum(header.value_count for header in headers) != scan.group.rows:
        return None
    if not verify:
        headers = [header._replace(checksum=None) for header in headers]
    return CellLayout(
        dtype,
        shape,
        span,
        page_starts=np.array([h.body.stop - h.value_count * stride for h in headers]),
        page_counts=np.array([h.value_count for h in headers]),
        pages=np.array([CellPage(scan.source.file, header) for header in headers]),
    )


def take_cells(scan: RowGroupScan, layout: CellLayout) -> RawCells:
    """Return all the cells of a chunk. Small ones are read now, and large ones only later."""
    source, span, cell_bytes = scan.source, layout.span, layout.cell_bytes
    if _stays_on_disk(scan, cell_bytes):
        assert isinstance(source, LocalSource)
        source.warm_page_cache(span)
        return RawCells(layout, layout.pages.repeat(layout.page_counts), layout.value_offsets())
    chunk = source.read(span.start, len(span))
    for page in layout.pages:
        if page.header.checksum is not None:
            body = page.header.body
            page_headers.check_crc(
                page.header, crc32(chunk.slice(body.start - span.start, len(body)))
            )
    expected_length = cell_bytes.to_bytes(LENGTH_BYTES, "little")
    for start, count in zip(layout.page_starts.tolist(), layout.page_counts.tolist(), strict=True):
        lengths = np.ndarray(count, "<u4", chunk, start - span.start, LENGTH_BYTES + cell_bytes)
        if lengths.tobytes() != expected_length * count:
            raise OSError(WRONG_LENGTH)
    # Item n of this view is the cell that would start at byte n, so indexing gathers any cells.
    cell_at_byte = np.ndarray(
        chunk.size - cell_bytes + 1, (np.void, cell_bytes), chunk, strides=(1,)
    )
    return RawCells(layout, cell_at_byte, layout.value_offsets() + (LENGTH_BYTES - span.start))


def reads_whole_chunks(scan: RowGroupScan) -> bool:
    """Tell whether a row group's cells are so small that `take_cells` will read them at once."""
    return not scan.is_streamed and scan.group.size < _LARGE_CELL_BYTES * scan.group.rows


def cell_leaves(scan: RowGroupScan, column: LoaderColumn) -> list[int] | None:
    """Return the leaves of an array column, if they are dtype, shape and data in that order."""
    numbers = scan.leaves.numbers_of(column)
    if len(numbers) != 3:
        return None
    dtype, shape, data = (scan.leaves.metadata.schema.column(number) for number in numbers)
    is_usual = (
        [leaf.logical_type.type == "STRING" for leaf in (dtype, shape, data)]
        == [True, False, False]
        and [leaf.max_repetition_level for leaf in (dtype, shape, data)] == [0, 1, 0]
        and data.physical_type == "BYTE_ARRAY"
    )
    return numbers if is_usual else None


def common_dtype_and_shape(scan: RowGroupScan, leaves: list[int]) -> DtypeAndShape | None:
    """Return the dtype and shape that all of a row group's cells have, if there is one.

    Row groups of equal length mostly store those as the same bytes, which are decoded only once.
    """
    dtype_and_shape_leaves = leaves[:2]
    key = _decoding_key(scan, dtype_and_shape_leaves)
    if key is not None:
        with suppress(KeyError):  # Another thread may clear the dict at any moment.
            return _remembered[key]
    batches = scan.read_leaves(dtype_and_shape_leaves)
    distinct = {cells.common_layout(*batch.column(0).flatten()) for batch in batches}
    common = distinct.pop() if len(distinct) == 1 else None
    if len(_remembered) > _MAX_REMEMBERED_GROUPS:
        _remembered.clear()
    if key is not None:
        _remembered[key] = common
    return common


def _decoding_key(scan: RowGroupScan, leaves: list[int]) -> tuple | None:
    """Return all that decides what these leaves decode to, or None if that is too large to keep."""
    chunks = [scan.chunk(leaf) for leaf in leaves]
    if sum(chunk.total_compressed_size for chunk in chunks) > _MAX_REMEMBERED_BYTES:
        return None
    scan.prefetch(leaves)
    key: tuple = (scan.group.rows, scan.verify)
    for number, chunk in zip(leaves, chunks, strict=True):
        leaf = scan.leaves.metadata.schema.column(number)
        span = byte_range(chunk)
        key += (leaf.physical_type, str(leaf.logical_type), leaf.max_definition_level)
        key += (chunk.compression, chunk.num_values, bytes(scan.source.read(span.start, len(span))))
    return key


def _exactly_filled_pages(
    source: FileSource, span: range, stride: int, is_nullable: bool
) -> list[page_headers.PageHeader]:
    """Return a chunk's page headers if values of `stride` bytes fill every page, and else none.

    A null takes no bytes, so this also shows that there is no null.
    """
    try:
        headers = list(page_headers.walk(source, span))
    except page_headers.UnreadableHeader:
        return []
    for header in headers:
        is_data = header.page_type != page_headers.DICTIONARY_PAGE
        if not is_data or header.encoding != page_headers.PLAIN_ENCODING or not header.value_count:
            return []
        has_levels = is_nullable or header.page_type == page_headers.DATA_PAGE_V2
        level_bytes = header.level_bytes if has_levels else 0
        if len(header.body) != level_bytes + header.value_count * stride:
            return []
    return headers


def _stays_on_disk(scan: RowGroupScan, cell_bytes: int) -> bool:
    return isinstance(scan.source, LocalSource) and cell_bytes >= _LARGE_CELL_BYTES
