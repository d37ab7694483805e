"""The reference: the user's own model, untouched. Every result is measured against it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndspark.compress.execution.broadcast import Broadcast
from ndspark.compress.graph.network import Tensors
from ndspark.compress.graph.partial import TASK_CORES
from ndspark.ml.feeding.feeder import Batch
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.model.linked import LinkedModel
from ndspark.ml.graph.running import runtime


@dataclass(frozen=True)
class Reference:
    """The user's model, with its size."""

    model: LinkedModel
    parameters: int
    bytes: int
    converted_because: str | None = None  # Why onnxruntime cannot run the user's file as it is.


def run_batches(
    session: Any, outputs: Sequence[str], batches: Sequence[Batch]
) -> Iterator[Tensors]:
    """Yield these outputs of a model for each batch, with the batch's axis first."""
    for batch in batches:
        values = binding.run(session, batch.feeds, outputs)
        yield {
            name: _with_batch_axis(value, batch)
            for name, value in zip(outputs, values, strict=True)
        }


def lazy_runner(
    model: Broadcast[LinkedModel], outputs: Sequence[str]
) -> Callable[[Sequence[Batch]], list[Tensors]]:
    """Return a function that runs a model in a task. It opens a session only if it is called."""

    @functools.cache
    def session() -> Any:
        return runtime.low_memory_session(model.open().model, threads=TASK_CORES.get())

    return lambda batches: list(run_batches(session(), outputs, batches))


def _with_batch_axis(output: Any, batch: Batch) -> Any:
    """Give back the axis that a final `squeeze()` takes from a batch of one row."""
    if not isinstance(output, np.ndarray):  # scikit-learn's exports give a list of mappings.
        return output
    was_squeezed = len(batch.mask) == 1 and output.ndim < 2 and output.shape != (1,)
    return output[None] if was_squeezed else output
