"""Load from a Spark DataFrame, by writing it once as a table that lasts as long as its loaders."""

import atexit
import fcntl
import os
import shutil
import uuid
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pyspark.sql import DataFrame

from ndspark.ml.data.options import LoaderOptions
from ndspark.ml.data.query_plans import CopyDifference, compare_copies
from ndspark.spark_ext import convert, files, write_table
from ndspark.spark_ext.caches import cache_folder
from ndspark.spark_ext.errors import UserError, unknown

TableOrDataFrame = files.Location | DataFrame

# The temporary tables that some loader of this process still uses, by URI.
_live_tables: "weakref.WeakValueDictionary[str, TemporaryTable]" = weakref.WeakValueDictionary()


class TemporaryTable:
    """A DataFrame's rows as a table, which is deleted when this object is.

    On disk the process also holds a lock file, so that others can tell whether it has been killed.
    """

    def __init__(self, df: DataFrame, columns: Sequence[str], root: str) -> None:
        """Write these columns, or all if none is named, to a new folder under `root`."""
        self._df = df
        self._owner_pid = os.getpid()
        self._columns = columns
        self._root = root
        folder = files.join(root, uuid.uuid4().hex)
        lock = None if files.is_remote(root) else _lock_new_folder(Path(folder))
        self.delete = weakref.finalize(self, _delete, self._owner_pid, folder, lock)
        self.uri = files.join(folder, "table")
        try:
            write_table(df.select(*map(convert.column, columns)) if columns else df, self.uri)
        except BaseException:
            self.delete()
            raise
        _live_tables[self.uri] = self

    def __reduce__(self) -> tuple:
        """Unpickle as this same object in this process, and as None in any other.

        So a copied loader keeps the table alive, but a worker process never deletes it.
        """
        return _find_live_table, (self.uri,)

    def compare_copies(self, options: LoaderOptions, file_count: int) -> CopyDifference:
        """Say how the copy that another rank writes may differ from this one."""
        if os.getpid() != self._owner_pid:  # Forked ranks all read their parent's copy.
            return CopyDifference()
        return compare_copies(self._df, options, file_count)

    def can_serve(self, df: DataFrame, columns: Sequence[str], root: str) -> bool:
        """Tell whether this table has what the same arguments to the constructor would write."""
        if self._df is not df or self._root != root:
            return False
        if not self._columns:
            return True
        return bool(columns) and set(columns) <= set(self._columns)


def temporary_table(df: DataFrame, options: LoaderOptions) -> TemporaryTable:
    """Return a table of the DataFrame's rows, reusing one that another loader has written."""
    for name in ("version", "cache_mb"):
        if getattr(options, name) is not None:
            raise UserError(f"{name} is for a table, but the source is a DataFrame. Leave it out.")
    root = files.join(cache_folder() if options.cache is None else options.cache, "frames")
    columns = _needed_columns(options)
    known = set(df.columns)
    for name in columns:
        if name not in known:
            raise unknown("column", name, df.columns)
    for table in list(_live_tables.values()):
        if table.can_serve(df, columns, root):
            return table
    try:
        return TemporaryTable(df, columns, root)
    except (OSError, UserError) as error:
        raise UserError(
            f"cannot write the DataFrame to {root}, which cache= can move: {error}"
        ) from None


def _needed_columns(options: LoaderOptions) -> list[str]:
    """Return the columns to write, or an empty list for all."""
    # A pyarrow expression does not reveal which columns it uses, so a filter needs them all.
    if not options.columns or options.filter is not None:
        return []
    names = dict.fromkeys([*options.columns, options.key, options.balance])
    return [name for name in names if name is not None]


@atexit.register
def _delete_all() -> None:
    """Delete the tables before pyarrow closes its S3 clients. `weakref`'s hook may run too late."""
    for table in list(_live_tables.values()):
        table.delete()


def _find_live_table(uri: str) -> TemporaryTable | None:
    return _live_tables.get(uri)


def _lock_new_folder(folder: Path) -> int:
    """Lock the file beside a new table's folder, and return the descriptor that holds the lock."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with files.locked(folder.parent):
        _delete_abandoned(folder.parent)
        lock = os.open(folder.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o666)
        fcntl.flock(lock, fcntl.LOCK_EX)
    return lock


def _delete_abandoned(root: Path) -> None:
    """Delete the tables of killed processes, whose lock files nobody holds any more."""
    for path in root.glob("[0-9a-f]" * 32 + ".lock"):
        with suppress(OSError), open(path, "r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path.with_suffix(""), ignore_errors=True)
            path.unlink()


def _delete(owner_pid: int, folder: str, lock: int | None) -> None:
    if os.getpid() != owner_pid:  # A forked worker must leave its parent's table alone.
        return
    with suppress(OSError):
        files.delete(folder)
        if lock is not None:
            os.unlink(f"{folder}.lock")
    if lock is not None:
        os.close(lock)
