"""Any number of classes for each row, such as the topics of an article."""

from collections.abc import Sequence

import numpy as np

from ndspark.ml.tasks import probabilities
from ndspark.ml.tasks.base import class_name
from ndspark.ml.tasks.probabilities import Reading
from ndspark.ml.tasks.single_label import SingleLabelClassification
from ndspark.ml.tasks.smooth_losses import SigmoidDivergence, SmoothLoss, SquaredError


class MultiLabelClassification(SingleLabelClassification):
    """Each score is a yes or no of its own. The answer is every class that is likelier than not."""

    problem = "multi_label"
    multi_label = True

    def default_metric(self, classes: Sequence[str] | None) -> str:
        return "f1"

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
        chosen = [class_name(number, class_names) for number in np.flatnonzero(output > 0).tolist()]
        return ", ".join(chosen) or "none"

    def smooth_loss(self, holds_logits: bool) -> SmoothLoss:
        return SigmoidDivergence() if holds_logits else SquaredError()
