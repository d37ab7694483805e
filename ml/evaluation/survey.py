"""Look at the labels and the slices before the long work starts. Only those columns are read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.ml.scoring.chunks import first_row
from ndspark.spark_ext import convert, kinds
from ndspark.spark_ext.errors import UserError, unknown

MOST_SLICES = 1000
NO_ROWS = "there are no rows to evaluate, or each has a null input or label."
_MOST_CLASSES = 100_000  # that are checked ahead. Any others are checked as their rows come


def is_annotations(data_type: T.DataType) -> bool:
    item = data_type.elementType if isinstance(data_type, T.ArrayType) else None
    return isinstance(item, T.StructType) and {"box", "label"} <= set(item.names)


def annotations(df: DataFrame, label: str) -> Column:
    """Return what detection needs of each annotation. Boxes stay doubles, and masks stay behind."""
    item: Any = df.schema[label].dataType.elementType  # type: ignore[attr-defined]
    kind = item["box"].dataType
    if kinds.kind_of(kind) != "box2d":
        raise UserError(f"the boxes in {label!r} are {kinds.describe(kind)}, expected box2d.")

    def plain(annotation: Column) -> Column:
        box = convert.unwrap(annotation["box"], kind)
        corners = F.array(*(box[name] for name in ("xmin", "ymin", "xmax", "ymax")))
        others = (annotation[n].alias(n) for n in ("label", "crowd", "area") if n in item.names)
        return F.struct(F.when(box.isNotNull(), corners).alias("box"), *others)

    return F.transform(convert.column(label), plain)


@dataclass(frozen=True)
class Labels:
    values: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # the distinct ones
    stored: dict[int, str] = field(default_factory=dict)  # the name of each class number


def classes(df: DataFrame, label: str) -> Labels:
    """Ingest stores a class's name as `category`, beside its number in `label`."""
    data_type: Any = df.schema[label].dataType
    if is_annotations(data_type):
        names = [name for name in ("label", "category") if name in data_type.elementType.names]
        both = F.arrays_zip(*(convert.column(label)[name].alias(name) for name in names))
        df, label = df.select(F.inline(both).alias(*names)), "label"
    elif not isinstance(data_type, T.NumericType | T.StringType | T.BooleanType):
        return Labels()
    named = label == "label" and isinstance(df.schema[label].dataType, T.IntegralType)
    named &= dict(df.dtypes).get("category") == "string"
    chosen = df.select(convert.column(label), *["category"] * named)
    rows = chosen.where(convert.column(label).isNotNull()).distinct().limit(_MOST_CLASSES).collect()
    values = sorted({row[0] for row in rows})
    stored = dict(map(tuple, rows)) if named else {}
    if not len(rows) == len(values) == len(set(stored.values()) - {None}):
        stored = {}  # that column is about something else
    kind = object if isinstance(df.schema[label].dataType, T.StringType) else None
    return Labels(np.array(values, float if "decimal" in str(data_type).lower() else kind), stored)


def example(df: DataFrame, label: str) -> np.ndarray:
    """Return a label like the column's, to trace a loss with."""
    data_type = df.schema[label].dataType
    if isinstance(data_type, T.NumericType):
        return np.zeros((), np.int64 if isinstance(data_type, T.IntegralType) else np.float64)
    if (row := first_row(df, [label])) is None:
        raise UserError(NO_ROWS)
    return np.asarray(row[label])


def check_by(schema: T.StructType, by: str) -> None:
    if by not in schema.names:
        raise unknown("column", str(by), schema.names)
    data_type = schema[by].dataType
    if not isinstance(data_type, T.AtomicType) or isinstance(data_type, T.BinaryType):
        raise UserError(
            f"column {by!r} is {kinds.describe(data_type)}, which cannot name slices. "
            "Expected text, numbers, booleans or dates."
        )


def slice_key(by: str) -> Column:
    """Return each row's slice as text, which compares alike in Spark and in Python."""
    return convert.column(by).cast("string")


def slices(df: DataFrame, by: str) -> dict[str | None, Any]:
    """Return each slice's value, as JSON can hold it, by its key. Null is a slice like another."""
    keys = df.select(slice_key(by)).distinct().limit(MOST_SLICES + 1).collect()
    if len(keys) > MOST_SLICES:
        raise UserError(
            f"column {by!r} has more than {MOST_SLICES:,} different values, too many to slice by. "
            "Choose a column of few values, or group this one's into ranges first."
        )
    order: Sequence[str | None] = sorted((row[0] for row in keys), key=lambda k: (k is None, k))
    return {key: _value(key, df.schema[by].dataType) for key in order}


def _value(key: str | None, data_type: T.DataType) -> Any:
    if key is None or not isinstance(data_type, T.NumericType | T.BooleanType):
        return key
    if isinstance(data_type, T.BooleanType):
        return key == "true"
    if isinstance(data_type, T.IntegralType):
        return int(key)
    return float(key) if np.isfinite(float(key)) else key
