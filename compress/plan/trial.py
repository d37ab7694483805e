"""A model that the search has built and measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ndspark.compress.evaluate.answers import ChunkAnswers
from ndspark.compress.evaluate.measures.base import OutputLoss
from ndspark.compress.evaluate.quality import Figures, Quality
from ndspark.compress.evaluate.searches.outcome import SEARCH_MEASURE
from ndspark.compress.graph.network import Network
from ndspark.compress.plan.allocate import Plan
from ndspark.compress.techniques.base import Pick
from ndspark.ml.graph.model.linked import LinkedModel


@dataclass(frozen=True)
class FittedModel:
    """The networks that some picks gave."""

    picks: Sequence[Pick]
    shaped: Network  # cut, factorised and refitted, but still in float
    final: Network  # the same in the chosen precisions
    refitted: Sequence[str]  # the layers whose weights were fitted


@dataclass(frozen=True)
class Trial:
    """A finished model, with its figures and the reference's on the same rows."""

    plan: Plan | None  # The int8 baseline has none.
    model: LinkedModel
    cost: float  # in the budget's own unit
    before: Figures
    after: Figures
    collapsed: Sequence[str] = ()  # sentences on outputs that no longer follow the reference's
    losses: Sequence[OutputLoss] = ()  # of every output, estimated without labels
    timing_spread: float = 0.0  # by what share its slowest timing exceeded its fastest
    missed_latency: str | None = None  # a sentence, if it is slower than noise can explain
    warnings: Sequence[str] = ()  # These say why it is larger or slower than was asked for.
    notes: Sequence[str] = ()
    refitted: Sequence[str] = ()
    fitted: FittedModel | None = None  # It is kept only for distillation, as it takes memory.
    confirmation: Figures | None = None  # its drop on rows that took no part in choosing it
    distillation: Figures | None = None  # what training did, whether or not that was kept
    returned_to_float: Sequence[str] = ()  # the layers that lost too much when they were quantised
    is_original: bool = False  # It is the user's own file.
    answers: Sequence[ChunkAnswers] = ()  # on the rows that choose, if the job builds a cascade
    cascade: "CascadeParts | None" = None  # If it is one, its plan is that of its first model.

    @property
    def is_int8_baseline(self) -> bool:
        return self.plan is None

    @property
    def quality(self) -> Quality:
        return Quality(self.before, self.after, self.collapsed, self.losses)

    @property
    def drop_is_search_agreement(self) -> bool:
        """Whether its drop is in the agreement of a search or an order, and not in a metric."""
        return self.after.get("queries") is not None and self.before["value"] is None

    @property
    def error(self) -> float | None:
        """How far it is from the reference, to choose between two models.

        For a search, that is the agreement lost, since an embedding's relative error counts every
        direction alike. Its root grows in step with a small error, as the relative error does.
        """
        lost = next((loss.points for loss in self.losses if loss.measure == SEARCH_MEASURE), None)
        return self.after["relative_error"] if lost is None else math.sqrt(lost)

    @property
    def failures(self) -> list[str]:
        """The reasons why it is no success, each with the way out."""
        failures = list(self.collapsed)
        if failures:
            failures[-1] += " Keep more of the model, give more data, or distill."
        return [*failures, self.missed_latency] if self.missed_latency else failures

    def with_warning(self, warning: str) -> "Trial":
        return replace(self, warnings=(*self.warnings, warning))


@dataclass(frozen=True)
class CascadeParts:
    """The two models of a cascade, and which rows go on from the first to the second."""

    first: Trial
    second: Trial
    threshold: float  # A row goes on if the gap between its best two scores is less than this.
    share: float  # of the rows that choose
    rows_together: int = 1  # With a fixed batch size, one unsure row sends its whole batch on.

    @property
    def second_runs(self) -> float:
        """The share of the rows that the second model computes."""
        return 1 - (1 - self.share) ** self.rows_together
