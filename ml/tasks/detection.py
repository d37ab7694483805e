"""The objects in a photo, each with a box, a class and a score."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import types as T

from ndspark.ml.tasks.answers import AnswerColumn, AnswerSetup, ChunkOutputs, as_lists
from ndspark.ml.tasks.base import PhotoSize, Task
from ndspark.spark_ext.types.geometry import CORNERS, Box2dType

# An object has the fields of an ingested annotation, and a score.
_OBJECT = (
    T.StructType()
    .add("box", Box2dType())
    .add("label", T.LongType())
    .add("category", T.StringType())
    .add("score", T.DoubleType())
)


class Detection(Task):
    """An exported detector gives each box's corners as shares of the photo's width and height."""

    name = "detect"
    outputs = ("boxes", "scores", "labels")
    output_rank = None
    class_axis = None
    survives_merging = False  # The outputs are found by their names, and read as they are.
    transformers_heads = ("FOR_OBJECT_DETECTION",)
    finds_boxes = True
    similarity_metrics = ("agreement",)

    def default_metric(self, classes: Sequence[str] | None) -> str:
        return "map"

    def postprocess(
        self, outputs: Mapping[str, Any], photo_sizes: Sequence[PhotoSize | None]
    ) -> Mapping[str, Any]:
        """Scale the boxes to each photo's pixels, where the photo's size is known."""
        if "boxes" not in outputs:
            return outputs
        scaled = []
        for boxes, size in zip(outputs["boxes"], photo_sizes, strict=True):
            height, width = size or (1, 1)
            scaled.append(boxes * np.array([width, height, width, height], boxes.dtype))
        return {**outputs, "boxes": scaled}

    def answer_columns(self, setup: AnswerSetup) -> list[AnswerColumn]:
        return [AnswerColumn("objects", T.ArrayType(_OBJECT), uses_threshold=True)]

    def answer_sources(self, setup: AnswerSetup) -> tuple[str, ...]:
        return self.outputs

    def answer(self, chunk: ChunkOutputs, setup: AnswerSetup) -> dict[str, pa.Array]:
        """Return each photo's objects whose score passes the threshold, in the model's order."""
        boxes, scores, labels = (
            np.concatenate(chunk.outputs[name], axis=None) for name in self.outputs
        )
        boxes = boxes.reshape(-1, 4)
        counts = [np.size(of_photo) for of_photo in chunk.outputs["scores"]]
        photos = np.repeat(np.arange(len(counts)), counts)
        kept = (scores > setup.threshold) & np.isfinite(boxes).all(axis=1)
        boxes, labels = boxes[kept].astype(np.float64), labels[kept].astype(np.int64)
        # A box may not have a negative size, which a model that predicts corners can give it.
        starts, ends = boxes[:, :2], boxes[:, 2:]
        corners = [*np.minimum(starts, ends).T, *np.maximum(starts, ends).T]
        fields = [
            pa.StructArray.from_arrays(corners, CORNERS),
            labels,
            setup.class_names(labels),
            scores[kept].astype(np.float64),
        ]
        objects = pa.StructArray.from_arrays(fields, _OBJECT.names)
        return {"objects": as_lists(objects, np.bincount(photos[kept], minlength=len(counts)))}
