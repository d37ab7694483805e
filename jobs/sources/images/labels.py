"""Turn images' labels into numbers that agree with the table that they are appended to.

A class is stored in two columns: its number in `label`, and its name in `category`.
"""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import tables
from ndspark.spark_ext.storage.table import Table

CLASS_FIELDS = (T.StructField("label", T.LongType()), T.StructField("category", T.StringType()))
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_CLASS_NUMBER = re.compile(r"0{0,9}[0-9]{1,5}")  # A larger number is an id or a date.
_DIGITS_AND_MARKS = re.compile(r"-?[\d., ]+")
_DOT_BEFORE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}
_ADVICE = "Mend it, or pass --label-names to take each label as a class name, just as it is."

ClassNumbers = dict[str, int]  # This gives each class's number by its name.


@dataclass(frozen=True)
class LabelEncoding:
    """How the texts of labels, or the names of folders, become a table's columns."""

    fields: T.StructType
    values: dict[str, dict[str, Any]]  # For each text, this has its value in each of the fields.
    classes: ClassNumbers


def encode_labels(
    texts: set[str], table_classes: ClassNumbers, *, are_names: bool, delimiter: str
) -> LabelEncoding:
    """Store numbers as they are, and number any other texts as classes. An unclear mix is refused.

    Numbers too are taken for class names if `are_names` is set, or if the table has classes.
    """
    present = {text for text in texts if text.lower() not in _MISSING}
    numbers = {text: float(text) for text in present if _NUMBER.fullmatch(text)}
    if not are_names:
        _check_unambiguous(present, numbers, bool(table_classes), delimiter)
    if numbers and not table_classes and not are_names:
        return _encode_numbers(texts, numbers)
    return _encode_names(texts, table_classes, by_numeral=not are_names)


def encode_folders(
    names: set[str], table_classes: ClassNumbers, *, are_names: bool
) -> LabelEncoding:
    """Store the names of folders as classes. Numerals are class numbers unless `are_names`."""
    if not names and not table_classes:
        return LabelEncoding(T.StructType(), values={}, classes={})
    return _encode_names(names, table_classes, by_numeral=not are_names)


def normalize_name(name: str) -> str:
    """Compose a name's accents with their letters, since macOS stores them apart in file names."""
    return unicodedata.normalize("NFC", name)


def read_table_classes(
    spark: SparkSession, table: Table | None, *, only_one_to_one: bool = False
) -> ClassNumbers:
    """Return the classes of a table's rows, or of its annotations, sorted by number.

    With `only_one_to_one` there are none unless numbers and names pair up. In a table that ingest
    did not make from images, `category` may be about something else.
    """
    if table is None:
        return {}
    df = tables.scan(spark, table)
    names = table.schema.names
    if "annotations" in names and "label" not in names:
        annotations = table.schema["annotations"].dataType
        if not isinstance(annotations, T.ArrayType):
            return {}
        df = df.select(F.inline("annotations"))
        names = getattr(annotations.elementType, "names", [])
    if "label" not in names or "category" not in names:
        return {}
    rows = df.select("category", "label").dropna().distinct().collect()
    classes = {row.category: row.label for row in sorted(rows, key=lambda row: row.label)}
    return {} if only_one_to_one and len(set(classes.values())) < len(rows) else classes


def check_same_numbers(
    file_names: Mapping[int, str | None], table_classes: ClassNumbers, source: str
) -> None:
    """Refuse a file, given its class names by number, that numbers them unlike the table."""
    table_names = {label: name for name, label in table_classes.items()}
    for label, name in file_names.items():
        if name is None:
            continue
        if label in table_names and table_names[label] != name:
            conflict = f"{label} is {table_names[label]!r}"
        # A file may give one name to several numbers. It is enough that the table's is among them.
        elif name in table_classes and file_names.get(table_classes[name]) != name:
            conflict = f"{name!r} is {table_classes[name]}"
        else:
            continue
        raise UserError(
            f"{source} gives {name!r} the number {label}, but in the table {conflict}. Renumber "
            "its categories, or write another table."
        )


