"""A model's card: its task, its preprocessing and its class names, which an export stores in it.

It is one JSON object in the ONNX metadata, under `KEY`. It holds data and never code.
"""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import onnx

from ndspark.ml import tasks
from ndspark.ml.hub.card_checks import check_values
from ndspark.ml.hub.pixels import ImagePrep
from ndspark.ml.hub.text import TextPrep
from ndspark.ml.tasks import Task
from ndspark.ml.tasks.regression import SigmoidRegression
from ndspark.spark_ext.errors import UserError

# `ml.graph.composing.cards` and `spark_ext.functions` read the stored JSON, and repeat these two.
KEY = "ndspark.card"
VERSION = 2

# These fields came with version 2. Each is stored only if it is set, and a card with none of them
# is stored as version 1, so that older releases can read every card that they would understand.
# Each is given with its section, or with None if it is the card's own.
_VERSION_2_FIELDS = (
    ("image", "reduce_labels"),
    ("text", "never_pad"),
    (None, "pooling_skips_prompt"),
    (None, "prompts"),
    (None, "similarity"),
)


@dataclass(frozen=True)
class Card:
    """What lets a model take raw texts or photos, and says what its outputs mean."""

    task_name: str | None
    """It is None for ONNX from elsewhere that was given a preprocessor and no task."""

    classes: tuple[str, ...] | None = None
    """The name of each class, in the order of the output."""

    text: TextPrep | None = None
    image: ImagePrep | None = None

    problem: str = Task.problem
    """Chooses among the tasks that share `task_name`, such as single-label and multi-label."""

    source: str | None = None
    """The hub name and commit that it was exported from, if any."""

    pooling_skips_prompt: bool = False
    """Whether its pooling leaves out a prompt's tokens, whose number is fixed in its graph."""

    prompts: dict[str, str] | None = field(default=None, hash=False)
    """A sentence-transformers model's named prompts, such as that for queries."""

    similarity: str | None = None
    """How sentence-transformers compares the model's embeddings, if not by their cosine."""

    @property
    def task(self) -> Task | None:
        return None if self.task_name is None else tasks.find(self.task_name, self.problem)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The model inputs that the preprocessing feeds."""
        text_inputs = self.text.inputs if self.text else ()
        image_inputs = self.image.inputs if self.image else ()
        return text_inputs + image_inputs

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "Card | None":
        """Return the model's card, or None if it has none."""
        entry = _find_entry(model)
        if entry is None:
            return None
        try:
            fields = _lists_to_tuples(json.loads(entry.value))
            version = fields.pop("version")
            if type(version) is not int or version < 1:
                raise ValueError(f"version is {version!r:.60}, expected a whole number from 1")
            if version <= VERSION:
                return cls._from_fields(**fields)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise UserError(
                f"the model's {KEY} metadata is damaged ({error}). Export the model again."
            ) from None
        raise UserError(
            f"the model's {KEY} metadata has version {version}, and this ndspark reads up to "
            f"{VERSION}. Upgrade ndspark."
        )

    @classmethod
    def _from_fields(cls, task: Any, text: Any = None, image: Any = None, **others: Any) -> "Card":
        """Build a card from its stored fields. One that is missing, unknown or wrong raises."""
        card = cls(
            task,
            text=None if text is None else TextPrep(**text),
            image=None if image is None else ImagePrep(**_lists_to_tuples(image)),
            **others,
        )
        check_values(card)
        return card

    def write(self, model: onnx.ModelProto) -> None:
        """Store the card in the model, in place of any that it has."""
        entry = _find_entry(model)
        if entry is None:
            entry = model.metadata_props.add(key=KEY)
        fields = asdict(self)
        version = 2 if self.problem == SigmoidRegression.problem else 1
        for section_name, name in _VERSION_2_FIELDS:
            section = fields[section_name] if section_name else fields
            if section and section[name]:
                version = 2
            elif section:
                del section[name]
        stored = {"version": version, "task": fields.pop("task_name"), **fields}
        entry.value = json.dumps(stored, separators=(",", ":"))


def _find_entry(model: onnx.ModelProto) -> onnx.StringStringEntryProto | None:
    return next((entry for entry in model.metadata_props if entry.key == KEY), None)


def _lists_to_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    """Restore the tuples that JSON turned into lists."""
    return {
        name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
    }
