"""Weight each layer's outputs by their effect on the score, from back-propagated probes."""

from collections.abc import Iterable, Sequence

import numpy as np

from compress import patches
from compress.gradients import Backward
from compress.layers import Layer
from compress.network import Part
from compress.whiten import Metric
from compress.workspace import Workspace

_MAX_OUTPUTS = 4096  # wider layers weight their outputs equally
_DIRECTIONS = 512  # the eigenvectors that a metric keeps
_TASK_VALUES = 2**24  # the covariances that one task holds
_DAMPING = 0.05


def tasks(layers: Iterable[Layer]) -> list[list[Layer]]:
    """Group layers, since one backward pass serves all whose covariances fit in memory."""
    groups: list[list[Layer]] = []
    room = 0
    for layer in (layer for layer in layers if layer.outputs <= _MAX_OUTPUTS):
        size = layer.groups * layer.outputs**2
        if size > room:
            groups.append([])
            room = _TASK_VALUES
        groups[-1].append(layer)
        room -= size
    return groups


def measure(work: Workspace, layers: Sequence[Layer]) -> dict[str, Metric]:
    """Return a metric for each of the layers that a gradient reaches."""
    network = work.network.open()
    owners = {use.result: layer for layer in layers for use in layer.uses if not use.flipped}
    backward = Backward(network, owners, [term.tensor for term in work.terms])
    forward = Part(network, backward.needs)
    random = np.random.default_rng([work.seed, 1])
    sums: dict[str, np.ndarray] = {}
    counts = dict.fromkeys((layer.name for layer in layers), 0)
    for batch in work.batches(work.sizes.influence) if backward.wanted else ():
        values = forward(batch.feeds)
        probes = {term.tensor: term.probe(values, batch.mask, random) for term in work.terms}
        with np.errstate(all="ignore"):
            for name, slope in backward(values, probes):
                layer = owners[name]
                moved = patches.channels_last(layer, slope)
                real = patches.real_positions(moved.shape[:-1], batch.mask)
                rows = np.nan_to_num(moved[real], copy=False, posinf=0, neginf=0)
                rows = rows.reshape(len(rows), layer.groups, layer.outputs).swapaxes(0, 1)
                sums[layer.name] = sums.get(layer.name, 0) + rows.mT @ rows
                counts[layer.name] += rows.shape[1]
    found = {name: _metric(total, counts[name]) for name, total in sums.items()}
    return {name: metric for name, metric in found.items() if metric}


def _metric(total: np.ndarray, count: int) -> Metric | None:
    width = total.shape[1]
    typical = np.einsum("gii->g", total)[:, None] / width
    if not (np.isfinite(total).all() and typical.all()):
        return None
    values, vectors = np.linalg.eigh(total / typical[..., None])
    values = np.maximum(values, 0) + np.float32(_DAMPING + 0.5 * width / count)
    rest = max(width - _DIRECTIONS, 0)
    floor = values[:, : max(rest, 1)].mean(axis=1, keepdims=True)
    return Metric(np.ascontiguousarray(vectors[:, :, rest:]), values[:, rest:], floor)
