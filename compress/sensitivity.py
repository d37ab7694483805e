"""Measure what one layer loses at a ladder of sizes. Each layer is one task.

Every method is fitted, and the best at each size is scored by running only the part of the graph
after the layer. The sizes in between get a loss by interpolating on the error of the fit.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import onnx

from compress import forms, statistics
from compress.forms import Choice
from compress.layers import Layer
from compress.network import Edit, Network, Part
from compress.rewrite import rewrite
from compress.score import divergence
from compress.solve import Fit, Problem
from compress.whiten import Metric
from compress.workspace import Parcel, Workspace
from spark_ext.errors import UserError

EvalFunc = Callable[[onnx.ModelProto], float]

LADDER = (0.75, 0.5, 0.3, 0.18, 0.1, 0.055, 0.028, 0.0)  # shares of a layer; the last is rank 1
_STEPS = 18


class Ladder(TypedDict):
    """Plain data, as the cache holds it. Each entry is `(method, ranks, loss)`."""

    measured: list[Any]
    options: list[Any]


@dataclass(frozen=True)
class Callback:
    """A user's score, and what it gives the original model."""

    function: Parcel[EvalFunc]
    baseline: float = 0.0

    def score(self, model: onnx.ModelProto) -> float:
        found = self.function.open()(model)
        try:
            return float(found)
        except (TypeError, ValueError):
            raise UserError(f"eval_func returned {found!r}, expected a number.") from None

    def loss(self, network: Network) -> float:
        loss = self.baseline - self.score(network.to_model())
        return loss if math.isfinite(loss) else 1e12


def candidates(problem: Problem, method: str) -> dict[Choice, float]:
    """Return a method's choices that shrink the layer, the smallest first, with rough errors."""
    tails = problem.estimates(method)
    offered = (forms.ranks_up_to(problem.layer, len(tail) - 1) for tail in tails)
    grids = np.meshgrid(*offered, indexing="ij")
    ranks: list[Any] = [grid.ravel() for grid in grids]  # every combination is priced at once
    sizes = np.asarray(forms.parameters(problem.layer, Choice(method, tuple(ranks))))
    errors = np.sum([tail[rank] for tail, rank in zip(tails, ranks, strict=True)], axis=0) + 1e-12
    fits = sizes < forms.parameters(problem.layer, None)
    even = np.logical_and.reduce(
        [np.isin(r, [*filter(forms.aligned, np.unique(r))]) for r in ranks]
    )
    order, chosen = np.lexsort((errors, sizes)), set()
    for allowed, spacing in ((fits, 1.02), (fits & even, 1.0)):
        index = order[allowed[order]]
        best, size = np.minimum.accumulate(errors[index]), 0
        for at in index[errors[index] <= best]:
            if sizes[at] > size * spacing:
                chosen.add(at)
                size = sizes[at]
    return {
        Choice(method, tuple(int(rank[at]) for rank in ranks)): float(errors[at])
        for at in order
        if at in chosen
    }


def measure(
    work: Workspace, layer: Layer, metric: Metric | None, rows: int, callback: Callback | None
) -> Ladder:
    network = work.network.open()
    problem = Problem(layer, layer.read(network), _moments(work, layer, rows), metric)
    scorer = _Scorer(work, layer)
    rough = {method: candidates(problem, method) for method in forms.methods(layer)}
    errors: dict[Choice, float] = {}
    measured: dict[Choice, float] = {}
    for fit in _rungs(problem, rough, errors):
        if fit.choice not in measured:
            solution = problem.solution(fit)
            edit = rewrite(network, layer, fit.choice, solution.weights, solution.shift)
            measured[fit.choice] = callback.loss(network.edited(edit)) if callback else scorer(edit)
    known = sorted(measured, key=errors.__getitem__)
    levels = [0.0, *(errors[choice] for choice in known)]
    losses = np.maximum.accumulate([0.0, *(measured[choice] for choice in known)])
    options = []
    for found in rough.values():
        for choice, error in _calibrated(layer, found, errors).items():
            loss = np.interp(error, levels, losses) * max(error / max(levels[-1], 1e-12), 1)
            options.append([*choice, float(loss + 1e-9 * error + 1e-15)])  # ties go by the fit
    return {"measured": [[*choice, loss] for choice, loss in measured.items()], "options": options}


