"""Infer the type of a column of text: the first type that holds every value without loss."""

import itertools
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import types as T

from ndspark.spark_ext.versions import to_arrow_type

# These texts mean null in a column of any type but text.
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None")
_MISSING_ARRAY = pa.array(MISSING)
_DIGITS_TO_ONE = bytes.maketrans(b"23456789", b"11111111")
_SAFE_NUMBER_LENGTH = 18  # A number this short, with no exponent, cannot overflow.


def _integer_pattern(max_digits: int) -> str:
    """Match an integer, but not a code or a telephone number, such as 007 or +4930123456."""
    return rf"(-?(0|[1-9]\d{{0,{max_digits - 1}}})|\+(0|[1-9]\d{{0,2}}))"


_BIGINT = _integer_pattern(19)
_NOT_FINITE = r"[-+]?(?i:nan|inf|infinity)"
_DECIMAL = r"[-+]?(0|[1-9]\d{0,15})?\.\d+"
# A double is sure to hold an integer exactly only up to 15 digits.
_DOUBLE = rf"({_DECIMAL}|{_integer_pattern(15)})([eE][-+]?\d+)?|{_NOT_FINITE}"
_DATE = r"[1-9]\d{3}-\d\d-\d\d"
_DATE_AND_TIME = _DATE + r"[T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?"
_NO_BREAK_SPACES = "\xa0\u202f"  # Some countries put these between thousands.
# This matches an integer that may have marks between its thousands, such as 1.200 or 1,200.
_GROUPED_INTEGER = r"-?[1-9]\d{0,2}([.,]\d{3})*|0"
# This matches whatever a person would take for a number, such as $1,200, (5) or 12%.
_LOOKS_NUMERIC = rf"[-+−($€£' ]*\d[\d.,/'’ {_NO_BREAK_SPACES}]*+([eE][-+]?\d+)?[-)%$€£ ]*"


@dataclass(frozen=True)
class ValueFormat:
    """One way to write the values of a Spark type as text."""

    type: T.DataType
    pattern: str
    decimal_mark: str = "."
    thousands_marks: str = ""  # Each of these characters may stand between thousands.

    def parse(self, texts: pa.Array) -> pa.Array:
        """Convert texts in this format to its type."""
        if self.type == T.StringType():
            return pc.if_else(pc.equal(texts, ""), None, texts)
        values = pc.utf8_trim_whitespace(texts)
        values = pc.if_else(pc.is_in(values, _MISSING_ARRAY), None, values)
        values = pc.utf8_ltrim(values, "+")
        for mark in self.thousands_marks:
            values = pc.replace_substring(values, mark, "")
        if self.decimal_mark != ".":
            values = pc.replace_substring(values, self.decimal_mark, ".")
        return values.cast(to_arrow_type(self.type))

    def fits(self, values: pa.Array, templates: list[str]) -> bool:
        """Tell whether all values parse without loss. `templates` is their `_digit_templates`."""
        if not _all_match(templates, self.pattern):
            return False
        if isinstance(self.type, T.NumericType) and not any(map(_may_overflow, templates)):
            return True
        try:
            parsed = self.parse(values)
        except pa.ArrowInvalid:  # A number is past a bigint, or a date does not exist.
            return False
        if not pa.types.is_floating(parsed.type):
            return True
        # An infinity must have been written as one. Otherwise a number such as 1e999 overflowed.
        not_finite = values.filter(pc.invert(pc.is_finite(parsed)))
        return _all_match(not_finite.to_pylist(), _NOT_FINITE)


_TEXT = ValueFormat(T.StringType(), "")
_PLAIN_INTEGER = ValueFormat(T.LongType(), _BIGINT)
# A column takes the first of these that fits. The comments show how each writes a number.
_FORMATS = (
    _PLAIN_INTEGER,  # 1200
    ValueFormat(T.DoubleType(), _DOUBLE),  # 1200.5
    ValueFormat(T.DoubleType(), _DOUBLE.replace(r"\.", ","), decimal_mark=","),  # 1200,5
    ValueFormat(  # 1 200
        T.LongType(),
        rf"0|-?[1-9]\d{{0,2}}([{_NO_BREAK_SPACES}]\d{{3}})*",
        thousands_marks=_NO_BREAK_SPACES,
    ),
    ValueFormat(  # 1,200.5
        T.DoubleType(), r"-?(0|[1-9]\d{0,2}(,\d{3}){0,4})(\.\d+)?", thousands_marks=","
    ),
    ValueFormat(  # 1.200,5 or 1 200,5
        T.DoubleType(),
        rf"-?(0|[1-9]\d{{0,2}}([.{_NO_BREAK_SPACES}]\d{{3}}){{0,4}})(,\d+)?",
        decimal_mark=",",
        thousands_marks="." + _NO_BREAK_SPACES,
    ),
    ValueFormat(T.BooleanType(), "(?i:true|false)"),
    ValueFormat(T.DateType(), _DATE),
    ValueFormat(T.TimestampNTZType(), _DATE_AND_TIME),
    ValueFormat(T.TimestampType(), _DATE_AND_TIME + r"(Z|[-+]\d\d:?\d\d)"),
)


