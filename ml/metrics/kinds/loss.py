"""The mean of a loss. The loss runs as a small ONNX graph of a prediction and a label."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from ndspark.ml import losses
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.feeding.independence import RoundingBehaviour
from ndspark.ml.feeding.plan import RowPlan
from ndspark.ml.graph.model import binding, loading
from ndspark.ml.graph.model.binding import Port
from ndspark.ml.graph.running import axes, runtime
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.metrics.arrays import is_text, stack_rows
from ndspark.ml.metrics.kinds.means import MeanCost, row_sums_and_counts
from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.metrics.reading.class_mapping import ClassMapping
from ndspark.ml.metrics.reading.scores import unpack_class_maps
from ndspark.spark_ext.errors import UserError


def is_loss_graph(source: Any) -> bool:
    """Say whether a metric's source is an ONNX graph or its file, and not a function or a name."""
    if isinstance(source, str):
        return source.endswith(".onnx")
    return not callable(source)


@dataclass(frozen=True)
class LossOperands:
    """What a loss compares: one of the model's outputs, and the column of labels."""

    output: axes.Output
    output_is_probabilities: bool
    label_column: str
    mapping: ClassMapping


class MeanLoss(MeanCost):
    """The mean of a built-in loss, a NumPy function or a loss graph.

    A function is traced into a graph, which needs the labels' dtype and shape. So the graph is
    built from an example, or else from the first label that comes.
    """

    def __init__(
        self, name: str, source: Any, operands: LossOperands, keywords: dict[str, Any]
    ) -> None:
        super().__init__(operands.output.port.name)
        self.name = name
        self.operands = operands
        self.keywords = keywords
        self._source = source
        self._takes_class_numbers = (
            not is_loss_graph(source) and losses.as_traced_loss(source) is losses.cross_entropy
        )
        self._graph = b""
        # The graph is fed as a model is, from two columns. Their names appear in error messages.
        self._columns = (f"{self.output} (predicted)", operands.label_column)

    def build_graph(self, label: np.ndarray) -> None:
        """Make the graph for labels like this one."""
        if is_loss_graph(self._source):
            model = loading.load_model(self._source)
        elif self._needs_mapping(label[None]):
            model = self._trace(np.zeros(label.shape, np.int64))
        else:
            model = self._trace(label)

        # An input named "prediction" takes the model's output. Otherwise the first input does.
        inputs = sorted(binding.model_inputs(model), key=lambda port: port.name != "prediction")
        outputs = axes.analyse(model)
        if len(inputs) != 2 or len(outputs) != 1:
            raise UserError(
                f"the loss {self.name} takes {', '.join(port.name for port in inputs)} and gives "
                f"{', '.join(outputs)}, expected a prediction and a label, and one result."
            )
        columns = {port.name: column for port, column in zip(inputs, self._columns, strict=True)}
        feeder = Feeder(model, self._columns, columns)
        self._plan = RowPlan.of(feeder, list(outputs), RoundingBehaviour.of(model), None)
        self._graph = model.SerializeToString()
        self._source = None  # A user's function may not pickle, and is not needed any more.

    def read(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        labels = predictions.required_labels()
        if not self._graph:
            self.build_graph(np.asarray(labels[0]))
        outputs, _ = unpack_class_maps(predictions.outputs[self.output])
        output_column, label_column = self._columns
        cells = {output_column: outputs, label_column: self._mapped_labels(labels)}
        try:
            results, _ = self._plan.run(_loss_session(self._graph), cells)
        except UserError as error:
            raise UserError(
                f"cannot compute {self.name} from the output {self.output!r} and the labels in "
                f"{label_column!r}. Check their shapes and the labels' range: {error}"
            ) from None
        (row_losses,) = results.values()
        return row_sums_and_counts(row_losses)

    def _needs_mapping(self, labels: np.ndarray) -> bool:
        """Say whether the labels are class names, or numbers that stand for names or ids."""
        mapping = self.operands.mapping
        if is_text(labels):
            return bool(mapping.classes) or self._takes_class_numbers
        if mapping.label_names:
            return True
        return mapping.has_ids and self._takes_class_numbers and labels.ndim == 1

    def _mapped_labels(self, labels: Rows) -> Rows:
        stacked = stack_rows(labels)
        if stacked is None or not self._needs_mapping(stacked):
            return labels
        return self.operands.mapping.to_numbers(stacked)

    def _trace(self, label: np.ndarray) -> onnx.ModelProto:
        """Trace the loss function into a graph. The user's own keywords take precedence."""
        function = losses.as_traced_loss(self._source)
        prediction = self._prediction_port()
        keywords: dict[str, Any] = {}
        if "reduction" in function.signature.parameters:
            keywords["reduction"] = "none"
        if function in losses.LOGIT_LOSSES:
            keywords["logits"] = not self.operands.output_is_probabilities
        if function is losses.cross_entropy:
            keywords["label"] = _cross_entropy_label(label)
        elif not losses.is_builtin(function):
            keywords["label"] = _user_function_label(label, prediction)
        return losses.graph_for(function, prediction, **keywords | self.keywords)

    def _prediction_port(self) -> Port:
        """Describe the model's output as the loss gets it, with a batch axis first."""
        output = self.operands.output
        if output.port.dtype is None:  # It is a map of probabilities, which becomes a matrix.
            return Port(self.output, np.dtype(np.float32), ("N", None))
        shape = output.port.shape or (None,) * (output.rank or 0)
        row_shape = shape[1:] if output.has_rows else shape
        return Port(self.output, output.port.dtype, ("N", *row_shape))


@functools.lru_cache(maxsize=16)
def _loss_session(graph: bytes) -> ort.InferenceSession:
    return runtime.make_session(graph, threads=1)


def _cross_entropy_label(label: np.ndarray) -> Any:
    """Return what tells `graph_for` the labels' type: a batch of one label, or a dtype."""
    if label.size > 1:
        return label[None]
    return np.zeros(1) if label.dtype.kind == "f" else np.int64  # MLlib's classes are doubles.


def _user_function_label(label: np.ndarray, prediction: Port) -> np.ndarray:
    """Return a batch of one label to trace a user's function with.

    A single label is shaped like a single prediction, since `(N,)` against `(N, 1)` would broadcast
    to `(N, N)`.
    """
    both_single = label.size == 1 and (prediction.shape or ())[1:] == (1,)
    shape = (1, 1) if both_single else (1, *label.shape)
    if label.dtype.kind in "iub":
        return np.zeros(shape, np.int64)
    if label.dtype.kind == "f" and np.dtype(prediction.dtype).kind == "f":
        return np.zeros(shape, prediction.dtype)
    return np.zeros(shape, np.float64)
