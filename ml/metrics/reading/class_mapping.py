"""Map a table's labels to a model's class numbers: by name, where both have names.

The two often number their classes differently. For example, ingest numbers a folder's classes in
the order of their names, and a pretrained model has an order of its own.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ndspark.ml.metrics.arrays import is_text
from ndspark.ml.metrics.reading.class_predictions import NO_ANSWER
from ndspark.ml.metrics.reading.label_names import (
    DeclaredNames,
    LabelNames,
    UnpairedNames,
    UnprovenNames,
)
from ndspark.ml.metrics.reading.name_matching import (
    HOW_TO_MATCH_NUMBERS,
    HOW_TO_NAME,
    Classes,
    are_same_in_order,
    first_few,
    matching_classes,
    unmatched_error,
)
from ndspark.ml.metrics.reading.numerals import fit_to_classes, numbers_by_name, stated_numbers
from ndspark.spark_ext.errors import UserError

NO_LABEL = -100  # torch and transformers give this label to whatever counts for nothing.
# A model with this many times the table's classes was hardly trained with the table's numbers.
_SUSPICIOUS_CLASS_RATIO = 5


@dataclass(frozen=True)
class ClassMapping:
    """Turns labels into the model's class numbers, and those numbers into names for reports."""

    classes: Classes | None = None

    label_names: tuple[tuple[int, str], ...] = ()
    """The table's class numbers with their names. It is empty unless labels are matched by them."""

    match_numbers: bool = False
    """Whether the user said that the table's numbers are the model's, whatever their names."""

    renumbering: tuple[tuple[int, int], ...] = ()
    """Each of the table's numbers with the model's, where they differ and no names relate them."""

    @classmethod
    def checked(
        cls,
        classes: Classes | None,
        label_names: LabelNames,
        *,
        match: str | None,
        class_count: int | None = None,
        gives_text: bool = False,
        of_boxes: bool = False,
    ) -> "ClassMapping":
        """Choose between matching by name and by number, and refuse classes that do not match.

        `match` is the user's setting. `class_count` is how many classes the model scores, and
        `gives_text` says that its output is a class's name. `of_boxes` says that the labels are
        the ids of a detector's categories.
        """
        if classes and class_count and len(classes) != class_count:
            raise UserError(
                f"{len(classes):,} classes were named, but the model scores {class_count:,}."
            )
        class_count = len(classes) if classes else class_count
        by_number = cls(classes, match_numbers=match == "numbers")
        if by_number.match_numbers or not label_names:
            return by_number
        if isinstance(label_names, UnpairedNames):
            _check_categories_agree(classes or (), label_names)
            return by_number
        if isinstance(label_names, UnprovenNames) and match != "names":
            _check_files_agree(classes or (), label_names)
            return by_number
        if gives_text:
            return by_number._by_name(label_names)
        if by_number.has_ids or (classes and are_same_in_order(classes, label_names)):
            return by_number

        stated = None if of_boxes else stated_numbers(label_names)
        if by_number.has_names and not by_number._takes_as_numbers(label_names, stated, match):
            return by_number._by_name(label_names)
        if of_boxes:
            ids = {label: label for label in label_names}
            return by_number._renumbered(fit_to_classes(ids, class_count) or ids)
        if class_count and not (stated and match == "names"):
            _check_numbers_are_plausible(label_names, class_count)
        if stated is not None:
            return by_number._renumbered(numbers_by_name(label_names, stated, class_count, match))
        if isinstance(label_names, DeclaredNames) and class_count in (None, len(label_names)):
            return cls(tuple(label_names.values()))  # The model's classes take the table's names.
        return by_number

    def _by_name(self, label_names: LabelNames) -> "ClassMapping":
        by_name = replace(self, label_names=tuple(sorted(label_names.items())))
        if self.classes and not isinstance(label_names, DeclaredNames):
            for name in label_names.values():
                by_name._number_for_stored_name(name)  # This refuses an unknown name.
        return by_name

    def _takes_as_numbers(
        self, label_names: LabelNames, stated: dict[int, int] | None, match: str | None
    ) -> bool:
        """Say whether names that are numerals can only be the numbers of these named classes.

        A few of them, without 0, could as well count from 1.
        """
        classes = self.classes or ()
        if stated is None or any(matching_classes(classes, name) for name in label_names.values()):
            return False
        numbers = fit_to_classes(stated, len(classes))
        return numbers is not None and (0 in numbers.values() or match == "names")

    def _renumbered(self, numbers: Mapping[int, int]) -> "ClassMapping":
        if all(label == number for label, number in numbers.items()):
            return self
        return replace(self, renumbering=tuple(sorted(numbers.items())))

    @property
    def changes_numbers(self) -> bool:
        """Whether a number in the table may stand for another of the model's."""
        return bool(self.label_names or self.renumbering or self.has_ids)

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
        if self.classes and number == NO_ANSWER:
            return "no answer"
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
        if self.renumbering:
            numbers = dict(self.renumbering)
            return _map_distinct(labels, lambda label: numbers.get(label, label), np.int64)
        if self.has_ids:
            return _map_distinct(labels, self._number_for_label, np.int64)
        return labels

    def _number_for_stored_name(self, name: str) -> int:
        classes = self.classes or ()
        matches = matching_classes(classes, name)
        if len(matches) != 1:
            advice = (
                f"Name the folders or labels as the model does, or {HOW_TO_NAME}. "
                f"{HOW_TO_MATCH_NUMBERS}"
            )
            raise unmatched_error(classes, name, advice)
        return matches[0]

    def _number_for_label(self, label: Any) -> int:
        """Look a label up among the classes. Digits that name no class are a class's number."""
        matches = matching_classes(self.classes or (), str(label))
        if len(matches) == 1:
            return matches[0]
        if not matches and not self.has_ids and re.fullmatch(r"-?\d{1,18}", str(label)):
            return int(label)
        if not self.classes:
            raise UserError(
                f"a label is {label!r}, but the model has no class names. "
                f"Use its numbers as labels, or {HOW_TO_NAME}."
            )
        raise unmatched_error(self.classes, label, f"Rename the labels, or {HOW_TO_NAME}.")


