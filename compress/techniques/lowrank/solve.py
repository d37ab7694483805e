"""Factorise one layer against its statistics. Arrays in, arrays out: no graphs, no Spark."""

import functools
from dataclasses import dataclass

import numpy as np

from ndspark.compress.analysis.influence import Influence
from ndspark.compress.analysis.moments import Moments
from ndspark.compress.graph.layers import Layer
from ndspark.compress.techniques.lowrank import descent, forms
from ndspark.compress.techniques.lowrank.forms import Choice
from ndspark.compress.techniques.lowrank.whiten import Whitening

_RIDGE = 3e-4
_STEP_MACS = 4e8  # a step that costs more than this is taken fewer times


@dataclass(frozen=True)
class Solution:
    weights: list[np.ndarray]  # each (groups, outputs, taps, inputs), in running order
    shift: np.ndarray | None  # (groups, outputs), to add to the bias


@dataclass(frozen=True)
class Fit:
    """Whitened factors, and the share of the layer's weighted output that they miss."""

    choice: Choice
    factors: list[np.ndarray]
    error: float


def _spectrum(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return eigenvalues and eigenvectors, the largest first."""
    values, vectors = np.linalg.eigh(gram)
    return np.maximum(values[:, ::-1], 0), np.ascontiguousarray(vectors[:, :, ::-1])


def _tails(energies: np.ndarray) -> np.ndarray:
    """Return the share of the energy that lies beyond each rank, from 0."""
    beyond = np.append(np.cumsum(energies.sum(axis=0, dtype=np.float64)[::-1])[::-1], 0)
    return beyond / max(beyond[0], 1e-30)


class Problem:
    """One layer, whitened once for all its methods and ranks. With no moments, weights alone."""

    def __init__(
        self, layer: Layer, weight: np.ndarray, moments: Moments | None, influence: Influence | None
    ) -> None:
        self.layer, self._moments, self._influence = layer, moments, influence
        self._weight = target = weight.reshape(layer.groups, layer.outputs, -1)
        self._projection, self._scales, covariance = None, None, None
        sizes = [*layer.kernel, layer.inputs]
        if moments and layer.kind == "table":
            self._scales = np.sqrt(_smoothed(moments)).astype(np.float32)[:, None]
            target = target * self._scales
        elif moments:
            if layer.is_wide:  # the layer is followed by an identity, and that is factorised
                identity = np.tile(np.eye(layer.outputs, dtype=np.float32), (layer.groups, 1, 1))
                self._projection, self._weight, sizes = target, identity, [layer.outputs]
            target, covariance = moments.refit_weight(self._weight, bool(layer.bias))
        self._whitening = Whitening(layer, sizes, covariance)
        target = self._whitening.apply(target)
        target = influence.to_loss_basis(target) if influence else target
        self._norm = np.float32(np.linalg.norm(target) or 1)
        self._objective = descent.Objective(target / self._norm, self._whitening.rest)
        self._input_spectra: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    @property
    def loss(self) -> float:
        """What missing the whole layer is expected to cost, if its influence is known."""
        if not self._influence:
            return 1.0
        energy = float(self._norm) ** 2 * self._objective.energy
        return energy * self._influence.scale * self._influence.pooling_gain

    @functools.cached_property
    def _outputs(self) -> tuple[np.ndarray, np.ndarray]:
        """The energies and directions of the layer's outputs: the exact answer for `svd`."""
        target, weighted = self._objective.target, self._objective.weighted
        if self._objective.covariance is None and target.shape[1] > target.shape[2]:
            values, vectors = _spectrum(target.mT @ target)
            return values, target @ vectors / np.sqrt(values + 1e-9)[:, None]
        return _spectrum(weighted @ target.mT)

    def _inputs(self, method: str) -> tuple[np.ndarray, np.ndarray]:
        """The same for the part of a patch that the first factor reads."""
        inner = self.layer.inputs * (self.layer.kernel[-1] if method == "spatial" else 1)
        if inner not in self._input_spectra:
            unfolded = self._objective.target.reshape(self.layer.groups, -1, inner)
            self._input_spectra[inner] = _spectrum(unfolded.mT @ unfolded)
        return self._input_spectra[inner]

    @functools.cached_property
    def _terms(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """The layer as a sum of orthogonal rank-one terms, the largest first: a start for `cp`."""
        layer, basis = self.layer, self._outputs[1]
        filters = basis.mT @ self._objective.target
        filters = filters.reshape(layer.groups, -1, layer.taps, layer.inputs)
        taps, values, channels = np.linalg.svd(filters, full_matrices=False)
        each, values = values.shape[2], values.reshape(layer.groups, -1)
        order = np.argsort(-values, axis=1, kind="stable")
        group = np.arange(layer.groups)[:, None]
        first = channels.reshape(layer.groups, -1, layer.inputs)[group, order]
        middle = taps.mT.reshape(layer.groups, -1, layer.taps)[group, order]
        last = basis.mT[group, order // each] * values[group, order][..., None]
        return values[group, order] ** 2, [first, middle, last]

    def estimates(self, method: str) -> list[np.ndarray]:
        """For each of a method's ranks, roughly the error that it causes, indexed by its value."""
        if method == "cp":  # more terms than this are slow to fit, and other methods do as well
            limit = 2 * max(self.layer.inputs, self.layer.outputs)
            return [_tails(self._terms[0])[: limit + 1]]
        outputs = [_tails(self._outputs[0])] if method in ("svd", "tucker2") else []
        return outputs if method == "svd" else [_tails(self._inputs(method)[0]), *outputs]

    def fit(self, choice: Choice, steps: int) -> Fit:
        """A rank is lowered to what the layer has, which may be less once it is pruned."""
        target, method = self._objective.target, choice.method
        tails = zip(choice.ranks, self.estimates(method), strict=True)
        choice = Choice(method, ranks := tuple(min(rank, len(tail) - 1) for rank, tail in tails))
        if method == "svd":
            energies, basis = self._outputs
            last = basis[:, :, : ranks[0]]
            return Fit(choice, [last.mT @ target, last], float(_tails(energies)[ranks[0]]))
        product: descent.Product
        if method == "cp":
            first, middle, last = (factor[:, : ranks[0]] for factor in self._terms[1])
            product, start = descent.Separable(), [first, middle, last.mT]
        else:
            first = self._inputs(method)[1][:, :, : ranks[0]].mT
            mixing = [self._outputs[1][:, :, : ranks[1]]] if method == "tucker2" else []
            filters = mixing[0].mT @ target if mixing else target
            middle = filters.reshape(len(target), -1, first.shape[2]) @ first.mT
            product = descent.Chain()
            start = [first, middle.reshape(*filters.shape[:2], -1, ranks[0]), *mixing]
        cost = target.size * target.shape[2]
        steps = int(steps * min(1.0, (_STEP_MACS / cost) ** 0.4))
        ridge = _RIDGE if method == "cp" else 0.0
        return Fit(choice, *descent.descend(self._objective, product, start, steps, ridge))

    def solution(self, fit: Fit) -> Solution:
        """Return a fit in the layer's own coordinates."""
        layer, chain = self.layer, forms.factors(self.layer, fit.choice)
        channels, factors = len(self._whitening.sizes) - 1, _balanced(fit)
        for index, form in enumerate(chain):
            if index == 0:
                axes = [*form.axes, channels] if self._projection is None else [0]
                factors[0] = self._whitening.undo(factors[0], axes)
            elif form.axes:
                factors[index] = self._whitening.undo(factors[index], [*form.axes], form.inputs)
        last = factors[-1].reshape(layer.groups, layer.outputs, -1) * self._norm
        last = self._influence.from_loss_basis(last) if self._influence else last
        factors[-1] = last.reshape(factors[-1].shape)
        if self._scales is not None:
            factors[0] = factors[0] / self._scales
        shift = None
        if self._moments and layer.bias:
            shift = self._moments.bias_shift(self._weight - _product(fit.choice, factors))
        if self._projection is not None:
            factors[0] = factors[0] @ self._projection
        sizes = np.array([np.sqrt(np.mean(factor**2)) or 1 for factor in factors])
        even = np.exp(np.log(sizes).mean()) / sizes  # so that none leaves the range of float16
        weights = [
            factor.reshape(layer.groups, form.outputs, -1, form.inputs) * np.float32(scale)
            for factor, form, scale in zip(factors, chain, even, strict=True)
        ]
        return Solution(weights, shift)


def _smoothed(moments: Moments) -> np.ndarray:
    """Return the frequencies of a table's rows, with Good and Turing's share for unseen rows."""
    once = np.count_nonzero(np.round(moments.mean * moments.count) == 1) / moments.count
    return moments.mean + max(once, 0.02) / moments.mean.size


def _product(choice: Choice, factors: list[np.ndarray]) -> np.ndarray:
    if choice.method == "svd":
        return factors[1] @ factors[0]
    product = descent.Separable() if choice.method == "cp" else descent.Chain()
    filters = product.filters(*factors[:2])
    return factors[2] @ filters if factors[2:] else filters


def _balanced(fit: Fit) -> list[np.ndarray]:
    """Rescale each inner channel so that both its sides have one norm, which suits int8."""
    factors = list(fit.factors)

    def norms(array: np.ndarray, axis: int) -> np.ndarray:
        others = tuple(other for other in range(1, array.ndim) if other != axis % array.ndim)
        return np.sqrt((array**2).sum(axis=others)) + np.float32(1e-12)

    def scaled(array: np.ndarray, axis: int, scale: np.ndarray) -> np.ndarray:
        return np.moveaxis(np.moveaxis(array, (0, axis), (-2, -1)) * scale, (-2, -1), (0, axis))

    if fit.choice.method == "cp":
        size = norms(factors[1], 1)
        factors[1], factors[2] = factors[1] / size[..., None], factors[2] * size[:, None]
    pairs = [(0, 2)] if fit.choice.method == "cp" else [(0, 1), (1, 2)][: len(factors) - 1]
    for before, after in pairs:
        scale = np.sqrt(norms(factors[after], -1) / norms(factors[before], 1))
        factors[before] = scaled(factors[before], 1, scale)
        factors[after] = scaled(factors[after], -1, 1 / scale)
    return factors
