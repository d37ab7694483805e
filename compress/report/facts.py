"""Gather a report's facts as plain data. docs/reference/compression-report.md has every key."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.evaluate.evaluation_set import EvaluationSet
from ndspark.compress.evaluate.latency import Stopwatch
from ndspark.compress.evaluate.searches.corpus import CorpusSearch
from ndspark.compress.evaluate.searches.held_out import OwnRowsSearch, RankedRows
from ndspark.compress.execution.stage_timings import StageTimings
from ndspark.compress.options import CompressionOptions
from ndspark.compress.plan.allocate import Plan
from ndspark.compress.plan.search import Search
from ndspark.compress.plan.trial import Trial
from ndspark.compress.stages.analyse import Analysis
from ndspark.compress.techniques.choosing import Techniques
from ndspark.compress.techniques.options import TechniqueOptions
from ndspark.ml import wording
from ndspark.ml.feeding.independence import RoundingBehaviour
from ndspark.ml.graph.model.describe import operator_counts
from ndspark.ml.metrics.kinds.value_agreement import ValueAgreement

Facts = dict[str, Any]

VERSION = 2
_PREDICTED_POINTS = 40  # The predicted curve has at most this many points.


def source_facts(model_name: str, options: CompressionOptions) -> Facts:
    """Name the model and the data."""
    return {
        "model": model_name,
        "data": None if options.data is None else wording.data_name(options.data),
        "label": options.label,
        "prefix": options.prefix,
        "corpus": None if options.corpus is None else wording.data_name(options.corpus),
        "corpus_key": options.corpus_key,
        "corpus_prefix": options.corpus_prefix,
        "query_key": options.query_key,
    }


def request_facts(
    options: CompressionOptions, asked: TechniqueOptions, techniques: Techniques
) -> Facts:
    """Describe what the user asked for."""
    mode = "blind"  # The user gave neither data nor an `eval_func`.
    if options.data is not None:
        mode = "data"
    elif options.eval_func:
        mode = "weights"
    return {
        "version": VERSION,
        "mode": mode,
        "budget": options.budget,
        "max_drop": options.max_drop,
        # The methods are the techniques that cut layers, as quantisation does not.
        "methods": [name for name, technique in techniques.items() if technique.refits],
        "int8": asked.int8,
        "precision": list(asked.precision),
        "seed": int(options.seed),
    }


def measurement_facts(
    workspace: Workspace, analysis: Analysis, evaluation: EvaluationSet, stopwatch: Stopwatch | None
) -> Facts:
    """Describe how losses, quality and latency were measured."""
    if analysis.user_score is not None:
        score = "eval_func"
    else:
        score = "+".join(sorted({term.loss.name for term in workspace.scored_tensors})) or "weights"
    losses = "weights"
    if analysis.ran_candidates:
        losses = "runs"
    elif workspace.has_rows:
        losses = "gradients"
    timed = stopwatch.feeds if stopwatch else {}
    check, metric, scale = evaluation.check, None, None
    if check.evaluator is not None:
        metric, scale = check.evaluator.name, check.evaluator.points(1)
    elif evaluation.relevance_metric is not None:
        metric, scale = evaluation.relevance_metric.name, 100
    return {
        "metric": metric,
        "value_scale": scale,
        "score": score,
        "losses": losses,
        "output": check.output.name if check.output else None,
        "rows": {
            "fit": int(workspace.row_counts.fit),
            "held_out": int(workspace.row_counts.held_out),
        },
        "fitted_queries": int(evaluation.fitted_queries) or None,
        "timed_shapes": {name: list(array.shape) for name, array in timed.items()},
        "timed_rows": stopwatch.rows if stopwatch else None,
        "timed_batches": [
            {"shapes": {name: list(array.shape) for name, array in feeds.items()}, "weight": weight}
            for feeds, weight in (stopwatch.batches if stopwatch else ())
        ],
        "no_gradient": list(analysis.without_gradient),
        "measurements": dict(analysis.counts),
    }


def search_facts(evaluation: EvaluationSet) -> Facts:
    """Say what agreement is of, and how many documents or rows an embedder searched."""
    check, wide_search = evaluation.check, evaluation.wide_search
    agreement_of = None
    if isinstance(check.search, OwnRowsSearch):
        agreement_of = "search"
    elif isinstance(check.search, RankedRows):
        agreement_of = "order"
    elif "agreement" in check.similarities:
        has_values = isinstance(check.similarities["agreement"], ValueAgreement)
        agreement_of = "values" if has_values else "answers"
    documents = None
    if isinstance(wide_search, CorpusSearch):
        pool = wide_search.pool
        documents = _documents(pool.searched, pool.is_of_sample, pool.documents.count)
    elif wide_search is not None:
        searched = wide_search.searched
        documents = _documents(searched, not wide_search.is_whole_table, searched)
    return {"agreement_of": agreement_of, "documents": documents}


def _documents(searched: int, is_sample: bool, pooled: int) -> Facts:
    return {"searched": searched, "is_sample": bool(is_sample), "pooled": pooled}


def timing_facts(timings: StageTimings) -> Facts:
    """Describe where the job's time went."""
    seconds = {stage: round(spent, 3) for stage, spent in timings.seconds.items()}
    return {"seconds": seconds, "stages": timings.facts()}


