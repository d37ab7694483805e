"""Choose a schedule of fewer positions together with the cuts, whose savings multiply.

Under a fixed schedule, each piece costs a fixed share of its price, and the cuts are an ordinary
`Allocation`. So every good schedule is first judged along one frontier of cuts, which takes a
single matrix product. The cuts are then chosen anew for the few schedules that look best.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ndspark.compress.graph.footprint import Change, combine_changes
from ndspark.compress.plan import knapsack
from ndspark.compress.plan.allocate import Allocation, Plan, SiteOptions
from ndspark.compress.plan.pricing import PriceOfPiece
from ndspark.compress.plan.schedules import Chain, Schedule, Schedules

# Cuts make a schedule's own nodes dearer beside the rest. So schedules are found for the plans of
# cuts that leave these shares of the cost.
_CUT_SHARES = (1.0, 0.4)
_MOST_ROUNDS = 3
_FRONTIER_BANDS = 100


class _Menu(NamedTuple):
    """The schedules to choose from, and a row of each array for each."""

    schedules: Sequence[Schedule]
    losses: np.ndarray
    positions: np.ndarray  # with a column for each piece
    overheads: np.ndarray


class JointAllocation:
    """An `Allocation` for sites of which some, those in `chains`, change positions."""

    def __init__(
        self, sites: Sequence[SiteOptions], chains: Sequence[Chain], price: PriceOfPiece
    ) -> None:
        self._price = functools.cache(price)
        in_chains = {site for chain in chains for site in chain.sites}
        self._cut_sites = [site for site in range(len(sites)) if site not in in_chains]
        self._cuts = Allocation([sites[site] for site in self._cut_sites], self._price)
        self._pieces = list(
            dict.fromkeys(name for site in sites for one in site.footprints for name in one)
        )
        self._schedules = Schedules(sites, chains, self._pieces, self._price)
        self._unchanged = {site: list(sites[site].footprints).index({}) for site in in_chains}
        self._piece_costs = functools.cache(self._compute_piece_costs)
        self.least_loss = self._join(self._cuts.least_loss, ())

    def cost(self, plan: Sequence[int]) -> float:
        cuts, schedule = self._split(plan)
        positions = self._schedules.positions(schedule)
        return float(self._piece_costs(cuts) @ positions) + self._schedules.overhead(schedule)

    def loss(self, plan: Sequence[int]) -> float:
        cuts, schedule = self._split(plan)
        return self._cuts.loss(cuts) + self._schedules.loss(schedule)

    def changes(self, plan: Plan) -> Mapping[str, Change]:
        """Return what a plan does to each layer and passage that any site can change."""
        cuts, schedule = self._split(plan)
        changes, positions = self._cuts.changes(cuts), self._schedules.positions(schedule).tolist()
        return {
            name: combine_changes([changes.get(name, Change()), Change(positions=share)])
            for name, share in zip(self._pieces, positions, strict=True)
        }

    @functools.cached_property
    def frontier(self) -> list[Plan]:
        """Plans by falling cost, from the one that loses least to the cheapest."""
        cuts, menu = self._cuts.frontier, self._menu
        costs = self._costs(cuts).ravel()
        losses = np.add.outer(menu.losses, [self._cuts.loss(plan) for plan in cuts]).ravel()
        spare = self.cost(self.least_loss) - costs.min()
        front = knapsack.worth_keeping(costs - costs.min(), losses, max(spare, 0), _FRONTIER_BANDS)
        places = (divmod(int(index), len(cuts)) for index in front[::-1])
        plans = [self._join(cuts[column], menu.schedules[row]) for row, column in places]
        return list(dict.fromkeys([self.least_loss, *plans]))

    def best_within(self, limit: float) -> Plan:
        """Return the plan that loses least within a cost limit, or else the cheapest."""

        def expected_losses(cuts: Sequence[Plan]) -> np.ndarray:
            losses = np.array([self._cuts.loss(plan) for plan in cuts])
            of_cuts = [_read_front(costs, losses, limit) for costs in self._costs(cuts)]
            return self._menu.losses + of_cuts

        def choose_cuts(schedule: Schedule) -> Plan:
            positions = self._schedules.positions(schedule)
            scaled, start = self._scaled(positions), self._cuts.least_loss
            outside = self.cost(self._join(start, schedule)) - scaled.cost(start)
            return scaled.best_within(limit - outside)

        plans = [*self.frontier, *self._refined(expected_losses, choose_cuts)]
        within = [plan for plan in plans if self.cost(plan) <= limit]
        return min(within, key=self.loss, default=self.frontier[-1])

    def cheapest_within(self, limit: float, loss_of: Callable[[Plan], float]) -> Plan:
        """Return the cheapest plan whose loss is within a limit, or else the one that loses least.

        `loss_of` may differ from `loss` in what it counts for the cuts.
        """

        def expected_costs(cuts: Sequence[Plan]) -> np.ndarray:
            losses = np.array([loss_of(self._join(plan, ())) for plan in cuts])
            rows = zip(self._costs(cuts), self._menu.losses, strict=True)
            return np.array([_read_front(losses, costs, limit - loss) for costs, loss in rows])

        def choose_cuts(schedule: Schedule) -> Plan:
            scaled = self._scaled(self._schedules.positions(schedule))
            return scaled.cheapest_within(limit, lambda cuts: loss_of(self._join(cuts, schedule)))

        plans = [*self.frontier, *self._refined(expected_costs, choose_cuts)]
        within = [plan for plan in plans if loss_of(plan) <= limit]
        return min(within, key=self.cost, default=self.least_loss)

    def _refined(
        self,
        judge: Callable[[Sequence[Plan]], np.ndarray],
        choose_cuts: Callable[[Schedule], Plan],
    ) -> list[Plan]:
        """Choose cuts for the schedule that looks best, until that is one which has been tried.

        `judge` gives each schedule a figure from the plans of cuts so far, and the lowest is best.
        """
        tried: dict[Schedule, Plan] = {}
        for _ in range(_MOST_ROUNDS):
            figures = judge([*self._cuts.frontier, *tried.values()])
            # A frontier promises more between its plans than coarse options can give.
            for index, schedule in enumerate(self._menu.schedules):
                if schedule in tried:
                    figures[index] = judge([tried[schedule]])[index]
            best = self._menu.schedules[int(figures.argmin())]
            if best in tried or np.isinf(figures.min()):
                break
            tried[best] = choose_cuts(best)
        return [self._join(cuts, schedule) for schedule, cuts in tried.items()]

    @functools.cached_property
    def _menu(self) -> _Menu:
        along_frontier = np.array([self._piece_costs(plan) for plan in self._cuts.frontier])
        totals = along_frontier.sum(axis=1)
        rows = {int(np.abs(totals - share * totals[0]).argmin()) for share in _CUT_SHARES}
        found = [one for row in sorted(rows) for one in self._schedules.best(along_frontier[row])]
        schedules = list(dict.fromkeys([(), *found]))
        return _Menu(
            schedules,
            np.array([self._schedules.loss(one) for one in schedules]),
            np.array([self._schedules.positions(one) for one in schedules]),
            np.array([self._schedules.overhead(one) for one in schedules]),
        )

    def _costs(self, cuts: Sequence[Plan]) -> np.ndarray:
        """Return the cost of every schedule (the rows) with each of these plans (the columns)."""
        piece_costs = np.array([self._piece_costs(plan) for plan in cuts])
        return self._menu.positions @ piece_costs.T + self._menu.overheads[:, None]

    def _compute_piece_costs(self, cuts: Plan) -> np.ndarray:
        changes = self._cuts.changes(cuts)
        return np.array([self._price(name, changes.get(name, Change())) for name in self._pieces])

    def _scaled(self, positions: np.ndarray) -> Allocation:
        return self._cuts.scaled(dict(zip(self._pieces, positions.tolist(), strict=True)))

    def _split(self, plan: Sequence[int]) -> tuple[Plan, Schedule]:
        return tuple(plan[site] for site in self._cut_sites), self._schedules.of_plan(plan)

    def _join(self, cuts: Plan, schedule: Schedule) -> Plan:
        options = self._unchanged | dict(schedule) | dict(zip(self._cut_sites, cuts, strict=True))
        return tuple(options[site] for site in range(len(options)))


def _read_front(limited: np.ndarray, lowered: np.ndarray, limit: float) -> float:
    """Return how low one quantity gets along the Pareto front, where the other is at a limit."""
    front = knapsack.pareto_front(limited, lowered)
    return float(np.interp(limit, limited[front], lowered[front], left=np.inf))
