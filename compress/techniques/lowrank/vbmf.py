"""Choose ranks from the weights alone, by empirical variational Bayes matrix factorisation (VBMF).

VBMF models a matrix as a low-rank signal plus Gaussian noise of unknown variance. For a given
variance, the singular values above a threshold are signal. The variance that is believed is the one
with the least free energy. The analytic solution is that of Nakajima, Sugiyama, Babacan and Tomioka
(JMLR 14, 2013), whose symbols `x` and `tau` are used here.

A weight is `(groups, outputs, taps, inputs)`. An *energy* is a squared singular value, or a sum of
those. The free energy is something else: the objective of variational Bayes. `factorisations`
describes the methods `svd` and `tucker2`.
"""

import numpy as np

from ndspark.compress.graph.layers import Layer
from ndspark.compress.techniques.lowrank.decomposition import Decomposer
from ndspark.compress.techniques.lowrank.estimates import Errors, rough_errors
from ndspark.compress.techniques.lowrank.factorisations import (
    Factorisation,
    count_parameters,
    methods_for,
)
from ndspark.compress.techniques.lowrank.whitened_layer import WhitenedLayer

_MAX_ERROR = 0.05  # the share of a weight's energy that each of the suggested ranks may lose
# This is the paper's least `tau` of a signal, for a square matrix. For other shapes it is about
# this times the aspect ratio's root.
_MIN_TAU_IF_SQUARE = 2.5129
_VARIANCES_TRIED = 512


def estimate_without_rows(layer: Layer, weight: np.ndarray) -> tuple[Errors, Factorisation | None]:
    """Return the errors of a layer's candidates, and the one among them that VBMF suggests.

    VBMF takes the bulk of a trained weight for noise, which a network cannot always spare. So each
    rank is raised until it keeps most of the weight. If that saves nothing, there is no suggestion.
    """
    unwhitened = WhitenedLayer(layer, weight, moments=None, influence=None)
    decomposer = Decomposer(layer, unwhitened.objective)
    method = "tucker2" if "tucker2" in methods_for(layer) else "svd"
    errors = rough_errors(decomposer, method)

    ranks = []
    error = 0.0
    by_rank = decomposer.truncation_errors(method)
    for by_vbmf, rank_errors in zip(_vbmf_ranks(layer, weight, method), by_rank, strict=True):
        # Entry `r` is the error of rank `r`, so this is the first rank whose error is allowed.
        min_rank = int(np.argmax(rank_errors <= _MAX_ERROR))
        ranks.append(max(by_vbmf, min_rank, 1))
        error += rank_errors[ranks[-1]]
    suggestion = Factorisation(method, tuple(ranks))
    if count_parameters(layer, suggestion) >= layer.weight_size:
        return errors, None
    errors[suggestion] = float(error)
    return errors, suggestion


def _vbmf_ranks(layer: Layer, weight: np.ndarray, method: str) -> list[int]:
    """Return the ranks of `svd` or `tucker2`, each the largest that any of the groups needs."""
    output_rank = max(vbmf_rank(group.reshape(layer.outputs, -1)) for group in weight)
    if method == "svd":
        return [output_rank]
    input_rank = max(vbmf_rank(group.reshape(-1, layer.inputs)) for group in weight)
    return [input_rank, output_rank]


def vbmf_rank(matrix: np.ndarray) -> int:
    """Return how many of a matrix's singular values stand out from its noise. That can be 0."""
    short_side, long_side = sorted(matrix.shape)
    wide = (matrix if len(matrix) == short_side else matrix.T).astype(np.float64)
    # These are the squared singular values, falling, scaled so that pure noise gives its variance.
    energies = np.maximum(np.linalg.eigvalsh(wide @ wide.T)[::-1], 0) / long_side
    if energies[0] == 0:
        return 0
    energies = np.maximum(energies, 1e-14 * energies[0])  # This keeps their logarithms finite.

    aspect = short_side / long_side
    min_tau = _MIN_TAU_IF_SQUARE * np.sqrt(aspect)
    threshold = (1 + min_tau) * (1 + aspect / min_tau)  # of an energy over the noise's variance

    # The variance is at most the mean energy. It has a lower bound too, since VBMF never keeps more
    # than `max_rank` components, so that all the later ones are noise.
    max_rank = int(np.ceil(short_side / (1 + aspect))) - 1
    min_variance = max(energies[max_rank] / threshold, energies[max_rank:].mean())
    max_variance = max(energies.mean(), min_variance)
    variances = np.geomspace(min_variance, max_variance, _VARIANCES_TRIED)

    x = energies / variances[:, None]  # (variances, components)
    is_signal = x > threshold
    excess = np.maximum(x, threshold) - (1 + aspect)
    tau = (excess + np.sqrt(excess**2 - 4 * aspect)) / 2
    signal_term = np.log1p(tau) + aspect * np.log1p(tau / aspect) - tau
    free_energy = (x - np.log(x) + np.where(is_signal, signal_term, 0)).sum(axis=1)
    return int(is_signal[free_energy.argmin()].sum())
