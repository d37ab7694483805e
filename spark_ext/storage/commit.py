"""Change a Parquet folder atomically, so that a failed or killed write leaves the old table.

Spark writes into a staging folder. Then:

- A new or replacing table on disk is renamed into place. A folder cannot be renamed over another,
  so the old one is first renamed to a backup. If the writer dies between the two renames, the next
  reader or writer restores the backup.
- Appended files are listed in a `_pending-*` file, moved in, and that list is deleted. Readers
  leave out the files on such a list.
- In a remote store, a new table is written in place, with `_unfinished` in it until the end.

A writer holds the table's write lock throughout (see `write_locks`). On disk it also locks the
parent folder for the moment of the change, and readers share that lock while they list files.
"""

import glob
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError, blame_table_file
from ndspark.spark_ext.storage.leases import is_lease_file

UNFINISHED = "_unfinished"
PENDING = "_pending-"


def is_hidden(relative_path: str) -> bool:
    """Tell whether Spark would skip a file, for its own name or that of a folder above it."""
    for name in relative_path.split("/"):
        is_metadata = name.startswith("_") and "=" not in name  # `_x=1` is a partition
        if is_metadata or name.startswith(".") or name.endswith("._COPYING_"):
            return True
    return False


def uncommitted_files(uri: str, names: Iterable[str]) -> set[str]:
    """Return the files of unfinished appends, from the `_pending-*` lists among `names`."""
    uncommitted: set[str] = set()
    for name in names:
        if not name.startswith(PENDING) or "=" in name:
            continue
        path = f"{uri}/{name}"
        try:
            text = files.read_bytes(path)
        except (UserError, OSError):
            if files.exists(path):
                raise
            continue  # The append has finished since the folder was listed.
        with blame_table_file(path):
            listed = json.loads(text)
            if not isinstance(listed, list) or not all(isinstance(item, str) for item in listed):
                raise ValueError("it is no list of files")
            uncommitted.update(listed)
    return uncommitted


@contextmanager
def read_lock(uri: str) -> Iterator[None]:
    """Keep writers from committing to a table on disk. A remote store has no such lock.

    If an overwrite was killed between its two renames, the old table is restored first.
    """
    if files.is_remote(uri):
        yield
        return
    target = Path(uri).resolve()
    while True:
        with ExitStack() as stack:
            # The folder may not exist, or be on a mount without locks, where nobody can commit.
            with suppress(OSError):
                stack.enter_context(files.locked(target.parent, shared=True))
            if os.path.exists(target) or not os.path.exists(_backup_path(target)):
                yield
                return
        with files.locked(target.parent):
            _resolve_backup(target)


def creating(uri: str, *, replace: bool) -> AbstractContextManager[str]:
    """Yield the folder to write in. It becomes the table if the block ends without an error."""
    return _creating_in_store(uri) if files.is_remote(uri) else _creating_on_disk(uri, replace)


def appending(uri: str) -> AbstractContextManager[str]:
    """Yield the folder to write in. Its files join the table if the block ends without an error."""
    return _appending_in_store(uri) if files.is_remote(uri) else _appending_on_disk(uri)


@contextmanager
def _creating_in_store(uri: str) -> Iterator[str]:
    files.write_bytes(files.join(uri, UNFINISHED), b"")
    # The caller refuses to replace a remote table, so at most an unfinished write is deleted here.
    _delete_contents(uri)
    try:
        yield uri
    except BaseException:
        with suppress(OSError):
            _delete_contents(uri)
            files.delete(uri)
        raise
    files.delete(files.join(uri, UNFINISHED))


@contextmanager
def _creating_on_disk(uri: str, replace: bool) -> Iterator[str]:
    target = Path(uri).resolve()
    with _staging_folder(target) as staged:
        yield str(staged)
        with files.locked(target.parent):
            _resolve_backup(target)
            if target.exists():
                if not replace and any(target.iterdir()):
                    raise UserError(f"another writer created {uri} first.")
                target.rename(_backup_path(target))
            try:
                staged.rename(target)
            finally:
                _resolve_backup(target, trash=staged.with_name("old"))


