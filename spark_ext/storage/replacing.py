"""Replace all the data files of a Parquet table in a store, where no folder can be swapped.

Readers leave out the files that a `_pending-*` list names (see `commit`). The list first names the
new files, while they are moved in. One write then makes it name the old files instead, which is the
commit. So a writer that is killed at any point leaves either the old rows or the new ones.
"""

import json
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ndspark.spark_ext import files
from ndspark.spark_ext.storage import commit
from ndspark.spark_ext.storage.table import Table


@contextmanager
def replacing_files(table: Table) -> Iterator[str]:
    """Yield a folder to write in. If the block succeeds, its files replace the table's.

    They must have the table's schema, and new names. The caller holds the write lock.
    """
    uri = table.uri
    staged = files.join(uri, f"_staging-{uuid.uuid4().hex}")
    pending = files.join(uri, commit.PENDING + uuid.uuid4().hex)
    try:
        yield staged
        new = [name for name in files.files_in(staged) if not commit.is_hidden(name)]
        old = [file.uri.removeprefix(f"{uri}/") for file in table.files]
        files.write_bytes(pending, json.dumps(new).encode())
        for name in new:
            files.move(f"{staged}/{name}", f"{uri}/{name}")
        files.write_bytes(pending, json.dumps(old).encode())
    finally:
        _delete_listed_files(uri, [pending.rpartition("/")[2]])
        files.delete(staged)


def finish_killed_writes(uri: str) -> None:
    """Delete the files that a killed writer left hidden, since other tools would read them.

    The caller holds the write lock, so no living writer has a list.
    """
    names = files.files_in(uri)
    _delete_listed_files(uri, [name for name in names if name.startswith(commit.PENDING)])


def _delete_listed_files(uri: str, lists: Iterable[str]) -> None:
    """Delete the table's files that each list names, and only then the list."""
    for pending in lists:
        for name in commit.uncommitted_files(uri, [pending]) & files.walk(uri).keys():
            files.delete(f"{uri}/{name}")
        files.delete(f"{uri}/{pending}")
