"""Find the class of a model that a label's name stands for, however the two are spelled."""

import difflib
import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ndspark.spark_ext.errors import UserError

# What each of a model's classes stands for, in order: a name, or one of the table's numbers.
Classes = tuple[Any, ...]

HOW_TO_NAME = "give the model's classes in order, with --set classes=A,B,C or classes=FILE.txt"
HOW_TO_MATCH_NUMBERS = (
    "If the table's numbers are the model's own, say so with --set match=numbers."
)


def matching_classes(classes: Classes, name: str) -> list[int]:
    """Return the classes that a name matches, by the strictest spelling that matches any."""
    index = _name_index(classes)
    if name in index.exact:
        return index.exact[name]
    normalised = _normalise(name)
    if normalised in index.normalised:
        return index.normalised[normalised]
    return index.synonyms.get(normalised, [])


def are_same_in_order(classes: Classes, names: Mapping[int, str]) -> bool:
    """Say whether a table lists just the model's classes, and gives each the model's number.

    That is enough to accept a name that the model has twice, or one that is cut short, as `neg`
    is for `negative`.
    """
    if sorted(names) != list(range(len(classes))):
        return False
    for number, name in names.items():
        matches = matching_classes(classes, name)
        shorter, longer = sorted(map(_normalise, (name, str(classes[number]))), key=len)
        is_cut_short = len(shorter) > 2 and longer.startswith(shorter)
        if number not in matches and (matches or not is_cut_short):
            return False
    return True


def unmatched_error(classes: Classes, label: Any, advice: str) -> UserError:
    """Return the error for a label that matches no class, or several."""
    matches = matching_classes(classes, str(label))
    if len(matches) > 1:
        return UserError(
            f"the label {label!r} names the model's classes {first_few(matches)} alike. "
            f"Use numbers as labels, or {HOW_TO_NAME}."
        )
    message = (
        f"the label {label!r} is none of the model's {len(classes):,} classes "
        f"({first_few(classes)}). "
    )
    if nearest := difflib.get_close_matches(str(label), list(map(str, classes)), n=1):
        message += f"The nearest is {nearest[0]!r}. "
    return UserError(message + advice)


def first_few(values: Sequence[Any]) -> str:
    shown = ", ".join(map(repr, values[:4]))
    return f"{shown}, ..." if len(values) > 4 else shown


class _ClassNameIndex(NamedTuple):
    """The class numbers under each spelling of their names, from the strictest to the loosest."""

    exact: dict[str, list[int]]
    normalised: dict[str, list[int]]
    synonyms: dict[str, list[int]]  # ImageNet's names list several, as in "tabby, tabby cat".


@functools.lru_cache(maxsize=8)
def _name_index(classes: Classes) -> _ClassNameIndex:
    index = _ClassNameIndex(defaultdict(list), defaultdict(list), defaultdict(list))
    for number, name in enumerate(map(str, classes)):
        index.exact[name].append(number)
        index.normalised[_normalise(name)].append(number)
        for synonym in set(map(_normalise, name.split(","))):
            index.synonyms[synonym].append(number)
    return index


def _normalise(name: str) -> str:
    """Remove differences of case, Unicode form and leading zeros, and of spaces or underscores."""
    name = unicodedata.normalize("NFKC", name).casefold().strip()
    if name.isdecimal():
        return name.lstrip("0") or "0"
    return " ".join(re.split(r"[\s_]+", name))
