"""Find the shape of every tensor of a network by running it. Such a run is called a probe.

Shape inference cannot do this, because many exports compute their sizes as they run.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.graph.partial import PartialSession, tensors_to_keep
from ndspark.spark_ext.errors import UserError

Shape = tuple[int, ...]

# On inputs of more values than this, all of a network's tensors together take gigabytes. They are
# then computed in steps of a few tensors each.
_LARGE_INPUT_VALUES = 2**19
_TENSORS_PER_STEP = 24


def probe_shapes(
    network: Network, feeds: Tensors, other_feeds: Iterable[Tensors] = ()
) -> list[dict[str, Shape]]:
    """Return the shape of every tensor on `feeds`, and on each of `other_feeds` that runs.

    Many exports take only some batch sizes, so only a failure on `feeds` itself is an error.
    """
    constant_shapes = {name: tuple(tensor.shape) for name, tensor in network.constants.items()}
    probes = [_ShapeProbe(batch, constant_shapes) for batch in (feeds, *other_feeds)]
    steps = _split_into_steps(network, feeds)
    no_extra_tensors = [()] * len(steps)  # A step keeps only the tensors that later steps read.
    kept_by_step = tensors_to_keep(network, steps, no_extra_tensors)
    for names, kept in zip(steps, kept_by_step, strict=True):
        session = PartialSession(network, [*names, *kept])
        probes[0].run_step(session, kept)
        for probe in probes[1:]:
            try:
                probe.run_step(session, kept)
            except UserError:
                probes.remove(probe)
    return [probe.shapes for probe in probes]


def shapes_by_tensor(
    shapes_by_probe: Sequence[Mapping[str, Shape]],
) -> dict[str, tuple[Shape, ...]]:
    """Return each tensor's shape in every probe, for the tensors that all probes have."""
    return {
        name: tuple(shapes[name] for shapes in shapes_by_probe)
        for name in shapes_by_probe[0]
        if all(name in shapes for shapes in shapes_by_probe)
    }


class _ShapeProbe:
    """The shapes found so far for one batch, and the tensors that later steps need."""

    def __init__(self, feeds: Tensors, constant_shapes: Mapping[str, Shape]) -> None:
        self._feeds = feeds
        self._kept: Tensors = {}
        self.shapes = {**constant_shapes, **{name: array.shape for name, array in feeds.items()}}

    def run_step(self, session: PartialSession, kept: Sequence[str]) -> None:
        results = session(self._feeds | self._kept)
        # ONNX's sequences come back as lists, which have no shape.
        arrays = {name: value for name, value in results.items() if isinstance(value, np.ndarray)}
        self.shapes.update({name: array.shape for name, array in arrays.items()})
        self._kept = {name: arrays[name] for name in kept if name in arrays}


def _split_into_steps(network: Network, feeds: Tensors) -> list[list[str]]:
    """Return the names of the tensors to compute in each step."""
    names = [name for node in network.nodes for name in node.output if name]
    is_large = sum(array.size for array in feeds.values()) > _LARGE_INPUT_VALUES
    step_size = _TENSORS_PER_STEP if is_large else max(len(names), 1)
    return [names[start : start + step_size] for start in range(0, len(names), step_size)]
