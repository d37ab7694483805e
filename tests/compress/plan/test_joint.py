"""The allocation of cuts together with fewer positions, against trying every plan."""

import itertools

import numpy as np
import pytest

from ndspark.compress.graph.footprint import Change, Overhead
from ndspark.compress.plan.allocate import SiteOptions
from ndspark.compress.plan.joint import JointAllocation
from ndspark.compress.plan.schedules import Chain

TOKENS = np.array([1, 0.8, 0.6, 0.4])  # the share that each option of a merge leaves
PIXELS = np.array([1, 0.7, 0.45])
WIDTHS = np.linspace(1, 0.2, 6)


class Hybrid:
    """Three blocks, each with a layer that can be cut, attention and a merge, on a picture."""

    def __init__(self, seed, overhead):
        random = np.random.default_rng(seed)
        self.overhead, self.layers = overhead, random.uniform(5, 15, 3)
        self.cut_losses = random.uniform(0.3, 1, (3, 1)) * (1 - WIDTHS) ** 2 / WIDTHS
        self.merge_losses = random.uniform(0.5, 2) * np.outer([4, 1.5, 0.4], (1 - TOKENS) ** 2)
        self.resize_losses = random.uniform(1, 5) * (1 - PIXELS) ** 2

    def allocation(self):
        cuts = [
            SiteOptions(losses, [{f"layer {block}": Change(share=width)} for width in WIDTHS])
            for block, losses in enumerate(self.cut_losses)
        ]
        merges = [
            SiteOptions(losses, [{}, *(self.merged(block, share) for share in TOKENS[1:])])
            for block, losses in enumerate(self.merge_losses)
        ]
        resize = SiteOptions(self.resize_losses, [{}, *(shrunk(0, one) for one in PIXELS[1:])])
        chains = [Chain([3, 4, 5], self.loss_after), Chain([6], None)]
        return JointAllocation([*cuts, *merges, resize], chains, self.price)

    def merged(self, block, share):
        own = Change(overhead=Overhead("x", macs=self.overhead))
        return shrunk(block, share) | {f"merge {block}": own}

    def loss_after(self, step, earlier):
        losses = self.merge_losses[step[0] - 3]
        return max(losses[step[1]] - losses[earlier[1]], 0)

    def price(self, name, change):
        kind, block = name.split()
        if kind == "merge":
            return change.overhead.macs if change.overhead else 0
        return self.layers[int(block)] * change.share if kind == "layer" else 3

    def by_hand(self, plan):
        """Return a plan's cost and loss, by following the tokens through the blocks."""
        pixels, level = PIXELS[plan[6]], 0
        cost, loss = 0, self.resize_losses[plan[6]]
        for block, (cut, merge) in enumerate(zip(plan[:3], plan[3:6], strict=True)):
            if merge:
                cost += self.overhead * pixels * TOKENS[level]
                loss += self.merge_losses[block, merge] - self.merge_losses[block, level]
                level = merge
            tokens = pixels * TOKENS[level]
            cost += self.layers[block] * WIDTHS[cut] * tokens + 3 * tokens**2
            loss += self.cut_losses[block, cut]
        return cost, loss

    def every_plan(self):
        plans = itertools.product(*[range(6)] * 3, *[range(4)] * 3, range(3))
        return np.array([self.by_hand(plan) for plan in plans if merges_deepen(plan)]).T


def merges_deepen(plan):
    return all(first < second for first, second in itertools.pairwise(filter(None, plan[3:6])))


def shrunk(first_block, share):
    powers = {"layer": 1, "merge": 1, "attention": 2}
    return {
        f"{kind} {block}": Change(positions=share**power)
        for kind, power in powers.items()
        for block in range(first_block, 3)
    }


@pytest.mark.parametrize("seed", range(6))
def test_cuts_merges_and_a_resize_get_nearly_the_best_plan(seed):
    hybrid = Hybrid(seed, overhead=0.3 * seed)
    allocation, (costs, losses) = hybrid.allocation(), hybrid.every_plan()
    assert allocation.cost(allocation.frontier[-1]) == pytest.approx(costs.min())
    for limit in np.geomspace(1.01 * costs.min(), 0.95 * costs[0], 8):
        plan, least = allocation.best_within(limit), losses[costs <= limit].min()
        cost, loss = hybrid.by_hand(plan)
        assert (allocation.cost(plan), allocation.loss(plan)) == pytest.approx((cost, loss))
        assert cost <= limit and loss <= 1.08 * least
        cost, loss = hybrid.by_hand(allocation.cheapest_within(1.001 * least, allocation.loss))
        assert loss <= 1.001 * least and cost <= 1.1 * limit


def test_dear_merges_are_few_and_large():
    def merges(overhead):
        hybrid = Hybrid(0, overhead)
        hybrid.cut_losses, hybrid.resize_losses = (
            1e3 * hybrid.cut_losses,
            1e3 * hybrid.resize_losses,
        )
        allocation = hybrid.allocation()
        plan = allocation.best_within(0.7 * allocation.cost(allocation.least_loss))
        return np.count_nonzero(plan[3:6])

    assert merges(overhead=4) == 1 < merges(overhead=0)
