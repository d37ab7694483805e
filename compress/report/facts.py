"""Gather a run's facts in one plain dict. `docs/compression-report.md` describes every key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndspark.compress.analysis.sensitivity import Measured
from ndspark.compress.execution.stage_timings import StageTimings
from ndspark.compress.graph import footprint
from ndspark.compress.graph.footprint import Change, Site, Skipped
from ndspark.compress.graph.layers import Layer
from ndspark.compress.intake import Ready
from ndspark.compress.options import CompressionOptions
from ndspark.compress.plan.planner import Planner
from ndspark.compress.plan.search import Facts, Search, Trial
from ndspark.compress.techniques.base import Option, Technique
from ndspark.compress.workshop import Workshop
from ndspark.ml.feeding.independence import Arithmetic
from ndspark.ml.graph.model.describe import operator_counts

VERSION = 1


@dataclass(frozen=True)
class Run:
    """What each stage gave."""

    settings: CompressionOptions
    ready: Ready
    techniques: Mapping[str, Technique]
    left: Sequence[Skipped]
    measured: Measured
    planner: Planner
    search: Search
    workshop: Workshop
    ledger: StageTimings


def report(run: Run, trial: Trial, keep: float | str | None) -> Facts:
    settings, ready, work = run.settings, run.ready, run.ready.work
    mode = "data" if work.rows.count else "weights" if settings.eval_func else "blind"
    kinds = {"squared" if term.axis is None else "kl" for term in work.terms}
    plain, stopwatch = run.workshop.plain(), ready.baseline.stopwatch
    chosen = run.planner.chosen(trial.plan) if trial.plan is not None else {}
    changes = run.planner.allocation.changes(trial.plan) if trial.plan is not None else {}
    sites = {
        site: _site(run, site, chosen.get(site, Option(None, 0.0))) for site in run.planner.options
    }
    built = sorted([*run.search.trials.values(), *[trial] * (trial is plain)], key=lambda t: t.cost)
    needs = {facts["needs"] for facts in sites.values() if "needs" in facts}
    return {
        "version": VERSION,
        "mode": mode,
        "budget": settings.budget,
        "keep": keep,
        "max_drop": settings.max_drop,
        "metric": ready.exam.judge and ready.exam.judge.name,
        "methods": [name for name, technique in run.techniques.items() if technique.refits],
        "int8": "int8" in settings.precisions,
        "precision": list(settings.precisions),
        "score": "eval_func" if settings.eval_func else "+".join(sorted(kinds)) or "weights",
        "losses": "runs" if run.measured.runs else "gradients" if mode == "data" else "weights",
        "output": ready.exam.head and ready.exam.head.output,
        "seed": int(settings.seed),
        "rows": {"fit": int(work.sizes.fit), "held_out": int(work.sizes.held_out)},
        "timed_shapes": {
            n: list(a.shape) for n, a in (stopwatch.feeds if stopwatch else {}).items()
        },
        "before": dict(run.workshop.before),
        "after": dict(trial.facts),
        "confirmation": trial.confirmation,
        "distillation": trial.distilled,
        "plain_int8": plain and plain.facts | {"quantiser": run.workshop.plain_kind},
        "is_plain_int8": trial is plain,
        "batch_noise": _batch_noise(trial),
        "cpus": "x86 with VNNI, or ARM"
        if needs or (trial is plain and settings.vnni)
        else "any x86 or ARM",
        "onnxruntime_only": [op for op in operator_counts(trial.model) if _is_onnxruntimes(op)],
        "fusions_prevented": [] if trial is plain else list(run.workshop.prevented or ()),
        "no_gradient": list(run.measured.blocked),
        "layers": [_layer(run, trial, layer, sites, changes) for layer in ready.working.layers],
        "sites": list(sites.values()),
        "left": [
            {"name": one.name, "what": one.kind, "reason": one.reason}
            for one in run.left
            if one.kind != "layer"
        ],
        "curve": [{**other.facts, "chosen": other.plan == trial.plan} for other in built],
        "predicted": _predicted(run),
        "measurements": dict(run.measured.counts),
        "seconds": {stage: round(seconds, 3) for stage, seconds in run.ledger.seconds.items()},
        "stages": run.ledger.facts(),
        "warnings": list(trial.warnings),
        "notes": [*trial.warnings, *_notes(run, trial, mode)],
    }


def _is_onnxruntimes(operator: str) -> bool:
    return operator.startswith("com.microsoft.") or operator == "SimplifiedLayerNormalization"


def _batch_noise(trial: Trial) -> float | None:
    return Arithmetic.of(trial.model).noise


def _predicted(run: Run) -> list[Facts]:
    plans, whole = run.planner.allocation.frontier[::-1], run.workshop.budget.whole or 1
    picks = np.unique(np.linspace(0, len(plans) - 1, 40).round().astype(int))
    points = (
        {"share": run.search.expected(plans[at]) / whole, "loss": run.planner.loss(plans[at])}
        for at in picks
    )
    return sorted(points, key=lambda point: point["share"])


def _notes(run: Run, trial: Trial, mode: str) -> list[str]:
    settings, ready, notes = run.settings, run.ready, [*run.workshop.notes, *trial.notes]
    if trial.plan is None:
        notes.append("Nothing that was tried beat plain int8, so the result is onnxruntime's own.")
    if settings.distill and not (trial.distilled and trial.distilled["kept"]):
        why = "had nothing to recover"
        if trial.distilled:
            why = "did no better on the held-out rows"
        elif trial.plan is not None and run.planner.picks(trial.plan):
            why = "found no cut, and no rounding that it can train through"
        why = "gave no model that was confirmed" if settings.max_drop else why
        notes.append(f"Distilling {why}, so the result is as without it.")
    if noise := _batch_noise(trial):
        notes.append(f"One scale spans a batch, which moves a row's outputs by up to {noise:.2%}.")
    if mode != "data":
        notes.append("The weights alone were factorised. Data would do better: give --data.")
    if ready.baseline.costs is None:
        notes.append("MACs and latency need the sizes of the inputs: give --shape.")
    elif not ready.baseline.stopwatch:
        notes.append("The model does not run on a batch of made-up inputs, so it was not timed.")
    if (
        ready.exam.head
        and (accuracy := run.workshop.before["accuracy"]) is not None
        and accuracy < 50
    ):
        notes.append(
            f"The original's output {ready.exam.head.output!r} is right on only {accuracy:.0f}% "
            "of the rows. Check that the labels are its class numbers, and that the inputs are "
            "scaled for it."
        )
    if blocked := run.measured.blocked:
        hidden = sum(layer.name not in run.measured.influences for layer in ready.working.free)
        notes.append(
            f"There is no gradient rule for {', '.join(blocked)}. The outputs of {hidden} layers "
            "before that were weighted equally, not by their influence, so they fit less well."
        )
    if mode == "data" and any(n.op_type.startswith("Random") for n in ready.working.network.nodes):
        notes.append("The model draws random numbers, which count as error in every comparison.")
    if settings.eval_func and settings.cache is not None and not settings.score_key:
        notes.append("The scores of eval_func were not cached, as it has no score_key.")
    return notes


def _site(run: Run, site: Site, option: Option) -> Facts:
    """`share` is of the parameters of the layers that a candidate changes."""
    technique = run.techniques[site.technique]
    layers = {x.name: x for x in run.ready.working.layers}
    rungs = run.measured.curves[site].measured
    prints = {c: technique.footprint(site, c) for c in (*rungs, *filter(None, [option.candidate]))}
    names = list(
        dict.fromkeys(name for found in prints.values() for name in found if name in layers)
    )

    def share(candidate: Any) -> float:
        left = (footprint.parameters(layers[n], prints[candidate].get(n, Change())) for n in names)
        return float(sum(left) / sum(layers[name].weight_size for name in names))

    chosen = technique.describe(site, option.candidate) if option.candidate else {"choice": None}
    return {
        "name": site.name,
        "technique": site.technique,
        **chosen,
        "layers": [n for n in prints.get(option.candidate or (), ()) if n in layers],
        "share": share(option.candidate) if option.candidate else 1.0,
        "loss": option.loss,
        "sensitivity": [
            {"share": share(c), **technique.describe(site, c), "loss": loss}
            for c, loss in rungs.items()
        ],
    }


def _layer(
    run: Run, trial: Trial, layer: Layer, sites: Mapping[Site, Facts], changes: Mapping[str, Change]
) -> Facts:
    """A layer takes `method`, `ranks` and `precision` from the sites that are it alone."""
    change, working = changes.get(layer.name, Change()), run.ready.working
    costs = None if layer.skip_reason else run.ready.baseline.costs
    own = [facts for site, facts in sites.items() if site.name == layer.name]
    touching = [facts for facts in sites.values() if layer.name in facts["layers"]]
    weight = working.network.constants.get(layer.weight)
    after = layer.weight_size if layer.skip_reason else int(footprint.parameters(layer, change))
    found = {
        key: next((f[key] for f in own if key in f), None)
        for key in ("method", "ranks", "precision")
    }
    return {
        "name": layer.name,
        "op": layer.op_type,
        "shape": None if weight is None else list(weight.shape),
        **found,
        "choices": [facts["choice"] for facts in touching],
        "reason": _why_left(run, layer)
        if change._replace(weight_format=None) == Change()
        else None,
        "loss": sum(facts["loss"] for facts in own),
        "parameters": layer.weight_size,
        "parameters_after": after,
        "macs": costs.layer_macs(layer, Change()) if costs else None,
        "macs_after": costs.layer_macs(layer, change) if costs else None,
        "sensitivity": [point for facts in own for point in facts["sensitivity"]],
        "refitted": layer.name in trial.refitted,
    }


def _why_left(run: Run, layer: Layer) -> str:
    allocation = run.planner.allocation
    told = {one.name: one.reason for one in run.left if one.kind == "layer"}
    if reason := run.ready.working.fixed.get(layer.name) or told.get(layer.name):
        return reason
    if not any(technique.refits for technique in run.techniques.values()):
        return "no cut was asked for"
    if (
        allocation.changes(allocation.frontier[-1])
        .get(layer.name, Change())
        ._replace(weight_format=None)
        == Change()
    ):
        return f"no cut of it {'is faster' if run.workshop.budget.is_timed else 'costs less'}"
    if not run.ready.work.rows.count and not run.settings.eval_func:
        return "VBMF finds no low rank in it, and the budget does not need it"
    return "the budget is met at less loss without it"
