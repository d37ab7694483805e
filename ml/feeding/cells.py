"""Convert a column's cells to arrays or pictures, or raise an error that names the column."""

from typing import Any

import numpy as np
from PIL import Image as PIL

from ndspark.ml.graph.running.rows import Rows
from ndspark.spark_ext import Image, ToNumpy
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.types import pixels

_PICTURE_TYPES = (Image, PIL.Image, bytes, bytearray)
_CHANNEL_SHAPES = ((), (1,), (3,), (4,))  # What may follow the height and width of a picture.


def is_picture(cell: Any) -> bool:
    """Say whether a cell is an image, an image file's bytes, or uint8 pixels with channels last."""
    if isinstance(cell, np.ndarray):
        return cell.dtype == np.uint8 and cell.ndim >= 2 and cell.shape[2:] in _CHANNEL_SHAPES
    return isinstance(cell, _PICTURE_TYPES)


def to_picture(cell: Any, least_side: int | None = None) -> PIL.Image:
    """Decode a cell that `is_picture`. It is turned as its EXIF says, and keeps transparency.

    With `least_side`, a large picture may come out smaller, but with no side shorter than that.
    """
    if isinstance(cell, np.ndarray):
        return pixels.from_array(cell)
    if isinstance(cell, PIL.Image):
        return pixels.upright(cell)
    image = cell if isinstance(cell, Image) else Image(cell)
    return pixels.decode(image.to_bytes(), image.uri or repr(image), least_side)


def to_tensors(rows: Rows, column: str, *, finite: bool = False) -> Rows:
    """Return each cell as an array. Rows that are stacked already stay so.

    `finite` refuses NaN and infinity.
    """
    tensors: Rows
    if isinstance(rows, np.ndarray) and (rows.dtype.kind not in "OS" or _is_all_text(rows)):
        tensors = np.asarray(rows)
    else:  # An array of objects or of bytes may hold pictures, which are decoded one by one.
        tensors = [_to_tensor(cell, column) for cell in rows]
    if finite:
        check_finite(tensors, f"column {column!r}")
    return tensors


def check_finite(rows: Rows, what: str) -> None:
    """Refuse NaN and infinity. `what` names the rows in the message."""
    arrays = [rows] if isinstance(rows, np.ndarray) else rows
    for array in arrays:
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            bad_value = "NaN" if np.isnan(array).any() else "infinity"
            raise UserError(
                f"{what} holds {bad_value}, expected finite values. Drop or fill those rows."
            )


def _is_all_text(array: np.ndarray) -> bool:
    return all(isinstance(value, str) for value in array.flat)


def _to_tensor(cell: Any, column: str) -> np.ndarray:
    if isinstance(cell, _PICTURE_TYPES):
        return np.asarray(pixels.in_mode(to_picture(cell), "RGB"))
    try:
        array = np.asarray(cell.to_numpy() if isinstance(cell, ToNumpy) else cell)
    except UserError:  # It is a ValueError too, and already says what is wrong.
        raise
    except ValueError:
        raise UserError(
            f"column {column!r} holds lists of unequal lengths within a row. Pad them."
        ) from None
    if array.dtype.kind == "O" and not _is_all_text(array):
        raise UserError(
            f"column {column!r} holds nulls or values that are no tensor within a row. Fill them."
        )
    # onnxruntime takes strings as an array of objects.
    return array.astype(object) if array.dtype.kind == "U" else array
