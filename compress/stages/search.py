"""Repeat the stages from `plan` to `verify` until a model meets the user's goal.

This is the only loop in a job. It also decides between our model and the int8 baseline.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from ndspark.compress.options import CompressionOptions, Keep
from ndspark.compress.plan.budgets import Budget, CostBaseline
from ndspark.compress.plan.search import Search
from ndspark.compress.plan.trial import Trial
from ndspark.compress.plan.within_budget import within_budget
from ndspark.compress.plan.within_drop import cheaper_by_training, within_drop
from ndspark.compress.stages.plan import cost_limit
from ndspark.compress.stages.verify import Verifier

# Trains the first trial, and returns that if it beats the second and costs at most the limit.
Distil = Callable[[Trial, Trial, float], Trial]

_HEAVY_MACS = 3e8  # For a model with more MACs in a row, `max_drop` fits four plans and not six.
_CLEARLY_BETTER = 0.9  # The int8 baseline needs this share of our error or our time to replace us.


def search_for_drop(
    search: Search,
    points: float,
    int8_baseline: Trial | None,
    verifier: Verifier,
    distil: Distil | None,
) -> Trial:
    """Return the cheapest model within `max_drop`."""
    tries = 4 if (verifier.baseline.macs or 0) > _HEAVY_MACS else 6
    confirm = verifier.confirm
    trial = within_drop(
        search, points, tries, confirm, verifier.evaluation.row_count, int8_baseline
    )
    if distil is None:
        return trial
    return cheaper_by_training(
        search, trial, points, lambda one: distil(one, one, math.inf), confirm
    )


def search_for_keeps(
    search: Search,
    keeps: Sequence[Keep],
    budget: Budget,
    options: CompressionOptions,
    int8_baseline: Trial | None,
    distil: Distil | None,
    *,
    of_layers: bool,
) -> list[Trial]:
    """Return a model for each of `keeps`. With none, return the model that loses least."""

    def finish(ours: Trial, limit: float) -> Trial:
        best = _better(ours, int8_baseline, limit)
        return best if distil is None else distil(ours, best, limit)

    if not keeps:
        return [finish(search.build_least_loss(), math.inf)]
    baseline = budget.baseline
    whole, fixed_cost = budget.whole, 0.0
    if of_layers:
        whole = search.planner.changeable_cost
        fixed_cost = (budget.whole if budget.is_timed else search.cost_unchanged()) - whole
    results = []
    for keep in keeps:
        limit = float(keep) * whole + fixed_cost if of_layers else cost_limit(keep, budget)
        # Other timings would give a resumed job another plan, and make its checkpoints useless.
        is_remembered = distil is not None and budget.is_timed
        entry = _plan_entry(search, keep, baseline, options) if is_remembered else None
        if entry and (saved := baseline.cache.get(entry)):
            ours = replace(search.build(tuple(saved["plan"])), search_warnings=saved["warnings"])
        else:
            ours = within_budget(search, budget, keep, limit, whole, fixed_cost)
            if entry:
                plan = [int(index) for index in ours.plan or ()]
                baseline.cache.put(entry, {"plan": plan, "warnings": ours.search_warnings})
        results.append(finish(ours, limit))
    return results


def _plan_entry(
    search: Search, keep: Keep, baseline: CostBaseline, options: CompressionOptions
) -> str:
    """Name the entry in the cache that holds the plan for this latency."""
    offered = [
        (site.name, [str(option.candidate) for option in its_options])
        for site, its_options in search.planner.options.items()
    ]
    shapes = {name: array.shape for name, array in baseline.row.items()}
    key = [keep, options.vnni, str(options.shape), shapes, offered]
    return baseline.cache.entry_name("plan", ".json", *key)


def _better(ours: Trial, int8_baseline: Trial | None, limit: float) -> Trial:
    """Return the int8 baseline if it meets the limit and is clearly better, and else our model."""
    if int8_baseline is None or int8_baseline.cost > limit or int8_baseline.warnings:
        return ours
    its_error, our_error = int8_baseline.after["relative_error"], ours.after["relative_error"]
    if its_error is None or not our_error:
        return ours
    error_ratio = its_error / our_error
    time_ratio = int8_baseline.after["latency_ms"] / ours.after["latency_ms"]
    timing_is_reliable = ours.after["latency_ms"] > 1
    # With a limit that both meet, only the error counts. With none, it must be no slower.
    is_fast_enough = limit < math.inf or (timing_is_reliable and time_ratio <= 1)
    is_more_accurate = error_ratio < _CLEARLY_BETTER and is_fast_enough
    is_faster = timing_is_reliable and time_ratio < _CLEARLY_BETTER and error_ratio <= 1
    return int8_baseline if is_more_accurate or is_faster else ours
