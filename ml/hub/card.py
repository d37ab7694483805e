"""What an exported model says of itself: its task, its preprocessing and its class names.

It is one JSON object in the model's metadata, under `KEY`. It holds data and never code.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any

import onnx
import PIL.Image

from ndspark.ml import tasks
from ndspark.ml.hub.pixels import RULES, ImagePrep
from ndspark.ml.hub.text import FIELDS, TextPrep
from ndspark.ml.tasks import Task
from ndspark.spark_ext.errors import UserError

KEY = "ndspark.card"
VERSION = 1


def _tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}


@dataclass(frozen=True)
class Card:
    """What a model says of itself.

    `task_name` and `problem` together name its task. The name is None for ONNX from elsewhere that
    was given a preprocessor and no task. `classes[i]` names class `i` of its output. `source` is
    the hub name and commit, where there is one.
    """

    task_name: str | None
    classes: tuple[str, ...] | None = None
    text: TextPrep | None = None
    image: ImagePrep | None = None
    problem: str = Task.problem
    source: str | None = None

    @property
    def task(self) -> Task | None:
        return None if self.task_name is None else tasks.find(self.task_name, self.problem)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The model inputs that the preprocessing feeds."""
        return tuple(name for prep in (self.text, self.image) if prep for name in prep.inputs)

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "Card | None":
        """Return the model's card, or None if it has none."""
        stored = next((entry.value for entry in model.metadata_props if entry.key == KEY), None)
        if stored is None:
            return None
        try:
            fields = _tuples(json.loads(stored))
            version = fields.pop("version")
            if version <= VERSION:
                return cls._parse(**fields)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(
                f"the model's {KEY} metadata is damaged ({error}). Export the model again."
            ) from None
        raise UserError(
            f"the model's {KEY} metadata has version {version}, and this ndspark reads up to "
            f"{VERSION}. Upgrade ndspark."
        )

    @classmethod
    def _parse(cls, task: Any, text: Any = None, image: Any = None, **fields: Any) -> "Card":
        card = cls(
            task,
            text=text and TextPrep(**text),
            image=image and ImagePrep(**_tuples(image)),
            **fields,
        )
        choices: list[tuple[Any, Any]] = [
            (card.task_name, (*tasks.names(), None)),
            (card.problem, tasks.problems()),
        ]
        if card.text:
            choices += [(name, FIELDS) for name in card.text.pads]
        if card.image:
            filters = [kind.name.lower() for kind in PIL.Image.Resampling]
            choices += [(card.image.rule, RULES), (card.image.resample, filters)]
        for value, known in choices:
            if value not in known:
                raise ValueError(f"{value!r} is unknown")
        return card

    def write(self, model: onnx.ModelProto) -> None:
        """Store the card in the model, in place of any that it has."""
        entry = next((entry for entry in model.metadata_props if entry.key == KEY), None)
        entry = entry or model.metadata_props.add(key=KEY)
        fields = asdict(self)
        stored = {"version": VERSION, "task": fields.pop("task_name"), **fields}
        entry.value = json.dumps(stored, separators=(",", ":"))
