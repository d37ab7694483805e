"""One set of functions for files, whether on a local disk or in a remote store.

A *location* is a local path or a URI. `normalize` gives each location one spelling, and `stores`
holds what differs between the stores.
"""

import fcntl
import functools
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.stores import BY_SCHEME, STORES, Store
from ndspark.spark_ext.stores.base import temporary_name

Location = str | os.PathLike[str]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.:-]*):(//?)")
# The query of a presigned URL on Azure, S3 or GCS. It is a secret, which a table must not store.
_SIGNATURE = re.compile(r"\?(.*&)?(sig|X-Amz-Signature|X-Goog-Signature)=")
_LOCAL_DISK = Store()


def normalize(location: Location) -> str:
    """Return an absolute local path or a store's URI, with no trailing slash."""
    if not isinstance(location, str | os.PathLike):
        raise UserError(f"expected one path or URI, found {type(location).__name__}.")
    text = os.fspath(location)
    if isinstance(location, str) and text.startswith("table:"):
        raise UserError(
            f"{text} names a table in Spark's catalog, but here ndspark expected a path. For a "
            "table, open it with read_table. For a path, put ./ before it."
        )
    match = _SCHEME.match(text)
    if not match:
        return os.path.abspath(os.path.expanduser(text))
    scheme = match[1].lower()
    slashes = match[2]
    rest = text[match.end() :]
    if scheme != "file":
        return _normalize_remote(scheme, slashes, rest)
    if slashes == "//":
        host, _, rest = rest.partition("/")
        if host not in ("", "localhost"):
            raise UserError(f"{text} names the host {host!r}. For a local path, write file:///.")
    return os.path.abspath("/" + unquote(rest).lstrip("/"))


def _normalize_remote(scheme: str, slashes: str, rest: str) -> str:
    """Check and normalise the URI `scheme:` + `slashes` + `rest`.

    A URI may hold a secret by mistake, so no message here quotes it.
    """
    store = BY_SCHEME.get(scheme)
    if store is None:
        supported = ", ".join(f"{known.schemes[0]}://" for known in STORES)
        raise UserError(
            f"cannot open {scheme}:{slashes} locations. Use a local path, or one of {supported}."
        )
    expected = f"expected {store.uri_format}"
    if slashes != "//":
        raise UserError(f"{expected}, with two slashes. Give it as text: a Path drops one.")
    authority, _, key = rest.partition("/")
    if not authority:
        raise UserError(f"{expected}, found nothing between {scheme}:// and the path.")
    store.check_authority(authority)
    if _SIGNATURE.search(rest):
        raise UserError(f"{expected}. A URI must not hold a signature: set variables.")
    # Hadoop resolves `//`, `.` and `..`, and pyarrow does not, so they would look in two places.
    path = posixpath.normpath("/" + key.lstrip("/"))
    return f"{store.schemes[0]}://{authority}{path.rstrip('/')}"


def store_of(location: Location) -> Store:
    """Return the store that a location's scheme names, or else the local disk."""
    scheme, separator, _ = os.fspath(location).partition("://")
    if not separator:
        return _LOCAL_DISK
    return BY_SCHEME.get(scheme.lower(), _LOCAL_DISK)


def is_remote(location: Location) -> bool:
    return store_of(location) is not _LOCAL_DISK


def is_bucket(location: Location) -> bool:
    """Tell whether a location is a whole bucket or container, and so has no parent folder."""
    return is_remote(location) and normalize(location).count("/") == 2


def join(location: Location, *names: str) -> str:
    return "/".join([normalize(location), *names])


def for_spark(location: Location) -> str:
    """Return a location as the URI that Spark's Hadoop connectors expect."""
    uri = normalize(location)
    if not is_remote(uri):
        return "file://" + uri
    return store_of(uri).hadoop_scheme() + uri[uri.index(":") :]


def filesystem(location: Location) -> tuple[fs.FileSystem, str]:
    """Return a location's pyarrow file system, and its path within that.

    Never pickle the file system, because its pickle holds the credentials.
    """
    uri = normalize(location)
    if not is_remote(uri):
        return fs.LocalFileSystem(), uri
    store = store_of(uri)
    authority, _, key = uri.partition("://")[2].partition("/")
    settings = tuple(store.settings().items())
    client = _client(store, store.server(authority), os.getpid(), settings)
    return client, store.client_path(authority, key)


@functools.lru_cache(maxsize=32)
def _client(store: Store, server: str, pid: int, settings: object) -> fs.FileSystem:
    """Return a client of the store, connecting on first use.

    `pid` and `settings` only key the cache. A client does not survive a fork, and it does not
    notice a change of the environment variables.
    """
    return store.connect(server)


def info(location: Location) -> fs.FileInfo:
    """Return a location's type and size. The type is `NotFound` if nothing is there."""
    return store_of(location).info(*filesystem(location))


def exists(location: Location) -> bool:
    return bool(info(location).type != fs.FileType.NotFound)


def walk(folder: Location) -> dict[str, fs.FileInfo]:
    """Return every file and folder below `folder`, sorted, by its path relative to it."""
    system, root = filesystem(folder)
    return _by_relative_path(root, store_of(folder).list_folder(system, root, recursive=True))


def children(folder: Location) -> dict[str, fs.FileInfo]:
    """Return the files and folders directly in `folder`, sorted, by name."""
    system, root = filesystem(folder)
    return _by_relative_path(root, store_of(folder).list_folder(system, root, recursive=False))


def files_in(folder: Location) -> dict[str, fs.FileInfo]:
    """Return only the files directly in `folder`. On GCS, that is cheaper than `children`."""
    system, root = filesystem(folder)
    return _by_relative_path(root, store_of(folder).list_files(system, root))


def _by_relative_path(root: str, items: list[fs.FileInfo]) -> dict[str, fs.FileInfo]:
    start = len(root.rstrip("/")) + 1
    return {item.path[start:]: item for item in sorted(items, key=lambda item: item.path)}


def open_file(location: Location) -> pa.NativeFile:
    """Open a file for reading, with random access."""
    try:
        return store_of(location).open(*filesystem(location))
    except FileNotFoundError:
        raise UserError(f"{normalize(location)} does not exist.") from None
    except OSError as error:
        raise UserError(f"cannot read {normalize(location)}: {error}") from None


def open_ranges(location: Location) -> pa.NativeFile:
    """Open a file that is to be kept open, and read only by `get_stream` or `read_at`."""
    return store_of(location).open_ranges(*filesystem(location))


def read_bytes(location: Location) -> bytes:
    with open_file(location) as file:
        return bytes(file.read())


def delete(location: Location) -> None:
    """Remove a file or a whole folder, if it is there. A bucket is only emptied."""
    system, path = filesystem(location)
    file_type = info(location).type
    if is_bucket(location):
        for name in children(location):
            delete(join(location, name))
    elif file_type == fs.FileType.Directory:
        store_of(location).delete_folder(system, path)
    elif file_type != fs.FileType.NotFound:
        system.delete_file(path)


def move(source: Location, target: Location) -> None:
    """Move a file within one bucket or disk, over any file that is there."""
    system, source_path = filesystem(source)
    _, target_path = filesystem(target)
    store_of(source).move(system, source_path, target_path)


def check_writable(location: Location, overwrite: bool) -> None:
    """Refuse an output file that exists or cannot be written, before any work is spent on it."""
    if not is_remote(location):
        ancestor = next(filter(os.path.lexists, Path(normalize(location)).parents))
        if not ancestor.is_dir():
            raise UserError(f"cannot write {location}: {ancestor} is not a folder.")
        if not os.access(ancestor, os.W_OK | os.X_OK):
            raise UserError(f"cannot write {location}: no permission to write in {ancestor}.")
    file_type = info(location).type
    if file_type == fs.FileType.Directory:
        raise UserError(f"{location} is a folder. Name a file.")
    if file_type != fs.FileType.NotFound and not overwrite:
        raise UserError(f"{location} already exists. Pass --overwrite to replace it.")


@contextmanager
def temporary_sibling(target: Location) -> Iterator[Path]:
    """Yield an unused hidden path next to a local target, and remove whatever is left there."""
    path = Path(normalize(target))
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(temporary_name(path.name))
    try:
        yield scratch
    finally:
        delete(scratch)


@contextmanager
def locked(folder: Path, *, wait: bool = True, shared: bool = False) -> Iterator[None]:
    """Lock a local folder against other processes. The lock ends if its holder dies.

    Without `wait`, a folder that is locked already raises `BlockingIOError`. Any number of
    processes can hold a `shared` lock at once.
    """
    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    if not wait:
        operation |= fcntl.LOCK_NB
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, operation)
        try:
            yield
        finally:
            # A forked child shares the descriptor, so closing ours would not release the lock.
            fcntl.flock(handle, fcntl.LOCK_UN)
    finally:
        os.close(handle)


def write_bytes(location: Location, data: bytes) -> None:
    """Write a file whole or not at all."""
    if is_remote(location):
        store_of(location).put(*filesystem(location), data)
        return
    with temporary_sibling(location) as scratch:
        scratch.write_bytes(data)
        scratch.replace(normalize(location))
