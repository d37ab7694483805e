"""Functions of boxes.

Called from Python, they are expressions that the JVM evaluates, so they also work in `transform`,
`filter` and joins. SQL text cannot unwrap a UDT, so there kernels run the same formulas on NumPy.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.functions._kernels import (
    ColumnOrName,
    Kernel,
    argument_structs,
    as_column,
    batch_kernel,
)
from ndspark.spark_ext.numeric import boxes as box_math
from ndspark.spark_ext.types.geometry import CORNERS, Box2d, Box2dType, structs_to_matrix

# This turns a box's four numbers into xmin, ymin, xmax and ymax, for columns and arrays alike.
ToCorners = Callable[[Any, Any, Any, Any], tuple[Any, Any, Any, Any]]
_EXPECTED_FOUR = "a box takes four numbers, or one array of four"


def box2d(*coordinates: ColumnOrName | float) -> Column:
    """Make a box from xmin, ymin, xmax and ymax: four columns, or one array."""
    return _native_box(_from_corners, coordinates).alias("box2d")


def box2d_from_center(*coordinates: ColumnOrName | float) -> Column:
    """Make a box from the x and y of its centre, its width and its height."""
    return _native_box(_from_center, coordinates).alias("box2d")


def box2d_from_top_left(*coordinates: ColumnOrName | float) -> Column:
    """Make a box from xmin, ymin, width and height, as in COCO's `bbox`."""
    return _native_box(_from_top_left, coordinates).alias("box2d")


def area(box: ColumnOrName) -> Column:
    """Return a box's area."""
    return box_math.area_of_corners(_corner_columns(box)).alias("area")


def iou(first: ColumnOrName | Box2d, second: ColumnOrName | Box2d) -> Column:
    """Return the area of two boxes' intersection over that of their union. Empty boxes give 0."""
    intersection, union = box_math.intersection_and_union(
        _corner_columns(first), _corner_columns(second), F.least, F.greatest
    )
    return F.when(union == 0, 0.0).otherwise(intersection / union).alias("iou")


def _from_corners(xmin: Any, ymin: Any, xmax: Any, ymax: Any) -> tuple[Any, Any, Any, Any]:
    return xmin, ymin, xmax, ymax


def _from_center(x: Any, y: Any, width: Any, height: Any) -> tuple[Any, Any, Any, Any]:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _from_top_left(x: Any, y: Any, width: Any, height: Any) -> tuple[Any, Any, Any, Any]:
    return x, y, x + width, y + height


def _corner_columns(box: ColumnOrName | Box2d) -> list[Column]:
    if isinstance(box, Box2d):
        return [F.lit(corner) for corner in box]
    return [F.unwrap_udt(box)[corner] for corner in CORNERS]


def _native_box(to_corners: ToCorners, coordinates: tuple[Any, ...]) -> Column:
    """Return an expression that makes a `Box2d`, or null if a number is null, with no Python."""
    numbers = [number.cast("double") for number in _four_columns(coordinates)]
    corners = to_corners(*numbers)
    struct = F.struct(*(corner.alias(name) for name, corner in zip(CORNERS, corners, strict=True)))

    xmin, ymin, xmax, ymax = corners
    width = xmax - xmin
    height = ymax - ymin
    # Spark orders NaN above infinity, so the last comparison refuses both.
    is_valid = (width >= 0) & (height >= 0) & (width + height < float("inf"))
    message = F.concat(struct.cast("string"), F.lit(" is no box: its size is negative or NaN."))
    checked = F.when(is_valid, struct).otherwise(F.raise_error(message))
    nullable = F.when((width + height).isNotNull(), checked)

    # Spark has no cast to a UDT, but its JSON parser fills one, and doubles survive that exactly.
    text = F.to_json(F.struct(nullable.alias("box")))
    return F.from_json(text, T.StructType().add("box", Box2dType()))["box"]


def _four_columns(coordinates: tuple[Any, ...]) -> list[Column]:
    """Return a box's numbers, given as four arguments or as one array of four."""
    columns = [as_column(value) for value in coordinates]
    if len(columns) == 4:
        return columns
    if len(columns) != 1:
        raise UserError(f"{_EXPECTED_FOUR}, not {len(columns)} arguments.")
    (array,) = columns
    checked = F.when(F.array_size(array) != 4, F.raise_error(_EXPECTED_FOUR)).otherwise(array)
    return [checked[index] for index in range(4)]


def _box_kernel(name: str, to_corners: ToCorners) -> Kernel:
    """Return the kernel that does in SQL what `_native_box` does in Python."""

    def run(*arguments: pa.Array) -> pa.Array:
        columns = _four_arrays(arguments)
        is_null = _any_null(*columns)
        numbers = [column.cast(pa.float64()).to_numpy(zero_copy_only=False) for column in columns]
        corners = np.stack(to_corners(*numbers))  # (4, rows)
        is_valid = np.isfinite(corners).all(axis=0) & (corners[:2] <= corners[2:]).all(axis=0)
        invalid_boxes = corners.T[~is_valid & ~is_null]
        if len(invalid_boxes):
            Box2d(*invalid_boxes[0])  # This raises an error that says what is wrong with the box.
        return pa.StructArray.from_arrays(list(corners), CORNERS, mask=pa.array(is_null))

    return Kernel(run, Box2dType(), name)


def _four_arrays(arguments: tuple[pa.Array, ...]) -> list[pa.Array]:
    """Return a box's numbers, given to a kernel as four arguments or as one list of four."""
    if len(arguments) == 4:
        return list(arguments)
    if len(arguments) != 1 or not pa.types.is_list(arguments[0].type):
        types = ", ".join(str(argument.type) for argument in arguments)
        raise UserError(f"{_EXPECTED_FOUR}, not {types}.")
    (lists,) = arguments
    lengths = pc.list_value_length(lists).drop_null().unique().to_pylist()
    if any(length != 4 for length in lengths):
        raise UserError(f"{_EXPECTED_FOUR}, and an array has another length.")
    return [pc.list_element(lists, index) for index in range(4)]


_sql_box2d = _box_kernel("box2d", _from_corners)
_sql_from_center = _box_kernel("box2d_from_center", _from_center)
_sql_from_top_left = _box_kernel("box2d_from_top_left", _from_top_left)


@batch_kernel("area", T.DoubleType())
def _sql_area(boxes: pa.Array) -> pa.Array:
    return pa.array(box_math.areas(_corner_matrix(boxes)), mask=_any_null(boxes))


@batch_kernel("iou", T.DoubleType())
def _sql_iou(first: pa.Array, second: pa.Array) -> pa.Array:
    first_boxes, second_boxes = _corner_matrix(first), _corner_matrix(second)
    ious = box_math.iou(first_boxes, second_boxes)
    # A plain struct may hold a NaN, which `Box2d` refuses. Spark's own arithmetic passes it on.
    ious[np.isnan(first_boxes + second_boxes).any(axis=1)] = np.nan
    return pa.array(ious, mask=_any_null(first, second))


def _corner_matrix(boxes: pa.Array) -> np.ndarray:
    """Return a column of boxes as (rows, 4), with NaN for a null."""
    return structs_to_matrix(argument_structs(boxes, Box2dType())).astype(np.float64)


def _any_null(*columns: pa.Array) -> np.ndarray:
    return np.any([column.is_null().to_numpy(zero_copy_only=False) for column in columns], axis=0)
