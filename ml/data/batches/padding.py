"""Pad ragged columns to the largest row of their batch, and say how large each row was."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ndspark.ml.data.options import column_names, null_filter_advice
from ndspark.spark_ext.errors import UserError, unknown
from ndspark.spark_ext.numeric.padding import stack_padded

PadOption = (
    Mapping[str, Any] | Sequence[str] | None
)  # fill values by column, or columns to fill with 0


def fill_values(pad: PadOption, known_columns: Collection[str] | None) -> dict[str, Any]:
    """Return the fill value of each column to pad. With `known_columns`, refuse any other."""
    names = column_names("pad", () if pad is None else pad)
    for name in names:
        if known_columns is not None and name not in known_columns:
            raise unknown("column", name, known_columns)
    return dict(pad) if isinstance(pad, Mapping) else dict.fromkeys(names, 0)


def pad_batch(
    batch: dict[str, Any], fills: Mapping[str, Any], parents: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Pad these columns of a batch in place, and return the batch.

    Each gets a column NAME_length, and NAME_shape if its rows have several axes. In a struct, every
    field that has an axis is padded, and `parents` names the structs above `batch`.
    """
    for name, fill in fill_values(fills, batch).items():
        values = batch[name]
        path = (*parents, name)
        if isinstance(values, dict):
            field_fills = {field: fill for field, child in values.items() if _has_axes(child)}
            batch[name] = pad_batch(values, field_fills, path)
            continue
        batch[name], shapes = _pad_column(path, values, fill)
        sizes = {f"{name}_length": shapes[:, 0].copy()}
        if shapes.shape[1] > 1:
            sizes[f"{name}_shape"] = shapes
        if clashes := sizes.keys() & batch.keys():
            raise UserError(
                f"padding {name!r} would replace the column {min(clashes)!r}. Leave it out."
            )
        batch |= sizes
    return batch


def _has_axes(values: Any) -> bool:
    """Tell whether a column's rows are arrays or structs, and not single values."""
    if isinstance(values, np.ndarray):
        return values.ndim > 1
    return isinstance(values, dict) or any(isinstance(row, np.ndarray | list) for row in values)


def _pad_column(
    path: tuple[str, ...], rows: Sequence[Any], fill: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows as one padded array, and the shape that each had."""
    name = ".".join(path)
    if any(row is None for row in rows):
        raise UserError(f"cannot pad column {name!r}, which has a null. {null_filter_advice(path)}")
    if any(isinstance(row, list) for row in rows):
        rows = _lists_to_arrays(rows, fill)
    row_types = {
        f"{row.dtype} of rank {row.ndim}" if isinstance(row, np.ndarray) else type(row).__name__
        for row in rows
    }
    if len(row_types) > 1 or not isinstance(rows[0], np.ndarray) or not rows[0].ndim:
        raise UserError(
            f"cannot pad column {name!r}: found {' and '.join(sorted(row_types))}, "
            "expected arrays of one dtype and rank, with no nulls in them. Leave it out of pad."
        )
    dtype = rows[0].dtype
    if dtype.kind == "O":
        fill = fill or ""  # The default fill of 0 means an empty string in a column of text.
    elif not _can_hold(dtype, fill):
        raise UserError(f"cannot pad column {name!r} with {fill!r}: its dtype is {dtype}.")
    shapes = np.array([row.shape for row in rows], np.int64)
    try:
        return stack_padded(rows, fill), shapes
    except (MemoryError, ValueError):
        raise UserError(
            f"cannot pad column {name!r}: {len(rows)} rows of shape {shapes.max(axis=0).tolist()} "
            "do not fit in memory. Leave it ragged, or leave its largest rows out with a filter."
        ) from None


def _lists_to_arrays(rows: Sequence[Any], fill: Any) -> list[Any]:
    """Turn lists of text into arrays, and empty lists into empty arrays like the other rows."""
    template = next((row for row in rows if isinstance(row, np.ndarray)), None)
    if template is None:  # The rows are text. Or all are empty, and only the fill suggests a dtype.
        template = np.array([fill], object if any(rows) else None)
    arrays = []
    for row in rows:
        if isinstance(row, list) and not row:
            row = np.empty((0,) * template.ndim, template.dtype)
        elif isinstance(row, list) and all(isinstance(item, str) for item in row):
            row = np.array(row, object)
        arrays.append(row)
    return arrays


def _can_hold(dtype: np.dtype, fill: Any) -> bool:
    """Tell whether a dtype holds the fill value: exactly, or rounded if it is a float."""
    try:
        return bool(np.array(fill, dtype) == fill) or dtype.kind in "fc"
    except (OverflowError, TypeError, ValueError):
        return False
