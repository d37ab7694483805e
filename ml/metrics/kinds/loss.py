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
from ndspark.ml.graph.model.scales import Scale
from ndspark.ml.graph.running import axes, runtime
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.losses.loss_graph import check_takes_scale, graph_for_scale
from ndspark.ml.metrics.arrays import is_among, is_text, stack_rows
from ndspark.ml.metrics.kinds.means import MeanCost, row_sums_and_counts
from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.metrics.reading.class_mapping import ClassMapping
from ndspark.ml.metrics.reading.pixels import VOID_PIXEL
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
    scale: Scale  # This says whether the output holds probabilities.
    per_token: bool  # The output may have an entry for each token.
    label_column: str
    mapping: ClassMapping
    absent_labels: tuple[int, ...]  # These class numbers stand where there is no label.
    reduces_labels: bool  # A mask has 0 or 255 for no label, and counts the classes from 1.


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
        if is_loss_graph(self._source):
            check_takes_scale(model, inputs[0].name, self.output, self.operands.scale)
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
        labels, is_labelled = self._mapped_labels(labels)
        cells = {output_column: outputs, label_column: labels}
        try:
            results, _ = self._plan.run(_loss_session(self._graph), cells)
        except UserError as error:
            raise UserError(
                f"cannot compute {self.name} from the output {self.output!r} and the labels in "
                f"{label_column!r}. Check their shapes and the labels' range: {error}"
            ) from None
        (row_losses,) = results.values()
        return row_sums_and_counts(self._counted(row_losses, is_labelled, predictions))

    def _counted(self, row_losses: Rows, is_labelled: Rows, predictions: Predictions) -> Rows:
        """Leave out the losses of padding, and of whatever has no label."""
        all_labelled = isinstance(is_labelled, np.ndarray) and is_labelled.all()
        if all_labelled and not self.operands.per_token:
            return row_losses
        counted = []
        for row, (cell, labelled) in enumerate(zip(row_losses, is_labelled, strict=True)):
            cell = np.atleast_1d(cell)
            kept = np.ones(cell.shape, bool)
            if labelled.size == cell.size:
                kept &= labelled.reshape(cell.shape)
            if self.operands.per_token:
                kept[~predictions.attention_mask(row, len(cell))] = False
            counted.append(cell[kept])
        return counted

    def _needs_mapping(self, labels: np.ndarray) -> bool:
        """Say whether the labels are class names, or numbers that stand for names or ids."""
        mapping = self.operands.mapping
        if is_text(labels):
            return bool(mapping.classes) or self._takes_class_numbers
        if mapping.label_names or mapping.renumbering:
            return True
        return mapping.has_ids and self._takes_class_numbers and labels.ndim == 1

    def _mapped_labels(self, labels: Rows) -> tuple[Rows, Rows]:
        """Return the labels as the loss takes them, and which of them are labels at all."""
        stacked = stack_rows(labels)
        if stacked is not None:
            return self._map(stacked)
        by_row = [self._map(np.asarray(cell)[None]) for cell in labels]
        return [mapped[0] for mapped, _ in by_row], [labelled[0] for _, labelled in by_row]

    def _map(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map some rows' labels. Class 0 holds the place of each that is absent."""
        needs_mapping = self._needs_mapping(labels)
        if not needs_mapping and not self._takes_class_numbers:
            return labels, np.ones(labels.shape, bool)
        reduces = self.operands.reduces_labels and labels.ndim == 3 and labels.dtype.kind in "iu"
        void = (0, VOID_PIXEL) if reduces else ()
        labelled = ~is_among(labels, (*self.operands.absent_labels, *void))
        numbers = labels[labelled]
        if needs_mapping:
            numbers = self.operands.mapping.to_numbers(numbers)
        mapped = np.zeros(labels.shape, numbers.dtype)
        mapped[labelled] = numbers - 1 if reduces else numbers
        return mapped, labelled

    def _trace(self, label: np.ndarray) -> onnx.ModelProto:
        """Trace the loss function into a graph. The user's own keywords take precedence."""
        function = losses.as_traced_loss(self._source)
        prediction = self._prediction_port()
        keywords: dict[str, Any] = {}
        if "reduction" in function.signature.parameters:
            keywords["reduction"] = "none"
        if function is losses.cross_entropy:
            keywords["label"] = _cross_entropy_label(label)
        elif not losses.is_builtin(function):
            keywords["label"] = _user_function_label(label, prediction)
        return graph_for_scale(
            function, prediction, self.operands.scale, **keywords | self.keywords
        )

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
