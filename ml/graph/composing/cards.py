"""Keep a model's card correct when the model is merged with others, or its values are renamed.

`ndspark.ml.hub.card` defines the card. That package lies above this one, so here a card is handled
as plain JSON. It has two halves, and each is kept only while it is true:

- The *preprocessing*, "text" and "image", holds while the inputs that it feeds are still inputs of
  the whole graph.
- The *meaning*, "task", "classes" and "problem", holds while the outputs are the model's own, or
  follow from them in a way that leaves each class where it was, as a softmax does. "problem" tells
  apart tasks that share a name, such as single-label and multi-label classification.
"""

import json
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

import onnx
import onnx_ir as ir

from ndspark.ml import tasks
from ndspark.ml.tasks import SingleLabelClassification, Task
from ndspark.spark_ext.errors import UserError

KEY = "ndspark.card"
VERSION = 2
CardJson = dict[str, Any]

# These are the fields of a card that says nothing of its outputs. "problem" has its default.
_NO_MEANING: CardJson = {"task": None, "classes": None, "problem": Task.problem}
_POSITION_PRESERVING_OPERATORS = frozenset(
    "Abs Add Cast CastLike Clip Div Exp Greater GreaterOrEqual Identity IsNaN Log LogSoftmax "  # noqa: SIM905
    "LpNormalization Max Min Mul Neg Pow Reciprocal Relu Sigmoid Softmax Sqrt Sub Tanh "
    "Where".split()
)


class _Content(IntEnum):
    """How much of a model's output a value holds. Combining values gives the highest of theirs."""

    CONSTANT = 0  # It does not depend on the output.
    SUMMARY = 1  # It is a reduction of the output, such as its norm.
    CLASS_SCORES = 2  # It has a score for each class, in the output's order.


def merged(
    parts: Sequence[Any], graph: ir.Graph, sources: Mapping[ir.Value, ir.Value]
) -> str | None:
    """Return the card of a graph that was composed of several models, or None if it has none.

    `parts` are those models, as `parts.load_parts` gives them. `sources` maps each of their inputs
    that was connected to the value that now feeds it.
    """
    carded = [part for part in parts if KEY in part.model.metadata_props]
    cards = [_parse(part.model.metadata_props[KEY], part.label) for part in carded]
    surviving = [
        _preprocessing_for(card, _graph_input_names(part, sources))
        for part, card in zip(carded, cards, strict=True)
    ]
    preprocessing = {
        "text": _agreed_value([one["text"] for one in surviving]),
        "image": _agreed_value([one["image"] for one in surviving]),
    }
    meaning = _surviving_meaning(carded, cards, graph)
    if not meaning and not any(preprocessing.values()):
        return None
    source = _agreed_value([card.get("source") for card in cards])
    origin = {"source": source, "version": max(card["version"] for card in cards)}
    return _dump(cards[0] | preprocessing | _NO_MEANING | (meaning or {}) | origin)


def rename(model: onnx.ModelProto, names: Mapping[str, str]) -> None:
    """Rewrite the card of a model whose values are about to get these new names."""
    input_names = {value.name: names.get(value.name, value.name) for value in model.graph.input}
    renames_output = any(names.get(v.name, v.name) != v.name for v in model.graph.output)
    for entry in model.metadata_props:
        if entry.key == KEY:
            card = _parse(entry.value, "the model")
            card |= _preprocessing_for(card, input_names)
            if renames_output and not _task_of(card).survives_merging:
                card |= _NO_MEANING
            entry.value = _dump(card)


def _parse(text: str, label: str) -> CardJson:
    """Read a stored card. `label` is what an error calls its model."""
    try:
        card = json.loads(text)
        if card["version"] in range(1, VERSION + 1):
            _preprocessing_for(card, {})  # It reads the nested fields, and so finds any damage.
            return card
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise UserError(f"the {KEY} metadata of {label} is damaged. Export it again.") from None
    raise UserError(
        f"the {KEY} metadata of {label} has version {card['version']}, and this ndspark reads "
        f"up to {VERSION}. Upgrade ndspark."
    )


def _dump(card: CardJson) -> str:
    return json.dumps(card, separators=(",", ":"))


def _agreed_value(values: Sequence[Any]) -> Any:
    """Return the value that all the non-empty ones have, or else None. A card holds only one."""
    present = [value for value in values if value]
    if present and all(value == present[0] for value in present):
        return present[0]
    return None


def _graph_input_names(part: Any, sources: Mapping[ir.Value, ir.Value]) -> dict[str, str]:
    """Return the new name of each input of a part that is still fed from outside the graph."""
    names = {}
    for old_name, value in part.inputs.items():
        source = sources.get(value, value)
        if source.is_graph_input():
            names[old_name] = str(source.name)
    return names


