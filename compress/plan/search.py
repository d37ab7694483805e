"""What a search has learnt so far: the true cost of some plans, and the models that it has built.

The allocation prices a plan by adding up its pieces, which is only roughly right. So the searches
in `within_budget` and `within_drop` try plans, and correct their aim by the results.
"""

from collections.abc import Callable, Sequence

from ndspark.compress.plan.allocate import Plan
from ndspark.compress.plan.planner import Planner
from ndspark.compress.plan.trial import Trial
from ndspark.compress.techniques.base import Pick


class Search:
    """Tries plans, each at most once. A sweep shares one search between all its budgets."""

    def __init__(
        self,
        planner: Planner,
        dry_run: Callable[[Sequence[Pick]], float],
        fit_and_verify: Callable[[Plan], Trial],
    ) -> None:
        """`dry_run` gives the cost of some picks without fitting them."""
        self.planner = planner
        self._dry_run, self._fit_and_verify = dry_run, fit_and_verify
        self.costs: dict[Plan, float] = {}
        self.trials: dict[Plan, Trial] = {}

    def cost(self, plan: Plan) -> float:
        """Return a plan's cost, from a dry run."""
        if plan not in self.costs:
            self.costs[plan] = self.cost_again(plan)
        return self.costs[plan]

    def cost_again(self, plan: Plan) -> float:
        """Return a plan's cost from a new dry run, which may differ if the budget is timed."""
        return self._dry_run(self.planner.picks(plan))

    def cost_unchanged(self) -> float:
        """Return the cost of the working model with no change at all."""
        return self._dry_run([])

    def build(self, plan: Plan) -> Trial:
        if plan not in self.trials:
            self.trials[plan] = self._fit_and_verify(plan)
        return self.trials[plan]

    def build_least_loss(self) -> Trial:
        """Build the plan that changes only what the user forced, or asked for by a precision.

        With neither data nor an `eval_func`, it has the ranks that each weight suggests.
        """
        return self.build(self.planner.least_loss)

    def expected_cost(self, plan: Plan) -> float:
        """Return a plan's price, corrected by the known cost of the plan with the nearest price."""
        price = self.planner.price
        known = self.costs | {tried: trial.cost for tried, trial in self.trials.items()}
        nearest = min(known, key=lambda other: abs(price(other) - price(plan)))
        return max(known[nearest] + price(plan) - price(nearest), 0)
