"""Join the techniques' options to a budget's prices, and turn a plan back into picks."""

from collections.abc import Mapping, Sequence

from ndspark.compress.analysis.offers import SensitivityCurve
from ndspark.compress.graph.footprint import Change, Site
from ndspark.compress.plan.allocate import Allocation, Choices, Plan
from ndspark.compress.plan.budgets import Budget
from ndspark.compress.techniques.base import Option, Pick, Technique, WorkingModel


class Planner:
    def __init__(
        self,
        working: WorkingModel,
        techniques: Mapping[str, Technique],
        options: Mapping[Site, Sequence[Option]],
        budget: Budget,
        curves: Mapping[Site, SensitivityCurve] | None = None,
    ) -> None:
        self.options, self._curves, self._budget = options, curves or {}, budget
        self._layers = {layer.name: layer for layer in working.layers}
        self._passages = {site.passage.name: site.passage for site in options if site.passage}
        choices = [
            Choices(
                [option.loss - option.worth for option in offered],
                [
                    {}
                    if o.candidate is None
                    else techniques[site.technique].footprint(site, o.candidate)
                    for o in offered
                ],
            )
            for site, offered in options.items()
        ]
        self.allocation = Allocation(choices, self._price)

    def _price(self, name: str, change: Change) -> float:
        if name in self._passages:
            return self._budget.passage(self._passages[name]) * change.share
        return self._budget.layer(self._layers[name], change)

    @property
    def untouched(self) -> float:
        """What the pieces that may change cost now."""
        return sum(
            self._price(name, Change()) for name in self.allocation.changes(self.allocation.best)
        )

    def chosen(self, plan: Plan) -> dict[Site, Option]:
        return {
            site: offered[at]
            for (site, offered), at in zip(self.options.items(), plan, strict=True)
        }

    def loss(self, plan: Plan) -> float:
        return sum(option.loss for option in self.chosen(plan).values())

    def picks(self, plan: Plan) -> list[Pick]:
        return [
            Pick(site, option.candidate, self._curves[site].facts if self._curves else {})
            for site, option in self.chosen(plan).items()
            if option.candidate is not None
        ]
