"""Load chosen rows of a row group into memory, by the cheapest way that each column allows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from ndspark.ml.data.parquet import page_headers, pages, sources
from ndspark.ml.data.parquet.columns import LoaderColumn
from ndspark.ml.data.parquet.raw_cells import CellLayout, RawCells
from ndspark.ml.data.parquet.scan import RowGroup, RowGroupScan, byte_range
from ndspark.spark_ext import cells

_NUMBER_CACHE_BYTES = 4 * 2**20
_CACHE_ENTRY_BYTES = 256  # an estimate of Python's overhead for each cached array
_SMALL_CHUNK_BYTES = 2**16  # Below this, Arrow's slow checksum costs less than our Python does.
_COMPACT_BELOW = 0.9  # If a smaller share of a chunk's cells is wanted, they are copied out of it.

# Numbers, and arrays of one shape, are NumPy arrays or raw cells. Anything else stays in Arrow.
ColumnData: TypeAlias = np.ndarray | RawCells | pa.Array


@dataclass(frozen=True)
class LoadedRows:
    """Some rows in memory, in the order in which the epoch uses them."""

    positions: np.ndarray  # in the epoch, ascending
    columns: dict[str, ColumnData]


class RowGroupLoader:
    """Loads rows, and remembers for later epochs what is slow to find and small to keep.

    With `cache_arrays` it also keeps the array cells, for a table on disk that fits in one window.
    """

    def __init__(self, columns: Sequence[LoaderColumn], cache_arrays: bool, verify: bool) -> None:
        self._columns = columns
        self._cache_arrays = cache_arrays
        self._verify = verify
        # By row group: its file's change time when the row group last passed its checksums.
        self._verified_at: dict[int, int | None] = {}
        # These two go by row group and column.
        self._layouts: dict[tuple[int, str], CellLayout | None] = {}
        self._cached: dict[tuple[int, str], np.ndarray | RawCells] = {}
        self._number_cache_room = _NUMBER_CACHE_BYTES

    def __reduce__(self) -> tuple:
        """Pickle without what is remembered, which a worker process finds again for itself."""
        return RowGroupLoader, (self._columns, self._cache_arrays, self._verify)

    def load(
        self, group_id: int, group: RowGroup, rows: np.ndarray, positions: np.ndarray
    ) -> list[LoadedRows]:
        """Load rows of a row group, which are numbered among its live rows.

        `positions` has the place of each in the epoch. A streamed row group gives several results.
        """
        if group.live_bits is not None:
            rows = np.flatnonzero(group.live_mask())[rows]
        with sources.open_source(group.file) as source:
            scan = RowGroupScan(source, group, self._verify)
            if isinstance(source, sources.RemoteSource):
                scan.prefetch(scan.leaves.numbers_of(*self._columns))
            direct = self._load_without_decoding(group_id, scan, rows)
            to_decode = [column for column in self._columns if column.name not in direct]
            if not to_decode:
                return [LoadedRows(positions, direct)]
            if self._verify:
                scan = self._verify_quickly(group_id, scan, to_decode)
            loaded = []
            last_row = rows.max()
            for span, arrays in scan.read(to_decode):
                in_span: Any = slice(None)
                if len(span) < group.rows:
                    in_span = np.flatnonzero((span.start <= rows) & (rows < span.stop))
                elif direct:
                    self._cache_numbers(group_id, arrays)
                chosen = rows[in_span] - span.start
                if len(chosen):
                    columns = {c.name: _take(c, arrays[c.name], chosen) for c in to_decode}
                    columns |= {name: values[in_span] for name, values in direct.items()}
                    loaded.append(LoadedRows(positions[in_span], columns))
                if last_row < span.stop:
                    return loaded
            raise OSError("a row group ends early")

    def _load_without_decoding(
        self, group_id: int, scan: RowGroupScan, rows: np.ndarray
    ) -> dict[str, ColumnData]:
        """Return those columns that are cached, or whose cells can be taken from their pages."""
        loaded: dict[str, ColumnData] = {}
        for column in self._columns:
            key = group_id, column.name
            if key in self._cached:
                loaded[column.name] = self._cached[key][rows]
                continue
            if not column.has_array_cells:
                continue
            # With a buffer, one read of the chunk serves both its page headers and its cells.
            cell_scan = scan.buffered() if pages.reads_whole_chunks(scan) else scan
            if key not in self._layouts:
                self._layouts[key] = pages.locate_cells(cell_scan, column, self._verify)
            layout = self._layouts[key]
            if layout is None:
                continue
            all_cells = pages.take_cells(cell_scan, layout)
            chosen = all_cells[rows]
            loaded[column.name] = chosen
            if self._cache_arrays:
                self._cached[key] = all_cells
            elif len(rows) < _COMPACT_BELOW * scan.group.rows:
                loaded[column.name] = chosen.compact()
        return loaded

    def _verify_quickly(
        self, group_id: int, scan: RowGroupScan, columns: list[LoaderColumn]
    ) -> RowGroupScan:
        """Check these columns' pages with our faster CRC, and return a scan that checks no more.

        Where that would be no gain, return `scan` itself, so that Arrow checks them as it decodes.
        """
        chunks = [byte_range(scan.chunk(leaf)) for leaf in scan.leaves.numbers_of(*columns)]
        if sum(map(len, chunks)) < _SMALL_CHUNK_BYTES * max(len(chunks), 4):
            return scan
        source = scan.source
        change_time = None
        if isinstance(source, sources.LocalSource):
            change_time = source.change_time()
            if self._verified_at.get(group_id) == change_time:
                return RowGroupScan(source, scan.group, verify=False)
            if not scan.is_streamed:
                source = sources.BufferedLocalSource(source)
                source.prefetch(chunks)
        elif scan.is_streamed:  # The remote chunks would have to be fetched twice.
            return scan
        try:
            for chunk in chunks:
                page_headers.verify_chunk(source, chunk)
        except page_headers.UnreadableHeader:
            return scan
        self._verified_at[group_id] = change_time
        return RowGroupScan(source, scan.group, verify=False)

    def _cache_numbers(self, group_id: int, arrays: dict[str, pa.Array]) -> None:
        """Keep columns of numbers, such as labels, so that later epochs need no decoder at all.

        Starting Parquet's decoder for a few labels costs as much as reading a megabyte of cells.
        """
        for name, array in arrays.items():
            if self._number_cache_room > 0 and _is_numeric_without_nulls(array):
                numbers = np.array(array.to_numpy(zero_copy_only=False))
                self._cached[group_id, name] = numbers
                self._number_cache_room -= numbers.nbytes + _CACHE_ENTRY_BYTES


def _take(column: LoaderColumn, array: pa.Array, rows: np.ndarray) -> ColumnData:
    """Return these rows of a decoded column: in NumPy if they form one array, and else in Arrow."""
    if _is_numeric_without_nulls(array):
        return array.to_numpy(zero_copy_only=False)[rows]
    array = array.take(rows)
    if column.has_array_cells and cells.common_layout(*array.flatten()[:2]):
        return column.to_numpy(array)
    return array


def _is_numeric_without_nulls(array: pa.Array) -> bool:
    is_number = pa.types.is_integer(array.type) or pa.types.is_floating(array.type)
    return (is_number or pa.types.is_boolean(array.type)) and not array.null_count
