"""Measures for outputs whose entries are selected or sorted by value, and so must be matched."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ndspark.compress.evaluate.measures.base import Measure
from ndspark.compress.graph.network import Tensors
from ndspark.ml.feeding.feeder import Batch
from ndspark.ml.metrics.reading.best_matches import best_matches
from ndspark.ml.metrics.reading.boxes import CONFIDENT_SCORE, Detections

_MOST_ENTRIES = 256  # of a row, that are looked for in the other model's


@dataclass(frozen=True)
class ObjectRegret(Measure):
    """The regret of the objects that a detector loses or invents, as a share of those it found.

    An object whose score only just crosses the threshold costs almost nothing. One that is kept
    costs the square of the overlap that its box has lost.
    """

    has_labels: bool
    threshold: float = CONFIDENT_SCORE

    name = "detection"
    needs_equal_shapes = False
    counts_answers = True

    @property
    def outputs(self) -> list[str]:
        return [self.output, "scores", *["labels"] * self.has_labels]

    def fitted(self, answers: list[tuple[Tensors, Batch]]) -> "ObjectRegret":
        """Lower the threshold for a detector that is seldom confident, so that it finds objects."""
        photos = [photo for tensors, batch in answers for photo in self._photos(tensors, batch)]
        best_scores = [photo.scores.max() for photo in photos if photo.scores.size]
        usual_best = np.quantile(best_scores, 0.75) if best_scores else 0
        if not usual_best > 0:
            return self
        return replace(self, threshold=min(CONFIDENT_SCORE, 0.7 * float(usual_best)))

    def observe(self, before: Tensors, after: Tensors, batch: Batch) -> np.ndarray:
        regret = found = 0.0
        for old, new in zip(self._photos(before, batch), self._photos(after, batch), strict=True):
            is_found = old.scores >= self.threshold
            new_scores, overlaps = best_matches(old, is_found, new)
            of_loss = np.minimum(old.scores[is_found] / self.threshold - 1, 1)
            regret += np.where(new_scores < self.threshold, of_loss, (1 - overlaps) ** 2).sum()
            old_scores, _ = best_matches(new, new.scores >= self.threshold, old)
            # An invented object costs no more than the new model's own confidence in it.
            confidence = new.scores[new.scores >= self.threshold] / self.threshold - 1
            regret += np.minimum(1 - old_scores / self.threshold, confidence).clip(0, 1).sum()
            found += max(is_found.sum(), 1)
        return np.array([regret, found])

    def _photos(self, tensors: Tensors, batch: Batch) -> Iterator[Detections]:
        rows = len(batch.mask)
        scores = tensors["scores"].reshape(rows, -1).astype(float)
        boxes = tensors[self.output].reshape(*scores.shape, 4).astype(float)
        labels = tensors["labels"].reshape(scores.shape) if self.has_labels else scores * 0
        for row in range(len(batch.rows)):
            yield Detections(boxes[row], scores[row], labels[row])


@dataclass(frozen=True)
class UnmatchedEntries(Measure):
    """How far each entry of a set is from the nearest in the other model's, both ways round.

    An entry is a vector along the last axis. Its squared distance is a share of the variance of
    each column, and an entry with no match at all counts as wholly lost.
    """

    has_vectors: bool
    deviations: tuple[float, ...] = (1.0,)

    name = "matched entries"
    needs_equal_shapes = False

    def fitted(self, answers: list[tuple[Tensors, Batch]]) -> "UnmatchedEntries":
        entries = np.concatenate([row for one in answers for row in self._rows(*one)])
        if not len(entries):
            return self
        deviations = np.where(entries.std(0) > 0, entries.std(0), 1)
        return replace(self, deviations=tuple(deviations.tolist()))

    def observe(self, before: Tensors, after: Tensors, batch: Batch) -> np.ndarray:
        lost = count = 0.0
        for old, new in zip(self._rows(before, batch), self._rows(after, batch), strict=True):
            for entries, others in ((old, new), (new, old)):
                for entry in entries[:: 1 + len(entries) // _MOST_ENTRIES]:
                    lost += (((others - entry) / self.deviations) ** 2).mean(-1).min(initial=1)
                    count += 1
        return np.array([lost, count])

    def _rows(self, tensors: Tensors, batch: Batch) -> list[np.ndarray]:
        """Return each row's `(entries, columns)`. An output with no batch axis is one set."""
        values = np.nan_to_num(tensors[self.output].astype(float), posinf=0, neginf=0)
        columns = values.shape[-1] if self.has_vectors else 1
        has_rows = values.ndim > 1 + self.has_vectors and len(values) == len(batch.mask)
        return [row.reshape(-1, columns) for row in (values[batch.real] if has_rows else [values])]
