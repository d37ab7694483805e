"""How alike two models' outputs are, for the compressor."""

import numpy as np

from ndspark.ml.metrics.kinds.alike import output_cosine as cosine
from ndspark.ml.tasks.probabilities import as_class_logits
from ndspark.ml.tasks.probabilities import log_softmax as log_chances
from ndspark.ml.tasks.probabilities import softmax_divergence as divergence

__all__ = ["as_logits", "cosine", "divergence", "log_chances"]


def as_logits(scores: np.ndarray) -> np.ndarray:
    """Return the logarithm of scores that are all probabilities, and any others as they are."""
    return next(iter(as_class_logits(scores, scores).values()))[0]
