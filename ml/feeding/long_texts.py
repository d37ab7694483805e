"""Read a long text in windows, and either pool their outputs or return them as chunks."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ndspark.ml.feeding import raw
from ndspark.ml.feeding.batch import Expansion, RowFacts, Window
from ndspark.ml.feeding.raw import RawColumn
from ndspark.ml.feeding.reading import ModelRows, TextReader, holds_floats, require_texts
from ndspark.ml.feeding.spans import Span, SpanFinder
from ndspark.ml.graph.running.axes import Output
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.tasks import probabilities
from ndspark.ml.tasks.entities import WHOLE_TEXT, ScoredText
from ndspark.spark_ext.numeric import vectors

_UNIT_TOLERANCE = 1e-2  # A vector of half floats is this near to a length of 1, once normalised.


@dataclass(frozen=True)
class _DividedRow:
    """One row's text, or pair of texts, with the spans of the text that is read in windows."""

    texts: Sequence[str]
    divided: int  # Which of `texts` that is.
    spans: Sequence[Span]

    def windows_of(self, index: int) -> list[str]:
        """Return what each window has of one of the texts. The other of a pair is always whole."""
        text = self.texts[index]
        if index != self.divided:
            return [text] * len(self.spans)
        return [text[span.start : span.end] for span in self.spans]


@dataclass(frozen=True)
class WindowReader(TextReader):
    """Has the `inner` reader read each window as if it were a row. Subclasses join the windows."""

    inner: TextReader

    def read(self, texts: Sequence[RawColumn], given: Mapping[str, RawColumn]) -> ModelRows:
        rows = self._divide([require_texts(column, "reading in windows") for column in texts])
        columns = [
            RawColumn(column.name, [text for row in rows for text in row.windows_of(index)])
            for index, column in enumerate(texts)
        ]
        model_rows = self.inner.read(columns, {})
        windows = model_rows.as_expansion()
        counts = [len(row.spans) for row in rows]
        bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
        places = [slice(start, stop) for start, stop in bounds]  # Each row's, among all windows.
        facts = [
            self._row_facts(row, windows.facts[place])
            for row, place in zip(rows, places, strict=True)
        ]
        owners = np.arange(len(rows)).repeat(counts)[windows.owners]
        join = partial(self._join, windows, rows, places)
        return ModelRows(model_rows.tokens, Expansion(owners, facts, join))

    def _divide(self, columns: Sequence[Sequence[str]]) -> list[_DividedRow]:
        finder = SpanFinder(self.prep)
        if len(columns) == 1:
            room = self.inner.room()
            return [_DividedRow([text], 0, finder.spans(text, room)) for text in columns[0]]
        finders = finder, finder.without_prompt()  # Only the first text of a pair has the prompt.
        shared_room = raw.room(self.prep, is_pair=True)
        rows = []
        for pair in zip(*columns, strict=True):
            divided = self._text_to_divide(*pair)
            room = None
            if shared_room is not None:
                # If the other text wants more than half of the room, the tokeniser cuts it.
                other_tokens = finders[1 - divided].count(pair[1 - divided])
                room = max(shared_room - other_tokens, shared_room // 2)
            rows.append(_DividedRow(pair, divided, finders[divided].spans(pair[divided], room)))
        return rows

    def _join(
        self,
        windows: Expansion,
        rows: Sequence[_DividedRow],
        places: Sequence[slice],
        outputs: Mapping[str, Rows],
    ) -> dict[str, Rows]:
        return {
            name: self._join_output(name, [values[place] for place in places], rows)
            for name, values in windows.join(outputs).items()
        }

    def results(self, outputs: Mapping[str, Output]) -> dict[str, Output]:
        return self.inner.results(outputs)

    def sources(self, results: Sequence[str]) -> list[str]:
        return self.inner.sources(results)

    def _text_to_divide(self, first: str, second: str) -> int:
        """Say which text of a pair is read in windows."""
        raise NotImplementedError

    def _row_facts(self, row: _DividedRow, of_windows: Sequence[RowFacts]) -> RowFacts:
        """Return a row's facts. It is cut only if a window is, as the other of a pair may be."""
        return replace(of_windows[0], cut=any(facts.cut for facts in of_windows))

    def _join_output(self, name: str, values: list[Rows], rows: Sequence[_DividedRow]) -> Rows:
        """Return an output for each row, from its value for each of the row's windows."""
        raise NotImplementedError


@dataclass(frozen=True)
class MeanReader(WindowReader):
    """Gives a row the mean of its windows' outputs, each weighted by its number of tokens."""

    main_output: str
    keeps_unit_length: bool  # Whether the mean of vectors of length 1 is scaled back to 1.
    ends_in_log_softmax: bool  # The main output's mean is then normalised again.

    def results(self, outputs: Mapping[str, Output]) -> dict[str, Output]:
        """Leave out what has no mean: whole numbers, and values for each token."""
        return {
            name: output
            for name, output in self.inner.results(outputs).items()
            if holds_floats(output) and (name == self.main_output or not output.free)
        }

    def _text_to_divide(self, first: str, second: str) -> int:
        return 0 if len(first) > len(second) else 1

    def _join_output(self, name: str, values: list[Rows], rows: Sequence[_DividedRow]) -> Rows:
        by_row = zip(values, rows, strict=True)
        return np.stack([self._pool(name, one, row.spans) for one, row in by_row])

    def _pool(self, name: str, values: Rows, spans: Sequence[Span]) -> np.ndarray:
        if len(values) == 1:
            return values[0]
        stacked = np.asarray(values)  # (windows, ...)
        floats = stacked.astype(np.float64)
        mean = np.average(floats, axis=0, weights=[max(span.tokens, 1) for span in spans])
        if self.keeps_unit_length and floats.ndim == 2:
            lengths = np.linalg.norm(floats, axis=1)
            if np.allclose(lengths, 1, atol=_UNIT_TOLERANCE):
                mean = vectors.l2_normalize(mean)
        if self.ends_in_log_softmax and name == self.main_output and mean.size > 1:
            mean = probabilities.log_softmax(mean)
        return np.asarray(mean, stacked.dtype)


@dataclass(frozen=True)
class ChunkReader(WindowReader):
    """Gives a row the outputs of all its windows, and lists those in `RowFacts.windows`."""

    def _text_to_divide(self, first: str, second: str) -> int:
        return 1  # The offsets of all rows must refer to one column, and a passage comes second.

    def _row_facts(self, row: _DividedRow, of_windows: Sequence[RowFacts]) -> RowFacts:
        parts = zip(row.windows_of(row.divided), row.spans, of_windows, strict=True)
        windows = tuple(Window(text, span.start, span.end, facts) for text, span, facts in parts)
        return replace(super()._row_facts(row, of_windows), windows=windows)

    def _join_output(self, name: str, values: list[Rows], rows: Sequence[_DividedRow]) -> Rows:
        if name != WHOLE_TEXT:
            return list(values)
        return [
            [
                _moved(text, span.start, row.texts[0])
                for text, span in zip(one, row.spans, strict=True)
            ]
            for one, row in zip(values, rows, strict=True)
        ]


def _moved(window: ScoredText, start: int, whole_text: str) -> ScoredText:
    """Return a window's scores with offsets in the whole text, where the window is at `start`."""
    return window._replace(text=whole_text, offsets=window.offsets + start)