def _preprocessing_for(card: CardJson, input_names: Mapping[str, str]) -> CardJson:
    """Return a card's "text" and "image" after its inputs got these new names.

    An input that is not among them is gone, and so is any preprocessing that feeds it.
    """
    text, image = card.get("text"), card.get("image")
    # "pads" has the padding value for each input that the tokeniser feeds.
    if text and any(input_names.get(name) != name for name in text["pads"]):
        text = None  # A tokeniser can only feed inputs that have the usual names.
    if image:
        old_names = {"input": image.get("input", "pixel_values"), "mask": image.get("mask")}
        new_names = {key: input_names.get(name) for key, name in old_names.items() if name}
        image = image | new_names if all(new_names.values()) else None
    return {"text": text, "image": image}


def _task_of(card: CardJson) -> Task:
    """Return the card's task. A card that names classes and no task is a classifier's."""
    return tasks.find(card.get("task") or SingleLabelClassification.name)


def _surviving_meaning(
    parts: Sequence[Any], cards: Sequence[CardJson], graph: ir.Graph
) -> CardJson | None:
    """Return the meaning of the composed graph's outputs, if exactly one of the parts' applies."""
    unchanged = []  # These are the meanings of parts whose outputs are the graph's, by name too.
    inner = []  # These pair the meaning of any other part with that part's outputs.
    for part, card in zip(parts, cards, strict=True):
        if not (card.get("task") or card.get("classes")):
            continue
        meaning = {key: card[key] for key in _NO_MEANING if key in card}
        outputs = part.outputs
        if all(value.is_graph_output() and value.name == name for name, value in outputs.items()):
            unchanged.append(meaning)
        elif _task_of(card).survives_merging:
            inner.append((meaning, list(outputs.values())))
    if unchanged:
        return _agreed_value(unchanged)

    preserved = []
    for meaning, _ in inner:
        # The members of an ensemble have one meaning, and their outputs may be combined.
        scores = {value for other, values in inner if other == meaning for value in values}
        if _preserves_classes(graph, scores, _task_of(meaning)):
            preserved.append(meaning)
    return _agreed_value(preserved)


def _preserves_classes(graph: ir.Graph, scores: set[ir.Value], task: Task) -> bool:
    """Say whether the class names of `scores`, a model's outputs, fit every output of the graph.

    They fit a value that is computed from `scores` and constants, with each class left in its
    place. They also fit a class's number from an ArgMax, as long as no arithmetic is done on it.
    """
    contents = dict.fromkeys(graph.initializers.values(), _Content.CONSTANT)
    contents |= dict.fromkeys(scores, _Content.CLASS_SCORES)
    class_numbers: set[ir.Value] = set()
    for node in graph:
        if node.domain or scores.intersection(node.outputs):
            continue
        inputs = [value for value in node.inputs if value is not None]
        if _passes_on(node.op_type, inputs, class_numbers):
            class_numbers.update(node.outputs)
        if not all(value in contents for value in inputs):
            continue
        content = max((contents[value] for value in inputs), default=_Content.CONSTANT)
        if node.op_type in _POSITION_PRESERVING_OPERATORS or node.op_type == "Constant":
            contents[node.outputs[0]] = content
        elif node.op_type.startswith("Reduce") and node.attributes.get_int("keepdims", 1) != 0:
            # Without `keepdims`, the result could be broadcast along other axes than its own.
            contents[node.outputs[0]] = min(content, _Content.SUMMARY)
        elif content == _Content.CLASS_SCORES and _is_arg_max_over_classes(node, task):
            class_numbers.update(node.outputs)
    return all(
        contents.get(value) == _Content.CLASS_SCORES or value in class_numbers
        for value in graph.outputs
    )


def _passes_on(op_type: str, inputs: Sequence[ir.Value], class_numbers: set[ir.Value]) -> bool:
    """Say whether a node only copies, casts or chooses among values that are class numbers."""
    if op_type in ("Cast", "Identity"):
        data = inputs
    elif op_type == "Where":
        data = inputs[1:]  # The first input is the condition.
    else:
        return False
    return bool(data) and class_numbers.issuperset(data)


def _is_arg_max_over_classes(node: ir.Node, task: Task) -> bool:
    if node.op_type != "ArgMax" or task.class_axis is None or task.output_rank is None:
        return False
    axis = node.attributes.get_int("axis", 0)
    return axis % task.output_rank == task.class_axis % task.output_rank
