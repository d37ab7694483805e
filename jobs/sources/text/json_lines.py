"""A JSON Lines file as a source, with a column for each key."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import types as T

from ndspark.jobs.sources.chunking import chunks
from ndspark.jobs.sources.text.json_schema import TOO_DEEP, JsonProfile
from ndspark.jobs.sources.text.parts import Part
from ndspark.jobs.sources.text.reading import read_lines
from ndspark.jobs.sources.text.source import Conversion, TextSource
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.versions import to_arrow_type


class JsonLines(TextSource):
    """A file with one JSON object on each line.

    The driver parses every line to infer the types, so a key that first comes late is not lost.
    The executors then parse the lines again, into those types.
    """

    def __init__(self, source: str, parts: Sequence[Part]) -> None:
        self._profile = JsonProfile()
        super().__init__(source, parts)
        if not self._profile.fields:
            raise UserError(f"{source} has no rows.")

    def _batches(self, path: str) -> Iterator[list[pa.Array]]:
        for lines in chunks(_profiled_lines(path, self._profile), len):
            yield [pa.array(lines, pa.string())]

    def _conversion(self, table_types: dict[str, T.DataType]) -> Conversion:
        notes: list[str] = []
        fields = [
            T.StructField(name, profile.choose_type(table_types.get(name), name, notes))
            for name, profile in self._profile.fields.items()
        ]

        def convert(columns: list[pa.Array]) -> list[pa.Array]:
            rows = [json.loads(line) for line in columns[0].to_pylist()]
            return [_column(rows, field) for field in fields]

        return Conversion(fields, convert, notes)


def _profiled_lines(source: str, profile: JsonProfile) -> Iterator[str]:
    """Yield each line that is not blank, after checking it and adding it to `profile`."""
    for number, line in enumerate(read_lines(source), 1):
        if not line.strip():
            continue
        try:
            profile.observe(_parse_object(line))
        except RecursionError:
            raise UserError(f"{source}, line {number}: {TOO_DEEP}.") from None
        except ValueError as error:
            raise UserError(f"{source}, line {number}: {error}.") from None
        yield line


def _parse_object(line: str) -> dict[str, Any]:
    try:
        row = (_RANGE_CHECKER if _LARGE_EXPONENT.search(line) else _DECODER).decode(line)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{error.msg} at character {error.pos + 1}. Expected one object on each line"
        ) from None
    if not isinstance(row, dict):
        raise UserError(f"found {line.strip()[:40]!r}, expected one object on each line")
    return row


def _dict_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build an object, and refuse a repeated key, of which `json` would keep the last value."""
    result = dict(pairs)
    if len(result) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise UserError(f"an object has the key {repeated!r:.60} twice. Remove one")
    return result


def _float_in_range(text: str) -> float:
    """Parse a number, and refuse one that `json` would turn into an infinity or a zero."""
    value = float(text)
    if math.isinf(value) or (not value and re.match(r"[-0.]*[1-9]", text)):
        raise UserError(f"{text:.60} is past the range of a double. Put it in quotes")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_dict_with_unique_keys)
# Checking each number is slow, so it is done only in lines that have an exponent of three digits.
_RANGE_CHECKER = json.JSONDecoder(
    object_pairs_hook=_dict_with_unique_keys, parse_float=_float_in_range
)
_LARGE_EXPONENT = re.compile(r"[eE][-+]?\d{3}")


def _column(rows: list[dict[str, Any]], field: T.StructField) -> pa.Array:
    values = [_coerce(row.get(field.name), field.dataType) for row in rows]
    return pa.array(values, to_arrow_type(field.dataType))


def _coerce(value: Any, data_type: T.DataType) -> Any:
    """Fit a parsed value to its type. Where the type is text, other values become JSON again."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(data_type, T.StringType):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(data_type, T.StructType):
        return {field.name: _coerce(value.get(field.name), field.dataType) for field in data_type}
    if isinstance(data_type, T.ArrayType):
        return [_coerce(item, data_type.elementType) for item in value]
    return value
