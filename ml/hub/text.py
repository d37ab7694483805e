"""Turn texts into a model's tokens, as its source library would, with `tokenizers` alone."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ndspark.ml.hub.tokenizer_versions import RowTokenizer, RowTokens, Text, load_tokenizer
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
    _rows: list[RowTokens] = field(repr=False)

    @functools.cached_property
    def words(self) -> list[np.ndarray]:
        """For each row, the index of each token's word, or -1 for a special token.

        With tokenizers 1, this needs every row to have been given as a list of words.
        """
        return [
            np.array([-1 if word is None else word for word in row.word_ids], np.int64)
            for row in self._rows
        ]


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
    """

    tokenizer: str = field(repr=False)
    pads: dict[str, int] = field(hash=False)
    limit: int | None = None
    cut_side: str = "right"
    prompt: str = ""
    strip: bool = False
    lower: bool = False

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the model inputs that are fed."""
        return tuple(self.pads)

    @property
    def vocabulary(self) -> int:
        """The number of tokens that the tokeniser knows."""
        return self._load().vocabulary_size

    def encode(self, texts: Sequence[Text], pairs: Sequence[Text] | None = None) -> Encoded:
        """Tokenise each text, together with the text at its index in `pairs` if that is given.

        A text may be a list of words, each of which is then tokenised alone.
        """
        tokenizer = self._load()
        firsts = [self._clean(text, self.prompt) for text in texts]
        if pairs is None:
            results = [tokenizer.encode(text, None) for text in firsts]
        else:
            results = []
            for first, pair in zip(firsts, pairs, strict=True):
                second = self._clean(pair, "")
                if isinstance(first, str) != isinstance(second, str):
                    raise UserError(
                        "a pair must be two texts or two lists of words, found one of each."
                    )
                results.append(tokenizer.encode(first, second))
        rows = [tokens for tokens, _ in results]
        cells = {
            name: [np.array(getattr(row, FIELDS[name]), np.int64) for row in rows]
            for name in self.pads
        }
        return Encoded(cells, np.array([cut for _, cut in results], bool), rows)

    def _load(self) -> RowTokenizer:
        return load_tokenizer(self.tokenizer, self.limit, self.cut_side)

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
