"""Put a user's class names in a model's card, after checking them against its output."""

import numbers
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from typing import Any

import onnx

from ndspark.ml.graph.model.binding import model_outputs
from ndspark.ml.hub.card import Card
from ndspark.ml.tasks import Embedding, Task
from ndspark.ml.tasks.regression import SigmoidRegression
from ndspark.spark_ext.errors import UserError

_BINARY_PROBLEMS = (Task.problem, SigmoidRegression.problem)


def read(classes: Any) -> tuple[str, ...]:
    """Return the names in the order of the output, from a list of them or a mapping."""
    names = _in_order(classes) if isinstance(classes, Mapping) else classes
    if isinstance(names, Iterable) and not isinstance(names, str | bytes | Set):
        names = list(names)
        if names and all(isinstance(name, str | numbers.Integral) for name in names):
            return tuple(map(str, names))
    raise UserError(
        f"classes is {classes!r:.80}, expected a list of names in the order of the model's "
        "output, or a dict between those names and their numbers from 0."
    )


def _in_order(classes: Mapping[Any, Any]) -> list[Any] | None:
    """Return the names of transformers' `id2label`, or of torchvision's `class_to_idx`."""
    positions = [str(number) for number in range(len(classes))]
    for indices, names in ((classes.keys(), classes.values()), (classes.values(), classes.keys())):
        by_position = dict(zip(map(str, indices), names, strict=True))
        if by_position.keys() == set(positions):
            return [by_position[position] for position in positions]
    return None


def has_classes(task: Task) -> bool:
    return task.needs_labels and not isinstance(task, Embedding)


def count(model: onnx.ModelProto, card: Card) -> int | None:
    """Return how many classes the model scores, if its graph or its card shows that."""
    task = card.task
    shapes = {port.name: port.shape for port in model_outputs(model)}
    if task and task.class_axis is not None and (shape := shapes.get(task.outputs[0])):
        size = shape[task.class_axis]
        if isinstance(size, int):
            return size
    return len(card.classes) if card.classes else None


def miscount(names: int, classes: int) -> UserError:
    """Return the error for a number of names that is not the number of classes."""
    return UserError(
        f"classes has {names:,} names, and the model scores {classes:,} "
        f"{'class' if classes == 1 else 'classes'}. Give one name for each, in the order of its "
        "output."
    )


def write(model: onnx.ModelProto, names: tuple[str, ...] | None, problem: str | None) -> None:
    """Give these names, this problem or both to a model whose card has a task."""
    card = Card.of(model)
    assert card
    card = replace(card, problem=problem or card.problem)
    assert card.task
    if names is not None:
        if not has_classes(card.task):
            raise UserError(f"the task {card.task_name!r} has no classes to name. Leave them out.")
        expected = count(model, card)
        # A single score may be that of class 1, out of two.
        is_binary = (expected, len(names)) == (1, 2) and card.problem in _BINARY_PROBLEMS
        if is_binary:
            card = replace(card, problem=Task.problem)
        if expected is not None and expected != len(names) and not is_binary:
            raise miscount(len(names), expected)
    replace(card, classes=names or card.classes).write(model)
