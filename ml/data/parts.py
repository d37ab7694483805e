"""Load rows of a row group in the order of their use, and deal such parts out into batches."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ml.data import pages, storage
from ml.data.scan import Column, Group, Scan
from spark_ext import cells, columns, kinds
from spark_ext.columns import Values
from spark_ext.errors import UserError

Held = np.ndarray | pages.CellsOnDisk | pa.Array  # arrays of one shape are held in the first two
Layouts = dict[str, pages.Layout | None]  # of one row group, by column


@dataclass(frozen=True)
class Part:
    positions: np.ndarray  # in the epoch, ascending
    columns: dict[str, Held]


def is_array(column: Column) -> bool:
    return kinds.kind_of(column.data_type) == "ndarray"


def load(
    group: Group,
    wanted: Sequence[Column],
    draw: tuple[np.ndarray, np.ndarray],
    layouts: Layouts,
) -> list[Part]:
    """Load a draw of live rows and their positions. `layouts` remembers what was found out."""
    rows, positions = draw
    if group.mask is not None:
        rows = np.flatnonzero(group.is_live())[rows]
    with storage.opened(group.file) as source:
        scan = Scan(source, group)
        scan.hold(scan.leaves.of(*wanted))
        direct = {}
        for column in filter(is_array, wanted):
            if column.name not in layouts:
                layouts[column.name] = pages.locate(scan, column)
            if layout := layouts[column.name]:
                direct[column.name] = pages.take(scan, layout, rows)
        others = [column for column in wanted if column.name not in direct]
        if not others:
            return [Part(positions, dict(direct))]
        parts, last = [], rows.max()
        for span, arrays in scan.read(others):
            own: Any = slice(None)
            if len(span) < group.rows:
                own = np.flatnonzero((span.start <= rows) & (rows < span.stop))
            if len(chosen := rows[own] - span.start):
                held = {c.name: _held(c, arrays[c.name].take(chosen)) for c in others}
                parts.append(Part(positions[own], held | {n: v[own] for n, v in direct.items()}))
            if last < span.stop:
                return parts
        raise OSError("a row group ends early")


def deal(parts: Iterable[Part], wanted: Sequence[Column], span: range, size: int) -> list[dict]:
    """Return the rows at these positions, in batches of `size`."""
    cuts = []
    for part in parts:
        first, last = part.positions.searchsorted((span.start, span.stop)).tolist()
        if first < last:
            cuts.append((part, slice(first, last)))
    places = [part.positions[cut] - span.start for part, cut in cuts]
    order = np.empty(len(span), np.int64)
    order[np.concatenate(places)] = np.arange(len(span))
    starts = range(0, len(span), size)
    batches: list[dict] = [{} for _ in starts]
    for column in wanted:
        slices = [part.columns[column.name][cut] for part, cut in cuts]
        merged = _merged(column, slices, places, order)
        for batch, start in zip(batches, starts, strict=True):
            values = merged[start : start + size]
            if isinstance(values, pa.Array):
                values = convert(column, values)
            elif isinstance(values, list):
                values = columns.stack(values)
            batch[column.name] = values
    return batches


def convert(column: Column, array: pa.Array) -> Values:
    try:
        return columns.to_numpy(array, column.data_type)
    except UserError as error:
        raise UserError(f"column {column.name!r}: {error}") from None


def _held(column: Column, array: pa.Array) -> Held:
    """Hold arrays of one shape as an ndarray, as the direct path does."""
    if is_array(column) and cells.common_layout(*array.flatten()[:2]):
        return convert(column, array)
    return array


def _merged(column: Column, slices: list[Any], places: list[np.ndarray], order: np.ndarray) -> Any:
    """Return one column of a block: an ndarray if that is sure to be its form, else its rows."""
    in_arrow = [isinstance(piece, pa.Array) for piece in slices]
    if not any(in_arrow) and len({(piece.dtype, piece.shape[1:]) for piece in slices}) == 1:
        return _scattered(slices, places, len(order))
    if not is_array(column) and (joined := _joined(slices)) is not None:
        array = joined.take(order)
        return convert(column, array) if _is_regular(array) else array
    rows = [row for piece in slices for row in _rows(column, piece)]
    return [rows[index] for index in order.tolist()]


def _joined(slices: list[pa.Array]) -> pa.Array | None:
    """Concatenate, unless that would overflow Arrow's 32-bit offsets."""
    if (
        not pa.types.is_primitive(slices[0].type)
        and sum(s.nbytes for s in slices) > cells.MAX_BYTES
    ):
        return None
    return pa.concat_arrays(slices)


def _is_regular(array: pa.Array) -> bool:
    """Tell cheaply that an array converts to one ndarray."""
    if array.null_count:
        return False
    if isinstance(array, pa.FixedSizeListArray):
        return _is_regular(array.flatten())
    return isinstance(array, pa.FixedShapeTensorArray) or pa.types.is_primitive(array.type)


def _scattered(slices: list[Any], places: list[np.ndarray], count: int) -> np.ndarray:
    out = storage.allocate((count, *slices[0].shape[1:]), slices[0].dtype)
    for piece, own in zip(slices, places, strict=True):
        if isinstance(piece, pages.CellsOnDisk):
            piece.read_into(out, own)
        elif out.size:
            _as_items(out)[own] = _as_items(piece)
    return out


def _as_items(array: np.ndarray) -> np.ndarray:
    """View each row as one opaque item, which NumPy moves with a single memcpy."""
    size = math.prod(array.shape[1:]) * array.itemsize
    return np.ndarray(len(array), (np.void, size), array)


def _rows(column: Column, piece: Held) -> Sequence[Any]:
    if isinstance(piece, pa.Array):
        values = convert(column, piece)
    else:
        values = _scattered([piece], [np.arange(piece.shape[0])], piece.shape[0])
    if isinstance(values, np.ndarray) and is_array(column):
        return [values[index, ...] for index in range(len(values))]  # 0-d rows stay arrays
    return columns.rows(values)