def int8_baseline_facts(trial: Trial | None, analysis: Analysis) -> Facts:
    if trial is None or analysis.int8_baseline is None:
        return {"plain_int8": None}
    return {"plain_int8": {**trial.after, "quantiser": analysis.int8_baseline.quantiser}}


def result_facts(
    result: Trial, sites: Iterable[Facts], prevented_fusions: Sequence[str], *, vnni: bool
) -> Facts:
    """Describe one result, and what it needs in order to run. `sites` are the report's entries."""
    model = result.model.model
    # A site's entry has the key "needs" only if its int8 format needs VNNI.
    needs_vnni = vnni if result.is_int8_baseline else any("needs" in site for site in sites)
    is_ours = not (result.is_int8_baseline or result.is_original)
    return {
        "before": dict(result.before),
        "after": dict(result.after),
        "confirmation": result.confirmation,
        "distillation": result.distillation,
        "is_plain_int8": result.is_int8_baseline,
        "batch_noise": RoundingBehaviour.of(model).noise,
        "cpus": "x86 with VNNI, or ARM" if needs_vnni else "any x86 or ARM",
        "onnxruntime_only": [op for op in operator_counts(model) if _is_onnxruntimes_own(op)],
        "fusions_prevented": list(prevented_fusions) if is_ours else [],
        "output_losses": [
            {key: getattr(loss, key) for key in ("output", "measure", "points", "limit")}
            for loss in result.losses
        ],
        "returned_to_float": list(result.returned_to_float),
        "is_original": result.is_original,
        "failures": result.failures,
        "warnings": list(result.warnings),
    }


def cascade_facts(result: Trial, options: CompressionOptions) -> Facts:
    """Describe a cascade's two models, and how many rows go on from the first to the second."""
    parts = result.cascade
    if parts is None:
        return {"asked_for_cascade": options.cascade, "cascade": None}
    second = parts.second
    cascade = {
        "share": parts.share,
        "threshold": parts.threshold,
        "first": dict(parts.first.after),
        "second": dict(second.after),
        "second_is_original": second.is_original,
        "second_returned_to_float": list(second.returned_to_float),
    }
    return {"asked_for_cascade": True, "cascade": cascade}


def _is_onnxruntimes_own(operator: str) -> bool:
    # onnxruntime registers SimplifiedLayerNormalization in ONNX's domain, though ONNX lacks it.
    return operator.startswith("com.microsoft.") or operator == "SimplifiedLayerNormalization"


def curve_facts(result: Trial, results: Sequence[Trial], search: Search, whole: float) -> Facts:
    """Describe how quality falls with cost: for the models that were built, and as predicted.

    `results` has a model for each size that the user asked for, and `whole` is the original's cost.
    """
    built: dict[Plan | None, Trial] = {}
    for trial in (*search.trials.values(), *results):  # A result may have been trained since.
        if not trial.is_int8_baseline:
            built[trial.plan] = trial
    built[result.plan] = result
    by_cost = sorted(built.values(), key=lambda trial: trial.cost)

    plans = search.planner.allocation.frontier[::-1]  # The cheapest plan comes first.
    places = np.unique(np.linspace(0, len(plans) - 1, _PREDICTED_POINTS).round().astype(int))
    predicted = [
        {"share": search.expected_cost(plan) / (whole or 1), "loss": search.planner.loss(plan)}
        for plan in (plans[place] for place in places)
    ]
    return {
        "curve": [{**trial.after, "chosen": trial is result} for trial in by_cost],
        "predicted": sorted(predicted, key=lambda point: point["share"]),
    }
