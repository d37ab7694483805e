"""The dtype and shape of each column's rows, inferred from a sample of the table.

A column that the sample shows to be ragged is a list in every batch, even in one whose rows happen
to have one shape. TensorFlow also takes its static shapes from here.
"""

import functools
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import types as T

from ndspark.ml.data.batches.assembly import array_rows
from ndspark.ml.data.batches.images import ImageDecoder
from ndspark.ml.data.parquet import pages, sources
from ndspark.ml.data.parquet.columns import LoaderColumn
from ndspark.ml.data.parquet.scan import RowGroup, RowGroupScan
from ndspark.ml.data.resources import thread_count
from ndspark.spark_ext import cells, files, kinds
from ndspark.spark_ext.columns import Values
from ndspark.spark_ext.errors import UserError

# The limits of a whole sample.
_SAMPLE_GROUPS = 16
_SAMPLE_ROWS = 8192
_SAMPLE_DECODED_ROWS = 64  # of images and the like
_SAMPLE_BYTES = 8 * 2**20
_SHAPES_PER_STEP = 2**16  # The dtypes and shapes of so many array cells are read at once.


@dataclass(frozen=True)
class RowSpec:
    """What all the sampled rows of a column have in common."""

    dtype: np.dtype | None  # None if it varies
    shape: tuple[int | None, ...] | None  # has None for an axis that varies; None if the rank does

    @property
    def is_ragged(self) -> bool:
        return self.dtype is None or self.shape is None or None in self.shape


# A struct has a dict of these, by field. None means that the sample had no value.
ColumnSpec = RowSpec | dict[str, Any] | None
# An empty list fits with any other, since it says nothing of its items' dtype or shape.
_EMPTY_LIST = RowSpec(None, (0,))


def needs_decoding(data_type: T.DataType) -> bool:
    """Tell whether values may be far larger and slower than their stored bytes, as images are."""
    if isinstance(data_type, T.ArrayType):
        return needs_decoding(data_type.elementType)
    if not isinstance(data_type, T.StructType) or kinds.kind_of(data_type) == "ndarray":
        return False
    if kinds.kind_of(data_type):  # A UDT of numbers alone, such as a box, is cheap.
        return not all(isinstance(f.dataType, T.NumericType | T.StructType) for f in data_type)
    return any(needs_decoding(field.dataType) for field in data_type)


def infer_specs(
    groups: Sequence[RowGroup], columns: Sequence[LoaderColumn], scale: int, verify: bool
) -> dict[str, ColumnSpec]:
    """Sample row groups from all over the table. `scale` multiplies the size of the sample."""
    specs = {column.name: _spec_without_sample(column) for column in columns}
    to_sample = [column for column in columns if specs[column.name] is None]
    if not to_sample or not groups:
        return specs
    count = min(len(groups), _SAMPLE_GROUPS * scale)
    chosen = [groups[index] for index in np.linspace(0, len(groups) - 1, count).astype(int)]
    share = scale / count

    def sample(group: RowGroup) -> dict[str, ColumnSpec]:
        # No sampled row is given out, so checksums are only needed to explain a failure.
        try:
            return _sample_group(group, to_sample, share, verify, verify_rows=False)
        except UserError:
            if not verify:
                raise
        return _sample_group(group, to_sample, share, verify, verify_rows=True)

    threads = _SAMPLE_GROUPS if files.is_remote(groups[0].file.uri) else thread_count()
    with ThreadPoolExecutor(threads) as pool:
        samples = list(pool.map(sample, chosen))
    for column in to_sample:
        specs[column.name] = _merge_all(by_column[column.name] for by_column in samples)
    return specs


def keep_ragged(values: Values, spec: ColumnSpec) -> Values:
    """Make a batch's ragged column a list, and give its empty rows the shape of the others."""
    if isinstance(values, dict):
        if not isinstance(spec, dict):
            return values
        return {name: keep_ragged(child, spec[name]) for name, child in values.items()}
    if not isinstance(spec, RowSpec) or not spec.is_ragged:
        return values
    if isinstance(values, np.ndarray):
        return array_rows(values)
    if spec.dtype is None or not spec.shape or None in spec.shape[1:]:
        return values
    empty_shape: Any = (0, *spec.shape[1:])
    return [
        np.empty(empty_shape, spec.dtype) if isinstance(row, list) and not row else row
        for row in values
    ]


def _spec_without_sample(column: LoaderColumn) -> ColumnSpec:
    """Return a column's spec if its type or the loader's options decide that, and else None."""
    if isinstance(column.decode_as, ImageDecoder) and column.decode_as.shape:
        return RowSpec(np.dtype(np.uint8), column.decode_as.shape)
    if isinstance(column.data_type, T.AtomicType):
        return _spec_of_batch(column.to_numpy(pa.array([], column.arrow_type)))
    return None


