"""Infer the type of a column of text: the first type that holds every value without loss."""

import itertools
import re
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import types as T

from ndspark.spark_ext.versions import to_arrow_type

# These texts mean null in a column of any type but text.
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None")
_MISSING_ARRAY = pa.array(MISSING)
_DIGITS_TO_ONE = bytes.maketrans(b"23456789", b"11111111")

# This matches an integer, but not a code or a telephone number, such as 007 or +4930123456. A
# double is sure to hold one exactly only up to 15 digits.
_SHORT_INTEGER = r"-?(0|[1-9]\d{0,14})|\+(0|[1-9]\d{0,2})"
_NOT_FINITE = r"[-+]?(?i:nan|inf|infinity)"
_DOUBLE = rf"([-+]?(0|[1-9]\d{{0,15}})?\.\d+|{_SHORT_INTEGER})([eE][-+]?\d+)?|{_NOT_FINITE}"
_DATE = r"[1-9]\d{3}-\d\d-\d\d"
_DATE_AND_TIME = _DATE + r"[T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?"
_SPACES = "\xa0\u202f"  # Some countries put these no-break spaces between thousands.
# This matches whatever a person would take for a number, such as $1,200, (5) or 12%.
_LOOKS_NUMERIC = rf"[-+−($€£' ]*\d[\d.,/'’ {_SPACES}]*+([eE][-+]?\d+)?[-)%$€£ ]*"


@dataclass(frozen=True)
class ValueFormat:
    """One way to write the values of a Spark type as text."""

    type: T.DataType
    pattern: str
    decimal_mark: str = ""  # A file must have this mark, if any, for the format to apply.
    thousands_marks: str = ""  # Each of these characters may stand between thousands.

    def parse(self, texts: pa.Array) -> pa.Array:
        """Convert texts in this format to its type."""
        if self.type == T.StringType():
            return pc.if_else(pc.equal(texts, ""), None, texts)
        values = pc.utf8_trim_whitespace(texts)
        values = pc.ascii_ltrim(pc.if_else(pc.is_in(values, _MISSING_ARRAY), None, values), "+")
        for mark in self.thousands_marks:
            values = pc.replace_substring(values, mark, "")
        if self.decimal_mark == ",":
            values = pc.replace_substring(values, ",", ".")
        return values.cast(to_arrow_type(self.type))

    def fits(self, texts: pa.Array, templates: list[str]) -> bool:
        """Tell whether all texts parse without loss. `templates` is their `_digit_templates`."""
        if _mismatches(templates, self.pattern):
            return False
        # A number of up to 18 characters, with an exponent of up to two digits, is within range.
        if isinstance(self.type, T.NumericType) and not _mismatches(templates, _IN_RANGE):
            return True
        try:
            parsed = self.parse(texts.unique())
        except pa.ArrowInvalid:  # A number is past a bigint, or a date does not exist.
            return False
        if self.type != T.DoubleType():
            return True
        # An infinity or a zero must have been written as one, and not as 1e999 or 1e-999.
        extremes = texts.unique().filter(pc.or_(pc.is_inf(parsed), pc.equal(parsed, 0.0)))
        return not _mismatches(extremes.to_pylist(), r"[^1-9eE]*([eE].*)?\s*")


def _grouped(marks: str) -> str:
    return rf"-?(0|[1-9]\d{{0,2}}([{marks}]\d{{3}}){{0,4}})"


_IN_RANGE = r"[^eE]{1,18}([eE][-+]?\d\d?)?|0[.,]\d{1,99}"
TEXT = ValueFormat(T.StringType(), "")
# A column takes the first of these that fits. The comments show how each writes a number.
_FORMATS = (
    ValueFormat(T.LongType(), rf"{_SHORT_INTEGER}|-?[1-9]\d{{15,18}}"),  # 1200
    ValueFormat(T.LongType(), _grouped(_SPACES), "", _SPACES),  # 1 200
    ValueFormat(T.LongType(), _grouped(","), ".", ","),  # 1,200
    ValueFormat(T.LongType(), f"{_grouped('.')}|{_SHORT_INTEGER}", ",", "."),  # 1.200
    ValueFormat(T.DoubleType(), _DOUBLE, "."),  # 1200.5
    ValueFormat(T.DoubleType(), _DOUBLE.replace(r"\.", ","), ","),  # 1200,5
    ValueFormat(T.DoubleType(), _grouped(",") + r"(\.\d+)?", ".", ","),  # 1,200.5
    ValueFormat(
        T.DoubleType(), _grouped("." + _SPACES) + r"(,\d+)?", ",", "." + _SPACES
    ),  # 1.200,5
    ValueFormat(T.BooleanType(), "(?i:true|false)"),
    ValueFormat(T.DateType(), _DATE),
    ValueFormat(T.TimestampNTZType(), _DATE_AND_TIME),
    ValueFormat(T.TimestampType(), _DATE_AND_TIME + r"(Z|[-+]\d\d:?\d\d)"),
)


