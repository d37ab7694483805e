"""List the files of a Parquet table: those that Spark would read, from finished writes only."""

import json
import re
import time
from urllib.parse import unquote

from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError, blame_table_file
from ndspark.spark_ext.storage import commit

STREAM_LOG = "_spark_metadata"  # the folder in which a streaming sink lists its committed files
_FOLDER = -1  # stands for the size of a folder
_LISTING_ATTEMPTS = 12

Listing = dict[str, int]  # the size of each file and folder, by its path within the table


def is_unfinished(names: set[str]) -> bool:
    """Tell by its contents whether a folder's first write, ours or Spark's own, never ended."""
    return commit.UNFINISHED in names or ("_temporary" in names and "_SUCCESS" not in names)


def list_committed(uri: str) -> Listing:
    """List a table's folder, less any files that no finished write accounts for."""
    if files.is_remote(uri):
        sizes = _list_until_stable(uri)
    else:
        sizes = _list(uri)
        sizes = _without(sizes, commit.uncommitted_files(uri, sizes))
    if is_unfinished(set(sizes)):
        raise UserError(f"the write of {uri} never finished. Write it again with overwrite.")
    if STREAM_LOG not in sizes:
        return sizes
    return {STREAM_LOG: _FOLDER} | _stream_sink_files(uri, sizes)


def data_files(sizes: Listing) -> list[str]:
    """Return the files of a listing that hold rows.

    Spark skips empty files, such as a store's folder markers. An empty `.parquet` file is kept
    here, so that it is reported as damaged.
    """
    return [
        name
        for name, size in sizes.items()
        if size != _FOLDER and not commit.is_hidden(name) and (size or name.endswith(".parquet"))
    ]


def _list(uri: str) -> Listing:
    return {name: info.size if info.is_file else _FOLDER for name, info in files.walk(uri).items()}


def _without(sizes: Listing, names: set[str]) -> Listing:
    return {name: size for name, size in sizes.items() if name not in names}


def _list_until_stable(uri: str) -> Listing:
    """List a remote store, where no lock keeps appends out, until two listings agree.

    If the first listing saw part of an append, then either that append is still pending just
    afterwards, and its files are left out, or the second listing sees all of it.
    """
    first = _list(uri)
    for attempt in range(_LISTING_ATTEMPTS):
        uncommitted = commit.uncommitted_files(uri, files.files_in(uri))
        second = _list(uri)
        later = commit.uncommitted_files(uri, second)
        # If a list has come to name files that were there already, `replacing` has just committed.
        was_replaced = not (later - uncommitted).isdisjoint(first)
        uncommitted |= later
        agree = set(data_files(first)) - uncommitted == set(data_files(second)) - uncommitted
        if agree and not was_replaced:
            return _without(second, uncommitted)
        first = second
        time.sleep(0.05 * attempt)
    raise UserError(f"{uri} changes faster than it can be listed. Read it when its writers pause.")


def _stream_sink_files(uri: str, sizes: Listing) -> Listing:
    """Return the files that a streaming sink's log has committed."""
    committed = {}
    for path in _read_stream_log(uri, sizes):
        name = _name_within_table(path, sizes)
        if name is None:
            raise UserError(f"{uri}/{STREAM_LOG} lists {path}, which is missing. Restore it.")
        committed[name] = sizes[name]
    return dict(sorted(committed.items()))


def _read_stream_log(uri: str, sizes: Listing) -> set[str]:
    """Return the paths in a streaming sink's log.

    The log has a file for each batch. Every tenth is a `.compact` one, which repeats all before it.
    """
    batches, compact_batches = set(), set()
    for name in sizes:
        if match := re.fullmatch(rf"{STREAM_LOG}/(\d+)(\.compact)?", name):
            batches.add(int(match[1]))
            if match[2]:
                compact_batches.add(int(match[1]))
    paths = set()
    for batch in range(max(compact_batches, default=0), max(batches, default=-1) + 1):
        suffix = ".compact" if batch in compact_batches else ""
        log_file = f"{uri}/{STREAM_LOG}/{batch}{suffix}"
        with blame_table_file(log_file):
            version, *lines = files.read_bytes(log_file).splitlines()
            if version != b"v1":
                raise ValueError(f"it starts with {version[:20]!r}, expected v1")
            paths |= {unquote(json.loads(line)["path"]) for line in lines}
    return paths


def _name_within_table(path: str, sizes: Listing) -> str | None:
    """Return the longest tail of an absolute path that is listed: the table may have been moved."""
    parts = path.split("/")
    for start in range(len(parts)):
        tail = "/".join(parts[start:])
        if tail in sizes:
            return tail
    return None
