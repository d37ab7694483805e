"""What a measure needs to know of a model, read from its graph and its card."""

import ast
import functools
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import onnx

from ndspark.ml.feeding.feeder import is_mask
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.model.describe import gives_probabilities
from ndspark.ml.graph.running.axes import Output
from ndspark.ml.hub.card import Card
from ndspark.ml.metrics.reading.numbering import Classes
from ndspark.ml.tasks import Task
from ndspark.ml.tasks.inference import OutputClues, infer_task
from ndspark.spark_ext.errors import UserError, unknown


@dataclass(frozen=True)
class Subject:
    model: onnx.ModelProto  # an outline will do
    outputs: Mapping[str, Output]  # as a feeder gathers them
    assumed_task: Task | None = None  # It applies if the model's own card names no task.

    @functools.cached_property
    def card(self) -> Card:
        card = Card.of(self.model) or Card(None)
        return card if card.classes else replace(card, classes=self._noted_classes())

    def noted(self, key: str) -> str:
        return next((entry.value for entry in self.model.metadata_props if entry.key == key), "")

    def _noted_classes(self) -> tuple[str, ...] | None:
        """Ultralytics notes a model's classes as the text `{0: 'person', 1: 'bicycle'}`."""
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            names = ast.literal_eval(self.noted("names"))
            if isinstance(names, dict) and list(names) == list(range(len(names))):
                return tuple(map(str, names.values())) or None
        return None

    def task_for(self, output: str | None, *, labelled: bool, finds_boxes: bool = False) -> Task:
        """Return the model's task. Without a card, infer it from this output, or else from all."""
        if known := self.card.task or self.assumed_task:
            return known
        names = list(self.outputs) if output is None else [output]
        finds_boxes = finds_boxes or self.noted("task") == "detect"  # Ultralytics notes this.
        clues = [self.clues(name) for name in names]
        return infer_task(clues, labelled=labelled, finds_boxes=finds_boxes).task

    def clues(self, name: str) -> OutputClues:
        """Return what the graph shows of an output's meaning."""
        producer = final_node(self.model.graph, name)
        operator = producer.op_type if producer else None
        is_integer = self.gives(name, "iub")
        holds_one_class = self.lists_top_classes(name) or set(self.shape(name)) <= {1}
        return OutputClues(
            name,
            width=1 if is_integer and holds_one_class else self.width(name),
            is_integer=is_integer,
            holds_logits=operator in ("Softmax", "LogSoftmax") or "logit" in name.lower(),
            from_sigmoid=operator == "Sigmoid",
        )

    def lists_top_classes(self, name: str) -> bool:
        """Say whether an output is a `TopK` node's class numbers, which come best first."""
        producer = final_node(self.model.graph, name)
        from_top_k = producer is not None and producer.op_type == "TopK"
        return from_top_k and self.gives(name, "iu") and len(self.shape(name)) == 1

    def output(self, name: str) -> Output:
        if name not in self.outputs:
            raise unknown("model output", name, self.outputs)
        return self.outputs[name]

    def listed(self) -> str:
        return ", ".join(f"{name} ({output.port})" for name, output in self.outputs.items())

    def is_map(self, name: str) -> bool:
        """Say whether an output is scikit-learn's {class: probability} for each row."""
        kinds = (value.type for value in self.model.graph.output if value.name == name)
        return any(kind.sequence_type.elem_type.map_type.key_type for kind in kinds)

    def gives(self, name: str, kinds: str) -> bool:
        dtype = self.outputs[name].port.dtype
        return self.is_map(name) and "f" in kinds if dtype is None else dtype.kind in kinds

    def chosen(self, given: str | None, scores: bool, others: Collection[str] = ()) -> str:
        """Return the output to judge. `scores` says that the class alone will not do."""
        if given is not None:
            if self.output(given).port.dtype is None and not self.is_map(given):
                raise UserError(f"the output {given!r} is not a tensor, so it cannot be scored.")
            return given
        choices = [n for n in self.outputs if self.gives(n, "fiubO") and n not in ("loss", *others)]
        if len(choices) > 1 and (self._fitted_classes or any(map(self.is_map, choices))):
            choices = [name for name in choices if self.gives(name, "f") == scores]
        if len(choices) > 1 and self.card.task:
            choices = [name for name in choices if name == self.card.task.outputs[0]]
        if len(choices) != 1:
            raise UserError(
                "cannot tell which output to compare with the labels. The model gives: "
                f"{self.listed()}. Name one with --output or output=. To average a loss, name its "
                "output as the metric."
            )
        return choices[0]

    @functools.cached_property
    def _fitted_classes(self) -> Classes | None:
        """The classes that a scikit-learn model's scores stand for."""
        nodes = [node for node in self.model.graph.node if node.domain == "ai.onnx.ml"]
        found = [
            tuple(a.ints) or tuple(text.decode() for text in a.strings)
            for node in nodes
            for a in node.attribute
            if a.name.startswith("classlabels_")
        ]
        return found[-1] if found else None

    def classes(self, name: str) -> Classes | None:
        fitted = self._fitted_classes if self.gives(name, "f") else None
        if fitted and self.is_map(name):
            return tuple(sorted(fitted))
        if fitted and self.width(name) in (None, 1, len(fitted)):
            return fitted
        return self.card.classes

    def shape(self, name: str) -> tuple[binding.Dim, ...]:
        """Return one row's declared shape, or () if there is none."""
        output = self.output(name)
        return (output.port.shape or ())[output.has_rows :]

    def width(self, name: str) -> int | None:
        """Return the number of scores for a row, if it has one vector of them."""
        sizes = [size for size in self.shape(name) if size != 1] or [1]
        known = self.shape(name) and len(sizes) == 1 and self.gives(name, "f")
        return sizes[0] if known and isinstance(sizes[0], int) else None

    def most_classes(self, name: str) -> int:
        """Return the classes of a row's or a token's scores, or 0 where nothing says."""
        shape = self.shape(name) if self.gives(name, "f") else ()
        each = shape[1] if len(shape) == 2 and isinstance(shape[1], int) else 0
        return self.width(name) or len(self.classes(name) or ()) or each

    def probabilities(self, name: str) -> bool:
        return self.is_map(name) or gives_probabilities(self.model.graph, name)

    def token_input(self) -> str:
        ports = [p for p in binding.model_inputs(self.model) if p.dtype and p.dtype.kind in "iu"]
        names = [port.name for port in ports if not is_mask(port)]
        if not names:
            raise UserError("perplexity needs a language model, but no input takes token numbers.")
        return "input_ids" if "input_ids" in names else names[0]

    def input_size(self) -> tuple[int, int] | None:
        """Return the height and width of the pictures that the model takes, if they are fixed."""
        shape = binding.model_inputs(self.model)[0].shape or ()
        if len(shape) < 3 or not all(isinstance(size, int) for size in shape[-3:]):
            return None
        first, middle, last = (int(str(size)) for size in shape[-3:])
        return (middle, last) if first <= 4 else (first, middle) if last <= 4 else None


def final_node(graph: onnx.GraphProto, output: str) -> onnx.NodeProto | None:
    """Return the last node that computes an output's values, and does not just copy or reshape."""
    producers = {name: node for node in graph.node for name in node.output}
    node = producers.pop(output, None)
    while node and node.op_type in ("Identity", "Cast", "Reshape", "Flatten", "Squeeze"):
        node = producers.pop(node.input[0], None)
    return node
