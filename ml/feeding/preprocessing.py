"""Run the graph that a user gives as `pre`, whose outputs feed the model."""

import functools
from collections.abc import Mapping, Sequence

import onnx
import onnxruntime as ort

from ndspark.ml.feeding import gathering
from ndspark.ml.feeding.batching import Batcher
from ndspark.ml.feeding.cells import check_finite
from ndspark.ml.feeding.independence import RoundingBehaviour
from ndspark.ml.feeding.running import BatchRunner
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.running import axes, runtime
from ndspark.ml.graph.running.rows import InputAxes, Rows


@functools.lru_cache(maxsize=4)
def _open_session(graph: bytes) -> ort.InferenceSession:
    """Open a graph once in each process. A session cannot be pickled, so no object keeps one."""
    return runtime.make_session(graph, threads=1)


class PreprocessingGraph:
    """A graph that runs before the model.

    It has batches of its own, since rows that differ in shape may be alike after it has run.
    `matches` pairs its outputs with the model inputs that they feed, and `columns` has the column
    for each of its inputs.
    """

    def __init__(
        self, pre: onnx.ModelProto, matches: Sequence[tuple[str, str]], columns: Mapping[str, str]
    ) -> None:
        self.serialized = pre.SerializeToString()
        self._matches = matches
        _open_session(self.serialized)  # This refuses a graph that cannot run, before a job starts.
        layout, outputs, retrial = axes.analyse_model(pre)
        used_outputs = {name: outputs[name] for name, _ in matches}
        self.batcher = Batcher(
            InputAxes(binding.model_inputs(pre), layout), columns, tiny_model=True
        )
        self.ports = self.batcher.ports
        self.runner = BatchRunner(
            self.ports,
            used_outputs,
            RoundingBehaviour.of(pre),
            retrial,
            description="the preprocessing graph",
        )

    def run(self, cells: Mapping[str, Rows], *, finite: bool) -> dict[str, Rows]:
        """Return the cells of each model input that it feeds. `finite` refuses NaN and infinity."""
        batches = self.batcher.batches(cells, self.runner.effective_batch_size)
        batches, results = self.runner.run(_open_session(self.serialized), batches)
        model_cells = {}
        for output_name, input_name in self._matches:
            rows = gathering.gather(batches, self.runner.outputs[output_name], results)
            if finite:
                check_finite(rows, f"the preprocessing graph's output {output_name!r}")
            model_cells[input_name] = rows
        return model_cells
