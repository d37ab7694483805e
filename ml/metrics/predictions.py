"""A model's predictions for a chunk of rows, with the labels. Every metric starts from these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np

from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.tasks.base import PhotoSize
from ndspark.ml.tasks.entities import WHOLE_TEXT, ScoredText

PIXEL_MASK = "pixel_mask"  # transformers gives this name to the input that marks padded pixels.

Parsed = TypeVar("Parsed", covariant=True)


class PredictionReader(Protocol[Parsed]):
    """Turns raw predictions into what a metric works on, such as classes or boxes.

    A reader must be hashable. Readers that are equal share one result.
    """

    def read(self, predictions: "Predictions") -> Parsed: ...


def whole_texts_of(feeder: Feeder, outputs: Mapping[str, Rows]) -> dict[str, Rows]:
    """Return `Predictions.whole_texts`, from the outputs that a feeder has gathered."""
    if WHOLE_TEXT not in outputs:
        return {}
    return dict.fromkeys(feeder.outputs_needed_for([WHOLE_TEXT]), outputs[WHOLE_TEXT])


@dataclass
class Predictions:
    """One model's outputs for a chunk of rows, and all else that metrics need of those rows."""

    count: int
    """The number of rows."""

    outputs: Mapping[str, Rows]
    labels: Rows | None = None

    facts: Sequence[Any] = ()
    """What preprocessing noted of each row, such as its tokens. It is empty if there was none."""

    inputs: Mapping[str, Rows] = field(default_factory=dict)
    """The model's inputs that the table gave as tensors, such as token ids and attention masks."""

    sizes: Any = ()
    """Each photo's height and width, indexed by row. It is used where `facts` have no size."""

    order: np.ndarray | None = None
    """Each photo's id, by which COCO orders the boxes that have equal scores."""

    baseline: "Predictions | None" = None
    """The baseline's predictions for the same rows, if these are a candidate's."""

    whole_texts: Mapping[str, Any] = field(default_factory=dict)
    """For an output that was read in windows, a `ScoredText` or None for each row."""

    _cache: dict[Any, Any] = field(default_factory=dict)

    def read_with(self, reader: PredictionReader[Parsed]) -> Parsed:
        """Return what a reader makes of the rows. It reads once, however many metrics ask."""
        if reader not in self._cache:
            self._cache[reader] = reader.read(self)
        return self._cache[reader]

    def required_labels(self) -> Rows:
        """Return the labels, for a metric that is never run without them."""
        assert self.labels is not None
        return self.labels

    def photo_size(self, row: int) -> PhotoSize | None:
        """Return the height and width of a row's photo before any resizing, if they are known."""
        if self.facts and self.facts[row].size:
            return self.facts[row].size
        return self.sizes[row] if self.sizes else None

    def token_ids(self, row: int) -> np.ndarray | None:
        """Return a row's token ids, if the model's own tokenizer made them."""
        return self.facts[row].tokens if self.facts else None

    def word_ids(self, row: int) -> np.ndarray | None:
        """Return each token's word, or -1 for a special token, if the input was a list of words."""
        return self.facts[row].words if self.facts else None

    def whole_text(self, output: str, row: int) -> ScoredText | None:
        """Return an output for every token of a row's text, past the model's limit too, if any."""
        return self.whole_texts[output][row] if output in self.whole_texts else None

    def was_truncated(self, row: int) -> bool:
        """Say whether a row's text was cut at the model's limit."""
        return bool(self.facts and self.facts[row].cut)

    def attention_mask(self, row: int, length: int) -> np.ndarray:
        """Return which of a row's `length` tokens are real, and not padding that the table holds.

        An input with "pad" in its name is passed over, since a padding mask marks the opposite.
        """
        is_real = self.facts[row].real if self.facts else None
        if is_real is not None and len(is_real) == length:
            return is_real
        for name, rows in self.inputs.items():
            is_attention_mask = "mask" in name.lower() and "pad" not in name.lower()
            if is_attention_mask and np.size(rows[row]) == length:
                return np.ravel(rows[row]) != 0
        return np.ones(length, bool)

    def pixel_mask(self, row: int) -> np.ndarray | None:
        """Return which of a row's pixels are real, if the table holds padded photos and says so."""
        return np.asarray(self.inputs[PIXEL_MASK][row]) != 0 if PIXEL_MASK in self.inputs else None
