"""A batch of model inputs, with what is needed to turn its outputs back into rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ndspark.ml.graph.running.rows import Rows


@dataclass(frozen=True, slots=True)
class RowFacts:
    """What preprocessing learned about one row's text or photo. Plain tensors keep the defaults."""

    size: tuple[int, int] | None = None  # The photo's height and width, before any resizing.
    tokens: np.ndarray | None = None  # The text's token ids, with only the padding that it had.
    words: np.ndarray | None = None  # For a list of words, the index of each token's word, or -1.
    cut: bool = False  # Whether the text was truncated at the model's limit.
    real: np.ndarray | None = None  # For a cell of token ids, which of `tokens` are not padding.
    trimmed: tuple[int, int] = (0, 0)  # How many of `tokens`, at each end, the model was not fed.
    windows: "tuple[Window, ...]" = ()  # The parts of a text that is returned as chunks.


class Window(NamedTuple):
    """A part of a text that fits the model's limit. `start` and `end` count characters."""

    text: str
    start: int
    end: int
    facts: RowFacts


@dataclass(frozen=True)
class Expansion:
    """How some rows of a table became a larger number of the model's rows. See `reading`."""

    owners: np.ndarray
    """For each of the model's rows, the index of the table's row that it came from."""

    facts: list[RowFacts]
    """Has an entry for each of the table's rows."""

    join: Callable[[Mapping[str, Rows]], dict[str, Rows]]
    """Turns the outputs for the model's rows into the results for the table's."""


@dataclass(frozen=True)
class Batch:
    """The inputs for one run of a model.

    The real rows come first. If the export fixed a larger batch size, copies of the last row fill
    the rest. Those are called filler rows.
    """

    feeds: dict[str, np.ndarray]
    """The tensor for each input, as onnxruntime takes them."""

    mask: np.ndarray
    """Has the shape (rows,) or (rows, tokens), and is false on padding and on filler rows."""

    rows: np.ndarray
    """The index of each real row among the cells that the batch was made from."""

    facts: Sequence[RowFacts] = ()
    """Has an entry for each real row."""

    expansion: Expansion | None = None
    """Is set if a table's row may be several of the model's. `rows` may then repeat an index."""

    model_rows: np.ndarray | None = None
    """With an `expansion`, the index of each real row among the model's rows."""

    lengths: np.ndarray | None = None
    """The length of each real row before padding, or None if no row was padded."""

    width: int = 0
    """The length that the rows were padded to."""

    trimmable_inputs: tuple[str, ...] = ()
    """The inputs that were padded only to share this batch, and not to a length that is fixed."""

    stacked: bool = True
    """Is false if the model has no batch axis, so that the feeds are one row's cells."""

    fixed_size: int = 1
    """The batch size that the export fixed, or 1 if it fixed none."""

    batch_axes: Mapping[str, int] = field(default_factory=dict)
    """For each feed that does not have its rows on the first axis, the axis that has them."""

    def rows_first(self, name: str) -> np.ndarray:
        """Return one input's feed, with its batch axis in front."""
        return move_axis(self.feeds[name], self.batch_axes.get(name, 0), 0)

    @property
    def real(self) -> np.ndarray:
        """A flag for each row of the feeds, which is false for filler rows."""
        return np.arange(len(self.mask)) < len(self.rows)

    def only(self, index: int, size: int | None = None, *, trim: bool = True) -> "Batch":
        """Return a batch whose only real row is row `index` of this one.

        It holds `size` copies of that row, by default as few as the model takes. `trim` removes
        the padding that the row needed only to share this batch.
        """
        size = size or self.fixed_size
        if not self.stacked or len(self.mask) == size == 1:
            return self
        row = slice(index, index + 1)
        feeds = {name: repeated(self.rows_first(name)[row], size) for name in self.feeds}
        mask = np.zeros((size, *self.mask.shape[1:]), bool)
        mask[0] = self.mask[index]  # The other copies are filler rows.
        lengths = None if self.lengths is None else self.lengths[row]
        width = self.width
        if trim and lengths is not None and self.trimmable_inputs:
            width = max(int(lengths[0]), 1)  # Models fail on a text of no tokens.
            mask = mask[:, :width]
            for name in self.trimmable_inputs:
                feeds[name] = feeds[name][:, :width]
        for name, axis in self.batch_axes.items():
            feeds[name] = move_axis(feeds[name], 0, axis)
        return replace(
            self,
            feeds=feeds,
            mask=mask,
            rows=self.rows[row],
            model_rows=None if self.model_rows is None else self.model_rows[row],
            facts=self.facts[row],
            lengths=lengths,
            width=width,
        )


def repeated(row: np.ndarray, size: int) -> np.ndarray:
    """Return a batch of one row as `size` copies of it, which take no memory of their own."""
    return row if size == 1 else np.broadcast_to(row, (size, *row.shape[1:]))


def move_axis(tensor: np.ndarray, source: int, destination: int) -> np.ndarray:
    """Move an axis. NumPy takes longer to move none than a tiny model takes to run."""
    return tensor if source == destination else np.moveaxis(tensor, source, destination)
