"""Choose the Spark type for a model's output, and encode the output's rows as that type."""

import numpy as np
import pyarrow as pa
from onnx import TensorProto
from pyspark.sql import types as T

from ndspark.ml.feeding.plan import RowPlan
from ndspark.ml.graph.running.axes import Output
from ndspark.ml.graph.running.rows import Rows
from ndspark.spark_ext import NDArrayType, cells
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.versions import to_arrow_type

# Spark has no unsigned integers or half floats, so those take the next larger type.
_SCALAR_TYPES = {
    "bool": T.BooleanType(),
    "object": T.StringType(),
    "int8": T.ByteType(),
    "uint8": T.ShortType(),
    "int16": T.ShortType(),
    "uint16": T.IntegerType(),
    "int32": T.IntegerType(),
    "uint32": T.LongType(),
    "int64": T.LongType(),
    "float16": T.FloatType(),
    "float32": T.FloatType(),
    "float64": T.DoubleType(),
}


def column_type(plan: RowPlan, output: Output) -> T.DataType:
    """Return the type of an output's column.

    One number for each row is a plain column. Strings are a plain column or nested Spark arrays,
    a map is a Spark map, and any other tensor is an ndarray.
    """
    port = output.port
    if onnx_key_type := plan.feeder.map_key_types.get(port.name):
        key_type = T.StringType() if onnx_key_type == TensorProto.STRING else T.LongType()
        return T.MapType(key_type, T.FloatType())

    dtype = "" if port.dtype is None else port.dtype.name
    if dtype in _SCALAR_TYPES and output.rank is not None:
        has_batch_axis = plan.stacked and output.has_rows
        row_rank = output.rank - 1 if has_batch_axis else output.rank
        if row_rank == 0 or dtype == "object":
            data_type: T.DataType = _SCALAR_TYPES[dtype]
            for _ in range(row_rank):
                data_type = T.ArrayType(data_type)
            return data_type
    if dtype not in cells.DTYPES:
        raise UserError(
            f"the output {port.name!r} is {port}, which a column cannot hold. "
            "Choose the others, with --output or outputs=."
        )
    return NDArrayType()


def to_arrow(rows: Rows, data_type: T.DataType) -> pa.Array:
    """Encode an output's rows as the type that `column_type` chose."""
    if isinstance(data_type, NDArrayType):
        return cells.from_numpy(rows)
    arrow_type = to_arrow_type(data_type)
    if isinstance(data_type, T.ArrayType | T.StringType):
        return pa.array([np.asarray(row).tolist() for row in rows], arrow_type)
    if isinstance(data_type, T.MapType):
        return pa.array(list(rows), arrow_type)
    values = np.asarray(rows)
    if values.ndim != 1:
        raise UserError(
            f"an output should be one number for each row, but one row's is {values.shape[1:]}. "
            "Give the input cells of one rank."
        )
    return pa.array(values).cast(arrow_type)
