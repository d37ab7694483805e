"""Choose the hidden states of the teacher that a student is trained to match.

Matching them guides the student's inner layers more directly than the outputs alone do. Whole
hidden states would be too large to store, so each is projected onto its leading principal
components, after its channels have been weighted by how much they matter to the score.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from ndspark.compress.analysis.influence import Influence
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network
from ndspark.compress.graph.partial import PartialSession
from ndspark.compress.recover.distill.targets import HiddenState, sample_vectors

_MAX_HIDDEN_STATES = 4
_MAX_DIRECTIONS = 32  # Each hidden state is projected onto this many principal components.

# The principal components are estimated from so many rows, and so many positions of each row.
_SAMPLED_ROWS = 256
_SAMPLED_POSITIONS = 32


def choose_residual_layers(network: Network, scored: Sequence[str]) -> list[Layer]:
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
    spacing = max(len(last_first) // _MAX_HIDDEN_STATES, 1)
    return last_first[::spacing][:_MAX_HIDDEN_STATES]


def measure_hidden_states(
    workspace: Workspace, layers: Sequence[Layer], influences: Mapping[str, Influence]
) -> list[HiddenState]:
    """Run the teacher on some rows, and find a projection for each layer's residual sum."""
    session = PartialSession(workspace.network.open(), [_sum_of(layer) for layer in layers])
    samples: dict[Layer, list[np.ndarray]] = {layer: [] for layer in layers}
    for batch in workspace.rows.batches(min(_SAMPLED_ROWS, workspace.row_counts.influence)):
        tensors = session(batch.feeds)
        for layer in layers:
            tensor = np.moveaxis(tensors[_sum_of(layer)], _channel_axis(layer), -1)
            _, vectors = sample_vectors(tensor, batch.mask, _SAMPLED_POSITIONS)
            samples[layer].append(vectors)
    states = []
    for layer in layers:
        vectors = np.concatenate(samples[layer], dtype=float)
        if state := _fit_projection(layer, vectors, influences.get(layer.name)):
            states.append(state)
    return states


def _fit_projection(
    layer: Layer, vectors: np.ndarray, influence: Influence | None
) -> HiddenState | None:
    """Find the directions of `(positions, channels)` whose variance affects the score most.

    Return None if the vectors do not vary at all.
    """
    channels = vectors.shape[1]
    weighting = np.eye(channels)
    if influence is not None and layer.outputs == channels:
        # After this change of basis, the squared length of an error is what it adds to the score.
        # `to_loss_basis` works with a first axis for a convolution's groups. There is one here.
        weighting = influence.to_loss_basis(weighting[None])[0].T
    mean = vectors.mean(axis=0)
    weighted = (vectors - mean) @ weighting
    variances, components = np.linalg.eigh(weighted.T @ weighted / len(vectors))  # ascending
    mean_variance = variances[-_MAX_DIRECTIONS:].mean()
    if not mean_variance > 0:
        return None
    # The projections get a mean variance of 1, so that all the hidden states count alike.
    directions = weighting @ components[:, -_MAX_DIRECTIONS:] / mean_variance**0.5
    return HiddenState(
        _sum_of(layer), _channel_axis(layer), mean.astype(np.float32), directions.astype(np.float32)
    )


def _sum_of(layer: Layer) -> str:
    """Name the residual sum that a layer ends in."""
    assert layer.refit_target is not None
    return layer.refit_target


def _channel_axis(layer: Layer) -> int:
    return 1 if layer.kind == "conv" else -1
