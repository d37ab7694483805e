"""Choose how deeply to cut a cascade's first model. Each depth costs a fit, so few are tried.

A cascade costs its first model, plus the second for the rows that go on. Halving the first cost
roughly doubles the other, so the sum is least where the two are about equal.
"""

import math
from collections.abc import Mapping

FIRST_SHARE = 0.25
"""The first model that is tried costs this share of the second."""

_LEAST_STEP, _LARGEST_STEP = 1.35, 2.0  # These are factors on the first model's cost.


def next_costs(totals: Mapping[float, float]) -> list[float]:
    """Return the costs that are worth trying for the first model, the most promising first.

    `totals` has the cost of the best cascade for the cost of each first model so far.
    """
    best = min(totals, key=totals.__getitem__)
    balance = math.sqrt(max(totals[best] - best, 0) / best)
    step = min(max(balance, 1 / max(balance, 1e-9), _LEAST_STEP), _LARGEST_STEP)
    below = max((cost for cost in totals if cost < best), default=best / step**2)
    above = min((cost for cost in totals if cost > best), default=best * step**2)
    neighbours = [above, below] if balance > 1 else [below, above]
    costs = [math.sqrt(best * neighbour) for neighbour in neighbours]
    least_change = math.sqrt(_LEAST_STEP)
    return [
        cost
        for cost in costs
        if max(cost / best, best / cost) >= least_change and cost < totals[best]
    ]
