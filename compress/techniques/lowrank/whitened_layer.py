"""Take a layer's weight into coordinates where squared error is loss, and bring factors back."""

from dataclasses import dataclass

import numpy as np

from ndspark.compress.analysis.influence import Influence
from ndspark.compress.analysis.moments import Moments
from ndspark.compress.graph.footprint import SizedFactor
from ndspark.compress.graph.layers import Layer
from ndspark.compress.techniques.lowrank.decomposition import WhitenedFactors
from ndspark.compress.techniques.lowrank.factorisations import factor_shapes
from ndspark.compress.techniques.lowrank.filters import structure_of
from ndspark.compress.techniques.lowrank.objective import FactorObjective
from ndspark.compress.techniques.lowrank.whitening import PatchWhitening

_MIN_UNSEEN_SHARE = 0.02  # of future look-ups, which go to rows of a table that the sample missed


@dataclass(frozen=True)
class FactorWeights:
    """The weights of the layers that replace a factorised layer."""

    weights: list[np.ndarray]  # each (groups, outputs, taps, inputs), in running order
    bias_shift: np.ndarray | None  # (groups, outputs): what to add to the layer's bias


class WhitenedLayer:
    """A layer's weight, whitened once for all its methods and ranks.

    The target is the weight that best makes up for changes to earlier layers. Its inputs are
    whitened by `moments`, its outputs are weighted by `influence`, and it is scaled to a norm of 1.
    Either may be None. Two kinds of layer are treated specially:

    - An embedding table's inputs are one-hot, so whitening scales each of its rows by the root of
      that row's frequency.
    - A wide layer's moments are those of its outputs. It is taken to be followed by an identity
      matrix, which is factorised in its place. The first factor then absorbs the layer's weight.

    Attributes:
        objective: The whitened weight, for a `Decomposer`.
    """

    def __init__(
        self, layer: Layer, weight: np.ndarray, moments: Moments | None, influence: Influence | None
    ) -> None:
        self.layer = layer
        self._moments = moments
        self._influence = influence
        self._weight = weight.reshape(layer.groups, layer.outputs, -1)  # the one that is factorised
        self._wide_weight = None
        self._table_scales = None

        patch_shape = [*layer.kernel, layer.inputs]
        target = self._weight
        covariance = None
        if moments and layer.kind == "table":
            self._table_scales = np.sqrt(_row_frequencies(moments)).astype(np.float32)[:, None]
            target = target * self._table_scales
        elif moments:
            if layer.is_wide:
                self._wide_weight = self._weight
                identity = np.eye(layer.outputs, dtype=np.float32)
                self._weight = np.tile(identity, (layer.groups, 1, 1))
                patch_shape = [layer.outputs]
            target, covariance = moments.refit_weight(self._weight, bool(layer.bias))

        self._whitening = PatchWhitening(layer.groups, patch_shape, covariance)
        target = self._whitening.whiten(target)
        if influence:
            target = influence.to_loss_basis(target)
        self._norm = np.float32(_one_if_zero(np.linalg.norm(target)))
        self.objective = FactorObjective(target / self._norm, self._whitening.remaining_covariance)

    @property
    def whole_loss(self) -> float:
        """The loss that is expected of an error of 1, or just 1 if the influence is unknown."""
        if not self._influence:
            return 1.0
        energy = float(self._norm) ** 2 * self.objective.energy
        return energy * self._influence.scale * self._influence.pooling_gain

    def to_weights(self, fitted: WhitenedFactors) -> FactorWeights:
        """Turn factors of the whitened weight into weights that apply to the layer's inputs."""
        layer = self.layer
        shapes = factor_shapes(layer, fitted.factorisation)
        factors = self._unwhiten(_balance_inner_channels(fitted), shapes)
        bias_shift = None
        if self._moments and layer.bias:
            product = _multiply_out(fitted.factorisation.method, factors)
            bias_shift = self._moments.bias_shift(self._weight - product)
        if self._wide_weight is not None:
            factors[0] = factors[0] @ self._wide_weight
        weights = [
            factor.reshape(layer.groups, shape.outputs, -1, shape.inputs) * np.float32(scale)
            for factor, shape, scale in zip(factors, shapes, _evening_scales(factors), strict=True)
        ]
        return FactorWeights(weights, bias_shift)

    def _unwhiten(self, factors: list[np.ndarray], shapes: list[SizedFactor]) -> list[np.ndarray]:
        """Undo each change of coordinates on the factor that has the axis which was changed."""
        whitening = self._whitening
        first_axes = [whitening.channel_axis]
        if self._wide_weight is None:
            first_axes = [*shapes[0].axes, whitening.channel_axis]
        first = whitening.unwhiten(factors[0], first_axes)
        if self._table_scales is not None:
            first = first / self._table_scales

        *middle, last = (
            whitening.unwhiten(factor, shape.axes, shape.inputs)
            for factor, shape in zip(factors[1:], shapes[1:], strict=True)
        )
        by_output = last.reshape(self.layer.groups, self.layer.outputs, -1) * self._norm
        if self._influence:
            by_output = self._influence.from_loss_basis(by_output)
        return [first, *middle, by_output.reshape(last.shape)]


