"""How an output records the inputs of each row, so that a later run can tell if they changed.

Copies of the input columns are such a record. Only where they fall short does an output get a
column of hashes: one of the inputs' cells, if some are not copied, and one of the files' bytes, if
images are named by URI. The hashes are stored, so the way to compute them must not change.
"""

import hashlib
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.spark_ext import convert, files, kinds
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage.table import Table
from ndspark.spark_ext.versions import arrow_udf

_READING_THREADS = 8  # for each task, since a store answers slowly
_RARE_NUMBER = -127  # Every signed type has it, and few vectors do.


def hash_column_names(other_columns: Collection[str]) -> tuple[str, str]:
    """Name the columns for the cells' and the files' hashes. A source may have such columns too."""
    taken = {name.lower() for name in other_columns}
    suffix = ""
    while not taken.isdisjoint([f"input_hash{suffix}", f"file_hash{suffix}"]):
        suffix += "_"
    return f"input_hash{suffix}", f"file_hash{suffix}"


@dataclass(frozen=True)
class InputRecord:
    """What one output holds about its inputs, and the expressions that compare it to a source."""

    fields: Sequence[T.StructField]
    """The input columns whose cells are on record, as copies or as a hash."""

    cell_column: str | None
    """The output's column of the cells' hashes, if it has one."""

    file_column: str | None
    """The output's column of the files' hashes, if it has one."""

    misses_cells: bool
    """Whether some input's cells are not on record. An existing output cannot gain a column."""

    misses_files: bool
    """Whether the source names images by URI, whose bytes are not on record."""

    @classmethod
    def of(
        cls,
        df: DataFrame,
        inputs: Collection[str],
        copied: Collection[str],
        computed: Collection[str],
        out: Table | None,
    ) -> "InputRecord":
        """Describe the existing output `out`, or else the one that a job on `df` will begin.

        A `computed` column may have the name of an input that is not `copied`.
        """
        fields = [df.schema[name] for name in sorted(set(inputs))]
        needs_cells = any(field.name not in copied for field in fields)
        needs_files = _names_files(df, fields)
        cell_column, file_column = hash_column_names([*copied, *computed])
        has_cells = cell_column in out.schema.names if out else needs_cells
        has_files = file_column in out.schema.names if out else needs_files
        return cls(
            fields=[field for field in fields if has_cells or field.name in copied],
            cell_column=cell_column if has_cells else None,
            file_column=file_column if has_files else None,
            misses_cells=needs_cells and not has_cells,
            misses_files=needs_files and not has_files,
        )

    def new_columns(self) -> list[Column]:
        """Return the output's columns of hashes, to select from the source."""
        columns = []
        if self.cell_column:
            columns.append(self.source_cells().alias(self.cell_column))
        if self.file_column:
            columns.append(hash_files(self.source_uris()).alias(self.file_column))
        return columns

    def source_cells(self) -> Column:
        """Return the hash of a source row's cells."""
        parts = [part for f in self.fields for part in _parts(convert.column(f.name), f.dataType)]
        return F.xxhash64(F.lit(len(self.fields)), *parts)

    def stored_cells(self) -> Column:
        """Return what `source_cells` was when an output's row was scored."""
        return convert.column(self.cell_column) if self.cell_column else self.source_cells()

    def source_uris(self) -> Column:
        """Return the files that a source row's images name, as an array."""
        return F.concat(F.array().cast("array<string>"), *_uris_of_fields(self.fields))


def hash_files(uris: Column) -> Column:
    """Return a hash of the bytes of an array of files, or null if one cannot be read.

    A file's time and size would be cheaper, but copying a folder changes the one, and editing an
    image need not change the other.
    """

    def hash_rows(rows: pa.Array) -> pa.Array:
        with ThreadPoolExecutor(_READING_THREADS) as pool:
            return pa.array(list(pool.map(_hash_row_of_files, rows.to_pylist())), pa.int64())

    return arrow_udf(hash_rows, T.LongType())(uris)


def _hash_row_of_files(uris: list[str | None]) -> int | None:
    digest = hashlib.sha256()
    for uri in filter(None, uris):
        try:
            digest.update(hashlib.sha256(files.read_bytes(uri)).digest())
        except (UserError, OSError):
            return None  # If the row is to be scored, that reports the error.
    return int.from_bytes(digest.digest()[:8], signed=True)


def _parts(value: Column, data_type: T.DataType) -> list[Column]:
    """Return the values to hash for a cell.

    Spark's hash skips nulls and runs nested lists together, so where those lie is hashed as well.
    """
    if isinstance(data_type, T.StructType):
        children = [part for f in data_type for part in _parts(value[f.name], f.dataType)]
        return [value.isNull(), *children]
    if not isinstance(data_type, T.ArrayType):
        return [value.isNull(), value]
    item_type = data_type.elementType
    size = F.array_size(value)
    if not isinstance(item_type, T.NumericType):
        return [size, F.transform(value, lambda item: F.xxhash64(*_parts(item, item_type)))]
    # Spark generates no code for a query with `transform`, so vectors go without. `array_contains`
    # is false only for a vector with no null, and then the nulls' places need not be spelled out.
    has_no_null = ~F.array_contains(value, F.lit(_RARE_NUMBER).try_cast(item_type))
    null_places = F.array_join(value.cast("array<boolean>").cast("array<string>"), "", "null")
    return [size, value, F.when(has_no_null, None).otherwise(null_places)]


def _names_files(df: DataFrame, fields: Sequence[T.StructField]) -> bool:
    """Say whether any row has an image with a URI. It reads no embedded image."""
    uris = _uris_of_fields(fields)
    return bool(uris) and not df.where(F.exists(F.concat(*uris), F.isnotnull)).select().isEmpty()


def _uris_of_fields(fields: Sequence[T.StructField]) -> list[Column]:
    with_images = [field for field in fields if _holds_images(field.dataType)]
    return [_uris(convert.column(field.name), field.dataType) for field in with_images]


def _holds_images(data_type: T.DataType) -> bool:
    if isinstance(data_type, T.ArrayType):
        return _holds_images(data_type.elementType)
    return kinds.kind_of(data_type) == "image"


def _uris(value: Column, data_type: T.DataType) -> Column:
    """Return the URIs of an image or a list of images, as an array that is never null."""
    if not isinstance(data_type, T.ArrayType):
        return F.array(value["uri"])
    uris = F.flatten(F.transform(value, lambda item: _uris(item, data_type.elementType)))
    return F.coalesce(uris, F.array())
