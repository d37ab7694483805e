"""Keep what an exported model says of itself true, when it is merged or renamed.

Its card (`ndspark.ml.hub.card`) is JSON with two sides. The preprocessing holds while it still
feeds the model from outside. The task and the classes hold while the outputs mean what they did.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from ndspark.ml import tasks
from ndspark.ml.tasks import SingleLabelClassification, Task
from ndspark.spark_ext.errors import UserError

KEY, VERSION = "ndspark.card", 1
Card = dict[str, Any]

_NO_MEANING: Card = {"task": None, "classes": None, "problem": Task.problem}
# Operators that leave each class where it was.
_IN_PLACE = frozenset(
    "Abs Add Cast CastLike Clip Div Exp Greater GreaterOrEqual Identity IsNaN Log LogSoftmax "  # noqa: SIM905
    "LpNormalization Max Min Mul Neg Pow Reciprocal Relu Sigmoid Softmax Sqrt Sub Tanh "
    "Where".split()
)
# What a value holds: nothing of the model's, a summary such as a norm, or a score for each class.
_CONSTANT, _SUMMARY, _SCORES = range(3)


def _parsed(text: str, label: str) -> Card:
    try:
        card = json.loads(text)
        if card["version"] == VERSION:
            _moved(card, {})  # This reads all that is needed of it, and so finds any damage.
            return card
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise UserError(f"the {KEY} metadata of {label} is damaged. Export it again.") from None
    raise UserError(
        f"the {KEY} metadata of {label} has version {card['version']}, and this ndspark reads "
        f"{VERSION}. Upgrade ndspark."
    )


def _moved(card: Card, inputs: Mapping[str, str]) -> Card:
    """Return the preprocessing for inputs with these new names. A name that is missing is gone."""
    text, image = card.get("text"), card.get("image")
    if text and any(inputs.get(name) != name for name in text["pads"]):
        text = None  # a tokeniser feeds fixed names
    if image:
        fed = {"input": image.get("input", "pixel_values"), "mask": image.get("mask")}
        names = {role: inputs.get(name) for role, name in fed.items() if name}
        image = image | names if all(names.values()) else None
    return {"text": text, "image": image}


def _task(card: Card) -> Task:
    """Return the card's task. A card that names classes and no task is a classifier's."""
    return tasks.find(card.get("task") or SingleLabelClassification.name)


def _runs_over_classes(arg_max: ir.Node, task: Task) -> bool:
    """Say whether an ArgMax runs over the classes, and so gives a class's number."""
    if task.class_axis is None or task.output_rank is None:
        return False
    axis = arg_max.attributes.get_int("axis", 0)
    return axis % task.output_rank == task.class_axis % task.output_rank


def _in_place(graph: ir.Graph, origins: set[ir.Value], task: Task) -> bool:
    """Say whether each output follows from `origins` and constants, with each class in its place.

    A class's number counts too, if nothing is computed from it.
    """
    holds = dict.fromkeys(graph.initializers.values(), _CONSTANT) | dict.fromkeys(origins, _SCORES)
    numbers: set[ir.Value] = set()
    for node in graph:
        given, kind = [value for value in node.inputs if value is not None], node.op_type
        if node.domain or origins.intersection(node.outputs):
            continue
        passed = {"Cast": given, "Identity": given, "Where": given[1:]}.get(kind)
        if passed and numbers.issuperset(passed):
            numbers.update(node.outputs)
        if not all(value in holds for value in given):
            continue
        most = max((holds[value] for value in given), default=_CONSTANT)
        if kind in _IN_PLACE or kind == "Constant":
            holds[node.outputs[0]] = most
        elif kind.startswith("Reduce") and node.attributes.get_int("keepdims", 1) != 0:
            holds[node.outputs[0]] = min(most, _SUMMARY)
        elif kind == "ArgMax" and most == _SCORES and _runs_over_classes(node, task):
            numbers.update(node.outputs)
    return all(holds.get(value) == _SCORES or value in numbers for value in graph.outputs)


def _agreed(values: Sequence[Any]) -> Any:
    """Return the one value that is given. A card has no room for two."""
    given = [value for value in values if value]
    return given[0] if given and all(value == given[0] for value in given) else None


def merged(
    parts: Sequence[Any], graph: ir.Graph, sources: Mapping[ir.Value, ir.Value]
) -> str | None:
    """Return the card of `graph`, made of these `Part`s. `sources` replace some of their values."""
    cards, sides, direct, inner = [], [], [], []
    for part in parts:
        if KEY not in part.model.metadata_props:
            continue
        cards.append(card := _parsed(part.model.metadata_props[KEY], part.label))
        fed = {name: sources.get(value, value) for name, value in part.inputs.items()}
        sides.append(_moved(card, {n: str(v.name) for n, v in fed.items() if v.is_graph_input()}))
        if not (card.get("task") or card.get("classes")):
            continue
        said = {key: card[key] for key in _NO_MEANING if key in card}
        if all(v.is_graph_output() and v.name == name for name, v in part.outputs.items()):
            direct.append(said)
        elif _task(card).survives_merging:
            inner.append((said, part.outputs.values()))
    passed_on = [  # the members of an ensemble say the same, and count as one
        said
        for said, _ in inner
        if _in_place(graph, {v for s, own in inner if s == said for v in own}, _task(said))
    ]
    preparing = {key: _agreed([side[key] for side in sides]) for key in ("text", "image")}
    meaning = _agreed(direct or passed_on)
    if not meaning and not any(preparing.values()):
        return None
    source = {"source": _agreed([card.get("source") for card in cards])}
    return _dumped(cards[0] | preparing | _NO_MEANING | (meaning or {}) | source)


def rename(model: onnx.ModelProto, names: Mapping[str, str]) -> None:
    """Rewrite the card of a model whose values are about to get these names."""
    for entry in (entry for entry in model.metadata_props if entry.key == KEY):
        inputs = {value.name: names.get(value.name, value.name) for value in model.graph.input}
        card = _parsed(entry.value, "the model")
        renamed = any(names.get(v.name, v.name) != v.name for v in model.graph.output)
        lost = _NO_MEANING if renamed and not _task(card).survives_merging else {}
        entry.value = _dumped(card | _moved(card, inputs) | lost)


def _dumped(card: Card) -> str:
    return json.dumps(card, separators=(",", ":"))