def _row_frequencies(moments: Moments) -> np.ndarray:
    """Return how often each row of a table is looked up, with some share for the unseen rows.

    By the Good-Turing estimate, unseen rows will get about as many look-ups as did the rows that
    were seen once. That share is spread over all the rows.
    """
    seen_once = np.count_nonzero(np.round(moments.mean * moments.count) == 1)
    unseen_share = max(seen_once / moments.count, _MIN_UNSEEN_SHARE)
    return moments.mean + unseen_share / moments.mean.size


def _multiply_out(method: str, factors: list[np.ndarray]) -> np.ndarray:
    """Return the one weight, `(groups, outputs, patch)`, that the factors are equivalent to."""
    if method == "svd":
        return factors[1] @ factors[0]
    filters = structure_of(method).filters(factors[0], factors[1])
    return factors[2] @ filters if len(factors) == 3 else filters


def _balance_inner_channels(fitted: WhitenedFactors) -> list[np.ndarray]:
    """Rescale each channel between two factors, so that it is written and read with equal norms.

    The product stays the same, and the channels get more similar ranges, which suits int8.
    """
    factors = list(fitted.factors)
    if fitted.factorisation.method == "cp":
        # A channel passes straight through the depthwise kernel. So give each kernel a norm of 1,
        # and balance the two factors around it.
        kernel_norms = _channel_norms(factors[1], axis=1)
        factors[1] = factors[1] / kernel_norms[..., None]
        factors[2] = factors[2] * kernel_norms[:, None]
        pairs = [(0, 2)]
    else:
        pairs = [(index, index + 1) for index in range(len(factors) - 1)]
    for writer, reader in pairs:
        writing_norms = _channel_norms(factors[writer], axis=1)
        reading_norms = _channel_norms(factors[reader], axis=-1)
        scales = np.sqrt(reading_norms / writing_norms)
        factors[writer] = _scale_channels(factors[writer], scales, axis=1)
        factors[reader] = _scale_channels(factors[reader], 1 / scales, axis=-1)
    return factors


def _channel_norms(factor: np.ndarray, axis: int) -> np.ndarray:
    """Return `(groups, channels)`: the norm of each slice along `axis`, which is never zero."""
    summed = tuple(other for other in range(1, factor.ndim) if other != axis % factor.ndim)
    return np.sqrt((factor**2).sum(axis=summed)) + np.float32(1e-12)


def _scale_channels(factor: np.ndarray, scales: np.ndarray, axis: int) -> np.ndarray:
    """Multiply a factor by `(groups, channels)`, where the channels lie along `axis`."""
    channels_last = np.moveaxis(factor, (0, axis), (-2, -1))
    return np.moveaxis(channels_last * scales, (-2, -1), (0, axis))


def _evening_scales(factors: list[np.ndarray]) -> np.ndarray:
    """Return scales, with a product of 1, that give all the factors the same root mean square.

    Otherwise one factor could be too large for float16, and another too small.
    """
    sizes = np.array([_one_if_zero(np.sqrt(np.mean(factor**2))) for factor in factors])
    return np.exp(np.log(sizes).mean()) / sizes


def _one_if_zero(divisor: np.floating) -> np.floating | int:
    return 1 if divisor == 0 else divisor
