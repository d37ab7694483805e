"""Infer Spark types from JSON values: for each place in the objects, one that holds every value."""

import itertools
from collections.abc import Iterator
from typing import Any

from pyspark.sql import types as T

from ndspark.jobs.sources.text.reading import MAX_COLUMNS, is_valid_unicode
from ndspark.spark_ext.errors import UserError

MAX_DEPTH = 20  # Arrow's streams stop at 64 levels, and Parquet spends three on each list.
TOO_DEEP = f"it is nested past the limit of {MAX_DEPTH} levels"

# A value's *kind* is the name of its Python type, except that integers come in three kinds. An
# "int" is exact as a double too, a "long" only as a bigint, and a "huge" one as neither.
_KINDS_HELD_BY: dict[T.DataType, set[str]] = {
    T.LongType(): {"int", "long"},
    T.DoubleType(): {"int", "float"},
    T.BooleanType(): {"bool"},
}


class JsonProfile:
    """The kinds of value seen at one place in a file's objects, and the profiles of their parts.

    Messages raised here lack a full stop, since the caller adds the line's number around them.
    """

    def __init__(self, key_counter: Iterator[int] | None = None) -> None:
        # All profiles of a file share one counter of the different keys, at any depth.
        self._key_counter = key_counter or itertools.count(1)
        self._kinds: set[str] = set()
        self._lowercase_keys: set[str] = set()
        self._element: JsonProfile | None = None  # This is the profile of all items of all lists.
        self.fields: dict[str, JsonProfile] = {}

    def observe(self, value: Any, depth: int = 0) -> None:
        """Record one parsed JSON value, or refuse one that no column can hold."""
        if value is None:
            return
        if depth > MAX_DEPTH:
            raise UserError(TOO_DEEP)
        kind = type(value).__name__
        if kind == "dict":
            for key, item in value.items():
                if key not in self.fields:
                    self._add_field(key)
                self.fields[key].observe(item, depth + 1)
        elif kind == "list":
            if self._element is None:
                self._element = JsonProfile(self._key_counter)
            for item in value:
                self._element.observe(item, depth + 1)
        elif kind == "int" and abs(value) > 2**53:
            kind = "long" if -(2**63) <= value < 2**63 else "huge"
        elif kind == "str" and not is_valid_unicode(value):
            raise UserError(f"{value!r:.60} holds half of a surrogate pair, which is no character")
        self._kinds.add(kind)

    def choose_type(self, table_type: T.DataType | None, path: str, notes: list[str]) -> T.DataType:
        """Return the type for these values. Text is the last resort, and adds to `notes`.

        In an append, `table_type` is the type that the table has here. It is kept if it holds the
        values. `path` names this place in a note.
        """
        if table_type and self._kinds <= _KINDS_HELD_BY.get(table_type, set()):
            return table_type
        if self._kinds and table_type != T.StringType():
            data_type = self._type_other_than_text(table_type, path, notes)
            if data_type is not None:
                return data_type
        if self._kinds - {"str"}:
            notes.append(f"Column {path!r} is text, as no other type holds all its values.")
        return T.StringType()

    def _type_other_than_text(
        self, table_type: T.DataType | None, path: str, notes: list[str]
    ) -> T.DataType | None:
        if self._kinds == {"list"} and self._element:
            table_element = table_type.elementType if isinstance(table_type, T.ArrayType) else None
            return T.ArrayType(self._element.choose_type(table_element, path, notes))
        if self._kinds == {"dict"}:
            return self._struct_type(table_type, path, notes)
        for data_type, kinds in _KINDS_HELD_BY.items():
            if self._kinds <= kinds:
                return data_type
        return None

    def _struct_type(
        self, table_type: T.DataType | None, path: str, notes: list[str]
    ) -> T.StructType | None:
        """Return a struct of the table's fields and then any new ones, or None if it has none."""
        types = {}
        if isinstance(table_type, T.StructType):
            types = {field.name: field.dataType for field in table_type}
        for key, profile in self.fields.items():
            types[key] = profile.choose_type(types.get(key), f"{path}.{key}", notes)
        if not types:
            return None
        return T.StructType([T.StructField(key, data_type) for key, data_type in types.items()])

    def _add_field(self, key: str) -> None:
        if next(self._key_counter) > MAX_COLUMNS:
            raise UserError(f"the file is past the limit of {MAX_COLUMNS:,} different keys")
        if not key or not is_valid_unicode(key):
            raise UserError(f"the key {key!r} cannot name a column. Rename it")
        if key.lower() in self._lowercase_keys:
            raise UserError(f"the key {key!r} differs from another only in case. Rename one")
        self._lowercase_keys.add(key.lower())
        self.fields[key] = JsonProfile(self._key_counter)
