"""Parse and check the Spark schemas that files record, without importing the classes they name."""

import json
import re
from collections.abc import Callable
from typing import Any

from pyspark.sql import types as T

from ndspark.spark_ext import kinds
from ndspark.spark_ext.errors import UserError

SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"  # Spark's key in a footer's metadata
MAX_DEPTH = 64  # of structs, lists and maps within each other, as in Arrow
_VECTOR_LAYOUT = "struct<type:tinyint,size:int,indices:array<int>,values:array<double>>"
_NUMERIC_TYPE = re.compile(r"\b(tinyint|smallint|int|bigint|float|double)\b")

# Makes the type that takes a UDT's place, from its storage type and the path of its class.
_ReplaceUdt = Callable[[T.DataType, str], T.DataType]


def from_json(schema: Any) -> Any:
    """Parse a Spark schema's JSON into its stored form, in which each UDT is a marked struct."""
    return kinds.stored(_parse(schema, kinds.stored_from_class_path))


def udt_columns(schema: Any) -> T.StructType | None:
    """Return the columns of a Spark schema's JSON that hold UDTs, with placeholders for those."""
    parsed = _parse(schema, lambda storage, _: _PlaceholderUdt(storage))
    fields = [field for field in parsed if any(kinds.udts(field.dataType))]
    return T.StructType(fields) if fields else None


def check(data_type: T.DataType, depth: int = 0) -> None:
    """Refuse a stored type that is nested too deeply, or whose mark is too new or does not fit."""
    check_depth(depth)
    kind = kinds.kind_of(data_type)
    if kind == kinds.VECTOR:
        _check_layout(data_type, kind, _VECTOR_LAYOUT)
    elif kind is not None and kind in kinds.builtins():
        _check_layout(data_type, kind, kinds.stored(kinds.builtins()[kind]()).simpleString())
    for child in kinds.child_types(data_type):
        check(child, depth + 1)


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise UserError(f"a column is nested more than {MAX_DEPTH} deep, which is the limit.")


def _check_layout(data_type: T.DataType, kind: str, expected: str) -> None:
    """Refuse a struct that lacks the fields of its kind. Its numbers may have any width."""
    found = data_type.simpleString()
    if _NUMERIC_TYPE.sub("number", found) != _NUMERIC_TYPE.sub("number", expected):
        raise UserError(f"a column is marked as {kind}, but is {found}, not {expected}.")


class _PlaceholderUdt(T.UserDefinedType):
    """A UDT that a file names, known only by its storage type."""

    def __init__(self, storage: T.DataType) -> None:
        self._storage = storage

    def sqlType(self) -> T.DataType:  # type: ignore[override]
        return self._storage


def _parse(node: Any, replace_udt: _ReplaceUdt, depth: int = 0) -> Any:
    """Parse a type's JSON. Spark's parser would import each UDT's class, so it is given none."""
    check_depth(depth)
    if not _mentions_udt(node):
        field = {"name": "", "type": node, "nullable": True, "metadata": {}}
        return T.StructField.fromJson(field).dataType

    def parse_child(child: Any) -> Any:
        return _parse(child, replace_udt, depth + 1)

    if node["type"] == "udt":
        class_path = str(node.get("pyClass") or node.get("class"))
        return replace_udt(parse_child(node["sqlType"]), class_path)
    if node["type"] == "array":
        return T.ArrayType(parse_child(node["elementType"]))
    if node["type"] == "map":
        return T.MapType(parse_child(node["keyType"]), parse_child(node["valueType"]))
    fields = []
    for field in node["fields"]:
        if _mentions_udt(field["type"]):
            metadata = dict(field.get("metadata") or {})
            fields.append(T.StructField(field["name"], parse_child(field["type"]), True, metadata))
        else:
            fields.append(T.StructField.fromJson(field))
    return T.StructType(fields)


def _mentions_udt(node: Any) -> bool:
    return '"udt"' in json.dumps(node)
