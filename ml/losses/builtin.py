"""The built-in losses, written in NumPy and traced into ONNX graphs.

Each computes a loss for every element or row, and leaves the weights and the reduction to
`_reduce`. The Python code runs only while a loss is traced, so its `if`s depend on dtypes, ranks
and settings, never on values. Settings go through `float()`, because a NumPy float64 would widen a
float32 loss where a Python float does not.
"""

import math
from typing import Any

import numpy as np
from scipy import special

from ndspark.ml.graph.tracing.function import trace
from ndspark.spark_ext.errors import UserError, unknown

_REDUCTIONS = ["none", "sum", "mean"]


def _as_float(prediction: Any) -> Any:
    return prediction if prediction.dtype.kind == "f" else prediction.astype(np.float64)


def _align(prediction: Any, label: Any) -> tuple[Any, Any]:
    """Give both one float dtype and rank, so that (N, 1) and (N,) do not broadcast to (N, N)."""
    prediction = _as_float(prediction)
    label = np.asarray(label, prediction.dtype)
    if label.ndim != prediction.ndim:
        label = label.reshape(prediction.shape)
    return prediction, label


def _reduce(loss: Any, weight: Any, reduction: str) -> Any:
    """Apply the weights, if there are any, and then the reduction."""
    if reduction not in _REDUCTIONS:
        raise unknown("reduction", reduction, _REDUCTIONS)
    if weight is not None:
        # Drop or add trailing axes of size 1, so that a weight for each row lines up with the rows.
        weight = np.asarray(weight, loss.dtype)
        weight = np.squeeze(weight, tuple(range(loss.ndim, weight.ndim)))
        weight = np.expand_dims(weight, tuple(range(weight.ndim, loss.ndim)))
        loss = loss * weight
    if reduction == "none":
        return loss
    if reduction == "sum":
        return loss.sum()
    if weight is None:
        return loss.mean()
    # This is the sum of the losses over the sum of the weights, however those were broadcast.
    return (loss.mean() / weight.mean()).astype(loss.dtype)


def _check_setting(name: str, value: float, is_valid: bool, expected: str) -> None:
    if not is_valid:
        raise UserError(f"{name} is {value!r}, expected {expected}.")


def _smallest_probability(prediction: Any) -> Any:
    """Return the floor for a probability of this dtype, which keeps its logarithm finite."""
    return np.finfo(prediction.dtype).smallest_normal


def _log_probabilities(prediction: Any, axis: int, logits: bool) -> Any:
    """Return the logarithm of each class's probability, from logits or from probabilities."""
    prediction = _as_float(prediction)
    if logits:
        return special.log_softmax(prediction, axis=axis)
    return np.log(np.maximum(prediction, _smallest_probability(prediction)))


def _binary_cross_entropy(prediction: Any, label: Any, logits: bool, eps: float = 0) -> Any:
    """Return the log loss of each element, with its probability kept between eps and 1 - eps."""
    if not logits:
        # p and 1 - p each get a floor, since 1 - eps rounds to 1 if eps is below the precision.
        floor = max(eps, float(_smallest_probability(prediction)))
        log_positive = np.log(np.clip(prediction, floor, 1 - eps))
        log_negative = np.log(np.clip(1 - prediction, floor, 1 - eps))
        return -(label * log_positive + (1 - label) * log_negative)
    if eps:
        largest_logit = math.log1p(-eps) - math.log(eps)
        prediction = np.clip(prediction, -largest_logit, largest_logit)
    # This is log(1 + exp(x)) - x * label, in a form in which exp cannot overflow.
    return np.maximum(prediction, 0) - prediction * label + np.log1p(np.exp(-abs(prediction)))


def _class_indices(label: Any) -> Any:
    """Return class numbers as int64 indices, so that a bad label makes the graph's run fail.

    As it is, a fraction would be rounded, and a negative number would count from the last class.
    So both become a number that is out of range for any model.
    """
    if label.dtype.kind == "f":
        label = np.where(label == np.floor(label), label, -1)
    label = label.astype(np.int64)
    return np.where(label < 0, np.iinfo(np.int32).max, label)


@trace
def squared(prediction: Any, label: Any, weight: Any = None, *, reduction: str = "mean") -> Any:
    """The squared error, `(prediction - label) ** 2`."""
    prediction, label = _align(prediction, label)
    return _reduce((prediction - label) ** 2, weight, reduction)


@trace
def absolute(prediction: Any, label: Any, weight: Any = None, *, reduction: str = "mean") -> Any:
    """The absolute error, `abs(prediction - label)`."""
    prediction, label = _align(prediction, label)
    return _reduce(abs(prediction - label), weight, reduction)


