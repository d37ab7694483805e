"""Search for the plan that loses least within a budget. This is what `keep` asks for."""

from collections.abc import Sequence
from dataclasses import replace

from ndspark.compress.plan.allocate import Plan
from ndspark.compress.plan.budgets import Budget
from ndspark.compress.plan.search import Search
from ndspark.compress.plan.trial import Trial
from ndspark.compress.techniques.base import rounded_up
from ndspark.spark_ext.errors import UserError

_MOST_FITS = 6
_MOST_DRY_RUNS = 12  # for each fit
_MOST_INTERPOLATIONS = 6  # After this many dry runs, any plan within the aim will do.
_MOST_RETIMINGS = 4
_LEAST_SPENT = 0.97  # If its second timing is under this share of the limit, the first was slow.
_ALIKE = 1.02  # No timing can tell apart the plans between two prices with this ratio.
_FAR = 1.1  # Plans whose prices differ by this factor differ in cost by more than noise.

_TIMED_MARGIN = 0.995  # Aim this far under a latency, so that it holds when it is timed again.
_TIMED_NEAR = 0.98  # A plan that takes this share of the aim is near enough, and wastes little.
_TIMING_NOISE = 1.04  # A model that is timed within this factor of the limit is not fitted again.
_MOST_NOISE = 1.08  # One that is slower than this, plus the spread of its own timings, has failed.

# If a model that is 7% slower has a third of the loss, it is preferred, unless the loss is slight.
_CLIFF_SLOWDOWN, _CLIFF_LOSS_RATIO, _SLIGHT_LOSS = 0.07, 3.0, 0.02
_MOST_CLIFF_STEPS = 3


def unreachable(keep: float | str, budget: Budget, least: float) -> UserError:
    """Return the error for a `keep` below `least`, the smallest share that can be reached."""
    advice = "Raise keep, or skip or force fewer layers."
    if least >= 1:
        advice = "Cutting these layers gains nothing, so choose another budget."
    return UserError(
        f"keep {keep} cannot be reached: the smallest reachable is {rounded_up(least)} of the "
        f"{budget.noun}. {advice}"
    )


def within_budget(
    search: Search,
    budget: Budget,
    keep: float | str,
    limit: float,
    whole: float,
    fixed_cost: float = 0,
) -> Trial:
    """Return the best model that costs at most `limit`, or refuse.

    `keep` is what the user asked for, for the refusal. It is a share of `whole`, and the limit
    also allows for `fixed_cost`, the cost of what may not change.
    """
    planner = search.planner
    if limit >= budget.whole and not planner.picks(planner.least_loss):
        return search.build_least_loss()
    margin = _TIMED_MARGIN if budget.is_timed else 1
    aim = limit * margin
    for fits_so_far in range(_MOST_FITS):
        if budget.is_timed:
            plan = _retimed_plan(search, aim, limit)
        else:
            plan = _plan_by_dry_runs(search, aim, is_timed=False)
        if plan == planner.cheapest and search.cost(plan) > limit:
            break
        if budget.is_timed and (edge := _back_from_cliff(search, plan)) != plan:
            return _stop_at_cliff(search, budget, limit, edge, plan)
        trial = search.build(plan)
        if trial.cost <= limit:
            return trial
        if budget.is_timed and (trial.cost < _TIMING_NOISE * limit or fits_so_far > 0):
            return judge_latency(trial, limit)
        search.costs[plan] = trial.cost
        aim *= limit / trial.cost * margin
    least = min(search.costs.values()) / margin
    raise unreachable(keep, budget, (least - fixed_cost) / whole)


def judge_latency(trial: Trial, limit: float) -> Trial:
    """Mark a model that is slower than the limit: as failed, unless noise can explain that."""
    if trial.cost <= limit:
        return trial
    timed = f"It was timed at {trial.cost / limit - 1:.1%} over the budget"
    if trial.cost <= (_MOST_NOISE + trial.timing_spread) * limit:
        return trial.with_warning(f"{timed}, which is within the noise of this machine's timings.")
    advice = "Ask for less than you need, or run the job again when the machine is idle."
    return replace(trial, missed_latency=f"{timed}, which is more than noise. {advice}")


def _retimed_plan(search: Search, aim: float, limit: float) -> Plan:
    """Timings are noisy, so time the chosen plan again before fitting it, which takes longer.

    If it then proves too slow, or needlessly fast, the search goes on.
    """
    retimed = set()
    for _ in range(_MOST_RETIMINGS):
        plan = _plan_by_dry_runs(search, aim, is_timed=True)
        if plan in retimed or plan == search.planner.cheapest:
            return plan
        first, second = search.cost(plan), search.cost_again(plan)
        if second > limit:
            search.costs[plan] = second
            continue
        retimed.add(plan)
        if first < _TIMED_NEAR * aim or second >= _LEAST_SPENT * limit:
            return plan
        search.costs[plan] = second
    return _plan_by_dry_runs(search, aim, is_timed=True)


