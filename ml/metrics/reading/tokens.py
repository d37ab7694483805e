"""Line one row's output up with a label for each of its tokens or words."""

import numpy as np

from ndspark.ml.metrics.arrays import is_among
from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.metrics.reading.class_mapping import NO_LABEL, ClassMapping
from ndspark.ml.metrics.reading.class_predictions import NO_ANSWER, AlignedRow
from ndspark.ml.metrics.reading.scores import check_no_nan
from ndspark.ml.tasks.entities import OUTSIDE
from ndspark.spark_ext.errors import UserError


def align_tokens(
    output: np.ndarray, labels: np.ndarray, predictions: Predictions, name: str, row: int
) -> AlignedRow | None:
    """Return a row's outputs and labels with one entry per label, or None if they do not fit.

    For each token the output holds scores, a single score or a class. Padding is left out, and the
    labels may include it or not. `name` is the output's.
    """
    word_ids, word_count = predictions.word_ids(row), None
    whole = predictions.whole_text(name, row)
    if whole is not None and whole.word_count is not None:
        output, word_ids, word_count = whole.scores, whole.words, whole.word_count
        check_no_nan(output)
    if output.ndim == 2 and output.shape[1] == 1:
        output = output[:, 0]
    if output.ndim not in (1, 2):
        return None
    if word_ids is not None and len(word_ids) == len(output):
        return _align_words(output, labels, word_ids, word_count, predictions.was_truncated(row))
    is_real = predictions.attention_mask(row, len(output))
    if len(labels) != is_real.sum():
        labels = _without_padding(labels, len(output))
    if len(labels) == len(output):
        return AlignedRow(output[is_real], labels[is_real])
    if len(labels) == is_real.sum():
        return AlignedRow(output[is_real], labels)
    return None


def unread_answer(mapping: ClassMapping, gives_text: bool) -> str | int:
    """Return what a model is taken to say of a word that it never read: that it is no entity."""
    if gives_text:
        return OUTSIDE
    classes = mapping.classes or ()
    return classes.index(OUTSIDE) if OUTSIDE in classes else NO_ANSWER


def _align_words(
    output: np.ndarray,
    labels: np.ndarray,
    word_ids: np.ndarray,
    word_count: int | None,
    truncated: bool,
) -> AlignedRow:
    """Let each word's first token predict for it.

    Without a `word_count`, the words are counted by their tokens, and a `truncated` row has more.
    """
    words, first_tokens = np.unique(word_ids, return_index=True)
    is_word = words >= 0  # Special tokens belong to no word.
    may_have_more = word_count is None and truncated
    if word_count is None:
        word_count = int(words.max(initial=-1)) + 1
    labels = _without_padding(labels, word_count)
    if word_count > len(labels) or (word_count < len(labels) and not may_have_more):
        raise UserError(
            f"a row has {word_count} words but {len(labels)} labels, expected one each."
        )
    token_of_word = np.full(len(labels), -1)
    token_of_word[words[is_word]] = first_tokens[is_word]
    unread = token_of_word < 0
    if not len(output):  # With no token at all, there is no output to hold a word's place.
        output = np.zeros((1, *output.shape[1:]), output.dtype)
    return AlignedRow(output[token_of_word], labels, unread=unread)


def _without_padding(labels: np.ndarray, length: int) -> np.ndarray:
    """Cut the labels to `length`, if all those past it count for nothing."""
    return labels[:length] if is_among(labels[length:], [NO_LABEL]).all() else labels