def _sample_group(
    group: RowGroup, columns: list[LoaderColumn], share: float, verify: bool, verify_rows: bool
) -> dict[str, ColumnSpec]:
    """Return the specs of one row group, which may use `share` of the sample's limits."""
    with sources.open_source(group.file) as source:
        scan = RowGroupScan(source, group, verify_rows)
        # A common shape is remembered for loading, but only if it was read with the same `verify`.
        loading_scan = scan if verify_rows == verify else RowGroupScan(source, group, verify)
        live = group.live_mask()
        specs = {}
        for column in columns:
            spec: ColumnSpec = None
            if column.has_array_cells:
                spec = _common_cell_spec(loading_scan, column)
            specs[column.name] = spec or _sample_rows(scan, live, column, share)
            source.release()
        return specs


def _common_cell_spec(scan: RowGroupScan, column: LoaderColumn) -> RowSpec | None:
    """Return the spec of a row group's array cells, if all of them have one dtype and shape."""
    if scan.group.rows > _SHAPES_PER_STEP:
        return None
    leaves = pages.cell_leaves(scan, column)
    if leaves is None:
        return None
    common = pages.common_dtype_and_shape(scan.with_step(_SHAPES_PER_STEP), leaves)
    if common is None:
        return None
    dtype_name, shape = common
    return RowSpec(cells.DTYPES.get(dtype_name), shape)


def _sample_rows(
    scan: RowGroupScan, live: np.ndarray, column: LoaderColumn, share: float
) -> ColumnSpec:
    """Return the spec of a row group's first live rows that are not null."""
    if column.has_array_cells:  # Their dtypes and shapes can be read without their data.
        shape_scan = scan.with_step(_SHAPES_PER_STEP)
        if leaves := pages.cell_leaves(shape_scan, column):
            starts = range(0, scan.group.rows, _SHAPES_PER_STEP)
            for start, batch in zip(starts, shape_scan.read_leaves(leaves[:2]), strict=False):
                is_live = live[start : start + len(batch)]
                if is_live.any():
                    return _spec_of_cells(batch.column(0).filter(is_live).drop_null())
    row_limit = _SAMPLE_DECODED_ROWS if needs_decoding(column.data_type) else _SAMPLE_ROWS
    rows_in_byte_limit = scan.group.rows * _SAMPLE_BYTES // max(scan.group.size, 1)
    wanted = max(2, int(share * min(row_limit, rows_in_byte_limit)))
    # The steps are kept from being tiny, in case most rows are null or not live.
    step = max(wanted, rows_in_byte_limit // 64)
    specs = []
    for span, arrays in scan.with_step(step).read([column]):
        rows = arrays[column.name].filter(live[span.start : span.stop]).drop_null()[:wanted]
        if len(rows):
            specs.append(_spec_of_batch(column.to_numpy(rows)))
        wanted -= len(rows)
        if not wanted:
            break
    return _merge_all(specs)


def _spec_of_cells(dtypes_and_shapes: pa.StructArray) -> ColumnSpec:
    dtypes, shapes = dtypes_and_shapes.flatten()
    if common := cells.common_layout(dtypes, shapes):
        layouts = {common}
    else:
        pairs = zip(dtypes.to_pylist(), shapes.to_pylist(), strict=True)
        layouts = {(dtype, tuple(shape or ())) for dtype, shape in pairs}
    return _merge_all(RowSpec(cells.DTYPES.get(dtype), shape) for dtype, shape in layouts)


def _spec_of_batch(values: Values) -> ColumnSpec:
    if isinstance(values, dict):
        return {name: _spec_of_batch(child) for name, child in values.items()}
    if isinstance(values, np.ndarray):
        return RowSpec(values.dtype, values.shape[1:])
    return _merge_all(map(_spec_of_row, values))


def _spec_of_row(row: Any) -> ColumnSpec:
    if row is None:
        return None
    if isinstance(row, dict):
        return {name: _spec_of_row(child) for name, child in row.items()}
    if isinstance(row, np.ndarray | np.generic):
        return RowSpec(row.dtype, row.shape)
    if isinstance(row, list):
        return RowSpec(None, None) if row else _EMPTY_LIST
    return RowSpec(np.dtype(object), ())


def _merge_all(specs: Iterable[ColumnSpec]) -> ColumnSpec:
    return functools.reduce(_merge, specs, None)


def _merge(a: ColumnSpec, b: ColumnSpec) -> ColumnSpec:
    """Return the most specific spec that the rows of both fit."""
    if a is None:
        return b
    if b is None or a is b:
        return a
    if isinstance(a, dict) and isinstance(b, dict):
        return {name: _merge(a.get(name), b.get(name)) for name in a | b}
    if isinstance(a, dict) or isinstance(b, dict):
        return RowSpec(None, None)
    if a is _EMPTY_LIST or b is _EMPTY_LIST:
        other = b if a is _EMPTY_LIST else a
        return RowSpec(other.dtype, (None, *other.shape[1:]) if other.shape else None)
    # The tests for None are needed, since NumPy takes None to mean float64 in a comparison.
    same_dtype = a.dtype is not None and b.dtype is not None and a.dtype == b.dtype
    dtype = a.dtype if same_dtype else None
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return RowSpec(dtype, None)
    shape = tuple(x if x == y else None for x, y in zip(a.shape, b.shape, strict=True))
    return RowSpec(dtype, shape)
