"""Decide whether a table may be written at a location, before any work is spent on it."""

import re
from collections import Counter
from dataclasses import dataclass

from pyspark.sql import types as T

from spark_ext import files, kinds, parquet_folder
from spark_ext.catalog import Table, open_table, table_format
from spark_ext.delta_log import has_commits
from spark_ext.errors import UserError, unknown

FORMATS = ("parquet", "delta")
MODES = ("error", "append", "overwrite", "merge")
# Below any partition folders: data, or what we, Spark, Rikai, pyarrow and the Finder leave with it.
_TABLE_FILE = re.compile(
    r"([^/]*=[^/]*/)*("
    r"[^/]*\.parquet|\.[^/]*\.(crc|tmp)|\.DS_Store|\._[^/]*"
    r"|_(SUCCESS|unfinished|ndspark\.json|(common_)?metadata|(pending-|started_|committed_)\w*)"
    r"|(_temporary|_rikai|_staging-\w*|\.spark-staging-[^/]*)/.*)",
    re.DOTALL,
)


@dataclass(frozen=True)
class Target:
    uri: str
    format: str
    mode: str
    table: Table | None = None  # the table that is there, where the write depends on it

    @property
    def appends_to(self) -> Table | None:
        return self.table if self.mode in ("append", "merge") else None


def check_target(location: files.Location, format: str | None, mode: str) -> Target:
    """Return the write that `write_table` would make with these options, or refuse it."""
    if format is not None and format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if mode not in MODES:
        raise unknown("mode", mode, MODES)
    uri = files.normalize(location)
    if files.info(uri).is_file:
        raise UserError(f"{uri} is a file, but a table is a folder. Choose another name.")
    found = table_format(uri)
    if mode == "merge" and found != "delta":
        raise UserError(f"the mode merge needs a Delta table, and there is none at {uri}.")
    listing = files.walk(uri) if found == "parquet" else {}
    if found is None or (found == "parquet" and not listing):
        return Target(uri, format or "parquet", mode)
    if found == "delta" and format != "parquet" and mode != "merge" and not has_commits(uri):
        return Target(uri, "delta", mode)
    if mode == "error":
        raise UserError(f"{uri} already exists. Choose the mode append or overwrite.")
    if format not in (None, found):
        raise UserError(f"{uri} is a {found} table, not {format}. Write to a new location.")
    if found == "delta" or mode == "append":
        return Target(uri, found, mode, open_table(uri))
    _check_replaceable(uri, {name: item.is_file for name, item in listing.items()})
    return Target(uri, found, mode)


def check_names(columns: list[str]) -> None:
    if repeated := [name for name, n in Counter(map(str.lower, columns)).items() if n > 1]:
        raise UserError(f"two columns are named {repeated[0]!r}. Rename or drop one.")


def check_append(schema: T.StructType, table: Table) -> None:
    """Compare kinds as well as types: Delta's own check ignores the metadata that holds them."""
    if table.written_as:
        raise UserError(
            f"cannot append to {table.uri}, whose files are in Rikai's own layout. "
            "Copy it first, with write_table(read_table(spark, uri), new_uri)."
        )
    new = {field.name: field.dataType for field in schema}
    old = {field.name: field.dataType for field in table.schema}
    for name in old | new:
        for spell in (kinds.describe, lambda data_type: data_type.simpleString()):
            found, expected = (spell(s[name]) if name in s else "missing" for s in (new, old))
            if found != expected:
                raise UserError(
                    f"cannot append to {table.uri}: column {name!r} is {found} in the new rows "
                    f"and {expected} in the table."
                )


def _check_replaceable(uri: str, is_file: dict[str, bool]) -> None:
    """Overwriting deletes the folder, so make sure that it is one table and nothing else."""
    for name in filter(is_file.__getitem__, is_file):
        if not _TABLE_FILE.fullmatch(name):
            raise UserError(f"will not overwrite {uri}: it holds {name}, which is no table's file.")
    if files.is_s3(uri) and not parquet_folder.is_unfinished(set(is_file)):
        raise UserError(
            f"cannot overwrite {uri} safely: S3 has no rename, so a failure would lose the table. "
            "Use the Delta format, or write to a new location."
        )