@trace
def huber(
    prediction: Any, label: Any, weight: Any = None, *, delta: float = 1.0, reduction: str = "mean"
) -> Any:
    """The Huber loss: half the squared error up to `delta`, and linear beyond it."""
    _check_setting("delta", delta, delta > 0, "a positive number")
    prediction, label = _align(prediction, label)
    error = abs(prediction - label)
    capped_error = np.minimum(error, float(delta))
    return _reduce(capped_error * (error - 0.5 * capped_error), weight, reduction)


@trace
def quantile(
    prediction: Any, label: Any, weight: Any = None, *, q: float = 0.5, reduction: str = "mean"
) -> Any:
    """The pinball loss: `q` for each unit predicted too low, `1 - q` for each too high."""
    _check_setting("q", q, 0 <= q <= 1, "a number from 0 to 1")
    prediction, label = _align(prediction, label)
    error = label - prediction
    return _reduce(np.maximum(float(q) * error, float(q - 1) * error), weight, reduction)


@trace
def hinge(prediction: Any, label: Any, weight: Any = None, *, reduction: str = "mean") -> Any:
    """The hinge loss, `max(0, 1 - y * prediction)`, for labels that are -1 and 1, or 0 and 1."""
    prediction, label = _align(prediction, label)
    margin = np.where(label > 0, prediction, -prediction)
    return _reduce(np.maximum(1 - margin, 0), weight, reduction)


@trace
def log_loss(
    prediction: Any,
    label: Any,
    weight: Any = None,
    *,
    logits: bool = True,
    eps: float = 0.0,
    reduction: str = "mean",
) -> Any:
    """Binary cross-entropy, for labels from 0 to 1. With `logits=False` it takes probabilities.

    The probabilities are kept between `eps` and `1 - eps`. The loss is finite at 0 and 1 even
    without that.
    """
    _check_setting("eps", eps, 0 <= eps < 0.5, "a number from 0 to below 0.5")
    prediction, label = _align(prediction, label)
    return _reduce(_binary_cross_entropy(prediction, label, logits, float(eps)), weight, reduction)


@trace
def focal(
    prediction: Any,
    label: Any,
    weight: Any = None,
    *,
    gamma: float = 2.0,
    alpha: float | None = 0.25,
    logits: bool = True,
    reduction: str = "mean",
) -> Any:
    """The focal loss: the log loss, times the wrong class's probability to the power `gamma`.

    Elements with the label 1 are weighted by `alpha`, and those with the label 0 by `1 - alpha`.
    """
    _check_setting("gamma", gamma, gamma >= 0, "a number that is not negative")
    prediction, label = _align(prediction, label)
    p_positive = special.expit(prediction) if logits else prediction
    p_negative = special.expit(-prediction) if logits else 1 - prediction
    p_wrong = label * p_negative + (1 - label) * p_positive
    loss = _binary_cross_entropy(prediction, label, logits) * p_wrong ** float(gamma)
    if alpha is not None:
        _check_setting("alpha", alpha, 0 <= alpha <= 1, "a number from 0 to 1, or None")
        loss = loss * (float(alpha) * label + float(1 - alpha) * (1 - label))
    return _reduce(loss, weight, reduction)


@trace
def cross_entropy(
    prediction: Any,
    label: Any,
    weight: Any = None,
    *,
    axis: int = 1,
    logits: bool = True,
    reduction: str = "mean",
) -> Any:
    """The cross-entropy over the classes on `axis`.

    A label is a class's number, or a probability for each class.
    """
    log_probs = _log_probabilities(prediction, axis, logits)
    # Integer labels of the prediction's rank are one-hot, unless they are a single column.
    if label.ndim == log_probs.ndim and (label.dtype.kind == "f" or label.shape[axis] > 1):
        # The reshape makes labels of another shape fail, where they would otherwise broadcast.
        label = label.astype(log_probs.dtype).reshape(log_probs.shape)
        loss = -np.where(label == 0, 0, label * log_probs).sum(axis)
        return _reduce(loss, weight, reduction)

    indices = _class_indices(label)
    if log_probs.ndim == 2 and indices.ndim == 1 and axis in (1, -1):
        # The tracer gives this usual case a faster graph, once it sees that the lengths are equal.
        indices = np.broadcast_to(indices, log_probs.shape[:1])
        return _reduce(-log_probs[np.arange(len(log_probs)), indices], weight, reduction)
    if indices.ndim != log_probs.ndim:
        indices = np.expand_dims(indices, axis)
    return _reduce(-np.take_along_axis(log_probs, indices, axis).squeeze(axis), weight, reduction)


@trace
def kl(
    prediction: Any,
    label: Any,
    weight: Any = None,
    *,
    axis: int = 1,
    logits: bool = True,
    reduction: str = "mean",
) -> Any:
    """The Kullback-Leibler divergence KL(label ‖ softmax(prediction)), over the classes on `axis`.

    The labels are probabilities.
    """
    prediction, label = _align(prediction, label)
    terms = label * (np.log(label) - _log_probabilities(prediction, axis, logits))
    return _reduce(np.where(label == 0, 0, terms).sum(axis), weight, reduction)
