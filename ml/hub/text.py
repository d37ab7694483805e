"""Turn texts into a model's tokens, as its source library would, with `tokenizers` alone."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ndspark.ml.hub.text_windows import WindowedText, WindowLayout
from ndspark.ml.hub.tokenizer_rows import RowEncoder, TokenizedRow, load_encoder
from ndspark.ml.hub.tokenizer_versions import Text, library_errors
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
        return [_numbers(row.tokens.sequence_ids) for row in self._rows]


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

    def windows(
        self,
        texts: Sequence[Text],
        pairs: Sequence[Text] | None = None,
        *,
        with_cut_row: bool = False,
    ) -> list[WindowedText]:
        """Tokenise each row whole, with offsets and words, and cut it into overlapping windows.

        Of a pair, the longer text is cut into windows, and each window repeats the other. With
        `with_cut_row`, which is not for pairs, one window is the row that `encode` gives.
        """
        seconds = [None] * len(texts) if pairs is None else pairs
        with library_errors("the model's tokeniser failed"):
            return [self._windowed(*row, with_cut_row) for row in zip(texts, seconds, strict=True)]

    def _windowed(self, text: Text, pair: Text | None, with_cut_row: bool) -> WindowedText:
        encoder = self.load()
        cleaned = [self._clean(text, self.prompt), None if pair is None else self._clean(pair, "")]
        tokens = encoder.encode_whole(*cleaned)
        sequence_ids = tokens.sequence_ids
        spans = [_span_of(0, sequence_ids), _span_of(1, sequence_ids)]
        side = int(len(spans[1]) > len(spans[0]))
        original, prompt = (pair, "") if side else (text, self.prompt)
        span = slice(spans[side].start, spans[side].stop)

        offsets = np.zeros((len(sequence_ids), 2), np.int64)
        words = np.full(len(sequence_ids), -1)
        own = spans[side]
        if isinstance(original, str):
            found = encoder.tokenizer.offsets(cleaned[side], tokens, span)
            words[span] = encoder.word_finder.words(cleaned[side], tokens.ids[span], found)
            offsets[span] = np.fromiter(itertools.chain(*found), np.int64).reshape(-1, 2)
            if prompt or self.strip or self.lower:
                offsets[span] = self._in_original(offsets[span], prompt + original) - len(prompt)
            if prompt:
                # A token that reaches into the text is the text's, as is " Paris" after "query: ".
                own = own[int(np.count_nonzero(offsets[span, 1] <= 0)) :]
                words[: own.start] = -1
                words[own.start : own.stop] -= words[own.start] if own else 0
                offsets = np.maximum(offsets, 0)
        else:
            words[span] = tokens.word_ids[span]
            lengths = np.array([len(word) for word in original], np.int64)
            ends = np.cumsum(lengths + 1) - 1
            offsets[span] = np.stack([ends - lengths, ends], 1)[words[span]]
            original = " ".join(original)

        layout = WindowLayout(self.limit, self.cut_side, spans[side], own, spans[1 - side])
        cells = {name: np.array(getattr(tokens, FIELDS[name]), np.int64) for name in self.pads}
        return layout.windowed(original, cells, offsets, words, side, with_cut_row)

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


def _numbers(values: Sequence[int | None]) -> np.ndarray:
    return np.array([-1 if value is None else value for value in values], np.int64)


def _span_of(sequence: int, sequence_ids: list[int | None]) -> range:
    """Return the positions of one text's tokens in a row."""
    count = sequence_ids.count(sequence)
    start = sequence_ids.index(sequence) if count else 0
    return range(start, start + count)
