"""Choose an option for every site, of all techniques at once, to lose least at each cost.

Losses are taken to add up. Costs do not: a pruned layer gains less from low rank. So each site in
turn takes its best option at a given exchange rate of cost for loss, with the others as they are.
A rising rate traces the frontier, and a knapsack then spends a limit exactly.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ndspark.compress.graph.footprint import Change, Footprint, combine_changes
from ndspark.compress.plan import knapsack

Plan = tuple[int, ...]  # the index of each site's option
Price = Callable[[str, Change], float]

_RATES = 48
_COARSE = 40  # options of a site that the frontier is traced with
_REACH = 0.06  # of a limit: how far the knapsack may move one site
_NOTHING = Change()


class SiteOptions(NamedTuple):
    """A site's options."""

    losses: Sequence[float]
    footprints: Sequence[Footprint]


class Allocation:
    """`price` gives the cost of a layer or a passage by name. Sites may share those pieces."""

    def __init__(self, sites: Sequence[SiteOptions], price: Price) -> None:
        self._sites, self._price = sites, functools.cache(price)
        self._losses = [np.array(site.losses, float) for site in sites]
        self._pieces = [
            list(dict.fromkeys(n for f in site.footprints for n in f)) for site in sites
        ]
        self._owners: dict[str, list[int]] = {}
        for index, names in enumerate(self._pieces):
            for name in names:
                self._owners.setdefault(name, []).append(index)
        self._neighbours = [
            sorted({other for name in names for other in self._owners[name]} - {index})
            for index, names in enumerate(self._pieces)
        ]
        self._costs_of = functools.cache(self._priced)
        self.least_loss: Plan = tuple(int(losses.argmin()) for losses in self._losses)
        self._useful, self._coarse = list[tuple[int, ...]](), list[tuple[int, ...]]()
        for index, losses in enumerate(self._losses):
            every = tuple(range(len(losses)))
            useful = knapsack.efficient(self._costs(index, self.least_loss, every), losses)
            useful = useful if len(losses) > _COARSE else np.arange(len(losses))
            picks = np.unique(np.linspace(0, len(useful) - 1, _COARSE).round().astype(int))
            self._useful.append(tuple(useful.tolist()))
            self._coarse.append(tuple(useful[picks].tolist()))

    def cost(self, plan: Plan) -> float:
        return self._cost(plan, self._owners)

    def loss(self, plan: Plan) -> float:
        return float(sum(losses[at] for losses, at in zip(self._losses, plan, strict=True)))

    def changes(self, plan: Plan) -> Mapping[str, Change]:
        return {name: self._change(name, plan) for name in self._owners}

    def _change(self, name: str, plan: Sequence[int], but: int = -1) -> Change:
        owners = (index for index in self._owners[name] if index != but)
        return combine_changes(
            self._sites[at].footprints[plan[at]].get(name, _NOTHING) for at in owners
        )

    def _cost(self, plan: Sequence[int], names: Iterable[str]) -> float:
        return sum(self._price(name, self._change(name, plan)) for name in names)

    def _costs(self, index: int, plan: Sequence[int], options: tuple[int, ...]) -> np.ndarray:
        """Return what the site's pieces cost with each of these options, the others staying."""
        names = self._pieces[index]
        each = (self._costs_of(index, n, self._change(n, plan, index), options) for n in names)
        return sum(each, np.zeros(len(options)))

    def _priced(
        self, index: int, name: str, others: Change, options: tuple[int, ...]
    ) -> np.ndarray:
        own = (self._sites[index].footprints[at].get(name, _NOTHING) for at in options)
        return np.array(
            [self._price(name, combine_changes([others, change])) for change in own], float
        )

    def _move(self, index: int, plan: list[int], rate: float) -> None:
        options = self._coarse[index]
        scores = self._losses[index][list(options)] + rate * self._costs(index, plan, options)
        plan[index] = options[int(scores.argmin())]

    def _descend(self, start: Plan, rate: float) -> Plan:
        """A site also tries choosing before its neighbours, who may have taken its gains."""
        plan = list(start)
        for index in range(len(plan)):
            self._move(index, plan, rate)
        for index, neighbours in enumerate(self._neighbours):
            self._move(index, plan, rate)
            if not (
                moved := [other for other in neighbours if plan[other] != self.least_loss[other]]
            ):
                continue
            other = [self.least_loss[at] if at in moved else pick for at, pick in enumerate(plan)]
            self._move(index, other, rate)
            if other[index] != plan[index]:
                for at in (*moved, index):
                    self._move(at, other, rate)
                names = dict.fromkeys(name for at in (*moved, index) for name in self._pieces[at])
                now, then = (
                    self.loss(tuple(p)) + rate * self._cost(p, names) for p in (plan, other)
                )
                plan = other if then < now else plan
        return tuple(plan)

    @functools.cached_property
    def _traced(self) -> list[tuple[float, Plan]]:
        """Rates and their plans, by falling cost, from the best plan to the cheapest."""
        slopes = []
        for index, options in enumerate(self._coarse):
            costs = self._costs(index, self.least_loss, options)
            losses = self._losses[index][list(options)]
            saved, lost = costs[losses.argmin()] - costs, losses - losses.min()
            slopes += (np.maximum(lost[saved > 0], 1e-15) / saved[saved > 0]).tolist()
        traced = [(0.0, self.least_loss)]
        if slopes:
            low, high = np.quantile(slopes, [0.01, 1])
            rates = np.geomspace(max(low, high * 1e-9) / 2, high * 30, _RATES)
            for rate in (*rates, high * 1e4, high * 1e8):
                plan = self._descend(traced[-1][1], rate)
                if self.cost(plan) < self.cost(traced[-1][1]):
                    traced.append((rate, plan))
        return traced

    @property
    def frontier(self) -> list[Plan]:
        return [plan for _, plan in self._traced]

    def bracket(self, reached: Callable[[Plan], bool]) -> tuple[Plan, Plan]:
        """Return the last plan before the frontier reaches a condition, and the first that does."""
        traced = self._traced
        at = next((at for at, (_, plan) in enumerate(traced) if reached(plan)), None)
        if not at:
            return (traced[-1 if at is None else 0][1],) * 2
        (low, before), (high, after) = traced[at - 1 : at + 1]
        for _ in range(5):
            rate = (max(low, high / 100) * high) ** 0.5
            if reached(plan := self._descend(before, rate)):
                high, after = rate, plan
            else:
                low, before = rate, plan
        return before, after

    def best_within(self, limit: float) -> Plan:
        """Return the plan that loses least within the limit, or else the cheapest."""
        before, after = self.bracket(lambda plan: self.cost(plan) <= limit)
        if before == after:
            return after
        plans = [after, *(self._spend(plan, limit) for plan in (before, after))]
        return min((plan for plan in plans if self.cost(plan) <= limit), key=self.loss)

    def _spend(self, start: Plan, limit: float) -> Plan:
        """Sites that share no piece add up, so each such set is a knapsack."""
        plan = list(start)
        for group in self._apart:
            lists, offered, rest = [], [], self.cost(tuple(plan))
            reach = max(_REACH * limit, 2 * abs(rest - limit))
            for index in group:
                options = np.array(self._useful[index])
                costs = self._costs(index, plan, self._useful[index])
                now = costs[self._useful[index].index(plan[index])]
                near = np.abs(costs - now) <= reach
                lists.append((costs[near], self._losses[index][options[near]]))
                offered.append(options[near])
                rest -= now
            found = list(plan)
            for index, options, pick in zip(
                group, offered, knapsack.choose(lists, limit - rest), strict=True
            ):
                found[index] = int(options[pick])
            if self.cost(tuple(found)) <= limit:
                plan = min(
                    plan, found, key=lambda p: (self.cost(tuple(p)) > limit, self.loss(tuple(p)))
                )
        return tuple(plan)

    @functools.cached_property
    def _apart(self) -> list[list[int]]:
        groups: list[list[int]] = []
        for index in sorted(range(len(self._sites)), key=lambda at: -len(self._useful[at])):
            group = next((g for g in groups if set(self._neighbours[index]).isdisjoint(g)), None)
            groups.append([index]) if group is None else group.append(index)
        return groups
