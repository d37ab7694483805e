"""The names that a column declares for its class numbers, as Hugging Face's `ClassLabel` does.

They are kept in the metadata of the column, or of the struct's field, that holds the numbers or
lists of them. Spark, Parquet and Delta all carry that along, so a copy of a table has them too.
"""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow.parquet as pq
from pyspark.sql import types as T

from ndspark.spark_ext.errors import UserError, blame_table_file
from ndspark.spark_ext.storage import foreign, schemas
from ndspark.spark_ext.storage.table import DataFile, Table

KEY = "ndspark.classes"  # Its value is a list of names in JSON.
UNLABELLED = -1  # Hugging Face gives this number to a row whose class is unknown or withheld.

Path = tuple[str, ...]  # the name of a column, and then those of the fields within it


def of_field(field: T.StructField) -> list[str] | None:
    """Return the names of the classes 0, 1 and so on, if the field declares them."""
    text = (field.metadata or {}).get(KEY)
    if text is None or not isinstance(_item_type(field.dataType), T.IntegralType):
        return None
    try:
        names = json.loads(text)
    except (ValueError, TypeError, RecursionError):
        names = None
    if not _is_list_of_names(names):
        raise UserError(
            f"the metadata {KEY} of {field.name!r} is {text!r:.100}, expected a JSON list of names."
        )
    return list(names)


def by_path(data_type: T.DataType) -> dict[Path, list[str]]:
    """Return the names that each field of a schema declares, at any depth."""
    return dict(_declared(data_type, ()))


def with_hub_names(schema: T.StructType, footer: pq.FileMetaData) -> T.StructType:
    """Return a file's schema with the names of each `ClassLabel` that its footer describes."""
    features = foreign.hub_features(footer)
    return _annotated(schema, features) if features else schema


def in_file(file: DataFile, schema: T.StructType) -> dict[Path, list[str]]:
    """Return the names that a file declares. `schema` is for a file that records none itself."""
    footer = file.footer()
    with blame_table_file(file.uri):
        if recorded := (footer.metadata or {}).get(schemas.SPARK_SCHEMA):
            schema = schemas.from_json(json.loads(recorded))
        return by_path(with_hub_names(schema, footer))


def check_append(schema: T.StructType, table: Table) -> None:
    """Refuse new rows in which a number stands for another class than in the table."""
    declared = by_path(table.schema)
    for path, names in by_path(schema).items():
        if difference := _difference(names, declared.get(path, names)):
            raise UserError(
                f"cannot append to {table.uri}: in {'.'.join(path)!r}, {difference} in the table. "
                "`ndspark ingest --mode append` renumbers classes that the table has. For new "
                "classes, write another table."
            )


def conflicts(table: Table) -> dict[str, str]:
    """Return an error for each column whose numbers stand for other classes in some file."""
    declared = by_path(table.schema)
    if not declared:
        return {}
    errors = {}
    with ThreadPoolExecutor(16) as pool:
        found = pool.map(lambda file: in_file(file, table.schema), table.files)
        for file, names_by_path in zip(table.files, found, strict=True):
            for path, names in names_by_path.items():
                if difference := _difference(names, declared.get(path, names)):
                    errors[path[0]] = (
                        f"in column {'.'.join(path)!r} of {file.uri}, {difference} in the table's "
                        "first file. Read the files apart, or ingest them one by one with "
                        "--mode append, starting with one that has every class."
                    )
    return errors


def _difference(names: list[str], expected: list[str]) -> str | None:
    """Describe the first of `names` that has another number in `expected`, or none."""
    for number, name in enumerate(names):
        if expected[number : number + 1] != [name]:
            other = repr(expected[number]) if number < len(expected) else "no class"
            return f"{number} is {name!r}, but it is {other}"
    return None


def _declared(data_type: T.DataType, path: Path) -> Iterator[tuple[Path, list[str]]]:
    struct = _item_type(data_type)
    if isinstance(struct, T.StructType):
        for field in struct:
            if names := of_field(field):
                yield (*path, field.name), names
            yield from _declared(field.dataType, (*path, field.name))


def _annotated(data_type: T.DataType, feature: Any) -> Any:
    """Return a type with names on the fields that Hugging Face's `feature` calls a `ClassLabel`."""
    if isinstance(data_type, T.ArrayType):
        return T.ArrayType(_annotated(data_type.elementType, feature), data_type.containsNull)
    children = _item_feature(feature)
    if not isinstance(data_type, T.StructType) or not children:
        return data_type
    fields = []
    for field in data_type:
        child = _item_feature(children.get(field.name))
        metadata = field.metadata
        if child.get("_type") == "ClassLabel" and _is_list_of_names(child.get("names")):
            metadata = {**metadata, KEY: json.dumps(child["names"])}
        child_type = _annotated(field.dataType, child)
        fields.append(T.StructField(field.name, child_type, field.nullable, metadata))
    return T.StructType(fields)


def _item_feature(feature: Any) -> dict[str, Any]:
    """Return the description of what a feature holds, within any number of lists."""
    while True:
        if isinstance(feature, list) and feature:
            feature = feature[0]
        elif isinstance(feature, dict) and feature.get("_type") in (
            "List",
            "LargeList",
            "Sequence",
        ):
            feature = feature.get("feature")
        else:
            return feature if isinstance(feature, dict) else {}


def _item_type(data_type: T.DataType) -> T.DataType:
    """Return the type that a column holds, within any number of lists."""
    while isinstance(data_type, T.ArrayType):
        data_type = data_type.elementType
    return data_type


def _is_list_of_names(names: Any) -> bool:
    return isinstance(names, list) and all(isinstance(name, str) for name in names)
