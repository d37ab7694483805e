"""States that are resumed on other ranks and workers."""

import itertools
import json
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pytest

from ndspark.ml.data import Reader
from ndspark.ml.data.sampling import shards
from ndspark.spark_ext import UserError
from tests.ml.data.tables import ids_of, numbered

FROZEN = Path(__file__).parents[1] / "frozen"
SHUFFLED = {"shuffle": True, "memory_mb": 0.003, "seed": 5}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("t"), [20, 0, 1, 40], row_group_size=13)


def job(table, ranks, state=None, **settings):
    readers = [Reader(table, rank=rank, world_size=ranks, **settings) for rank in range(ranks)]
    for reader in readers if state else ():
        reader.load_state_dict(json.loads(json.dumps(state)))
    return readers


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 2), (4, 1)])
@pytest.mark.parametrize("settings", [{}, SHUFFLED], ids=["plain", "shuffled"])
def test_other_ranks_resume_at_every_step(table, before, after, settings):
    first, done = job(table, before, batch_size=6, **settings), []
    for batches in itertools.chain([()], zip(*first, strict=True)):
        done += ids_of(batches)
        resumed = job(table, after, first[-1].state_dict(), batch_size=4, **settings)
        rests = [[ids_of([batch]) for batch in reader] for reader in resumed]
        assert len({tuple(map(len, rest)) for rest in rests}) == 1
        assert all(len(batch) == 4 for batch in rests[0][:-1])
        rows = done + [n for rest in rests for batch in rest for n in batch]
        assert len(set(rows)) == len(rows) > 61 - (after if rests[0] else max(before, after))
    assert len(ids_of(resumed[0])) == 61 // after  # the next pass is whole


@pytest.mark.parametrize("seed", range(6))
def test_a_job_that_is_stopped_again_and_again_gives_every_draw_once(table, seed):
    rng, state, rows = np.random.default_rng(seed), None, []
    settings = SHUFFLED | {"remainder": "uneven", "balance": "label" if seed % 2 else None}
    for is_last in [False] * 4 + [True]:
        ranks, size = rng.integers(1, 5, 2).tolist()
        readers = job(table, ranks, state, batch_size=size, **settings)
        for reader in readers:  # each progress at a step of its own
            rows += ids_of(itertools.islice(reader, None if is_last else int(rng.integers(3))))
        state = [reader.state_dict() for reader in readers]
    assert sorted(rows) == sorted(ids_of(Reader(table, **settings)))


def test_uneven_ranks_need_all_their_states(table):
    states = [reader.state_dict() for reader in job(table, 3, remainder="uneven")]
    for some in (states[0], states[:2]):
        with pytest.raises(UserError, match="a list of the states of all 3 ranks"):
            job(table, 2, some, remainder="uneven")


def test_what_is_left_is_what_no_shard_has_read():
    rng = np.random.default_rng(0)
    for _ in range(300):
        remaining = (range(int(rng.integers(1, 200))),)
        for _ in range(3):
            ranks, workers, size, even, round_robin = rng.integers(
                [1, 0, 0, 0, 0], [5, 4, 6, 2, 2]
            ).tolist()
            places, progress, read = [n for run in remaining for n in run], [], []
            for rank, worker in itertools.product(range(ranks), range(max(workers, 1))):
                shard = shards.EpochShard(
                    rank, ranks, bool(even), size or None, worker, workers, 3 * round_robin
                )
                share = shard.share(len(places))
                progress.append((shard, done := int(rng.integers(len(share) + 1))))
                read += [places[n] for n in share[:done]]
            remaining = shards.unread_positions(remaining, progress)
            if remaining:
                assert sorted(read + [n for run in remaining for n in run]) == places
            else:
                assert len(read) == len(places) - len(places) % ranks * even


def test_a_state_of_version_1_resumes_on_other_ranks():
    case = json.loads((FROZEN / "states.json").read_text())[2]
    settings = case["settings"] | {"filter": pc.field("label") != 3}
    del settings["rank"], settings["world_size"]
    other = ids_of(job(FROZEN / "table", 2, case["state"], **settings)[0])
    rows = ids_of(job(FROZEN / "table", 1, case["state"], **settings)[0])
    assert rows[:-1] == other + case["rest"] and len(set(rows)) == 67 - 2 * 8


def test_a_state_of_version_3_still_resumes():
    case = json.loads((FROZEN / "states-3.json").read_text())
    reader = Reader(FROZEN / "table", **case["settings"])
    reader.load_state_dict(case["state"])
    assert ids_of(reader) == case["rest"]
    with pytest.raises(UserError, match="balance='label', but this loader has balance=None"):
        Reader(FROZEN / "table", **case["settings"] | {"balance": None}).load_state_dict(
            case["state"]
        )
