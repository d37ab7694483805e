"""Classes whose names are numbers, such as the folders `1` to `12`, or COCO's ids."""

import re

from ndspark.ml.metrics.reading.label_names import LabelNames
from ndspark.ml.metrics.reading.name_matching import HOW_TO_MATCH_NUMBERS
from ndspark.spark_ext.errors import UserError

_NUMERAL = re.compile(r"(?:LABEL_)?(-?[0-9]{1,18})")
_FIRST_NUMBER = re.compile(r"[0-9]{1,18}")


def stated_numbers(names: LabelNames) -> dict[int, int] | None:
    """Return the number that each label's name states, if all are like `10`, `007` or `LABEL_3`."""
    numbers = {}
    for label, name in names.items():
        match = _NUMERAL.fullmatch(name)
        if match is None:
            return _numbers_out_of_order(names)
        numbers[label] = int(match[1])
    return numbers


def _numbers_out_of_order(names: LabelNames) -> dict[int, int] | None:
    """Return the numbers in names such as `class_10` or `10_dog`, if sorting as text mixed them up.

    They must count the classes, from 0 or from 1. Any other number may just be part of a name.
    """
    numbers = {}
    for label, name in sorted(names.items()):
        match = _FIRST_NUMBER.search(name)
        if match is None:
            return None
        numbers[label] = int(match[0])
    found = list(numbers.values())
    counts_classes = sorted(found) in (list(range(len(found))), list(range(1, len(found) + 1)))
    is_sorted_as_text = [names[label] for label in numbers] == sorted(names.values())
    return numbers if counts_classes and is_sorted_as_text and found != sorted(found) else None


def fit_to_classes(numbers: dict[int, int], class_count: int | None) -> dict[int, int] | None:
    """Return the model's class for each label's number, or None if the numbers cannot be its own.

    If there is one for each class, but they count from 1 or have gaps, they are taken in order.
    """
    distinct = sorted(set(numbers.values()))
    if class_count is None:
        return numbers if distinct[0] == 0 else None
    if distinct[0] >= 0 and distinct[-1] < class_count:
        return numbers
    if len(distinct) != class_count:
        return None
    places = {number: place for place, number in enumerate(distinct)}
    return {label: places[number] for label, number in numbers.items()}


def numbers_by_name(
    label_names: LabelNames, stated: dict[int, int], class_count: int | None, match: str | None
) -> dict[int, int]:
    """Return the model's class for each label whose name is a numeral, or refuse if in doubt."""
    own = {label: label for label in label_names}
    by_name = fit_to_classes(stated, class_count)
    if match == "names":
        return by_name or stated
    if stated == own:
        if class_count is None and sorted(own) == list(range(1, len(own) + 1)):
            raise UserError(
                f"the table's classes are 1 to {len(own)}, and nothing shows whether the model "
                "counts from 0 or from 1. If from 0, list the table's numbers in order, with "
                f"--set classes=1,2,3 or classes=FILE.txt. {HOW_TO_MATCH_NUMBERS}"
            )
        return by_name or own
    if by_name is None or by_name == own:
        return own
    # A model that was trained on this table has its numbers, and any other has those of the names.
    label = next(label for label in sorted(own) if by_name[label] != label)
    raise UserError(
        f"the table gives the number {label} to the class named {label_names[label]!r}, so the "
        f"model may know it as {label} or as {by_name[label]}. If the names are the model's "
        f"numbers, say so with --set match=names. {HOW_TO_MATCH_NUMBERS}"
    )
