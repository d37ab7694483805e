"""Measures of how well scores order the rows, for each class against the rest."""

import numpy as np

from ndspark.ml.metrics.answered import Answered
from ndspark.ml.metrics.kinds.counts import OfClasses
from ndspark.ml.metrics.measure import Items, Observation, Parts, Ranked, ratio
from ndspark.ml.metrics.reading.answers import Answers, Marks
from ndspark.ml.tasks.probabilities import Reading


class _OfScores(OfClasses, Ranked):
    what: str

    def observe(self, answered: Answered) -> Observation:
        """Logits rank as their probabilities do, so those two readings are one."""
        seen = {}
        for reading, answers in answered.view(self.reader).items():
            if "probabilities" not in reading:
                seen[reading] = self.items(answers, reading, answered.count)
        return seen

    def items(self, answers: Answers | Marks, reading: Reading, count: int) -> Items:
        classes, scores, members = answers.columns(self.what)
        rows, keys = np.repeat(answers.rows, len(classes)), np.tile(classes, len(scores))
        values = np.column_stack([scores.ravel(), members.ravel()])
        return Items(rows, keys.astype(np.int32), values.astype(np.float64, copy=False))


def _ties(items: Items) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each item's level, from the top score down, and each level's members and others."""
    _, level = np.unique(-items.values[:, 0], return_inverse=True)
    yes = np.bincount(level, items.values[:, 1])
    return level, yes, np.bincount(level) - yes


class Auc(_OfScores):
    what = "AUC"
    undefined = "AUC needs rows of at least two classes, but all have one label."

    def rank(self, items: Items) -> tuple[float, float]:
        _, yes, no = _ties(items)
        pairs = yes.sum() * no.sum()
        return (float(no @ (yes.cumsum() - yes / 2) / pairs), 1.0) if pairs else (0.0, 0.0)

    def effects(self, items: Items) -> Parts:
        """A row moves the area by how far its own share of well-ordered pairs is from it."""
        level, yes, no = _ties(items)
        member = items.values[:, 1] == 1
        if not (yes.sum() and no.sum()):
            return np.zeros(len(level)), np.zeros(len(level))
        above, below = (yes.cumsum() - yes / 2) / yes.sum(), 1 - (no.cumsum() - no / 2) / no.sum()
        area, peers = no @ above / no.sum(), np.where(member, yes.sum(), no.sum()) - 1
        own = np.where(member, below[level], above[level])
        return np.where(peers > 0, ratio(own - area, peers), area), (peers == 0) * 1.0


class AveragePrecision(_OfScores):
    what = "average_precision"
    undefined = "average_precision needs a row that belongs to a class, but none does."

    def rank(self, items: Items) -> tuple[float, float]:
        _, yes, no = _ties(items)
        total = float(yes @ (yes.cumsum() / (yes + no).cumsum()))
        return (total / yes.sum(), 1.0) if yes.any() else (0.0, 0.0)

    def effects(self, items: Items) -> Parts:
        """Leaving a row out changes the precision at its own level and at each one below."""
        level, yes, no = _ties(items)
        member, count = items.values[:, 1] == 1, yes.sum()
        if not count:
            return np.zeros(len(level)), np.zeros(len(level))
        hits, seen = yes.cumsum(), (yes + no).cumsum()
        terms = yes * hits / seen
        before = terms.cumsum() - terms
        fewer, same = ratio(hits - 1, seen - 1), ratio(hits, seen - 1)
        no_member = ratio(before + (yes * fewer)[::-1].cumsum()[::-1] - fewer, count - 1)
        no_other = (before + (yes * same)[::-1].cumsum()[::-1]) / count
        rest = np.where(member, no_member[level], no_other[level])
        return terms.sum() / count - rest, (member & (count == 1)) * 1.0
