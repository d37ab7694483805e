"""How far two taggers agree, where there are no labels to judge them by.

Most words are part of no entity, so two models may agree on nearly every token and still find quite
different entities.
"""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndspark.ml.metrics.bound_metric import MeanMetric
from ndspark.ml.metrics.contributions import Contributions, Observation
from ndspark.ml.metrics.kinds.entities import Entities, f1_terms, tagged_entities
from ndspark.ml.metrics.kinds.similarity import VectorReader
from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.metrics.row_errors import RowCaption, RowErrors
from ndspark.ml.tasks.answers import AnswerSetup, class_name
from ndspark.ml.tasks.entities import ScoredText, entities_of

_MAX_CAPTION_LENGTH = 400


class EntityAgreement(MeanMetric):
    """The share of two models' entities that the other finds too, with the same type and ends."""

    needs_label = False
    reads_whole_texts = True
    undefined = (
        "the baseline finds no entity in these rows, so there is none to agree on. Give other "
        "rows, or compare the tokens' scores, with --metric divergence or metrics='divergence'."
    )

    def __init__(self, output: str, baseline_output: str, classes: Sequence[str]) -> None:
        self.output = output
        self.baseline_output = baseline_output
        self.classes = classes
        self.outputs = (output,)

    def read(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        """Return for each row how many of both models' entities are matched, and how many exist."""
        baseline = predictions.baseline or predictions  # The baseline itself is a perfect match.
        baseline_output = self.baseline_output if predictions.baseline else self.output
        sides = [(baseline, baseline_output), (predictions, self.output)]
        has_texts = all(side.whole_text(output, 0) is not None for side, output in sides)
        find = self._in_texts if has_texts else self._in_tokens
        expected, found = (find(side, output) for side, output in sides)
        return f1_terms(expected, found, predictions.count)

    def _in_texts(self, predictions: Predictions, output: str) -> Entities:
        """Return the entities that `predict` gives, whose ends are characters."""
        predictions.read_with(VectorReader(output))  # This refuses NaN.
        by_row = self._entities_of(predictions.whole_texts[output])
        return {
            (row, entity["type"], entity["start"], entity["end"])
            for row, entities in enumerate(by_row)
            for entity in entities or ()
        }

    def _entities_of(self, texts: Sequence[ScoredText]) -> list[Any]:
        setup = AnswerSetup(self.output, self.classes, is_decided=texts[0].scores.dtype.kind != "f")
        return entities_of(texts, setup).to_pylist()

    def _in_tokens(self, predictions: Predictions, output: str) -> Entities:
        """Return the entities of rows that have no text, in which each token counts as a word."""
        vectors, rows = predictions.read_with(VectorReader(output))
        classes = vectors.argmax(1) if vectors.shape[1] > 1 else vectors[:, 0].astype(np.int64)
        numbers = range(classes.max(initial=0) + 1)
        return tagged_entities([class_name(one, self.classes) for one in numbers], classes, rows)

    def observe(self, predictions: Predictions) -> Observation:
        return {(): Contributions.one_per_row(*predictions.read_with(self))}

    def row_errors(self, predictions: Predictions) -> RowErrors:
        matched, total = predictions.read_with(self)

        def caption(row: int) -> RowCaption:
            """Name the entities that this model finds, or count them if the row has no text."""
            text = predictions.whole_text(self.output, row)
            if text is None:
                return RowCaption(f"{matched[row]} of {total[row]} entities are matched")
            (found,) = self._entities_of([text])
            names = ", ".join(f"{one['text']} ({one['type']})" for one in found or ())
            return RowCaption(textwrap.shorten(names or "no entity", _MAX_CAPTION_LENGTH))

        return RowErrors((total - matched).astype(float), caption)
