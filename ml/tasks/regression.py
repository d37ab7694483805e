"""One or more numbers for each row, such as a price, or a reranker's score for a passage."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pyspark.sql import types as T

from ndspark.ml.tasks import probabilities
from ndspark.ml.tasks.answers import AnswerColumn, AnswerSetup, ChunkOutputs, as_lists, as_matrix
from ndspark.ml.tasks.base import Task
from ndspark.ml.tasks.single_label import SingleLabelClassification
from ndspark.ml.tasks.smooth_losses import SmoothLoss, SquaredError


class Regression(Task):
    """The output's values are the answer.

    transformers trains a regressor as a classifier, so it has that name and that output, `logits`.
    """

    name = SingleLabelClassification.name
    problem = "regression"
    takes_text_pairs = True
    transformers_heads = SingleLabelClassification.transformers_heads
    similarity_metrics = ("agreement", "cosine")
    agrees_on_values = True

    def default_metric(self, classes: Sequence[str] | None) -> str:
        return "pearson"

    def answer_columns(self, setup: AnswerSetup) -> list[AnswerColumn]:
        data_type = T.DoubleType() if setup.width == 1 else T.ArrayType(T.DoubleType())
        return [AnswerColumn("prediction", data_type)]

    def answer(self, chunk: ChunkOutputs, setup: AnswerSetup) -> dict[str, pa.Array]:
        values = self._values(as_matrix(chunk, setup.output), setup)
        numbers = pa.array(values.ravel())
        if setup.width == 1:
            return {"prediction": numbers}
        return {"prediction": as_lists(numbers, np.full(len(values), values.shape[1]))}

    def _values(self, output: np.ndarray, setup: AnswerSetup) -> np.ndarray:
        return output.astype(np.float64)

    def smooth_loss(self, holds_logits: bool) -> SmoothLoss:
        return SquaredError()


class SigmoidRegression(Regression):
    """The output is one logit, as most rerankers give, and the answer is its sigmoid.

    transformers reads every model with one score this way, unless it is declared a regressor.
    """

    problem = "sigmoid"

    def _values(self, output: np.ndarray, setup: AnswerSetup) -> np.ndarray:
        if setup.is_decided:
            return super()._values(output, setup)
        return probabilities.of_labels(output, setup.scale)
