"""Check and convert a classifier's scores."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ndspark.ml.graph.running.rows import Rows
from ndspark.spark_ext.errors import UserError

_LARGEST_LOGIT = 1e300  # It stands in for infinity, so that logits can be subtracted.
# Beyond these, a probability has too few digits left to tell two rows apart.
_NEARLY_ZERO = 1e-300
_NEARLY_ONE = 1 - 1e-6


def check_no_nan(scores: np.ndarray) -> None:
    if scores.dtype.kind == "f" and np.isnan(scores).any():
        raise UserError("the model gave NaN for a row, which no class can be ranked by.")


def unpack_class_maps(rows: Rows) -> tuple[Rows, tuple[Any, ...] | None]:
    """Turn scikit-learn's `{class: probability}` for each row into a matrix and its classes.

    Any other output is returned as it is, with no classes.
    """
    if not isinstance(rows[0], Mapping):
        return rows, None
    classes = tuple(sorted(rows[0]))
    return np.array([[row[key] for key in classes] for row in rows]), classes


def softmax(logits: np.ndarray) -> np.ndarray:
    """Turn logits of shape `(positions, classes)` into probabilities. A logit may be infinite."""
    logits = _finite(logits)
    exponentials = np.exp(logits - logits.max(1, keepdims=True))
    return exponentials / exponentials.sum(1, keepdims=True)


def softmax_sort_keys(logits: np.ndarray) -> np.ndarray:
    """Return numbers that sort as the logits' softmax would, if floats had enough digits.

    They are the probabilities themselves, except where those round to 0 or 1 and would tie. There
    they are the log-odds, which lie far below 0 or above 1, and so continue the same order.
    """
    keys = softmax(logits)
    saturated = (keys > _NEARLY_ONE) | (keys < _NEARLY_ZERO)
    rows = saturated.any(1)
    if rows.any():
        keys[rows] = np.where(saturated[rows], _saturated_log_odds(logits[rows]), keys[rows])
    return keys


def _saturated_log_odds(logits: np.ndarray) -> np.ndarray:
    """Return `log(p / (1 - p))` for each row's best class, and `log(p)` for the others.

    For a probability near 0 the two are the same.
    """
    logits = _finite(logits)
    is_best = logits.argmax(1)[:, None] == np.arange(logits.shape[1])
    log_sum_of_all = np.logaddexp.reduce(logits, 1, keepdims=True)
    log_sum_of_others = np.logaddexp.reduce(np.where(is_best, -np.inf, logits), 1, keepdims=True)
    return logits - np.where(is_best, log_sum_of_others, log_sum_of_all)


def _finite(logits: np.ndarray) -> np.ndarray:
    return np.clip(logits.astype(np.float64), -_LARGEST_LOGIT, _LARGEST_LOGIT)
