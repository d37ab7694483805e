"""The figures that say how a model compares with the reference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ndspark.compress.evaluate.answers import ChunkAnswers
from ndspark.compress.evaluate.measures.base import OutputLoss
from ndspark.ml.metrics.intervals import Drop

Figures = dict[str, Any]  # by the report's keys

FIGURES = (
    "accuracy",
    "agreement",
    "drop",
    "drop_error",
    "drop_low",
    "drop_high",
    "cosine",
    "relative_error",
    "rmse",
    "value",
    "divergence",
    "queries",
    "overlap",
    "mixed_agreement",
    "mixed_value",
)


@dataclass(frozen=True)
class Quality:
    """The figures of the reference and of a model, on the same rows."""

    before: Figures
    after: Figures
    collapsed: Sequence[str]  # a sentence for each output that no longer follows the reference's
    losses: Sequence[OutputLoss]
    answers: Sequence[ChunkAnswers] = ()  # in the order of the rows, if the check keeps them

    @property
    def worst_loss(self) -> OutputLoss | None:
        """The loss that is largest beside its limit. An output's first measure says most."""
        firsts = list({loss.output: loss for loss in reversed(self.losses)}.values())
        over_limit = [loss for loss in self.losses if loss.points > loss.limit]
        candidates = [loss for loss in firsts if loss in over_limit] or over_limit or firsts
        return max(candidates, key=lambda loss: loss.points / loss.limit, default=None)


def drop_figures(drop: Drop) -> Figures:
    """Return a drop by the report's keys."""
    return {
        "drop": drop.drop,
        "drop_error": _standard_error(drop),
        "drop_low": drop.low,
        "drop_high": drop.high,
    }


def _standard_error(drop: Drop) -> float:
    """Return the drop's standard error, but no less than its interval implies.

    Where few rows change, the plain standard error is too small, and may be 0. The interval allows
    for that. An ordinary one reaches about 2 standard errors out, so 2.5 leaves that case as it is.
    """
    return max(drop.error, (drop.high - drop.drop) / 2.5)


def finite(figures: Figures) -> Figures:
    """Replace NaN and infinity, which JSON cannot hold, by None."""
    return {
        name: value if value is not None and math.isfinite(value) else None
        for name, value in figures.items()
    }
