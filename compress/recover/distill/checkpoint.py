"""Where a training has got to, as plain arrays in the cache."""

from dataclasses import dataclass, field

import numpy as np

from ndspark.compress.analysis.cache import MeasurementCache
from ndspark.compress.graph.network import Tensors


@dataclass
class Checkpoint:
    """`curve` has the step and the held-out score of every check. The first is before training."""

    rate: float = 0.0
    curve: list[tuple[int, float]] = field(default_factory=list)
    last: Tensors = field(default_factory=dict)
    best: Tensors = field(default_factory=dict)  # empty while no step has done better than none

    @property
    def step(self) -> int:
        return self.curve[-1][0] if self.curve else 0

    def save(self, cache: MeasurementCache, name: str) -> None:
        arrays = {
            f"{part}/{n}": a for part in ("last", "best") for n, a in vars(self)[part].items()
        }
        cache.put(name, arrays | {"curve": np.array(self.curve), "rate": self.rate})

    @classmethod
    def load(cls, cache: MeasurementCache, name: str) -> "Checkpoint":
        """Return an empty one if there is none, or if it is damaged."""
        arrays = cache.get(name) or {"curve": [], "rate": 0}
        found = cls(
            float(arrays.pop("rate")), [(int(at), float(y)) for at, y in arrays.pop("curve")]
        )
        for key, array in arrays.items():
            part, constant = key.split("/", 1)
            vars(found)[part][constant] = array
        return found