class ColumnProfile:
    """The formats that fit all of a column's values so far, and what to tell the user of it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_empty = True
        self.marked_example = ""  # This is the first value that has a dot or a comma.
        self._formats = list(_FORMATS)
        self._has_typed_value = False  # A column of only "nan" or "inf" is taken for text.
        self._missing_count = 0  # This counts values such as NA, but not empty ones.
        self._text_example = ""  # This value kept a column of otherwise typed values as text.

    @property
    def decimal_marks(self) -> set[str]:
        """The decimal marks by which the column reads as numbers. `1,200` allows both."""
        marks = {item.decimal_mark for item in self._formats} - {""}
        return marks if self.marked_example else set()

    def observe(self, texts: pa.Array) -> None:
        """Rule out the formats that do not fit one more batch of the column's values."""
        if not self._formats:
            return
        counts = _digit_templates(texts).value_counts()
        trimmed = pc.utf8_trim_whitespace(counts.field("values")).to_pylist()
        self.is_empty = self.is_empty and not any(trimmed)
        templates = [text for text in trimmed if text not in MISSING]
        if len(templates) < len(trimmed):
            pairs = zip(trimmed, counts.field("counts").to_pylist(), strict=True)
            self._missing_count += sum(count for text, count in pairs if text in MISSING[1:])
        if not templates:
            return
        previous_formats = self._formats
        self._formats = [item for item in previous_formats if item.fits(texts, templates)]
        if not self._formats:
            self._record_text_example(texts, previous_formats)
        elif _mismatches(templates, _NOT_FINITE):
            self._has_typed_value = True
            if not self.marked_example and _mismatches(templates, "[^.,]*"):
                marked = texts.filter(pc.match_substring_regex(texts, "[.,]"))
                self.marked_example = marked[0].as_py().strip()

    def choose_format(self, table_type: T.DataType | None, decimal_mark: str) -> ValueFormat:
        """Return the column's format. In an append, it has the table's type if that fits."""
        formats = [item for item in self._formats if item.decimal_mark in ("", decimal_mark)]
        formats.append(TEXT)
        first = formats[0] if self._has_typed_value else TEXT
        return next((item for item in formats if item.type == table_type), first)

    def note(self, name: str, chosen: ValueFormat) -> str | None:
        """Return what the user should know about the format that was chosen, if anything."""
        if chosen != TEXT and self._missing_count:
            return f"Column {name!r} has {self._missing_count:,} values such as NA, stored as null."
        if chosen == TEXT and self._text_example:
            return f"Column {name!r} stays text, as it holds {self._text_example[:60]!r}."
        if chosen == TEXT and self.decimal_marks:
            example = self.marked_example
            return f"Column {name!r} stays text. If {example!r} is a number, pass --decimal."
        return None

    def _record_text_example(self, texts: pa.Array, previous_formats: list[ValueFormat]) -> None:
        """Find the value that ruled out the last formats, if the user may have expected a type."""
        values = pc.utf8_trim_whitespace(texts)
        values = values.filter(pc.invert(pc.is_in(values, _MISSING_ARRAY)))
        sample = values[:200].to_pylist()
        if self._has_typed_value or len(_mismatches(sample, _LOOKS_NUMERIC)) < len(sample) / 2:
            values = values.to_pylist()
            fewest = min((_mismatches(values, item.pattern) for item in previous_formats), key=len)
            # If all values match a pattern, one of them failed to parse, most likely the longest.
            self._text_example = fewest[0] if fewest else max(values, key=len)


def is_number(cell: str) -> bool:
    """Tell whether a cell is a plain number, with either decimal mark."""
    return bool(re.fullmatch(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?", cell.strip()))


def _digit_templates(texts: pa.Array) -> pa.Array:
    """Replace every digit from 2 to 9 by 1.

    No pattern here tells those digits apart, so a value matches if its template does. A column of
    numbers has few different templates, which saves matching each value.
    """
    _, offsets, data = texts.buffers()
    replaced = pa.py_buffer(data.to_pybytes().translate(_DIGITS_TO_ONE))
    return pa.StringArray.from_buffers(len(texts), offsets, replaced, offset=texts.offset)


def _mismatches(texts: list[str], pattern: str) -> list[str]:
    return list(itertools.filterfalse(re.compile(pattern, re.ASCII).fullmatch, texts))
