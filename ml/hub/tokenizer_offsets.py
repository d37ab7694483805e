"""Find which characters each token came from, as tokenizers 0.23 does, since 1.0 gives only ids.

The tokens spell the normalised text. So the text is normalised a character at a time, and each
token is looked up in the result. Spaces are left out of both, because every family of tokenisers
adds and drops them in its own way, and are given to the tokens afterwards.
"""

import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

Offsets = list[tuple[int, int]]
Tokenize = Callable[[str], list[int]]

_MAX_CLUSTER = 32  # The most characters that a normaliser is expected to change together.
_CACHED = 2**16
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")
_SPACE_DROPPING_STEPS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}

# A byte-level tokeniser writes the printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_LETTER = {byte: byte for byte in _PRINTABLE} | dict(
    enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 256)
)


class AlignmentFailed(Exception):
    """The tokens do not spell the text in any way that this module knows."""


class _Spelling(NamedTuple):
    """What a token stands for in the normalised text."""

    letters: bytes  # Its UTF-8, without spaces.
    spaces_before: int = 0  # A token that is nothing but spaces has them all here.
    spaces_after: int = 0


class _Normalised(NamedTuple):
    """A text, and its normal form."""

    text: str
    letters: bytes  # The normal form's UTF-8, without spaces.
    origins: list[int]  # The character that each byte came from, and then the text's length.

    def character(self, start: int) -> bytes:
        """Return the bytes of the normal form's character that begins at `start`."""
        end = start + 1
        while end < len(self.letters) and self.letters[end] & 0xC0 == 0x80:
            end += 1
        return self.letters[start:end]


def unknown_id(model: dict[str, Any]) -> int | None:
    """Return the id of the unknown token, from the "model" of a tokenizer.json."""
    if "unk_id" in model:
        return model["unk_id"]
    return model["vocab"].get(model["unk_token"]) if model.get("unk_token") else None


