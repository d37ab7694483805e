"""Map a table's labels to a model's class numbers: by name, where both have names.

The two often number their classes differently. For example, ingest numbers a folder's classes in
the order of their names, and a pretrained model has an order of its own.
"""

import difflib
import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ndspark.ml.metrics.arrays import is_text
from ndspark.spark_ext.errors import UserError

# What each of a model's classes stands for, in order: a name, or one of the table's numbers.
Classes = tuple[Any, ...]
# The name that a table stores for each of its own class numbers.
LabelNames = Mapping[int, str]

_HOW_TO_NAME = "give the model's classes in order, with --set classes=A,B,C or classes=FILE.txt"
_HOW_TO_MATCH_NUMBERS = (
    "If the table's numbers are the model's own, say so with --set match=numbers."
)
# A model with this many times the table's classes was hardly trained with the table's numbers.
_SUSPICIOUS_CLASS_RATIO = 5


class DeclaredNames(dict[int, str]):
    """The names that a column declares for its numbers, as Hugging Face's `ClassLabel` does.

    Some of these classes may not occur. A list of such labels is a list of classes, and never a 0
    or 1 for each class. The label -1 means that there is none.
    """


@dataclass(frozen=True)
class ClassMapping:
    """Turns labels into the model's class numbers, and those numbers into names for reports."""

    classes: Classes | None = None

    label_names: tuple[tuple[int, str], ...] = ()
    """The table's class numbers with their names. It is empty unless labels are matched by them."""

    match_numbers: bool = False
    """Whether the user said that the table's numbers are the model's, whatever their names."""

    @classmethod
    def checked(
        cls,
        classes: Classes | None,
        label_names: LabelNames,
        *,
        match_numbers: bool,
        class_count: int | None = None,
        gives_text: bool = False,
    ) -> "ClassMapping":
        """Choose between matching by name and by number, and refuse classes that do not match.

        `class_count` is how many classes the model scores, and `gives_text` says that its output
        is a class's name.
        """
        if classes and class_count and len(classes) != class_count:
            raise UserError(
                f"{len(classes):,} classes were named, but the model scores {class_count:,}."
            )
        by_number = cls(classes, match_numbers=match_numbers)
        if match_numbers or not label_names:
            return by_number
        if by_number.has_names or gives_text:
            by_name = cls(classes, tuple(sorted(label_names.items())))
            if classes:
                for name in label_names.values():
                    by_name._number_for_stored_name(name)  # This refuses an unknown name.
            return by_name
        if class_count and not by_number.has_ids:
            _check_numbers_are_plausible(label_names, class_count)
        return by_number

    @property
    def has_ids(self) -> bool:
        """Whether the model's classes are given as the table's numbers, such as COCO's ids."""
        return bool(self.classes) and not any(isinstance(name, str) for name in self.classes or ())

    @property
    def has_names(self) -> bool:
        """Whether the classes have meaningful names, unlike transformers' default of LABEL_0."""
        if not self.classes or self.has_ids:
            return False
        return any(not re.fullmatch(r"LABEL_\d+", str(name)) for name in self.classes)

    def class_name(self, number: Any) -> str:
        """Return the name of one of the model's classes. A class that is text names itself."""
        if self.classes and not isinstance(number, str) and 0 <= number < len(self.classes):
            return str(self.classes[int(number)])
        return str(number)

    def to_names(self, labels: np.ndarray) -> np.ndarray:
        """Return the labels as names, for a model whose output is a class's name."""
        if is_text(labels):
            return labels
        if not self.label_names:
            raise UserError(
                f"a label is {labels.flat[0]}, but the model gives names. Use names as labels."
            )
        return _map_distinct(labels, dict(self.label_names).get, object)

    def to_numbers(self, labels: np.ndarray) -> np.ndarray:
        """Return the model's class number for each label."""
        if is_text(labels):
            return _map_distinct(labels, self._number_for_label, np.int64)
        if labels.dtype.kind == "f":
            fractional = labels[labels % 1 != 0]
            if fractional.size:
                raise UserError(f"a label is {fractional[0]}, expected a class's number or name.")
        labels = labels.astype(np.int64, copy=False)
        if self.label_names:
            names = dict(self.label_names)

            def by_its_name(label: int) -> int:
                return self._number_for_stored_name(names.get(label, str(label)))

            return _map_distinct(labels, by_its_name, np.int64)
        if self.has_ids:
            return _map_distinct(labels, self._number_for_label, np.int64)
        return labels

    def _number_for_stored_name(self, name: str) -> int:
        classes = self.classes or ()
        matches = _matching_classes(classes, name)
        if len(matches) != 1:
            advice = (
                f"Name the folders or labels as the model does, or {_HOW_TO_NAME}. "
                f"{_HOW_TO_MATCH_NUMBERS}"
            )
            raise _unmatched_error(classes, name, advice)
        return matches[0]

    def _number_for_label(self, label: Any) -> int:
        """Look a label up among the classes. Digits that name no class are a class's number."""
        matches = _matching_classes(self.classes or (), str(label))
        if len(matches) == 1:
            return matches[0]
        if not matches and not self.has_ids and re.fullmatch(r"-?\d{1,18}", str(label)):
            return int(label)
        if not self.classes:
            raise UserError(
                f"a label is {label!r}, but the model has no class names. "
                f"Use its numbers as labels, or {_HOW_TO_NAME}."
            )
        raise _unmatched_error(self.classes, label, f"Rename the labels, or {_HOW_TO_NAME}.")


