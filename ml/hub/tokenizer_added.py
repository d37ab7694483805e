"""Find the added tokens that tokenizers 1.0 matches otherwise than 0.23, for `tokenizer_versions`.

The versions differ where the matches of two added tokens in a text can overlap. The functions here
take the `AddedToken` objects of version 1.0.
"""

from typing import Any


def overlapping_tokens(added: list[Any]) -> tuple[str, str] | None:
    """Return the contents of two added tokens whose matches can overlap, if any can."""
    for token in added:
        if not (token.rstrip or token.single_word):
            continue
        for other in added:
            # Normalised tokens are searched for in a pass of their own.
            if other.normalized == token.normalized and _can_overlap(token, other):
                return token.content, other.content
    return None


def _can_overlap(token: Any, other: Any) -> bool:
    # With `rstrip` a token takes the white space after it. Only 0.23 lets another match there too.
    if token.rstrip and other.content[:1].isspace():
        return True
    if not token.single_word:
        return False
    # Where a `single_word` token is found inside a word, only 1.0 looks within it for another.
    outer = token.content.lower()
    inner = other.content.lower()
    if inner in outer and inner != outer:
        return True
    return any(inner.startswith(outer[start:]) for start in range(1, len(outer)))
