"""A card for people to read, without the tokeniser's whole vocabulary."""

from dataclasses import asdict
from typing import Any

from ndspark.ml import tasks
from ndspark.ml.graph.model.describe import shown
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.pixels import ImagePrep
from ndspark.ml.hub.text import TextPrep

_RESIZES = {
    "none": "not resized",
    "exact": "resized to {0}×{1}",
    "shortest": "shorter side to {0}",
    "between": "shorter side to {0}, longer at most {1}",
    "within": "resized to fit {0}×{1}",
    "inside": "resized to fit {0}×{1}",
    "cover": "resized to cover {0}×{1}",
}


def facts(card: Card) -> dict[str, Any]:
    """Return the card ready for JSON."""
    preprocessing = None
    if card.text:
        settings = {name: value for name, value in vars(card.text).items() if name != "tokenizer"}
        preprocessing = {"kind": "text", "vocabulary": card.text.vocabulary, **settings}
    elif card.image:
        preprocessing = {"kind": "image", **asdict(card.image)}
    return {
        "task": card.task_name,
        "problem": card.problem if _shares_its_name(card) else None,
        "classes": card.classes and list(card.classes),
        "preprocessing": preprocessing,
        "source": card.source,
    }


def _shares_its_name(card: Card) -> bool:
    """Say whether several tasks have this card's task name, so that its `problem` matters."""
    return sum(task.name == card.task_name for task in tasks.TASKS) > 1


def lines(card: Card) -> list[str]:
    problem = "" if card.problem == Card.problem else f" ({card.problem.replace('_', '-')})"
    rows = {
        "task": card.task_name and card.task_name + problem,
        "source": card.source and shown(card.source),
        "text": card.text and _text(card.text),
        "image": card.image and _image(card.image),
        "classes": card.classes and _classes(card.classes),
    }
    return [f"{label:<11}{text}" for label, text in rows.items() if text]


def _classes(names: tuple[str, ...]) -> str:
    more = f"; and {len(names) - 10:,} more" if len(names) > 10 else ""
    return f"{len(names):,} ({'; '.join(map(shown, names[:10]))}{more})"


def _text(prep: TextPrep) -> str:
    steps = [f"a tokeniser of {prep.vocabulary:,} tokens"]
    steps += [f"cut at {prep.limit:,}"] if prep.limit else []
    steps += [f"after the prompt {prep.prompt!r}"] if prep.prompt else []
    return ", ".join(steps)


def _image(prep: ImagePrep) -> str:
    steps = [_RESIZES[prep.rule].format(*prep.size)]
    steps += [prep.resample] if prep.rule != "none" else []
    steps += ["centre crop {}×{}".format(*prep.crop)] if prep.crop else []
    for name, values in (("mean", prep.mean), ("std", prep.std)):
        steps.append(f"{name} {' '.join(f'{value:.3g}' for value in values)}")
    return ", ".join(steps)
