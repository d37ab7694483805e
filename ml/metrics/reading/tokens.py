"""Line one row's output up with a label for each of its tokens or words."""

import numpy as np

from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.metrics.reading.class_predictions import AlignedRow
from ndspark.spark_ext.errors import UserError


def align_tokens(
    output: np.ndarray, labels: np.ndarray, predictions: Predictions, row: int
) -> AlignedRow | None:
    """Return a row's outputs and labels with one entry per label, or None if they do not fit.

    For each token the output holds scores, a single score or a class. Padding is left out, and the
    labels may include it or not.
    """
    if output.ndim == 2 and output.shape[1] == 1:
        output = output[:, 0]
    if output.ndim not in (1, 2):
        return None
    word_ids = predictions.word_ids(row)
    if word_ids is not None and len(word_ids) == len(output):
        return _align_words(output, labels, word_ids, predictions.was_truncated(row))
    is_real = predictions.attention_mask(row, len(output))
    if len(labels) == len(output):
        return AlignedRow(output[is_real], labels[is_real])
    if len(labels) == is_real.sum():
        return AlignedRow(output[is_real], labels)
    return None


def _align_words(
    output: np.ndarray, labels: np.ndarray, word_ids: np.ndarray, truncated: bool
) -> AlignedRow:
    """Let each word's first token predict for it. Words past the model's limit are left out."""
    words, first_tokens = np.unique(word_ids, return_index=True)
    is_word = words >= 0  # Special tokens belong to no word.
    word_count = int(words.max(initial=-1)) + 1
    if word_count > len(labels) or (word_count < len(labels) and not truncated):
        raise UserError(
            f"a row has {word_count} words but {len(labels)} labels, expected one each."
        )
    return AlignedRow(output[first_tokens[is_word]], labels[words[is_word]])
