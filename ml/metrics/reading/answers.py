"""A model's classes beside the true ones: one at each position, or several for each row."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from ndspark.ml.metrics.measure import Items
from ndspark.ml.tasks.probabilities import Reading
from ndspark.spark_ext.errors import UserError

_SURE = 1 - 1e-6  # beyond this a probability has too few digits left to rank by


def check_scores(scores: np.ndarray) -> None:
    if scores.dtype.kind == "f" and np.isnan(scores).any():
        raise UserError("the model gave NaN for a row, which no class can be ranked by.")


def softmax(logits: np.ndarray) -> np.ndarray:
    bounded = np.clip(logits.astype(np.float64), -1e300, 1e300)
    soft = np.exp(bounded - bounded.max(1, keepdims=True))
    return soft / soft.sum(1, keepdims=True)


def ranking(scores: np.ndarray) -> np.ndarray:
    """Order logits by their softmax. Where that rounds to 0 or 1, the log-odds go on from there."""
    found = softmax(scores)
    if (rows := ((found > _SURE) | (found < 1e-300)).any(1)).any():
        logits, order = np.clip(scores[rows].astype(np.float64), -1e300, 1e300), found[rows]
        best = logits.argmax(1)[:, None] == np.arange(logits.shape[1])
        rest = np.logaddexp.reduce(np.where(best, -np.inf, logits), 1, keepdims=True)
        odds = logits - np.where(best, rest, np.logaddexp.reduce(logits, 1, keepdims=True))
        found[rows] = np.where((order > _SURE) | (order < 1e-300), odds, order)
    return found


@dataclass(frozen=True)
class Answers:
    """One true and one guessed class at each position, or at `counts` positions alike."""

    rows: np.ndarray
    truth: np.ndarray
    guess: np.ndarray
    counts: np.ndarray
    scores: np.ndarray | None = None  # (positions, classes), or (positions,) for class 1 of two
    width: int | None = None  # the number of classes, unless the model gives the class itself
    logits: bool = True

    def hits(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's right answers, and all its answers."""
        right = self.counts * (self.truth == self.guess)
        return np.bincount(self.rows, right, count), np.bincount(self.rows, self.counts, count)

    def mistakes(self, row: int, name: Callable[[Any], str]) -> str:
        """Say how many of a row's tokens or pixels are right, and its commonest mistakes."""
        own = self.rows == row
        wrong, pairs = own & (self.truth != self.guess), Counter[tuple[Any, Any]]()
        for true, guess, count in zip(
            self.truth[wrong], self.guess[wrong], self.counts[wrong], strict=True
        ):
            pairs[true, guess] += int(count)
        total = int(self.counts[own].sum())
        worst = (
            f"{n:,} {name(true)} as {name(guess)}" for (true, guess), n in pairs.most_common(3)
        )
        return ", ".join([f"{total - pairs.total():,} of {total:,} right", *worst])

    def by_class(self) -> Items:
        """Return for each row and class the hits, the true positions and the guessed ones."""
        counts, none = self.counts, 0 * self.counts
        true = np.column_stack([counts * (self.truth == self.guess), counts, none])
        guessed = np.column_stack([none, none, counts])
        sides = [Items(self.rows, self.truth, true), Items(self.rows, self.guess, guessed)]
        return Items.joined(sides).added()

    def scored(self, what: str) -> np.ndarray:
        if self.scores is None:
            raise UserError(
                f"{what} needs scores for each row or token, but the output is a class or a map "
                "of pixels. Choose another output or metric."
            )
        return self.scores

    def columns(self, what: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the classes to rank by, and (positions, those classes) of scores and of truths."""
        scores = self.scored(what)
        classes = np.arange(1 if self.width == 2 else 0, self.width or 0)
        ranks = scores[:, None]
        if scores.ndim == 2:
            ranks = (ranking(scores) if self.logits else scores)[:, classes]
        return classes, ranks, self.truth[:, None] == classes

    def chances(self) -> np.ndarray:
        scores = self.scored("ece").astype(np.float64)
        return (softmax if scores.ndim == 2 else expit)(scores) if self.logits else scores

    def confidence(self, reading: Reading) -> tuple[np.ndarray, np.ndarray]:
        """Return (positions, 1) of claimed probabilities, and of whether each claim came true."""
        chances = self.chances()
        if chances.ndim == 2:
            return chances.max(1)[:, None], (self.truth == self.guess)[:, None]
        return chances[:, None], self.truth[:, None] == 1


@dataclass(frozen=True)
class Marks:
    """Any number of classes for each row. All three are (rows, classes)."""

    truth: np.ndarray
    guess: np.ndarray
    scores: np.ndarray

    @property
    def rows(self) -> np.ndarray:
        return np.arange(len(self.truth), dtype=np.int32)

    def hits(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        return (self.truth == self.guess).all(1) * 1.0, np.ones(count)

    def by_class(self) -> Items:
        listed = self.truth | self.guess
        listed[0] = True  # so that a class which never occurs counts too
        values = np.stack([self.truth & self.guess, self.truth, self.guess], -1)[listed]
        rows, classes = np.nonzero(listed)
        return Items(rows, classes, values.astype(np.int64))

    def columns(self, what: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return np.arange(self.truth.shape[1]), self.scores, self.truth

    def confidence(self, reading: Reading) -> tuple[np.ndarray, np.ndarray]:
        return expit(self.scores) if "logits" in reading else self.scores, self.truth


Read = dict[Reading, Answers | Marks]
