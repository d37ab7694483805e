"""Run any part of a network on onnxruntime, and say what to keep between one part and the next."""

from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar

import numpy as np
import onnxruntime as ort

from ndspark.compress.graph.network import Network, Tensors
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.running import runtime

TASK_CORES = ContextVar("TASK_CORES", default=1)  # those of the task that is running

_MAKE_SEQUENCES = {"SplitToSequence", "SequenceConstruct", "SequenceInsert", "SequenceErase"}


class PartialSession:
    """Computes some of a network's tensors from others. Every call must offer the same names."""

    def __init__(self, network: Network, want: Iterable[str]) -> None:
        self._network, self._want = network, list(dict.fromkeys(want))
        self._session: ort.InferenceSession | None = None

    def __call__(self, have: Mapping[str, np.ndarray]) -> Tensors:
        found = {name: have[name] for name in self._want if name in have}
        if missing := [name for name in self._want if name not in have]:
            if self._session is None:
                model = self._network.extract(have, missing)
                self._session = runtime.low_memory_session(model, threads=TASK_CORES.get())
            feeds = {port.name: have[port.name] for port in self._session.get_inputs()}
            found.update(zip(missing, binding.run(self._session, feeds, missing), strict=True))
        return found


def tensors_to_keep(
    network: Network, reached: Sequence[Sequence[str]], wanted: Sequence[Sequence[str]]
) -> list[list[str]]:
    """Return what to keep after each stop of a walk, so that no later stop computes it again.

    At a stop, its `reached` tensors and all before them are final. Its `wanted` are then
    computed from what is kept, and may yet change.
    """
    known, found = {port.name for port in network.input_ports}, []
    for index, names in enumerate(reached):
        nodes = network.nodes_between(known, names)
        for node in (node for node in nodes if node.op_type not in _MAKE_SEQUENCES):
            known.update(name for name in node.output if name in network.activations)
        later = [name for stop in (*reached[index + 1 :], *wanted[index:]) for name in stop]
        read = (name for node in network.nodes_between(known, later) for name in node.reads)
        found.append([name for name in dict.fromkeys([*later, *read]) if name in known])
    return found
