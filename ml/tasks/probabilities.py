"""Arithmetic on class scores, which may be probabilities or logits, along the last axis."""

import enum
from collections.abc import Iterator

import numpy as np

# A graph does not always show whether its scores are probabilities or logits, and a few rows cannot
# settle that. So rows are read in each way that they allow, the likeliest first. In the end, the
# first reading that all rows allowed is used. A reading is named by a few words.
Reading = tuple[str, ...]

_LOWEST_LOGIT = -1e30  # It stands in for minus infinity, which masks a class.
_LOWEST_PROBABILITY = 1e-38  # It is about float32's smallest, and keeps a logarithm finite.


class Scale(enum.Enum):
    """What a graph shows its scores to be."""

    UNKNOWN = "logits, for all that the graph shows"
    PROBABILITIES = "probabilities"
    LOG_PROBABILITIES = "log-probabilities"


def of_classes(scores: np.ndarray, scale: Scale) -> np.ndarray:
    """Return the probability of each class, where just one is right. NaN stays NaN."""
    if scale is not Scale.UNKNOWN:
        return _from_known_scale(scores, scale)
    return np.exp(log_softmax(np.minimum(scores.astype(np.float64), -_LOWEST_LOGIT)))


def of_labels(scores: np.ndarray, scale: Scale) -> np.ndarray:
    """Return the probability of each label, where each is a yes or no of its own."""
    if scale is not Scale.UNKNOWN:
        return _from_known_scale(scores, scale)
    with np.errstate(over="ignore"):  # A very low logit gives infinity, and so a probability of 0.
        return 1 / (1 + np.exp(-scores.astype(np.float64)))


def _from_known_scale(scores: np.ndarray, scale: Scale) -> np.ndarray:
    doubles = scores.astype(np.float64)
    return doubles if scale is Scale.PROBABILITIES else np.exp(doubles)


def are_probabilities(scores: np.ndarray) -> bool:
    """Say whether every vector of scores is non-negative and sums to one."""
    return bool((scores >= 0).all() and (abs(scores.sum(-1, np.float64) - 1) < 1e-2).all())


def thresholds(scores: np.ndarray) -> Iterator[tuple[Reading, float]]:
    """Yield each reading of yes-or-no scores, with the score above which the answer is yes."""
    if ((scores >= 0) & (scores <= 1)).all():
        yield ("probabilities",), 0.5
    yield ("logits",), 0.0


def log_softmax(logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
    """Return the log-probabilities of the classes. A masked class gets a finite result."""
    scaled = np.maximum(logits.astype(np.float64), _LOWEST_LOGIT) / temperature
    scaled -= scaled.max(-1, keepdims=True)
    return scaled - np.log(np.exp(scaled).sum(-1, keepdims=True))


def softmax_divergence(
    baseline: np.ndarray, candidate: np.ndarray, temperature: float = 1.0
) -> np.ndarray:
    """Return KL(baseline ‖ candidate) for each vector of logits, in nats.

    A temperature softens both, and the result is scaled by its square to stay comparable.
    """
    before, after = log_softmax(baseline, temperature), log_softmax(candidate, temperature)
    return np.maximum((np.exp(before) * (before - after)).sum(-1), 0) * temperature**2


def sigmoid_divergence(
    baseline: np.ndarray, candidate: np.ndarray, temperature: float = 1.0
) -> np.ndarray:
    """Return the sum of each label's KL divergence, where each logit is a yes or no of its own."""
    return softmax_divergence(no_and_yes(baseline), no_and_yes(candidate), temperature).sum(-1)


def no_and_yes(logits: np.ndarray) -> np.ndarray:
    """Add an axis that turns each yes-or-no logit into the logits of two classes, no and yes."""
    bounded = np.clip(logits.astype(np.float64), _LOWEST_LOGIT, -_LOWEST_LOGIT)
    return np.stack([np.zeros_like(bounded), bounded], axis=-1)


def as_label_logits(
    baseline: np.ndarray, candidate: np.ndarray
) -> dict[Reading, tuple[np.ndarray, np.ndarray]]:
    """Return two models' yes-or-no scores as logits, for each reading that both allow."""
    readings = {}
    for reading, threshold in thresholds(np.hstack([baseline, candidate])):
        if threshold == 0:
            readings[reading] = (baseline, candidate)
        else:
            readings[reading] = (_log_odds(baseline), _log_odds(candidate))
    return readings


def as_class_logits(
    baseline: np.ndarray, candidate: np.ndarray
) -> dict[Reading, tuple[np.ndarray, np.ndarray]]:
    """Return two models' class scores as logits, for each reading that they allow.

    A single score is taken to be that of class 1, out of two.
    """
    if baseline.shape[-1] == 1:
        return {
            reading: (no_and_yes(first[..., 0]), no_and_yes(second[..., 0]))
            for reading, (first, second) in as_label_logits(baseline, candidate).items()
        }
    return {
        first_reading + second_reading: (first, second)
        for first_reading, first in _readings_as_logits(baseline)
        for second_reading, second in _readings_as_logits(candidate)
    }


def _readings_as_logits(scores: np.ndarray) -> Iterator[tuple[Reading, np.ndarray]]:
    if are_probabilities(scores):
        yield ("normalised",), _log(scores)
    yield ("logits",), scores


def _log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities.astype(np.float64), _LOWEST_PROBABILITY))


def _log_odds(probabilities: np.ndarray) -> np.ndarray:
    return _log(probabilities) - _log(1 - probabilities.astype(np.float64))
