"""Score every token of a text, by running the model on overlapping windows of its tokens.

The model's own outputs stay cut at its limit. One of the windows is exactly the cut text, so those
cost no further run.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ndspark.ml.feeding import raw, token_ids
from ndspark.ml.feeding.batch import Expansion, RowFacts
from ndspark.ml.feeding.raw import PreparedRows, RawColumn
from ndspark.ml.feeding.reading import ModelRows, PlainReader, TextReader
from ndspark.ml.graph.model.binding import Port
from ndspark.ml.graph.running.axes import Output
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.hub.text_windows import WindowedText
from ndspark.ml.tasks.entities import WHOLE_TEXT

__all__ = ["WHOLE_TEXT", "WHOLE_TEXT_OUTPUT", "WholeTextReader"]

WHOLE_TEXT_OUTPUT = Output(Port(WHOLE_TEXT, None, None), rank=None, has_rows=True, alone=False)
"""It is a `ScoredText` for each row, or None for a row of token ids, which has no text."""


@dataclass(frozen=True)
class WholeTextReader(TextReader):
    """Adds `WHOLE_TEXT` to the outputs that the `plain` reader would give."""

    plain: PlainReader
    source: str  # The model's output that has the scores of each token.

    def read(self, texts: Sequence[RawColumn], given: Mapping[str, RawColumn]) -> ModelRows:
        (column,) = texts
        if all(map(token_ids.is_token_ids, column.rows)):
            rows = self.plain.read(texts, given)
            return ModelRows(rows.tokens, replace(rows.as_expansion(), join=_with_no_texts))
        self.plain.check_prefix(column)
        cells = raw.as_texts(column)
        windowed = self.prep.windows(cells)
        windows = [window.cells for text in windowed for window in text.windows]
        tokens = PreparedRows(
            {name: [window[name] for window in windows] for name in self.prep.inputs},
            [RowFacts(tokens=window["input_ids"]) for window in windows],
        )
        owners = np.arange(len(windowed)).repeat([len(text.windows) for text in windowed])
        facts = list(map(_facts_of_cut_row, cells, windowed))
        return ModelRows(tokens, Expansion(owners, facts, partial(self._join, windowed, owners)))

    def _join(
        self, windowed: Sequence[WindowedText], owners: np.ndarray, outputs: Mapping[str, Rows]
    ) -> dict[str, Rows]:
        firsts = np.searchsorted(owners, range(len(windowed))).tolist()
        joined: dict[str, Rows] = {
            name: [rows[first + text.cut_row] for first, text in zip(firsts, windowed, strict=True)]
            for name, rows in outputs.items()
        }
        if (scores := outputs.get(self.source)) is not None:
            joined[WHOLE_TEXT] = [
                text.scored(list(scores[first : first + len(text.windows)]))
                for first, text in zip(firsts, windowed, strict=True)
            ]
        return joined

    def sources(self, results: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(self.source if name == WHOLE_TEXT else name for name in results))


def _with_no_texts(outputs: Mapping[str, Rows]) -> dict[str, Rows]:
    return {**outputs, WHOLE_TEXT: [None] * len(next(iter(outputs.values())))}


def _facts_of_cut_row(cell: str | Sequence[str], text: WindowedText) -> RowFacts:
    window = text.windows[text.cut_row]
    words = None if isinstance(cell, str) else text.row.words[window.positions]
    return RowFacts(tokens=window.cells["input_ids"], words=words, cut=len(text.windows) > 1)