def _encode_numbers(texts: set[str], numbers: dict[str, float]) -> LabelEncoding:
    """Store labels as bigints if all are whole, or else as doubles. Any other text is null."""
    are_integers = all(value.is_integer() and abs(value) < 2**63 for value in numbers.values())
    values: dict[str, dict[str, Any]] = {text: {"label": None} for text in texts}
    for text, number in numbers.items():
        values[text]["label"] = _parse_integer(text) if are_integers else number
    fields = T.StructType().add("label", "long" if are_integers else "double")
    return LabelEncoding(fields, values, classes={})


def _encode_names(
    texts: set[str], table_classes: ClassNumbers, *, by_numeral: bool
) -> LabelEncoding:
    """Store each text as a class. Only an empty text is null."""
    names = {text: normalize_name(text) for text in texts}
    if by_numeral:
        spellings = _numeral_spellings(names.values(), table_classes)
        names = {text: spellings[name] for text, name in names.items()}
    classes = _number_classes(filter(None, names.values()), table_classes, by_numeral=by_numeral)
    values = {
        text: {"label": classes.get(name), "category": name or None} for text, name in names.items()
    }
    return LabelEncoding(T.StructType(list(CLASS_FIELDS)), values, classes)


def _number_classes(
    names: Iterable[str], table_classes: ClassNumbers, *, by_numeral: bool
) -> ClassNumbers:
    """Keep the table's numbers, and give the new names the next ones, in sorted order.

    With `by_numeral`, names such as `10` and `007` are those very numbers, provided that all the
    names are numerals, and that the table's classes are numbered so too.
    """
    new_names = sorted(set(names) - set(table_classes))
    if by_numeral and all(map(_CLASS_NUMBER.fullmatch, (*table_classes, *new_names))):
        by_value = {name: int(name) for name in sorted((*table_classes, *new_names), key=int)}
        if table_classes.items() <= by_value.items():
            return by_value
    first_free = max(table_classes.values(), default=-1) + 1
    return table_classes | {name: label for label, name in enumerate(new_names, first_free)}


def _numeral_spellings(names: Iterable[str], table_classes: ClassNumbers) -> dict[str, str]:
    """Give `7` and `007` one spelling: the table's, or else the first. Other names keep theirs."""
    by_value: dict[int, str] = {}
    spellings = {}
    for name in (*table_classes, *sorted(names)):
        is_numeral = _CLASS_NUMBER.fullmatch(name)
        spelling = by_value.setdefault(int(name), name) if is_numeral else name
        spellings[name] = name if name in table_classes else spelling
    return spellings


def _is_digits(text: str) -> bool:
    return text.lstrip("+-").isdecimal()


def _parse_integer(text: str) -> int:
    """Parse "12" or "12.0". Plain digits skip the float, which would round a long id."""
    return int(text) if _is_digits(text) else int(float(text))


def _check_unambiguous(
    texts: set[str], numbers: dict[str, float], table_has_classes: bool, delimiter: str
) -> None:
    """Refuse labels that mix numbers with other text, or that spell one class in two ways."""
    spellings: dict[str, str] = {}
    for text in sorted(texts):
        if text in numbers:
            # An integer past a bigint would be stored as a double, and so be rounded.
            limit = 2**63 if _is_digits(text) and not table_has_classes else math.inf
            if abs(numbers[text]) >= limit:
                raise UserError(f"the label {text!r} is too large a number. {_ADVICE}")
            # In the countries whose files have semicolons, 1.200 is a whole number.
            is_ambiguous = delimiter == ";" and bool(_DOT_BEFORE_THOUSANDS.fullmatch(text))
        else:
            name = normalize_name(text)
            folded = unicodedata.normalize("NFKC", text).casefold().rstrip(".")
            other_name = spellings.setdefault(folded, name)
            if other_name != name:
                raise UserError(
                    f"the labels {other_name!r} and {text!r} may be one class. {_ADVICE}"
                )
            may_be_number = bool(numbers or _DIGITS_AND_MARKS.fullmatch(text))
            is_ambiguous = may_be_number and not table_has_classes
        if is_ambiguous:
            raise UserError(f"the label {text!r} is ambiguous among numbers. {_ADVICE}")
