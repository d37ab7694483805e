"""Probe."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.graph.partial import PartialSession, tensors_to_keep
from ndspark.spark_ext.errors import UserError

Shape = tuple[int, ...]

# On inputs of more values than this, a network's tensors take gigabytes, so few are held at once.
_LARGE, _AT_ONCE = 2**19, 24


def probe_shapes(
    network: Network, feeds: Tensors, more: Iterable[Tensors] = ()
) -> list[dict[str, Shape]]:
    """Return the shape of every tensor on `feeds`, and on each of `more` that the model takes."""
    names = [name for node in network.nodes for name in node.output if name]
    step = _AT_ONCE if sum(array.size for array in feeds.values()) > _LARGE else len(names) + 1
    stops = [names[at : at + step] for at in range(0, len(names), step)]
    batches = dict(enumerate([feeds, *more]))
    held, stored = dict(batches), {n: tuple(t.shape) for n, t in network.constants.items()}
    found = {at: stored | {n: a.shape for n, a in batch.items()} for at, batch in batches.items()}
    for stop, kept in zip(stops, tensors_to_keep(network, stops, [()] * len(stops)), strict=True):
        part = PartialSession(network, [*stop, *kept])
        for at in list(found):
            shapes = found.pop(at)
            with suppress(*[UserError] * bool(at)):
                arrays = {n: a for n, a in part(held[at]).items() if isinstance(a, np.ndarray)}
                found[at] = shapes | {name: array.shape for name, array in arrays.items()}
                held[at] = batches[at] | {name: arrays[name] for name in kept if name in arrays}
                del arrays
    return list(found.values())


def shapes_by_tensor(probes: Sequence[Mapping[str, Shape]]) -> dict[str, tuple[Shape, ...]]:
    """Return each tensor's shapes in all the probes."""
    return {n: tuple(p[n] for p in probes) for n in probes[0] if all(n in p for p in probes)}
