"""A model that the search has built and measured."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ndspark.compress.evaluate.quality import Figures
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
    collapsed: Sequence[str] = ()  # warnings about outputs that no longer follow the reference's
    search_warnings: Sequence[str] = ()  # warnings about a budget or a drop that was not met
    notes: Sequence[str] = ()
    refitted: Sequence[str] = ()
    fitted: FittedModel | None = None  # It is kept only for distillation, as it takes memory.
    confirmation: Figures | None = None  # its drop on rows that took no part in choosing it
    distillation: Figures | None = None  # what training did, whether or not that was kept

    @property
    def is_int8_baseline(self) -> bool:
        return self.plan is None

    @property
    def warnings(self) -> list[str]:
        return [*self.collapsed, *self.search_warnings]

    def with_warning(self, warning: str) -> "Trial":
        return replace(self, search_warnings=(*self.search_warnings, warning))
