"""Convert NumPy arrays to and from their stored form, one at a time or by the batch.

A table stores each array as a *cell*: a `struct<dtype, shape, data>` of the dtype's name, the size
of each axis, and the values as little-endian bytes in C order.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ndspark.spark_ext.errors import UserError

_REAL_DTYPES = (
    *("bool", "int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64"),
)
# The dtypes that a cell can hold, by name, in their stored byte order.
DTYPES = {
    name: np.dtype(name).newbyteorder("<") for name in (*_REAL_DTYPES, "complex64", "complex128")
}
# The same dtypes as Arrow types. Arrow has no complex numbers.
ARROW_ELEMENT_TYPES = [pa.from_numpy_dtype(np.dtype(name)) for name in _REAL_DTYPES]
ARROW_TYPE = pa.struct(
    [("dtype", pa.string()), ("shape", pa.list_(pa.int32())), ("data", pa.binary())]
)
MAX_BYTES = 2**31 - 1  # Arrow's offsets and the JVM's arrays are 32-bit.
_MAX_AXES = 64  # NumPy allows no more.

Cell = tuple[str, list[int], bytes]
# A batch of arrays: stacked if all have one shape and dtype, or else a list with None for a null.
Tensors = np.ndarray | list[np.ndarray | None]


def stored_dtype(name: str) -> np.dtype:
    """Return the little-endian dtype of that name, or refuse one that a cell cannot hold."""
    if name not in DTYPES:
        raise UserError(f"an array's dtype is {name}, expected one of {', '.join(DTYPES)}.")
    return DTYPES[name]


def as_storable(array: Any) -> np.ndarray:
    """Return the value as a plain ndarray, or refuse one that a cell cannot hold."""
    if isinstance(array, np.ma.MaskedArray):
        raise UserError("a masked array would lose its mask. Store array.filled() instead.")
    plain = np.asarray(array)
    stored_dtype(plain.dtype.name)
    return plain


def encode(array: Any) -> Cell:
    """Return the fields of the cell that stores one array."""
    plain = as_storable(array)
    _check_size(plain.nbytes)
    name = plain.dtype.name
    return name, list(plain.shape), plain.astype(DTYPES[name], copy=False).tobytes()


def decode(dtype: str, shape: Sequence[int], data: Any) -> np.ndarray:
    """Return the array that one cell stores, writable and in native byte order."""
    _check_cell(dtype, shape, None if data is None else len(data))
    return np.frombuffer(data, DTYPES[dtype]).astype(dtype).reshape(shape)


def from_numpy(rows: np.ndarray | Sequence[np.ndarray | None]) -> pa.StructArray:
    """Make a cell of each row. An ndarray's rows lie along its first axis and are not copied."""
    if not isinstance(rows, np.ndarray):
        return pa.array([None if row is None else encode(row) for row in rows], ARROW_TYPE)
    rows = as_storable(rows)
    _check_size(rows.nbytes)
    count = len(rows)
    shape = rows.shape[1:]
    name = rows.dtype.name
    boundaries = np.arange(count + 1, dtype=np.int32)

    dtypes = pa.repeat(name, count)
    sizes = np.tile(np.array(shape, np.int32), count)
    shapes = pa.ListArray.from_arrays(boundaries * len(shape), sizes)

    all_bytes = np.ascontiguousarray(rows, DTYPES[name]).reshape(-1).view(np.uint8)
    offsets = boundaries * np.int32(math.prod(shape) * rows.itemsize)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(all_bytes)]  # None means no nulls.
    data = pa.Array.from_buffers(pa.binary(), count, buffers)
    return pa.StructArray.from_arrays([dtypes, shapes, data], fields=list(ARROW_TYPE))


def to_numpy(cells: pa.StructArray, *, copy: bool = True) -> Tensors:
    """Decode a batch. Without `copy`, a stacked result is a read-only view of Arrow's buffer."""
    dtypes, shapes, data = cells.flatten()
    layout = common_layout(dtypes, shapes)
    if layout is None or data.null_count:
        return _decode_each(cells)
    dtype, shape = layout

    # The cells' bytes lie one after another in Arrow's buffer, just as in a stacked array.
    _, offset_buffer, data_buffer = data.buffers()
    offset_dtype = np.int64 if pa.types.is_large_binary(data.type) else np.int32
    offsets = np.frombuffer(offset_buffer, offset_dtype)[data.offset : data.offset + len(data) + 1]
    sizes = np.diff(offsets)
    _check_cell(dtype, shape, int(sizes.min()))
    _check_cell(dtype, shape, int(sizes.max()))
    all_bytes = np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
    all_bytes.flags.writeable = False
    return all_bytes.view(DTYPES[dtype]).astype(dtype, copy=copy).reshape(len(cells), *shape)


def from_tensors(values: pa.Array, count: int, tensor: pa.FixedShapeTensorType) -> np.ndarray:
    """Return the numbers of `count` Arrow tensors as rows, with the axes in their logical order."""
    stored = values.to_numpy(zero_copy_only=False).reshape(count, *tensor.shape)
    order = tensor.permutation or range(len(tensor.shape))
    return stored.transpose(0, *(axis + 1 for axis in order))


def common_layout(dtypes: pa.Array, shapes: pa.Array) -> tuple[str, tuple[int, ...]] | None:
    """Return the dtype and shape that all cells share, or None if they cannot be stacked."""
    if not len(dtypes) or dtypes.null_count or shapes.null_count or len(dtypes.unique()) > 1:
        return None
    first_shape = shapes[0].as_py()
    rank = len(first_shape)
    if rank >= _MAX_AXES:  # Stacking needs one more axis.
        return None
    if (pc.list_value_length(shapes).to_numpy() != rank).any():
        return None
    all_shapes = shapes.flatten().to_numpy(zero_copy_only=False).reshape(len(shapes), rank)
    if not (all_shapes == first_shape).all():
        return None
    return dtypes[0].as_py(), tuple(first_shape)


def _decode_each(cells: pa.StructArray) -> list[np.ndarray | None]:
    dtypes, shapes, data = cells.flatten()
    is_valid = cells.is_valid().to_pylist()
    rows = zip(is_valid, dtypes.to_pylist(), shapes.to_pylist(), data, strict=True)
    return [
        decode(dtype, shape, blob.as_buffer()) if valid else None
        for valid, dtype, shape, blob in rows
    ]


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{size:,} bytes of arrays at once, but the limit is 2 GiB. Split them.")


def _check_cell(dtype: str, shape: Sequence[int] | None, size: int | None) -> None:
    """Refuse a cell whose `size` bytes of data are not an array of its dtype and shape."""
    itemsize = stored_dtype(dtype).itemsize
    if shape is not None and len(shape) > _MAX_AXES:
        raise UserError(f"an array cell has {len(shape):,} axes, but the limit is {_MAX_AXES}.")
    if shape is None or not _is_valid_shape(shape) or size != math.prod(shape) * itemsize:
        raise UserError(f"a damaged array cell: {size} bytes cannot be {dtype} of shape {shape}.")


def _is_valid_shape(shape: Sequence[int]) -> bool:
    if any(size is None or size < 0 for size in shape):
        return False
    # An empty array can declare huge sizes for its other axes. NumPy multiplies those all the
    # same, and fails if they overflow.
    return math.prod(filter(None, shape)) <= MAX_BYTES
