"""Any number of classes for each row, such as the topics of an article."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pyspark.sql import types as T

from ndspark.ml.tasks import probabilities
from ndspark.ml.tasks.answers import AnswerColumn, AnswerSetup, ChunkOutputs, as_lists, as_matrix
from ndspark.ml.tasks.probabilities import Reading
from ndspark.ml.tasks.single_label import SingleLabelClassification
from ndspark.ml.tasks.smooth_losses import SigmoidDivergence, SmoothLoss, SquaredError


class MultiLabelClassification(SingleLabelClassification):
    """Each score is a yes or no of its own. The answer is every class that is likely enough."""

    problem = "multi_label"
    multi_label = True

    def default_metric(self, classes: Sequence[str] | None) -> str:
        return "f1"

    def answer_columns(self, setup: AnswerSetup) -> list[AnswerColumn]:
        names = T.ArrayType(T.StringType())
        return [AnswerColumn("prediction", names, uses_threshold=not setup.is_decided)]

    def answer(self, chunk: ChunkOutputs, setup: AnswerSetup) -> dict[str, pa.Array]:
        return {"prediction": _chosen_labels(as_matrix(chunk, setup.output), setup)}

    def comparable(
        self, baseline: np.ndarray, candidate: np.ndarray
    ) -> dict[Reading, tuple[np.ndarray, np.ndarray]]:
        return probabilities.as_label_logits(baseline, candidate)

    def agreement(self, baseline: np.ndarray, candidate: np.ndarray) -> np.ndarray:
        """Two models agree on a row only if they agree on every label."""
        return np.all((baseline > 0) == (candidate > 0), axis=-1)

    def divergence(self, baseline: np.ndarray, candidate: np.ndarray) -> np.ndarray:
        return probabilities.sigmoid_divergence(baseline, candidate)

    def describe(self, output: np.ndarray, class_names: Sequence[str] | None) -> str:
        chosen = _chosen_labels(output[None], AnswerSetup("", class_names))[0].as_py()
        return "not a number" if chosen is None else ", ".join(chosen) or "none"

    def smooth_loss(self, holds_logits: bool) -> SmoothLoss:
        return SigmoidDivergence() if holds_logits else SquaredError()


def _chosen_labels(scores: np.ndarray, setup: AnswerSetup) -> pa.Array:
    """Return the names that pass the threshold in each row, the likeliest first. NaN gives null."""
    if setup.gives_class_numbers:  # An ArgMax has kept only the likeliest.
        return as_lists(setup.class_names(scores[:, 0].astype(np.int64)), np.ones(len(scores), int))
    if setup.is_decided:
        shares = scores.astype(np.float64)
    else:
        shares = probabilities.of_labels(scores, setup.scale)
    unknown = np.asarray(np.isnan(shares).any(axis=1))
    passes = (shares > setup.threshold) & ~unknown[:, None]
    rows, numbers = np.nonzero(passes)
    order = np.lexsort((-shares[rows, numbers], rows))
    return as_lists(setup.class_names(numbers[order]), passes.sum(axis=1), unknown)
