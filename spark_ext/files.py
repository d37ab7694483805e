"""Files on disk or S3: one spelling for a URI, and writes that never leave half a file."""

import fcntl
import functools
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pyarrow as pa
from pyarrow import fs

from spark_ext.errors import UserError

Location = str | os.PathLike[str]

AWS_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_EC2_METADATA_DISABLED",
)


def normalize(location: Location) -> str:
    """Return an absolute local path or an `s3://` URI, with no trailing slash."""
    if not isinstance(location, str | os.PathLike):
        raise UserError(f"expected one path or URI, found {type(location).__name__}.")
    text = os.fspath(location)
    if text.startswith("file:/"):
        return os.path.abspath(unquote(urlsplit(text).path))
    scheme, found, rest = text.partition("://")
    if not found:
        return os.path.abspath(os.path.expanduser(text))
    if scheme not in ("s3", "s3a"):
        raise UserError(f"cannot open {scheme}:// locations. Use a local path, s3:// or s3a://.")
    if {"@", ":"} & set(rest.partition("/")[0]):
        raise UserError("an S3 URI must not hold keys. Set AWS_ACCESS_KEY_ID and its secret.")
    return "s3://" + rest.rstrip("/")


def is_s3(location: Location) -> bool:
    return os.fspath(location).startswith(("s3://", "s3a://"))


def join(location: Location, *names: str) -> str:
    return "/".join([normalize(location), *names])


def for_spark(location: Location) -> str:
    """Spell a location as Hadoop wants it."""
    uri = normalize(location)
    return "s3a" + uri.removeprefix("s3") if is_s3(uri) else "file://" + uri


def aws_settings() -> dict[str, str]:
    """Return the standard AWS variables that are set. Every S3 client is configured from them."""
    return {name: os.environ[name] for name in AWS_VARIABLES if os.environ.get(name)}


def s3_endpoint() -> str | None:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or None


def s3_region() -> str:
    return os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"


@functools.lru_cache(maxsize=8)
def _s3(pid: int, settings: tuple[tuple[str, str], ...]) -> fs.S3FileSystem:
    """Make one client for each process and set of settings: a client does not survive a fork."""
    return fs.S3FileSystem(
        endpoint_override=s3_endpoint(),
        region=s3_region(),
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=6),
    )


def filesystem(location: Location) -> tuple[fs.FileSystem, str]:
    """Return the filesystem and the path within it. Never pickle it: that would hold the keys."""
    uri = normalize(location)
    if is_s3(uri):
        return _s3(os.getpid(), tuple(aws_settings().items())), uri.removeprefix("s3://")
    return fs.LocalFileSystem(), uri


def info(location: Location) -> fs.FileInfo:
    system, path = filesystem(location)
    return system.get_file_info(path)


def exists(location: Location) -> bool:
    return bool(info(location).type != fs.FileType.NotFound)


def walk(folder: Location) -> dict[str, fs.FileInfo]:
    """Return every file and folder below `folder`, sorted, by its path relative to it."""
    system, root = filesystem(folder)
    found = system.get_file_info(fs.FileSelector(root, recursive=True, allow_not_found=True))
    return {item.path[len(root) + 1 :]: item for item in sorted(found, key=lambda i: i.path)}


def open_file(location: Location) -> pa.NativeFile:
    """Open a file for reading, with random access."""
    system, path = filesystem(location)
    try:
        return system.open_input_file(path)
    except FileNotFoundError:
        raise UserError(f"{normalize(location)} does not exist.") from None
    except OSError as error:
        raise UserError(f"cannot read {normalize(location)}: {error}") from None


def read_bytes(location: Location) -> bytes:
    with open_file(location) as file:
        return bytes(file.read())


def delete(location: Location) -> None:
    """Remove a file or a whole folder, if it is there."""
    system, path = filesystem(location)
    kind = system.get_file_info(path).type
    if kind == fs.FileType.Directory:
        system.delete_dir(path)
    elif kind != fs.FileType.NotFound:
        system.delete_file(path)


def check_free(location: Location, overwrite: bool) -> None:
    """Refuse an output file that exists, before any work is spent on it."""
    kind = info(location).type
    if kind == fs.FileType.Directory:
        raise UserError(f"{location} is a folder. Name a file.")
    if kind != fs.FileType.NotFound and not overwrite:
        raise UserError(f"{location} already exists. Pass --overwrite to replace it.")


@contextmanager
def beside(target: Location) -> Iterator[Path]:
    """Yield an unused hidden path next to a local target, and remove whatever is left there."""
    path = Path(normalize(target))
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex}.tmp")
    try:
        yield scratch
    finally:
        delete(scratch)


@contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold a local folder against other processes. The lock ends if its holder dies."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(handle)


def write_bytes(location: Location, data: bytes) -> None:
    """Write a file whole or not at all. An S3 object appears only once its upload has ended."""
    if is_s3(location):
        system, path = filesystem(location)
        with system.open_output_stream(path, compression=None) as stream:
            stream.write(data)
        return
    with beside(location) as scratch:
        scratch.write_bytes(data)
        scratch.replace(normalize(location))