class TokenAligner:
    """Aligns one tokeniser's tokens with their text.

    `token` gives the token that has an id. `load` turns the text of a tokenizer.json into a
    function from a text to its ids. That lets the normaliser and the pre-tokeniser run alone.
    """

    def __init__(
        self, definition: str, token: Callable[[int], str | None], load: Callable[[str], Tokenize]
    ) -> None:
        settings = json.loads(definition)
        model = settings["model"]
        self._token = token
        self._added = {added["id"]: added["content"] for added in settings["added_tokens"]}
        self._unknown = unknown_id(model)
        self._prefix = model.get("continuing_subword_prefix") or ""
        self._suffix = model.get("end_of_word_suffix") or ""
        self._has_fallback_bytes = model.get("byte_fallback", False)
        self._whole_words_are_unknown = model["type"] in ("WordPiece", "WordLevel")
        self._fuses_unknown = model["type"] != "BPE" or model.get("fuse_unk", False)

        steps = {step["type"] for step in _steps(settings.get("pre_tokenizer"))}
        self._is_byte_level = "ByteLevel" in steps
        self._drops_spaces = bool(steps & _SPACE_DROPPING_STEPS)
        processors = _steps(settings.get("post_processor"))
        self._trimming = next((step for step in processors if step.get("trim_offsets")), None)

        # The first of these tokenisers has a token for each byte, and the second one for any word.
        bare = {"version": "1.0", "added_tokens": [], "normalizer": settings.get("normalizer")}
        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
        of_bytes = {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True}
        self._normalise = load(json.dumps(bare | {"model": of_bytes}))
        of_words = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
        # The library refuses to join that to byte-level splitting, under which nothing is unknown.
        splitter = None if self._is_byte_level else settings.get("pre_tokenizer")
        splitting = {"pre_tokenizer": splitter, "model": of_words}
        self._split = functools.lru_cache(_CACHED)(load(json.dumps(bare | splitting)))

        self._spelling = functools.cache(self._find_spelling)
        self._normal_form = functools.lru_cache(_CACHED)(self._find_normal_form)

    def offsets(self, text: str, ids: Sequence[int]) -> Offsets:
        """Return the start and the end of each of a text's tokens, which have no special ones."""
        normal = self._normalised(text)
        letters, origins = normal.letters, normal.origins
        spellings = list(map(self._spelling, ids))
        spaces_ahead = _spaces_ahead(spellings)
        offsets = []
        cursor = gap_start = 0  # The gap is what lies between two tokens that have letters.
        for index, (own, before, after) in enumerate(spellings):
            if ids[index] == self._unknown:
                first, cursor = self._unknown_bytes(normal, cursor, ids[index + 1 : index + 2])
                start, end = origins[first], origins[cursor - 1] + 1
                gap_start = end
            elif own:
                first = letters.find(own, cursor)
                if first < 0:
                    raise AlignmentFailed
                cursor = first + len(own)
                start, end = origins[first], origins[cursor - 1] + 1 + after
                if before and not self._drops_spaces and gap_start < start:
                    start = max(start - before, gap_start)
                gap_start = end
            elif gap_start < origins[cursor] and not self._drops_spaces:
                # If the normaliser made one space of several, that stands for the last.
                start = max(origins[cursor] - spaces_ahead[index], gap_start)
                end = min(start + before, origins[cursor])
            else:  # The tokeniser put this space before a word, and gives it the first character.
                start = origins[self._after_white_space(normal, cursor)]
                end = min(start + 1, len(text))
            offsets.append((start, end))
        return list(self._trimmed(offsets, spellings)) if self._trimming else offsets

    def _trimmed(self, offsets: Offsets, spellings: list[_Spelling]) -> Iterator[tuple[int, int]]:
        """Take the spaces off each token, as a post-processor with `trim_offsets` does."""
        adds_space = self._trimming and self._trimming.get("add_prefix_space")
        for (start, end), (own, before, after) in zip(offsets, spellings, strict=True):
            if not (adds_space and start == 0 and before == 1):
                start = min(start + before, end)
            yield start, max(end - (after if own else before), start)

    def _unknown_bytes(
        self, normal: _Normalised, cursor: int, following: Sequence[int]
    ) -> tuple[int, int]:
        """Return where an unknown token starts and ends. `following` holds the next id, if any."""
        next_letters = b""
        if following and (following[0] in self._added or not self._whole_words_are_unknown):
            next_letters = self._spelling(following[0]).letters
        first = last = self._after_white_space(normal, cursor)
        if first == len(normal.letters):
            raise AlignmentFailed
        name = self._spelling(self._unknown).letters
        if self._unknown in self._added and normal.letters.startswith(name, first):
            return first, first + len(name)  # The text itself holds "[UNK]" or the like.
        while True:
            left = normal.character(last)
            end = last + len(left)
            if end == len(normal.letters) or not self._fuses_unknown:
                return first, end
            if next_letters and normal.letters.startswith(next_letters, end):
                return first, end
            between = normal.text[normal.origins[last] + 1 : normal.origins[end]]
            pair = left.decode() + between + normal.character(end).decode()
            if " " in between or len(self._split(pair)) > 1 or self._is_dropped(normal, end):
                return first, end
            last = end

    def _is_dropped(self, normal: _Normalised, cursor: int) -> bool:
        """Say whether the pre-tokeniser removes the character at `cursor`, as white space."""
        return self._drops_spaces and normal.character(cursor).decode().isspace()

    def _after_white_space(self, normal: _Normalised, cursor: int) -> int:
        while self._is_dropped(normal, cursor):
            cursor += len(normal.character(cursor))
        return cursor

    def _find_spelling(self, token_id: int) -> _Spelling:
        token = self._token(token_id) or ""
        if token_id in self._added:
            content = self._added[token_id]
            letters = self._normal_form(content)
            return _Spelling(letters, 0 if letters else len(content))
        if self._has_fallback_bytes and (byte := _FALLBACK_BYTE.fullmatch(token)):
            spelled = bytes.fromhex(byte[1])
        else:
            token = token.removeprefix(self._prefix).removesuffix(self._suffix) or token
            if self._is_byte_level:
                spelled = token.translate(_BYTE_OF_LETTER).encode("latin-1")
            else:
                spelled = token.replace("▁", " ").encode()
        inner = spelled.lstrip(b" ")
        spaces_after = len(inner) - len(inner.rstrip(b" "))
        return _Spelling(inner.replace(b" ", b""), len(spelled) - len(inner), spaces_after)

    def _find_normal_form(self, text: str) -> bytes:
        """Normalise a text between two bars, so that what is done only at the ends is not done."""
        normal = bytes(self._normalise(f"|{text}|"))
        if not self._is_byte_level:
            normal = normal.replace("▁".encode(), b"")
        return normal[normal.find(b"|") + 1 : normal.rfind(b"|")].replace(b" ", b"")

    def _normalised(self, text: str) -> _Normalised:
        letters = self._find_normal_form(text)
        forms = list(map(self._normal_form, text))
        if b"".join(forms) != letters:
            forms = self._forms_in_context(text, letters)
        origins = np.repeat(np.arange(len(text)), list(map(len, forms))).tolist()
        return _Normalised(text, letters, [*origins, len(text)])

    def _forms_in_context(self, text: str, letters: bytes) -> list[bytes]:
        """Return what each character became, if some change together, like e and an accent."""
        forms: list[bytes] = []
        cursor = 0
        while (start := len(forms)) < len(text):
            for size in range(1, min(_MAX_CLUSTER, len(text) - start) + 1):
                form = self._normal_form(text[start : start + size])
                if letters.startswith(form, cursor):
                    break
            else:
                raise AlignmentFailed
            cursor += len(form)
            if text[start : start + size].isascii():  # What replaces a pattern stands for its end.
                forms += [b""] * (size - 1) + [form]
                continue
            # The characters are paired off in order, and the last takes any that are left over.
            characters = form.decode()
            forms += [characters[index : index + 1].encode() for index in range(size - 1)]
            forms.append(characters[size - 1 :].encode())
        if cursor != len(letters):
            raise AlignmentFailed
        return forms


def _spaces_ahead(spellings: list[_Spelling]) -> list[int]:
    """Return for each token the number of spaces from its start to the next letter of any token."""
    counts = [0]
    for letters, before, _ in reversed(spellings):
        counts.append(before if letters else before + counts[-1])
    return counts[:0:-1]


def _steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """List the steps of a pre-tokeniser or a post-processor, with nested sequences flattened."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    inner = component.get("pretokenizers") or component.get("processors") or []
    return [step for part in inner for step in _steps(part)]
