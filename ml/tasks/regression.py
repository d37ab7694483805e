"""One or more numbers for each row, such as a price, or a reranker's score for a passage."""

from collections.abc import Sequence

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
    similarity_metrics = ("cosine",)

    def default_metric(self, classes: Sequence[str] | None) -> str:
        return "pearson"

    def smooth_loss(self, holds_logits: bool) -> SmoothLoss:
        return SquaredError()
