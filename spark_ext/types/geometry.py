"""Points and boxes. They are stored as doubles, and reach a model as float32."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import types as T

from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.kinds import BuiltinType, ToNumpy
from ndspark.spark_ext.numeric.boxes import intersection_and_union

CORNERS = ("xmin", "ymin", "xmax", "ymax")
_BOX3D_FIELDS = ("length", "width", "height", "heading")  # These follow its centre.


def _double_fields(*names: str) -> list[T.StructField]:
    return [T.StructField(name, T.DoubleType()) for name in names]


def structs_to_matrix(structs: pa.StructArray) -> np.ndarray:
    """Return structs of numbers as a matrix with a row for each. Nested structs are flattened."""
    columns = []
    for child in structs.flatten():
        if isinstance(child, pa.StructArray):
            columns.append(structs_to_matrix(child))
        else:
            columns.append(child.to_numpy(zero_copy_only=False))
    return np.column_stack(columns)


class _CoordinatesType(BuiltinType):
    """A type whose fields are all doubles, so that a batch of it is one float32 matrix."""

    def batch_to_numpy(self, structs: pa.StructArray) -> np.ndarray:
        return structs_to_matrix(self.conformed(structs)).astype(np.float32)


class PointType(_CoordinatesType):
    """The type of a column of `Point`."""

    kind = "point"

    @classmethod
    def sqlType(cls) -> T.StructType:
        return T.StructType(_double_fields("x", "y", "z"))

    def serialize(self, obj: "Point") -> tuple[float, ...]:
        return obj.x, obj.y, obj.z

    def deserialize(self, datum: Any) -> "Point":
        return Point(*datum)


class Box2dType(_CoordinatesType):
    """The type of a column of `Box2d`."""

    kind = "box2d"

    @classmethod
    def sqlType(cls) -> T.StructType:
        return T.StructType(_double_fields(*CORNERS))

    def serialize(self, obj: "Box2d") -> tuple[float, ...]:
        return obj.xmin, obj.ymin, obj.xmax, obj.ymax

    def deserialize(self, datum: Any) -> "Box2d":
        return Box2d(*datum)


class Box3dType(_CoordinatesType):
    """The type of a column of `Box3d`."""

    kind = "box3d"

    @classmethod
    def sqlType(cls) -> T.StructType:
        return T.StructType(
            [T.StructField("center", PointType.sqlType()), *_double_fields(*_BOX3D_FIELDS)]
        )

    def serialize(self, obj: "Box3d") -> tuple[Any, ...]:
        return PointType().serialize(obj.center), obj.length, obj.width, obj.height, obj.heading

    def deserialize(self, datum: Any) -> "Box3d":
        center, *numbers = datum
        return Box3d(Point(*center), *numbers)


def _convert_fields_to_float(value: object, names: tuple[str, ...]) -> None:
    """Make the named fields of a frozen dataclass Python floats, or refuse one that is not finite.

    In a double field, Spark turns an int or a NumPy scalar into an error or a null.
    """
    for name in names:
        field = getattr(value, name)
        try:
            number = float(field)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            raise UserError(f"a {type(value).__name__}'s {name} is {field!r}, expected a number.")
        object.__setattr__(value, name, number)


@dataclass(frozen=True)
class Point(ToNumpy):
    """A point in space. Its tensor is `[x, y, z]`."""

    __UDT__ = PointType()

    x: float
    y: float
    z: float = 0.0

    def __post_init__(self) -> None:
        _convert_fields_to_float(self, ("x", "y", "z"))

    def to_numpy(self) -> np.ndarray:
        return np.array([self.x, self.y, self.z], np.float32)


@dataclass(frozen=True)
class Box2d(ToNumpy):
    """An upright rectangle, with y growing downward. Its tensor is `[xmin, ymin, xmax, ymax]`."""

    __UDT__ = Box2dType()

    xmin: float
    ymin: float
    xmax: float
    ymax: float

    def __post_init__(self) -> None:
        _convert_fields_to_float(self, CORNERS)
        if self.xmin > self.xmax or self.ymin > self.ymax:
            raise UserError(
                f"{self} has a negative size: expected xmin <= xmax and ymin <= ymax. "
                "For x, y, width and height, build it from the top left."
            )

    @classmethod
    def from_center(cls, x: float, y: float, width: float, height: float) -> "Box2d":
        return cls(x - width / 2, y - height / 2, x + width / 2, y + height / 2)

    @classmethod
    def from_top_left(cls, x: float, y: float, width: float, height: float) -> "Box2d":
        """Build a box from the four numbers of COCO's `bbox`."""
        return cls(x, y, x + width, y + height)

    @property
    def width(self) -> float:
        return self.xmax - self.xmin

    @property
    def height(self) -> float:
        return self.ymax - self.ymin

    @property
    def area(self) -> float:
        return self.width * self.height

    @property
    def _corners(self) -> tuple[float, float, float, float]:
        return self.xmin, self.ymin, self.xmax, self.ymax

    def iou(self, other: "Box2d") -> float:
        """Return the area of the intersection over that of the union, or 0 if both are empty."""
        intersection, union = intersection_and_union(self._corners, other._corners, min, max)
        return intersection / union if intersection else 0.0

    def scale(self, x: float, y: float | None = None) -> "Box2d":
        """Return the box where it lies once its image is `x` times as wide and `y` as high."""
        y = x if y is None else y
        if x <= 0 or y <= 0:
            raise UserError(f"cannot scale a box by {x} × {y}: expected positive factors.")
        return Box2d(self.xmin * x, self.ymin * y, self.xmax * x, self.ymax * y)

    def __iter__(self) -> Iterator[float]:
        return iter(self._corners)

    def to_numpy(self) -> np.ndarray:
        return np.array(tuple(self), np.float32)


@dataclass(frozen=True)
class Box3d(ToNumpy):
    """A cuboid, turned by `heading` radians about the z axis.

    Its tensor is `[x, y, z, length, width, height, heading]`.
    """

    __UDT__ = Box3dType()

    center: Point
    length: float
    width: float
    height: float
    heading: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.center, Point):
            raise UserError(f"a Box3d's center is {self.center!r}, expected a Point.")
        _convert_fields_to_float(self, _BOX3D_FIELDS)
        if min(self.length, self.width, self.height) < 0:
            raise UserError(f"{self} has a negative size.")

    def to_numpy(self) -> np.ndarray:
        numbers = [getattr(self, name) for name in _BOX3D_FIELDS]
        return np.array([*self.center.to_numpy(), *numbers], np.float32)
