"""Run a model beside the reference on rows that were not used for fitting, and compare the two."""

import functools
import math
from collections.abc import Mapping

from ndspark.compress.analysis.shards import MAX_SHARDS
from ndspark.compress.data.rows import Sample
from ndspark.compress.evaluate.check import QualityCheck
from ndspark.compress.evaluate.observations import METRIC, Observations, observe_shards
from ndspark.compress.evaluate.quality import FIGURES, Quality, drop_figures, finite
from ndspark.compress.evaluate.searches.held_out import joined
from ndspark.compress.evaluate.searches.outcome import with_search
from ndspark.compress.execution.aggregation import ResultTask, TreeAggregation
from ndspark.compress.execution.runner import TaskRunner
from ndspark.ml.graph.model.linked import LinkedModel
from ndspark.ml.metrics.kinds.entity_agreement import EntityAgreement
from ndspark.ml.metrics.local_evaluator import (
    drop_between,
    estimate,
)
from ndspark.spark_ext.errors import UserError


def measure_quality(
    check: QualityCheck, model: LinkedModel, rows: Sample, rows_name: str, runner: TaskRunner
) -> Quality:
    """Compare a model with the reference. `rows_name` tells these rows from other samples."""
    if not (rows.count and check.output_names):
        return _quality(check, {})
    with runner.broadcast_scope():
        shards = rows.split(MAX_SHARDS)
        observe = functools.partial(
            observe_shards, check, runner.broadcast(model), shards, rows_name
        )
        tree = TreeAggregation(len(shards), observe, Observations.merged)
        (quality,) = runner.tree_aggregate(
            tree, [ResultTask([rows_name], functools.partial(_quality, check))]
        )
    return quality


def _quality(check: QualityCheck, totals: Mapping[str, Observations]) -> Quality:
    """Return the figures of all the rows, with those of any search among them."""
    seen = next(iter(totals.values()), Observations())
    quality = _figures(check, seen)
    if check.search is None or not seen.searched:
        return quality
    before, after = map(joined, zip(*seen.searched, strict=True))
    return with_search(quality, check.search.judge(before, after), is_random=check.is_random)


def _figures(check: QualityCheck, seen: Observations) -> Quality:
    """Turn the observations of all rows into figures. A figure that does not apply is None."""
    before, after = dict.fromkeys(FIGURES), dict.fromkeys(FIGURES)
    if rows := seen.sums["rows"]:
        before |= {"cosine": 1.0, "relative_error": 0.0}
        after["cosine"] = seen.sums["cosine"] / rows
        squared_share = seen.sums["squared_error"] / (seen.sums["squared_reference"] or 1)
        after["relative_error"] = math.sqrt(squared_share)
    sides = {name: list(zip(*pairs, strict=True)) for name, pairs in seen.pairs.items()}
    if "divergence" in sides:
        divergence, _ = estimate(check.similarities["divergence"], sides["divergence"][1])
        before["divergence"], after["divergence"] = 0.0, divergence.value
    drop = None
    if "agreement" in sides:
        of_reference, _ = estimate(check.similarities["agreement"], sides["agreement"][0])
        if isinstance(check.row_agreement, EntityAgreement) and not of_reference.weight:
            raise UserError(
                "without labels, max_drop counts the entities that change, and the model finds "
                "none in the held-out rows. Give rows that name some, or use keep."
            )
        drop = drop_between(check.similarities["agreement"], *sides["agreement"])
        before["agreement"], after["agreement"] = 100.0, 100 - drop.drop
    if check.evaluator is not None and seen.outputs.not_finite:
        drop = None
    elif check.evaluator is not None and METRIC in sides:
        for figures, observed in zip((before, after), sides[METRIC], strict=True):
            figures["value"] = value = check.evaluator.points(check.evaluator.value(observed))
            figures["accuracy"] = value if check.evaluator.name == "accuracy" else None
            figures["rmse"] = value**0.5 if check.evaluator_gives_rmse else None
        drop = None if check.evaluator_gives_rmse else check.evaluator.drop(*sides[METRIC])
    if drop is not None:
        before["drop"], after = 0.0, after | drop_figures(drop)
    collapsed, losses = seen.outputs.collapses(check.measures), seen.outputs.losses(check.measures)
    answers = sorted(seen.answers, key=lambda chunk: chunk.place)
    return Quality(finite(before), finite(after), collapsed, losses, answers)
