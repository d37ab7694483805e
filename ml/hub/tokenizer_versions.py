"""One interface to tokenizers 0.22, 0.23 and 1.0, which gives the same tokens on each.

Version 0.23 is the standard, because transformers exports and checks a model with it. Version 1.0
takes no lists of words and reports neither truncation nor offsets, so on it this module truncates,
adds the special tokens and finds the offsets itself. Where 1.0 cannot be made to give the tokens of
0.23, it raises a `UserError`.
"""

import functools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import tokenizers

from ndspark.ml.hub.tokenizer_added import overlapping_tokens
from ndspark.ml.hub.tokenizer_offsets import AlignmentFailed, Offsets, TokenAligner
from ndspark.ml.hub.tokenizer_unicode import refused_characters, with_old_punctuation
from ndspark.spark_ext.errors import UserError

Text = str | Sequence[str]  # a text, or its words

_library: Any = tokenizers  # The type checker sees only the names of the installed version.


class RowTokens(Protocol):
    """The tokens of one text or pair.

    `sequence_ids` says which text of a pair each token is from. Like `word_ids`, it holds None for
    each added special token.
    """

    ids: list[int]
    type_ids: list[int]

    @property
    def attention_mask(self) -> list[int]: ...

    @property
    def word_ids(self) -> list[int | None]: ...

    @property
    def sequence_ids(self) -> list[int | None]: ...


class RowTokenizer(Protocol):
    """Tokenises one row at a time, on the calling thread, and without padding."""

    vocabulary_size: int
    added_tokens: dict[int, str]  # by id

    def token(self, token_id: int) -> str | None:
        """Return the token that has this id, if any has."""

    def special_token_count(self, is_pair: bool) -> int:
        """Return how many special tokens are added to a row."""

    def ids(self, text: str) -> list[int]:
        """Return the ids of a whole text, whatever the limit, with no special tokens added."""

    def encode(self, text: Text, pair: Text | None) -> tuple[RowTokens, bool]:
        """Return the row's tokens, and whether any were cut off at the limit."""

    def encode_whole(self, text: Text, pair: Text | None) -> RowTokens:
        """Return the row's tokens, whatever the limit."""

    def offsets(self, text: str, tokens: RowTokens, own: slice) -> Offsets:
        """Return the start and the end in `text` of its `own` tokens among a whole row's."""


def load_tokenizer(definition: str, limit: int | None, cut_side: str) -> RowTokenizer:
    """Load the text of a tokenizer.json. The limit counts the special tokens too."""
    if tokenizers.__version__.startswith("0."):
        return _Version0Tokenizer(definition, limit, cut_side)
    return _Version1Tokenizer(definition, limit, cut_side)


