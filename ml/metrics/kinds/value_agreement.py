"""Agreement of two models whose outputs are numbers, such as a regressor's or a reranker's."""

from dataclasses import dataclass, replace

import numpy as np

from ndspark.ml.metrics.bound_metric import GRADUAL_CHANGE
from ndspark.ml.metrics.kinds.regression import R2, NumberReader
from ndspark.ml.metrics.predictions import Predictions
from ndspark.spark_ext.errors import UserError


@dataclass(frozen=True)
class _BaselineAsLabels(NumberReader):
    """Reads the baseline's output as the labels. The baseline is read against itself."""

    baseline_output: str

    def read(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        expected = (predictions.baseline or predictions).outputs[self.baseline_output]
        sizes = np.size(expected[0]), np.size(predictions.outputs[self.output][0])
        if sizes[0] != sizes[1]:
            raise UserError(
                f"a row has {sizes[0]:,} values in the baseline and {sizes[1]:,} in the candidate, "
                "and with no labels they must be alike. Give a label."
            )
        return super().read(replace(predictions, labels=expected))


class ValueAgreement(R2):
    """The share of the variance of the baseline's values that the candidate reproduces.

    It is near 1 only if the values are near each other beside their spread, and so in nearly the
    same order. Noise that costs it a point costs a correlation with labels about half a point.
    """

    needs_label = False
    unseen_change = GRADUAL_CHANGE

    def __init__(self, output: str, baseline_output: str) -> None:
        super().__init__(output)
        self.reader = _BaselineAsLabels(output, baseline_output)

    def check_labels(self, labels: np.ndarray) -> None:
        """Accept any labels, since they are for other metrics."""
