"""Convert between a loader's NumPy batches and torch's rows and batches of tensors."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import torch

from ndspark.ml.data.batches import padding
from ndspark.ml.data.batches.assembly import array_rows
from ndspark.ml.data.batches.specs import ColumnSpec, RowSpec
from ndspark.spark_ext.errors import UserError

# This attribute marks a row's tensor as coming from a ragged column, so that it is never stacked. A
# transform that makes a new tensor, say by resizing, thereby removes the mark.
_RAGGED_MARK = "_ndspark_ragged"


def to_tensors(value: Any) -> Any:
    """Turn the numbers in a row or a batch into tensors, and its text into Python's strings."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OUS":
            return _objects_to_tensor_or_list(value)
        if (
            min(value.strides, default=0) < 0
        ):  # torch refuses an array that a transform has flipped.
            value = value.copy()
        is_time = value.dtype.kind in "Mm"
        return torch.from_numpy(value.view(np.int64) if is_time else value)
    if type(value) is dict:
        return {name: to_tensors(child) for name, child in value.items()}
    if isinstance(value, list):
        return [to_tensors(child) for child in value]
    if isinstance(value, Decimal):
        return torch.tensor(float(value), dtype=torch.float64)
    return to_tensors(np.array(value)) if isinstance(value, np.generic) else value


def to_padded_tensors(batch: Any, fills: Mapping[str, Any]) -> Any:
    """Pad the columns that `fills` names, and return the batch as tensors."""
    if fills:
        if not isinstance(batch, dict):
            raise UserError("pad names columns, so the transform must return a dict.")
        to_pad = {name: to_arrays(batch[name]) for name in fills if name in batch}
        batch = padding.pad_batch(batch | to_pad, fills)
    return to_tensors(batch)


def to_arrays(value: Any) -> Any:
    """Turn the tensors in a column back into NumPy arrays, to be padded."""
    if isinstance(value, dict):
        return {name: to_arrays(child) for name, child in value.items()}
    if isinstance(value, list):
        return [to_arrays(child) for child in value]
    if not isinstance(value, torch.Tensor):
        return value
    try:
        return value.detach().numpy()
    except TypeError as error:
        raise UserError(f"pad takes tensors that NumPy can hold: {error}.") from None


def split_rows(values: Any, spec: ColumnSpec) -> list[Any]:
    """Split a NumPy batch, or a column of one, into rows of tensors.

    Each row is converted on its own. A slice of the batch's tensor would carry the whole batch's
    storage with it when it is sent from a worker.
    """
    if isinstance(values, dict):
        specs = spec if isinstance(spec, dict) else {}
        columns = [split_rows(child, specs.get(name)) for name, child in values.items()]
        return [dict(zip(values, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(values, np.ndarray):
        return [to_tensors(row) for row in array_rows(values)]
    rows = [to_tensors(row) for row in values]
    if isinstance(spec, RowSpec) and spec.is_ragged:
        for row in rows:
            if isinstance(row, torch.Tensor):
                setattr(row, _RAGGED_MARK, True)
    return rows


def collate_rows(rows: Sequence[Any]) -> Any:
    """Join rows into a batch. A row may be a dict, a tuple, a list of fields or a single value."""
    are_equal_lists = all(isinstance(row, list) and len(row) == len(rows[0]) for row in rows)
    if are_equal_lists and not _flatten_number_lists(rows):  # Each is like [image, label].
        return [_collate_field(field) for field in zip(*rows, strict=True)]
    return _collate_field(rows)


def find_list_of_tensors(batch: Any) -> str | None:
    """Return the name of a column that is a list of its rows' tensors, if the batch has one."""
    if not isinstance(batch, Mapping | tuple | list):
        return None
    columns = batch.items() if isinstance(batch, Mapping) else enumerate(batch)
    for name, values in columns:
        if isinstance(values, list):
            if _contains_tensor(values):
                return str(name)
        elif find_list_of_tensors(values):
            return str(name)
    return None


def _collate_field(rows: Sequence[Any]) -> Any:
    """Stack one field of all rows, or leave it a list if the rows do not agree."""
    first = rows[0]
    if all(isinstance(row, Mapping) and row.keys() == first.keys() for row in rows):
        return {name: _collate_field([row[name] for row in rows]) for name in first}
    if all(isinstance(row, tuple) and len(row) == len(first) for row in rows):
        fields = [_collate_field(field) for field in zip(*rows, strict=True)]
        is_named_tuple = hasattr(first, "_fields")
        return type(first)(*fields) if is_named_tuple else tuple(fields)
    if all(isinstance(row, int | float) for row in rows):
        return torch.from_numpy(np.array(rows))
    if numbers := _flatten_number_lists(rows):
        # Converting all rows at once gives them one dtype, even those that are empty.
        rows = np.split(np.array(numbers), np.cumsum([len(row) for row in rows[:-1]], dtype=int))
    values = [to_tensors(row) for row in rows]
    are_tensors = all(isinstance(v, torch.Tensor) and not hasattr(v, _RAGGED_MARK) for v in values)
    if are_tensors and len({(value.shape, value.dtype) for value in values}) == 1:
        return torch.utils.data.default_collate(values)
    return values


def _flatten_number_lists(rows: Sequence[Any]) -> list[int | float]:
    """Return the items of all rows if each is a list of Python's numbers, such as token ids."""
    if not all(isinstance(row, list) for row in rows):
        return []
    items = [item for row in rows for item in row]
    return items if all(isinstance(item, int | float) for item in items) else []


def _objects_to_tensor_or_list(values: np.ndarray) -> Any:
    if values.size and isinstance(values.flat[0], Decimal):
        return torch.from_numpy(values.astype(np.float64))
    return values.tolist()


def _contains_tensor(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_contains_tensor, value.values()))
    if isinstance(value, tuple | list):
        return any(map(_contains_tensor, value))
    return isinstance(value, torch.Tensor)
