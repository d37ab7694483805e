"""Check an output that has no full record of its inputs, by scoring its rows again.

That is an output which release 0.2 or a job without `--key` began, if it lacks an input column or
its images are named by URI. A sample is enough only if the source is the one that it recorded.
"""

import math
import warnings
from collections.abc import Callable

import onnx
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.jobs.resuming.keys import StoredRows, join_on_key
from ndspark.jobs.resuming.same_job import HOW_TO_REPLACE
from ndspark.ml.answering.choosing import ERROR_COLUMN
from ndspark.ml.feeding.independence import (
    QUANTISED_TOLERANCE,
    RoundingBehaviour,
    relative_difference,
)
from ndspark.ml.graph.editing.traversal import model_nodes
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


def check_results(
    df: DataFrame,
    key: str,
    stored: StoredRows,
    shared_count: int,
    *,
    score: Callable[[DataFrame], DataFrame],
    new_columns: PredictionColumns,
    tolerance: float,
) -> None:
    """Refuse an output if the keys that it shares with `df` now get other results."""
    stride = 1
    if stored.has_same_source and not stored.record.misses_files:
        stride = math.ceil(shared_count / _SAMPLE_ROWS)
    elif shared_count > _SAMPLE_ROWS:
        warnings.warn(
            f"{stored.uri} has no full record of its inputs, so {shared_count:,} of its rows are "
            "scored again to check them. Start it again with --overwrite to spare later runs that.",
            stacklevel=1,
        )
    # The count is hashed too, so that a growing output has other keys checked by each run.
    is_sampled = F.pmod(F.xxhash64(convert.column(key), F.lit(shared_count)), F.lit(stride)) == 0
    names = list(new_columns.column_names.values())

    def results(rows: DataFrame, alias: str) -> DataFrame:
        if new_columns.has_error_column:
            rows = rows.where(convert.column(ERROR_COLUMN).isNull())
        values = F.struct(*map(convert.column, names))
        return rows.select(convert.column(key).alias("key"), values.alias(alias))

    sample = stored.df.where(is_sampled)
    sampled_keys = sample.select(convert.column(key))
    scored = score(join_on_key(df.where(is_sampled), sampled_keys, key, "left_semi"))
    pairs = results(convert.to_structs(scored), "now").join(results(sample, "before"), "key")
    differs = F.lit(False)
    for name in names:
        compare = _comparing_udf(stored.df.schema[name].dataType, tolerance)
        differs |= compare(F.col("now")[name], F.col("before")[name])
    totals = pairs.agg(F.count("*"), F.count_if(differs), F.min(F.when(differs, F.col("key"))))
    checked, changed, first = totals.collect()[0]
    if changed:
        raise UserError(
            f"{stored.uri} holds results for other inputs: of {checked:,} keys that were scored "
            f"again, {changed:,} gave other results, such as {key} = {first!r}. {HOW_TO_REPLACE}"
        )


def _comparing_udf(data_type: T.DataType, tolerance: float) -> Callable[..., Column]:
    """Return a UDF that says whether two values of an output differ by more than `tolerance`."""

    def differ(first: pa.Array, second: pa.Array) -> pa.Array:
        now, before = (columns.rows(columns.to_numpy(side, data_type)) for side in (first, second))
        typical = [row for row in before if row is not None][:_TYPICAL_ROWS]
        flags = []
        for new, old in zip(now, before, strict=True):
            if new is None or old is None:
                flags.append(new is not old)
            else:
                flags.append(relative_difference(new, old, typical) > tolerance)
        return pa.array(flags, pa.bool_())

    return arrow_udf(differ, T.BooleanType())
