"""Build the model that a plan describes: with fitted weights, or in shape only to find its cost."""

from collections.abc import Mapping, Sequence

from ndspark.compress.analysis.influence import Influence
from ndspark.compress.evaluate import latency
from ndspark.compress.evaluate.latency import Stopwatch
from ndspark.compress.plan.budgets import Budget, PlannedModel
from ndspark.compress.plan.trial import FittedModel
from ndspark.compress.techniques.applying import Fitter
from ndspark.compress.techniques.base import Pick


def fit(picks: Sequence[Pick], fitter: Fitter, influences: Mapping[str, Influence]) -> FittedModel:
    shaped, refitted = fitter.fit(picks, influences)
    return FittedModel(picks, shaped, fitter.finish(shaped, picks), refitted)


def dry_run(picks: Sequence[Pick], fitter: Fitter, budget: Budget) -> float:
    """Return what a model with these picks would cost, without fitting its weights."""
    shaped = fitter.shape_only(picks)
    return budget.cost(PlannedModel(shaped, lambda: fitter.finish_shape_only(shaped, picks)))


def slow_fusions(picks: Sequence[Pick], fitter: Fitter, stopwatch: Stopwatch | None) -> list[str]:
    """Name onnxruntime's fusions that slow down a model with these picks, for all to prevent.

    A job that works from the weights alone is meant to be quick, so it leaves the fusions alone.
    """
    if stopwatch is None or not any(one.needs_rows for one in fitter.techniques.values()):
        return []
    model = fitter.finish_shape_only(fitter.shape_only(picks), picks)
    return latency.slow_fusions(model, stopwatch.feeds)
