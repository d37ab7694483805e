"""Whoever holds a table's write lock can read, then write, with no other writer in between."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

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
