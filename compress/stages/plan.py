"""Price every candidate by the budget, so that the search can ask for the best plan at any cost."""

from collections.abc import Mapping, Sequence

from ndspark.compress.analysis.offers import SensitivityCurve
from ndspark.compress.graph.footprint import Site, Skipped, explain_skips
from ndspark.compress.options import CompressionOptions, Keep, size_in_bytes
from ndspark.compress.plan.budgets import Budget
from ndspark.compress.plan.planner import Planner
from ndspark.compress.plan.within_budget import unreachable
from ndspark.compress.stages.fit import dry_run
from ndspark.compress.techniques.applying import Fitter
from ndspark.compress.techniques.base import Option, WorkingModel
from ndspark.compress.techniques.choosing import Techniques
from ndspark.spark_ext.errors import UserError


def plan(
    working: WorkingModel,
    techniques: Techniques,
    curves: Mapping[Site, SensitivityCurve],
    budget: Budget,
) -> Planner:
    options = {
        site: techniques[site.technique].options(site, curve, working)
        for site, curve in curves.items()
    }
    return Planner(working, techniques, options, budget, curves)


def cost_limit(keep: Keep, budget: Budget) -> float:
    """Return the most that a result may cost, in the budget's own unit."""
    return size_in_bytes(keep) or float(keep) * budget.whole


def refuse_if_unreachable(
    keeps: Sequence[Keep],
    sites: Sequence[Site],
    skipped: Sequence[Skipped],
    fitter: Fitter,
    budget: Budget,
    options: CompressionOptions,
    *,
    of_layers: bool,
) -> None:
    """Refuse the smallest of `keeps` if that is plainly out of reach."""
    if not keeps:
        return
    keep = min(keeps, key=lambda keep: cost_limit(keep, budget))
    if not sites:
        _refuse_if_nothing_to_cut(keep, fitter.working, skipped, budget)
    elif not of_layers and not options.force:
        _refuse_if_far_out_of_reach(keep, sites, fitter, budget)


def _refuse_if_nothing_to_cut(
    keep: Keep, working: WorkingModel, skipped: Sequence[Skipped], budget: Budget
) -> None:
    """Explain why a model with no sites cannot be made smaller, unless it need not be."""
    if keep == 1 or cost_limit(keep, budget) > budget.whole:
        return
    layer_reasons = [one.reason for one in skipped if one.kind == "layer"]
    why = explain_skips([*working.fixed.values(), *layer_reasons])
    raise UserError(
        f"keep {keep} cannot be reached: no layer can be cut, so the smallest reachable is 1."
        f"{why or ' The model has no Conv, Gemm, MatMul or embedding table with a weight.'}"
    )


def _refuse_if_far_out_of_reach(
    keep: Keep, sites: Sequence[Site], fitter: Fitter, budget: Budget
) -> None:
    """Refuse a budget that even the cheapest candidates miss by far, before any is measured.

    The check costs a dry run, so it is made only for a deep cut. A near miss is left to the search,
    which knows every candidate, and so can give the true smallest size.
    """
    limit = cost_limit(keep, budget)
    if budget.is_timed or limit > budget.whole / 4:
        return
    options = {}
    for site in sites:
        cheapest = fitter.techniques[site.technique].smallest(site)
        options[site] = [Option(None, 0.0), *(Option(candidate, 1.0) for candidate in cheapest)]
    planner = Planner(fitter.working, fitter.techniques, options, budget)
    least = dry_run(planner.picks(planner.cheapest), fitter, budget)
    if least > 2 * limit:
        raise unreachable(keep, budget, least / budget.whole)
