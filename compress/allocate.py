"""Choose one option for each layer, to lose least within a budget: a multiple-choice knapsack."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from compress.forms import Choice

_RESOLUTION = 1000  # plans whose costs differ by less than one part in this many compete


class Option(NamedTuple):
    choice: Choice | None  # None leaves the layer as it is
    cost: int
    loss: float


def _efficient(costs: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Return the indices, by rising cost, of the entries that nothing cheaper equals."""
    order = np.lexsort((losses, costs))
    best = np.minimum.accumulate(losses[order])
    return order[np.append(True, best[1:] < best[:-1])]


class Frontier:
    """The best plans at every cost, by dynamic programming. Losses are taken to add up.

    Costs are exact, so a budget always holds. `fixed` is the cost of all else in the model.
    """

    def __init__(self, options: Mapping[str, Sequence[Option]], fixed: int) -> None:
        self._steps: list[tuple[str, list[Option], np.ndarray]] = []
        costs, losses = np.zeros(1, np.int64), np.zeros(1)
        for name, offered in options.items():
            own_costs, own_losses = (np.array([o[field] for o in offered]) for field in (1, 2))
            useful = _efficient(own_costs, own_losses)
            costs = np.add.outer(costs, own_costs[useful]).ravel()
            losses = np.add.outer(losses, own_losses[useful]).ravel()
            kept = _efficient(costs, losses)
            bands = np.floor(np.log1p(costs[kept]) * _RESOLUTION)
            last = np.append(bands[1:] > bands[:-1], True)
            last[0] = True  # the cheapest plan says what can be reached
            kept = kept[last]
            costs, losses = costs[kept], losses[kept]
            self._steps.append((name, [offered[index] for index in useful], kept))
        self.costs, self.losses = costs + fixed, losses

    def within(self, limit: float) -> int:
        """Return the index of the best plan that costs no more, or else of the cheapest."""
        return max(int(np.searchsorted(self.costs, limit, side="right")) - 1, 0)

    def options(self, index: int) -> dict[str, Option]:
        chosen = {}
        for name, offered, kept in reversed(self._steps):
            index, pick = divmod(int(kept[index]), len(offered))
            chosen[name] = offered[pick]
        return dict(reversed(chosen.items()))

    def plan(self, index: int) -> dict[str, Choice]:
        return {name: o.choice for name, o in self.options(index).items() if o.choice}
