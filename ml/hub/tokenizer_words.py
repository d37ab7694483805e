"""Group a text's tokens into words, by the rules of transformers' token-classification pipeline."""

import functools
import json
from collections.abc import Sequence

import numpy as np

from ndspark.ml.hub.tokenizer_offsets import Offsets, unknown_id
from ndspark.ml.hub.tokenizer_versions import RowTokenizer


class WordFinder:
    """Numbers the words of texts, for one tokeniser.

    WordPiece marks the tokens that continue a word, and so punctuation is a word of its own. Other
    tokenisers have no such mark, and a word runs from one space to the next. In both, the unknown
    token starts a word.
    """

    def __init__(self, definition: str, tokenizer: RowTokenizer) -> None:
        model = json.loads(definition)["model"]
        self._unknown = unknown_id(model)
        self._marks_continuations = bool(model.get("continuing_subword_prefix"))
        self._length = functools.cache(lambda token_id: len(tokenizer.token(token_id) or ""))

    def words(self, text: str, ids: Sequence[int], offsets: Offsets) -> np.ndarray:
        """Return the number of each token's word."""
        if self._marks_continuations:
            # The mark makes a token longer than its characters in the text.
            lengths = zip(map(self._length, ids), offsets, strict=True)
            starts = [length == end - start for length, (start, end) in lengths]
        else:
            starts = [start == 0 or " " in text[start - 1 : start + 1] for start, _ in offsets]
        if self._unknown in ids:
            starts = [new or one == self._unknown for new, one in zip(starts, ids, strict=True)]
        if starts:
            starts[0] = True
        return np.array(starts, np.int64).cumsum() - 1
