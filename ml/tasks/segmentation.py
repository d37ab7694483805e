"""A class for each pixel of a photo."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ndspark.ml.tasks import probabilities
from ndspark.ml.tasks.answers import AnswerColumn, AnswerSetup, ChunkOutputs
from ndspark.ml.tasks.base import PhotoSize, Task
from ndspark.ml.tasks.class_maps import best_classes, resize_map
from ndspark.spark_ext import NDArrayType, cells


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

    def answer_columns(self, setup: AnswerSetup) -> list[AnswerColumn]:
        # A mask takes longer to make than many models take to run, and is as large as its photo.
        return [AnswerColumn("mask", NDArrayType(), by_default=False)]

    def answer(self, chunk: ChunkOutputs, setup: AnswerSetup) -> dict[str, pa.Array]:
        rows = zip(chunk.outputs[setup.output], chunk.facts, strict=True)
        masks = [_mask(output, facts.size, setup) for output, facts in rows]
        return {"mask": cells.from_numpy(masks)}


def _mask(output: np.ndarray, size: PhotoSize | None, setup: AnswerSetup) -> np.ndarray:
    """Return the class of each pixel, at the photo's size if that is known."""
    planes = output.reshape(-1, *output.shape[-2:])  # (classes, height, width)
    size = size or output.shape[-2:]
    class_count = len(planes)
    if class_count > 1:
        mask = best_classes(planes.astype(np.float32, copy=False), size)
    elif setup.is_decided:
        mask = resize_map(planes[0].astype(np.int64), size)
        class_count = len(setup.classes) if setup.classes else np.iinfo(np.int32).max
    else:  # A single score is that of class 1, out of two.
        mask = probabilities.of_labels(resize_map(planes[0], size), setup.scale) > 0.5
    return mask.astype(np.uint8 if class_count <= 256 else np.int32)
