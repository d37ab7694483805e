"""The column of `long_texts="chunks"`, which lists each window of a text with its outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import types as T

from ndspark.ml.answering.values import ValueColumns
from ndspark.ml.feeding.batch import RowFacts
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.tasks.answers import as_lists
from ndspark.spark_ext.columns import stack

WINDOW_FIELDS = (
    T.StructField("text", T.StringType()),
    T.StructField("start", T.IntegerType()),
    T.StructField("end", T.IntegerType()),
)
"""What is said of each window before its outputs and answers."""


def list_type(value_fields: Sequence[T.StructField]) -> T.ArrayType:
    return T.ArrayType(T.StructType([*WINDOW_FIELDS, *value_fields]))


def to_arrow(
    values: ValueColumns, outputs: Mapping[str, Rows], facts: Sequence[RowFacts], data_type: Any
) -> pa.Array:
    """Return each row's list of windows. Each output has, for each row, a value for each window."""
    windows = [window for of_row in facts for window in of_row.windows]
    of_windows = {
        name: stack([value for row in rows for value in row]) for name, rows in outputs.items()
    }
    struct = data_type.elementType
    value_fields = struct.fields[len(WINDOW_FIELDS) :]
    arrays = [
        pa.array([window.text for window in windows], pa.string()),
        pa.array([window.start for window in windows], pa.int32()),
        pa.array([window.end for window in windows], pa.int32()),
        *values.arrays(of_windows, [window.facts for window in windows], value_fields),
    ]
    counts = [len(of_row.windows) for of_row in facts]
    return as_lists(pa.StructArray.from_arrays(arrays, struct.names), counts)
