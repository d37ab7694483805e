"""Functions of boxes.

From Python they are native expressions, so they also work in `transform`, `filter` and joins. SQL
text cannot open a UDT, so there the same formulas run on Arrow batches.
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
    as_column,
    by_batch,
    structs_of,
)
from ndspark.spark_ext.numeric import boxes as box_math
from ndspark.spark_ext.types.geometry import CORNERS, Box2d, Box2dType, matrix

Formula = Callable[[Any, Any, Any, Any], tuple[Any, Any, Any, Any]]
_FOUR = "a box takes four numbers, or one array of four"


def box2d(*coordinates: ColumnOrName | float) -> Column:
    """Make a box from xmin, ymin, xmax and ymax: four columns, or one array."""
    return _native_box(_corners, coordinates).alias("box2d")


def box2d_from_center(*coordinates: ColumnOrName | float) -> Column:
    """Make a box from the x and y of its centre, its width and its height."""
    return _native_box(_from_center, coordinates).alias("box2d")


def box2d_from_top_left(*coordinates: ColumnOrName | float) -> Column:
    """Make a box from xmin, ymin, width and height, as in COCO's `bbox`."""
    return _native_box(_from_top_left, coordinates).alias("box2d")


def area(box: ColumnOrName) -> Column:
    """Return a box's area."""
    return box_math.area_of_corners(_opened(box)).alias("area")


def iou(first: ColumnOrName | Box2d, second: ColumnOrName | Box2d) -> Column:
    """Return the area of two boxes' intersection over that of their union. Empty boxes give 0."""
    shared, union = box_math.intersection_and_union(
        _opened(first), _opened(second), F.least, F.greatest
    )
    return F.when(union == 0, 0.0).otherwise(shared / union).alias("iou")


def _corners(xmin: Any, ymin: Any, xmax: Any, ymax: Any) -> tuple[Any, Any, Any, Any]:
    return xmin, ymin, xmax, ymax


def _from_center(x: Any, y: Any, width: Any, height: Any) -> tuple[Any, Any, Any, Any]:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _from_top_left(x: Any, y: Any, width: Any, height: Any) -> tuple[Any, Any, Any, Any]:
    return x, y, x + width, y + height


def _opened(box: ColumnOrName | Box2d) -> list[Column]:
    if isinstance(box, Box2d):
        return [F.lit(corner) for corner in box]
    return [F.unwrap_udt(box)[corner] for corner in CORNERS]


def _native_box(formula: Formula, coordinates: tuple[Any, ...]) -> Column:
    given = [as_column(value) for value in coordinates]
    if len(given) == 1:
        array = F.when(F.array_size(given[0]) != 4, F.raise_error(_FOUR)).otherwise(given[0])
        given = [array[index] for index in range(4)]
    elif len(given) != 4:
        raise UserError(f"{_FOUR}, not {len(given)} arguments.")
    xmin, ymin, xmax, ymax = corners = formula(*(value.cast("double") for value in given))
    struct = F.struct(*(value.alias(name) for name, value in zip(CORNERS, corners, strict=True)))
    width, height = xmax - xmin, ymax - ymin
    valid = (width >= 0) & (height >= 0) & (width + height < float("inf"))  # NaN sorts above it
    problem = F.concat(struct.cast("string"), F.lit(" is no box: its size is negative or NaN."))
    checked = F.when(
        (width + height).isNotNull(), F.when(valid, struct).otherwise(F.raise_error(problem))
    )
    # Spark has no cast to a UDT, but its JSON parser fills one, and doubles survive that exactly.
    text = F.to_json(F.struct(checked.alias("box")))
    return F.from_json(text, T.StructType().add("box", Box2dType()))["box"]


def _box_kernel(name: str, formula: Formula) -> Kernel:
    def run(*given: pa.Array) -> pa.Array:
        if len(given) == 1 and pa.types.is_list(given[0].type):
            if set(pc.list_value_length(given[0]).drop_null().unique().to_pylist()) - {4}:
                raise UserError(f"{_FOUR}, and an array has another length.")
            given = tuple(pc.list_element(given[0], index) for index in range(4))
        elif len(given) != 4:
            raise UserError(f"{_FOUR}, not {', '.join(str(value.type) for value in given)}.")
        null = _any_null(*given)
        numbers = (value.cast(pa.float64()).to_numpy(zero_copy_only=False) for value in given)
        corners = np.stack(formula(*numbers))  # (4, rows)
        valid = np.isfinite(corners).all(axis=0) & (corners[:2] <= corners[2:]).all(axis=0)
        for wrong in corners.T[~valid & ~null]:
            Box2d(*wrong)  # raises, and says what is wrong with it
        return pa.StructArray.from_arrays(list(corners), CORNERS, mask=pa.array(null))

    return Kernel(run, Box2dType(), name)


_sql_box2d = _box_kernel("box2d", _corners)
_sql_from_center = _box_kernel("box2d_from_center", _from_center)
_sql_from_top_left = _box_kernel("box2d_from_top_left", _from_top_left)


@by_batch("area", T.DoubleType())
def _sql_area(boxes: pa.Array) -> pa.Array:
    return pa.array(box_math.areas(_numbers(boxes)), mask=_any_null(boxes))


@by_batch("iou", T.DoubleType())
def _sql_iou(first: pa.Array, second: pa.Array) -> pa.Array:
    first_boxes, second_boxes = _numbers(first), _numbers(second)
    ious = box_math.iou(first_boxes, second_boxes)
    # A plain struct may hold a NaN, which `Box2d` refuses. Spark's own arithmetic passes it on.
    ious[np.isnan(first_boxes + second_boxes).any(axis=1)] = np.nan
    return pa.array(ious, mask=_any_null(first, second))


def _numbers(boxes: pa.Array) -> np.ndarray:
    return matrix(structs_of(boxes, Box2dType())).astype(np.float64)  # (rows, 4)


def _any_null(*columns: pa.Array) -> np.ndarray:
    return np.any([column.is_null().to_numpy(zero_copy_only=False) for column in columns], axis=0)
