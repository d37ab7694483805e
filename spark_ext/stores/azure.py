"""Azure Storage, with a hierarchical namespace (Data Lake Gen2) or a flat one."""

import functools
import os
import re
import shutil
import socket
from urllib.parse import SplitResult, urlsplit

import pyarrow as pa
from pyarrow import fs

from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.stores.base import Store

# Only these hosts are accepted. A table's rows can name any location, and reading from another
# host would send it the user's token.
CLOUDS = ("core.windows.net", "core.chinacloudapi.cn", "core.usgovcloudapi.net")
_AUTHORITY = re.compile(rf"[a-z0-9$-]+@[a-z0-9]+\.dfs\.({'|'.join(map(re.escape, CLOUDS))})")
_HTTPS_PORT = 443
_COPY_CHUNK_BYTES = 8 * 2**20


class AzureStore(Store):
    """Azure Storage. Each container has a client of its own.

    A flat namespace has no real folders. Hadoop stands in for one with a *marker*, an empty blob
    with the folder's name, which pyarrow's client takes for a file.
    """

    schemes = ("abfss", "abfs")
    uri_format = "abfss://CONTAINER@ACCOUNT.dfs.core.windows.net/PATH"
    variables = (
        "AZURE_STORAGE_ACCOUNT",
        "AZURE_STORAGE_KEY",
        "AZURE_STORAGE_SERVICE_ENDPOINT",
        "AZURE_TENANT_ID",
        "AZURE_CLIENT_ID",
        "AZURE_CLIENT_SECRET",
        "AZURE_AUTHORITY_HOST",
    )
    shows_partial_uploads = True  # Opening a blob for writing empties it at once.

    def check_authority(self, authority: str) -> None:
        if not _AUTHORITY.fullmatch(authority):
            raise UserError(
                f"expected {self.uri_format}, in lower case up to the path and with no keys."
            )

    def server(self, authority: str) -> str:
        return authority

    def connect(self, server: str) -> fs.FileSystem:
        container, _, host = server.partition("@")
        account, _, cloud = host.partition(".dfs.")
        key = _account_key(account)
        if url := emulator():
            if not key or url.path.strip("/") not in ("", account):
                raise UserError(
                    f"AZURE_STORAGE_SERVICE_ENDPOINT is set, but not for the account {account} "
                    "with its AZURE_STORAGE_KEY. Set both for that account, or unset the endpoint."
                )
            scheme = url.scheme
            blob_authority = dfs_authority = url.netloc
            port = url.port or _HTTPS_PORT
        else:
            scheme = "https"
            blob_authority = f".blob.{cloud}"  # The client puts the account's name in front.
            dfs_authority = f".dfs.{cloud}"
            port = _HTTPS_PORT
        _disconnect_children_after_fork(port)
        system = fs.AzureFileSystem(
            account,
            account_key=key,
            blob_storage_scheme=scheme,
            blob_storage_authority=blob_authority,
            dfs_storage_scheme=scheme,
            dfs_storage_authority=dfs_authority,
        )
        if not key:
            _sign_in(system, container, account)
        return system

    def client_path(self, authority: str, key: str) -> str:
        container = authority.partition("@")[0]
        return super().client_path(container, key)

    def hadoop_scheme(self) -> str:
        url = emulator()
        return "abfs" if url and url.scheme == "http" else "abfss"

    def is_denial(self, error: OSError) -> bool:
        return bool(re.search(r"\[Authorization(PermissionMismatch|Failure)\]", str(error)))

    def info(self, system: fs.FileSystem, path: str) -> fs.FileInfo:
        """Return a path's type and size, checking whether an empty or missing one is a folder.

        In a flat namespace, the client misses the folder `t` if there is also `t-old`, and it
        takes Hadoop's marker for an empty file. Only a folder can be listed, so that decides.
        """
        info = system.get_file_info(path)
        if info.type == fs.FileType.Directory or info.size:
            return info
        try:
            system.get_file_info(fs.FileSelector(path))
        except (FileNotFoundError, NotADirectoryError):
            return info
        return fs.FileInfo(path, fs.FileType.Directory)

    def list_folder(
        self, system: fs.FileSystem, path: str, *, recursive: bool
    ) -> list[fs.FileInfo]:
        """List a folder with its subfolders last, so that each replaces its marker."""
        items = super().list_folder(system, path, recursive=recursive)
        return sorted(items, key=lambda item: not item.is_file)

    def move(self, system: fs.FileSystem, source: str, target: str) -> None:
        try:
            system.move(source, target)
        except pa.ArrowNotImplementedError:  # A flat namespace cannot rename a blob.
            self._copy(system, source, target)
            system.delete_file(source)
        except FileNotFoundError:  # A hierarchical namespace needs the target's folder to exist.
            super().move(system, source, target)

    def delete_folder(self, system: fs.FileSystem, path: str) -> None:
        system.delete_dir(path)
        if system.get_file_info(path).is_file:  # Hadoop's marker is left behind.
            system.delete_file(path)

    def _copy(self, system: fs.FileSystem, source: str, target: str) -> None:
        try:
            system.copy_file(source, target)
        except NotADirectoryError:  # The client refuses a target whose folder has Hadoop's marker.
            with (
                system.open_input_stream(source, compression=None) as reader,
                system.open_output_stream(target, compression=None) as writer,
            ):
                shutil.copyfileobj(reader, writer, _COPY_CHUNK_BYTES)


