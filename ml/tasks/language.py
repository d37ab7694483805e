"""The next token at each position of a text, as a causal language model predicts it."""

from collections.abc import Sequence

import numpy as np

from ndspark.ml.tasks.base import Task
from ndspark.spark_ext.errors import UserError


class LanguageModelling(Task):
    """The output is `(rows, tokens, vocabulary)`. A text's own tokens serve as its labels."""

    name = "language"
    causal = True
    output_rank = 3
    large_outputs = True
    survives_merging = False  # Perplexity needs the very logits that the model gave.
    transformers_heads = ("FOR_CAUSAL_LM",)
    needs_labels = False
    labels_each_position = True
    similarity_metrics = ("perplexity",)

    def default_metric(self, classes: Sequence[str] | None) -> str:
        return "perplexity"

    def check_context(self, output: np.ndarray, output_after_change: np.ndarray) -> None:
        first, first_after_change = output[:, 0], output_after_change[:, 0]
        if np.abs(first_after_change - first).max() <= 1e-6 * np.abs(first).max():
            return
        raise UserError(
            "it sees the tokens that it should predict, so it is no causal language model."
        )
