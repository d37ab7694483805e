"""Turn texts into a model's tokens, as its source library would, with `tokenizers` alone."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ndspark.ml.hub.text_windows import WholeRow, WindowedText, cut_into_windows
from ndspark.ml.hub.tokenizer_rows import RowEncoder, TokenizedRow, load_encoder
from ndspark.ml.hub.tokenizer_versions import RowTokens, Text, library_errors
from ndspark.spark_ext.errors import UserError

# The model inputs that a tokeniser can feed, each with the attribute of `RowTokens` that holds it.
FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


@dataclass(frozen=True)
class Encoded:
    """A batch of tokenised rows, not yet padded.

    `cells` maps each model input to one int64 array for each row. `cut` is true for the rows that
    lost tokens at the model's limit.
    """

    cells: dict[str, list[np.ndarray]]
    cut: np.ndarray
    _rows: list[TokenizedRow] = field(repr=False)

    @functools.cached_property
    def words(self) -> list[np.ndarray]:
        """For each row, the index of each token's word, or -1 for a special token.

        With tokenizers 1, this needs every row to have been given as a list of words.
        """
        return [np.array(row.words(), np.int64) for row in self._rows]

    @functools.cached_property
    def sequences(self) -> list[np.ndarray]:
        """For each row, which text of a pair each token is from, or -1 for a special token."""
        by_row = (row.tokens.sequence_ids for row in self._rows)
        return [np.array([-1 if one is None else one for one in row], np.int64) for row in by_row]


@dataclass(frozen=True)
class TextPrep:
    """A model's text preprocessing: its tokeniser, and the settings that its library adds.

    The fields are stored in the model card, so their names and meanings must not change.

    - `tokenizer` is the text of a tokenizer.json.
    - `pads` names the model inputs that are fed, each with the value that pads it on the right.
    - `limit` is the most tokens that a row may have, special tokens included.
    - `cut_side` is the end, "left" or "right", at which a longer row loses tokens.
    - `prompt` is put before each text, but not before the second text of a pair.
    - `strip` removes the white space around a text, and `lower` puts it in lower case.
    - `never_pad` is true for a model whose outputs change with padding, in spite of its mask.
    """

    tokenizer: str = field(repr=False)
    pads: dict[str, int] = field(hash=False)
    limit: int | None = None
    cut_side: str = "right"
    prompt: str = ""
    strip: bool = False
    lower: bool = False
    never_pad: bool = False

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the model inputs that are fed."""
        return tuple(self.pads)

    @property
    def vocabulary(self) -> int:
        """The number of tokens that the tokeniser knows."""
        return self.load().tokenizer.vocabulary_size

    def encode(self, texts: Sequence[Text], pairs: Sequence[Text] | None = None) -> Encoded:
        """Tokenise each text, together with the text at its index in `pairs` if that is given.

        A text may be a list of words, each of which is then tokenised alone, as if after a space.
        """
        encoder = self.load()
        firsts = [self._clean(text, self.prompt) for text in texts]
        seconds = [None] * len(firsts) if pairs is None else [self._clean(t, "") for t in pairs]
        with library_errors("the model's tokeniser failed"):
            rows = [encoder.encode(*row) for row in zip(firsts, seconds, strict=True)]
        cells = {
            name: [np.array(getattr(row.tokens, FIELDS[name]), np.int64) for row in rows]
            for name in self.pads
        }
        return Encoded(cells, np.array([row.cut for row in rows], bool), rows)

    def windows(self, texts: Sequence[Text]) -> list[WindowedText]:
        """Tokenise each text whole, with offsets and words, and cut it into overlapping windows.

        One of a text's windows is the row that `encode` gives.
        """
        with library_errors("the model's tokeniser failed"):
            rows = [self._whole_row(text) for text in texts]
        return [cut_into_windows(row, self.limit, self.cut_side) for row in rows]

    def _whole_row(self, text: Text) -> WholeRow:
        cleaned = self._clean(text, self.prompt)
        tokens = self.load().encode_whole(cleaned)
        sequence_ids = tokens.sequence_ids
        count = sequence_ids.count(0)
        start = sequence_ids.index(0) if count else 0
        span = slice(start, start + count)
        word_count = None if isinstance(text, str) else len(text)
        if isinstance(text, str):
            own_offsets, own_words = self._places_in_text(text, str(cleaned), tokens, span)
        else:
            own_words = np.array(tokens.word_ids[span], np.int64)
            lengths = np.array([len(word) for word in text], np.int64)
            ends = np.cumsum(lengths + 1) - 1
            own_offsets = np.stack([ends - lengths, ends], 1)[own_words]
            text = " ".join(text)

        own = range(span.stop - len(own_words), span.stop)
        offsets = np.zeros((len(sequence_ids), 2), np.int64)
        words = np.full(len(sequence_ids), -1)
        offsets[own.start : own.stop], words[own.start : own.stop] = own_offsets, own_words
        cells = {name: np.array(getattr(tokens, FIELDS[name]), np.int64) for name in self.pads}
        return WholeRow(text, cells, offsets, words, own, start, word_count)

    def _places_in_text(
        self, text: str, cleaned: str, tokens: RowTokens, span: slice
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the offsets and the words of the tokens in `span` that follow the prompt."""
        encoder = self.load()
        found = encoder.tokenizer.offsets(cleaned, tokens, span)
        words = encoder.word_finder.words(cleaned, tokens.ids[span], found)
        offsets = np.fromiter(itertools.chain.from_iterable(found), np.int64).reshape(-1, 2)
        if self.strip or self.lower:
            offsets = self._in_original(offsets, self.prompt + text)
        if not self.prompt:
            return offsets, words
        # A token that reaches into the text is the text's, as is " Paris" after "query: ".
        in_prompt = np.count_nonzero(offsets[:, 1] <= len(self.prompt))
        words = words[in_prompt:]
        return np.maximum(offsets[in_prompt:] - len(self.prompt), 0), words - words[:1]

    def _in_original(self, offsets: np.ndarray, text: str) -> np.ndarray:
        """Turn offsets in what `strip` and `lower` made of a text into offsets in the text."""
        stripped = len(text) - len(text.lstrip()) if self.strip else 0
        if not self.lower or len(text.lower()) == len(text):
            return offsets + stripped
        # A letter may grow in lower case, as "İ" does. A token with any part of it has all of it.
        bounds = np.cumsum([0, *(len(character.lower()) for character in text)])
        starts = np.searchsorted(bounds, offsets[:, 0] + stripped, "right") - 1
        return np.stack([starts, np.searchsorted(bounds, offsets[:, 1] + stripped)], 1)

    def load(self) -> RowEncoder:
        """Return the loaded tokeniser, which each process keeps."""
        return load_encoder(self.tokenizer, self.limit, self.cut_side)

    def _clean(self, text: Text, prompt: str) -> Text:
        """Apply the prompt, `strip` and `lower`, and refuse what is neither a text nor words."""
        if isinstance(text, str):
            text = prompt + text
            if self.strip:
                text = text.strip()
            return text.lower() if self.lower else text
        is_list = isinstance(text, Sequence | np.ndarray)
        if not is_list or not all(isinstance(word, str) for word in text):
            raise UserError(f"expected a text or a list of words, found {text!r:.60}.")
        if prompt:
            raise UserError("this model puts a prompt before each text. Give it texts, not words.")
        return [word.lower() if self.lower else str(word) for word in text]
