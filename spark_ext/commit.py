"""Change a Parquet folder all at once, so that a failed or killed write leaves the old table.

Spark writes into a staging folder. Then:

- A new or replacing table on disk is renamed into place. A folder cannot be renamed over another,
  so the old one steps aside first, and `recover` brings it back if the writer died in between.
- Appended files are listed in a `_pending-*` file, moved in, and that list is deleted. Readers
  leave out the files on such a list.
- S3 cannot rename, so a new table is written in place, with `_unfinished` in it until the end.
"""

import glob
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from spark_ext import files
from spark_ext.errors import UserError

UNFINISHED = "_unfinished"
_PENDING = "_pending-"


def is_hidden(relative: str) -> bool:
    """Follow Spark: a name that starts with a dot, or with `_` and is no partition, is no data."""
    parts = relative.split("/")
    return any(p.startswith(".") or (p.startswith("_") and "=" not in p) for p in parts)


def uncommitted(uri: str, names: Iterable[str]) -> set[str]:
    """Return those of a table's files that belong to an append which has not finished."""
    lists = [files.join(uri, name) for name in names if name.startswith(_PENDING)]
    return {name for path in lists for name in json.loads(files.read_bytes(path))}


def recover(uri: str) -> None:
    """Put back a table whose overwrite was killed between its two renames."""
    if not files.is_s3(uri) and _previous(target := Path(uri).resolve()).exists():
        with files.locked(target.parent):
            _settle(target)


@contextmanager
def creating(uri: str, *, replace: bool) -> Iterator[str]:
    """Yield the folder to write in. It becomes the table if the block ends without an error."""
    if files.is_s3(uri):
        files.delete(uri)  # at most an unfinished write: the caller refuses to replace a table
        files.write_bytes(files.join(uri, UNFINISHED), b"")
        try:
            yield uri
        except Exception:
            with suppress(OSError):
                files.delete(uri)
            raise
        files.delete(files.join(uri, UNFINISHED))
        return
    target = Path(uri).resolve()
    with _staging(target) as staged:
        yield str(staged)
        with files.locked(target.parent):
            _settle(target)
            if target.exists():
                if not replace and any(target.iterdir()):
                    raise UserError(f"another writer created {uri} first.")
                target.rename(_previous(target))
            try:
                staged.rename(target)
            finally:
                _settle(target, discard=staged.with_name("old"))


@contextmanager
def appending(uri: str) -> Iterator[str]:
    """Yield the folder to write in. Its files join the table if the block ends without an error."""
    if files.is_s3(uri):
        staged = files.join(uri, f"_staging-{uuid.uuid4().hex}")
        try:
            yield staged
            _move_in(staged, uri)
        finally:
            files.delete(staged)
        return
    target = Path(uri).resolve()
    with _staging(target) as folder:
        yield str(folder)
        with files.locked(target.parent):
            for pending in target.glob(_PENDING + "*"):  # we hold the lock, so its writer is dead
                for name in uncommitted(uri, [pending.name]) & files.walk(uri).keys():
                    (target / name).unlink()
                pending.unlink()
            _move_in(str(folder), uri)


def _move_in(staged: str, uri: str) -> None:
    names = [n for n, item in files.walk(staged).items() if item.is_file and not is_hidden(n)]
    pending = files.join(uri, _PENDING + uuid.uuid4().hex)
    files.write_bytes(pending, json.dumps(names).encode())
    system, source = files.filesystem(staged)
    _, target = files.filesystem(uri)
    for name in names:
        if not files.is_s3(uri):
            system.create_dir(os.path.dirname(f"{target}/{name}"))
        system.move(f"{source}/{name}", f"{target}/{name}")
    files.delete(pending)


def _previous(target: Path) -> Path:
    return target.with_name(f".{target.name}.previous")


def _settle(target: Path, discard: Path | None = None) -> None:
    """Restore the table that stepped aside, or drop it if its successor is in place."""
    previous = _previous(target)
    if not previous.exists():
        return
    if not target.exists():
        previous.rename(target)
    elif discard:
        previous.rename(discard)  # deleted with the staging folder, once the lock is free
    else:
        files.delete(previous)


@contextmanager
def _staging(target: Path) -> Iterator[Path]:
    """Yield a path beside the target. A live writer locks its own, so the others are litter."""
    with files.beside(target) as scratch, ExitStack() as held:
        with files.locked(target.parent):
            pattern = glob.escape(f".{target.name}.") + "?" * 32 + ".tmp"
            for litter in target.parent.glob(pattern):
                with suppress(OSError), files.locked(litter, wait=False):
                    files.delete(litter)
            scratch.mkdir()
            held.enter_context(files.locked(scratch))
        try:
            yield scratch / "table"
        finally:
            shutil.rmtree(scratch, ignore_errors=True)  # a failed job's tasks may still be writing
