"""Estimate the error of every factorisation of a layer, from fits of only a few.

A layer has hundreds of candidates. The spectra of its weight give a rough error for each at no
cost. A few are then fitted, at sizes that are the *points* of the layer's sensitivity curve, and
the ratio of their true errors to their rough ones corrects the rest.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndspark.compress.graph.footprint import is_simd_aligned
from ndspark.compress.techniques.lowrank.decomposition import Decomposer, WhitenedFactors
from ndspark.compress.techniques.lowrank.factorisations import (
    Factorisation,
    count_parameters,
    methods_for,
    ranks_to_try,
)

Errors = dict[Factorisation, float]  # the share of the whitened weight's energy that each misses

# The size at each point, as a share of the layer's. The last stands for the smallest candidate.
_POINT_SHARES = (0.75, 0.5, 0.3, 0.18, 0.1, 0.055, 0.028, 0.0)
_QUICK_POINTS = (1, 4)  # A quick estimate fits the iterative methods only at these two indices.
_MAX_STEPS = 18  # So few steps of refinement are enough to compare candidates.
_MIN_SIZE_RATIO = 1.02  # between one candidate and the next
_TINY_ERROR = 1e-12  # This is added to errors, so that their logarithms are finite.


def estimate_thoroughly(decomposer: Decomposer) -> tuple[Errors, list[WhitenedFactors]]:
    """Return every candidate's error, and the best factors at each point, which can be run.

    All the methods compete at every other point and at the last. In between, only the cheap `svd`
    and the latest winner do.
    """
    candidates = _LayerCandidates.of(decomposer)
    fitted_errors: Errors = {}
    best_fits = []
    winner = "svd"
    for point, max_size in enumerate(candidates.point_sizes):
        all_compete = point % 2 == 0 or point == len(_POINT_SHARES) - 1
        methods = candidates.methods if all_compete else ["svd", winner]
        fits = [
            decomposer.fit(choice, _MAX_STEPS) for choice in candidates.largest(methods, max_size)
        ]
        fitted_errors |= {fit.factorisation: fit.error for fit in fits}
        if fits:
            best_fits.append(min(fits, key=lambda fit: fit.error))
            winner = best_fits[-1].factorisation.method
    return candidates.corrected_errors(fitted_errors), best_fits


def estimate_quickly(decomposer: Decomposer) -> tuple[Errors, list[Factorisation]]:
    """Return every candidate's error, and the one that is expected to be best at each point."""
    candidates = _LayerCandidates.of(decomposer)
    fitted_errors: Errors = {}
    for point, max_size in enumerate(candidates.point_sizes):
        methods = candidates.methods if point in _QUICK_POINTS else ["svd"]
        for factorisation in candidates.largest(methods, max_size):
            fitted_errors[factorisation] = decomposer.fit(factorisation, _MAX_STEPS).error
    errors = candidates.corrected_errors(fitted_errors)
    best = []
    for max_size in candidates.point_sizes:
        small_enough = [choice for choice in errors if candidates.sizes[choice] <= max_size]
        if small_enough:
            best.append(min(small_enough, key=lambda choice: errors[choice]))
    return errors, best


