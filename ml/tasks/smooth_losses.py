"""Smooth losses of a changed model's outputs against the original's. They need no labels.

The compressor plans by one of these, and distillation trains on the same one. Every method takes
arrays of `(positions, values)`, where a position is a row, a token or a pixel.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndspark.ml.tasks import probabilities

Tensor = Any  # A torch tensor. Only its methods are used, so this module does not import torch.

TEMPERATURE = 2.0  # It softens confident rows, so that every row carries information.

_LOWEST_LOGIT = -1e4  # In training, it stands in for minus infinity, which masks a class.

# Of a vocabulary larger than the first number, distillation keeps the second number of likeliest
# classes, and counts all the others as one.
_MOST_CLASSES, _TOP_CLASSES = 2048, 64


class SmoothLoss(ABC):
    """A loss that is 0 where a changed model equals the original, and has a gradient everywhere.

    Make a subclass a frozen dataclass, since its `repr` is part of a cache's key.
    """

    name: str
    """What a compression report calls it."""

    over_classes = False
    """Whether it takes a position's class scores together, and not each value on its own."""

    over_vectors = False
    """Whether it takes a row's embedding as a whole."""

    def scaled_to(self, values: np.ndarray) -> "SmoothLoss":
        """Return the loss to use for an output with these typical values."""
        return self

    @abstractmethod
    def mean(self, original: np.ndarray, changed: np.ndarray) -> float:
        """Return the mean loss of the positions."""

    @abstractmethod
    def random_gradient(self, original: np.ndarray, signs: np.ndarray) -> np.ndarray:
        """Turn random signs into a vector whose covariance is the loss's Hessian at `original`.

        Back-propagating such vectors shows how much an error in each layer would add to the loss.
        """

    def stored_width(self, width: int) -> int:
        """Return how many of a position's `width` values `teacher_outputs` keeps."""
        return width

    def teacher_outputs(self, original: np.ndarray) -> dict[str, np.ndarray]:
        """Return what distillation stores of the original's output, for `training_loss`."""
        return {"values": original.astype(np.float32)}

    @abstractmethod
    def training_loss(self, student: Tensor, teacher: Mapping[str, Tensor]) -> Tensor:
        """Return what `mean` returns, in torch, against the stored `teacher_outputs`."""


@dataclass(frozen=True)
class SquaredError(SmoothLoss):
    """The squared error, over the square of the output's typical size."""

    scale: float = 1.0
    name = "squared"

    def scaled_to(self, values: np.ndarray) -> "SquaredError":
        finite = values[np.isfinite(values)]
        if not finite.size:
            return self
        return SquaredError(float(finite.std() or np.abs(finite).max() or 1))

    def mean(self, original: np.ndarray, changed: np.ndarray) -> float:
        if not original.size:
            return 0.0
        # A masked logit is infinite in both, and must count as no error.
        gaps = np.subtract(original, changed, where=original != changed, out=np.zeros_like(changed))
        return float(np.mean(gaps**2)) / self.scale**2

    def random_gradient(self, original: np.ndarray, signs: np.ndarray) -> np.ndarray:
        return signs * np.float32(2**0.5 / self.scale)

    def training_loss(self, student: Tensor, teacher: Mapping[str, Tensor]) -> Tensor:
        unmasked = teacher["values"].abs() < 1e30
        gaps = (student - teacher["values"]).where(unmasked, 0) / self.scale
        return gaps.square().sum() / max(gaps.numel(), 1)


@dataclass(frozen=True)
class SoftmaxDivergence(SmoothLoss):
    """The KL divergence between the softmaxes of two sets of logits, at `TEMPERATURE`."""

    name = "kl"
    over_classes = True

    def mean(self, original: np.ndarray, changed: np.ndarray) -> float:
        return float(probabilities.softmax_divergence(original, changed, TEMPERATURE).mean())

    def random_gradient(self, original: np.ndarray, signs: np.ndarray) -> np.ndarray:
        shares = np.exp(probabilities.log_softmax(original, TEMPERATURE)).astype(np.float32)
        weighted = signs * np.sqrt(shares)
        return weighted - shares * weighted.sum(axis=-1, keepdims=True)

    def stored_width(self, width: int) -> int:
        return _TOP_CLASSES if width > _MOST_CLASSES else width

    def teacher_outputs(self, original: np.ndarray) -> dict[str, np.ndarray]:
        log_shares = probabilities.log_softmax(original.clip(_LOWEST_LOGIT), TEMPERATURE)
        if original.shape[-1] <= _MOST_CLASSES:
            return {"values": log_shares.astype(np.float32)}
        classes = np.argpartition(log_shares, -_TOP_CLASSES)[:, -_TOP_CLASSES:]
        likeliest = np.take_along_axis(log_shares, classes, 1)
        return {"classes": classes.astype(np.int32), "values": likeliest.astype(np.float32)}

    def training_loss(self, student: Tensor, teacher: Mapping[str, Tensor]) -> Tensor:
        learnt = (student.clamp(min=_LOWEST_LOGIT) / TEMPERATURE).log_softmax(1)
        taught = teacher["values"]
        if "classes" in teacher:
            learnt = learnt.gather(1, teacher["classes"].long())
            total = _kl(taught, learnt) + _kl(_log_remainder(taught), _log_remainder(learnt))
        else:
            total = _kl(taught, learnt)
        return total * TEMPERATURE**2 / max(len(student), 1)


@dataclass(frozen=True)
class SigmoidDivergence(SmoothLoss):
    """The sum of each label's KL divergence at `TEMPERATURE`, where each logit is a yes or no."""

    name = "kl"
    over_classes = True

    def mean(self, original: np.ndarray, changed: np.ndarray) -> float:
        return float(probabilities.sigmoid_divergence(original, changed, TEMPERATURE).mean())

    def random_gradient(self, original: np.ndarray, signs: np.ndarray) -> np.ndarray:
        log_shares = probabilities.log_softmax(probabilities.no_and_yes(original), TEMPERATURE)
        deviations = np.exp(log_shares.sum(axis=-1) / 2)  # Each is the root of p (1 - p).
        return signs * deviations.astype(np.float32)

    def training_loss(self, student: Tensor, teacher: Mapping[str, Tensor]) -> Tensor:
        def log_no_and_yes(logits: Tensor) -> Tensor:
            softened = logits.clamp(_LOWEST_LOGIT, -_LOWEST_LOGIT) / TEMPERATURE
            return (softened[..., None] * softened.new_tensor([0, 1])).log_softmax(-1)

        total = _kl(log_no_and_yes(teacher["values"]), log_no_and_yes(student))
        return total * TEMPERATURE**2 / max(len(student), 1)


def _kl(log_teacher: Tensor, log_student: Tensor) -> Tensor:
    return (log_teacher.exp() * (log_teacher - log_student)).sum()


def _log_remainder(log_shares: Tensor) -> Tensor:
    """Return the log-probability of all the classes that are not among these."""
    return (1 - log_shares.exp().sum(1)).clamp(min=1e-6).log()
