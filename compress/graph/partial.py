"""Run any part of a network on onnxruntime, and work out what to keep from one part to the next."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar

import numpy as np
import onnxruntime as ort

from ndspark.compress.graph.network import Network, Tensors
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.running import runtime

# The number of cores that the running task may use. Whatever starts a task sets it.
TASK_CORES = ContextVar("TASK_CORES", default=1)

# With more values in a row, as in a detector's photo, one run's tensors take gigabytes.
_LARGE_ROW_VALUES = 2**20

# These operators give sequences. Only tensors can be fed to a later part, so none is ever kept.
_SEQUENCE_PRODUCERS = {"SplitToSequence", "SequenceConstruct", "SequenceInsert", "SequenceErase"}


class PartialSession:
    """Computes the wanted tensors of a network from whichever of its tensors are available.

    The first call decides which nodes have to run, so every call must supply the same names.
    """

    def __init__(self, network: Network, wanted: Iterable[str]) -> None:
        self._network = network
        self._wanted = list(dict.fromkeys(wanted))
        self._session: ort.InferenceSession | None = None

    def __call__(self, available: Mapping[str, np.ndarray]) -> Tensors:
        results = {name: available[name] for name in self._wanted if name in available}
        missing = [name for name in self._wanted if name not in available]
        if not missing:
            return results
        if self._session is None:
            model = self._network.extract(available, missing)
            row_sizes = [math.prod(np.shape(array)[1:]) for array in available.values()]
            has_arena = max(row_sizes, default=0) <= _LARGE_ROW_VALUES
            self._session = runtime.low_memory_session(
                model, threads=TASK_CORES.get(), has_arena=has_arena
            )
        feeds = {port.name: available[port.name] for port in self._session.get_inputs()}
        results.update(zip(missing, binding.run(self._session, feeds, missing), strict=True))
        return results


def tensors_to_keep(
    network: Network, settled: Sequence[Sequence[str]], wanted: Sequence[Sequence[str]]
) -> list[list[str]]:
    """Plan a run through a network in steps. Return what to keep after each, to avoid recomputing.

    At step `i`, the tensors `settled[i]` and all that they depend on get their final values. The
    step then computes `wanted[i]` from what is kept. Those are not kept for that reason alone,
    because the layers that compute them may still be changed.
    """
    final = {port.name for port in network.input_ports}
    kept_by_step = []
    for step, names in enumerate(settled):
        for node in network.nodes_between(final, names):
            if node.op_type not in _SEQUENCE_PRODUCERS:
                final.update(name for name in node.output if name in network.activations)
        still_needed = [name for later in (*settled[step + 1 :], *wanted[step:]) for name in later]
        read = [name for node in network.nodes_between(final, still_needed) for name in node.reads]
        kept_by_step.append([name for name in dict.fromkeys(still_needed + read) if name in final])
    return kept_by_step