def check_class_range(
    numbers: np.ndarray, class_count: int, *, ignorable: bool = False, first: int = 0
) -> None:
    """Refuse a label that is no class of the model, whose classes count from `first`.

    `ignorable` offers the setting `ignore`.
    """
    outside = numbers[(numbers < first) | (numbers >= first + class_count)]
    if not outside.size:
        return
    message = (
        f"a label is {outside[0]}, expected {first} to {first + class_count - 1} for a model with "
        f"{class_count:,} classes. Renumber the labels, or {HOW_TO_NAME}."
    )
    if ignorable:
        message += f" To leave that label out, pass --set ignore={outside[0]}."
    raise UserError(message)


def _check_categories_agree(classes: Classes, names: UnpairedNames) -> None:
    """Refuse to go by the numbers if every category is a class of the model, but not theirs."""
    matches = [matching_classes(classes, name) for _, name in names.pairs]
    if not all(matches):
        return
    for (label, name), numbers in zip(names.pairs, matches, strict=True):
        if label not in numbers:
            raise UserError(
                f"a row has the label {label} and the category {name!r}, which is the model's "
                f"class {numbers[0]}, and the two columns do not pair up. To go by the names, "
                f"pass --label category. {HOW_TO_MATCH_NUMBERS}"
            )


def _check_files_agree(classes: Classes, names: UnprovenNames) -> None:
    """Refuse to go by the numbers if the table's files number a class unlike the model."""
    for label, name in names.items():
        numbers = matching_classes(classes, name)
        if numbers and label not in numbers:
            raise UserError(
                f"in the table's files {label} is {name!r}, which is the model's class "
                f"{numbers[0]}, but the column has lost its names. If it still has the files' "
                f"numbers, say so with --set match=names. {HOW_TO_MATCH_NUMBERS}"
            )


def _check_numbers_are_plausible(label_names: LabelNames, class_count: int) -> None:
    """Refuse to take a table's few classes, numbered from 0, for the first of a large model's."""
    count = len(label_names)
    numbered_from_zero = count > 1 and max(label_names) == count - 1
    if numbered_from_zero and _SUSPICIOUS_CLASS_RATIO * count <= class_count:
        names = [label_names[number] for number in sorted(label_names)]
        raise UserError(
            f"the table numbers its {count} classes 0 to {count - 1} "
            f"({first_few(names)}), but the model has {class_count:,} classes, with no such "
            f"names to match them by. To match them, {HOW_TO_NAME}. {HOW_TO_MATCH_NUMBERS}"
        )


def _map_distinct(labels: np.ndarray, function: Callable[[Any], Any], dtype: Any) -> np.ndarray:
    """Apply a function to every label, calling it once for each distinct one."""
    if labels.dtype == object and any(label is None for label in labels.flat):
        raise UserError("a row's labels hold a null. Fill it, or leave the row out.")
    distinct, inverse = np.unique(labels, return_inverse=True)
    results = np.array([function(label) for label in distinct.tolist()], dtype)
    return results[inverse].reshape(labels.shape)
