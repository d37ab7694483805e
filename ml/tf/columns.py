"""Convert a column's values to the dtype and shape that a dataset has declared, in NumPy."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from ndspark.ml.data.batches.assembly import array_rows
from ndspark.ml.data.batches.specs import RowSpec
from ndspark.ml.data.options import null_filter_advice
from ndspark.spark_ext.errors import UserError

_Shape = tuple[int | None, ...]  # has None for an axis that varies


@dataclass(frozen=True)
class TensorColumn:
    """One tensor of a dataset's elements: the dtype and shape that each of its rows must have."""

    path: tuple[str, ...]  # the table's column, and the fields within it
    dtype: np.dtype  # object stands for text and bytes
    shape: _Shape | None  # None if the rank is unknown
    # Whether it comes from a sample, and not from the user. Rows must then match it exactly.
    is_inferred: bool = False

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def is_ragged(self) -> bool:
        return self.shape is None or None in self.shape

    def check_sample(self, spec: RowSpec) -> None:
        """Refuse at once a dtype or a shape that the sampled rows can never be given."""
        if spec.dtype is not None:
            self._check_castable(spec.dtype)
        if spec.shape is not None:
            self._axis_to_drop(spec.shape)

    def accepts(self, row_shape: _Shape | None) -> bool:
        """Tell whether rows of a shape could fit, perhaps by dropping an axis."""
        if row_shape is None or self._matches(row_shape):
            return True
        return self._droppable_axis(row_shape) is not None

    def convert(self, values: Any) -> np.ndarray | list[np.ndarray]:
        """Return a batch's column as one array, or as a list of arrays if it is ragged."""
        if isinstance(values, np.ndarray):
            stacked = self._convert_stacked(values)
            return array_rows(stacked) if self.is_ragged else stacked
        rows = [self._convert_row(value) for value in values]
        return rows if self.is_ragged else np.stack(rows)

    def _convert_row(self, value: Any) -> np.ndarray:
        if value is None:
            raise UserError(
                f"column {self.name!r} has a null, which a tensor cannot hold. "
                + null_filter_advice(self.path)
            )
        if isinstance(value, list):  # A row is only left a list if its items would not stack.
            if value:
                has_null = any(item is None for item in value)
                what = "a null inside a list" if has_null else "a list whose items differ in shape"
                raise UserError(
                    f"column {self.name!r} has {what}, which a tensor cannot hold. "
                    "Leave it out with columns=[...], or load it with Reader."
                )
            item_shape = self.shape[1:] if self.shape else ()
            return np.empty([0, *(size or 0 for size in item_shape)], self.dtype)
        array = np.asarray(value, None if isinstance(value, np.ndarray | np.generic) else object)
        return self._convert_stacked(array[np.newaxis])[0, ...]

    def _convert_stacked(self, values: np.ndarray) -> np.ndarray:
        axis = self._axis_to_drop(values.shape[1:])
        return self._cast(values if axis is None else values.squeeze(axis + 1))

    def _matches(self, row_shape: _Shape) -> bool:
        if self.shape is None:
            return True
        if len(row_shape) != len(self.shape):
            return False
        return all(a == b or None in (a, b) for a, b in zip(row_shape, self.shape, strict=True))

    def _droppable_axis(self, row_shape: _Shape) -> int | None:
        """Return a last or first axis of size 1, such as a grey channel, without which rows fit."""
        if row_shape and row_shape[-1] in (1, None) and self._matches(row_shape[:-1]):
            return len(row_shape) - 1
        if row_shape and row_shape[0] in (1, None) and self._matches(row_shape[1:]):
            return 0
        return None

    def _axis_to_drop(self, row_shape: _Shape) -> int | None:
        """Return the axis that rows must lose to fit, or None. Refuse rows that cannot fit."""
        if self._matches(row_shape):
            return None
        axis = None if self.is_inferred else self._droppable_axis(row_shape)
        if axis is None:
            raise self._mismatch(f"shape {row_shape}", self.shape)
        return axis

    def _check_castable(self, dtype: np.dtype) -> None:
        mixes_text_and_numbers = (dtype.kind == "O") != (self.dtype.kind == "O")
        loses_imaginary_part = dtype.kind == "c" and self.dtype.kind != "c"
        if mixes_text_and_numbers or loses_imaginary_part:
            found, expected = ("text" if d.kind == "O" else d for d in (dtype, self.dtype))
            raise self._mismatch(found, expected)

    def _cast(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind in "Mm":  # TensorFlow has no types for dates and times.
            values = values.view(np.int64)
        elif values.dtype.kind == "O" and values.size:
            if isinstance(values.flat[0], Decimal):
                values = values.astype(np.float64)
            elif not isinstance(values.flat[0], str | bytes):
                raise self._mismatch(type(values.flat[0]).__name__, "numbers or text")
        if values.dtype == self.dtype or not values.size:
            return values.astype(self.dtype, copy=False)
        self._check_castable(values.dtype)
        if self.is_inferred:
            raise self._mismatch(values.dtype, self.dtype)
        with np.errstate(all="ignore"):
            cast = values.astype(self.dtype)
        if self.dtype.kind in "biu":
            is_lost = cast != values
        else:  # Rounding is what a cast to a narrower float is for, so only an overflow is a loss.
            is_lost = np.isfinite(values) & ~np.isfinite(cast)
        if is_lost.any():
            raise UserError(
                f"column {self.name!r} has the value {values[is_lost][0]}, which {self.dtype} "
                "cannot hold. Use a wider dtype in output_signature."
            )
        return cast

    def _mismatch(self, found: object, expected: object) -> UserError:
        if self.is_inferred:
            return UserError(
                f"column {self.name!r}: found {found}, but a sample of the table had {expected}. "
                "Pass an output_signature, with None for each axis that varies."
            )
        return UserError(
            f"column {self.name!r}: found {found}, but output_signature has {expected}."
        )
