"""Shorten a long text before it is tokenised, without changing the tokens that the model keeps.

A tokeniser takes some 200 bytes for each character that it reads, however few tokens are kept. So
only a window at the kept end is tokenised, and it doubles until its tokens no longer depend on
where it ends. Two kinds of run could make it grow to the whole text, and lose their middle instead:

- An *idle* run gives no more tokens when it is longer. Examples are white space for BERT, and a
  word that is so long that it is unknown.
- A *cycle*, such as "aaaa..." or digits that are read in threes, has tokens that depend on its
  exact length. It loses a whole number of cycles.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

_CHARACTERS_PER_TOKEN = 8  # This sizes the first window, and is enough for nearly every text.
_MIN_BLOCK = 256  # Runs are looked for in blocks of this many characters.
_MAX_CYCLE = 128  # The most characters in what a run repeats, and the most repeats in a cycle.
_MIN_CYCLE_RUN = 2**18  # A shorter run is cheap enough to tokenise whole.
_COUNTED_BLOCK = 2**14
_WHITE_SPACE = re.compile(r"[^\S\x1c-\x1f]*")  # Only Python takes these four for white space.
_DIGITS = re.compile("[0-9]*")


@dataclass(frozen=True)
class Shortener:
    """Shortens texts for one tokeniser. With `from_end`, the kept tokens are the last ones."""

    ids: Callable[[str], list[int]]
    """Tokenises a text whole, and adds no special tokens."""

    added_tokens: Sequence[str]

    longest_word: int
    """The most characters that a word may have before all of it becomes one unknown token."""

    from_end: bool

    def is_long(self, characters: int, keep: int) -> bool:
        """Say whether a text of this length is worth shortening."""
        return characters > 4 * self._first_window(keep)

    def shorten(self, text: str, keep: int) -> str:
        """Return a text that has the same `keep` tokens at the kept end, or all the same tokens."""
        if not self.is_long(len(text), keep):
            return text
        text = self._turned(text)
        size = self._first_window(keep)
        while len(text) > 2 * size:
            if self._is_settled(text, size, keep):
                return self._turned(text[:size])
            text = self._without_cycles(text, size)
            size *= 2
            text = self._without_idle_runs(text, size)
        return self._turned(text)

    def token_counts(self, text: str) -> Iterator[int]:
        """Yield numbers that add up to the text's count of tokens, reading a block at a time."""
        count = functools.lru_cache(_MAX_CYCLE)(lambda block: len(self.ids(block)))
        for start in range(0, len(text), _COUNTED_BLOCK):
            # A block may start within a word, so it is read after what comes before it.
            before = text[max(start - self._block, 0) : start]
            yield count(before + text[start : start + _COUNTED_BLOCK]) - count(before)

    def _first_window(self, keep: int) -> int:
        return _CHARACTERS_PER_TOKEN * (keep + self.longest_word) + self._block

    @property
    def _block(self) -> int:
        return max(_MIN_BLOCK, 2 * self.longest_word)

    def _turned(self, text: str) -> str:
        """Put the kept end of a text first, or put it back. The methods below take such texts."""
        return text[::-1] if self.from_end else text

    def _tokens(self, text: str) -> list[int]:
        ids = self.ids(self._turned(text))
        return ids[::-1] if self.from_end else ids

    def _is_settled(self, text: str, size: int, keep: int) -> bool:
        """Say whether the first `size` characters give the text's first `keep` tokens."""
        tokens = self._tokens(text[:size])
        if len(tokens) <= keep + self.longest_word:  # The last kept word may not have ended yet.
            return False
        period = _period(text[size - _MIN_BLOCK : size])
        shifts = {1, 2, period, 2 * period, 3 * period} - {0}
        others = [text[: size + shift] for shift in shifts]
        # The end of the text, or a token such as RoBERTa's <mask>, can swallow any white space.
        after_space = _end_of(_WHITE_SPACE, text, size)
        others.append(text[:size] + text[after_space : after_space + self._block])
        return all(self._tokens(other)[:keep] == tokens[:keep] for other in others)

    def _without_idle_runs(self, text: str, size: int) -> str:
        """Take the middle out of each idle run, as far as the first `size` characters that stay."""
        blocks: list[str] = []
        start = 0
        while len(blocks) * self._block < size and start < len(text):
            blocks.append(text[start : start + self._block])
            start = max(start + self._block, self._idle_until(text, start) - self._block)
        return "".join(blocks) + text[start:]

    def _idle_until(self, text: str, start: int) -> int:
        """Return how far the text is idle from `start` on, to the nearest block."""
        first = text[start : start + self._block]
        tokens = self._tokens(f"a{first}a")
        idle_characters: set[str] = set()
        end = start
        while block := text[end : end + self._block]:
            if not idle_characters.issuperset(block):
                new = "".join(sorted(set(block) - idle_characters))
                if self._tokens(f"a{first}{new}{first}a") != tokens:
                    break
                idle_characters.update(new)
            end += len(block)
        # An added token is found even within a word.
        alphabet = set("".join(idle_characters).lower())
        for token in self.added_tokens:
            if alphabet.issuperset(token.lower()):
                pattern = re.compile(re.escape(self._turned(token)), re.IGNORECASE)
                if found := pattern.search(text, start, end):
                    end = found.start()
        return end

    def _without_cycles(self, text: str, start: int) -> str:
        """Take whole cycles out of a long run that passes through `start`."""
        edge = text[start - _MIN_BLOCK : start]
        if period := _period(edge):
            end = start
            while (block := text[end : end + _COUNTED_BLOCK]) and text.startswith(
                block, end - period
            ):
                end += len(block)
        elif _DIGITS.fullmatch(edge):
            period, end = 1, _end_of(_DIGITS, text, start)
        else:
            return text
        spare = end - start - self._block
        cycle = period * self._repeats_in_cycle(edge[:period]) if spare > _MIN_CYCLE_RUN else 0
        return text[:start] + text[start + spare // cycle * cycle :] if cycle else text

    def _repeats_in_cycle(self, unit: str) -> int:
        """Return how often a run must repeat `unit` to get the same tokens at its ends, or 0."""
        ends = []
        for extra in range(2 * _MAX_CYCLE):
            tokens = self._tokens(unit * (4 * _MAX_CYCLE // len(unit) + extra))
            ends.append((tokens[:3], tokens[-3:]))
        return _period(ends)


def _period(values: Sequence[object]) -> int:
    """Return the least shift, up to `_MAX_CYCLE`, that leaves a sequence the same, or else 0."""
    shifts = range(1, _MAX_CYCLE + 1)
    return next((shift for shift in shifts if values[shift:] == values[:-shift]), 0)


def _end_of(run: re.Pattern[str], text: str, start: int) -> int:
    match = run.match(text, start)
    return match.end() if match else start
