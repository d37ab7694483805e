"""How a user-defined type (UDT) is stored as a plain struct, and recognised again on reading.

A table holds no UDTs, so that any tool can read it. Each is stored as its struct, with a mark in
the metadata of the struct's first field. The mark names the type's kind, such as "image". On
reading, the kind is looked up among the UDT classes that the program has already imported: a file
never causes an import.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import types as T

from ndspark.spark_ext.conform import conform
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.versions import to_arrow_type

MARK_KEY = "ndspark"  # the key of the mark in a field's metadata
FORMAT_VERSION = 1
VECTOR = "pyspark.ml.linalg.VectorUDT"  # the kind of MLlib's vectors


class ToNumpy(ABC):
    """A value that loaders and models receive as a tensor. Give the class a `__UDT__` as well."""

    @abstractmethod
    def to_numpy(self) -> np.ndarray:
        """Return the value as an array."""


class BuiltinType(T.UserDefinedType):
    """The base of ndspark's own UDTs."""

    kind: str

    @classmethod
    @abstractmethod
    def sqlType(cls) -> T.StructType: ...

    @classmethod
    def module(cls) -> str:
        # A bare `df.write.parquet` records this import path in its files, so it must never change.
        return "spark_ext"

    def simpleString(self) -> str:
        return self.kind

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def conformed(self, structs: pa.StructArray) -> pa.StructArray:
        """Return the structs with exactly this type's fields, in its order.

        Rikai's files may reorder fields or leave some out, and Hugging Face's use other names.
        """
        if structs.type.names == self.sqlType().names:
            return structs
        return conform(structs, to_arrow_type(self), lossless=False)

    def objects(self, structs: pa.StructArray) -> list[Any]:
        """Return the Python object that each struct stores."""
        children = (child.to_pylist() for child in self.conformed(structs).flatten())
        return [self.deserialize(row) for row in zip(*children, strict=True)]


def builtins() -> dict[str, type[BuiltinType]]:
    """Return ndspark's own UDT classes by kind."""
    return {
        cls.kind: cls
        for cls in _subclasses(BuiltinType)
        if cls.__module__.startswith("ndspark.") and "kind" in vars(cls)
    }


