"""Bring the column of labels to the executors' Python, and decode it there."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.ml.answering.decoding import decode
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.metrics.reading.label_names import DeclaredNames
from ndspark.ml.metrics.reading.pixels import label_array
from ndspark.ml.scoring.columns import feed
from ndspark.spark_ext import ImageType, convert, kinds
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage import class_names


def is_annotations(data_type: T.DataType) -> bool:
    """Say whether a column holds a list of objects for each photo, each with a box and a label."""
    item = data_type.elementType if isinstance(data_type, T.ArrayType) else None
    return isinstance(item, T.StructType) and {"box", "label"} <= set(item.names)


def declared_names(field: T.StructField) -> DeclaredNames:
    """Return the names that a column of classes or of annotations declares, which may be none."""
    if is_annotations(field.dataType):
        annotations: Any = field.dataType
        field = annotations.elementType["label"]
    return DeclaredNames(enumerate(class_names.of_field(field) or ()))


def select_label(df: DataFrame, label: str) -> tuple[Column, T.DataType | None]:
    """Return the column to send to Python, and the type to decode it as: None for annotations."""
    if is_annotations(df.schema[label].dataType):
        return _plain_annotations(df, label), None
    (column,), types = feed(df, [label])
    if declared_names(df.schema[label]) and isinstance(types[label], T.IntegralType):
        column = F.when(column != class_names.UNLABELLED, column)  # Such a row is then skipped.
    return column, types[label]


def _plain_annotations(df: DataFrame, label: str) -> Column:
    """Select what detection needs of each annotation: its box as doubles, and not its mask."""
    label_type: Any = df.schema[label].dataType
    item_type = label_type.elementType
    box_type = item_type["box"].dataType
    if kinds.kind_of(box_type) != "box2d":
        raise UserError(f"the boxes in {label!r} are {kinds.describe(box_type)}, expected box2d.")
    other_names = [name for name in ("label", "crowd", "area") if name in item_type.names]

    def plain_annotation(annotation: Column) -> Column:
        box = convert.unwrap(annotation["box"], box_type)
        corners = F.array(*(box[name] for name in ("xmin", "ymin", "xmax", "ymax")))
        others = [annotation[name].alias(name) for name in other_names]
        return F.struct(F.when(box.isNotNull(), corners).alias("box"), *others)

    return F.transform(convert.column(label), plain_annotation)


@dataclass(frozen=True)
class LabelDecoder:
    """Turns a chunk's labels from Arrow into what the metrics read."""

    data_type: T.DataType | None  # It is None for annotations.
    images_hold_classes: bool  # An image's pixels are class numbers, whatever colours they show.
    skips_bad_rows: bool

    def __call__(self, labels: pa.Array) -> tuple[Rows, dict[int, str]]:
        """Return each row's label, and the error for each row whose image could not be read."""
        if self.data_type is None:
            return labels.to_pylist(), {}
        if not isinstance(self.data_type, ImageType):
            cells, _ = decode([labels], {"label": self.data_type})
            return cells["label"], {}
        decoded = []
        errors = {}
        for row, image in enumerate(self.data_type.objects(labels)):
            try:
                decoded.append(label_array(image) if self.images_hold_classes else image.to_numpy())
            except UserError as error:
                if not self.skips_bad_rows:
                    raise
                decoded.append(np.zeros(0))  # It holds the row's place until the row is dropped.
                errors[row] = str(error)
        return decoded, errors
