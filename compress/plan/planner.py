"""Join the techniques' options to a budget's prices, and answer a search's questions about plans.

A plan is the index of one option for each site.
"""

import functools
from collections.abc import Collection, Mapping, Sequence

from ndspark.compress.analysis.offers import SensitivityCurve
from ndspark.compress.graph.footprint import Candidate, Change, Footprint, Site
from ndspark.compress.plan.allocate import Allocation, Plan, SiteOptions
from ndspark.compress.plan.budgets import Budget
from ndspark.compress.plan.joint import JointAllocation
from ndspark.compress.plan.scaling import ScalingSite, scaling_footprints
from ndspark.compress.plan.schedules import Chain, Step
from ndspark.compress.techniques.base import Option, Pick, Technique, WorkingModel
from ndspark.compress.techniques.choosing import position_techniques
from ndspark.compress.techniques.positions import PositionTechnique


class Planner:
    """Knows every plan's predicted loss and its price, which is the sum of its pieces' costs."""

    def __init__(
        self,
        working: WorkingModel,
        techniques: Mapping[str, Technique],
        options: Mapping[Site, Sequence[Option]],
        budget: Budget,
        curves: Mapping[Site, SensitivityCurve] | None = None,
    ) -> None:
        self.options = options
        self._curves, self._budget = curves, budget
        self._layers = {layer.name: layer for layer in working.layers}
        self._passages = {site.passage.name: site.passage for site in options if site.passage}
        self._techniques = techniques
        self._scaling_footprints: Mapping[tuple[Site, Candidate], Footprint] = {}
        if scaling := _scaling_sites(techniques, options, curves):
            assert budget.baseline.costs
            self._scaling_footprints, passages = scaling_footprints(
                working, scaling, list(self._passages.values()), budget.baseline.costs
            )
            self._passages |= {passage.name: passage for passage in passages}
        choices = [
            SiteOptions(
                [option.loss - option.worth for option in offered],
                [self.footprint(site, option.candidate) for option in offered],
            )
            for site, offered in options.items()
        ]
        self.allocation: Allocation | JointAllocation
        if scaling:
            self.allocation = JointAllocation(choices, self._chains(), self._price_of_piece)
        else:
            self.allocation = Allocation(choices, self._price_of_piece)

    def footprint(self, site: Site, candidate: Candidate | None) -> Footprint:
        """Return what a candidate does to each layer and passage."""
        if candidate is None:
            return {}
        if (site, candidate) in self._scaling_footprints:
            return self._scaling_footprints[site, candidate]
        return self._techniques[site.technique].footprint(site, candidate)

    def _chains(self) -> list[Chain]:
        sites = list(self.options)

        def loss_after(technique: PositionTechnique, step: Step, earlier: Step) -> float:
            site, earlier_site = sites[step[0]], sites[earlier[0]]
            option, earlier_option = (
                self.options[site][step[1]],
                self.options[earlier_site][earlier[1]],
            )
            if self._curves is None:
                return option.loss
            picks = self._pick(site, option), self._pick(earlier_site, earlier_option)
            return max(technique.loss_after(*picks, self._curves[site]), 0.0)

        return [
            Chain(
                [index for index, site in enumerate(sites) if site.technique == name],
                functools.cache(functools.partial(loss_after, technique)),
            )
            for name, technique in position_techniques(self._techniques).items()
        ]

    def _pick(self, site: Site, option: Option) -> Pick:
        assert option.candidate is not None
        return Pick(site, option.candidate, self._curves[site].facts if self._curves else {})

    def _price_of_piece(self, name: str, change: Change) -> float:
        if name in self._passages:
            return self._budget.passage(self._passages[name]) * change.share
        if name in self._layers:
            return self._budget.layer(self._layers[name], change)
        return 0.0 if change.overhead is None else self._budget.overhead(change.overhead)

    @property
    def least_loss(self) -> Plan:
        return self.allocation.least_loss

    @property
    def cheapest(self) -> Plan:
        return self.allocation.frontier[-1]

    @property
    def changeable_cost(self) -> float:
        """What the pieces that some site may change cost in the original."""
        pieces = self.allocation.changes(self.least_loss)
        return sum(self._price_of_piece(name, Change()) for name in pieces)

    def price(self, plan: Plan) -> float:
        return self.allocation.cost(plan)

    def loss(self, plan: Plan) -> float:
        """Return a plan's predicted loss, with no credit for the precisions that were asked for."""
        worth = sum(option.worth for option in self.chosen(plan).values())
        return max(self.allocation.loss(plan) + worth, 0.0)

    def best_within(self, price: float) -> Plan:
        """Return the plan that loses least at this price."""
        return self.allocation.best_within(price)

    def cheapest_within_loss(self, loss: float) -> Plan:
        return self.allocation.cheapest_within(loss, self.loss)

    def only_at(self, plan: Plan, sites: Collection[Site]) -> Plan:
        """Return a plan that makes the same changes at these sites, and leaves all the others."""
        return tuple(
            index if site in sites else [option.candidate for option in offered].index(None)
            for (site, offered), index in zip(self.options.items(), plan, strict=True)
        )

    def chosen(self, plan: Plan) -> dict[Site, Option]:
        """Return the option that a plan chooses for each site."""
        return {
            site: offered[index]
            for (site, offered), index in zip(self.options.items(), plan, strict=True)
        }

    def picks(self, plan: Plan) -> list[Pick]:
        """Return the changes that a plan makes. Sites that stay as they are have none."""
        return [
            self._pick(site, option)
            for site, option in self.chosen(plan).items()
            if option.candidate is not None
        ]


def _scaling_sites(
    techniques: Mapping[str, Technique],
    options: Mapping[Site, Sequence[Option]],
    curves: Mapping[Site, SensitivityCurve] | None,
) -> list[ScalingSite]:
    """Return the sites that change positions. The report also needs their measured candidates."""
    of_positions = position_techniques(techniques)
    sites = []
    for site, offered in options.items():
        if site.technique in of_positions:
            candidates = [option.candidate for option in offered if option.candidate is not None]
            candidates += curves[site].measured if curves else []
            technique = of_positions[site.technique]
            sites.append(ScalingSite(site, technique, list(dict.fromkeys(candidates))))
    return sites
