"""The allocation, against trying every plan."""

import itertools

import numpy as np
import pytest

from ndspark.compress.graph.footprint import Change
from ndspark.compress.plan.allocate import Allocation, SiteOptions


def costs_and_losses_of_every_plan(allocation, counts):
    plans = list(itertools.product(*map(range, counts)))
    return np.array([[allocation.cost(plan), allocation.loss(plan)] for plan in plans]).T


@pytest.mark.parametrize("seed", range(10))
def test_sites_that_add_up_get_nearly_the_best_plan_within_each_limit(seed):
    random, sites = np.random.default_rng(seed), []
    for name in "abcd":
        costs = np.sort(random.integers(1, 150, 7))
        sites.append(
            SiteOptions(random.random() / costs, [{name: Change(inputs=n)} for n in costs])
        )
    allocation = Allocation(sites, lambda name, change: change.inputs)
    costs, losses = costs_and_losses_of_every_plan(allocation, [7] * 4)
    assert allocation.cost(allocation.frontier[-1]) == costs.min()
    for limit in np.linspace(costs.min(), costs.max(), 25):
        plan = allocation.best_within(limit)
        assert allocation.cost(plan) <= limit
        assert allocation.loss(plan) <= 1.01 * losses[costs <= limit].min()


@pytest.mark.parametrize("seed", range(10))
def test_sites_whose_savings_multiply(seed):
    """A chain of layers, where each site narrows the outputs of one and the inputs of the next."""
    random, removed = np.random.default_rng(seed), np.arange(0, 32, 2)
    sites = [
        SiteOptions(
            random.uniform(0.2, 1) * removed**2 / (33 - removed),
            [{f"{site}": Change(outputs=n), f"{site + 1}": Change(inputs=n)} for n in removed],
        )
        for site in range(3)
    ]
    allocation = Allocation(sites, lambda _, change: (32 - change.inputs) * (32 - change.outputs))
    costs, losses = costs_and_losses_of_every_plan(allocation, [16] * 3)
    for limit in np.geomspace(costs.min(), costs.max(), 15):
        plan = allocation.best_within(limit)
        assert allocation.cost(plan) <= limit or limit < costs.min() * 1.001
        assert allocation.loss(plan) <= 1.1 * losses[costs <= limit * 1.0001].min()
