"""Choose the Spark type for a model's output, and encode the output's rows as that type."""

from collections.abc import Sequence

import numpy as np
import onnx
import pyarrow as pa
from onnx import TensorProto, inliner, shape_inference
from pyspark.sql import types as T

from ndspark.ml.feeding.plan import RowPlan
from ndspark.ml.graph.model.binding import Port, model_inputs, model_outputs
from ndspark.ml.graph.running.axes import Output
from ndspark.ml.graph.running.batch_axes import batch_first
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


def unit_axes(outline: onnx.ModelProto, outputs: Sequence[Output]) -> dict[str, set[int]]:
    """Return the axes that always have size 1, of each output that may be one value for each row.

    Exports often leave an output's size unstated, and sometimes state the size of their example.
    So the shapes are inferred from the inputs, and a declared size counts only where that fails.
    """
    candidates = [output for output in outputs if _may_be_one_value(output)]
    if not candidates:
        return {}
    inferred = _infer_outputs(outline)
    input_axes = {dim for port in model_inputs(outline) for dim in port.shape or () if dim}
    axes = {}
    for output in candidates:
        unknown = (None,) * (output.rank or 0)
        name = output.port.name
        shape = batch_first(inferred[name], output.batch_axis).shape if name in inferred else None
        dims = zip(shape or unknown, output.port.shape or unknown, strict=False)
        sizes = [
            found if isinstance(found, int) or found in input_axes else declared
            for found, declared in dims
        ]
        axes[name] = {axis for axis, size in enumerate(sizes) if size == 1}
    return axes


def _may_be_one_value(output: Output) -> bool:
    sizes = [dim for dim in (output.port.shape or ())[1:] if isinstance(dim, int)]
    return bool(output.rank) and all(size == 1 for size in sizes)


def _infer_outputs(outline: onnx.ModelProto) -> dict[str, Port]:
    model = inliner.inline_local_functions(outline)  # This makes a copy.
    del model.graph.value_info[:]
    for value in model.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    try:
        inferred = shape_inference.infer_shapes(model, data_prop=True)
    except shape_inference.InferenceError:
        return {}
    return {port.name: port for port in model_outputs(inferred)}


def column_type(plan: RowPlan, output: Output, unit_axes: set[int]) -> T.DataType:
    """Return the type of an output's column. `unit_axes` are its axes that always have size 1.

    One value for each row is a plain column, whether the output is `[N]` or `[N, 1]`. Several
    strings are nested Spark arrays, a map is a Spark map, and any other tensor is an ndarray.
    """
    port = output.port
    if onnx_key_type := plan.feeder.map_key_types.get(port.name):
        key_type = T.StringType() if onnx_key_type == TensorProto.STRING else T.LongType()
        return T.MapType(key_type, T.FloatType())

    dtype = "" if port.dtype is None else port.dtype.name
    if dtype in _SCALAR_TYPES and output.rank is not None:
        has_batch_axis = plan.stacked and output.has_rows
        row_axes = range(1 if has_batch_axis else 0, output.rank)
        data_type: T.DataType = _SCALAR_TYPES[dtype]
        if unit_axes.issuperset(row_axes):
            return data_type
        if dtype == "object":
            for _ in row_axes:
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
    if isinstance(data_type, T.ArrayType):
        return pa.array([np.asarray(row).tolist() for row in rows], arrow_type)
    if isinstance(data_type, T.MapType):
        return pa.array(list(rows), arrow_type)
    return pa.array(_one_value_each(rows)).cast(arrow_type)


def _one_value_each(rows: Rows) -> np.ndarray:
    """Return the rows' values as a vector, or refuse a row that has several or none."""
    is_stacked = isinstance(rows, np.ndarray)
    for row in rows[:1] if is_stacked else rows:
        if np.size(row) != 1:
            raise UserError(
                f"an output should be one value for each row, but one row's has the shape "
                f"{np.shape(row)}. Give each row the model's input without its batch axis."
            )
    return np.ravel(rows if is_stacked else [np.ravel(row) for row in rows])
