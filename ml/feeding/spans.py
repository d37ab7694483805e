"""Divide a long text into overlapping spans of characters, each of which fits a model's limit.

A span is a text in its own right, so a chunk's outputs are those that its text would get alone.
Spans end between words, and are of about equal length, so that the last is no mere scrap.
"""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ndspark.ml.hub.text import TextPrep
from ndspark.ml.hub.tokenizer_versions import library_errors
from ndspark.spark_ext.errors import UserError

# A piece is a word with the white space before it. A run of many tokens with no space, as in
# Chinese, is divided into pieces of `_SHORT_PIECE` characters.
_PIECE = re.compile(r"\s{1,1024}\S{0,1024}|\S{1,1024}")
_SHORT_PIECE = 24
_OVERLAP = 1 / 8  # Neighbouring spans share up to this much of the room.
_REMEMBERED_PIECES = 2**16


class Span(NamedTuple):
    start: int
    end: int
    tokens: int  # How many tokens it has, without those of the prompt.


class SpanFinder:
    """Finds the spans of some texts for one tokeniser. It remembers each word's count of tokens."""

    def __init__(self, prep: TextPrep) -> None:
        self._prep = prep
        tokenizer = prep.load().tokenizer
        self._special_tokens = tokenizer.special_token_count(False)
        self._count_piece = functools.lru_cache(_REMEMBERED_PIECES)(
            lambda piece: len(tokenizer.ids(piece))
        )
        self.prompt_tokens = self.count("")

    def without_prompt(self) -> "SpanFinder":
        return SpanFinder(replace(self._prep, prompt=""))

    def count(self, text: str) -> int:
        """Return how many tokens a text and the prompt have, or one too many if they are cut."""
        encoded = self._prep.encode([text])
        return len(encoded.cells["input_ids"][0]) - self._special_tokens + int(encoded.cut[0])

    def spans(self, text: str, room: int | None) -> list[Span]:
        """Cover a text with spans, each of which has at most `room` tokens, the prompt included."""
        tokens = self.count(text)
        if room is None or tokens <= room:
            return [Span(0, len(text), tokens - self.prompt_tokens)]
        if room <= self.prompt_tokens:
            raise UserError(
                f"the prompt {self._prep.prompt!r:.60} takes all the {room} tokens that a window "
                "may have. Give a shorter prefix."
            )
        return list(self._divide(text, room - self.prompt_tokens))

    def _divide(self, text: str, room: int) -> Iterator[Span]:
        """Yield the spans of a text that has more than `room` tokens of its own."""
        with library_errors("the model's tokeniser failed"):
            sizes = (size for one in _PIECE.finditer(text) for size in self._sizes(one[0], room))
            pieces = np.fromiter(sizes, (np.int64, 2))
        # These are the characters and the tokens that come before each piece, and before the end.
        characters, tokens = (np.append(0, column.cumsum()) for column in pieces.T)
        overlap = int(room * _OVERLAP)
        first = covered = 0  # The next span's first piece, and the first that is in no span yet.
        while covered < len(pieces):
            stop = max(_balanced_stop(tokens, first, room, overlap), covered + 1)
            # A word may have other tokens in a text than alone, so the real count has the last say.
            while True:
                start, end = int(characters[first]), int(characters[stop])
                if first < covered:  # The span before has the white space that this starts with.
                    shared = text[start : characters[covered]]
                    start += len(shared) - len(shared.lstrip())
                count = self.count(text[start:end]) - self.prompt_tokens
                if count <= room or stop == first + 1:
                    break
                if stop > covered + 1:
                    stop -= math.ceil((stop - covered) / 16)
                else:
                    first = covered
            yield Span(start, end, count)
            first = max(int(np.searchsorted(tokens, tokens[stop] - overlap)), first + 1)
            covered = stop

    def _sizes(self, piece: str, room: int) -> Iterator[tuple[int, int]]:
        """Yield a piece's characters and tokens, or those of its parts if it is too long."""
        tokens = self._count_piece(piece)
        if tokens <= min(room, _SHORT_PIECE) or len(piece) == 1:
            yield len(piece), tokens
            return
        step = min(len(piece) // 2, _SHORT_PIECE)
        for start in range(0, len(piece), step):
            yield from self._sizes(piece[start : start + step], room)


def _balanced_stop(tokens: np.ndarray, first: int, room: int, overlap: int) -> int:
    """Return the piece before which a span should end, to share the rest of the text evenly."""
    remaining = int(tokens[-1] - tokens[first])
    if remaining <= room:
        return len(tokens) - 1
    span_count = math.ceil((remaining - overlap) / (room - overlap))
    even_share = overlap + math.ceil((remaining - overlap) / span_count)
    furthest = np.searchsorted(tokens, tokens[first] + room, side="right") - 1
    return int(min(np.searchsorted(tokens, tokens[first] + even_share), furthest))
