"""Estimate the error of every factorisation of a layer, from fits of a few."""

from typing import Any

import numpy as np

from ndspark.compress.graph.footprint import is_simd_aligned
from ndspark.compress.graph.layers import Layer
from ndspark.compress.techniques.lowrank import forms
from ndspark.compress.techniques.lowrank.forms import Choice
from ndspark.compress.techniques.lowrank.solve import Problem

_RUNGS = (0.75, 0.5, 0.3, 0.18, 0.1, 0.055, 0.028, 0.0)  # shares of a layer; the last is rank 1
_STEPS = 18


def candidates(problem: Problem, method: str) -> dict[Choice, float]:
    """Return a method's choices that shrink the layer, the smallest first, with rough errors."""
    tails = problem.estimates(method)
    offered = (forms.ranks_up_to(problem.layer, len(tail) - 1) for tail in tails)
    grids = np.meshgrid(*offered, indexing="ij")
    ranks: list[Any] = [grid.ravel() for grid in grids]  # every combination is priced at once
    sizes = np.asarray(forms.parameters(problem.layer, Choice(method, tuple(ranks))))
    errors = np.sum([tail[rank] for tail, rank in zip(tails, ranks, strict=True)], axis=0) + 1e-12
    fits = sizes < problem.layer.weight_size
    even = np.logical_and.reduce(
        [np.isin(r, [*filter(is_simd_aligned, np.unique(r))]) for r in ranks]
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


def climb(problem: Problem, thorough: bool) -> tuple[dict[Choice, float], dict[Choice, Any]]:
    """Return every choice's share of error, and the best choice at each rung with its fit.

    When thorough, all methods compete at every other rung, and the last winner stands for the slow
    ones in between. Otherwise they are fitted at two rungs, and the others have no fit.
    """
    layer, winner = problem.layer, ""
    rough = {method: candidates(problem, method) for method in forms.methods(layer)}
    sizes = {c: forms.parameters(layer, c) for found in rough.values() for c in found}
    limits = [max(share * layer.weight_size, min(sizes.values())) for share in _RUNGS]
    fitted, best = dict[Choice, float](), dict[Choice, Any]()
    for rung, limit in enumerate(limits):
        fits = []
        for method, found in rough.items():
            small = [c for c in found if sizes[c] <= limit]
            turn = rung % 2 == 0 or rung == len(limits) - 1 or method == winner
            if small and (method == "svd" or (turn if thorough else rung in (1, 4))):
                fits.append(problem.fit(small[-1], _STEPS))
                fitted[small[-1]] = fits[-1].error
        if fits and thorough:
            fit = min(fits, key=lambda fit: fit.error)
            winner, best[fit.choice] = fit.choice.method, fit
    errors = {
        c: e for found in rough.values() for c, e in _calibrated(layer, found, fitted).items()
    }
    for limit in () if thorough else limits:
        if small := [choice for choice in errors if sizes[choice] <= limit]:
            best[min(small, key=errors.__getitem__)] = None
    return errors, best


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
