"""The objects in a photo, each with a box, a class and a score."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ndspark.ml.tasks.base import PhotoSize, Task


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
