"""Google Cloud Storage, and workarounds for pyarrow's client of it."""

import io
import os
from contextlib import suppress
from datetime import timedelta

import pyarrow as pa
from pyarrow import fs

from ndspark.spark_ext.stores.base import Store

# A failing request is retried for this long. The client's default is 15 minutes.
_RETRY_TIME_LIMIT = timedelta(seconds=30)


class GcsStore(Store):
    """GCS, which has objects but no real folders.

    The client knows a folder only by a *marker*, an empty object with the folder's name. Few tools
    write markers, so this class infers folders from the names of the objects in them.
    """

    schemes = ("gs",)
    uri_format = "gs://BUCKET/PATH"
    variables = ("GOOGLE_APPLICATION_CREDENTIALS", "STORAGE_EMULATOR_HOST")
    has_folders = False

    def connect(self, server: str) -> fs.FileSystem:
        url = emulator()
        if not url:
            return fs.GcsFileSystem(retry_time_limit=_RETRY_TIME_LIMIT)
        scheme, _, host = url.partition("://")
        return fs.GcsFileSystem(
            anonymous=True,
            scheme=scheme,
            endpoint_override=host,
            retry_time_limit=_RETRY_TIME_LIMIT,
        )

    def list_folder(
        self, system: fs.FileSystem, path: str, *, recursive: bool
    ) -> list[fs.FileInfo]:
        """List a folder. Only a recursive listing shows its subfolders, so one is always made."""
        items = super().list_folder(system, path, recursive=True)
        folders: set[str] = set()
        for item in items:
            parent = item.path.rpartition("/")[0]
            while len(parent) > len(path) and parent not in folders:
                folders.add(parent)
                parent = parent.rpartition("/")[0]
        items += [fs.FileInfo(folder, fs.FileType.Directory) for folder in folders]
        if recursive:
            return items
        return [item for item in items if "/" not in item.path[len(path) + 1 :]]

    def list_files(self, system: fs.FileSystem, path: str) -> list[fs.FileInfo]:
        """List a folder's own files, for which the client's shallow listing is enough."""
        return [item for item in super().list_folder(system, path, recursive=False) if item.is_file]

    def open(self, system: fs.FileSystem, path: str) -> pa.NativeFile:
        return pa.PythonFile(_LazySeekFile(system.open_input_file(path)), "r")

    def open_ranges(self, system: fs.FileSystem, path: str) -> pa.NativeFile:
        """Open a file without tying up a connection.

        The client starts to download the whole object when it is opened, and holds the connection
        until that download ends. Reading the last byte ends it.
        """
        file = system.open_input_file(path)
        if size := file.size():
            file.seek(size - 1)
            file.read(1)
        return file

    def delete_folder(self, system: fs.FileSystem, path: str) -> None:
        # The client deletes the folder's marker last, and fails then if there was none.
        with suppress(FileNotFoundError):
            system.delete_dir(path)


class _LazySeekFile(io.RawIOBase):
    """A GCS file that puts off each seek until the next read.

    The client's own seek starts a download from the new position. That fails at the end of the
    file, which is where readers seek to learn its size.
    """

    def __init__(self, file: pa.NativeFile) -> None:
        self._file = file
        self._size = file.size()
        self._position = 0  # The next read starts here.
        self._client_position = 0  # The client's download stands here.

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        remaining = max(self._size - self._position, 0)
        size = remaining if size < 0 else min(size, remaining)
        if size == 0:
            return b""
        if self._position != self._client_position:
            self._file.seek(self._position)
        data = self._file.read(size)
        self._position += len(data)
        self._client_position = self._position
        return data

    def close(self) -> None:
        super().close()
        self._file.close()


def emulator() -> str | None:
    """Return the URL of the GCS emulator, if one is set. An emulator is sent no credentials."""
    host = os.environ.get("STORAGE_EMULATOR_HOST", "").rstrip("/")
    if not host:
        return None
    return host if "://" in host else f"http://{host}"
