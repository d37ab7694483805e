"""Read what a loaded model is called with as named columns of cells, and decode those."""

import os
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from PIL import Image as PIL
from pyspark.sql import DataFrame as SparkDataFrame

from ndspark.ml.feeding.cells import is_picture
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.graph.model.binding import Dim
from ndspark.ml.graph.running.rows import Rows
from ndspark.spark_ext import Image, columns
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.types import pixels

_SINGLE_VALUES = (str, bytes, bytearray, memoryview, os.PathLike, Image, PIL.Image, Number)

# Pillow reads an opened file on first use, and two threads must not do that to one picture.
_PILLOW_LOCK = threading.Lock()


class ColumnKinds(NamedTuple):
    """How the cells of each column are read."""

    texts: Collection[str]

    photos: Mapping[str, int]
    """Here a string is a photo's path or URI. Each column has the number of axes of a batch."""

    row_shapes: Mapping[str, tuple[Dim, ...]]
    """The shape of a row, for each other column. An argument of just that shape is one row."""

    @classmethod
    def of(cls, feeder: Feeder) -> "ColumnKinds":
        texts = []
        photos = {}
        row_shapes = {}
        for port in feeder.routing.exposed_inputs:
            column, rank = feeder.columns[port.name], len(port.shape or ())
            if port.dtype == object:
                texts.append(column)
            elif port.dtype == np.uint8 and rank > 2:
                photos[column] = rank
            elif port.shape and rank > 1:
                row_shapes[column] = port.shape[1:]
        return cls(texts, photos, row_shapes)


def as_named_columns(data: Any) -> pd.DataFrame | Mapping[str, Any] | None:
    """Return a table, a dict of columns or a list of dicts as columns, and else None."""
    if isinstance(data, SparkDataFrame):
        raise UserError("a loaded model takes no Spark DataFrame. For that, use nd.predict.")
    if isinstance(data, pd.DataFrame) and not data.columns.is_unique:
        raise UserError("the DataFrame has several columns of one name. Rename or drop them.")
    if isinstance(data, pd.DataFrame | Mapping):
        return data
    if isinstance(data, pa.Table | pa.RecordBatch):
        return data.to_pandas()
    if isinstance(data, list | tuple) and data and all(isinstance(row, Mapping) for row in data):
        names = dict.fromkeys(name for row in data for name in row)
        return {name: [row.get(name) for row in data] for name in names}
    return None


def refuse_listed_pairs(texts: Any) -> None:
    """Refuse what other libraries take for pairs of texts, and ndspark for lists of two words."""

    def is_pair(cell: Any) -> bool:
        if not isinstance(cell, tuple | list | np.ndarray) or not np.iterable(cell):
            return False
        if len(cell) != 2 or not all(isinstance(text, str) for text in cell):
            return False
        return isinstance(cell, tuple) or any(len(text.split()) > 1 for text in cell)

    is_listed = isinstance(texts, list | tuple | pd.Series | np.ndarray) and np.iterable(texts)
    if is_listed and any(map(is_pair, texts)):
        raise UserError(
            "a row holds two texts. Give pairs as model(text=[...], text_pair=[...]), or lists "
            "of words as model(text=[...])."
        )


def refuse_features(table: Any, kinds: ColumnKinds) -> None:
    """Refuse a table with a column for each feature, since nothing says in which order they go."""
    names = list(table)
    takes_one_vector = list(kinds.row_shapes.values()) == [(len(names),)] and len(names) > 1
    if takes_one_vector and kinds.row_shapes.keys().isdisjoint(names):
        raise UserError(
            "the model takes each row as one vector, and does not know the names of its features. "
            'Give them in the order that it was trained on: model(df[names].to_numpy("float32")).'
        )


def read_columns(given: Mapping[str, Any], kinds: ColumnKinds) -> tuple[list[Rows], pd.Index]:
    """Return the cells of each column, with None for a null, and the index of the rows.

    A single value stands for one row, or for every row of the other columns.
    """
    cells = {
        name: _read_column(name, value, kinds)
        for name, value in given.items()
        if not _is_single(name, value, kinds)
    }
    lengths = {name: len(column) for name, column in cells.items()}
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
        raise UserError(f"the inputs must have equally many rows, but {found}.")
    count = next(iter(lengths.values()), 1)
    for name in given.keys() - cells.keys():
        cells[name] = list(_read_column(name, [given[name]], kinds)) * count

    indices = [given[name].index for name in lengths if isinstance(given[name], pd.Series)]
    if not all(index.equals(indices[0]) for index in indices[1:]):
        raise UserError(
            "the inputs are Series with different indices. Align them, or give them as lists."
        )
    return [cells[name] for name in given], indices[0] if indices else pd.RangeIndex(count)


