"""A model's outputs as new columns of a DataFrame."""

import hashlib
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from onnx import TensorProto
from pyspark.sql import Column, DataFrame
from pyspark.sql import types as T

from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.feeding.plan import RowPlan
from ndspark.ml.graph.running.axes import Output
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.scoring.chunks import Types, feed
from ndspark.ml.scoring.options import ScoringOptions
from ndspark.ml.scoring.scored import Scored
from ndspark.ml.scoring.scorer import Model, Scorer
from ndspark.spark_ext import NDArrayType, cells
from ndspark.spark_ext.errors import UserError, unknown
from ndspark.spark_ext.versions import arrow_udf, to_arrow_type

PROVENANCE = "ndspark.prediction"  # the key in an output column's metadata
ERROR = "error"  # the column of reasons
CUT = "cut"  # an output that a text model has if it is asked for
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


@dataclass(frozen=True)
class Prediction:
    """A plan, and the new column for each of its outputs. It needs no Spark yet."""

    plan: RowPlan
    names: Mapping[str, str]
    errors: str
    origin: Mapping[str, Any]  # what decides the outputs, for the columns' metadata
    counted: bool = False  # the caller reports the cut texts, so tasks need not

    @classmethod
    def of(
        cls,
        model: Model,
        feeder: Feeder,
        outputs: Outputs,
        existing: Sequence[str],
        options: ScoringOptions,
    ) -> "Prediction":
        """No new column may replace one of `existing`."""
        errors = options.errors
        if errors == "null" and ERROR in map(str.lower, existing):
            raise UserError(
                f"there is already a column {ERROR!r}, where the reasons would go. "
                "Rename it, or leave it out with --columns."
            )
        names = _output_columns(feeder, outputs, [*existing, *[ERROR] * (errors == "null")])
        plan = model.make_plan(feeder, [name for name in names if name in feeder.results], options)
        origin = {"format": 1, "model_sha256": model.sha256}
        if feeder.pre:
            origin["pre_sha256"] = hashlib.sha256(feeder.pre.graph).hexdigest()
        return cls(plan, names, errors, origin)

    def schema(self) -> T.StructType:
        """Return the new columns."""
        schema, results = T.StructType(), self.plan.feeder.results
        for name, column in self.names.items():
            own = _column_type(self.plan, results[name]) if name in results else T.BooleanType()
            schema.add(column, own)
        return schema.add(ERROR, T.StringType()) if self.errors == "null" else schema

    def udf(
        self, scorer: Scorer, types: Callable[[Sequence[pa.Array]], Types], out: T.StructType
    ) -> Callable[..., Column]:
        """Return a function of the inputs that gives `out`, or its field if it has only one.

        A struct would cost the JVM a copy of each row. `types` says what a batch's columns are.
        """
        outputs = list(self.names)

        def predict(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
            arguments = (batch if isinstance(batch, tuple) else (batch,) for batch in batches)
            if (first := next(arguments, None)) is None:
                return
            cut = 0
            for scored in scorer.stream(itertools.chain([first], arguments), types(first)):
                cut += scored.cut if scorer.plan.feeder.wiring.text else 0
                arrays = _arrays(scored, outputs, out)
                yield arrays[0] if len(out) == 1 else pa.StructArray.from_arrays(arrays, out.names)
            if cut and CUT not in outputs and not self.counted:
                warnings.warn(
                    f"{cut:,} texts of this task were cut at the model's limit.", stacklevel=1
                )

        return arrow_udf(predict, out[0].dataType if len(out) == 1 else out)

    def columns(self, df: DataFrame, scorer: Scorer, source: Mapping[str, Any]) -> list[Column]:
        """Return the new columns. `source` goes into their metadata.

        Only the inputs travel to Python. The other columns wait in the JVM.
        """
        selected, types = feed(df, scorer.columns)
        schema = self.schema()
        out = T.StructType([T.StructField(f"c{i}", f.dataType) for i, f in enumerate(schema)])
        scored = self.udf(scorer, lambda _: types, out)(*selected)
        values = [scored] if len(out) == 1 else [scored[field] for field in out.names]
        new = [
            value.alias(column, metadata={PROVENANCE: {**self.origin, **source, "output": name}})
            for value, (name, column) in zip(values, self.names.items(), strict=False)
        ]
        return [*new, values[-1].alias(ERROR)] if self.errors == "null" else new


def _output_columns(feeder: Feeder, outputs: Outputs, existing: Sequence[str]) -> dict[str, str]:
    known = [*feeder.results, *[CUT] * bool(feeder.wiring.text)]
    chosen = (
        feeder.results if outputs is None else [outputs] if isinstance(outputs, str) else outputs
    )
    names = dict(outputs) if isinstance(outputs, Mapping) else {name: name for name in chosen}
    taken = {column.lower() for column in existing}
    for name, column in names.items():
        if name not in known:
            raise unknown("model output", name, known)
        if column.lower() in taken:
            raise UserError(
                f"there is already a column {column!r}. Name another for the output, "
                f"with --output {name}=COLUMN or outputs={{{name!r}: COLUMN}}."
            )
        taken.add(column.lower())
    if not names.keys() & feeder.results:
        raise UserError(f"no output was chosen. The model has: {', '.join(feeder.results)}.")
    return names


def _column_type(plan: RowPlan, output: Output) -> T.DataType:
    """A number or a text for each row is a plain column, and any other tensor an array cell."""
    port = output.port
    rank = None if output.rank is None else output.rank - (plan.stacked and output.has_rows)
    if key := plan.feeder.maps.get(port.name):
        return T.MapType(
            T.StringType() if key == TensorProto.STRING else T.LongType(), T.FloatType()
        )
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


def _arrays(scored: Scored, outputs: Sequence[str], out: T.StructType) -> list[pa.Array]:
    """Return the chunk's new columns, with nulls for the rows that were not scored."""
    arrays = []
    for name, field in zip(outputs, out, strict=False):
        rows = scored.outputs[name] if name in scored.outputs else [f.cut for f in scored.facts]
        arrays.append(_encode(rows, field.dataType))
    if not scored.valid.all():
        places = pa.array(np.cumsum(scored.valid) - 1, mask=~scored.valid)
        arrays = [array.take(places) for array in arrays]
    if len(out) > len(outputs):
        arrays.append(pa.array(map(scored.errors.get, range(len(scored.valid))), pa.string()))
    return arrays
