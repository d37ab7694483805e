"""Find the best schedules: the ways to choose together at all the sites that change positions.

Each such site shrinks every later layer, and has a fixed cost of its own, so choosing for one site
at a time finds poor plans. But the sites of a technique form a *chain*. An option says how much is
left from its site on, so what it saves and loses depends only on the nearest earlier choice.
Dynamic programming along the chain then gives the Pareto front of cost and loss.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ndspark.compress.plan import knapsack
from ndspark.compress.plan.allocate import SiteOptions
from ndspark.compress.plan.pricing import PriceOfPiece

Step = tuple[int, int]  # the index of a site, and of an option of it that changes positions
Schedule = tuple[Step, ...]  # The sites that have no step stay as they are.

_COST_BANDS = 200  # Of the schedules whose costs lie within one band, only the best is kept.


class Chain(NamedTuple):
    """The sites of one technique, in running order."""

    sites: Sequence[int]
    loss_after: Callable[[Step, Step], float]  # what the first step adds after the second


class Schedules:
    """Prices schedules, and finds the best. Arrays over pieces follow the order of `pieces`."""

    def __init__(
        self,
        sites: Sequence[SiteOptions],
        chains: Sequence[Chain],
        pieces: Sequence[str],
        price: PriceOfPiece,
    ) -> None:
        self._sites, self._chains = sites, chains
        self._positions: dict[Step, np.ndarray] = {}  # the share that a step leaves of each piece
        self._overheads: dict[Step, np.ndarray] = {}  # the cost that it adds to each piece
        columns = {name: column for column, name in enumerate(pieces)}
        self._whole = np.ones(len(pieces))
        for site in (site for chain in chains for site in chain.sites):
            for option, footprint in enumerate(sites[site].footprints):
                if not footprint:
                    continue
                positions, overheads = np.ones(len(pieces)), np.zeros(len(pieces))
                for name, change in footprint.items():
                    positions[columns[name]] = change.positions
                    if change.overhead is not None:
                        overheads[columns[name]] = price(name, change)
                self._positions[site, option] = positions
                self._overheads[site, option] = overheads

    def of_plan(self, plan: Sequence[int]) -> Schedule:
        return tuple(step for step in self._positions if plan[step[0]] == step[1])

    def positions(self, schedule: Schedule) -> np.ndarray:
        """Return the share of its work that each piece keeps."""
        shares = self._whole
        for chain in self._chains:
            of_steps = [self._positions[step] for step in schedule if step[0] in chain.sites]
            shares = shares * np.min([self._whole, *of_steps], axis=0)
        return shares

    def overhead(self, schedule: Schedule) -> float:
        """Return the cost of the nodes that a schedule adds."""
        positions = self.positions(schedule)
        return float(sum(self._overheads[step] @ positions for step in schedule))

    def loss(self, schedule: Schedule) -> float:
        total = 0.0
        for chain in self._chains:
            steps = [step for step in schedule if step[0] in chain.sites]
            for earlier, step in zip([None, *steps], steps, strict=False):
                total += self._step_loss(chain, step, earlier)
        return total

    def best(self, piece_costs: np.ndarray) -> list[Schedule]:
        """Return the Pareto front, where the pieces cost so much with all their positions."""
        front: list[Schedule] = [()]
        for chain in self._chains:
            pairs = itertools.product(front, self._best_of_chain(chain, piece_costs))
            joined = [first + second for first, second in pairs]
            costs = [piece_costs @ self.positions(one) + self.overhead(one) for one in joined]
            losses = [self.loss(one) for one in joined]
            front = [joined[index] for index in _thin_front(np.array(costs), np.array(losses))]
        return front

    def _step_loss(self, chain: Chain, step: Step, earlier: Step | None) -> float:
        site, option = step
        if earlier is None:
            return self._sites[site].losses[option]
        return chain.loss_after(step, earlier)

    def _best_of_chain(self, chain: Chain, piece_costs: np.ndarray) -> list[Schedule]:
        """Extend the schedules so far by each step in turn, and keep the best that end with it."""
        steps = [step for step in self._positions if step[0] in chain.sites]
        states: list[Step | None] = [None, *steps]  # A schedule's state is its last step.
        left = np.array([self._whole, *(self._positions[step] for step in steps)])
        schedules: list[Schedule] = [()]
        costs, losses, last = np.zeros(1), np.zeros(1), np.zeros(1, int)
        for state, step in enumerate(steps, start=1):
            savings = np.maximum(left - left[state], 0) @ piece_costs
            added_costs = left @ self._overheads[step] - savings
            added_losses = np.full(len(states), np.inf)
            for index, earlier in enumerate(states[:state]):
                if savings[index] > 0 and (earlier is None or earlier[0] != step[0]):
                    added_losses[index] = self._step_loss(chain, step, earlier)
            extended = np.flatnonzero(np.isfinite(added_losses[last]))
            if not len(extended):
                continue
            new_costs, new_losses = costs + added_costs[last], losses + added_losses[last]
            kept = extended[_thin_front(new_costs[extended], new_losses[extended])]
            schedules += [(*schedules[index], step) for index in kept]
            costs, losses = np.append(costs, new_costs[kept]), np.append(losses, new_losses[kept])
            last = np.append(last, np.full(len(kept), state))
        return [(), *(schedules[index] for index in _thin_front(costs, losses) if index)]


def _thin_front(costs: np.ndarray, losses: np.ndarray) -> np.ndarray:
    above_least = costs - costs.min()
    return knapsack.worth_keeping(above_least, losses, above_least[losses.argmin()], _COST_BANDS)
