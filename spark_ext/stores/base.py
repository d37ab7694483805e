"""The operations that ndspark needs from a file system, and their defaults."""

import os
import posixpath
import uuid
from contextlib import suppress

import pyarrow as pa
from pyarrow import fs

from ndspark.spark_ext.errors import UserError


def temporary_name(name: str) -> str:
    """Return a unique hidden name under which the file `name` can be written, and then renamed."""
    return f".{name[:100]}.{uuid.uuid4().hex}.tmp"  # It is cut to stay within a name's limit.


class Store:
    """A kind of file system, reached through a pyarrow client. This class is the local disk.

    A remote store overrides the operations in which its client differs. Its locations have the
    form `SCHEME://AUTHORITY/KEY`. In the methods, `system` is a client that `connect` returned,
    and a `path` is what `client_path` returned.
    """

    schemes: tuple[str, ...] = ()  # A normalised location has the first of these.
    uri_format = ""  # Error messages show this as the expected form of a location.
    variables: tuple[str, ...] = ()  # These environment variables configure a client.
    has_folders = True  # If true, a folder must exist before a file is moved into it.
    shows_partial_uploads = False  # If true, readers can see a file before it is complete.

    def settings(self) -> dict[str, str]:
        """Return the values of those of the store's environment variables that are set."""
        return {name: os.environ[name] for name in self.variables if os.environ.get(name)}

    def check_authority(self, authority: str) -> None:
        """Refuse an authority of the wrong form. It may hold a secret, so never quote it."""
        if "@" in authority or ":" in authority:
            raise UserError(f"expected {self.uri_format}. A URI must not hold keys: set variables.")

    def server(self, authority: str) -> str:
        """Return the server that an authority lies on, or "" if one client serves them all."""
        return ""

    def connect(self, server: str) -> fs.FileSystem:
        """Return a new client for a server that `server` named."""
        return fs.LocalFileSystem()

    def client_path(self, authority: str, key: str) -> str:
        """Return the path by which the client knows a location."""
        return f"{authority}/{key}" if key else authority

    def hadoop_scheme(self) -> str:
        """Return the scheme by which Spark's connector knows the store."""
        return self.schemes[0]

    def is_denial(self, error: OSError) -> bool:
        """Tell whether a client's error means that the user lacks a permission."""
        return isinstance(error, PermissionError)

    def info(self, system: fs.FileSystem, path: str) -> fs.FileInfo:
        return system.get_file_info(path)

    def list_folder(
        self, system: fs.FileSystem, path: str, *, recursive: bool
    ) -> list[fs.FileInfo]:
        """Return a folder's files and folders. If a path comes twice, callers keep the later."""
        selector = fs.FileSelector(path, allow_not_found=True, recursive=recursive)
        return list(system.get_file_info(selector))

    def list_files(self, system: fs.FileSystem, path: str) -> list[fs.FileInfo]:
        """Return the files that lie directly in a folder."""
        return [item for item in self.list_folder(system, path, recursive=False) if item.is_file]

    def open(self, system: fs.FileSystem, path: str) -> pa.NativeFile:
        """Open a file for `read` and `seek`."""
        return system.open_input_file(path)

    def open_ranges(self, system: fs.FileSystem, path: str) -> pa.NativeFile:
        """Open a file that is to be kept open, and read only by `get_stream` or `read_at`."""
        return system.open_input_file(path)

    def put(self, system: fs.FileSystem, path: str, data: bytes) -> None:
        """Write a file, which appears whole or not at all."""
        if not data or not self.shows_partial_uploads:
            self._upload(system, path, data)
            return
        folder, name = posixpath.split(path)
        scratch = posixpath.join(folder, temporary_name(name))
        try:
            self._upload(system, scratch, data)
            self.move(system, scratch, path)
        except BaseException:
            with suppress(OSError):
                system.delete_file(scratch)
            raise

    def move(self, system: fs.FileSystem, source: str, target: str) -> None:
        """Move a file over any that is at `target`, making its folder if need be."""
        if self.has_folders and posixpath.dirname(source) != posixpath.dirname(target):
            system.create_dir(posixpath.dirname(target))
        system.move(source, target)

    def delete_folder(self, system: fs.FileSystem, path: str) -> None:
        system.delete_dir(path)

    def _upload(self, system: fs.FileSystem, path: str, data: bytes) -> None:
        with system.open_output_stream(path, compression=None) as stream:
            stream.write(data)
