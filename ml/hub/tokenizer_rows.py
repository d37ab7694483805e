"""Tokenise one row as its model expects it, at the cost of only the tokens that are kept.

Two things happen before the library sees a row, on every version of it. The words of a list get
back the spaces between them, and a long text or list is shortened.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ndspark.ml.hub.tokenizer_shortening import Shortener
from ndspark.ml.hub.tokenizer_versions import RowTokens, Text, library_errors, load_tokenizer
from ndspark.ml.hub.tokenizer_words import WordFinder
from ndspark.spark_ext.errors import UserError

# WordPiece has this setting, which tokenizers 1 does not show.
_LONGEST_WORD = re.compile(r'"max_input_chars_per_word"\s*:\s*(\d+)')


class _KeptText(NamedTuple):
    """What is tokenised of one text."""

    text: Text
    word_indices: Sequence[int] | None = None  # If words were left out, where the others stood.


class TokenizedRow(NamedTuple):
    """The tokens of one text or pair."""

    tokens: RowTokens
    cut: bool  # Whether any were cut off at the limit.
    parts: Sequence[_KeptText]

    def words(self) -> list[int]:
        """Return the index of each token's word in its own text, or -1 for a special token."""
        words = [-1 if word is None else word for word in self.tokens.word_ids]
        if all(part.word_indices is None for part in self.parts):
            return words
        for position, sequence in enumerate(self.tokens.sequence_ids):
            indices = None if sequence is None else self.parts[sequence].word_indices
            if indices is not None:
                words[position] = indices[words[position]]
        return words


class RowEncoder:
    """A loaded tokeniser, with its limit. The limit counts the special tokens too."""

    def __init__(self, definition: str, limit: int | None, cut_side: str) -> None:
        self.tokenizer = load_tokenizer(definition, limit, cut_side)
        self._definition = definition
        self._limit = limit
        self._added_tokens = tuple(self.tokenizer.added_tokens.values())
        setting = _LONGEST_WORD.search(definition)
        longest_word = int(setting[1]) if setting else 100
        self._shortener = Shortener(
            self.tokenizer.ids, self._added_tokens, longest_word, from_end=cut_side == "left"
        )

    def encode(self, text: Text, pair: Text | None) -> TokenizedRow:
        """Tokenise a text, or a pair of texts."""
        if pair is not None and isinstance(text, str) != isinstance(pair, str):
            raise UserError("a pair must be two texts or two lists of words, found one of each.")
        texts = [text] if pair is None else [text, pair]
        parts = self._shorten_row(texts)
        tokens, cut = self.tokenizer.encode(parts[0].text, None if pair is None else parts[1].text)
        return TokenizedRow(tokens, cut, parts)

    def encode_whole(self, text: Text) -> RowTokens:
        """Tokenise a text, whatever the limit."""
        return self.tokenizer.encode_whole(self._whole(text).text, None)

    @functools.cached_property
    def word_finder(self) -> WordFinder:
        """Groups the tokens of a text into words."""
        return WordFinder(self._definition, self.tokenizer)

    @functools.cached_property
    def _reads_spaces(self) -> bool:
        """Whether a word has other tokens after a space than alone, as with byte pairs."""
        ids = self.tokenizer.ids
        # A tokeniser of whole words fails on these if it has neither them nor an unknown token.
        with suppress(UserError), library_errors("the model's tokeniser failed"):
            return any(
                ids(f" {word}") != ids(word) and ids(f"{word} {word}") != 2 * ids(word)
                for word in ("a", "the")
            )
        return False

    def _spaced(self, word: str) -> str:
        """Put a space before a word, as transformers does with `add_prefix_space=True`."""
        needs_space = self._reads_spaces and word[:1] not in ("", " ")
        return f" {word}" if needs_space and not word.startswith(self._added_tokens) else word

    def _whole(self, text: Text) -> _KeptText:
        return _KeptText(text if isinstance(text, str) else [self._spaced(word) for word in text])

    def _shorten_row(self, texts: Sequence[Text]) -> list[_KeptText]:
        """Shorten one text or two, leaving enough to show that the row was cut."""
        if self._limit is None:
            return [self._whole(text) for text in texts]
        room = self._limit - self.tokenizer.special_token_count(len(texts) == 2)
        if room < 1:
            raise UserError(f"the model's limit of {self._limit} tokens leaves no room for a text.")
        parts = [self._shorten(text, room + 1) for text in texts]
        if len(texts) == 1 or room % 2 == 0 or not any(self._is_long(t, room + 1) for t in texts):
            return parts
        # If two texts must share an odd number of tokens, the longer gets the odd one. So it must
        # still be the longer once it is shortened.
        counts = [self._count(part.text) for part in parts]
        if min(counts) > room // 2:
            longer = self._which_is_longer(texts)
            parts[longer] = self._shorten(texts[longer], max(room, counts[1 - longer]) + 1)
        return parts

    def _is_long(self, text: Text, keep: int) -> bool:
        if self._shortener.is_long(len(text), keep):
            return True
        return not isinstance(text, str) and self._shortener.is_long(sum(map(len, text)), keep)

    def _shorten(self, text: Text, keep: int) -> _KeptText:
        shortener = self._shortener
        if isinstance(text, str):
            return _KeptText(shortener.shorten(text, keep))
        if not self._is_long(text, keep):
            return self._whole(text)
        count = functools.cache(lambda word: len(self.tokenizer.ids(word)))
        words = {}
        total = 0
        indices = range(len(text))
        for index in reversed(indices) if shortener.from_end else indices:
            word = shortener.shorten(self._spaced(text[index]), keep)
            if count(word):
                words[index] = word
                total += count(word)
            if total >= keep:
                break
        kept = sorted(words)
        return _KeptText([words[index] for index in kept], kept)

    def _count(self, kept: Text) -> int:
        return sum(map(len, map(self.tokenizer.ids, [kept] if isinstance(kept, str) else kept)))

    def _token_counts(self, text: Text) -> Iterator[int]:
        for word in [text] if isinstance(text, str) else map(self._spaced, text):
            yield from self._shortener.token_counts(word)

    def _which_is_longer(self, texts: Sequence[Text]) -> int:
        """Return 0 if the first text has more tokens than the second, and else 1.

        Neither is read much further than the shorter one reaches.
        """
        if texts[0] == texts[1]:
            return 1
        counts = [self._token_counts(text) for text in texts]
        totals = [0, 0]
        while True:
            behind = 0 if totals[0] <= totals[1] else 1
            more = next(counts[behind], None)
            if more is None:
                return 1 - behind
            totals[behind] += more


load_encoder = functools.lru_cache(maxsize=8)(RowEncoder)