@contextmanager
def library_errors(failure: str) -> Iterator[None]:
    """Turn what the library raises into a `UserError` that starts with `failure`."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except BaseException as error:
        # It raises a bare `Exception`, or for a panic in Rust a class that cannot be imported.
        if isinstance(error, Exception) or type(error).__name__ == "PanicException":
            raise UserError(f"{failure}: {error}") from None
        raise


def _contents(added_tokens: dict[int, Any]) -> dict[int, str]:
    return {token_id: token.content for token_id, token in added_tokens.items()}


class _Version0Tokenizer:
    """A `RowTokenizer` on tokenizers 0.22 and 0.23, which do all of the work themselves."""

    def __init__(self, definition: str, limit: int | None, cut_side: str) -> None:
        self._definition = definition
        self._limit = limit
        self._tokenizer = self._load()
        if limit is not None:
            with library_errors("cannot give the model's tokeniser its limit"):
                self._tokenizer.enable_truncation(limit, direction=cut_side)
        self.vocabulary_size = int(self._tokenizer.get_vocab_size())
        self.added_tokens = _contents(self._tokenizer.get_added_tokens_decoder())

    def token(self, token_id: int) -> str | None:
        return self._tokenizer.id_to_token(token_id)

    def special_token_count(self, is_pair: bool) -> int:
        return self._tokenizer.num_special_tokens_to_add(is_pair)

    def ids(self, text: str) -> list[int]:
        return self._with_no_limit.encode(text, add_special_tokens=False).ids

    def encode(self, text: Text, pair: Text | None) -> tuple[RowTokens, bool]:
        # encode_batch would use every core, whatever share of them the Spark task has.
        is_words = not isinstance(text, str)
        tokens = self._tokenizer.encode(text, pair, is_pretokenized=is_words)
        if self._limit is None or len(tokens) < self._limit:
            return tokens, False
        if tokens.overflowing:
            return tokens, True
        # Version 0.23 may stop reading at the limit and report no overflow.
        return tokens, len(self.encode_whole(text, pair).ids) > self._limit

    def encode_whole(self, text: Text, pair: Text | None) -> RowTokens:
        return self._with_no_limit.encode(text, pair, is_pretokenized=not isinstance(text, str))

    def offsets(self, text: str, tokens: Any, own: slice) -> Offsets:
        return tokens.offsets[own]

    @functools.cached_property
    def _with_no_limit(self) -> Any:
        return self._load()

    def _load(self) -> Any:
        with library_errors("cannot read the model's tokeniser"):
            tokenizer = _library.Tokenizer.from_str(self._definition)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer


@dataclass
class _Version1Tokens:
    """`RowTokens` on tokenizers 1, which knows the words only if it was given a list of them."""

    ids: list[int]
    type_ids: list[int]
    sequence_ids: list[int | None]
    known_word_ids: list[int | None] | None

    @property
    def attention_mask(self) -> list[int]:
        return [1] * len(self.ids)

    @property
    def word_ids(self) -> list[int | None]:
        if self.known_word_ids is None:
            raise UserError(
                f"tokenizers {tokenizers.__version__} cannot find the words of a whole text. "
                "Give every row as a list of words, or install 'tokenizers<1'."
            )
        return self.known_word_ids


class _Version1Tokenizer:
    """A `RowTokenizer` on tokenizers 1, which is asked only for the ids of a text or a word."""

    def __init__(self, definition: str, limit: int | None, cut_side: str) -> None:
        # One long text would use every core. The library has only this process-wide setting.
        _library.set_max_threads(1)
        try:
            tokenizer = _library.Tokenizer.from_str(definition)
            tokenizer.padding = None
            tokenizer.truncation = None
            tokenizer.pre_tokenizer = with_old_punctuation(tokenizer.pre_tokenizer)
            self._compiled = tokenizer.compile()
        except ValueError as error:
            raise _refusal(f"cannot read the model's tokeniser ({error})") from None
        if overlapping := overlapping_tokens(list(self._compiled.added_tokens.values())):
            raise _refusal(
                "does not reproduce how the model's tokeniser chooses between its added tokens "
                f"{overlapping[0]!r} and {overlapping[1]!r}"
            )
        self._refused_characters = refused_characters(tokenizer, self._compiled)
        # A template lists the parts of a row in order: special tokens, such as {"ids": [101]},
        # and the texts, {"seq": "A"} and {"seq": "B"}. Any part may have a "type_id".
        processor = tokenizer.post_processor or _library.processors.TemplateProcessing()
        self._templates = json.loads(processor.__getstate__())
        self._definition = definition
        self._limit = limit
        self._cut_side = cut_side
        self.vocabulary_size = int(self._compiled.get_vocab_size())
        self.added_tokens = _contents(self._compiled.added_tokens)

    def token(self, token_id: int) -> str | None:
        return self._compiled.id_to_token(token_id)

    def special_token_count(self, is_pair: bool) -> int:
        template = self._templates["pair" if is_pair else "single"]
        return sum(len(part.get("ids", ())) for part in template)

    def encode(self, text: Text, pair: Text | None) -> tuple[RowTokens, bool]:
        return self._encode(text, pair, self._limit)

    def encode_whole(self, text: Text, pair: Text | None) -> RowTokens:
        return self._encode(text, pair, None)[0]

    def offsets(self, text: str, tokens: RowTokens, own: slice) -> Offsets:
        try:
            return self._aligner.offsets(text, tokens.ids[own])
        except AlignmentFailed:
            raise _refusal(f"cannot say where the tokens of {text!r:.60} are in it") from None

    @functools.cached_property
    def _aligner(self) -> TokenAligner:
        return TokenAligner(
            self._definition, self.token, lambda part: load_tokenizer(part, None, "right").ids
        )

    def _encode(self, text: Text, pair: Text | None, limit: int | None) -> tuple[RowTokens, bool]:
        template = self._templates["single" if pair is None else "pair"]
        first, first_words = self._tokenize(text)
        second, second_words = self._tokenize("" if pair is None else pair)
        keep_first, keep_second = len(first), len(second)
        if limit is not None:
            room = limit - self.special_token_count(pair is not None)
            keep_first, keep_second = _lengths_to_keep(len(first), len(second), room)
        sequences = {
            "A": (self._cut(first, keep_first), self._cut(first_words, keep_first)),
            "B": (self._cut(second, keep_second), self._cut(second_words, keep_second)),
        }
        ids: list[int] = []
        type_ids: list[int] = []
        word_ids: list[int | None] = []
        sequence_ids: list[int | None] = []
        for part in template:
            if "seq" in part:
                part_ids, part_words = sequences[part["seq"]]
                word_ids += part_words
                sequence_ids += ["AB".index(part["seq"])] * len(part_ids)
            else:
                part_ids = part["ids"]
                word_ids += [None] * len(part_ids)
                sequence_ids += [None] * len(part_ids)
            ids += part_ids
            type_ids += [part.get("type_id", 0)] * len(part_ids)
        known_word_ids = None if isinstance(text, str) else word_ids
        tokens = _Version1Tokens(ids, type_ids, sequence_ids, known_word_ids)
        return tokens, keep_first < len(first) or keep_second < len(second)

    def _tokenize(self, text: Text) -> tuple[list[int], list[int]]:
        """Return the ids, with no special tokens, and for a list of words each id's word."""
        if isinstance(text, str):
            return self.ids(text), []
        ids: list[int] = []
        word_ids: list[int] = []
        for index, word in enumerate(text):
            pieces = self.ids(word)
            ids += pieces
            word_ids += [index] * len(pieces)
        return ids, word_ids

    def ids(self, text: str) -> list[int]:
        if self._refused_characters and not text.isascii():
            match = self._refused_characters.search(text)
            if match:
                raise _refusal(
                    "has other Unicode tables than the model's tokeniser had, and may give "
                    f"other tokens for the character U+{ord(match[0]):04X} in {text!r:.60}"
                )
        return self._compiled.encode(text, add_special_tokens=False).ids

    def _cut(self, values: list[int], length: int) -> list[int]:
        if self._cut_side == "left":
            return values[len(values) - length :]
        return values[:length]


def _lengths_to_keep(first: int, second: int, room: int) -> tuple[int, int]:
    """Share the room between two texts as the library's "longest_first" truncation does."""
    if first + second <= room:
        return first, second
    # The shorter text keeps at most half of the room, and the longer one gets the rest.
    shorter = min(first, second, room // 2)
    if first > second:
        return room - shorter, shorter
    return shorter, room - shorter


def _refusal(cause: str) -> UserError:
    return UserError(
        f"tokenizers {tokenizers.__version__} {cause}. "
        "Install 'tokenizers<1' on the driver and the executors."
    )
