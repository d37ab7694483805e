"""One class for each row, such as a review's sentiment or the animal in a photo."""

import numpy as np
import pyarrow as pa
from pyspark.sql import types as T

from ndspark.ml.tasks.answers import AnswerColumn, AnswerSetup, ChunkOutputs, as_matrix, best_class
from ndspark.ml.tasks.base import Task


class SingleLabelClassification(Task):
    """The output has a score for each class, and the answer is the class with the highest.

    A model may also give the class itself, or a single score for class 1 out of two.
    """

    name = "classify"
    takes_text_pairs = True
    transformers_heads = ("FOR_SEQUENCE_CLASSIFICATION", "FOR_IMAGE_CLASSIFICATION")
    answers_each_row = True

    def answer_columns(self, setup: AnswerSetup) -> list[AnswerColumn]:
        prediction = AnswerColumn("prediction", T.StringType())
        if setup.is_decided:
            return [prediction]
        return [prediction, AnswerColumn("confidence", T.DoubleType())]

    def answer(self, chunk: ChunkOutputs, setup: AnswerSetup) -> dict[str, pa.Array]:
        values = as_matrix(chunk, setup.output)
        if not setup.is_decided:
            names, confidences = best_class(values, setup)
            return {"prediction": names, "confidence": confidences}
        if values.shape[1] == 1:
            return {"prediction": setup.class_names(values[:, 0].astype(np.int64))}
        # The graph gives a yes or no for each class, and may say yes to none or to several.
        undecided = np.count_nonzero(values, axis=1) != 1
        return {"prediction": setup.class_names(values.argmax(axis=1), undecided)}
