"""Decompose a whitened weight by SVD, Tucker or CP. Arrays in, arrays out: no graphs, no Spark.

*Energy* is a sum of squares. An error is given as the share of the weight's energy that is missed.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ndspark.compress.graph.layers import Layer
from ndspark.compress.techniques.lowrank.factorisations import Factorisation
from ndspark.compress.techniques.lowrank.filters import structure_of
from ndspark.compress.techniques.lowrank.objective import FactorObjective, refine_factors

_CP_RIDGE = 3e-4  # Only CP tends to grow large terms that cancel each other.
# A layer whose step costs `k` times this many MACs gets `k**-_STEP_CUT_POWER` of the steps.
_CHEAP_STEP_MACS = 4e8
_STEP_CUT_POWER = 0.4


@dataclass(frozen=True)
class WhitenedFactors:
    """A fitted factorisation, in the coordinates of the whitened weight."""

    factorisation: Factorisation
    # In running order. Each has its groups first, its outputs second, and its inputs last.
    factors: list[np.ndarray]
    error: float


class _Spectrum(NamedTuple):
    """The principal directions along one side of a weight, the strongest first."""

    energies: np.ndarray  # (groups, directions)
    directions: np.ndarray  # (groups, size of that side, directions)


class _RankOneTerms(NamedTuple):
    """A weight as a sum of outer products of three vectors, the largest term first."""

    energies: np.ndarray  # (groups, terms)
    inputs: np.ndarray  # (groups, terms, inputs)
    taps: np.ndarray  # (groups, terms, taps)
    outputs: np.ndarray  # (groups, terms, outputs)


class Decomposer:
    """Fits any factorisation of one layer. Its spectra are computed once, for all the ranks."""

    def __init__(self, layer: Layer, objective: FactorObjective) -> None:
        self.layer = layer
        self._objective = objective
        self._input_spectra: dict[int, _Spectrum] = {}

    def truncation_errors(self, method: str) -> list[np.ndarray]:
        """Return an array for each of a method's ranks, whose entry `r` is the error of rank `r`.

        That is exact for `svd`. For the others it is a rough figure, from before any refinement.
        """
        if method == "svd":
            return [_tail_shares(self._output_spectrum.energies)]
        if method == "cp":
            # More terms than this are slow to fit, and the other methods then do as well.
            max_rank = 2 * max(self.layer.inputs, self.layer.outputs)
            return [_tail_shares(self._rank_one_terms.energies)[: max_rank + 1]]
        errors = [_tail_shares(self._input_spectrum(method).energies)]
        if method == "tucker2":
            errors.append(_tail_shares(self._output_spectrum.energies))
        return errors

    def fit(self, factorisation: Factorisation, max_steps: int) -> WhitenedFactors:
        """Fit the factors, with at most `max_steps` steps of refinement."""
        factorisation = self._limit_ranks(factorisation)
        method, ranks = factorisation
        if method == "svd":
            return self._fit_svd(factorisation)
        if method == "cp":
            start = self._cp_start(ranks[0])
            ridge = _CP_RIDGE
        else:
            start = self._tucker_start(factorisation)
            ridge = 0.0
        steps = self._affordable_steps(max_steps)
        factors, error = refine_factors(self._objective, structure_of(method), start, steps, ridge)
        return WhitenedFactors(factorisation, factors, error)

    def _limit_ranks(self, factorisation: Factorisation) -> Factorisation:
        """Lower each rank to the most that the layer has, since pruning may have narrowed it."""
        method, ranks = factorisation
        max_ranks = [len(errors) - 1 for errors in self.truncation_errors(method)]
        return Factorisation(method, tuple(map(min, ranks, max_ranks)))

    def _affordable_steps(self, max_steps: int) -> int:
        target = self._objective.target
        step_macs = target.size * target.shape[2]  # to multiply a weight by the covariance
        return int(max_steps * min(1.0, (_CHEAP_STEP_MACS / step_macs) ** _STEP_CUT_POWER))

    def _fit_svd(self, factorisation: Factorisation) -> WhitenedFactors:
        """Project the outputs onto their strongest directions, which is the exact optimum."""
        (rank,) = factorisation.ranks
        energies, directions = self._output_spectrum
        output_factor = directions[:, :, :rank]  # (groups, outputs, rank)
        filters = output_factor.mT @ self._objective.target  # (groups, rank, patch)
        error = float(_tail_shares(energies)[rank])
        return WhitenedFactors(factorisation, [filters, output_factor], error)

    def _tucker_start(self, factorisation: Factorisation) -> list[np.ndarray]:
        """Return the truncated higher-order SVD, which projects each side on its own."""
        method, ranks = factorisation
        input_factor = self._input_spectrum(method).directions[:, :, : ranks[0]].mT
        if method != "tucker2":
            return [input_factor, _tucker_core(self._objective.target, input_factor)]
        output_factor = self._output_spectrum.directions[:, :, : ranks[1]]
        filters = output_factor.mT @ self._objective.target
        return [input_factor, _tucker_core(filters, input_factor), output_factor]

    def _cp_start(self, rank: int) -> list[np.ndarray]:
        terms = self._rank_one_terms
        return [terms.inputs[:, :rank], terms.taps[:, :rank], terms.outputs[:, :rank].mT]

    @functools.cached_property
    def _output_spectrum(self) -> _Spectrum:
        """The principal components of the layer's outputs."""
        objective = self._objective
        target = objective.target
        _, outputs, patch_size = target.shape
        if objective.covariance is None and outputs > patch_size:
            # The inputs' Gram matrix is the smaller one, and it has the same eigenvalues.
            energies, input_directions = _eigendecompose(target.mT @ target)
            directions = target @ input_directions / np.sqrt(energies + 1e-9)[:, None]
            return _Spectrum(energies, directions)
        return _eigendecompose(objective.weighted_target @ target.mT)

    def _input_spectrum(self, method: str) -> _Spectrum:
        """Return the weight's principal directions over the inputs of a method's first factor."""
        inner = self.layer.inputs
        if method == "spatial":
            inner *= self.layer.kernel[-1]
        if inner not in self._input_spectra:
            unfolded = self._objective.target.reshape(self.layer.groups, -1, inner)
            self._input_spectra[inner] = _eigendecompose(unfolded.mT @ unfolded)
        return self._input_spectra[inner]

    @functools.cached_property
    def _rank_one_terms(self) -> _RankOneTerms:
        """The weight as a sum of orthogonal terms, of which the largest are a start for CP.

        Each principal direction of the outputs has a filter of `(taps, inputs)`. The SVD of that
        filter splits it into terms.
        """
        layer = self.layer
        output_directions = self._output_spectrum.directions.mT  # (groups, filters, outputs)
        filters = output_directions @ self._objective.target
        filters = filters.reshape(layer.groups, -1, layer.taps, layer.inputs)
        taps, singular_values, inputs = np.linalg.svd(filters, full_matrices=False)
        terms_per_filter = singular_values.shape[2]

        singular_values = singular_values.reshape(layer.groups, -1)  # (groups, terms)
        order = np.argsort(-singular_values, axis=1, kind="stable")
        group = np.arange(layer.groups)[:, None]
        sizes = singular_values[group, order]
        return _RankOneTerms(
            energies=sizes**2,
            inputs=inputs.reshape(layer.groups, -1, layer.inputs)[group, order],
            taps=taps.mT.reshape(layer.groups, -1, layer.taps)[group, order],
            outputs=output_directions[group, order // terms_per_filter] * sizes[..., None],
        )


def _tucker_core(filters: np.ndarray, input_factor: np.ndarray) -> np.ndarray:
    """Project filters onto an orthonormal input factor, to `(groups, filters, outer, rank)`."""
    groups, rank, inner = input_factor.shape
    core = filters.reshape(groups, -1, inner) @ input_factor.mT
    return core.reshape(groups, filters.shape[1], -1, rank)


def _eigendecompose(gram: np.ndarray) -> _Spectrum:
    values, vectors = np.linalg.eigh(gram)  # in rising order
    return _Spectrum(np.maximum(values[:, ::-1], 0), np.ascontiguousarray(vectors[:, :, ::-1]))


def _tail_shares(energies: np.ndarray) -> np.ndarray:
    """Return the share of all groups' energy that is lost by keeping 0, 1, 2... directions."""
    of_all_groups = energies.sum(axis=0, dtype=np.float64)
    tails = np.append(np.cumsum(of_all_groups[::-1])[::-1], 0)
    return tails / max(tails[0], 1e-30)
