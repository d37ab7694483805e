"""Find a cascade's drop at any threshold, from its two models' answers and without running them."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ndspark.compress.cascade.gate import measure_gaps
from ndspark.compress.evaluate.answers import ChunkAnswers
from ndspark.compress.evaluate.check import QualityCheck
from ndspark.compress.evaluate.quality import Figures, drop_figures, finite
from ndspark.ml.metrics.local_evaluator import ChunkObservation, drop_between
from ndspark.ml.metrics.predictions import Predictions


class MixedAnswers:
    """Two models' answers for the same rows. A row whose gap is under a threshold goes on."""

    def __init__(
        self,
        check: QualityCheck,
        first: Sequence[ChunkAnswers],
        second: Sequence[ChunkAnswers] | None,
    ) -> None:
        """With no `second`, the rows go on to the reference."""
        self.gaps = measure_gaps(first, check.class_scores)
        self._metric, self._first = check.drop_metric, first
        self._second = [chunk.reference for chunk in first]
        if second is not None:
            self._second = [chunk.model for chunk in second]
        self._of_reference = [self._observe(chunk.reference) for chunk in first]

    def share(self, threshold: float) -> float:
        """Return the share of the rows that go on."""
        return float(np.mean(self.gaps < threshold))

    def drop(self, threshold: float) -> Figures:
        """Return the drop and its interval, by the report's keys."""
        ends = np.cumsum([chunk.model.count for chunk in self._first])
        by_chunk = np.split(self.gaps < threshold, ends[:-1])
        observed = []
        for chunk, second, goes_on in zip(self._first, self._second, by_chunk, strict=True):
            outputs = {name: np.array(rows) for name, rows in chunk.model.outputs.items()}
            for name, rows in outputs.items():
                rows[goes_on] = np.asarray(second.outputs[name])[goes_on]
            mixed = replace(chunk.model, outputs=outputs, baseline=chunk.reference, _cache={})
            observed.append(self._observe(mixed))
        return finite(drop_figures(drop_between(self._metric, self._of_reference, observed)))

    def thresholds_from(self, least: float) -> list[float]:
        """Return `least`, and above it a threshold for each different set of rows to go on.

        Each lies midway between two gaps, where rounding is least likely to move a row across it.
        """
        gaps = np.unique(self.gaps).astype(np.float64)
        between = ((gaps[:-1] + gaps[1:]) / 2).astype(np.float32)
        return [least, *between[between > least].tolist()]

    def least_threshold(
        self, points: float, standard_errors: float, least: float = 0.0
    ) -> float | None:
        """Return the least threshold whose drop stays so many standard errors within `points`.

        There is none if every row must go on. At 0, no row does.
        """

        def passes(threshold: float) -> bool:
            figures = self.drop(threshold)
            if figures["drop"] is None or figures["drop_error"] is None:
                return False
            return figures["drop"] + standard_errors * figures["drop_error"] <= points

        if passes(least):
            return least
        thresholds = self.thresholds_from(least)
        index = bisect.bisect_left(thresholds, True, lo=1, key=passes)
        return thresholds[index] if index < len(thresholds) else None

    def _observe(self, predictions: Predictions) -> ChunkObservation:
        return ChunkObservation(predictions.count, self._metric.observe(predictions))
