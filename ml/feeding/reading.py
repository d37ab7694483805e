"""How a table's texts become the model's rows, where one row may become several.

A `TextReader` tokenises the texts, and says how to join the outputs again. The plain one, here,
makes one model row of each row. The others make more, and some of them wrap another reader:

- `pairs` runs an embedder's two texts apart.
- `long_texts` reads a text in windows, and pools them or keeps them as chunks.
- `hypotheses` pairs a text with each candidate label.
- `whole_texts` scores every token of a text, however long.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ndspark.ml.feeding import raw, token_ids
from ndspark.ml.feeding.batch import Expansion, RowFacts
from ndspark.ml.feeding.raw import PreparedRows, RawColumn
from ndspark.ml.graph.running.axes import Output
from ndspark.ml.hub.text import TextPrep
from ndspark.ml.tasks import Task
from ndspark.spark_ext.errors import UserError


class ModelRows(NamedTuple):
    """The tokens of the model's rows, and how those rows stand to the table's."""

    tokens: PreparedRows
    expansion: Expansion | None = None  # It is None if they are the same rows.

    def as_expansion(self) -> Expansion:
        """Return the expansion, or one that changes nothing if there is none."""
        facts = self.tokens.facts
        return self.expansion or Expansion(np.arange(len(facts)), facts, dict)

    def beside(self, others: PreparedRows) -> "ModelRows":
        """Add the inputs that come from no text. `others` has them for each of the table's rows."""
        tokens, expansion = self
        cells, photos = others
        if expansion:
            cells = {name: [rows[row] for row in expansion.owners] for name, rows in cells.items()}
        if expansion and photos:
            expansion = replace(expansion, facts=_with_sizes(expansion.facts, photos))
            photos = [photos[row] for row in expansion.owners]
        facts = _with_sizes(tokens.facts, photos) if photos else tokens.facts
        return ModelRows(PreparedRows(cells | tokens.cells, facts), expansion)


def _with_sizes(texts: Sequence[RowFacts], photos: Sequence[RowFacts]) -> list[RowFacts]:
    return [replace(text, size=photo.size) for text, photo in zip(texts, photos, strict=True)]


@dataclass(frozen=True)
class TextReader:
    """Turns columns of texts into the model's rows. It keeps no state, so threads may share it."""

    prep: TextPrep

    def read(self, texts: Sequence[RawColumn], given: Mapping[str, RawColumn]) -> ModelRows:
        """Read one column, or two as pairs. `given` has the columns that go with token ids."""
        raise NotImplementedError

    def results(self, outputs: Mapping[str, Output]) -> dict[str, Output]:
        """Describe what a table's row gets, for a model with these outputs."""
        return dict(outputs)

    def sources(self, results: Sequence[str]) -> list[str]:
        """Name the model's outputs from which these results are made."""
        return list(results)

    def room(self) -> int | None:
        """Return how many tokens a lone text and its prompt may have, or None for any number."""
        return raw.room(self.prep, is_pair=False)


@dataclass(frozen=True)
class PlainReader(TextReader):
    """Makes one model row of each row, cut at the model's limit. Token ids are only completed."""

    causal: bool
    may_trim: bool  # See `token_ids.complete`.
    has_prefix: bool  # Whether the prompt is the user's own, which must not be passed over.

    def read(self, texts: Sequence[RawColumn], given: Mapping[str, RawColumn]) -> ModelRows:
        self.check_prefix(texts[0])
        rows = texts[0].rows
        if len(texts) > 1 or not all(map(token_ids.is_token_ids, rows)):
            return ModelRows(raw.tokenize(self.prep, texts))
        return ModelRows(
            token_ids.complete(self.prep, rows, given, causal=self.causal, may_trim=self.may_trim)
        )

    def check_prefix(self, column: RawColumn) -> None:
        """Refuse cells that the user's prefix cannot be put before."""
        if self.has_prefix:
            require_texts(column, "a prefix")


def main_output(task: Task, outputs: Mapping[str, Output]) -> str:
    """Name the output that holds a task's result. It is the first, if none has the usual name."""
    return task.outputs[0] if task.outputs[0] in outputs else next(iter(outputs), "")


def holds_floats(output: Output) -> bool:
    return output.port.dtype is not None and output.port.dtype.kind == "f"


def require_texts(column: RawColumn, option: str) -> list[str]:
    """Return a column's texts, or refuse it on behalf of an option that only texts can have."""
    for cell in column.rows:
        if not isinstance(cell, str):
            raise UserError(
                f"column {column.name!r} holds {raw.describe(cell)}, but {option} needs whole "
                "texts. Choose a column of those, with --input or inputs=, or leave the option out."
            )
    return list(column.rows)
