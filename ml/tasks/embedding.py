"""A vector for each text or photo, which lies near the vectors of similar ones."""

from collections.abc import Sequence

import numpy as np

from ndspark.ml.tasks.base import Task
from ndspark.ml.tasks.similarity_loss import SimilarityError
from ndspark.ml.tasks.smooth_losses import SmoothLoss
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.numeric import vectors


class Embedding(Task):
    """The output is `(rows, features)`. It is judged by a search, or on pairs of texts."""

    name = "embed"
    compares_text_pairs = True
    outputs = ("embedding",)
    class_axis = None
    transformers_heads = ("FOR_TEXT_ENCODING", "")  # The empty name is the table of bare models.
    similarity_metrics = ("agreement", "cosine")
    agrees_by_search = True

    def default_metric(self, classes: Sequence[str] | None) -> str:
        return "spearman"

    def pair_score(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return vectors.cosine(first, second)

    def smooth_loss(self, holds_logits: bool) -> SmoothLoss:
        return super().smooth_loss(holds_logits) if holds_logits else SimilarityError()

    def check_context(self, output: np.ndarray, output_after_change: np.ndarray) -> None:
        if np.abs(output_after_change - output).max() > 1e-6 * np.abs(output).max():
            return
        raise UserError(
            "its embedding is its first token, which sees nothing that follows. Save it with "
            "sentence-transformers and a mean or last-token pooling."
        )
