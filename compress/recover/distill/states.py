"""Choose the original's inner states that are matched, and the directions to see each along."""

from collections.abc import Mapping, Sequence

import numpy as np

from ndspark.compress.analysis.influence import Influence
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network
from ndspark.compress.graph.partial import PartialSession
from ndspark.compress.recover.distill.targets import State, positions

_STATES, _DIRECTIONS = 4, 32
_ROWS, _POSITIONS = 256, 32


def ending_blocks(network: Network, scored: Sequence[str]) -> list[Layer]:
    """Return a few layers that end in a residual sum, spread back from the last."""
    found, seen = {}, {node.output[0] for node in network.nodes_between((), scored)}
    for layer in (x for x in find_layers(network) if x.refit_target in seen and x.groups == 1):
        node = network.producers[str(layer.refit_target)]
        if node.op_type == "Add" and all(name in network.activations for name in node.input):
            found[layer.refit_target] = layer
    return list(found.values())[:: -max(len(found) // _STATES, 1)][:_STATES]


def measure(
    workspace: Workspace, layers: Sequence[Layer], influences: Mapping[str, Influence]
) -> list[State]:
    """A state's directions are those whose variance does most to the score."""
    run = PartialSession(workspace.network.open(), [str(layer.refit_target) for layer in layers])
    axes = {layer: 1 if layer.kind == "conv" else -1 for layer in layers}
    seen: dict[Layer, list[np.ndarray]] = {layer: [] for layer in layers}
    for batch in workspace.rows.batches(min(_ROWS, workspace.row_counts.influence)):
        tensors = run(batch.feeds)
        for layer, axis in axes.items():
            tensor = np.moveaxis(tensors[str(layer.refit_target)], axis, -1)
            seen[layer].append(positions(tensor, batch.mask, _POSITIONS)[1])
    states = []
    for layer, parts in seen.items():
        rows, root = np.concatenate(parts, dtype=float), np.eye(parts[0].shape[1])
        if (influence := influences.get(layer.name)) and layer.outputs == len(root):
            root = influence.to_loss_basis(root[None])[0].T
        weighed = (rows - (mean := rows.mean(axis=0))) @ root
        variances, vectors = np.linalg.eigh(weighed.T @ weighed / len(rows))
        if (size := variances[-_DIRECTIONS:].mean()) > 0:
            directions = root @ vectors[:, -_DIRECTIONS:] / size**0.5
            arrays = (array.astype(np.float32) for array in (mean, directions))
            states.append(State(str(layer.refit_target), axes[layer], *arrays))
    return states
