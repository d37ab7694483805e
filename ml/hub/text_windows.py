"""Cut a row that is longer than a model's limit into overlapping windows, and join their outputs.

The row is tokenised once, whole, and each window is a choice among its tokens: the special tokens
and the prompt, which every window repeats, and one stretch of the text.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ndspark.ml.tasks.entities import ScoredText
from ndspark.spark_ext.errors import UserError

_OVERLAP_SHARE = 8  # Neighbouring windows share an eighth of their tokens.
_MIN_OVERLAP = 16  # They share at least this many, unless that is over half of a window.


@dataclass(frozen=True, slots=True)
class Window:
    """One row for the model, which holds a stretch of a text."""

    cells: dict[str, np.ndarray]
    """The int64 array for each input of the model, not yet padded."""

    positions: np.ndarray
    """The index of each of its tokens among those of the whole row."""

    stretch: range
    """Those of `positions` that hold the text, and no special token or prompt."""

    start: int
    """The index in the text of its first character. `end` is that after its last."""

    end: int

    @property
    def token_count(self) -> int:
        """The number of the text's own tokens that it holds."""
        return len(self.stretch)


@dataclass(frozen=True, slots=True)
class WindowedText:
    """A row's tokens as if the model had no limit, and the windows in which the model reads it."""

    text: str
    """The text as it was given. A list of words is joined with spaces."""

    ids: np.ndarray
    """All of the row's tokens, the special ones and the prompt included."""

    offsets: np.ndarray
    """Each token's start and end in `text`. In a list of words, they are those of its word."""

    words: np.ndarray
    """The number of each token's word, or -1 for a token that is not from `text`."""

    windows: list[Window]
    """At least one window, in the order of the text."""

    cut_row: int = 0
    """The index of the window that equals the truncated row, if that was asked for."""

    side: int = 0
    """Which text of a pair `text` is."""

    cut: bool = False
    """Whether the other text of a pair lost tokens, to leave room for this one."""

    def join(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """Return an output for each of `ids`, from each window's output for each of its tokens."""
        if len(outputs) == 1:
            return outputs[0]
        joined = np.zeros((len(self.ids), *outputs[0].shape[1:]), outputs[0].dtype)
        joined[self.windows[0].positions] = outputs[0]
        for index, (before, window) in enumerate(itertools.pairwise(self.windows), 1):
            shared = range(window.stretch.start, before.stretch.stop)
            first = int(np.searchsorted(window.positions, shared.start))
            output = outputs[index][first : first + window.token_count]
            earlier = joined[shared.start : shared.stop]
            seam = _seam(self.words[shared.start : shared.stop], earlier, output[: len(shared)])
            joined[shared.start + seam : window.stretch.stop] = output[seam:]
        return joined

    def scored(self, outputs: Sequence[np.ndarray]) -> ScoredText:
        """Join the windows' outputs, and keep those of the text's own tokens."""
        own = slice(self.windows[0].stretch.start, self.windows[-1].stretch.stop)
        return ScoredText(self.text, self.join(outputs)[own], self.offsets[own], self.words[own])


@dataclass(frozen=True, slots=True)
class WindowLayout:
    """Where the parts of a whole row are among its tokens, and how many a window may hold."""

    limit: int | None
    cut_side: str
    prompted: range  # The text to cut into windows, with the prompt before it.
    own: range  # That text without the prompt.
    other: range  # The other text of a pair.

    def windowed(
        self,
        text: str,
        cells: dict[str, np.ndarray],
        offsets: np.ndarray,
        words: np.ndarray,
        side: int,
        with_cut_row: bool,
    ) -> WindowedText:
        """Cut a row into windows. `cells`, `offsets` and `words` have an entry for each token."""
        ids, own = cells["input_ids"], self.own
        everything = np.arange(len(ids))
        if self.limit is None or len(ids) <= self.limit:
            window = Window(cells, everything, own, 0, len(text))
            return WindowedText(text, ids, offsets, words, [window], side=side)

        special_count = len(ids) - len(self.prompted) - len(self.other)
        most = (self.limit - special_count) // 2
        lost = (
            self.other[: len(self.other) - most] if self.cut_side == "left" else self.other[most:]
        )
        lost = lost if len(self.other) > most else range(0)
        repeated = np.delete(everything, np.r_[own.start : own.stop, lost.start : lost.stop])
        room = self.limit - len(repeated)
        from_left = with_cut_row and self.cut_side == "left"
        found = _stretches(words[own.start : own.stop], room, with_cut_row and not from_left)
        stretches = [own[start:end] for start, end in found]
        choices = [np.union1d(repeated, stretch) for stretch in stretches]
        if from_left:
            # A row that is cut on the left loses its prompt first.
            cut_off = self.prompted[: len(ids) - self.limit]
            choices[-1] = np.delete(everything, cut_off)
            stretches[-1] = range(max(cut_off.stop, own.start), own.stop)

        windows = []
        for positions, stretch in zip(choices, stretches, strict=True):
            start = 0 if stretch.start == own.start else int(offsets[stretch.start, 0])
            end = len(text) if stretch.stop == own.stop else int(offsets[stretch.stop - 1, 1])
            own_cells = {name: cell[positions] for name, cell in cells.items()}
            windows.append(Window(own_cells, positions, stretch, start, end))
        cut_row = len(windows) - 1 if from_left else 0
        return WindowedText(text, ids, offsets, words, windows, cut_row, side, bool(lost))


def _seam(words: np.ndarray, earlier: np.ndarray, later: np.ndarray) -> int:
    """Return the token of an overlap from which on the later window's outputs are used.

    Near the middle, both windows have context. If they also choose the same classes for the words
    on both sides of the seam, it cannot split an entity that each of them sees as one.
    """
    middle = len(words) // 2
    starts = np.flatnonzero(np.diff(words)) + 1
    if earlier.ndim == 2 and len(starts) > 1:
        agree = earlier[starts].argmax(-1) == later[starts].argmax(-1)
        safe = starts[1:][agree[1:] & agree[:-1]]
        starts = safe if len(safe) else starts
    return int(starts[np.abs(starts - middle).argmin()]) if len(starts) else middle


def _stretches(words: np.ndarray, room: int, fill_first: bool) -> list[tuple[int, int]]:
    """Return the start and end of overlapping stretches of at most `room` tokens, that cover all.

    `words` has each token's word. A stretch starts and ends between two words, unless a word is
    very long. With `fill_first`, the first one has exactly `room` tokens, as a truncated row has.
    """
    if room < 1:
        raise UserError(
            "the prefix and the special tokens fill the model's limit, and leave no room for the "
            "text. Give a shorter prefix."
        )
    overlap = min(max(room // _OVERLAP_SHARE, _MIN_OVERLAP), room // 2)
    slack = (room - overlap) // 3  # If both ends move back this far, the stretches still advance.

    def word_start(token: int) -> int:
        nearby = range(token, token - slack - 1, -1)
        return next((index for index in nearby if words[index] != words[index - 1]), token)

    found: list[tuple[int, int]] = []
    start = 0
    while start + room < len(words):
        end = start + room if fill_first and not found else word_start(start + room)
        found.append((start, end))
        start = word_start(end - overlap)
    return [*found, (start, len(words))]
