"""The keys of a corpus: which types may be keys, their order, and finding one that repeats."""

import pyarrow as pa
from pyspark.sql import types as T

from ndspark.spark_ext import kinds
from ndspark.spark_ext.errors import UserError

_PLAIN_TYPES = (
    T.NumericType,
    T.BooleanType,
    T.BinaryType,
    T.DateType,
    T.TimestampType,
    T.TimestampNTZType,
)


def key_type(name: str, data_type: T.DataType) -> T.DataType:
    """Return the type that a key has in the results, or refuse a type that has no order.

    A text loses its collation, so that keys are ordered by their bytes in Spark and in Arrow alike.
    """
    if isinstance(data_type, T.StringType | T.CharType | T.VarcharType):
        return T.StringType()
    if isinstance(data_type, _PLAIN_TYPES):
        return data_type
    if isinstance(data_type, T.StructType) and data_type.fields:
        return T.StructType([T.StructField(f.name, key_type(name, f.dataType)) for f in data_type])
    raise UserError(
        f"column {name!r} holds {kinds.describe(data_type)}, but a key must be a number, a text, "
        "bytes, a date, a timestamp, or a struct of those. `ndspark ingest --id` numbers rows."
    )


def key_columns(keys: pa.Array, name: str = "key") -> dict[str, pa.Array]:
    """Return the plain columns that decide the keys' order. A struct gives one for each field."""
    if not pa.types.is_struct(keys.type):
        return {name: keys}
    columns: dict[str, pa.Array] = {}
    for index, child in enumerate(keys.flatten()):
        columns |= key_columns(child, f"{name}_{index}")
    return columns


def check_keys(keys: pa.Array, name: str) -> None:
    """Refuse a key that is null, or that occurs twice among these."""
    if keys.null_count:
        raise UserError(
            f"column {name!r} holds a null, but each row of the corpus needs a key. "
            "Drop such rows, or choose another column as the key."
        )
    columns = key_columns(keys)
    table = pa.table({**columns, "row": pa.arange(0, len(keys))})
    groups = table.group_by(list(columns), use_threads=False)
    rows = groups.aggregate([("row", "min"), ("row", "max")])
    first_rows = rows["row_min"].to_numpy()
    repeated = first_rows[first_rows != rows["row_max"].to_numpy()]
    if len(repeated):
        raise UserError(
            f"column {name!r} holds the duplicate key {show(keys[repeated.min()].as_py())}, but "
            "each row of the corpus needs its own. Drop the copies, or choose another column."
        )


def show(key: object) -> str:
    """Return a key as a message shows it."""
    return f"{key!r:.80}" if isinstance(key, str | bytes) else f"{key!s:.80}"