def check_class_range(numbers: np.ndarray, class_count: int, *, ignorable: bool = False) -> None:
    """Refuse a label that is no class of the model. `ignorable` offers the setting `ignore`."""
    outside = numbers[(numbers < 0) | (numbers >= class_count)]
    if not outside.size:
        return
    message = (
        f"a label is {outside[0]}, expected 0 to {class_count - 1} for a model with "
        f"{class_count:,} classes. Renumber the labels, or {_HOW_TO_NAME}."
    )
    if ignorable:
        message += f" To leave that label out, pass --set ignore={outside[0]}."
    raise UserError(message)


def _check_numbers_are_plausible(label_names: LabelNames, class_count: int) -> None:
    """Refuse to take a folder's few classes, numbered from 0, for the first of a large model's."""
    count = len(label_names)
    numbered_from_zero = count > 1 and max(label_names) == count - 1
    if numbered_from_zero and _SUSPICIOUS_CLASS_RATIO * count <= class_count:
        names = [label_names[number] for number in sorted(label_names)]
        raise UserError(
            f"the table numbers its {count} classes 0 to {count - 1} in the order of their "
            f"names ({_first_few(names)}), but the model has {class_count:,} classes, with no "
            f"names to match them by. To match them, {_HOW_TO_NAME}. {_HOW_TO_MATCH_NUMBERS}"
        )


def _map_distinct(labels: np.ndarray, function: Callable[[Any], Any], dtype: Any) -> np.ndarray:
    """Apply a function to every label, calling it once for each distinct one."""
    if labels.dtype == object and any(label is None for label in labels.flat):
        raise UserError("a row's labels hold a null. Fill it, or leave the row out.")
    distinct, inverse = np.unique(labels, return_inverse=True)
    results = np.array([function(label) for label in distinct.tolist()], dtype)
    return results[inverse].reshape(labels.shape)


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
    """Remove differences of case, of Unicode form, and between spaces and underscores."""
    return " ".join(re.split(r"[\s_]+", unicodedata.normalize("NFKC", name).casefold().strip()))


def _matching_classes(classes: Classes, name: str) -> list[int]:
    """Return the classes that a name matches, by the strictest spelling that matches any."""
    index = _name_index(classes)
    if name in index.exact:
        return index.exact[name]
    normalised = _normalise(name)
    if normalised in index.normalised:
        return index.normalised[normalised]
    return index.synonyms.get(normalised, [])


def _unmatched_error(classes: Classes, label: Any, advice: str) -> UserError:
    """Return the error for a label that matches no class, or several."""
    matches = _matching_classes(classes, str(label))
    if len(matches) > 1:
        return UserError(
            f"the label {label!r} names the model's classes {_first_few(matches)} alike. "
            f"Use numbers as labels, or {_HOW_TO_NAME}."
        )
    message = (
        f"the label {label!r} is none of the model's {len(classes):,} classes "
        f"({_first_few(classes)}). "
    )
    if nearest := difflib.get_close_matches(str(label), list(map(str, classes)), n=1):
        message += f"The nearest is {nearest[0]!r}. "
    return UserError(message + advice)


def _first_few(values: Sequence[Any]) -> str:
    shown = ", ".join(map(repr, values[:4]))
    return f"{shown}, ..." if len(values) > 4 else shown
