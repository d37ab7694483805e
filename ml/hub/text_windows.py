"""Cut a text's tokens into overlapping windows that fit a model, and join the windows' outputs.

The text is tokenised once, whole, and each window is a choice among its tokens: the special tokens
and the prompt, which every window repeats, and one stretch of the text.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ndspark.ml.tasks.entities import ScoredText
from ndspark.spark_ext.errors import UserError

_OVERLAP_SHARE = 8  # Neighbouring windows share an eighth of their tokens.
_MIN_OVERLAP = 16  # They share at least this many, unless that is over half of a window.


class WholeRow(NamedTuple):
    """A row's tokens as if the model had no limit. Each array has an entry for each token."""

    text: str
    """The text as it was given. A list of words is joined with spaces."""

    cells: dict[str, np.ndarray]
    """The int64 array for each input of the model, special tokens and the prompt included."""

    offsets: np.ndarray
    """Each token's start and end in `text`. In a list of words, they are those of its word."""

    words: np.ndarray
    """The number of each token's word, or -1 for a token that is not from `text`."""

    own: range
    """The positions of the tokens that are from `text`."""

    prompt_start: int
    """The position of the prompt's first token. With no prompt, it is that of the text's."""

    word_count: int | None
    """The number of words, if the text was given as a list of them. Some may have no token."""


class TokenWindow(NamedTuple):
    """One row for the model, which holds a stretch of a text."""

    cells: dict[str, np.ndarray]  # The tokens for each input of the model, not yet padded.
    positions: np.ndarray  # Where each of those is in the whole row.
    stretch: range  # Those of the positions that hold the text.


class WindowedText(NamedTuple):
    """A whole row, and the one or more windows in which a model reads it, in the text's order."""

    row: WholeRow
    windows: list[TokenWindow]
    cut_row: int = 0  # The index of the window that equals the row when it is cut at the limit.

    def scored(self, outputs: Sequence[np.ndarray]) -> ScoredText:
        """Return one output for each of the text's tokens, from each window's outputs."""
        row = self.row
        own = slice(row.own.start, row.own.stop)
        scores = outputs[0] if len(outputs) == 1 else self._joined(outputs)
        return ScoredText(row.text, scores[own], row.offsets[own], row.words[own], row.word_count)

    def _joined(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        words = self.row.words
        joined = np.zeros((len(words), *outputs[0].shape[1:]), outputs[0].dtype)
        joined[self.windows[0].positions] = outputs[0]
        neighbours = itertools.pairwise(self.windows)
        for (before, window), output in zip(neighbours, outputs[1:], strict=True):
            start, overlap_end = window.stretch.start, before.stretch.stop
            of_text = output[np.searchsorted(window.positions, start) :][: len(window.stretch)]
            shared = slice(start, overlap_end)
            seam = _seam(words[shared], joined[shared], of_text[: overlap_end - start])
            joined[start + seam : window.stretch.stop] = of_text[seam:]
        return joined


def cut_into_windows(row: WholeRow, limit: int | None, cut_side: str) -> WindowedText:
    """Return windows of at most `limit` tokens, which between them hold all of a row's text."""
    everything, own = np.arange(len(row.words)), row.own
    if limit is None or len(everything) <= limit:
        return WindowedText(row, [TokenWindow(row.cells, everything, own)])

    before, after = everything[: own.start], everything[own.stop :]
    room = limit - len(before) - len(after)
    if room < 1:
        raise UserError(
            f"the prefix and the special tokens fill the model's limit of {limit} tokens, and "
            "leave no room for the text. Give a shorter prefix."
        )

    def window(stretch: range, leading: np.ndarray = before) -> TokenWindow:
        positions = np.concatenate([leading, everything[stretch.start : stretch.stop], after])
        cells = {name: cell[positions] for name, cell in row.cells.items()}
        return TokenWindow(cells, positions, stretch)

    bounds = _stretches(row.words[own.start : own.stop], room, fill_first=cut_side == "right")
    windows = [window(own[start:end]) for start, end in bounds]
    if cut_side == "right":
        return WindowedText(row, windows)
    # A row that is cut on the left is full, and loses its prompt first.
    first_kept = row.prompt_start + len(everything) - limit
    leading = np.concatenate([before[: row.prompt_start], before[first_kept:]])
    windows[-1] = window(range(max(first_kept, own.start), own.stop), leading)
    return WindowedText(row, windows, cut_row=len(windows) - 1)


def _stretches(words: np.ndarray, room: int, *, fill_first: bool) -> list[tuple[int, int]]:
    """Return the start and end of overlapping stretches of at most `room` tokens, that cover all.

    `words` has each token's word. A stretch starts and ends between two words, unless a word is
    very long. With `fill_first`, the first one has exactly `room` tokens, as a truncated row has.
    """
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


def _seam(words: np.ndarray, earlier: np.ndarray, later: np.ndarray) -> int:
    """Return the token of an overlap from which on the later window's outputs are used.

    Near the middle, both windows have context. If they also choose the same classes for the words
    on both sides of the seam, it cannot split an entity that each of them sees as one.
    """
    middle = len(words) // 2
    starts = np.flatnonzero(np.diff(words)) + 1
    if not len(starts):
        return middle
    agree = _classes(earlier[starts]) == _classes(later[starts])
    safe = starts[1:][agree[1:] & agree[:-1]]
    choices = safe if len(safe) else starts
    return int(choices[np.abs(choices - middle).argmin()])


def _classes(outputs: np.ndarray) -> np.ndarray:
    """Return each token's class, from its scores, or from an output that is the class itself."""
    by_token = outputs.reshape(len(outputs), -1)
    return by_token.argmax(1) if by_token.shape[1] > 1 else by_token[:, 0]
