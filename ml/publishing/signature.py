"""Describe a model to MLflow: the raw columns that it takes, its new columns, and its options."""

from typing import Any

import numpy as np
import onnx
from pyspark.sql import types as T

from ndspark.ml.answering.choosing import ERROR_COLUMN
from ndspark.ml.answering.new_columns import NewColumns
from ndspark.ml.answering.outline import ModelOutline
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.graph.model.binding import Port
from ndspark.ml.hub.mlflow_origin import import_mlflow
from ndspark.spark_ext import NDArrayType
from ndspark.spark_ext.errors import UserError

TEXT_PAIR = "text_pair"

# MLflow widens a value to its column's type, and never narrows one. So inputs have the widest.
_INPUT_TYPES = {"b": "boolean", "i": "long", "u": "long", "f": "double", "O": "string"}
_SPARK_TYPES = {"byte": "integer", "short": "integer"}  # MLflow has Spark's names for the others.


def describe(outline: onnx.ModelProto) -> Any:
    """Return the model's `ModelSignature`, or refuse a model that none can describe."""
    mlflow = import_mlflow()
    types = mlflow.types
    model = ModelOutline(outline)
    new_columns = _plan(model)
    feeder = new_columns.plan.feeder
    inputs = [types.ColSpec(_input_type(port), port.name) for port in feeder.routing.exposed_inputs]
    # A card does not say whether a classifier was trained on texts or on pairs.
    scores_whole_rows = feeder.task.class_axis is not None and feeder.task.output_rank == 2
    if feeder.routing.text and scores_whole_rows:
        inputs.append(types.ColSpec("string", TEXT_PAIR, required=False))
    outputs = [types.ColSpec(kind, name) for name, kind in _output_types(new_columns).items()]
    if ERROR_COLUMN in (spec.name.lower() for spec in outputs):
        raise UserError(
            f"an MLflow model gives the column {ERROR_COLUMN!r}, and this model has an output so "
            "named. Rename it with ndspark.ml.graph.rename."
        )
    outputs.append(types.ColSpec("string", ERROR_COLUMN))
    params = types.ParamSchema(_params(model, new_columns))
    return mlflow.models.ModelSignature(types.Schema(inputs), types.Schema(outputs), params)


def _plan(model: ModelOutline, **options: Any) -> NewColumns:
    """Return the columns that `nd.load` would compute with these options."""
    chosen = ScoringOptions(**options)
    feeder, _ = model.make_argument_feeder(chosen)
    return NewColumns.choose(model, feeder, None, [], chosen)


def _params(model: ModelOutline, new_columns: NewColumns) -> list[Any]:
    """Return those options of `predict` that apply to this model, and keep its columns' types."""
    spec = import_mlflow().types.ParamSpec

    def takes(**options: Any) -> bool:
        try:
            return _output_types(_plan(model, **options)) == _output_types(new_columns)
        except UserError:
            return False

    defaults = ScoringOptions()
    params = [spec("errors", "string", defaults.errors)]
    if takes(threshold=0.25):
        params.append(spec("threshold", "double", defaults.threshold))
    if model.card and model.card.text and takes(prefix="a prefix"):
        params.append(spec("prefix", "string", model.card.text.prompt))
    if takes(long_texts="mean"):
        params.append(spec("long_texts", "string", defaults.long_texts))
    if takes(candidate_labels=("one", "another")):
        params += [spec("candidate_labels", "string", [], (-1,)), spec("template", "string", "")]
    return params


def _input_type(port: Port) -> Any:
    """Return the type of an input's cells. A photo is its file's bytes."""
    if port.dtype is None or port.dtype.kind not in _INPUT_TYPES or not port.shape:
        raise _no_signature(f"its input {port.name!r} is {port}")
    cell = port.shape[1:]
    if port.dtype == np.uint8 and cell[2:] == (3,) and not isinstance(cell[0], int):
        return "binary"
    is_one_value = all(size == 1 for size in cell)
    return _nested(_INPUT_TYPES[port.dtype.kind], 0 if is_one_value else len(cell))


def _output_types(new_columns: NewColumns) -> dict[str, Any]:
    """Return the type of each new column. The answers come first.

    `spark_udf` with a `result_type` such as "string" takes the first column that fits.
    """
    columns = {}
    for field in sorted(new_columns.schema(), key=lambda f: f.name not in new_columns.answers):
        if not isinstance(field.dataType, NDArrayType):
            columns[field.name] = _from_spark(field.dataType)
            continue
        output = new_columns.plan.feeder.results[field.name]
        dtype = output.port.dtype
        if output.rank is None or dtype is None or dtype.kind not in "biuf":
            raise _no_signature(f"its output {field.name!r} is {output.port}")
        element = "float" if dtype in (np.float16, np.float32) else _INPUT_TYPES[dtype.kind]
        columns[field.name] = _nested(element, output.rank - output.has_rows)
    return columns


def _from_spark(data_type: T.DataType) -> Any:
    schema = import_mlflow().types.schema
    if isinstance(data_type, T.UserDefinedType):
        return _from_spark(data_type.sqlType())
    if isinstance(data_type, T.ArrayType):
        return schema.Array(_from_spark(data_type.elementType))
    if isinstance(data_type, T.MapType):
        return schema.Map(_from_spark(data_type.valueType))
    if isinstance(data_type, T.StructType):
        return schema.Object([schema.Property(f.name, _from_spark(f.dataType)) for f in data_type])
    return _SPARK_TYPES.get(data_type.typeName(), data_type.typeName())


def _nested(element: Any, depth: int) -> Any:
    for _ in range(depth):
        element = import_mlflow().types.schema.Array(element)
    return element


def _no_signature(cause: str) -> UserError:
    return UserError(
        f"{cause}, but an MLflow signature needs numbers or texts, with a known number of axes. "
        "Declare that in the graph, or use the format onnx."
    )
