"""The `Mask` value and its column type. A mask is stored as it came: as polygons or run lengths.

Pickled values name this module and the attributes `_form`, `_parts`, `height` and `width`, so those
must stay.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike
from PIL import Image as PIL
from pyspark.sql import types as T

from ndspark.spark_ext import cells, columns
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.kinds import BuiltinType, ToNumpy
from ndspark.spark_ext.types import pixels, rasterize

# The forms of a mask, as the stored field `type` numbers them.
POLYGONS = 1
ROW_RUNS = 2  # Run lengths go along the rows. Only Rikai's files have these.
COLUMN_RUNS = 3  # Run lengths go down the columns, as in COCO.


class MaskType(BuiltinType):
    """The type of a column of `Mask`."""

    kind = "mask"

    @classmethod
    def sqlType(cls) -> T.StructType:
        return (
            T.StructType()
            .add("type", T.IntegerType())
            .add("height", T.IntegerType())
            .add("width", T.IntegerType())
            .add("polygon", T.ArrayType(T.ArrayType(T.FloatType())))
            .add("rle", T.ArrayType(T.IntegerType()))
        )

    def serialize(self, obj: "Mask") -> tuple[Any, ...]:
        parts = [part.tolist() for part in obj._parts]
        if obj._form == POLYGONS:
            return obj._form, obj.height, obj.width, parts, None
        return obj._form, obj.height, obj.width, None, parts[0]

    def deserialize(self, datum: Any) -> "Mask":
        form, height, width, polygons, runs = datum
        if form == POLYGONS:
            return Mask.from_polygons(polygons or [], height=height, width=width)
        if form not in (ROW_RUNS, COLUMN_RUNS):
            raise UserError(f"a stored mask has type {form}, expected 1, 2 or 3.")
        return Mask._from_runs(form, runs, height, width)

    def batch_to_numpy(self, structs: pa.StructArray) -> cells.Tensors:
        return columns.stack([mask.to_numpy() for mask in self.objects(structs)])


class Mask(ToNumpy):
    """The pixels of an image that belong to an object: those where `array` is not zero.

    Two masks are equal if they cover the same pixels, however each was given.
    """

    __UDT__ = MaskType()

    height: int
    width: int
    _form: int
    _parts: list[np.ndarray]  # It holds each polygon, or else one array of run lengths.

    def __init__(self, array: ArrayLike) -> None:
        array = np.asarray(array)
        if array.ndim != 2 or array.dtype.kind not in "biuf":
            raise UserError(
                f"cannot make a mask of {array.dtype} with shape {array.shape}: "
                "expected numbers, height × width."
            )
        runs = rasterize.to_run_lengths(array.ravel(order="F") != 0)
        self._initialize(COLUMN_RUNS, [runs], *array.shape)

    @classmethod
    def from_array(cls, array: ArrayLike) -> "Mask":
        return cls(array)

    @classmethod
    def from_polygons(cls, polygons: Iterable[ArrayLike], height: int, width: int) -> "Mask":
        """Build the union of polygons, each a flat list `x0, y0, x1, y1, ...` as in COCO."""
        parts = [rasterize.polygon_to_float32(polygon) for polygon in polygons]
        mask = cls.__new__(cls)
        mask._initialize(POLYGONS, parts, height, width)
        return mask

    @classmethod
    def from_rle(
        cls,
        rle: Mapping[str, Any] | Sequence[int] | str | bytes,
        height: int | None = None,
        width: int | None = None,
    ) -> "Mask":
        """Build a mask from COCO's `{"counts": ..., "size": [height, width]}`, or its counts alone.

        Counts are a list of run lengths down the columns, or COCO's compressed string.
        """
        counts: Any = rle
        if isinstance(rle, Mapping):
            counts = rle.get("counts")
            size = rle.get("size", (height, width))
            size = tuple(size) if isinstance(size, Iterable) else (size,)
            if len(size) != 2 or (height, width) not in (size, (None, None)):
                raise UserError(f"a mask's size is {list(size)}, expected [{height}, {width}].")
            height, width = size
        if isinstance(counts, str | bytes):
            counts = rasterize.decompress_run_lengths(counts)
        return cls._from_runs(COLUMN_RUNS, counts, height, width)

    @classmethod
    def _from_runs(cls, form: int, counts: Any, height: Any, width: Any) -> "Mask":
        """Build a mask from run lengths, which must cover its pixels exactly."""
        mask = cls.__new__(cls)
        mask._initialize(form, [], height, width)
        runs = _non_negative_integers(counts)
        if runs is None:
            raise UserError(f"a mask's counts are {counts!s:.80}, expected run lengths.")
        total = sum(runs.tolist())  # Python's integers cannot overflow.
        if total != mask.height * mask.width:
            raise UserError(
                f"a mask's runs cover {total:,} pixels, but height {height} × width {width} "
                f"is {mask.height * mask.width:,}."
            )
        mask._parts = [runs]
        return mask

    def _initialize(self, form: int, parts: list[np.ndarray], height: Any, width: Any) -> None:
        """Check the size, and set every attribute."""
        if height is None or width is None:
            raise UserError("a mask needs the height and the width of its image.")
        size = _non_negative_integers([height, width])
        if size is None:
            raise UserError(f"a mask's size is {[height, width]!s:.80}, expected whole numbers.")
        self._form = form
        self._parts = parts
        self.height, self.width = size.tolist()
        pixels.check_size(self.width, self.height, "a mask")

    def to_numpy(self) -> np.ndarray:
        """Return uint8 height × width, with 1 inside the region and 0 outside."""
        if self._form == POLYGONS:
            return rasterize.fill_polygons(self._parts, self.height, self.width)
        flat = rasterize.from_run_lengths(self._parts[0])
        if self._form == ROW_RUNS:
            return flat.reshape(self.height, self.width)
        return np.ascontiguousarray(flat.reshape(self.width, self.height).T)

    def to_pil(self) -> PIL.Image:
        """Return the region in white on black."""
        return PIL.fromarray(self.to_numpy() * np.uint8(255))

    def _repr_png_(self) -> bytes:
        return pixels.notebook_png(self.to_pil())

    @property
    def area(self) -> int:
        """The number of pixels inside."""
        return int(np.count_nonzero(self.to_numpy()))

    def iou(self, other: "Mask") -> float:
        """Return the pixels in both masks over those in either, or 0 if both are empty."""
        if (self.height, self.width) != (other.height, other.width):
            raise UserError(f"cannot compare {self} with {other}: their sizes differ.")
        ours, theirs = self.to_numpy(), other.to_numpy()
        return int((ours & theirs).sum()) / max(int((ours | theirs).sum()), 1)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mask) and np.array_equal(self.to_numpy(), other.to_numpy())

    def __hash__(self) -> int:
        return hash((self.height, self.width, self.area))

    def __repr__(self) -> str:
        if self._form == POLYGONS:
            return f"Mask(height={self.height}, width={self.width}, polygons={len(self._parts)})"
        return f"Mask(height={self.height}, width={self.width}, runs={len(self._parts[0])})"


def _non_negative_integers(values: ArrayLike) -> np.ndarray | None:
    """Return a flat list of whole numbers, 3 or 3.0 alike, as int64. Anything else gives None."""
    try:
        numbers = np.asarray(values, np.float64)
    except (TypeError, ValueError, OverflowError):
        return None
    # From 2**53 on, a float64 may have lost an integer's last digits.
    valid = (numbers >= 0) & (numbers < 2**53) & (numbers == numbers.round())
    return numbers.astype(np.int64) if numbers.ndim == 1 and valid.all() else None
