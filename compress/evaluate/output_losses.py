"""Add up, batch by batch, what a model loses on every output, and whether any has collapsed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ndspark.compress.evaluate import collapse
from ndspark.compress.evaluate.measures.base import Measure, OutputLoss
from ndspark.compress.graph.network import Tensors
from ndspark.compress.graph.patches import unpadded_positions
from ndspark.ml.feeding.feeder import Batch
from ndspark.ml.graph.model.binding import Port


@dataclass
class OutputSums:
    """What has been seen of both models' outputs on some rows. Those of different rows merge."""

    by_measure: dict[int, np.ndarray] = field(default_factory=dict)  # by the measure's index
    slices: collapse.SliceSums = field(default_factory=dict)
    not_finite: set[str] = field(default_factory=set)  # outputs with a new NaN or infinity

    def add_batch(
        self,
        measures: Sequence[Measure],
        stable_outputs: Sequence[Port],
        before: Tensors,
        after: Tensors,
        batch: Batch,
    ) -> None:
        before, after = as_arrays(before), as_arrays(after)
        self.not_finite.update(
            name for name in before if _lost_finite_values(before[name], after[name], batch)
        )
        with np.errstate(all="ignore"):
            sums = [_observe(measure, before, after, batch) for measure in measures]
        self._add(dict(enumerate(sums)))
        first_measures = {measure.output: measure for measure in reversed(measures)}
        for port in stable_outputs:
            old, new = before[port.name], after[port.name]
            if measure := first_measures.get(port.name):
                old, new = measure.linearised(old), measure.linearised(new)
            collapse.add_batch(self.slices, port, old, new, batch.mask)

    def merge(self, other: "OutputSums") -> None:
        self._add(other.by_measure)
        collapse.merge_sums(self.slices, other.slices)
        self.not_finite |= other.not_finite

    def _add(self, sums: Mapping[int, np.ndarray]) -> None:
        for index, addend in sums.items():
            self.by_measure[index] = self.by_measure.get(index, 0) + addend

    def losses(self, measures: Sequence[Measure]) -> list[OutputLoss]:
        return [measures[index].loss(sums) for index, sums in self.by_measure.items()]

    def collapses(self, measures: Sequence[Measure]) -> list[str]:
        """Return a sentence for each output that no longer follows the reference's."""
        places = {loss.output: "" for loss in self.losses(measures) if loss.has_collapsed}
        on_one_scale = {measure.output for measure in measures if measure.has_one_scale}
        places |= collapse.collapsed_places(self.slices, on_one_scale)
        return [
            collapse.describe(name, places.get(name, ""), is_finite=name not in self.not_finite)
            for name in sorted({*places, *self.not_finite})
        ]


def as_arrays(outputs: Mapping[str, Any]) -> Tensors:
    """Turn scikit-learn's `{class: probability}` into a matrix, and join a sequence of tensors."""
    arrays = {}
    for name, output in outputs.items():
        if isinstance(output, np.ndarray):
            arrays[name] = output
        elif output and isinstance(output[0], Mapping):
            arrays[name] = np.array([[row[key] for key in sorted(row)] for row in output])
        else:
            arrays[name] = np.concatenate([np.ravel(part) for part in output or [()]])
    return arrays


def _observe(measure: Measure, before: Tensors, after: Tensors, batch: Batch) -> np.ndarray:
    if measure.needs_equal_shapes and before[measure.output].shape != after[measure.output].shape:
        return np.nan * measure.observe(before, before, batch)
    return measure.observe(before, after, batch)


def _lost_finite_values(old: np.ndarray, new: np.ndarray, batch: Batch) -> bool:
    if new.dtype.kind != "f" or np.isfinite(new).all():
        return False
    if old.shape != new.shape:
        return bool(np.isfinite(old).all())
    return bool(
        (np.isfinite(old) & ~np.isfinite(new) & unpadded_positions(old.shape, batch.mask)).any()
    )