class ColumnProfile:
    """The formats that fit all of a CSV column's values so far, and what to tell the user of it.

    Decimal commas are considered only if `decimal_commas` is set, as for a file with semicolons.
    """

    def __init__(self, name: str, *, decimal_commas: bool) -> None:
        self.name = name
        self.is_empty = True
        self._decimal_commas = decimal_commas
        self._formats = [item for item in _FORMATS if decimal_commas or item.decimal_mark == "."]
        self._has_typed_value = False  # A column of only "nan" or "inf" is taken for text.
        self._missing_count = 0  # This counts values such as NA, but not empty ones.
        self._all_grouped_integers = True
        self._grouped_example = ""  # This is the first value like 1.200 or 1,200.
        self._text_example = ""  # This value kept a column of otherwise typed values as text.

    def observe(self, texts: pa.Array) -> None:
        """Rule out the formats that do not fit one more batch of the column's values."""
        if not self._formats:
            return
        trimmed = pc.utf8_trim_whitespace(texts)
        values = trimmed.filter(pc.invert(pc.is_in(trimmed, _MISSING_ARRAY)))
        non_empty_count = int(np.count_nonzero(pc.binary_length(trimmed)))
        if non_empty_count:
            self.is_empty = False
        self._missing_count += non_empty_count - len(values)
        if not len(values):
            return

        templates = _digit_templates(values)
        previous_formats = self._formats
        self._formats = [item for item in previous_formats if item.fits(values, templates)]
        if not self._formats:
            self._record_text_example(values, previous_formats)
            return
        if not _all_match(templates, _NOT_FINITE):
            self._has_typed_value = True
        self._track_grouped_integers(values, templates)

    def choose_format(self, table_type: T.DataType | None) -> ValueFormat:
        """Return the column's format. In an append, it has the table's type if that fits."""
        candidates = [_TEXT] if self._is_ambiguous() else [*self._formats, _TEXT]
        for candidate in candidates:
            if candidate.type == table_type:
                return candidate
        return candidates[0] if self._has_typed_value else _TEXT

    def note(self, name: str, chosen: ValueFormat) -> str | None:
        """Return what the user should know about the format that was chosen, if anything."""
        if chosen != _TEXT:
            if not self._missing_count:
                return None
            return f"Column {name!r} has {self._missing_count:,} values such as NA, stored as null."
        if self._text_example:
            return f"Column {name!r} stays text, as it holds {self._text_example[:60]!r}."
        if self._is_ambiguous():
            return f"Column {name!r} stays text: {self._grouped_example!r} may be thousands or not."
        return None

    def _track_grouped_integers(self, values: pa.Array, templates: list[str]) -> None:
        if not self._all_grouped_integers:
            return
        if not _all_match(templates, _GROUPED_INTEGER):
            self._all_grouped_integers = False
        elif not self._grouped_example and self._formats[0] != _PLAIN_INTEGER:
            self._grouped_example = next(iter(_mismatches(values, _BIGINT)), "")

    def _record_text_example(self, values: pa.Array, previous_formats: list[ValueFormat]) -> None:
        """Find the value that ruled out the last formats, if the user may have expected a type."""
        if not self._has_typed_value:
            non_numeric = _mismatches(values, _LOOKS_NUMERIC)
            if len(non_numeric) >= len(values) / 2:  # It is an ordinary column of text.
                return
        fewest = min((_mismatches(values, item.pattern) for item in previous_formats), key=len)
        # If all values match a pattern, one of them failed to parse, most likely the longest.
        self._text_example = fewest[0] if fewest else max(values.to_pylist(), key=len)

    def _is_ambiguous(self) -> bool:
        """Tell whether values such as 1.200 could equally be fractions or thousands."""
        if not (self._formats and self._all_grouped_integers and self._grouped_example):
            return False
        return self._decimal_commas or "," in self._grouped_example


def is_number(cell: str) -> bool:
    """Tell whether a cell is a plain number, with either decimal mark."""
    return bool(re.fullmatch(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?", cell.strip()))


def _digit_templates(values: pa.Array) -> list[str]:
    """Return the distinct values after every digit from 2 to 9 is replaced by 1.

    No pattern here tells those digits apart, so a value matches if its template does. A column of
    numbers has few templates, which saves matching each value in Python.
    """
    validity, offsets, data = values.buffers()
    replaced = pa.py_buffer(data.to_pybytes().translate(_DIGITS_TO_ONE))
    templates = pa.Array.from_buffers(
        pa.string(), len(values), [validity, offsets, replaced], null_count=0, offset=values.offset
    )
    return list(templates.unique().to_pylist())


def _may_overflow(number: str) -> bool:
    return len(number) > _SAFE_NUMBER_LENGTH or "e" in number.lower()


def _all_match(texts: list[str], pattern: str) -> bool:
    return all(map(re.compile(pattern, re.ASCII).fullmatch, texts))


def _mismatches(values: pa.Array, pattern: str) -> list[str]:
    return list(itertools.filterfalse(re.compile(pattern, re.ASCII).fullmatch, values.to_pylist()))
