"""Parse partition values, which folder names and Delta's log hold as text, as Spark does."""

import datetime as dt
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

from pyspark.sql import types as T

from ndspark.spark_ext.errors import UserError

NULL_NAME = "__HIVE_DEFAULT_PARTITION__"  # A folder's name has this in place of null.
_INTEGER = re.compile(r"[+-]?\d{1,60}", re.ASCII)
# This is Java's syntax for a double, which may end in a letter, as in 1.5d.
_DOUBLE = re.compile(r"[+-]?(NaN|Infinity|(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?[dDfF]?)", re.ASCII)
_DATE = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d)?", re.ASCII)
_MAX_DECIMAL_DIGITS = 38
# The precision that Spark gives an integer type when it widens that to a decimal.
_DECIMAL_DIGITS: dict[T.DataType, int] = {T.IntegerType(): 10, T.LongType(): 20}
# A column with values of both types of a pair takes the first.
_WIDENINGS = (
    (T.LongType(), T.IntegerType()),
    (T.DoubleType(), T.IntegerType()),
    (T.TimestampType(), T.DateType()),
)
# The first base class that matches a type decides how its values are parsed.
_PARSERS: dict[Any, Callable[[str], object]] = {
    T.IntegralType: int,
    T.DecimalType: Decimal,
    T.FractionalType: lambda text: float(re.sub(r"(?<=[\d.])[dDfF]$", "", text)),
    T.BooleanType: lambda text: {"true": True, "false": False}[text.lower()],
    T.DateType: dt.date.fromisoformat,
    T.TimestampNTZType: dt.datetime.fromisoformat,
    T.BinaryType: str.encode,
}


def in_path(uri: str, name: str) -> dict[str, str | None]:
    """Return the values in the folders above a table's file, still escaped."""
    values: dict[str, str | None] = {}
    for folder in name.split("/")[:-1]:
        column, equals_sign, text = folder.partition("=")
        if not (column and equals_sign):
            raise UserError(
                f"{uri} is not a table: its folder {folder!r} is not a partition. "
                "Name the folder of one table, or move that one out."
            )
        values[unescape(column)] = None if text == NULL_NAME else text
    return values


def unescape(text: str) -> str:
    """Decode a folder's %-escapes: as UTF-8, which other tools write, or else as Latin-1."""
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:
        return unquote(text, "latin-1")


def infer_type(escaped: Iterable[str | None]) -> T.DataType:
    """Return the type that Spark gives a column with these values in its folders' names."""
    types = {_narrowest_type(text) for text in set(escaped) if text is not None}
    if len(types) == 1:
        return types.pop()
    for wider, narrower in _WIDENINGS:
        if types == {wider, narrower}:
            return wider
    digits = [_decimal_digits(data_type) for data_type in types]
    if digits and all(digits):
        return T.DecimalType(max(digits), 0)
    return T.StringType()


def parse(text: str | None, field: T.StructField, path: str, *, utc: bool = False) -> object:
    """Return a value of the field's type. A timestamp with no zone is local time, unless `utc`."""
    if text is None:
        return None
    try:
        if isinstance(field.dataType, T.TimestampType):
            moment = dt.datetime.fromisoformat(text)
            if utc and moment.tzinfo is None:
                moment = moment.replace(tzinfo=dt.UTC)
            return moment.astimezone(dt.UTC)
        for base, parser in _PARSERS.items():
            if isinstance(field.dataType, base):
                return parser(text)
        return str(text)
    except (ValueError, KeyError, ArithmeticError):
        raise UserError(
            f"{path} has the partition {field.name}={text[:100]!r}, "
            f"expected a value of type {field.dataType.simpleString()}."
        ) from None


def lacks_zone(text: str | None, field: T.StructField) -> bool:
    """Tell whether a value is a timestamp that Spark would read in its session's time zone."""
    if text is None or not isinstance(field.dataType, T.TimestampType):
        return False
    return dt.datetime.fromisoformat(str(text)).tzinfo is None


def _decimal_digits(data_type: T.DataType) -> int:
    """Return the precision of a decimal that holds all values of a type, or 0 if none does."""
    if isinstance(data_type, T.DecimalType):
        return data_type.precision
    return _DECIMAL_DIGITS.get(data_type, 0)


def _narrowest_type(text: str) -> T.DataType:
    """Return the first type that fits one value, in the order in which Spark tries them."""
    if _INTEGER.fullmatch(text):
        for bits, data_type in ((31, T.IntegerType()), (63, T.LongType())):
            if -(2**bits) <= int(text) < 2**bits:
                return data_type
    if _DOUBLE.fullmatch(text):
        with suppress(ArithmeticError):
            _, digits, exponent = Decimal(text).as_tuple()
            if isinstance(exponent, int) and 0 <= exponent <= _MAX_DECIMAL_DIGITS - len(digits):
                return T.DecimalType(len(digits) + exponent, 0)
        return T.DoubleType()
    try:
        dt.datetime.fromisoformat(unquote(text))
    except ValueError:
        return T.StringType()
    if _DATE.fullmatch(text):
        return T.DateType()
    if _TIMESTAMP.fullmatch(unquote(text)):
        return T.TimestampType()
    return T.StringType()
