"""Measures for outputs that choose among classes.

The share of changed answers overstates a loss, since most changes are between classes that were
nearly tied. The *regret* of a change is the reference's probability of its own answer, less its
probability of the new one. If those probabilities are calibrated, the mean regret is the accuracy
that is lost. In practice it is up to twice that.
"""

from dataclasses import dataclass, replace

import numpy as np

from ndspark.compress.evaluate.measures.base import Measure
from ndspark.compress.graph.network import Tensors
from ndspark.compress.graph.patches import unpadded_positions
from ndspark.ml.feeding.feeder import Batch
from ndspark.ml.tasks import probabilities

# A model whose mean confidence is lower than this has its scores sharpened. Label smoothing or a
# missing temperature would otherwise make every change look like a near tie.
_LEAST_CONFIDENCE = 0.7
_SHARPNESSES = 1.2 ** np.arange(100)
_MOST_SCORES = 2**22  # Of a batch with more, only evenly spaced positions are compared.
# Few rows may all keep their answers by chance. Up to this many, the missing ones are taken to lose
# a share of the KL divergence, which is half or less where noise moves the logits.
_LEAST_ANSWERS = 64
_REGRET_PER_NAT = 1 / 3
_LEAST_FOREGROUND = 0.02  # This share of the positions counts, even if all are background.


@dataclass(frozen=True)
class _ScoresMeasure(Measure):
    """Reads an output as the logits of each position, which is a row, a token or a pixel."""

    class_axis: int | None  # With None, a position has a single score.
    holds_probabilities: bool

    has_one_scale = True

    def linearised(self, values: np.ndarray) -> np.ndarray:
        """Take log-odds. A rare class's probability owes all its variance to one or two rows."""
        if not self.holds_probabilities:
            return values
        return _log(values.astype(np.float32)) - np.log(np.maximum(1 - values, 1e-3))

    def _scores(self, tensors: Tensors, batch: Batch) -> np.ndarray:
        """Return `(positions, classes)`, without padding."""
        values = tensors[self.output]
        if self.class_axis is None:
            values = values[..., None]
        else:
            values = np.moveaxis(values, self.class_axis, -1)
        mask = batch.mask if values.ndim > 2 else batch.real
        positions = np.argwhere(unpadded_positions(values.shape[:-1], mask))
        step = 1 + len(positions) * values.shape[-1] // _MOST_SCORES
        return values[*positions[::step].T].astype(np.float64)

    def _logits(self, tensors: Tensors, batch: Batch) -> np.ndarray:
        scores = self._scores(tensors, batch)
        return _log(scores) if self.holds_probabilities else scores


@dataclass(frozen=True)
class ClassRegret(_ScoresMeasure):
    """The mean regret of a model that gives one class to each row, token or pixel.

    Most tokens or pixels are of a background class, which would hide the loss of the others. So
    there, the regret is a share of the positions that are not background.
    """

    sharpness: float = 1.0
    background: int | None = None

    name = "accuracy"
    counts_answers = True

    def fitted(self, answers: list[tuple[Tensors, Batch]]) -> "ClassRegret":
        """Return the measure with the sharpness and the background that these outputs show."""
        logits = [self._logits(tensors, batch) for tensors, batch in answers]

        def confidence(sharpness: float) -> float:
            best = [probabilities.log_softmax(one * sharpness).max(-1).ravel() for one in logits]
            return float(np.exp(np.concatenate(best)).mean())

        sharpness = next((one for one in _SHARPNESSES if confidence(one) >= _LEAST_CONFIDENCE), 1)
        measure = replace(self, sharpness=float(sharpness))
        if all(
            len(one) <= len(batch.rows) for one, (_, batch) in zip(logits, answers, strict=True)
        ):
            return measure
        classes = np.concatenate([one.argmax(-1).ravel() for one in logits])
        return replace(measure, background=int(np.bincount(classes).argmax()))

    def observe(self, before: Tensors, after: Tensors, batch: Batch) -> np.ndarray:
        old, new = (
            probabilities.log_softmax(self._logits(tensors, batch) * self.sharpness)
            for tensors in (before, after)
        )
        shares = np.exp(old)
        of_new_answer = np.take_along_axis(shares, new.argmax(-1)[..., None], -1)[..., 0]
        regret = (shares.max(-1) - of_new_answer).sum()
        divergence = (shares * (old - new)).sum(-1)
        smooth_regret = np.clip(_REGRET_PER_NAT * divergence, 0, 1).sum()
        return np.array([regret, self._count_answers(shares), smooth_regret])

    def _count_answers(self, shares: np.ndarray) -> float:
        if self.background is None:
            return len(shares)
        return max((shares.argmax(-1) != self.background).sum(), _LEAST_FOREGROUND * len(shares))

    def points(self, sums: np.ndarray) -> float:
        regret, answers, _ = sums
        missing = max(_LEAST_ANSWERS - answers, 0)
        points = (100 * regret + missing * self.smooth_points(sums)) / (answers + missing)
        return float(np.minimum(points, 100))

    def smooth_points(self, sums: np.ndarray) -> float:
        _, answers, smooth_regret = sums
        return float(100 * smooth_regret / answers) if answers else 0.0


@dataclass(frozen=True)
class LabelRegret(ClassRegret):
    """The regret of every label's yes or no, as a share of the labels that are true, like an F1."""

    def _logits(self, tensors: Tensors, batch: Batch) -> np.ndarray:
        """Return `(positions, labels, 2)`, with the logits of no and of yes."""
        scores = self._scores(tensors, batch)
        if self.holds_probabilities:
            scores = _log(scores) - _log(1 - scores)
        return probabilities.no_and_yes(scores)

    def _count_answers(self, shares: np.ndarray) -> float:
        true_labels = shares.argmax(-1).sum(-1)
        return float(
            np.maximum(true_labels, 1 if self.background is None else _LEAST_FOREGROUND).sum()
        )


@dataclass(frozen=True)
class PerplexityRise(_ScoresMeasure):
    """A language model's rise in perplexity, in percent, on text that the reference would write."""

    name = "perplexity"
    collapse_points = 100.0

    def observe(self, before: Tensors, after: Tensors, batch: Batch) -> np.ndarray:
        old, new = self._logits(before, batch), self._logits(after, batch)
        return np.array([probabilities.softmax_divergence(old, new).sum(), len(old)])

    def points(self, sums: np.ndarray) -> float:
        return float(100 * np.expm1(sums[0] / max(sums[1], 1)))


@dataclass(frozen=True)
class ChangedAnswers(Measure):
    """The share of changed entries, for an output that has classes or texts, and no scores."""

    best_first: bool = False  # The output lists the top classes, so its first is the answer.

    name = "agreement"
    needs_equal_shapes = False
    counts_answers = True
    collapse_points = 40.0  # A constant still agrees on half the rows, if there are two classes.

    @property
    def limit(self) -> float:
        return 4.0

    def observe(self, before: Tensors, after: Tensors, batch: Batch) -> np.ndarray:
        old, new = before[self.output], after[self.output]
        if self.best_first:
            old, new = old[:, 0], new[:, 0]
        if old.shape != new.shape:
            return np.array([old.size, old.size])
        counted = unpadded_positions(old.shape, batch.mask)
        old, new = old[counted], new[counted]
        answers: float = len(old)
        if answers > len(batch.rows):  # They are of tokens or pixels, so leave out the background.
            background = np.unique(old, return_counts=True)[1].max()
            answers = max(answers - background, _LEAST_FOREGROUND * answers)
        return np.array([min((old != new).sum(), answers), answers])


def _log(shares: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(shares, np.finfo(np.float32).tiny))