def emulator() -> SplitResult | None:
    """Return the URL of the Azure emulator, if one is set."""
    text = os.environ.get("AZURE_STORAGE_SERVICE_ENDPOINT")
    if not text:
        return None
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not re.fullmatch(r"[\w.-]+:\d+", url.netloc):
        raise UserError("expected AZURE_STORAGE_SERVICE_ENDPOINT as http://HOST:PORT/ACCOUNT.")
    return url


def _account_key(account: str) -> str | None:
    """Return `AZURE_STORAGE_KEY`, unless `AZURE_STORAGE_ACCOUNT` says it is another account's."""
    if os.environ.get("AZURE_STORAGE_ACCOUNT", "") not in ("", account):
        return None
    return os.environ.get("AZURE_STORAGE_KEY")


def _sign_in(system: fs.FileSystem, container: str, account: str) -> None:
    """Have a new client fetch its token, and report a failure as a `UserError`.

    `get_file_info` is the only call that raises if no token can be had. Any other call would
    abort the whole process, so this one must come first.
    """
    try:
        system.get_file_info(f"{container}/_")
    except OSError:
        # Either the server answered, so there was a token, or the caller will meet this fault too.
        pass
    except pa.ArrowException as error:
        raise UserError(
            f"cannot sign in to the Azure account {account}: {error}\n"
            "Set AZURE_STORAGE_KEY, or a service principal's variables, or run `az login`."
        ) from None


@functools.cache
def _disconnect_children_after_fork(port: int) -> None:
    """Make every forked child drop the connections to `port` that it inherits.

    All Azure clients in a process share one connection pool. If a parent and its child both used
    a pooled connection, they would get each other's bytes. Python cannot reach the pool, so the
    child replaces each such socket with a disconnected one, and the pool then connects again.
    The cache on this function registers the hook only once for each port.
    """

    def disconnect() -> None:
        disconnected, peer = socket.socketpair()
        peer.close()
        with disconnected:
            for descriptor in map(int, os.listdir("/dev/fd")):
                if _peer_port(descriptor) == port:
                    os.dup2(disconnected.fileno(), descriptor, inheritable=False)

    os.register_at_fork(after_in_child=disconnect)


def _peer_port(descriptor: int) -> int | None:
    """Return the port that a descriptor is connected to, or None if it is no network connection."""
    # With a default timeout, wrapping a socket makes it non-blocking, in the parent process too.
    default_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    try:
        wrapper = socket.socket(fileno=descriptor)
        try:
            peer = wrapper.getpeername()
        finally:
            wrapper.detach()  # Otherwise the wrapper would close the descriptor.
    except OSError:  # It is not a socket, or it is not connected.
        return None
    finally:
        socket.setdefaulttimeout(default_timeout)
    return peer[1] if isinstance(peer, tuple) else None
