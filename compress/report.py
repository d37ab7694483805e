"""Gather a run's facts in one plain dict. `docs/compression.md` describes every key."""

from typing import Any

import numpy as np

from compress import forms, refit
from compress.allocate import Option
from compress.forms import Choice
from compress.layers import Layer
from compress.search import Facts, Search, Trial

VERSION = 1


def report(search: Search, trial: Trial, keep: float | None) -> dict[str, Any]:
    study, settings, frontier = search.study, search.study.settings, search.frontier
    mode = "data" if study.work.chunks else "blind" if search.analysis.blind else "weights"
    options = frontier.options(trial.index)
    changed = refit.refitted(study.free, frontier.plan(trial.index)) if mode == "data" else []
    kinds = {"squared" if term.axis is None else "kl" for term in study.work.terms}
    notes = list(search.notes)
    if mode != "data":
        notes.append("The weights alone were factorised. Data would do better: give --data.")
    if study.costs is None:
        notes.append("MACs and latency need the sizes of the inputs: give --shape.")
    elif not study.timed:
        notes.append("The model does not run on a batch of made-up inputs, so it was not timed.")
    if (accuracy := search.before["accuracy"]) is not None and accuracy < 50:
        notes.append(
            f"The original's output {study.output!r} is right on only {accuracy:.0f}% of the rows. "
            "Check that the labels are its class numbers, and that the inputs are scaled for it."
        )
    if mode == "data" and any(node.op_type.startswith("Random") for node in study.network.nodes):
        notes.append("The model draws random numbers, which count as error in every comparison.")
    if settings.eval_func and settings.cache is not None and not settings.score_key:
        notes.append("The scores of eval_func were not cached, as it has no score_key.")
    limits = np.geomspace(max(frontier.costs[0], 1), max(frontier.costs[-1], 1) + 1, 40)
    return {
        "version": VERSION,
        "mode": mode,
        "budget": settings.budget,
        "keep": keep,
        "max_drop": settings.max_drop,
        "int8": bool(settings.int8),
        "score": "eval_func" if settings.eval_func else "+".join(sorted(kinds)) or "weights",
        "output": study.output or None,
        "seed": int(settings.seed),
        "rows": {"fit": int(study.work.sizes.fit), "held_out": int(study.work.sizes.held_out)},
        "timed_shapes": {name: list(array.shape) for name, array in study.timed.items()},
        "before": dict(search.before),
        "after": dict(trial.facts),
        "plain_int8": search.plain and dict(search.plain),
        "layers": [
            _layer(search, layer, options.get(layer.name)) | {"refitted": layer in changed}
            for layer in study.layers
        ],
        "curve": [
            {**other.facts, "chosen": other is trial} for _, other in sorted(search.trials.items())
        ],
        "predicted": [
            {
                "share": int(frontier.costs[at]) / (search.whole or 1),
                "loss": float(frontier.losses[at]),
            }
            for at in sorted({frontier.within(limit) for limit in limits})
        ],
        "measurements": dict(search.analysis.counts),
        "seconds": {stage: round(seconds, 3) for stage, seconds in study.seconds.items()},
        "notes": notes,
    }


def _layer(search: Search, layer: Layer, option: Option | None) -> Facts:
    study = search.study
    choice, costs = option.choice if option else None, None if layer.reason else study.costs
    reason = None if choice else study.reasons.get(layer.name) or _why_left(search, layer)
    ladder = search.analysis.ladders.get(layer.name, {"measured": []})["measured"]
    weight = study.network.constants.get(layer.weight)
    return {
        "name": layer.name,
        "op": layer.op,
        "shape": list(weight.dims) if weight else None,
        "method": choice.method if choice else None,
        "ranks": list(choice.ranks) if choice else None,
        "reason": reason,
        "loss": option.loss if option else 0.0,
        "parameters": layer.stored,
        "parameters_after": forms.parameters(layer, choice) if choice else layer.stored,
        "macs": costs.of(layer, None) if costs else None,
        "macs_after": costs.of(layer, choice) if costs else None,
        "sensitivity": [
            {
                "share": forms.parameters(layer, Choice(method, tuple(ranks))) / layer.stored,
                "method": method,
                "ranks": list(ranks),
                "loss": loss,
            }
            for method, ranks, loss in ladder
        ],
    }


def _why_left(search: Search, layer: Layer) -> str:
    if layer.name not in search.frontier.plan(0):
        less = "is faster" if search.study.settings.budget == "latency" else "costs less"
        return f"no factorisation of it {less}"
    if search.analysis.blind:
        return "VBMF finds no low rank in it, and the budget does not need it"
    return "the budget is met at less loss without it"
