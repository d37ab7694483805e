"""Choose ranks from the weights alone, by empirical variational Bayes matrix factorisation.

The analytic solution is that of Nakajima, Sugiyama, Babacan and Tomioka (JMLR 14, 2013).
"""

import numpy as np

from ndspark.compress.graph.layers import Layer
from ndspark.compress.techniques.lowrank import forms
from ndspark.compress.techniques.lowrank.forms import Choice
from ndspark.compress.techniques.lowrank.ladder import candidates
from ndspark.compress.techniques.lowrank.solve import Problem

_MOST_MISSED = 0.05


def vbmf_rank(matrix: np.ndarray) -> int:
    """Return how many singular values stand out from the noise. It can be 0."""
    short, long = sorted(matrix.shape)
    wide = (matrix if len(matrix) == short else matrix.T).astype(np.float64)
    squares = np.maximum(np.linalg.eigvalsh(wide @ wide.T)[::-1], 0) / long
    if not squares[0]:
        return 0
    squares, ratio = np.maximum(squares, 1e-14 * squares[0]), short / long
    least = 2.5129 * np.sqrt(ratio)
    threshold = (1 + least) * (1 + ratio / least)
    most = int(np.ceil(short / (1 + ratio))) - 1  # no more components than this can be kept
    lowest = max(squares[most] / threshold, squares[most:].mean())
    noises = np.geomspace(lowest, max(squares.mean(), lowest), 512)
    x = squares / noises[:, None]
    kept = x > threshold
    gap = np.maximum(x, threshold) - (1 + ratio)
    tau = (gap + np.sqrt(gap**2 - 4 * ratio)) / 2
    gain = np.log1p(tau) + ratio * np.log1p(tau / ratio) - tau
    free_energy = (x - np.log(x) + kept * gain).sum(axis=1)
    return int(kept[free_energy.argmin()].sum())


def vbmf_ranks(layer: Layer, weight: np.ndarray, method: str) -> tuple[int, ...]:
    """Return a rank for the inputs, if the method has one, and a rank for the outputs."""
    shapes = [(-1, layer.inputs)] * (method == "tucker2") + [(layer.outputs, -1)]
    return tuple(max(vbmf_rank(group.reshape(shape)) for group in weight) for shape in shapes)


def estimate(layer: Layer, weight: np.ndarray) -> tuple[dict[Choice, float], Choice | None]:
    """Return the layer's options, with the share of its weight that each misses, and VBMF's.

    VBMF takes the bulk of a trained weight for noise, which a network cannot always spare. So each
    rank is raised until it keeps most of the weight. None means that it then saves nothing.
    """
    problem = Problem(layer, weight, None, None)
    method = "tucker2" if "tucker2" in forms.methods(layer) else "svd"
    options = candidates(problem, method)
    tails = problem.estimates(method)
    found = zip(vbmf_ranks(layer, weight, method), tails, strict=True)
    ranks = tuple(max(rank, int(np.argmax(tail <= _MOST_MISSED)), 1) for rank, tail in found)
    choice = Choice(method, ranks)
    if forms.parameters(layer, choice) >= layer.weight_size:
        return options, None
    options[choice] = float(sum(t[rank] for t, rank in zip(tails, ranks, strict=True)))
    return options, choice
