"""Choose one option for every site, of all techniques at once, to lose least at a given cost.

The sites' losses are taken to add up. Their costs do not, since sites share layers (see `pricing`).
The problem is solved in two steps:

1. Lagrangian relaxation. For a *rate*, which is the loss that one unit of cost is worth, find the
   plan that minimises `loss + rate * cost`. That is done by coordinate descent: each site in turn
   takes its best option, while the others stay. A rising rate gives ever cheaper plans, and so
   traces the *frontier* of loss against cost.
2. The frontier has gaps, so its nearest plan may leave some of a cost limit unspent. Starting from
   the plans on either side of the limit, a knapsack spends the rest.

The sites that change positions are left to `joint`.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ndspark.compress.graph.footprint import Change, Footprint
from ndspark.compress.plan import knapsack
from ndspark.compress.plan.knapsack import KnapsackItems
from ndspark.compress.plan.pricing import PlanPricer, PriceOfPiece

Plan = tuple[int, ...]  # the index of each site's option

_RATE_STEPS = 48
_BISECTIONS = 5
_MAX_COARSE_OPTIONS = 40  # The descent tries only this many of a site's options.
_KNAPSACK_REACH = 0.06  # The knapsack may change one site's cost by this share of the limit.


class SiteOptions(NamedTuple):
    """The loss and the footprint of each option of one site."""

    losses: Sequence[float]
    footprints: Sequence[Footprint]


class _FrontierPoint(NamedTuple):
    rate: float
    plan: Plan


class Allocation:
    """Finds the plans that trade loss against cost best. Sites are known by their indices."""

    def __init__(self, sites: Sequence[SiteOptions], price: PriceOfPiece) -> None:
        self._pricer = PlanPricer([site.footprints for site in sites], price)
        self._losses = [np.array(site.losses, float) for site in sites]
        self.least_loss: Plan = tuple(int(losses.argmin()) for losses in self._losses)
        # The knapsack chooses among a site's useful options, and the descent among a few of those.
        self._useful_options = [self._find_useful_options(site) for site in range(len(sites))]
        self._coarse_options = [_thin_out(options) for options in self._useful_options]

    def cost(self, plan: Sequence[int]) -> float:
        return self._pricer.cost(plan)

    def loss(self, plan: Sequence[int]) -> float:
        return float(sum(losses[option] for losses, option in zip(self._losses, plan, strict=True)))

    def changes(self, plan: Plan) -> Mapping[str, Change]:
        """Return what a plan does to each layer and passage that any site can change."""
        return self._pricer.changes(plan)

    @property
    def frontier(self) -> list[Plan]:
        """Plans by falling cost, from the one that loses least to the cheapest."""
        return [point.plan for point in self._frontier]

    def scaled(self, positions: Mapping[str, float]) -> "Allocation":
        """Return the allocation in which each piece costs only this share of its price.

        Tracing a frontier is slow, so it starts from this one's plans, at rates that make up for
        the lower costs.
        """
        scaled = copy.copy(self)
        scaled._pricer = self._pricer.scaled(positions)
        scaled._independent_sets = self._independent_sets
        cheapest = self._frontier[-1].plan
        saving, scaled_saving = (
            one.cost(self.least_loss) - one.cost(cheapest) for one in (self, scaled)
        )
        factor = saving / scaled_saving if scaled_saving > 0 else 1
        scaled._frontier = [_FrontierPoint(rate * factor, plan) for rate, plan in self._frontier]
        return scaled

    def cheapest_within(self, limit: float, loss_of: Callable[[Plan], float]) -> Plan:
        """Return the frontier's last plan whose loss is within a limit, or else its first."""
        return self._bracket(lambda plan: loss_of(plan) > limit)[0]

    def _bracket(self, condition: Callable[[Plan], bool]) -> tuple[Plan, Plan]:
        """Return the last plan along the frontier that fails a condition, and the first to meet it.

        If the first plan already meets it, or none does, that end of the frontier is given twice.
        """
        points = self._frontier
        first = next((index for index, point in enumerate(points) if condition(point.plan)), None)
        if first is None:
            return points[-1].plan, points[-1].plan
        if first == 0:
            return points[0].plan, points[0].plan
        failing, meeting = points[first - 1], points[first]
        for _ in range(_BISECTIONS):
            # Bisect on a logarithmic scale, on which the first rate of zero needs a floor.
            rate = (max(failing.rate, meeting.rate / 100) * meeting.rate) ** 0.5
            middle = _FrontierPoint(rate, self._descend(failing.plan, rate))
            if condition(middle.plan):
                meeting = middle
            else:
                failing = middle
        return failing.plan, meeting.plan

    def best_within(self, limit: float) -> Plan:
        """Return the plan that loses least within a cost limit, or else the cheapest."""
        over, under = self._bracket(lambda plan: self.cost(plan) <= limit)
        if over == under:
            return under
        plans = [under, self._spend_limit(over, limit), self._spend_limit(under, limit)]
        return min((plan for plan in plans if self.cost(plan) <= limit), key=self.loss)

    def _find_useful_options(self, site: int) -> tuple[int, ...]:
        """Return a site's options, or if they are many, those on its own Pareto front."""
        losses = self._losses[site]
        options = tuple(range(len(losses)))
        costs = self._pricer.option_costs(site, options, self.least_loss)
        front = tuple(knapsack.pareto_front(costs, losses).tolist())
        return front if len(options) > _MAX_COARSE_OPTIONS else options

    @functools.cached_property
    def _frontier(self) -> list[_FrontierPoint]:
        points = [_FrontierPoint(0.0, self.least_loss)]
        for rate in self._rates():
            last = points[-1].plan
            plan = self._descend(last, rate)
            if self.cost(plan) < self.cost(last):
                points.append(_FrontierPoint(rate, plan))
        return points

    def _rates(self) -> list[float]:
        """Return rising rates, which span those at which any option becomes worth its loss."""
        break_even_rates = []
        for site, options in enumerate(self._coarse_options):
            costs = self._pricer.option_costs(site, options, self.least_loss)
            losses = self._losses[site][list(options)]
            savings = costs[losses.argmin()] - costs
            extra_losses = np.maximum(losses - losses.min(), 1e-15)
            saves = savings > 0
            break_even_rates += (extra_losses[saves] / savings[saves]).tolist()
        if not break_even_rates:
            return []
        low, high = np.quantile(break_even_rates, [0.01, 1])
        # An option saves less once its neighbours are cut, so the rates go well past the highest.
        # At the last two, only cost counts.
        rates = np.geomspace(max(low, high * 1e-9) / 2, high * 30, _RATE_STEPS)
        return [*rates, high * 1e4, high * 1e8]

    def _descend(self, start: Plan, rate: float) -> Plan:
        """Lower `loss + rate * cost` by two sweeps of coordinate descent."""
        plan = list(start)
        for site in range(len(plan)):
            plan[site] = self._best_option(site, plan, rate)
        for site in range(len(plan)):
            plan[site] = self._best_option(site, plan, rate)
            plan = self._try_choosing_first(site, plan, rate)
        return tuple(plan)

    def _best_option(self, site: int, plan: Sequence[int], rate: float) -> int:
        options = self._coarse_options[site]
        costs = self._pricer.option_costs(site, options, plan)
        objectives = self._losses[site][list(options)] + rate * costs
        return options[int(objectives.argmin())]

    def _try_choosing_first(self, site: int, plan: list[int], rate: float) -> list[int]:
        """Let a site choose before its neighbours do, and return that plan if it is better.

        This escapes a local minimum. Once a layer is pruned, factorising it may save too little,
        even though factorising it and not pruning it would have been best.
        """
        neighbours = self._pricer.neighbours[site]
        changed = [other for other in neighbours if plan[other] != self.least_loss[other]]
        if not changed:
            return plan
        alternative = list(plan)
        for other in changed:
            alternative[other] = self.least_loss[other]
        alternative[site] = self._best_option(site, alternative, rate)
        if alternative[site] == plan[site]:
            return plan
        involved = [*changed, site]
        for other in involved:
            alternative[other] = self._best_option(other, alternative, rate)
        pieces = dict.fromkeys(name for other in involved for name in self._pricer.pieces[other])

        def objective(compared: Sequence[int]) -> float:
            return self.loss(compared) + rate * self._pricer.cost(compared, pieces)

        return alternative if objective(alternative) < objective(plan) else plan

    def _spend_limit(self, start: Plan, limit: float) -> Plan:
        """Improve a plan near the limit, by a knapsack over each set of independent sites."""
        plan = start
        for sites in self._independent_sets:
            solved = self._solve_knapsack(sites, plan, limit)
            is_better = self.cost(plan) > limit or self.loss(solved) < self.loss(plan)
            if is_better and self.cost(solved) <= limit:
                plan = solved
        return plan

    def _solve_knapsack(self, sites: Sequence[int], plan: Plan, limit: float) -> Plan:
        """Choose anew for sites that share no piece, and whose costs therefore do add up."""
        other_cost = self.cost(plan)  # In the end, this is the cost of all but these sites' pieces.
        # A site's costs assume that its neighbours stay, so it may move only a little.
        reach = max(_KNAPSACK_REACH * limit, 2 * abs(other_cost - limit))
        lists, nearby_options = [], []
        for site in sites:
            options = self._useful_options[site]
            costs = self._pricer.option_costs(site, options, plan)
            current_cost = costs[options.index(plan[site])]
            is_near = np.abs(costs - current_cost) <= reach
            nearby = np.array(options)[is_near]
            nearby_options.append(nearby)
            lists.append(KnapsackItems(costs[is_near], self._losses[site][nearby]))
            other_cost -= current_cost
        solved = list(plan)
        chosen = knapsack.solve(lists, limit - other_cost)
        for site, nearby, index in zip(sites, nearby_options, chosen, strict=True):
            solved[site] = int(nearby[index])
        return tuple(solved)

    @functools.cached_property
    def _independent_sets(self) -> list[list[int]]:
        """Split the sites into sets without neighbours, by greedy graph colouring.

        Sites with more options go first, so that the first set can spend a limit most finely.
        """
        sets: list[list[int]] = []
        sites = range(len(self._losses))
        for site in sorted(sites, key=lambda site: -len(self._useful_options[site])):
            neighbours = set(self._pricer.neighbours[site])
            for members in sets:
                if neighbours.isdisjoint(members):
                    members.append(site)
                    break
            else:
                sets.append([site])
        return sets


def _thin_out(options: tuple[int, ...]) -> tuple[int, ...]:
    """Return evenly spaced options, with the first and the last among them."""
    places = np.linspace(0, len(options) - 1, _MAX_COARSE_OPTIONS).round().astype(int)
    return tuple(options[place] for place in np.unique(places))
