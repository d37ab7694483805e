"""The progress of a training run, saved in the cache as plain arrays."""

from dataclasses import dataclass, field

import numpy as np

from ndspark.compress.analysis.cache import MeasurementCache
from ndspark.compress.graph.network import Tensors


@dataclass
class TrainingCheckpoint:
    """What is needed to resume a training run, and to take its best result.

    The optimiser's state is left out, so a resumed run starts that afresh.
    """

    learning_rate: float = 0.0  # This is the peak of the schedule.
    # The step and the held-out score of each evaluation. The first is from before any training.
    curve: list[tuple[int, float]] = field(default_factory=list)
    # The trained constants at the last evaluation, in float32. It is empty at the start and end.
    last: Tensors = field(default_factory=dict)
    # The constants that scored best, in the network's types. It is empty until training has helped.
    best: Tensors = field(default_factory=dict)

    @property
    def step(self) -> int:
        """The number of steps that had been taken at the last evaluation."""
        return self.curve[-1][0] if self.curve else 0

    def save(self, cache: MeasurementCache, name: str) -> None:
        arrays = {
            **{f"last/{constant}": array for constant, array in self.last.items()},
            **{f"best/{constant}": array for constant, array in self.best.items()},
            "curve": np.array(self.curve),
            "rate": self.learning_rate,
        }
        cache.put(name, arrays)

    @classmethod
    def load(cls, cache: MeasurementCache, name: str) -> "TrainingCheckpoint":
        """Read a checkpoint. If it is missing or damaged, return that of a run not yet begun."""
        arrays = cache.get(name)  # The cache treats a damaged entry as missing.
        if not arrays:
            return cls()
        return cls(
            learning_rate=float(arrays["rate"]),
            curve=[(int(step), float(score)) for step, score in arrays["curve"]],
            last=_with_prefix(arrays, "last/"),
            best=_with_prefix(arrays, "best/"),
        )


def _with_prefix(arrays: Tensors, prefix: str) -> Tensors:
    """Return the arrays whose names have this prefix, named without it."""
    return {
        name.removeprefix(prefix): array
        for name, array in arrays.items()
        if name.startswith(prefix)
    }
