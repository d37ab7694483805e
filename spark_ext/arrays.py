"""NumPy arrays as values in Spark rows.

Spark infers a value's type from its attribute `__UDT__`, which a plain ndarray cannot be given. So
an array in a row is a view of the subclass `SparkArray`. Stored data names this module's path.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from pyspark.sql import types as T

from ndspark.spark_ext import cells
from ndspark.spark_ext.kinds import BuiltinType


class NDArrayType(BuiltinType):
    """The type of a column whose cells are NumPy arrays, each of any shape and numeric dtype."""

    kind = "ndarray"

    @classmethod
    def sqlType(cls) -> T.StructType:
        return (
            T.StructType()
            .add("dtype", T.StringType())
            .add("shape", T.ArrayType(T.IntegerType()))
            .add("data", T.BinaryType())
        )

    def serialize(self, obj: ArrayLike) -> cells.Cell:
        return cells.encode(obj)

    def deserialize(self, datum: Any) -> np.ndarray:
        return cells.decode(*datum).view(SparkArray)


class SparkArray(np.ndarray):
    """An ndarray that tells Spark its type, and otherwise behaves as a plain one."""

    __UDT__ = NDArrayType()

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Let a reduction give a scalar, as it does for a plain ndarray."""
        return array[()] if return_scalar else array.view(SparkArray)

    def item(self, *index: Any) -> Any:
        """Return one element as a Python scalar, unless the caller is pandas.

        `toPandas` converts cells with `Series.apply`, which calls `item` on every 0-d result. That
        would turn a 0-d array into a scalar and lose its dtype, so pandas gets the array itself.
        """
        calling_module = sys._getframe(1).f_globals.get("__name__")
        if calling_module == "pandas.core.algorithms":
            return self
        return super().item(*index)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def view(a: ArrayLike) -> np.ndarray:
    """Return a view of `a` that Spark accepts in rows. An ndarray's data is not copied."""
    return cells.as_storable(a).view(SparkArray)


def array(obj: ArrayLike, dtype: DTypeLike | None = None, **options: Any) -> np.ndarray:
    """`numpy.array`, for an array that Spark accepts in rows."""
    return view(np.array(obj, dtype, **options))


def empty(shape: int | tuple[int, ...], dtype: DTypeLike = float, **options: Any) -> np.ndarray:
    """`numpy.empty`, for an array that Spark accepts in rows."""
    return view(np.empty(shape, dtype, **options))
