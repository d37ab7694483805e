"""Decide whether a table may be written at a location, before any work is spent on it."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from pyspark.sql import types as T

from ndspark.spark_ext import files, kinds
from ndspark.spark_ext.errors import UserError, unknown
from ndspark.spark_ext.storage import commit, listing
from ndspark.spark_ext.storage.catalog import check_not_partition, open_table, table_format
from ndspark.spark_ext.storage.delta_actions import has_commits
from ndspark.spark_ext.storage.leases import is_lease_file
from ndspark.spark_ext.storage.table import Table
from ndspark.spark_ext.storage.write_locks import write_lock

FORMATS = ("parquet", "delta")
MODES = ("error", "append", "overwrite", "merge")
# The files that an overwrite may delete.
_TABLE_FILE = re.compile(
    r"([^/]*=[^/]*/)*("  # any partition folders, and then:
    r"[^/]*\.parquet"  # data
    r"|\.[^/]*\.(crc|tmp)"  # checksums and temporary files
    r"|\.DS_Store|\._[^/]*"  # what macOS leaves
    r"|_(SUCCESS|unfinished|ndspark\.json|(common_)?metadata|(pending-|started_|committed_)\w*)"
    r"|(_temporary|_rikai|_staging-\w*|\.spark-staging-[^/]*)/.*"  # writers' own folders
    r")",
    re.DOTALL,
)


@dataclass(frozen=True)
class WriteTarget:
    """A write that has passed its checks."""

    uri: str
    format: str
    mode: str
    table: Table | None = None  # the table that is there, if the write depends on it

    @property
    def appends_to(self) -> Table | None:
        """The existing table whose rows this write keeps, if any."""
        return self.table if self.mode in ("append", "merge") else None


@contextmanager
def lock_target(location: files.Location, format: str | None, mode: str) -> Iterator[WriteTarget]:
    """Take the table's write lock, and yield the write that these options ask for.

    Appends to an existing table share the lock. Remote Delta tables are the exception, since
    Delta's log store for S3 does not keep two drivers from committing the same version.
    """
    check_options(format, mode)
    is_remote = files.is_remote(location)
    if mode == "append" and not (is_remote and table_format(location) == "delta"):
        with write_lock(location, shared=True):
            target = check_target(location, format, mode)
            if target.appends_to and not (is_remote and target.format == "delta"):
                yield target
                return
    with write_lock(location):
        yield check_target(location, format, mode)


def parquet_commit(target: WriteTarget) -> AbstractContextManager[str]:
    """Yield the folder to write a Parquet target's files in, and commit them afterwards."""
    if target.appends_to:
        return commit.appending(target.uri)
    return commit.creating(target.uri, replace=target.mode == "overwrite")


def check_target(location: files.Location, format: str | None, mode: str) -> WriteTarget:
    """Return the write that `write_table` would make with these options, or refuse it."""
    check_options(format, mode)
    uri = files.normalize(location)
    if files.info(uri).is_file:
        raise UserError(f"{uri} is a file, but a table is a folder. Choose another name.")
    check_not_partition(uri)
    existing = table_format(uri)
    if mode == "merge" and existing != "delta":
        raise UserError(
            f"the mode merge needs a Delta table, and there is none at {uri}. "
            "Write the first rows to a new location, with format='delta' and no mode."
        )
    if existing is None or (existing == "parquet" and _is_empty_folder(uri)):
        return WriteTarget(uri, format or "parquet", mode)
    if existing == "delta" and format != "parquet" and mode != "merge" and not has_commits(uri):
        return WriteTarget(uri, "delta", mode)  # An earlier first write failed.
    if mode == "error":
        modes = [other for other in ("append", "overwrite") if _is_allowed(uri, format, other)]
        advice = f"Choose the mode {' or '.join(modes)}" if modes else "Write to a new location"
        raise UserError(f"{uri} already exists. {advice}.")
    if format not in (None, existing):
        raise UserError(f"{uri} is a {existing} table, not {format}. Write to a new location.")
    if existing == "delta" or mode == "append":
        target = WriteTarget(uri, existing, mode, open_table(uri))
        if target.appends_to:
            _check_appendable(target.appends_to)
        return target
    _check_replaceable(uri)
    return WriteTarget(uri, existing, mode)


def check_names(columns: list[str]) -> None:
    """Refuse column names that repeat, in any letter case."""
    repeated = [name for name, count in Counter(map(str.lower, columns)).items() if count > 1]
    if repeated:
        raise UserError(f"two columns are named {repeated[0]!r}. Rename or drop one.")


def check_append(schema: T.StructType, table: Table) -> None:
    """Refuse new rows whose columns differ from the table's.

    Kinds are compared as well as types: Delta's own check ignores the metadata that holds them.
    """
    new = {field.name: field.dataType for field in schema}
    old = {field.name: field.dataType for field in table.schema}
    for name in old | new:
        if name in table.inferred_partitions and name in new:
            continue  # The folders' names do not tell which type the column was written with.
        for spell in (kinds.describe, lambda data_type: data_type.simpleString()):
            found = spell(new[name]) if name in new else "missing"
            expected = spell(old[name]) if name in old else "missing"
            if found != expected:
                raise UserError(
                    f"cannot append to {table.uri}: column {name!r} is {found} in the new rows "
                    f"and {expected} in the table."
                )


def check_options(format: str | None, mode: str) -> None:
    if format is not None and format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if mode not in MODES:
        raise unknown("mode", mode, MODES)


def _is_empty_folder(uri: str) -> bool:
    """Tell whether a folder is empty, but for the leases that a bucket's root must hold itself."""
    return all(map(is_lease_file, files.children(uri)))


def _is_allowed(uri: str, format: str | None, mode: str) -> bool:
    try:
        check_target(uri, format, mode)
    except UserError:
        return False
    return True


def _check_appendable(table: Table) -> None:
    if table.rikai_schema:
        reason = "whose files are in Rikai's own layout"
    elif table.foreign:
        reason = f"whose column {next(iter(table.foreign))!r} is in a form that Spark cannot write"
    elif table.is_stream_sink:
        reason = "where only the files in a streaming query's log count"
    else:
        return
    raise UserError(
        f"cannot append to {table.uri}, {reason}. "
        "Copy it first, with write_table(read_table(spark, uri), new_uri)."
    )


def _check_replaceable(uri: str) -> None:
    """Make sure that a folder holds one table and nothing else, since an overwrite deletes it."""
    contents = files.walk(uri)
    for name, info in contents.items():
        if info.is_file and not _TABLE_FILE.fullmatch(name) and not is_lease_file(name):
            raise UserError(
                f"will not overwrite {uri}: it holds {name}, which is no table's file. "
                "Move that out, or write to a new location."
            )
    if files.is_remote(uri) and not listing.is_unfinished(set(contents)):
        raise UserError(
            f"cannot overwrite {uri} safely: only on disk can a folder be swapped at once, so a "
            "failure would lose the table. Write to a new location. Use the Delta format there, "
            "which can be overwritten."
        )
