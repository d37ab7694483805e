"""Send code, models and rows to executors, as Spark artifacts."""

import functools
import hashlib
import io
import os
import shutil
import sys
import tempfile
import threading
import uuid
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from weakref import WeakKeyDictionary, WeakValueDictionary, finalize

import pyarrow as pa
from pyspark import SparkContext, SparkFiles, TaskContext
from pyspark.sql import SparkSession

from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError

_PACKAGE_FOLDER = Path(__file__).parents[2]  # that of `ndspark`

_artifacts_lock = threading.Lock()
_artifact_names: WeakKeyDictionary[SparkSession, set[str]] = WeakKeyDictionary()  # added so far


@dataclass(frozen=True)
class ShippedFile:
    """A file that Spark sends to each executor once. Tasks capture this small handle.

    A name never stands for two contents, so a handle can key a cache in the worker's process.
    """

    name: str

    def path(self) -> Path:
        """Return the executor's own copy. Call it inside a task."""
        path = Path(SparkFiles.get(self.name))
        if path.exists():
            return path
        # Spark Connect keeps a session's files in a subfolder, and does not tell a stream's tasks.
        return next(path.parent.glob(f"*/{self.name}"), path)

    def read(self) -> bytes:
        return self.path().read_bytes()


def ship_file(spark: SparkSession, path: files.Location) -> ShippedFile:
    """Ship a local file without holding it in memory."""
    with open(path, "rb") as file:
        return ShippedFile(_add_artifact(spark, file, ".bin"))


def lend(spark: SparkSession, name: str, write: Callable[[BinaryIO], None]) -> ShippedFile:
    """Ship a temporary file that `write` fills. Its name must never be used again."""
    path = Path(_outbox().name, name)
    with path.open("xb") as file:
        write(file)
    with _artifacts_lock:
        spark.addArtifacts(str(path), file=True)
    return ShippedFile(name)


def withdraw(shipped_file: ShippedFile) -> None:
    """Free the disk space of a temporary file, by making it empty.

    It cannot be deleted: Spark never forgets an artifact, and a new executor would fail without it.
    """
    copies = [Path(_outbox().name, shipped_file.name)]
    if SparkContext._active_spark_context:  # Spark keeps copies of its own on the driver.
        copies += Path(SparkFiles.getRootDirectory()).rglob(shipped_file.name)
    for path in copies:
        with files.temporary_sibling(path) as empty:
            empty.touch()
            empty.replace(path)


class Loan:
    """A copy of a local file that executors can read for as long as this object lives."""

    def __init__(self, spark: SparkSession, path: Path) -> None:
        with path.open("rb") as content:
            name = f"ndspark-{uuid.uuid4().hex}.bin"
            self.file = lend(spark, name, lambda copy: shutil.copyfileobj(content, copy))
        finalize(self, withdraw, self.file).atexit = False


_loans: WeakValueDictionary[tuple[SparkSession, str], Loan] = WeakValueDictionary()  # by hash
_recent_loans: deque[Loan] = deque(maxlen=2)


def lend_file(spark: SparkSession, path: Path) -> Loan:
    """Ship a local file for a job that ends before the caller drops the loan.

    The last two loans are kept, so that a file which is lent again is not sent again.
    """
    with path.open("rb") as content:
        key = spark, hashlib.file_digest(content, "sha256").hexdigest()
    loan = _loans[key] = _loans.get(key) or Loan(spark, path)
    _recent_loans.append(loan)
    return loan


def ship_package(spark: SparkSession) -> None:
    """Make ndspark importable on executors that have only its dependencies."""
    # If it is no folder, it came in a zip, through --py-files, and so executors have it.
    if _PACKAGE_FOLDER.is_dir():
        _ship_sources(spark, package_sources())


def package_sources() -> dict[str, bytes]:
    """Return each of ndspark's Python files, by its path below the import path."""
    root = _PACKAGE_FOLDER
    paths = list(root.glob("*.py"))
    for package in ("spark_ext", "ml", "compress", "jobs"):  # In a checkout, these are links.
        paths += (root / package).rglob("*.py")
    sources = {str(path.relative_to(root.parent)): path.read_bytes() for path in paths}
    # Stored data names its types as `spark_ext.*`, and a stub makes that name importable.
    # A checkout has the stub inside the package, and the wheel installs it beside the package.
    stub = root / "_stored_names.py"
    if not stub.exists():
        stub = root.parent / "spark_ext.py"
    sources["spark_ext.py"] = stub.read_bytes()
    return sources


def check_shared(spark: SparkSession, path: str) -> None:
    """Refuse a local path that is not the same folder on the executors.

    Each would write on a disk of its own, and Spark would report success for a table without rows.
    """
    with files.temporary_sibling(Path(path).resolve()) as scratch:
        scratch.touch()
        marker = str(scratch)

        def look_for_marker(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for _ in batches:
                yield pa.record_batch({"seen": [os.path.exists(marker)]})

        # A range has one partition for each core, so this runs on every executor.
        answers = spark.range(10_000).mapInArrow(look_for_marker, "seen boolean").collect()
    if not all(answer.seen for answer in answers):
        raise UserError(
            f"the executors do not share {os.path.dirname(path)} with this machine, so their rows "
            "would be lost. Write to a store such as S3, or to a mount with one path everywhere."
        )


def task_cores() -> int:
    """Return the cores that this process should use: its task's, or else all that it may."""
    if task := TaskContext.get():
        return task.cpus()
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _ship_sources(spark: SparkSession, sources: dict[str, bytes]) -> None:
    """Put these Python files, by their relative paths, on the executors' import path."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as package:
        # A bare ZipInfo has a fixed date, so equal sources give an equal archive.
        for name in sorted(sources):
            package.writestr(zipfile.ZipInfo(name), sources[name])
    path = sys.path.copy()
    _add_artifact(spark, archive, ".zip")
    sys.path[:] = path  # Spark has put the zip on the driver's path, ahead of the real files.


@functools.cache
def _outbox() -> tempfile.TemporaryDirectory[str]:
    """Return the folder of this process's artifacts.

    Spark serves an artifact from the path at which it was added, so that must not be deleted early.
    """
    return tempfile.TemporaryDirectory(prefix="ndspark-")


def _add_artifact(spark: SparkSession, content: io.BufferedIOBase, suffix: str) -> str:
    """Add content to a session under a name made from its hash, and return that name."""
    content.seek(0)
    name = f"ndspark-{hashlib.file_digest(content, 'sha256').hexdigest()[:32]}{suffix}"
    with _artifacts_lock:
        path = Path(_outbox().name, name)
        if not path.exists():
            content.seek(0)
            with files.temporary_sibling(path) as scratch:
                with open(scratch, "wb") as copy:
                    shutil.copyfileobj(content, copy)
                scratch.replace(path)
        added = _artifact_names.setdefault(spark, set())
        if name not in added:  # Spark warns if a file is added twice.
            is_code = suffix == ".zip"
            spark.addArtifacts(str(path), pyfile=is_code, file=not is_code)
            added.add(name)
    return name