def _moments(work: Workspace, layer: Layer, rows: int) -> statistics.Moments | None:
    if not work.chunks:
        return None
    network = work.network.open()
    per_row = math.ceil(max(8192, 12 * layer.width) / rows)
    collector = statistics.Collector(network, layer, per_row, [work.seed, 2, layer.position])
    before = Part(network, statistics.sources(layer))
    for batch in work.batches(rows):
        collector.add(before(batch.feeds), batch.mask)
    return collector.result()


def _rungs(
    problem: Problem, rough: dict[str, dict[Choice, float]], errors: dict[Choice, float]
) -> Iterator[Fit]:
    """Yield the best fit at each size, and note every fit's error.

    All methods compete at every other size. In between, the last winner stands for the slow ones.
    """
    layer, winner = problem.layer, ""
    whole = forms.parameters(layer, None)
    sizes = {c: forms.parameters(layer, c) for found in rough.values() for c in found}
    least = min(sizes.values())
    for rung, share in enumerate(LADDER):
        fits = []
        for method, found in rough.items():
            small = [c for c in found if sizes[c] <= max(share * whole, least)]
            if small and (rung % 2 == 0 or not share or method in ("svd", winner)):
                fits.append(problem.fit(small[-1], _STEPS))
                errors[small[-1]] = fits[-1].error
        if fits:
            best = min(fits, key=lambda fit: fit.error)
            winner = best.choice.method
            yield best


def _calibrated(
    layer: Layer, rough: dict[Choice, float], errors: dict[Choice, float]
) -> dict[Choice, float]:
    """Correct a method's rough errors by those of the choices that were fitted."""
    fitted = [choice for choice in rough if choice in errors]
    if not fitted:
        return {}
    sizes = np.log([forms.parameters(layer, choice) for choice in fitted])
    ratios = np.log([(errors[choice] + 1e-12) / rough[choice] for choice in fitted])
    found = np.exp(np.interp(np.log([forms.parameters(layer, c) for c in rough]), sizes, ratios))
    return {
        choice: error * ratio for (choice, error), ratio in zip(rough.items(), found, strict=True)
    }


class _Scorer:
    """Scores edits of one layer, from activations that are computed once."""

    def __init__(self, work: Workspace, layer: Layer) -> None:
        self._work, self._layer, self._network = work, layer, work.network.open()
        self._scored = [term.tensor for term in work.terms]
        self._after = Part(self._network, self._scored)
        self._saved: list[tuple[Any, ...]] = []

    def __call__(self, edit: Edit) -> float:
        network, layer = self._network, self._layer
        # The part after a single use never changes, so one session serves the whole ladder.
        joint = layer.target if layer.target else None if layer.uses[1:] else layer.uses[0].result
        if not self._saved:
            early = [name for name in self._scored if network.born[name] < layer.position]
            before = Part(network, [*network.live(layer.position), *early, *self._scored])
            for batch in self._work.batches(self._work.sizes.score, last=True):
                found = before(batch.feeds)
                state = {name: found[name] for name in [*network.live(layer.position), *early]}
                self._saved.append(
                    (state, {name: found[name] for name in self._scored}, batch.mask)
                )
        changed = Part(network.edited(edit), [joint] if joint else self._scored)
        losses = [
            divergence(self._work.terms, original, self._after(state | changed(state)), mask)
            for state, original, mask in self._saved
        ]
        return float(np.average(losses, weights=[mask.sum() + 1e-9 for *_, mask in self._saved]))
