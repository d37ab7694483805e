"""Parquet writer settings that add checksums, and store arrays and images for fast loading.

A blob is any binary value, such as an array's data or an image's bytes.
"""

from collections.abc import Iterator

from pyspark.sql import types as T

from ndspark.spark_ext.conform import physical_name

# A loader that wants one cell must read its whole page to verify the checksum, so pages are small.
_PAGE_BYTES = 2**17


def has_blobs(schema: T.StructType) -> bool:
    return any(_blob_paths(schema, ()))


def writer_settings(schema: T.StructType) -> dict[str, str]:
    """Return the settings for files of this schema.

    Without a dictionary, a loader can take a cell straight from the file. Statistics would make
    the writer keep each row group's minimum and maximum, both whole cells, until the file ends.
    """
    settings = {"parquet.page.write-checksum.enabled": "true"}
    for path in _blob_paths(schema, ()):
        settings[f"parquet.enable.dictionary#{path}"] = "false"
        settings[f"parquet.column.statistics.enabled#{path}"] = "false"
    if has_blobs(schema):
        settings["parquet.page.size"] = str(_PAGE_BYTES)
    return settings


def _blob_paths(data_type: T.DataType, path: tuple[str, ...]) -> Iterator[str]:
    """Yield the dotted path of each binary leaf, as Parquet spells it.

    Delta's column mapping may give a field another name in the files, its `physical_name`.
    """
    if isinstance(data_type, T.BinaryType):
        yield ".".join(path)
    elif isinstance(data_type, T.ArrayType):
        yield from _blob_paths(data_type.elementType, (*path, "list", "element"))
    elif isinstance(data_type, T.MapType):
        yield from _blob_paths(data_type.keyType, (*path, "key_value", "key"))
        yield from _blob_paths(data_type.valueType, (*path, "key_value", "value"))
    elif isinstance(data_type, T.StructType):
        for field in data_type:
            yield from _blob_paths(field.dataType, (*path, physical_name(field)))
