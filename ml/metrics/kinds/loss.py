"""The mean of a loss, which runs as a small graph of a prediction and a label."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from ndspark.ml import losses
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.feeding.independence import Arithmetic
from ndspark.ml.feeding.plan import RowPlan
from ndspark.ml.graph.model import binding, loading
from ndspark.ml.graph.model.binding import Port
from ndspark.ml.graph.running import axes, runtime
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.metrics.answered import Answered, stacked
from ndspark.ml.metrics.kinds.means import Cost, row_sums
from ndspark.ml.metrics.reading.classes import as_scores
from ndspark.ml.metrics.reading.numbering import Numbering, is_text
from ndspark.spark_ext.errors import UserError


@functools.lru_cache(maxsize=16)
def _session(graph: bytes) -> ort.InferenceSession:
    return runtime.make_session(graph, threads=1)


@dataclass(frozen=True)
class Target:
    """The output that a loss is of."""

    output: axes.Output
    probabilities: bool
    numbering: Numbering
    column: str  # of the labels


class Loss(Cost):
    """A built-in loss, a NumPy function or a graph. It is built for the first label it sees."""

    def __init__(self, name: str, loss: Any, target: Target, settings: dict[str, Any]) -> None:
        super().__init__(target.output.port.name)
        self.name, self.target, self.settings = name, target, settings
        self._source, self._graph = loss, b""
        self.of_classes = not is_graph(loss) and losses.named(loss) is losses.cross_entropy

    def build(self, label: np.ndarray) -> None:
        """Make the graph for labels like this one."""
        if not is_graph(self._source):
            renumbered = self._renumbers(label[None])
            model = self._traced(np.zeros(label.shape, np.int64) if renumbered else label)
        else:
            model = loading.load_model(self._source)
        inputs = sorted(binding.model_inputs(model), key=lambda port: port.name != "prediction")
        outputs = axes.analyse(model)
        if len(inputs) != 2 or len(outputs) != 1:
            raise UserError(
                f"the loss {self.name} takes {', '.join(port.name for port in inputs)} and gives "
                f"{', '.join(outputs)}, expected a prediction and a label, and one result."
            )
        self._columns = (f"{self.output} (predicted)", self.target.column)
        bound = {port.name: column for port, column in zip(inputs, self._columns, strict=True)}
        feeder = Feeder(model, self._columns, bound)
        self._plan = RowPlan.of(feeder, list(outputs), Arithmetic.of(model), None)
        self._source, self._graph = None, model.SerializeToString()

    def _renumbers(self, labels: np.ndarray) -> bool:
        """Say whether the labels are class names, or numbers that stand for names or ids."""
        numbering = self.target.numbering
        if is_text(labels):
            return bool(numbering.classes) or self.of_classes
        return bool(numbering.stored) or (numbering.ids and self.of_classes and labels.ndim == 1)

    def _numbers(self, labels: Rows) -> Rows:
        whole = stacked(labels)
        if whole is None or not self._renumbers(whole):
            return labels
        return self.target.numbering.numbers(whole)

    def _traced(self, label: np.ndarray) -> onnx.ModelProto:
        function, output = losses.named(self._source), self.target.output
        port = Port(self.output, np.dtype(np.float32), ("N", None))  # for a map of probabilities
        if output.port.dtype is not None:
            shape = output.port.shape or (None,) * (output.rank or 0)
            port = Port(self.output, output.port.dtype, ("N", *shape[output.has_rows :]))
        options: dict[str, Any] = {}
        if "reduction" in function.signature.parameters:
            options["reduction"] = "none"
        if function in losses.OF_LOGITS:
            options["logits"] = not self.target.probabilities
        if function is losses.cross_entropy:
            number = np.zeros(1) if label.dtype.kind == "f" else np.int64  # MLlib's are doubles
            options["label"] = label[None] if label.size > 1 else number
        elif not any(function is losses.named(own) for own in losses.NAMES):
            options["label"] = _example(label, port)
        return losses.graph_for(function, port, **options | self.settings)

    def read(self, answered: Answered) -> tuple[np.ndarray, np.ndarray]:
        if not self._graph:
            self.build(np.asarray(answered.truth()[0]))
        sides = as_scores(answered.outputs[self.output])[0], self._numbers(answered.truth())
        cells = dict(zip(self._columns, sides, strict=True))
        try:
            found, _ = self._plan.run(_session(self._graph), cells)
        except UserError as error:
            raise UserError(
                f"cannot compute {self.name} from the output {self.output!r} and the labels in "
                f"{self.target.column!r}. "
                f"Check their shapes and the labels' range: {error}"
            ) from None
        return row_sums(*found.values())


def is_graph(loss: Any) -> bool:
    return not callable(loss) and (not isinstance(loss, str) or loss.endswith(".onnx"))


def _example(label: np.ndarray, prediction: Port) -> np.ndarray:
    """Shape a lone label like a lone prediction: (N,) against (N, 1) would broadcast to (N, N)."""
    lone = label.size == 1 and (prediction.shape or ())[1:] == (1,)
    wide = np.int64 if label.dtype.kind in "iub" else np.float64
    real = label.dtype.kind == "f" and np.dtype(prediction.dtype).kind == "f"
    return np.zeros((1, 1) if lone else (1, *label.shape), prediction.dtype if real else wide)
