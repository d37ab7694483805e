"""A model's outputs as new columns of a DataFrame."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from onnx import TensorProto
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import to_arrow_type

from ml.graph.axes import Output
from ml.graph.rows import RowPlan, Rows, takes_whole
from ml.scoring.scorer import Chunks, Model, Scorer, decode, feed, first_row
from spark_ext import NDArrayType, cells
from spark_ext.errors import UserError

PROVENANCE = "ndspark.prediction"  # the key in an output column's metadata
Outputs = Mapping[str, str] | Sequence[str] | str | None

_SCALARS = {
    "bool": T.BooleanType(),
    "object": T.StringType(),
    "int8": T.ByteType(),
    **dict.fromkeys(("uint8", "int16"), T.ShortType()),
    **dict.fromkeys(("uint16", "int32"), T.IntegerType()),
    **dict.fromkeys(("uint32", "int64"), T.LongType()),
    **dict.fromkeys(("float16", "float32"), T.FloatType()),
    "float64": T.DoubleType(),
}


def output_columns(model: Model, outputs: Outputs, existing: Sequence[str]) -> dict[str, str]:
    """Return the new column for each chosen output, none of which may replace a column."""
    chosen = (
        model.outputs if outputs is None else [outputs] if isinstance(outputs, str) else outputs
    )
    names = dict(outputs) if isinstance(outputs, Mapping) else {name: name for name in chosen}
    if not names:
        raise UserError(f"no output was chosen. The model has: {', '.join(model.outputs)}.")
    taken = {column.lower() for column in existing}
    for name, column in names.items():
        model.output(name)
        if column.lower() in taken:
            raise UserError(
                f"there is already a column {column!r}. Name another for the output, "
                f"with --output {name}=COLUMN or outputs={{{name!r}: COLUMN}}."
            )
        taken.add(column.lower())
    return names


def _column_type(model: Model, output: Output, batched: bool) -> T.DataType:
    """A number or a text for each row is a plain column, and any other tensor an array cell."""
    port = output.port
    rank = None if output.rank is None else output.rank - (batched and output.has_rows)
    entry = model.declared(port.name).sequence_type.elem_type.map_type
    if entry.key_type:  # scikit-learn's classifiers give {class: probability} for each row
        key = T.StringType() if entry.key_type == TensorProto.STRING else T.LongType()
        return T.MapType(key, T.FloatType())
    name = "" if port.dtype is None else port.dtype.name
    if name in _SCALARS and rank is not None and (rank == 0 or name == "object"):
        data_type: T.DataType = _SCALARS[name]
        for _ in range(rank):
            data_type = T.ArrayType(data_type)
        return data_type
    if name not in cells.DTYPES:
        raise UserError(
            f"the output {port.name!r} is {port}, which a column cannot hold. "
            "Choose the others, with --output or outputs=."
        )
    return NDArrayType()


def _batched(df: DataFrame, plan: RowPlan) -> bool:
    """Say whether the inputs have a batch axis. It decides a column's type only now and then.

    A vector from such a model is a number for each row, and otherwise an array for one row. Only
    in that case is a row read to find out.
    """
    doubtful = any(o.has_rows and (o.rank == 1 or o.port.dtype == object) for o in plan.outputs)
    plain = [
        p for p, name in plan.inputs.items() if isinstance(df.schema[name].dataType, T.AtomicType)
    ]
    if not doubtful or any(port.shape != () for port in plain) or df.isStreaming:
        return True
    row = first_row(df, plan.inputs.values())
    return row is None or not all(
        takes_whole(port, getattr(row[name], "shape", ())) for port, name in plan.inputs.items()
    )


def _encode(rows: Rows, data_type: T.DataType) -> pa.Array:
    if isinstance(data_type, NDArrayType):
        return cells.from_numpy(rows)
    arrow = to_arrow_type(data_type)
    if isinstance(data_type, T.ArrayType | T.StringType):
        return pa.array([np.asarray(row).tolist() for row in rows], arrow)
    if isinstance(data_type, T.MapType):
        return pa.array(list(rows), arrow)
    values = np.asarray(rows)
    if values.ndim != 1:
        raise UserError(
            f"an output should be one number for each row, but one row's is {values.shape[1:]}. "
            "Give the input cells of one rank."
        )
    return pa.array(values).cast(arrow)


def _scored(
    batches: Iterator[Any], scorer: Scorer, types: Mapping[str, T.DataType], out: T.StructType
) -> Iterator[pa.Array]:
    chunks = Chunks(scorer.plan)
    for batch in batches:
        for arrays in chunks.of(batch if isinstance(batch, tuple) else [batch]):
            decoded, valid = decode(arrays, types)
            results: list[Rows] = [[] for _ in out]
            if valid is None or valid.any():
                results = scorer(decoded)
                chunks.learn([*results, *decoded.values()])
            encoded = [_encode(rows, f.dataType) for rows, f in zip(results, out, strict=True)]
            if valid is not None:
                places = pa.array(np.cumsum(valid) - 1, mask=~valid)
                encoded = [array.take(places) for array in encoded]
            yield encoded[0] if len(out) == 1 else pa.StructArray.from_arrays(encoded, out.names)


def prediction_columns(
    df: DataFrame, model: Model, scorer: Scorer, names: Sequence[str], source: Mapping[str, Any]
) -> list[Column]:
    """Return a column for each of the scorer's outputs. `source` goes into their metadata.

    Only the inputs travel to Python. The other columns wait in the JVM.
    """
    selected, types = feed(df, scorer.plan.inputs.values())
    batched = _batched(df, scorer.plan)
    schema = T.StructType()
    for index, output in enumerate(scorer.plan.outputs):
        schema.add(f"c{index}", _column_type(model, output, batched))

    def predict(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
        return _scored(batches, scorer, types, schema)

    lone = len(schema) == 1  # then no struct is needed, which would cost the JVM a copy of each row
    result: Any = schema[0].dataType if lone else schema
    scored = F.arrow_udf(predict, result)(*selected)  # type: ignore[call-overload]
    values = [scored] if lone else [scored[field] for field in schema.names]
    facts = {"format": 1, "model_sha256": model.sha256, **source}
    return [
        value.alias(name, metadata={PROVENANCE: facts | {"output": output.port.name}})
        for value, name, output in zip(values, names, scorer.plan.outputs, strict=True)
    ]
