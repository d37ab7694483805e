"""Get code, models and rows to executors, as artifacts named by their content's hash."""

import functools
import hashlib
import io
import os
import shutil
import sys
import tempfile
import threading
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from weakref import WeakKeyDictionary

import pyarrow as pa
from pyspark import SparkFiles, TaskContext
from pyspark.sql import SparkSession

import ndspark
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError

_adding = threading.Lock()
_added: WeakKeyDictionary[SparkSession, set[str]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Shipment:
    """A file that Spark sends to each executor once. Tasks capture this small handle.

    Equal content gives an equal handle, so it can key a cache in the worker's process.
    """

    name: str

    def path(self) -> Path:
        """Return the executor's own copy. Call it inside a task."""
        return Path(SparkFiles.get(self.name))

    def read(self) -> bytes:
        return self.path().read_bytes()


def ship_file(spark: SparkSession, path: files.Location) -> Shipment:
    """Ship a local file without holding it in memory."""
    with open(path, "rb") as file:
        return Shipment(_add(spark, file, ".bin"))


def lend(spark: SparkSession, name: str, write: Callable[[BinaryIO], None]) -> Shipment:
    """Ship what `write` writes, under a name that is never used again. See `withdraw`."""
    with (path := Path(_outbox().name, name)).open("xb") as file:
        write(file)
    with _adding:
        spark.addArtifacts(str(path), file=True)
    return Shipment(name)


def withdraw(shipment: Shipment) -> None:
    """Empty a lent file. Spark cannot forget one, and each new executor would fail without it."""
    with files.beside(path := Path(_outbox().name, shipment.name)) as empty:
        empty.touch()
        empty.replace(path)


def ship_package(spark: SparkSession) -> None:
    """Make ndspark importable on executors that have only its dependencies."""
    root = Path(ndspark.__file__).parent
    if not root.is_dir():  # The package came in a zip, through --py-files, so executors have it.
        return
    paths = list(root.glob("*.py"))
    for package in ("spark_ext", "ml", "compress", "jobs"):  # In a checkout, these are links.
        paths += (root / package).rglob("*.py")
    sources = {str(path.relative_to(root.parent)): path.read_bytes() for path in paths}
    sources["spark_ext.py"] = sources["ndspark/_stored_names.py"]
    _ship_sources(spark, sources)


def check_shared(spark: SparkSession, path: str) -> None:
    """Refuse a local path that is not the same folder on the executors.

    Each would write on a disk of its own, and Spark would report success for a table without rows.
    """

    def look(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for _ in batches:
            yield pa.record_batch({"seen": [os.path.exists(witness)]})

    with files.beside(Path(path).resolve()) as scratch:
        scratch.touch()
        witness = str(scratch)
        answers = spark.range(10_000).mapInArrow(look, "seen boolean").collect()  # a task a core
    if not all(answer.seen for answer in answers):
        raise UserError(
            f"the executors do not share {os.path.dirname(path)} with this machine, so their rows "
            "would be lost. Write to a store such as S3, or to a mount with one path everywhere."
        )


def task_cores() -> int:
    """Return the cores that this process should use: its task's, or else all."""
    task = TaskContext.get()
    return task.cpus() if task else os.cpu_count() or 1


def _ship_sources(spark: SparkSession, sources: dict[str, bytes]) -> None:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as package:
        for name in sorted(sources):  # ZipInfo has a fixed date, so the hash is the content's
            package.writestr(zipfile.ZipInfo(name), sources[name])
    path = sys.path.copy()
    _add(spark, archive, ".zip")
    sys.path[:] = path  # Spark puts the zip on the driver's path too, ahead of the real files


@functools.cache
def _outbox() -> tempfile.TemporaryDirectory[str]:
    """Spark serves an artifact from its first path, so that must last as long as the process."""
    return tempfile.TemporaryDirectory(prefix="ndspark-")


def _add(spark: SparkSession, content: io.BufferedIOBase, suffix: str) -> str:
    content.seek(0)
    name = f"ndspark-{hashlib.file_digest(content, 'sha256').hexdigest()[:32]}{suffix}"
    with _adding:
        path = Path(_outbox().name, name)
        if not path.exists():
            content.seek(0)
            with files.beside(path) as scratch:
                with open(scratch, "wb") as copy:
                    shutil.copyfileobj(content, copy)
                scratch.replace(path)
        if name not in _added.setdefault(spark, set()):  # Spark warns of a second time
            spark.addArtifacts(str(path), pyfile=suffix == ".zip", file=suffix != ".zip")
            _added[spark].add(name)
    return name
