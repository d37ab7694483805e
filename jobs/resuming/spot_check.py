"""Check an output by scoring its rows again, where its records do not show that it is this job's.

An output that release 0.2 or a job without `--key` began has no full record of its inputs, if it
lacks an input column or its images are named by URI. A sample is then enough only if the source is
the one that it recorded.

The record of the model is the hash of its file. But a checkpoint or a hub name is exported to other
bytes by each version of ndspark or torch, so only its results show that it is the same model.
"""

import math
import warnings
from collections.abc import Callable

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.jobs.resuming.keys import StoredRows, join_on_key
from ndspark.jobs.resuming.same_job import HOW_TO_REPLACE, other_model_error
from ndspark.ml.answering.choosing import ERROR_COLUMN
from ndspark.ml.feeding.independence import (
    QUANTISED_TOLERANCE,
    RoundingBehaviour,
    relative_difference,
)
from ndspark.ml.graph.editing.traversal import model_nodes
from ndspark.ml.hub import origins
from ndspark.ml.scoring.predictions import PredictionColumns
from ndspark.spark_ext import columns, convert
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.versions import arrow_udf

_SAMPLE_ROWS = 1000
_TYPICAL_ROWS = 16  # An output's usual size is taken from this many rows.
_TOLERANCE = 1e-3  # This relative difference allows for another CPU or onnxruntime.
_RANDOM_OPERATORS = ("Random", "Multinomial", "Bernoulli")


def tolerance_of(model: onnx.ModelProto, provider: str | None) -> float:
    """Return the relative difference that two runs of a model on one row may have."""
    if any(node.op_type.startswith(_RANDOM_OPERATORS) for node in model_nodes(model)):
        return math.inf
    is_on_cpu = provider in (None, "CPUExecutionProvider")
    return (
        _TOLERANCE if is_on_cpu and not RoundingBehaviour.of(model).rounds else QUANTISED_TOLERANCE
    )


def can_recognise(model: str, new_columns: PredictionColumns, tolerance: float) -> bool:
    """Say whether scoring rows again can show that a new export is of the output's model.

    That needs a source that the job exports, and raw outputs that vary only by rounding.
    """
    is_exact = tolerance <= _TOLERANCE
    return origins.find(model) is not None and is_exact and bool(_raw_columns(new_columns))


def _raw_columns(new_columns: PredictionColumns) -> list[str]:
    """Return the columns that hold the model's own outputs."""
    results = new_columns.plan.feeder.results
    return [column for name, column in new_columns.column_names.items() if name in results]


def check_results(
    df: DataFrame,
    key: str,
    stored: StoredRows,
    shared_count: int,
    *,
    score: Callable[[DataFrame], DataFrame],
    new_columns: PredictionColumns,
    tolerance: float,
    has_other_model: bool,
) -> None:
    """Refuse an output if the keys that it shares with `df` now get other results."""
    stride = 1
    knows_cells = stored.has_same_source or not stored.record.misses_cells
    if knows_cells and not stored.record.misses_files:
        stride = math.ceil(shared_count / _SAMPLE_ROWS)
    elif shared_count > _SAMPLE_ROWS:
        warnings.warn(
            f"{stored.uri} has no full record of its inputs, so {shared_count:,} of its rows are "
            "scored again to check them. Start it again with --overwrite to spare later runs that.",
            stacklevel=1,
        )
    # The count is hashed too, so that a growing output has other keys checked by each run.
    is_sampled = F.pmod(F.xxhash64(convert.column(key), F.lit(shared_count)), F.lit(stride)) == 0
    # Rounding can change an answer that is a near tie, so outputs are compared if there are any.
    names = _raw_columns(new_columns) or list(new_columns.column_names.values())

    def results(rows: DataFrame, alias: str) -> DataFrame:
        if new_columns.has_error_column:
            rows = rows.where(convert.column(ERROR_COLUMN).isNull())
        values = F.struct(*map(convert.column, names))
        return rows.select(convert.column(key).alias("key"), values.alias(alias))

    sample = stored.df.where(is_sampled)
    if not stored.record.misses_cells:  # A row that had a null input may rightly have one now.
        sample = sample.where(stored.has_result)
    sampled_keys = sample.select(convert.column(key))
    scored = score(join_on_key(df.where(is_sampled), sampled_keys, key, "left_semi"))
    pairs = results(convert.to_structs(scored), "now").join(results(sample, "before"), "key")
    differs = F.lit(False)
    for name in names:
        compare = _comparing_udf(stored.df.schema[name].dataType, tolerance)
        differs |= compare(F.col("now")[name], F.col("before")[name])
    totals = pairs.agg(F.count("*"), F.count_if(differs), F.min(F.when(differs, F.col("key"))))
    checked, changed, first = totals.collect()[0]
    if has_other_model and (changed or not checked):
        raise other_model_error(stored.uri)
    if changed:
        raise UserError(
            f"{stored.uri} holds results for other inputs: of {checked:,} keys that were scored "
            f"again, {changed:,} gave other results, such as {key} = {first!r}. {HOW_TO_REPLACE}"
        )


def _comparing_udf(data_type: T.DataType, tolerance: float) -> Callable[..., Column]:
    """Return a UDF that says whether two values of a column differ by more than `tolerance`."""

    def differ(first: pa.Array, second: pa.Array) -> pa.Array:
        return pa.array(_differences(first, second, data_type) > tolerance)

    return arrow_udf(differ, T.BooleanType())


def _differences(now: pa.Array, before: pa.Array, data_type: T.DataType) -> np.ndarray:
    """Return each row's relative difference. For a list, it is that of the most changed field."""
    item_type = data_type.elementType if isinstance(data_type, T.ArrayType) else None
    if not isinstance(item_type, T.StructType):
        return _value_differences(now, before, data_type)
    lengths, old_lengths = (pc.list_value_length(side).fill_null(-1) for side in (now, before))
    is_comparable = pc.equal(lengths, old_lengths)
    now, before = now.filter(is_comparable), before.filter(is_comparable)
    row_of_item = np.flatnonzero(is_comparable)[pc.list_parent_indices(now).to_numpy()]
    differences = np.where(is_comparable, 0.0, math.inf)
    for field in item_type:
        items, old_items = (side.flatten().field(field.name) for side in (now, before))
        np.maximum.at(differences, row_of_item, _differences(items, old_items, field.dataType))
    return differences


def _value_differences(now: pa.Array, before: pa.Array, data_type: T.DataType) -> np.ndarray:
    new_rows, old_rows = (columns.rows(columns.to_numpy(side, data_type)) for side in (now, before))
    typical = [row for row in old_rows if row is not None][:_TYPICAL_ROWS]
    differences = []
    for new, old in zip(new_rows, old_rows, strict=True):
        if new is None or old is None:
            differences.append(0.0 if new is old else math.inf)
        else:
            differences.append(relative_difference(new, old, typical))
    return np.array(differences)
