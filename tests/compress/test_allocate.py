import itertools

import numpy as np
import pytest

from compress.allocate import Frontier, Option


@pytest.mark.parametrize("seed", range(10))
def test_the_plan_is_the_best_of_all_within_each_budget(seed):
    random = np.random.default_rng(seed)
    options = {
        name: [Option(None, int(random.integers(1, 150)), random.random()) for _ in range(5)]
        for name in "abcd"
    }
    plans = list(itertools.product(*options.values()))
    totals = np.array([[sum(o[field] for o in plan) for field in (1, 2)] for plan in plans])
    frontier = Frontier(options, fixed=7)
    assert frontier.costs[0] == totals[:, 0].min() + 7
    for limit in range(frontier.costs[0], 620, 13):
        chosen = frontier.options(frontier.within(limit)).values()
        assert sum(option.cost for option in chosen) + 7 <= limit
        best = totals[totals[:, 0] + 7 <= limit, 1].min()
        assert sum(option.loss for option in chosen) == pytest.approx(best, rel=1e-12)
