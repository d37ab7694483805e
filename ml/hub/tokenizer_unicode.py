"""How the Unicode tables of tokenizers 1.0 differ from those of 0.23, for `tokenizer_versions`.

Version 1.0 has newer tables, so a few rare characters would get other tokens than the model was
exported with. Punctuation can be put right. For the rest, this module says which texts to refuse.
Its functions take the objects of version 1.0.
"""

import re
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

# Version 0.23 takes for punctuation what Unicode 8 did, and every ASCII symbol. The two code points
# at the end have since been moved to other categories.
_OLD_PUNCTUATION = r"[[\p{P}&&\p{Age=8.0}][:punct:]\u166d\U000111c9]"


# These character classes hold what 0.23 and 1.0 were found to treat differently, by running code
# points through each step alone. All are recent additions to Unicode. The first has combining marks
# and the scripts with composed letters, which NFC and NFD reorder, compose or decompose.
_NEW_CANONICAL_FORMS = (
    r"\u07fd\u0897-\u089f\u08ca-\u08d3\u09fe\u0c3c\u0d3b\u0d3c\u0eba\u1715\u1abf-\u1aff"
    r"\u1df6-\u1dfa\ua82c\U000105c0-\U000105ff\U00010d24-\U00010d27\U00010d69-\U00010d6d"
    r"\U00010eab\U00010eac\U00010efa-\U00010eff\U00010f46-\U00010f50\U00010f82-\U00010f85"
    r"\U00011070\U0001133b\U00011380-\U000113ff\U0001145e\U00011839\U0001183a"
    r"\U00011900-\U0001195f\U000119e0\U00011a34\U00011a47\U00011a99\U00011d42-\U00011d45"
    r"\U00011d97\U00011f41\U00011f42\U00016100-\U0001613f\U00016d40-\U00016d7f"
    r"\U00016ff0\U00016ff1\U0001e08f\U0001e130-\U0001e136\U0001e2ae\U0001e2ec-\U0001e2ef"
    r"\U0001e4ec-\U0001e4ef\U0001e5ee\U0001e5ef\U0001e6e3-\U0001e6f5"
)
_NEW_COMPATIBILITY_FORMS = (
    r"\u32ff\ua7f1-\ua7f4\uab69\U00010781-\U000107ba\U0001ccd6-\U0001ccf9\U0001e030-\U0001e06d"
    r"\U0001f16c\U0001fbf0-\U0001fbf9"
)
_NEW_CAPITALS = r"\ua7dd\ua7e2\uab6c\uab6d\U0001df40-\U0001df7f"
_NEW_DIGITS = r"\U0001246f\U00012475-\U0001247f\U00012550-\U00012686"
_DIFFERENCES_BY_STEP = {
    "NFC": _NEW_CANONICAL_FORMS,
    "NFD": _NEW_CANONICAL_FORMS,
    "NFKC": _NEW_CANONICAL_FORMS + _NEW_COMPATIBILITY_FORMS,
    "NFKD": _NEW_CANONICAL_FORMS + _NEW_COMPATIBILITY_FORMS,
    "Lowercase": _NEW_CAPITALS,
    "Digits": _NEW_DIGITS,
}


def with_old_punctuation(step: Any) -> Any:
    """Return a pre-tokeniser that splits at the punctuation of version 0.23."""
    if isinstance(step, pre_tokenizers.Sequence):
        return pre_tokenizers.Sequence([with_old_punctuation(inner) for inner in _steps(step)])
    if isinstance(step, pre_tokenizers.Punctuation):
        return pre_tokenizers.Split(tokenizers.Regex(_OLD_PUNCTUATION), step.behavior)
    if isinstance(step, pre_tokenizers.BertPreTokenizer):
        punctuation = pre_tokenizers.Split(tokenizers.Regex(_OLD_PUNCTUATION), "isolated")
        return pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), punctuation])
    return step


def refused_characters(tokenizer: Any, compiled: Any) -> re.Pattern[str] | None:
    """Return a pattern for the characters that may get other tokens on 1.0, if there are any."""
    characters = ""
    for step in _steps(tokenizer.normalizer) + _steps(tokenizer.pre_tokenizer):
        characters += _DIFFERENCES_BY_STEP.get(type(step).__name__, "")
        if type(step).__name__ == "BertNormalizer":
            characters += _bert_differences(step, tokenizer.model, compiled)
    return re.compile(f"[{characters}]") if characters else None


def _bert_differences(normalizer: Any, model: Any, compiled: Any) -> str:
    """Return the characters to refuse for BERT's normaliser, which has Lowercase and NFD inside."""
    characters = _NEW_CAPITALS if normalizer.lowercase else ""
    strips_accents = normalizer.strip_accents
    if strips_accents is None:
        strips_accents = normalizer.lowercase
    if not strips_accents:
        return characters
    # WordPiece turns a whole word into the unknown token if one of its characters is not in the
    # vocabulary. It then makes no difference how NFD treated that character.
    if isinstance(model, tokenizers.models.WordPiece):
        vocabulary = "".join(compiled.get_vocab())
        if not re.search(f"[{_NEW_CANONICAL_FORMS}]", vocabulary):
            return characters
    return characters + _NEW_CANONICAL_FORMS


def _steps(component: Any) -> list[Any]:
    """List the steps of a normaliser or a pre-tokeniser, with nested sequences flattened."""
    if type(component).__name__ != "Sequence":
        return [component]
    return [step for index in range(len(component)) for step in _steps(component[index])]
