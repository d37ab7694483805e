"""What metrics need to know of a model, read from its graph and its card."""

import ast
import functools
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import onnx

from ndspark.ml.feeding.feeder import is_mask
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.model.describe import final_node
from ndspark.ml.graph.model.scales import Scale, scale_of
from ndspark.ml.graph.running.axes import Output
from ndspark.ml.hub.card import Card
from ndspark.ml.metrics.reading.name_matching import Classes
from ndspark.ml.tasks import Task
from ndspark.ml.tasks.base import PhotoSize
from ndspark.ml.tasks.inference import OutputClues, infer_task
from ndspark.spark_ext.errors import UserError, unknown

_MAX_CHANNELS = 4  # A photo has no more than RGBA's.
_AFTER_A_LENGTH = ("Clip", "Max", "Add", "Expand", "Unsqueeze")  # They guard it, or broadcast it.


@dataclass(frozen=True)
class ModelInfo:
    """A model to be evaluated: its task, its classes, and the types and shapes of its outputs."""

    model: onnx.ModelProto  # It need not hold its weights.
    outputs: Mapping[str, Output]  # They are described as a feeder gathers them.
    assumed_task: Task | None = None  # It applies if the model's own card names no task.

    # The model's task.

    @functools.cached_property
    def card(self) -> Card:
        """The model's card, or an empty one. If it has no classes, it gets any of Ultralytics'."""
        card = Card.of(self.model) or Card(None)
        return card if card.classes else replace(card, classes=self._ultralytics_classes())

    def task_for(self, output: str | None, *, labelled: bool, finds_boxes: bool = False) -> Task:
        """Return the model's task. Without a card, infer it from this output, or else from all."""
        if known := self.card.task or self.assumed_task:
            return known
        names = list(self.outputs) if output is None else [output]
        finds_boxes = finds_boxes or self._metadata("task") == "detect"  # Ultralytics notes this.
        clues = [self.clues(name) for name in names]
        return infer_task(clues, labelled=labelled, finds_boxes=finds_boxes).task

    def clues(self, name: str) -> OutputClues:
        """Return what the graph shows of an output's meaning."""
        producer = final_node(self.model.graph, name)
        operator = producer.op_type if producer else None
        is_integer = self._has_dtype_kind(name, "iub")
        holds_one_class = self.lists_top_classes(name) or set(self.row_shape(name)) <= {1}
        return OutputClues(
            name,
            width=1 if is_integer and holds_one_class else self.score_count(name),
            is_integer=is_integer,
            holds_logits=operator in ("Softmax", "LogSoftmax") or "logit" in name.lower(),
            from_sigmoid=operator == "Sigmoid",
            is_normalised=producer is not None and _normalises(self.model.graph, producer),
        )

    def is_searched(self, output: str) -> bool:
        """Say whether two models agree on this output by a search: it is one embedding a row."""
        return self._embedding_axes(output) == 1

    def embeds_each_position(self, output: str) -> bool:
        """Say whether an output has an embedding for each token or patch, and none to search by."""
        return self._embedding_axes(output) > 1

    def _embedding_axes(self, output: str) -> int:
        """Count a row's axes that are longer than 1, or return 0 if the model is no embedder."""
        if not self.task_for(output, labelled=False).agrees_by_search:
            return 0
        if self.output(output).port.shape is None:
            return 1
        return sum(size != 1 for size in self.row_shape(output))

    # Choosing an output.

    def output(self, name: str) -> Output:
        """Return the output of this name, or refuse the name."""
        if name not in self.outputs:
            raise unknown("model output", name, self.outputs)
        return self.outputs[name]

    def describe_outputs(self) -> str:
        """List the outputs with their types and shapes, for an error message."""
        return ", ".join(f"{name} ({output.port})" for name, output in self.outputs.items())

    def choose_output(
        self, requested: str | None, *, needs_scores: bool, excluded: Collection[str] = ()
    ) -> str:
        """Return the output to evaluate: the one that was asked for, or the only one that fits.

        A scikit-learn classifier gives both its class and its scores. `needs_scores` says which of
        the two the metric takes.
        """
        if requested is not None:
            if self.output(requested).port.dtype is None and not self._is_class_map(requested):
                raise UserError(
                    f"the output {requested!r} is not a tensor, so it cannot be scored."
                )
            return requested
        choices = [
            name
            for name in self.outputs
            if self._has_dtype_kind(name, "fiubO") and name not in ("loss", *excluded)
        ]
        if len(choices) > 1 and (self._sklearn_classes or any(map(self._is_class_map, choices))):
            choices = [name for name in choices if self.gives_floats(name) == needs_scores]
        if len(choices) > 1 and self.card.task:
            choices = [name for name in choices if name == self.card.task.outputs[0]]
        if len(choices) != 1:
            raise UserError(
                "cannot tell which output to compare with the labels. The model gives: "
                f"{self.describe_outputs()}. Name one with --output or output=. To average a loss, "
                "name its output as the metric."
            )
        return choices[0]

    # What one output holds.

    def gives_floats(self, name: str) -> bool:
        return self._has_dtype_kind(name, "f")

    def gives_text(self, name: str) -> bool:
        return self._has_dtype_kind(name, "O")

    def scale(self, name: str) -> Scale:
        """Return what the graph itself shows of an output: whether it holds probabilities."""
        return Scale.PROBABILITIES if self._is_class_map(name) else scale_of(self.model, name)

    def gives_probabilities(self, name: str) -> bool:
        return self.scale(name) is Scale.PROBABILITIES

    def may_follow_tokens(self, name: str) -> bool:
        """Say whether a row's first axis may be that of its tokens. A fixed vector's is not."""
        shape = self.row_shape(name)
        return len(shape) > 1 or (len(shape) == 1 and not isinstance(shape[0], int))

    def lists_top_classes(self, name: str) -> bool:
        """Say whether an output is a `TopK` node's class numbers, which come best first."""
        producer = final_node(self.model.graph, name)
        from_top_k = producer is not None and producer.op_type == "TopK"
        return from_top_k and self._has_dtype_kind(name, "iu") and len(self.row_shape(name)) == 1

    def row_shape(self, name: str) -> tuple[binding.Dim, ...]:
        """Return the declared shape of an output without its batch axis, or () if it has none."""
        output = self.output(name)
        shape = output.port.shape or ()
        return shape[1:] if output.has_rows else shape

    def score_count(self, name: str) -> int | None:
        """Return how many scores a row has, if they are one vector of a declared length."""
        shape = self.row_shape(name)
        if not shape or not self.gives_floats(name):
            return None
        sizes = [size for size in shape if size != 1]
        if not sizes:
            return 1
        return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], int) else None

    def classes(self, name: str) -> Classes | None:
        """Return what each of an output's classes stands for, in order, if the model says."""
        if self._sklearn_classes and self.gives_floats(name):
            if self._is_class_map(name):  # Such scores are read in the order of their keys.
                return tuple(sorted(self._sklearn_classes))
            if self.score_count(name) in (None, 1, len(self._sklearn_classes)):
                return self._sklearn_classes
        return self.card.classes

    def class_count(self, name: str) -> int:
        """Return how many classes an output scores for a row or a token, or 0 if nothing says."""
        if count := self.score_count(name):
            return count
        if classes := self.classes(name):
            return len(classes)
        shape = self.row_shape(name)
        if self.gives_floats(name) and len(shape) == 2 and isinstance(shape[1], int):
            return shape[1]  # The shape is (tokens, classes).
        return 0

    # The model's inputs.

    def token_input(self) -> str:
        """Return the name of the input that takes token ids."""
        names = [
            port.name
            for port in binding.model_inputs(self.model)
            if port.dtype and port.dtype.kind in "iu" and not is_mask(port)
        ]
        if not names:
            raise UserError("perplexity needs a language model, but no input takes token numbers.")
        return "input_ids" if "input_ids" in names else names[0]

    def input_size(self) -> PhotoSize | None:
        """Return the height and width of the photos that the model takes, if they are fixed."""
        shape = binding.model_inputs(self.model)[0].shape or ()
        sizes = [size for size in shape[-3:] if isinstance(size, int)]
        if len(sizes) != 3:
            return None
        if sizes[0] <= _MAX_CHANNELS:
            return sizes[1], sizes[2]
        if sizes[2] <= _MAX_CHANNELS:
            return sizes[0], sizes[1]
        return None

    # What other tools' exports record.

    def _has_dtype_kind(self, name: str, kinds: str) -> bool:
        """Say whether an output's `dtype.kind` is one of these. A map of classes holds floats."""
        dtype = self.outputs[name].port.dtype
        if dtype is None:
            return self._is_class_map(name) and "f" in kinds
        return dtype.kind in kinds

    def _is_class_map(self, name: str) -> bool:
        """Say whether an output is scikit-learn's `{class: probability}` for each row."""
        types = (value.type for value in self.model.graph.output if value.name == name)
        return any(type_.sequence_type.elem_type.map_type.key_type for type_ in types)

    @functools.cached_property
    def _sklearn_classes(self) -> Classes | None:
        """The classes that a scikit-learn model was fitted to, from its last node that has them."""
        class_lists = [
            tuple(attribute.ints) or tuple(text.decode() for text in attribute.strings)
            for node in self.model.graph.node
            if node.domain == "ai.onnx.ml"
            for attribute in node.attribute
            if attribute.name.startswith("classlabels_")
        ]
        return class_lists[-1] if class_lists else None

    def _ultralytics_classes(self) -> tuple[str, ...] | None:
        """Return the classes that Ultralytics notes as the text `{0: 'person', 1: 'bicycle'}`."""
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            names = ast.literal_eval(self._metadata("names"))
            if isinstance(names, dict) and list(names) == list(range(len(names))):
                return tuple(map(str, names.values())) or None
        return None

    def _metadata(self, key: str) -> str:
        return next((entry.value for entry in self.model.metadata_props if entry.key == key), "")


def _normalises(graph: onnx.GraphProto, node: onnx.NodeProto) -> bool:
    """Say whether a node divides a vector by its length, as exporters write `normalize`."""
    if node.op_type == "LpNormalization":
        return all(attribute.i == 2 for attribute in node.attribute if attribute.name == "p")
    producers = {name: producer for producer in graph.node for name in producer.output}
    divisor = producers.pop(node.input[1], None) if node.op_type == "Div" else None
    while divisor is not None and divisor.op_type in _AFTER_A_LENGTH:
        divisor = producers.pop(divisor.input[0], None)
    return divisor is not None and divisor.op_type == "ReduceL2"
