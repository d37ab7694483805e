"""The disk cache on its own. test_s3.py has it under the loaders."""

import multiprocessing
import os
import signal

import numpy as np
import pyarrow as pa
import pytest

from ndspark.ml.data import Reader
from ndspark.ml.data.parquet import cache
from ndspark.spark_ext import UserError
from tests.ml.data.tables import numbered

BLOCK = 4000  # with its checksum, one sector
SIZE = 40 * BLOCK + 17
DATA = np.random.default_rng(0).bytes(SIZE)
FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(cache, "BLOCK_BYTES", BLOCK)


class Remote:
    def __init__(self, folder, blocks, key="a"):
        own = cache.BlockCache(folder, blocks * 4096 / 2**20)
        self.file, self.requests = cache.CachedFile("", SIZE, cache=own, key=key), []

    def fetch(self, offset, size):
        self.requests.append(size)
        return pa.py_buffer(DATA[offset : offset + size])

    def check(self, offset=0, size=SIZE):
        """Read a range, and return the sizes of the requests that it took."""
        self.requests = []
        assert (
            bytes(cache.CachedFileReader(self.file, self.fetch).read(offset, size))
            == DATA[offset:][:size]
        )
        return self.requests

    def roam(self, seed):
        rng = np.random.default_rng(seed)
        for offset in rng.integers(SIZE, size=150).tolist():
            self.check(offset, min(int(rng.integers(3 * BLOCK)), SIZE - offset))


def held(folder):
    """Return the sectors that the blocks take."""
    sizes = (path.stat().st_size for path in folder.glob("*/*") if path.name != "ledger")
    return sum(-(-size // 4096) for size in sizes)


def test_only_missing_blocks_are_fetched_and_neighbours_together(tmp_path):
    remote = Remote(tmp_path, 100)
    assert remote.check(2 * BLOCK + 5, 10) == [BLOCK]
    assert remote.check() == [2 * BLOCK, 37 * BLOCK + 17]
    assert Remote(tmp_path, 100).check() == []
    with pytest.raises(OSError, match="ends early"):
        remote.check(1)


def test_a_table_past_the_bound_keeps_its_first_blocks_and_gives_way_to_a_later_one(tmp_path):
    first = Remote(tmp_path, 30)
    first.check()
    assert first.check() == [10 * BLOCK + 17] and held(tmp_path) == 30
    second = Remote(tmp_path, 30, "b")
    first.check(0, 2 * BLOCK)  # these are in use again
    second.check()
    assert second.check() == [12 * BLOCK + 17] and first.check(0, 2 * BLOCK) == []
    Remote(tmp_path, 5)
    assert held(tmp_path) == 5


@pytest.mark.parametrize("damage", [b"", bytes(BLOCK + 4)], ids=["emptied", "zeroed"])
@pytest.mark.parametrize("name", ["a-3", "ledger"])
def test_a_damaged_file_is_made_again(tmp_path, name, damage):
    Remote(tmp_path, 41).check()
    (tmp_path / "blocks-1" / name).write_bytes(damage)
    remote = Remote(tmp_path, 41)
    assert remote.check() == ([] if name == "ledger" else [BLOCK]) and remote.check() == []
    Remote(tmp_path, 41, "b").check()
    assert held(tmp_path) <= 41


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_share_the_bound_though_one_is_killed_while_it_writes(tmp_path):
    def doomed():
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        Remote(tmp_path, 25).check()

    def work(seed):
        for key in "abc":
            Remote(tmp_path, 25, key).roam(seed)

    (first := FORK.Process(target=doomed)).start()
    first.join()
    assert first.exitcode == -signal.SIGKILL and held(tmp_path) == 1
    others = [FORK.Process(target=work, args=(seed,)) for seed in range(3)]
    for process in others:
        process.start()
    for process in others:
        process.join()
    assert [process.exitcode for process in others] == [0] * 3 and 20 <= held(tmp_path) <= 25


def test_a_cache_that_cannot_be_written_to_warns_once_and_reads_on(tmp_path):
    remote = Remote(tmp_path, 100)
    (tmp_path / "blocks-1" / "unfinished").mkdir()
    with pytest.warns(UserWarning, match="takes no more") as caught:
        remote.check()
    assert len(caught) == 1


def test_settings_that_would_have_no_effect_are_reported(tmp_path):
    table = numbered(tmp_path / "t", [3])
    with pytest.warns(UserWarning, match="is on disk"):
        Reader(table, cache=tmp_path)
    for settings, message in [
        ({"cache_mb": 5}, "Name its folder"),
        ({"cache": True}, "cache is True, expected a folder"),
        ({"cache": tmp_path, "cache_mb": 0}, "a positive number"),
        ({"cache": "s3://bucket/cache"}, "this machine's disk"),
    ]:
        with pytest.raises(UserError, match=message):
            Reader(table, **settings)
    with pytest.raises(UserError, match=r"cannot use .* as a cache"):
        cache.BlockCache(table / "part-0000.parquet", 1)