def rough_errors(decomposer: Decomposer, method: str) -> Errors:
    """Return a method's useful candidates, the smallest first, with their errors before fitting.

    A candidate is useful if it shrinks the layer, and no smaller one has less error. Those with
    ranks that suit SIMD kernels compete only with each other, as a latency budget uses no others.
    """
    layer = decomposer.layer
    by_rank = decomposer.truncation_errors(method)
    tried = [ranks_to_try(layer, len(errors) - 1) for errors in by_rank]
    # Each array has one entry for each combination of ranks, so that all are priced at once.
    ranks: list[Any] = [axis.ravel() for axis in np.meshgrid(*tried, indexing="ij")]
    sizes = np.asarray(count_parameters(layer, Factorisation(method, tuple(ranks))))
    of_each_rank = [errors[rank] for errors, rank in zip(by_rank, ranks, strict=True)]
    errors = np.sum(of_each_rank, axis=0) + _TINY_ERROR

    by_size = np.lexsort((errors, sizes))
    shrinking = by_size[sizes[by_size] < layer.weight_size]
    aligned = shrinking[_are_aligned(ranks)[shrinking]]
    useful = _pareto_front(shrinking, sizes, errors, _MIN_SIZE_RATIO)
    useful |= _pareto_front(aligned, sizes, errors, 1.0)
    return {
        Factorisation(method, tuple(int(rank[index]) for rank in ranks)): float(errors[index])
        for index in by_size
        if index in useful
    }


def _are_aligned(ranks: list[np.ndarray]) -> np.ndarray:
    """Say for each combination of ranks whether all of them suit SIMD kernels."""
    masks = []
    for values in ranks:
        aligned = [rank for rank in np.unique(values) if is_simd_aligned(rank)]
        masks.append(np.isin(values, aligned))
    return np.logical_and.reduce(masks)


def _pareto_front(
    by_size: np.ndarray, sizes: np.ndarray, errors: np.ndarray, min_size_ratio: float
) -> set[int]:
    """Return those of the indices `by_size` that no smaller one beats, thinned to a size ratio."""
    least_so_far = np.minimum.accumulate(errors[by_size])
    front = set()
    last_size = 0
    for index in by_size[errors[by_size] <= least_so_far]:
        if sizes[index] > last_size * min_size_ratio:
            front.add(index)
            last_size = sizes[index]
    return front


@dataclass(frozen=True)
class _LayerCandidates:
    """The useful candidates of all the methods that suit a layer."""

    rough_errors: dict[str, Errors]  # by method, the smallest candidate first
    sizes: dict[Factorisation, int]  # the number of weights
    point_sizes: list[float]  # the most weights that are allowed at each point

    @classmethod
    def of(cls, decomposer: Decomposer) -> "_LayerCandidates":
        layer = decomposer.layer
        by_method = {method: rough_errors(decomposer, method) for method in methods_for(layer)}
        sizes = {
            factorisation: count_parameters(layer, factorisation)
            for errors in by_method.values()
            for factorisation in errors
        }
        smallest = min(sizes.values())
        point_sizes = [max(share * layer.weight_size, smallest) for share in _POINT_SHARES]
        return cls(by_method, sizes, point_sizes)

    @property
    def methods(self) -> list[str]:
        return list(self.rough_errors)

    def largest(self, methods: Collection[str], max_size: float) -> list[Factorisation]:
        """Return the largest candidate within `max_size`, of each of these methods that has one."""
        largest = []
        for method, errors in self.rough_errors.items():
            small_enough = [choice for choice in errors if self.sizes[choice] <= max_size]
            if method in methods and small_enough:
                largest.append(small_enough[-1])
        return largest

    def corrected_errors(self, fitted_errors: Errors) -> Errors:
        """Scale the rough errors to agree with the fitted ones. A method with no fit is dropped.

        Within a method, the ratio of true to rough error is interpolated over size, in logarithms.
        """
        corrected = {}
        for rough in self.rough_errors.values():
            fitted = [choice for choice in rough if choice in fitted_errors]
            if not fitted:
                continue
            fitted_sizes = [self.sizes[choice] for choice in fitted]
            fitted_ratios = [
                (fitted_errors[choice] + _TINY_ERROR) / rough[choice] for choice in fitted
            ]
            all_sizes = [self.sizes[choice] for choice in rough]
            log_ratios = np.interp(np.log(all_sizes), np.log(fitted_sizes), np.log(fitted_ratios))
            for factorisation, ratio in zip(rough, np.exp(log_ratios), strict=True):
                corrected[factorisation] = rough[factorisation] * ratio
        return corrected