@contextmanager
def _appending_in_store(uri: str) -> Iterator[str]:
    staged = files.join(uri, f"_staging-{uuid.uuid4().hex}")
    try:
        yield staged
        _move_files_in(staged, uri)
    finally:
        files.delete(staged)


@contextmanager
def _appending_on_disk(uri: str) -> Iterator[str]:
    target = Path(uri).resolve()
    with _staging_folder(target) as staged, ExitStack() as stack:
        # A writer that ignores our lock, such as Spark's own, overwrites by making a new folder.
        # Keeping the present folder open lets us notice that.
        original = os.open(target, os.O_RDONLY)
        stack.callback(os.close, original)
        yield str(staged)
        with files.locked(target.parent):
            _resolve_backup(target)
            if not target.exists() or not os.path.samestat(os.fstat(original), target.stat()):
                raise UserError(f"{uri} was replaced during this append. Append again.")
            _roll_back_dead_appends(uri, target)
            _move_files_in(str(staged), uri)


def _roll_back_dead_appends(uri: str, target: Path) -> None:
    """Delete the files of killed appends. The caller holds the lock, so no append is moving in."""
    for pending in target.glob(PENDING + "*"):
        if pending.is_dir():
            continue
        for name in uncommitted_files(uri, [pending.name]) & files.walk(uri).keys():
            (target / name).unlink()
        pending.unlink()


def _delete_contents(uri: str) -> None:
    """Empty a folder but for `_unfinished`, so that a kill leaves nothing that reads as a table."""
    for name in files.children(uri).keys() - {UNFINISHED}:
        if not is_lease_file(name):
            files.delete(f"{uri}/{name}")


def _move_files_in(staged: str, uri: str) -> None:
    """Move the staged data files into the table. Readers see them once all have arrived."""
    staged_files = {name for name, info in files.walk(staged).items() if info.is_file}
    data_files = sorted(name for name in staged_files if not is_hidden(name))
    checksums = [_hadoop_checksum_name(name) for name in data_files]
    names = data_files + [name for name in checksums if name in staged_files]
    pending = files.join(uri, PENDING + uuid.uuid4().hex)
    files.write_bytes(pending, json.dumps(names).encode())
    try:
        for name in names:
            files.move(f"{staged}/{name}", f"{uri}/{name}")
    except BaseException:
        with suppress(OSError):  # If this fails too, the list stays and keeps hiding the files.
            for name in names:
                files.delete(f"{uri}/{name}")
            files.delete(pending)
        raise
    files.delete(pending)


def _hadoop_checksum_name(path: str) -> str:
    """Name the checksum that Hadoop keeps beside a file. Unlike Parquet's, it covers the footer."""
    folder, slash, name = path.rpartition("/")
    return f"{folder}{slash}.{name}.crc"


def _backup_path(target: Path) -> Path:
    return target.with_name(f".{target.name}.previous")


def _resolve_backup(target: Path, trash: Path | None = None) -> None:
    """Restore an overwrite's backup if the table is missing, and otherwise discard the backup.

    Deleting is slow, so with `trash` the backup is only moved there, to be deleted after the lock.
    """
    backup = _backup_path(target)
    if not backup.exists():
        return
    if not target.exists():
        backup.rename(target)
    elif trash:
        backup.rename(trash)
    else:
        files.delete(backup)


@contextmanager
def _staging_folder(target: Path) -> Iterator[Path]:
    """Yield an unused path in a hidden folder beside the target, which is deleted afterwards."""
    with files.temporary_sibling(target) as scratch, ExitStack() as stack:
        with files.locked(target.parent):
            _delete_abandoned_staging(target)
            scratch.mkdir()
            stack.enter_context(files.locked(scratch))
        try:
            yield scratch / "table"
        finally:
            # The tasks of a failed job may still be writing there, which can make this fail.
            shutil.rmtree(scratch, ignore_errors=True)


def _delete_abandoned_staging(target: Path) -> None:
    """Delete the staging folders of dead writers. A live writer keeps its own locked."""
    pattern = (
        glob.escape(f".{target.name[:100]}.") + "?" * 32 + ".tmp"
    )  # as `files.beside` names it
    for folder in target.parent.glob(pattern):
        with suppress(OSError), files.locked(folder, wait=False):
            files.delete(folder)
