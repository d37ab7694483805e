"""Load rows of a row group as a part: in the order in which the epoch uses them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from ml.data import pages, storage
from ml.data.scan import Column, Group, Scan
from spark_ext import cells, columns
from spark_ext.columns import Values
from spark_ext.errors import UserError

_LABEL_BYTES = 4 * 2**20

# Numbers, and arrays of one shape, are not in Arrow.
Held: TypeAlias = np.ndarray | pages.Cells | pa.Array


@dataclass(frozen=True)
class Part:
    positions: np.ndarray  # in the epoch, ascending
    columns: dict[str, Held]


def is_array(column: Column) -> bool:
    return column.kind == "ndarray"


class Loader:
    """Loads parts, and remembers for later epochs what is slow to find and small to keep."""

    def __init__(self, wanted: Sequence[Column], keeps_arrays: bool) -> None:
        """`keeps_arrays` is for a table on disk that fits in one window: it is read only once."""
        self._wanted, self._keeps_arrays = wanted, keeps_arrays
        self._layouts: dict[tuple[int, str], pages.Layout | None] = {}
        self._kept: dict[tuple[int, str], np.ndarray | pages.Cells] = {}
        self._room = _LABEL_BYTES

    def __reduce__(self) -> tuple:
        return Loader, (self._wanted, self._keeps_arrays)  # a worker gets none of what is kept

    def load(
        self, number: int, group: Group, rows: np.ndarray, positions: np.ndarray
    ) -> list[Part]:
        """Load these of a row group's live rows."""
        if group.mask is not None:
            rows = np.flatnonzero(group.is_live())[rows]
        with storage.opened(group.file) as source:
            scan = Scan(source, group)
            if isinstance(source, storage.S3Source):
                scan.hold(scan.leaves.of(*self._wanted))
            ready = self._without_decoding(number, scan, rows)
            others = [column for column in self._wanted if column.name not in ready]
            if not others:
                return [Part(positions, ready)]
            parts, last = [], rows.max()
            for span, arrays in scan.read(others):
                own: Any = slice(None)
                if len(span) < group.rows:
                    own = np.flatnonzero((span.start <= rows) & (rows < span.stop))
                elif ready:
                    self._remember(number, arrays)
                if len(chosen := rows[own] - span.start):
                    held = {c.name: _held(c, arrays[c.name], chosen) for c in others}
                    parts.append(Part(positions[own], held | {n: v[own] for n, v in ready.items()}))
                if last < span.stop:
                    return parts
            raise OSError("a row group ends early")

    def _without_decoding(self, number: int, scan: Scan, rows: np.ndarray) -> dict[str, Held]:
        ready: dict[str, Held] = {}
        for column in self._wanted:
            key = number, column.name
            if key in self._kept:
                ready[column.name] = self._kept[key][rows]
            elif is_array(column):
                if key not in self._layouts:
                    self._layouts[key] = pages.locate(scan, column)
                if layout := self._layouts[key]:
                    found = pages.take(scan, layout)
                    if self._keeps_arrays:
                        self._kept[key] = found
                    is_sparse = not self._keeps_arrays and len(rows) < 0.9 * scan.group.rows
                    ready[column.name] = found[rows].compacted() if is_sparse else found[rows]
        return ready

    def _remember(self, number: int, arrays: dict[str, pa.Array]) -> None:
        """Starting Parquet's decoder for a few labels costs as much as reading a megabyte."""
        for name, array in arrays.items():
            if self._room > 0 and _is_numbers(array):
                labels = self._kept[number, name] = np.array(array.to_numpy(False))
                self._room -= labels.nbytes + 256


def convert(column: Column, array: pa.Array) -> Values:
    try:
        return columns.to_numpy(array, column.data_type)
    except UserError as error:
        raise UserError(f"column {column.name!r}: {error}") from None


def _held(column: Column, array: pa.Array, rows: np.ndarray) -> Held:
    if _is_numbers(array):
        return array.to_numpy(False)[rows]
    array = array.take(rows)
    if is_array(column) and cells.common_layout(*array.flatten()[:2]):
        return convert(column, array)
    return array


def _is_numbers(array: pa.Array) -> bool:
    kind = array.type
    is_plain = pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()
    return is_plain and not array.null_count
