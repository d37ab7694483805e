"""The multiple-choice knapsack: choose one item from each list, to lose least within a cost limit.

It is solved by dynamic programming. After each list, the only partial choices that are kept are
those on the Pareto front of cost and loss.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# The range of costs is cut into this many bands, and one partial choice is kept in each. That
# bounds the work, and wastes at most one band's worth of the limit for each list.
_COST_BANDS = 4000


class KnapsackItems(NamedTuple):
    """The items from which exactly one must be chosen."""

    costs: np.ndarray
    losses: np.ndarray


def pareto_front(costs: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Return the indices, by rising cost, of the items that lose less than every cheaper one."""
    order = np.lexsort((losses, costs))
    least_so_far = np.minimum.accumulate(losses[order])
    is_improvement = np.append(True, least_so_far[1:] < least_so_far[:-1])
    return order[is_improvement]


def solve(lists: Sequence[KnapsackItems], limit: float) -> list[int]:
    """Return an index into each list. If no choice is within the limit, return the cheapest."""
    # Costs are counted above each list's cheapest item, so the cheapest choice always costs zero.
    spare = max(limit - sum(items.costs.min() for items in lists), 0)
    spare *= 1 + 1e-12  # Rounding must not exclude a choice that costs exactly the limit.
    costs, losses = np.zeros(1), np.zeros(1)  # of the partial choices so far
    history = []
    for items in lists:
        useful = pareto_front(items.costs, items.losses)
        # Extend every partial choice by every useful item.
        costs = np.add.outer(costs, items.costs[useful] - items.costs.min()).ravel()
        losses = np.add.outer(losses, items.losses[useful]).ravel()
        kept = worth_keeping(costs, losses, spare, _COST_BANDS)
        costs, losses = costs[kept], losses[kept]
        history.append((useful, kept))

    # The last choice on the front loses least. Follow it back through the lists.
    choice = len(costs) - 1
    chosen = []
    for useful, kept in reversed(history):
        choice, item = divmod(int(kept[choice]), len(useful))
        chosen.append(int(useful[item]))
    return chosen[::-1]


def worth_keeping(
    costs: np.ndarray, losses: np.ndarray, spare: float, band_count: int
) -> np.ndarray:
    """Return the affordable choices on the Pareto front: the cheapest, and each band's best.

    The bands divide the costs from zero to `spare`.
    """
    affordable = np.flatnonzero(costs <= spare)
    costs, losses = costs[affordable], losses[affordable]
    bands = (costs * (band_count / (spare or 1))).astype(np.intp)
    least_in_band = np.full(band_count + 1, np.inf)
    np.minimum.at(least_in_band, bands, losses)
    best = np.flatnonzero((losses == least_in_band[bands]) | (costs == costs.min()))
    return affordable[best[pareto_front(costs[best], losses[best])]]
