"""Scan a table's labels before the models run, so that a mismatch is refused early."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.ml.answering.decoding import decode
from ndspark.ml.evaluation import lost_names
from ndspark.ml.evaluation.labels import declared_names, is_annotations
from ndspark.ml.metrics.reading.label_names import LabelNames, UnpairedNames
from ndspark.ml.scoring.peeking import first_row, first_rows
from ndspark.spark_ext import ImageType, convert
from ndspark.spark_ext.errors import UserError

NO_ROWS_MESSAGE = "there are no rows to evaluate, or each has a null input or label."
_MAX_CLASSES = 100_000  # So many are checked ahead. Any others are checked as their rows come.
_SAMPLED_LABELS = 10_000


@dataclass(frozen=True)
class DistinctLabels:
    """The classes that a table's labels have."""

    values: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The distinct labels, in order."""

    stored: LabelNames = field(default_factory=dict)
    """The name that the table stores for each class number, if it has names."""


def distinct_labels(df: DataFrame, label: str) -> DistinctLabels:
    """Return the distinct labels of a column of scalars or annotations, and any names for them.

    A column may declare the names itself. Ingest stores a class's name in `category`, beside its
    number in `label`.
    """
    declared = _column_names(df, label)
    of_annotations = is_annotations(df.schema[label].dataType)
    if of_annotations:
        df = _one_row_per_annotation(df, label)
        label = "label"
    elif not isinstance(df.schema[label].dataType, T.NumericType | T.StringType | T.BooleanType):
        return DistinctLabels(stored=declared)
    has_category = not declared and _has_category(df, label)
    columns = [convert.column(label)]
    if has_category:
        columns.append(F.col("category"))
    labelled = df.select(*columns).where(convert.column(label).isNotNull())
    rows = labelled.distinct().limit(_MAX_CLASSES).collect()
    values = np.array(sorted({row[0] for row in rows}), _numpy_type(df.schema[label].dataType))
    if not has_category:
        return DistinctLabels(values, declared)

    named = [row for row in rows if row.category is not None]
    names = {row[0]: row.category for row in named}
    if of_annotations:  # A COCO file may leave an id unnamed, or give one name to several.
        names_the_labels = len(names) == len(named)
    else:
        names_the_labels = len(rows) == len(values) == len(set(names.values()))
    return DistinctLabels(values, names if names_the_labels else UnpairedNames(map(tuple, named)))


def stored_names(df: DataFrame, label: str) -> LabelNames:
    """Return the name of each class number. The rows are read only if the names are among them."""
    if declared := _column_names(df, label):
        return declared
    if is_annotations(df.schema[label].dataType) or _has_category(df, label):
        return distinct_labels(df, label).stored
    return {}


def _column_names(df: DataFrame, label: str) -> LabelNames:
    """Return the names that the column declares, or that it declared in its files."""
    declared = declared_names(df.schema[label])
    return declared if declared or _has_category(df, label) else lost_names.recover(df, label)


def _has_category(df: DataFrame, label: str) -> bool:
    return (
        label == "label"
        and isinstance(df.schema[label].dataType, T.IntegralType)
        and dict(df.dtypes).get("category") == "string"
    )


def _one_row_per_annotation(df: DataFrame, label: str) -> DataFrame:
    label_type: Any = df.schema[label].dataType
    names = [name for name in ("label", "category") if name in label_type.elementType.names]
    zipped = F.arrays_zip(*(convert.column(label)[name].alias(name) for name in names))
    return df.select(F.inline(zipped).alias(*names))


def _numpy_type(label_type: T.DataType) -> type | None:
    """Return the dtype for a column's values, or None where NumPy infers the right one."""
    if isinstance(label_type, T.DecimalType):
        return float
    return object if isinstance(label_type, T.StringType) else None


def first_list_labels(df: DataFrame, label: str) -> list[np.ndarray]:
    """Return the first rows' labels if they are lists or arrays, and otherwise nothing."""
    label_type = df.schema[label].dataType
    if isinstance(label_type, T.AtomicType | ImageType) or is_annotations(label_type):
        return []
    cells, _ = decode(*first_rows(df, [label], _SAMPLED_LABELS))
    return [np.asarray(cell) for cell in cells[label]]


def example_label(df: DataFrame, label: str) -> np.ndarray:
    """Return a label of the column's dtype and shape, to trace a loss with."""
    label_type = df.schema[label].dataType
    if isinstance(label_type, T.NumericType):
        return np.zeros((), np.int64 if isinstance(label_type, T.IntegralType) else np.float64)
    row = first_row(df, [label])
    if row is None:
        raise UserError(NO_ROWS_MESSAGE)
    return np.asarray(row[label])
