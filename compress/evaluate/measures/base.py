"""The interface of a measure, and the loss that it finds."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from ndspark.compress.graph.network import Tensors
from ndspark.ml.feeding.feeder import Batch


class OutputLoss(NamedTuple):
    """What a model loses on one output, by one measure."""

    output: str
    measure: str  # what the points are of, in words
    points: float
    limit: float  # Up to so many points, the model counts as having kept its quality.
    smooth_points: float  # This varies less from row to row, and so can rank layers on few rows.
    counts_answers: bool  # The points are a share of the answers, as those of an accuracy are.
    has_collapsed: bool


@dataclass(frozen=True)
class Measure(ABC):
    """Compares one output of two models. It is small, and travels with the tasks."""

    output: str
    # What the reference loses against a second run of itself, if it draws random numbers.
    noise: float = field(default=0.0, kw_only=True)

    name: ClassVar[str]
    """What its points are of, to follow "points of" in a sentence."""

    counts_answers: ClassVar[bool] = False

    needs_equal_shapes: ClassVar[bool] = True
    """Whether all is lost if the two outputs differ in shape."""

    has_one_scale: ClassVar[bool] = False
    """Whether the output's parts compete or add up, so that each matters as much as it varies."""

    collapse_points: ClassVar[float] = 50.0
    """An output that loses so many points no longer follows the reference's."""

    @property
    def outputs(self) -> list[str]:
        """All the outputs that it reads."""
        return [self.output]

    @property
    def limit(self) -> float:
        """The points that stand for a true loss of about one point."""
        return 2.0

    @abstractmethod
    def observe(self, before: Tensors, after: Tensors, batch: Batch) -> np.ndarray:
        """Return sums over one batch, to be added to those of the others."""

    def linearised(self, values: np.ndarray) -> np.ndarray:
        """Return the output on a scale where its variance means something, to judge a collapse."""
        return values

    def points(self, sums: np.ndarray) -> float:
        """Return the loss. By default the first sum is what was lost, and the second the whole."""
        return float(100 * sums[0] / sums[1]) if sums[1] else 0.0

    def smooth_points(self, sums: np.ndarray) -> float:
        return self.points(sums)

    def loss(self, sums: np.ndarray) -> OutputLoss:
        """Return the loss over all the rows. Sums that are NaN mean that all is lost."""
        with np.errstate(all="ignore"):
            estimates = [self.points(sums), self.smooth_points(sums)]
        points, smooth_points = np.nan_to_num(estimates, nan=100, posinf=100).tolist()
        noise = 2 * self.noise  # It was measured on few rows, so it gets a margin.
        has_collapsed = points >= self.collapse_points + noise
        limit = self.limit + noise
        return OutputLoss(
            self.output, self.name, points, limit, smooth_points, self.counts_answers, has_collapsed
        )
