"""What a search looks for, and the sizes that bound the memory of its tasks."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from ndspark.spark_ext.errors import UserError, unknown
from ndspark.spark_ext.numeric.similarity import MEASURES


@dataclass(frozen=True)
class MemoryLimits:
    """The most that the driver or a task holds at once. One row is held even if it is larger."""

    piece_bytes: int = 2**25
    """The vectors that are sent to every task."""

    block_numbers: int = 2**22
    """The numbers of the vectors that a task has gathered from its own rows."""

    rows: int = 2**16
    """The rows of a piece or of a block, whose keys take memory too."""

    few_rows: int = 2**12
    """The rows that the driver reads before it knows how many there are."""

    results: int = 2**19
    """The neighbours of all the queries in a piece or in a block."""


@dataclass(frozen=True)
class NeighbourOptions:
    """The options of `nearest`."""

    k: int = 10
    measure: str = "cosine"
    min_score: float | None = None

    larger_keys_first: bool = False
    """Whether the larger key wins a tie, as it does in trec_eval."""

    limits: MemoryLimits = MemoryLimits()

    def __post_init__(self) -> None:
        if isinstance(self.k, bool) or not isinstance(self.k, Integral) or self.k < 1:
            raise UserError(f"k is {self.k!r}, expected a whole number from 1.")
        if self.measure not in MEASURES:
            raise unknown("measure", str(self.measure), MEASURES)
        if self.min_score is not None:
            self._check_min_score(self.min_score)

    def _check_min_score(self, score: float) -> None:
        if isinstance(score, bool) or not isinstance(score, Real) or math.isnan(score):
            raise UserError(f"min_score is {score!r}, expected a number.")
        if self.measure == "cosine" and score > 1:
            raise UserError(f"min_score is {score}, but no cosine is above 1.")
        if self.measure == "l2" and score > 0:
            raise UserError(
                f"min_score is {score}, but the score of l2 is minus the distance. "
                f"For the neighbours within that distance, give -{score}."
            )

    @property
    def lowest_score(self) -> float:
        return -math.inf if self.min_score is None else float(self.min_score)

    @property
    def queries_at_once(self) -> int:
        """The most queries whose neighbours may be held together."""
        return max(1, self.limits.results // int(self.k))
