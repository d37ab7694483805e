"""Decode a chunk's labels on an executor."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.sql import types as T

from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.metrics.reading.positions import label_array
from ndspark.ml.scoring.chunks import decode
from ndspark.spark_ext import ImageType
from ndspark.spark_ext.errors import UserError


@dataclass(frozen=True)
class LabelDecoder:
    data_type: T.DataType | None  # None for annotations
    classes: bool  # a picture holds a class at each pixel, whatever colour it is shown in
    errors: str

    def __call__(self, labels: pa.Array) -> tuple[Rows, dict[int, str]]:
        """Return each row's label, and by row why a picture could not be read."""
        if self.data_type is None:
            return labels.to_pylist(), {}
        if not isinstance(self.data_type, ImageType):
            return decode([labels], {"label": self.data_type})[0]["label"], {}
        found, failures = [], {}
        for row, image in enumerate(self.data_type.objects(labels)):
            try:
                found.append(label_array(image) if self.classes else image.to_numpy())
            except UserError as error:
                if self.errors == "raise":
                    raise
                found.append(np.zeros(0))
                failures[row] = str(error)
        return found, failures