def kind_of(data_type: T.DataType) -> str | None:
    """Return the kind of a UDT or of a marked struct, and None for any other type."""
    if isinstance(data_type, T.UserDefinedType):
        return _kind_of_class(type(data_type))
    if not isinstance(data_type, T.StructType) or not data_type.fields:
        return None
    text = (data_type.fields[0].metadata or {}).get(MARK_KEY)
    if text is None:
        return None
    try:
        mark = json.loads(text)
        kind = str(mark["kind"])
        is_newer = mark["version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UserError(f"a column's {MARK_KEY} mark is damaged: {str(text)[:100]!r}.") from None
    if is_newer:
        raise UserError(
            f"a column is in format version {mark['version']}, but this ndspark reads up to "
            f"version {FORMAT_VERSION}. Upgrade ndspark."
        )
    return kind


def udt_of(data_type: T.DataType) -> T.UserDefinedType | None:
    """Return the UDT that a type is, or that a marked struct stores, if its class is imported."""
    if isinstance(data_type, T.UserDefinedType):
        return data_type
    kind = kind_of(data_type)
    if kind is None:
        return None
    if kind.startswith("pyspark.ml.linalg."):
        # This import is slow, so it waits for a table that holds one of its types.
        import pyspark.ml.linalg  # noqa: F401
    # A notebook may have defined a class twice. The latest definition wins.
    for cls in reversed(list(_subclasses(T.UserDefinedType))):
        is_concrete = cls.deserialize is not T.UserDefinedType.deserialize
        if is_concrete and kind in (_kind_of_class(cls), _class_path(cls)):
            udt = cls()
            if stored(udt.sqlType()).simpleString() == data_type.simpleString():
                return udt
    return None


def stored(data_type: T.DataType) -> Any:
    """Return the type as a table holds it: each UDT a marked struct, and all of it nullable."""
    if isinstance(data_type, T.UserDefinedType):
        struct = data_type.sqlType()
        if not isinstance(struct, T.StructType) or not struct.fields:
            raise UserError(
                f"{type(data_type).__name__}.sqlType() is {struct.simpleString()}, but a table "
                "needs a struct. Wrap it in a StructType of one field."
            )
        return _with_mark(stored(struct), _kind_of_class(type(data_type)))
    return map_children(data_type, stored)


def stored_from_class_path(storage: T.DataType, class_path: str) -> T.DataType:
    """Return the stored form of a UDT that a file names, whether or not its class is imported."""
    if not isinstance(storage, T.StructType) or not storage.fields:
        return storage
    for cls in _subclasses(T.UserDefinedType):
        if _class_path(cls) == class_path:
            return _with_mark(storage, _kind_of_class(cls))
    return _with_mark(storage, class_path)


def restored(data_type: T.DataType) -> Any:
    """Return a stored type with each known kind as its UDT. An unknown kind stays a struct."""
    return udt_of(data_type) or map_children(data_type, restored)


def udts(data_type: T.DataType) -> Iterator[T.UserDefinedType]:
    """Yield the outermost UDTs in a type."""
    if isinstance(data_type, T.UserDefinedType):
        yield data_type
    for child in child_types(data_type):
        yield from udts(child)


def describe(data_type: T.DataType) -> str:
    """Spell a type as Spark does, with kinds by name. Types that agree here can share a column."""
    if kind := kind_of(data_type):
        return kind
    if isinstance(data_type, T.StructType):
        return "struct<" + ",".join(f"{f.name}:{describe(f.dataType)}" for f in data_type) + ">"
    if isinstance(data_type, T.ArrayType):
        return f"array<{describe(data_type.elementType)}>"
    if isinstance(data_type, T.MapType):
        return f"map<{describe(data_type.keyType)},{describe(data_type.valueType)}>"
    return data_type.simpleString()


def child_types(data_type: T.DataType) -> list[T.DataType]:
    """Return the types directly inside a struct, a list or a map. Other types have none."""
    if isinstance(data_type, T.StructType):
        return [field.dataType for field in data_type]
    if isinstance(data_type, T.ArrayType):
        return [data_type.elementType]
    if isinstance(data_type, T.MapType):
        return [data_type.keyType, data_type.valueType]
    return []


def map_children(data_type: T.DataType, change: Callable[[T.DataType], T.DataType]) -> T.DataType:
    """Rebuild a struct, a list or a map with `change` applied to each child, all nullable."""
    if isinstance(data_type, T.StructType):
        fields = [T.StructField(f.name, change(f.dataType), True, f.metadata) for f in data_type]
        return T.StructType(fields)
    if isinstance(data_type, T.ArrayType):
        return T.ArrayType(change(data_type.elementType))
    if isinstance(data_type, T.MapType):
        return T.MapType(change(data_type.keyType), change(data_type.valueType))
    return data_type


def _kind_of_class(cls: type[T.UserDefinedType]) -> str:
    """Return the `kind` that the class itself declares, not one it inherits, or else its path."""
    return vars(cls).get("kind") or _class_path(cls)


def _class_path(cls: type[T.UserDefinedType]) -> str:
    module = BuiltinType.module() if issubclass(cls, BuiltinType) else cls.__module__
    return f"{module}.{cls.__name__}"


def _subclasses(base: Any) -> Iterator[Any]:
    """Yield every class that derives from `base` and has been imported."""
    for cls in base.__subclasses__():
        yield cls
        yield from _subclasses(cls)


def _with_mark(struct: T.StructType, kind: str) -> T.StructType:
    """Mark a struct on its first field, where Spark's operators and Delta keep metadata."""
    first, *others = struct.fields
    mark = {MARK_KEY: json.dumps({"kind": kind, "version": FORMAT_VERSION})}
    return T.StructType([T.StructField(first.name, first.dataType, True, mark), *others])
