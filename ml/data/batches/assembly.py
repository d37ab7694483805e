"""Assemble batches from the rows that were loaded from many row groups.

A block is a run of consecutive batches that is assembled at once. Each of its columns comes in
pieces, one from each `LoadedRows` that has rows in the block.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ndspark.ml.data.parquet import raw_cells
from ndspark.ml.data.parquet.columns import LoaderColumn
from ndspark.ml.data.parquet.loading import ColumnData, LoadedRows
from ndspark.ml.data.parquet.raw_cells import RawCells, RunOnThreads
from ndspark.ml.data.resources import allocate
from ndspark.spark_ext import cells, columns


def assemble(
    loaded: Iterable[LoadedRows],
    wanted: Sequence[LoaderColumn],
    block: range,
    batch_size: int,
    run_on_threads: RunOnThreads,
) -> list[dict]:
    """Return the rows at the positions `block`, in batches."""
    bounds = np.array([block.start, block.stop])
    in_block = []
    for rows in loaded:
        first, last = rows.positions.searchsorted(bounds).tolist()
        if first < last:
            in_block.append((rows, slice(first, last)))
    # For each piece, the places of its rows within the block.
    places = [rows.positions[chosen] - block.start for rows, chosen in in_block]
    starts = range(0, len(block), batch_size)
    batches: list[dict] = [{} for _ in starts]
    for column in wanted:
        pieces = [rows.columns[column.name][chosen] for rows, chosen in in_block]
        whole: Any
        if _are_stackable(pieces):
            whole = _scatter(pieces, places, len(block), run_on_threads)
        else:
            whole = _interleave(column, pieces, np.concatenate(places))
        for batch, start in zip(batches, starts, strict=True):
            values = whole[start : start + batch_size]
            if isinstance(values, pa.Array):
                values = column.to_numpy(values)
            elif isinstance(values, list):
                values = columns.stack(values)
            batch[column.name] = values
    return batches


def merge_if_cheap(loaded: list[LoadedRows]) -> list[LoadedRows]:
    """Merge a window's rows into one `LoadedRows`, from which blocks are quicker to assemble.

    That is done only if it copies little: if every column is numbers, or cells that are on disk.
    """
    merged: dict[str, ColumnData] = {}
    for name in loaded[0].columns:
        pieces: list[Any] = [rows.columns[name] for rows in loaded]
        if not _are_stackable(pieces):
            return loaded
        if all(isinstance(piece, np.ndarray) and piece.ndim == 1 for piece in pieces):
            merged[name] = np.concatenate(pieces)
        elif on_disk := raw_cells.concatenate_on_disk(pieces):
            merged[name] = on_disk
        else:
            return loaded
    positions = np.concatenate([rows.positions for rows in loaded])
    order = positions.argsort()
    return [LoadedRows(positions[order], {name: values[order] for name, values in merged.items()})]


def _run_on_this_thread(task: Callable[[], None]) -> None:
    task()


def _are_stackable(pieces: list[Any]) -> bool:
    """Tell whether the pieces are NumPy arrays or raw cells, of one dtype and shape of row."""
    if any(isinstance(piece, pa.Array) for piece in pieces):
        return False
    return len({(piece.dtype, piece.shape[1:]) for piece in pieces}) == 1


def _scatter(
    pieces: list[Any], places: list[np.ndarray], row_count: int, run_on_threads: RunOnThreads
) -> np.ndarray:
    """Copy stackable pieces into one new array, each row to its place."""
    out = allocate((row_count, *pieces[0].shape[1:]), pieces[0].dtype)
    if not out.size:
        return out
    if on_disk := raw_cells.concatenate_on_disk(pieces):
        raw_cells.read_into(out, on_disk, np.concatenate(places), run_on_threads)
        return out
    out_rows = _as_opaque_rows(out)
    # Several threads can safely share an iterator over a list.
    tasks = iter(list(zip(pieces, places, strict=True)))

    def copy_pieces() -> None:
        for piece, place in tasks:
            if isinstance(piece, RawCells) and piece.is_on_disk:
                raw_cells.read_into(out, piece, place, _run_on_this_thread)
            elif isinstance(piece, RawCells):
                out_rows[place] = piece.storage[piece.offsets]
            elif out.ndim == 1:
                out[place] = piece
            else:
                out_rows[place] = _as_opaque_rows(piece)

    if out.ndim == 1:  # Plain numbers are too few bytes to be worth more threads.
        copy_pieces()
    else:
        run_on_threads(copy_pieces)
    return out


def _interleave(column: LoaderColumn, pieces: list[Any], places: np.ndarray) -> Any:
    """Put the rows of pieces that are not stackable in order.

    The result is an ndarray if every batch is sure to be one. Otherwise it is an Arrow array or a
    list of rows, from which each batch is converted separately.
    """
    order = np.empty_like(places)
    order[places] = np.arange(len(places))
    # Past 2 GiB, Arrow's 32-bit offsets would overflow.
    if not column.has_array_cells and sum(piece.nbytes for piece in pieces) <= cells.MAX_BYTES:
        arrays = [pa.array(piece) if isinstance(piece, np.ndarray) else piece for piece in pieces]
        array = pa.concat_arrays(arrays).take(order)
        return column.to_numpy(array) if _converts_to_ndarray(array) else array
    rows = [row for piece in pieces for row in _split_into_rows(column, piece)]
    return [rows[index] for index in order.tolist()]


def _converts_to_ndarray(array: pa.Array) -> bool:
    """Tell from an array's type and null counts alone that it converts to one ndarray."""
    if array.null_count:
        return False
    if isinstance(array, pa.FixedSizeListArray):
        return _converts_to_ndarray(array.flatten())
    return isinstance(array, pa.FixedShapeTensorArray) or pa.types.is_primitive(array.type)


def _as_opaque_rows(array: np.ndarray) -> np.ndarray:
    """View each row as one opaque item, which NumPy moves with a single memcpy."""
    row_bytes = math.prod(array.shape[1:]) * array.itemsize
    return np.ndarray(len(array), (np.void, row_bytes), array)


def _split_into_rows(column: LoaderColumn, piece: ColumnData) -> Sequence[Any]:
    if isinstance(piece, pa.Array):
        values = column.to_numpy(piece)
    else:
        count = piece.shape[0]
        values = _scatter([piece], [np.arange(count)], count, _run_on_this_thread)
    if isinstance(values, np.ndarray) and column.has_array_cells:
        return array_rows(values)
    return columns.rows(values)


def array_rows(values: np.ndarray) -> list[np.ndarray]:
    """Return an array's rows as views. Unlike `list(values)`, it gives 0-d arrays, not scalars."""
    return [values[index, ...] for index in range(len(values))]
