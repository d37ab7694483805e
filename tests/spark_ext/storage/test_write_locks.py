"""Whoever holds a table's write lock can read, then write, with no other writer in between."""

import errno
import fcntl
import os
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from ndspark.spark_ext import files
from ndspark.spark_ext.storage import leases
from ndspark.spark_ext.storage.write_locks import write_lock


def test_locked_writers_lose_no_update(tmp_path):
    (counter := tmp_path / "counter").write_text("0")

    def count(_):
        with write_lock(tmp_path / "t"), write_lock(f"file://{tmp_path}/t/", shared=True):
            seen = int(counter.read_text())
            time.sleep(0.002)
            counter.write_text(str(seen + 1))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(count, range(40)))
    assert counter.read_text() == "40"
    assert os.listdir(tmp_path) == ["counter"]


@pytest.fixture(params=["flock", "mount without locks", "s3", "s3, keys for the table alone"])
def table(request, tmp_path, monkeypatch):
    """A table's location under each kind of lock."""
    monkeypatch.setattr(leases, "LEASE_SECONDS", 3.0)
    if request.param == "mount without locks":
        monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(errno.ENOLCK, "no locks")))
    if not request.param.startswith("s3"):
        return tmp_path / "t"
    uri, write_bytes = request.getfixturevalue("s3").uri() + "/t", files.write_bytes

    def write_only_inside(location, data):
        if not location.startswith(uri + "/"):
            raise OSError("AWS Error ACCESS_DENIED during PutObject operation")
        write_bytes(location, data)

    if request.param != "s3":
        monkeypatch.setattr(files, "write_bytes", write_only_inside)
    return uri


def test_a_later_append_waits_behind_an_overwrite(table, caplog):
    order = []

    def write(name, shared):
        with write_lock(table, shared=shared):
            order.append(name)

    with ThreadPoolExecutor(2) as pool, write_lock(table, shared=True):
        for count, writer in enumerate([("overwrite", False), ("later append", True)], 1):
            waiting = pool.submit(write, *writer)
            while caplog.text.count("waiting") < count and not waiting.done():
                time.sleep(0.01)
        order.append("first append")
    assert order == ["first append", "overwrite", "later append"]
