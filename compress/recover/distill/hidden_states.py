"""Choose the hidden states of the teacher that a student is trained to match.

Matching them guides the student's inner layers more directly than the outputs alone do. They are a
few residual sums, and the feature map or the tokens that the model pools at its end. The latter say
where in a row the teacher found its answer, so one pass of the teacher teaches much more.

Whole hidden states would be too large to store, so each is projected onto its leading principal
components, after its channels have been weighted by how much they matter to the score.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ndspark.compress.analysis.influence import Influence
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import SHAPE_OPERATORS, Network, NetworkNode
from ndspark.compress.graph.partial import PartialSession
from ndspark.compress.graph.probing import Shape
from ndspark.compress.recover.distill.targets import HiddenState, sample_vectors

_POOLINGS = ("AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum")

_MAX_RESIDUAL_SUMS = 4

# A residual sum, and what is pooled, are projected onto so many principal components.
_SUM_DIRECTIONS, _POOLED_DIRECTIONS = 32, 128

# The principal components are estimated from so many rows, and so many positions of each row.
_SAMPLED_ROWS = 256
_SAMPLED_POSITIONS = 32


class ChosenTensor(NamedTuple):
    """A tensor to match, before its projection is known."""

    name: str
    channel_axis: int
    influence: Influence | None  # of a layer whose outputs have the tensor's channels
    is_pooled: bool = False


def choose_hidden_states(
    network: Network,
    scored: Sequence[str],
    shapes: Mapping[str, Shape],
    influences: Mapping[str, Influence],
) -> list[ChosenTensor]:
    """Choose a few residual sums, and the input of the last pooling."""
    chosen = [
        ChosenTensor(_sum_of(layer), 1 if layer.kind == "conv" else -1, influences.get(layer.name))
        for layer in _residual_layers(network, scored)
    ]
    if pooled := _pooled_tensor(network, scored, shapes):
        layers = _layers_behind(network, [pooled[0]])
        if layers:
            chosen.append(ChosenTensor(*pooled, influences.get(layers[-1].name), is_pooled=True))
    return chosen


def _pooled_tensor(
    network: Network, scored: Sequence[str], shapes: Mapping[str, Shape]
) -> tuple[str, int] | None:
    """Find the tensor whose mean or sum over positions alone gives the scored tensors.

    Return it and its channel axis. A pooling inside a block does not count, since the scored
    tensors depend on that block's positions by another path too.
    """
    for node in reversed(network.nodes_between((), scored)):
        axis = _unpooled_axis(node, shapes)
        # A sum with no layer before it counts the tokens of a mask.
        if axis is None or not (pooled_layers := _layers_behind(network, node.input[:1])):
            continue
        other_layers = _layers_behind(network, scored, stop=node.output[0])
        is_only_path = {one.name for one in pooled_layers}.isdisjoint(
            one.name for one in other_layers
        )
        return (node.input[0], axis) if is_only_path else None
    return None


def _layers_behind(network: Network, names: Sequence[str], stop: str = "") -> list[Layer]:
    """Return the layers on whose values these tensors depend, other than through `stop`."""
    sizes = [node.output[0] for node in network.nodes if node.op_type in SHAPE_OPERATORS]
    computed = {node.output[0] for node in network.nodes_between({stop, *sizes}, names)}
    return [layer for layer in find_layers(network) if layer.uses[0].result in computed]


def _unpooled_axis(node: NetworkNode, shapes: Mapping[str, Shape]) -> int | None:
    """If a node leaves one vector of each row's many, return their axis in its input."""
    if node.op_type not in _POOLINGS:
        return None
    source, result = shapes.get(node.input[0], ()), shapes.get(node.output[0], ())
    if len(source) < 3 or not result or result[0] != source[0]:
        return None
    width = math.prod(result[1:])
    if width == 1 or math.prod(source[1:]) == width:
        return None
    # Where both would fit, a map has its channels first, and tokens have theirs last.
    axes = (-1, 1) if len(source) == 3 else (1, -1)
    return next((axis for axis in axes if source[axis] == width), None)


def _residual_layers(network: Network, scored: Sequence[str]) -> list[Layer]:
    """Return a few layers that end in a residual sum, evenly spaced backwards from the last one.

    The sum, which is the layer's `refit_target`, is the hidden state to match.
    """
    leads_to_score = {node.output[0] for node in network.nodes_between((), scored)}
    layer_by_sum = {}
    for layer in find_layers(network):
        target = layer.refit_target
        if target is None or target not in leads_to_score or layer.groups != 1:
            continue
        node = network.producers[target]
        if node.op_type == "Add" and all(name in network.activations for name in node.input):
            layer_by_sum[target] = layer
    last_first = list(reversed(layer_by_sum.values()))
    spacing = max(len(last_first) // _MAX_RESIDUAL_SUMS, 1)
    return last_first[::spacing][:_MAX_RESIDUAL_SUMS]


def measure_hidden_states(
    workspace: Workspace, chosen: Sequence[ChosenTensor]
) -> list[HiddenState]:
    """Run the teacher on some rows, and find a projection for each of these tensors."""
    session = PartialSession(workspace.network.open(), [one.name for one in chosen])
    samples: list[list[np.ndarray]] = [[] for _ in chosen]
    for batch in workspace.rows.batches(min(_SAMPLED_ROWS, workspace.row_counts.influence)):
        tensors = session(batch.feeds)
        for one, its_samples in zip(chosen, samples, strict=True):
            tensor = np.moveaxis(tensors[one.name], one.channel_axis, -1)
            its_samples.append(sample_vectors(tensor, batch.mask, _SAMPLED_POSITIONS)[1])
    states = [
        _fit_projection(one, np.concatenate(its_samples, dtype=float))
        for one, its_samples in zip(chosen, samples, strict=True)
    ]
    return [state for state in states if state is not None]


def _fit_projection(chosen: ChosenTensor, vectors: np.ndarray) -> HiddenState | None:
    """Find the directions of `(positions, channels)` whose variance affects the score most.

    Return None if the vectors do not vary at all.
    """
    channels = vectors.shape[1]
    weighting, influence = np.eye(channels), chosen.influence
    if influence is not None and influence.diagonal.shape == (1, channels):
        # After this change of basis, the squared length of an error is what it adds to the score.
        # `to_loss_basis` works with a first axis for a convolution's groups. There is one here.
        weighting = influence.to_loss_basis(weighting[None])[0].T
    mean = vectors.mean(axis=0)
    weighted = (vectors - mean) @ weighting
    variances, components = np.linalg.eigh(weighted.T @ weighted / len(vectors))  # ascending
    count = _POOLED_DIRECTIONS if chosen.is_pooled else _SUM_DIRECTIONS
    mean_variance = variances[-count:].mean()
    if not mean_variance > 0:
        return None
    # The projections get a mean variance of 1, so that all the hidden states count alike.
    directions = weighting @ components[:, -count:] / mean_variance**0.5
    return HiddenState(
        chosen.name,
        chosen.channel_axis,
        mean.astype(np.float32),
        directions.astype(np.float32),
        chosen.is_pooled,
    )


def _sum_of(layer: Layer) -> str:
    """Name the residual sum that a layer ends in."""
    assert layer.refit_target is not None
    return layer.refit_target