def _is_single(name: str, value: Any, kinds: ColumnKinds) -> bool:
    if name in kinds.photos and _is_open_file(value):
        return True
    if name in kinds.row_shapes and _shape_of_numbers(value) == kinds.row_shapes[name] != (1,):
        return True
    if isinstance(value, np.ndarray):
        return not value.ndim or (value.ndim < kinds.photos.get(name, 0) and is_picture(value))
    return _is_null(value) or isinstance(value, (*_SINGLE_VALUES, np.generic))


def _shape_of_numbers(value: Any) -> tuple[int, ...] | None:
    """Return the shape of an array or a flat list of numbers, or None for any other value."""
    if isinstance(value, list | tuple):
        return (len(value),) if all(isinstance(cell, Number) for cell in value) else None
    if isinstance(value, np.ndarray | pd.Series) and value.dtype.kind in "fiub":
        return value.shape
    return None


def _is_open_file(cell: Any) -> bool:
    return hasattr(cell, "read") and not isinstance(cell, _SINGLE_VALUES)


def _read_file(name: str, file: Any) -> bytes:
    """Return all of a photo's open file, wherever its position is, as Pillow would read it."""
    if not isinstance(file.read(0), bytes):
        raise UserError(f'a file in {name!r} is open for text. Open it with the mode "rb".')
    with suppress(OSError, AttributeError):  # A stream cannot go back.
        file.seek(0)
    return bytes(file.read())


def _is_null(cell: Any) -> bool:
    return cell is None or cell is pd.NA or cell is pd.NaT


def _read_column(name: str, value: Any, kinds: ColumnKinds) -> Rows:
    if isinstance(value, Mapping | Set | pd.DataFrame) or not isinstance(value, Iterable):
        raise UserError(
            f"{name} is of the type {type(value).__name__}, expected a list, an array or a "
            "Series with a value for each row."
        )
    if isinstance(value, np.ma.MaskedArray):
        raise UserError(f"{name} is a masked array, which would lose its mask. Fill it first.")
    if isinstance(value, pa.Array | pa.ChunkedArray):
        value = value.to_pylist()
    is_raw = name in kinds.texts or name in kinds.photos
    if hasattr(value, "__array__"):
        dtype = getattr(value, "dtype", None)
        has_own_nulls = isinstance(dtype, pd.api.extensions.ExtensionDtype)
        array = np.asarray(value.astype(object) if has_own_nulls else value)
        if array.dtype.kind in "fiub" and (array.ndim > 1 or not is_raw):
            return array
        value = array.tolist() if array.dtype.kind in "US" else array
    cells = [None if _is_null(cell) else cell for cell in value]
    if name in kinds.photos:
        cells = [_read_file(name, cell) if _is_open_file(cell) else cell for cell in cells]
    # pandas writes NaN for a missing text or array. Among numbers it is a value, as in Spark.
    if is_raw or not all(cell is None or isinstance(cell, Number) for cell in cells):
        return [None if _is_nan(cell) else cell for cell in cells]
    return cells


def _is_nan(cell: Any) -> bool:
    return isinstance(cell, float | np.floating) and bool(np.isnan(cell))


def take(column: Rows, rows: np.ndarray) -> Rows:
    """Return the cells that have these indices."""
    return column[rows] if isinstance(column, np.ndarray) else [column[row] for row in rows]


def decode(
    chunk: Sequence[Rows], names: Sequence[str], kinds: ColumnKinds
) -> tuple[dict[str, Rows], np.ndarray | None]:
    """Do for Python's values what `answering.decoding.decode` does for Arrow's."""
    valid = None
    present = [[cell is not None for cell in cells] for cells in chunk if isinstance(cells, list)]
    if not all(map(all, present)):
        valid = np.all(present, axis=0)
        chunk = [take(cells, np.flatnonzero(valid)) for cells in chunk]
    decoded = dict(zip(names, chunk, strict=True))
    for name, cells in decoded.items():
        if isinstance(cells, np.ndarray):
            continue
        if name in kinds.photos:
            decoded[name] = [_as_photo(cell, name) for cell in cells]
        elif name not in kinds.texts:
            decoded[name] = columns.stack(cells)
    return decoded, valid


def _as_photo(cell: Any, column: str) -> Any:
    if isinstance(cell, str | os.PathLike | memoryview):
        return Image(cell)
    if isinstance(cell, PIL.Image):
        pixels.check_size(cell.width, cell.height, f"a photo in {column!r}")
        try:
            with _PILLOW_LOCK:
                cell.load()
        except Exception as error:  # Pillow's decoders raise errors of many kinds.
            raise UserError(f"a photo in {column!r} cannot be read: {error}") from None
    return cell