def _plan_by_dry_runs(search: Search, aim: float, *, is_timed: bool) -> Plan:
    """Return the best plan whose true cost is within the aim, or else the cheapest plan."""
    planner = search.planner
    doubted = set()
    for turn in range(_MOST_DRY_RUNS):
        if search.cost(planner.least_loss) <= aim:
            return planner.least_loss
        price = _next_price(search, aim, turn, is_timed=is_timed)
        if price is None:
            break
        plan = planner.best_within(price)
        if plan in search.costs and (search.costs[plan] <= aim or plan == planner.cheapest):
            break
        if is_timed and plan in search.costs and min(search.costs.values()) <= aim:
            # The other timings say that it should be fast enough, so its own may have been slowed.
            if plan in doubted:
                break
            doubted.add(plan)
            search.costs[plan] = search.cost_again(plan)
        search.cost(plan)
    within = [plan for plan, cost in search.costs.items() if cost <= aim]
    return min(within, key=planner.allocation.loss, default=planner.cheapest)


def _next_price(search: Search, aim: float, turn: int, *, is_timed: bool) -> float | None:
    """Return the price at which to ask for the next plan, or None if a known plan is near enough.

    Until some plan is within the aim, lower the price by enough to make up for the last miss, and
    by more as the turns pass. After that, interpolate between the nearest plans on either side.
    """
    known = [(search.planner.price(plan), cost) for plan, cost in search.costs.items()]
    goal = aim * (1 + _TIMED_NEAR) / 2 if is_timed else aim
    high_price, high_cost = min(point for point in known if point[1] > aim)
    within = [point for point in known if point[1] <= aim]
    if not within:
        # Kernels timed alone can seem much faster than in a model, so limit a timed budget's step.
        largest_step = 0.7 * high_price if is_timed else high_price
        step = (high_cost - goal) / (_slope(known) if is_timed else 1)
        return high_price - min(step * (1 + turn // 4), largest_step)
    low_price, low_cost = max(within)
    near_enough = (_TIMED_NEAR if is_timed else 0.999) * aim
    if low_cost >= near_enough or turn > _MOST_INTERPOLATIONS:
        return None
    if is_timed:
        # A plan that is priced nearly alike, and yet was much slower, was probably disturbed.
        believable = [
            (price, cost)
            for price, cost in known
            if price > low_price and cost > aim
            if price > _FAR * low_price or cost < _TIMING_NOISE * aim
        ]
        high_price, high_cost = min(believable, default=(high_price, high_cost))
    if low_price * (_ALIKE if is_timed else 1) >= high_price:
        return None
    return low_price + (high_price - low_price) * (goal - low_cost) / (high_cost - low_cost)


def _slope(known: Sequence[tuple[float, float]]) -> float:
    """Return the cost that a unit of price stands for, near the cheapest of these plans."""
    least_price, its_cost = min(known)
    far = [point for point in known if point[0] > _FAR * least_price]
    if not far:
        return 1.0
    price, cost = min(far)
    return min(max((cost - its_cost) / (price - least_price), 0.25), 4.0)


def _back_from_cliff(search: Search, plan: Plan) -> Plan:
    """Step back from a plan whose last cuts lose much, and save almost no time."""
    planner = search.planner
    for _ in range(_MOST_CLIFF_STEPS):
        loss = planner.loss(plan)
        if loss < _SLIGHT_LOSS:
            break
        cost = search.cost(plan)
        slower = planner.best_within(planner.price(plan) + _CLIFF_SLOWDOWN * cost)
        if planner.loss(slower) * _CLIFF_LOSS_RATIO > loss:
            break
        if search.cost(slower) > cost * (1 + 2 * _CLIFF_SLOWDOWN):  # Its price was misleading.
            break
        plan = slower
    return plan


def _stop_at_cliff(search: Search, budget: Budget, limit: float, edge: Plan, wanted: Plan) -> Trial:
    """Stop on purpose. It is a failure only if the fitted model is far slower than its dry run."""
    trial = search.build(edge)
    if trial.cost > (_MOST_NOISE + trial.timing_spread + _CLIFF_SLOWDOWN) * search.cost(edge):
        trial = judge_latency(trial, limit)
    loss_ratio = search.planner.loss(wanted) / (search.planner.loss(edge) or 1e-9)
    saved = max(1 - search.cost(wanted) / search.cost(edge), 0)
    return trial.with_warning(
        f"The cuts stop at a cliff, at {trial.cost / budget.whole:.3g} of the latency, "
        f"so keep may not be met: going on would save {saved:.0%} of the time, and lose "
        f"{min(loss_ratio, 1000):.0f} times as much."
    )
