"""Describe a model's card for `inspect` and `export`, leaving out the tokeniser's vocabulary."""

from dataclasses import asdict
from typing import Any

from ndspark.ml import tasks
from ndspark.ml.graph.model.describe import line, printable
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.pixels import ImagePrep
from ndspark.ml.hub.text import TextPrep

_MAX_CLASSES_SHOWN = 10

# The wording of each `ImagePrep.rule`, to be filled in with its `size`.
_RESIZE_WORDING = {
    "none": "not resized",
    "exact": "resized to {0}×{1}",
    "shortest": "shorter side to {0}",
    "between": "shorter side to {0}, longer at most {1}",
    "within": "resized to fit {0}×{1}",
    "inside": "resized to fit {0}×{1}",
    "cover": "resized to cover {0}×{1}",
}


def as_json(card: Card) -> dict[str, Any]:
    """Return the card as the jobs print it with `--json`."""
    preprocessing = None
    if card.text:
        settings = {name: value for name, value in vars(card.text).items() if name != "tokenizer"}
        preprocessing = {"kind": "text", "vocabulary": card.text.vocabulary, **settings}
    elif card.image:
        preprocessing = {"kind": "image", **asdict(card.image)}
    return {
        "task": card.task_name,
        "problem": card.problem if _shares_its_name(card) else None,
        "classes": None if card.classes is None else list(card.classes),
        "preprocessing": preprocessing,
        "source": card.source,
    }


def _shares_its_name(card: Card) -> bool:
    """Say whether several tasks have this card's task name, so that its `problem` matters."""
    return sum(task.name == card.task_name for task in tasks.TASKS) > 1


def as_lines(card: Card) -> list[str]:
    """Return a labelled line of text for each thing that the card holds."""
    rows = {}
    if card.task_name:
        rows["task"] = card.task_name
        if card.problem != Card.problem:
            rows["task"] += f" ({card.problem.replace('_', '-')})"
    if card.source:
        rows["source"] = printable(card.source)
    if card.text:
        rows["text"] = _describe_text(card.text)
    if card.image:
        rows["image"] = _describe_image(card.image)
    if card.classes:
        rows["classes"] = _describe_classes(card.classes)
    return [line(label, text) for label, text in rows.items()]


def _describe_classes(names: tuple[str, ...]) -> str:
    listed = [printable(name) for name in names[:_MAX_CLASSES_SHOWN]]
    if len(names) > len(listed):
        listed.append(f"and {len(names) - len(listed):,} more")
    return f"{len(names):,} ({'; '.join(listed)})"


def _describe_text(prep: TextPrep) -> str:
    steps = [f"a tokeniser of {prep.vocabulary:,} tokens"]
    if prep.limit:
        steps.append(f"cut at {prep.limit:,}")
    if prep.prompt:
        steps.append(f"after the prompt {prep.prompt!r}")
    if prep.never_pad:
        steps.append("never padded")
    return ", ".join(steps)


def _describe_image(prep: ImagePrep) -> str:
    steps = [_RESIZE_WORDING[prep.rule].format(*prep.size)]
    if prep.rule != "none":
        steps.append(prep.resample)
    if prep.crop:
        steps.append("centre crop {}×{}".format(*prep.crop))
    for name, values in (("mean", prep.mean), ("std", prep.std)):
        steps.append(f"{name} {' '.join(f'{value:.3g}' for value in values)}")
    return ", ".join(steps)
