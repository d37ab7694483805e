"""How near a latency budget lands, on a made-up planner with a noisy clock."""

from types import SimpleNamespace

import numpy as np
import pytest

from ndspark.compress.plan.search import Search
from ndspark.compress.plan.trial import Trial
from ndspark.compress.plan.within_budget import within_budget


class PlansByPrice:
    """A plan is its own price, from 100 to 1,000, and its loss falls as that rises."""

    least_loss, cheapest = (1000,), (100,)

    def __init__(self):
        self.allocation = self

    def price(self, plan):
        return plan[0]

    def loss(self, plan):
        return (1000 - plan[0]) * 1e-5

    def picks(self, plan):
        return plan

    def best_within(self, price):
        return (int(np.clip(price, 100, 1000)),)


def land(seed, slope, noise):
    """Return the result's true share of the limit, and the numbers of dry runs and of fits."""
    random, timings = np.random.default_rng(seed), []
    quirks = 1 + 0.007 * random.normal(size=1001)  # No price is exactly right.

    def true_cost(plan):
        return (200 + slope * plan[0]) * quirks[plan[0]]

    def timed(plan):
        # Other programs can only slow a run down, and now and then they do so by much.
        return true_cost(plan) * (1 + noise * random.normal() + 0.1 * (random.random() < 0.1))

    def dry_run(plan):
        timings.append(timed(plan))
        return timings[-1]

    def fit(plan):
        return Trial(plan, None, min(timed(plan) for _ in range(3)), {}, {})

    search = Search(PlansByPrice(), dry_run, fit)
    budget, limit = SimpleNamespace(whole=3000, is_timed=True), 200 + slope * 400
    trial = within_budget(search, budget, 0.5, limit, budget.whole)
    return true_cost(trial.plan) / limit, len(timings), len(search.trials)


@pytest.mark.parametrize("slope", [0.4, 1, 2.5])
def test_a_latency_budget_is_nearly_spent_in_spite_of_noise(slope):
    shares, dry_runs, fits = np.array([land(seed, slope, 0.01) for seed in range(100)]).T
    assert np.quantile(shares, 0.25) > 0.97 and np.quantile(shares, 0.1) > 0.955
    assert np.quantile(shares, 0.9) <= 1 and shares.max() < 1.02
    assert dry_runs.mean() < 9 and fits.max() == 1
