"""HDFS, through Hadoop's libhdfs, which runs a JVM inside this process."""

import os
import re

from pyarrow import fs

from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.stores.base import Store


class HdfsStore(Store):
    """HDFS. Each name node has a client of its own."""

    schemes = ("hdfs",)
    uri_format = "hdfs://NAMENODE[:PORT]/PATH"
    shows_partial_uploads = True

    def __init__(self) -> None:
        self._jvm_owner: int | None = None  # This is the id of the process that started the JVM.

    def check_authority(self, authority: str) -> None:
        if not re.fullmatch(r"[\w.-]+(:\d{1,5})?", authority):
            raise UserError(f"expected {self.uri_format}. For another user, set HADOOP_USER_NAME.")

    def server(self, authority: str) -> str:
        return authority

    def connect(self, server: str) -> fs.FileSystem:
        if self._jvm_owner not in (None, os.getpid()):
            raise UserError(
                "HDFS is read through a JVM, which does not survive a fork. Start workers afresh: "
                'for a DataLoader, pass multiprocessing_context="spawn".'
            )
        host, _, port = server.partition(":")
        try:
            # A port or a replication of 0 leaves the choice to Hadoop's own configuration.
            system = fs.HadoopFileSystem(f"hdfs://{host}", int(port or 0), replication=0)
        except OSError as error:
            raise UserError(
                f"cannot open hdfs://{server}: {error}\nThat needs Hadoop's libhdfs: set "
                "HADOOP_HOME, JAVA_HOME, and CLASSPATH to the output of `hadoop classpath --glob`."
            ) from None
        self._jvm_owner = os.getpid()
        return system

    def client_path(self, authority: str, key: str) -> str:
        return f"/{key}"
