"""Choose ranks from the weights alone, by empirical variational Bayes matrix factorisation.

The analytic solution is that of Nakajima, Sugiyama, Babacan and Tomioka (JMLR 14, 2013).
"""

import numpy as np

from compress import forms
from compress.forms import Choice
from compress.layers import Layer
from compress.network import Network
from compress.sensitivity import Ladder, candidates
from compress.solve import Problem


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


def vbmf_choice(layer: Layer, weight: np.ndarray) -> Choice | None:
    """Return Tucker-2 for a kernel and SVD for a matrix, or None if that would not shrink it."""
    outputs = max(vbmf_rank(group.reshape(layer.outputs, -1)) for group in weight)
    choice = Choice("svd", (outputs,))
    if "tucker2" in forms.methods(layer):
        inputs = max(vbmf_rank(group.reshape(-1, layer.inputs)) for group in weight)
        choice = Choice("tucker2", (inputs, outputs))
    shrinks = forms.parameters(layer, choice) < forms.parameters(layer, None)
    return choice if shrinks and min(choice.ranks) > 0 else None


def estimate(network: Network, layer: Layer) -> tuple[Ladder, Choice | None]:
    """Return the layer's options, with the share of its weight that each misses, and VBMF's."""
    weight = layer.read(network)
    problem = Problem(layer, weight, None, None)
    method = "tucker2" if "tucker2" in forms.methods(layer) else "svd"
    options = [[*choice, error] for choice, error in candidates(problem, method).items()]
    choice = vbmf_choice(layer, weight)
    if choice:
        tails = zip(problem.estimates(method), choice.ranks, strict=True)
        options.append([*choice, float(sum(tail[rank] for tail, rank in tails))])
    return {"measured": [], "options": options}, choice
