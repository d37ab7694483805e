"""A class for each pixel of a photo."""

from collections.abc import Sequence

from ndspark.ml.tasks.base import Task


class Segmentation(Task):
    """The output is `(rows, classes, height, width)`, and is often smaller than the photo."""

    name = "segment"
    output_rank = 4
    class_axis = 1
    transformers_heads = ("FOR_SEMANTIC_SEGMENTATION",)
    labels_each_position = True
    labels_each_pixel = True

    def default_metric(self, classes: Sequence[str] | None) -> str:
        return "miou"
