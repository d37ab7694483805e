"""Supply a scan with our own partition values, where Spark would misread the folders' names."""

import json
import re
from typing import Any

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.spark_ext.storage.table import DataFile, Table

# Other tools write é as %C3%A9, which Spark reads as two letters, and an empty text as `name=`,
# which Spark refuses.
_MISREAD_BY_SPARK = re.compile(r"%[89A-Fa-f][0-9A-Fa-f]|^[^=]*=$")


def spark_would_misread(table: Table) -> bool:
    folders = {folder for file in table.files for folder in _partition_folders(table, file)}
    return any(_MISREAD_BY_SPARK.search(folder) for folder in folders)


def partition_column(file_path: Column, table: Table, field: T.StructField) -> Column:
    """Return a partition column, as a lookup of each file's folder among the values that we parsed.

    It depends only on the file's path, so a filter on it still skips files.
    """
    level = table.partition_by.index(field.name)
    is_local_time = field.name in table.local_time_partitions
    text_by_folder = {
        _partition_folders(table, file)[level]: _as_text(file.partition[field.name], is_local_time)
        for file in table.files
    }
    # The path is a URI, so it is escaped once more than the folder's name. In a path, a plus sign
    # is not a space.
    escaped = F.element_at(F.split(file_path, "/"), level - len(table.partition_by) - 1)
    folder = F.url_decode(F.replace(escaped, F.lit("+"), F.lit("%2B")))
    lookup = F.from_json(F.lit(json.dumps(text_by_folder)), "map<string,string>")
    return lookup[folder].cast(field.dataType)


def _partition_folders(table: Table, file: DataFile) -> list[str]:
    return file.uri.split("/")[-1 - len(table.partition_by) : -1]


def _as_text(value: Any, is_local_time: bool) -> str | None:
    """Spell a partition value so that Spark's cast gives it back."""
    if value is None:
        return None
    if is_local_time:  # Leave the zone out again, so that the session's own applies.
        return str(value.astimezone().replace(tzinfo=None))
    return value.decode() if isinstance(value, bytes) else str(value)
