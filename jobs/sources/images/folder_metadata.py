"""The `metadata.csv`, `.jsonl` or `.parquet` files that describe the images of a folder.

This is the layout of Hugging Face's `imagefolder`. Each file has a row for each image, whose column
`file_name` is a path from the file's own folder. The other columns are labels, captions and so on.
"""

import posixpath
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import types as T

from ndspark.jobs.sources.images import columns, labels
from ndspark.jobs.sources.text.metadata import read_metadata
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError, blame_table_file
from ndspark.spark_ext.storage import class_names, foreign

_FILE_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_PATH_NAMES = ("file_name", "image_file_name", *columns.PATH_NAMES)
_PATH_SUFFIX = "_file_name"  # Any column whose name ends so names images, such as masks.


def is_metadata(path: str) -> bool:
    return posixpath.basename(path).lower() in _FILE_NAMES


@dataclass(frozen=True)
class MetadataFile:
    """One file that describes some of a folder's images."""

    uri: str
    path_column: str
    label_column: str | None  # It is None too if the labels are lists, which are kept as they are.
    has_labels: bool
    paths: list[str]  # Each row's image, from the top folder.
    other_images: set[str]  # These are the masks, and the like, that its other columns name.

    def read(self, types: Mapping[str, T.DataType]) -> pa.Table:
        """Return the columns, with the paths under `path` and single labels as text under `label`.

        Any other column of these names gets `_` added to its own.
        """
        as_text = {self.label_column: T.StringType()} if self.label_column else {}
        table = _read(self.uri, {**types, **as_text})
        by_name = {"path": pa.array(self.paths, pa.string())}
        if self.label_column:
            by_name["label"] = table[self.label_column].cast(pa.string())
        for name in table.column_names:
            if name not in (self.path_column, self.label_column):
                by_name[f"{name}_" if name in by_name else name] = table[name]
        return pa.table(by_name)


def open_metadata(
    root: str, path: str, images: Mapping[str, str], label_column: str | None
) -> MetadataFile | None:
    """Open the file at `path` below `root`, or return None if it names none of the images.

    `images` has each image's path under its normalised spelling. `label_column` is the user's.
    """
    uri = files.join(root, path)
    table = _read(uri, {})
    names = table.column_names
    path_names = (*_PATH_NAMES, *(name for name in names if name.endswith(_PATH_SUFFIX)))
    path_index = columns.find_column(names, None, path_names)
    if path_index is None:
        return None

    def paths_in(column: str) -> list[str]:
        paths = (_path_from_top(path, cell) for cell in table[column].to_pylist())
        return [images.get(labels.normalize_name(listed), listed) for listed in paths]

    path_column = names[path_index]
    paths = paths_in(path_column)
    if not any(labels.normalize_name(listed) in images for listed in paths):
        return None
    _check_paths(uri, paths)
    other_images = {
        image
        for name in names
        if name.endswith(_PATH_SUFFIX) and name != path_column
        for image in paths_in(name)
    }
    label_index = columns.find_column(names, label_column, columns.LABEL_NAMES)
    label = None if label_index is None else table.field(label_index)
    single_label = label.name if label and not pa.types.is_nested(label.type) else None
    return MetadataFile(uri, path_column, single_label, label is not None, paths, other_images)


def read_together(described: Sequence[MetadataFile], types: Mapping[str, T.DataType]) -> pa.Table:
    """Return the rows of all the files, with null in the columns that a file lacks."""
    tables = [_with_plain_types(file.read(types), file.uri) for file in described]
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise UserError(
            f"{described[0].uri} and the folder's other metadata files give a column different "
            f"types. Make them agree. {error}"
        ) from None


def column_type(field: pa.Field, table_types: Mapping[str, T.DataType]) -> T.DataType:
    """Return the Spark type of a column. One with no values takes the table's, or else is text."""
    if pa.types.is_null(field.type):
        return table_types.get(field.name, T.StringType())
    data_type: T.DataType = foreign.table_type(field.type)
    return data_type


def _read(uri: str, types: dict[str, T.DataType]) -> pa.Table:
    if not uri.lower().endswith(".parquet"):
        return read_metadata(uri, types)
    with files.open_file(uri) as file, blame_table_file(uri):
        parquet = pq.ParquetFile(file)
        return _with_category(parquet.read(), parquet.metadata)


def _with_category(table: pa.Table, footer: pq.FileMetaData) -> pa.Table:
    """Add the column `category`, if the footer names the numbers of a `ClassLabel` in `label`."""
    names = table.column_names
    if "label" not in names or "category" in names or not pa.types.is_integer(table["label"].type):
        return table
    schema = class_names.with_hub_names(T.StructType().add("label", "long"), footer)
    classes: dict[int | None, str] = dict(enumerate(class_names.of_field(schema["label"]) or ()))
    if not classes:
        return table
    numbers = [number if number in classes else None for number in table["label"].to_pylist()]
    table = table.set_column(names.index("label"), "label", pa.array(numbers, pa.int64()))
    return table.append_column("category", pa.array(map(classes.get, numbers), pa.string()))


def _with_plain_types(table: pa.Table, uri: str) -> pa.Table:
    """Make text of dates and decimals, which JSON lacks, and drop the type of an empty column."""
    plain = {}
    for field, column in zip(table.schema, table.columns, strict=True):
        if column.null_count == len(column):
            column = pa.nulls(len(column))
        elif pa.types.is_dictionary(field.type):
            column = column.cast(field.type.value_type)
        elif pa.types.is_temporal(field.type) or pa.types.is_decimal(field.type):
            column = column.cast(pa.string())
        elif not all(map(_is_plain, _leaf_types(field.type))):
            raise UserError(
                f"{uri}: column {field.name!r} is {field.type}, expected numbers, text, or lists "
                "or structs of them. Leave it out of the file."
            )
        plain[field.name] = column
    return pa.table(plain)


def _leaf_types(data_type: pa.DataType) -> Iterable[pa.DataType]:
    if not data_type.num_fields:
        yield data_type
    for index in range(data_type.num_fields):
        yield from _leaf_types(data_type.field(index).type)


def _is_plain(data_type: pa.DataType) -> bool:
    is_number = pa.types.is_integer(data_type) or pa.types.is_floating(data_type)
    return is_number or data_type in (pa.string(), pa.large_string(), pa.bool_(), pa.null())


def _path_from_top(metadata_path: str, cell: Any) -> str:
    """Return the path from the top folder that a cell gives, or "" if it gives none."""
    if not isinstance(cell, str) or not cell.strip():
        return ""
    relative = cell.strip().replace("\\", "/")
    return posixpath.normpath(posixpath.join(posixpath.dirname(metadata_path), relative))


def _check_paths(uri: str, paths: list[str]) -> None:
    for row, path in enumerate(paths, 1):
        if not path or "\0" in path or path.startswith(("/", "../")):
            raise UserError(
                f"{uri}, row {row}: the file's name is {path!r}, expected a path within the "
                "folder. Mend it, or ingest the list itself."
            )
