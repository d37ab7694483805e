"""Shuffling, ranks and saved states."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pytest
from sklearn.linear_model import SGDClassifier

from ndspark.ml.data import Reader, loader
from ndspark.ml.data.sampling import order
from ndspark.spark_ext import UserError
from tests.ml.data.tables import ids_of, numbered, write

FROZEN = Path(__file__).parents[1] / "frozen"
TINY = 0.004  # MB: a few dozen rows in each window


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("t"), [40, 0, 1, 62], row_group_size=13)


def epoch_of(table, epoch=0, **settings):
    reader = Reader(table, **settings)
    reader.set_epoch(epoch)
    batches = list(reader)
    assert len(batches) == len(reader)
    return ids_of(batches)


@pytest.mark.parametrize("memory_mb", [256, TINY, 1e-9])
def test_unshuffled_rows_are_in_table_order(table, memory_mb):
    assert epoch_of(table, 3, batch_size=10, memory_mb=memory_mb) == list(range(103))


@pytest.mark.parametrize("memory_mb", [256, TINY])
def test_the_order_hangs_on_seed_and_epoch_alone(table, memory_mb):
    settings = {"shuffle": True, "memory_mb": memory_mb}
    orders = [epoch_of(table, e, seed=s, **settings) for s, e in [(0, 0), (0, 1), (1, 0), (-1, 0)]]
    assert all(sorted(ids) == list(range(103)) for ids in orders)
    assert len(set(map(tuple, orders))) == 4
    assert epoch_of(table, batch_size=7, **settings) == orders[0]
    assert ids_of(pickle.loads(pickle.dumps(Reader(table, **settings)))) == orders[0]


@pytest.mark.parametrize("seed", range(25))
def test_ranks_share_out_every_row_once(table, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(loader, "_BLOCK_BYTES", int(rng.choice([1, 2000, 2**20])))
    ranks, size, limit = (int(n) for n in rng.integers(1, [6, 30, 11]))
    settings = {
        "world_size": ranks,
        "batch_size": size,
        "shuffle": seed % 3 > 0,
        "seed": seed,
        "filter": pc.field("label") < limit,
        "memory_mb": rng.choice([256, TINY, TINY / 4]).item(),
    }
    live = [n for n in range(103) if n % 10 < limit]
    even = [epoch_of(table, rank=rank, **settings) for rank in range(ranks)]
    assert {len(ids) for ids in even} == {len(live) // ranks}
    rows = [n for ids in even for n in ids]
    assert len(set(rows)) == len(rows) and set(rows) <= set(live)
    uneven = [epoch_of(table, rank=rank, remainder="uneven", **settings) for rank in range(ranks)]
    assert sorted(n for ids in uneven for n in ids) == live


def test_other_rows_are_dropped_each_epoch(table):
    def dropped(epoch):
        shares = (epoch_of(table, epoch, shuffle=True, rank=r, world_size=4) for r in range(4))
        return frozenset(range(103)).difference(*shares)

    assert len({dropped(epoch) for epoch in range(4)}) == 4


def test_a_permutation_is_uniform():
    counts = np.zeros((5, 5))
    for trial in range(2000):
        counts[np.arange(5), order.permutation(str(trial), 5)] += 1
    assert abs(counts - 400).max() < 5 * np.sqrt(400)


@pytest.mark.parametrize("group_rows", [25, 4000], ids=["many groups", "one group"])
def test_a_sorted_table_trains_as_well_as_a_mixed_one(tmp_path, group_rows):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(10), 400)
    x = rng.normal(size=(10, 12))[labels] + rng.normal(size=(4000, 12))

    def train(rows, shuffle):
        columns = {"x": x[rows], "label": labels[rows]}
        path = write(tmp_path / "t", columns, row_group_size=group_rows)
        model = SGDClassifier("log_loss", learning_rate="constant", eta0=0.05, random_state=0)
        seen = []
        for batch in Reader(path, batch_size=200, shuffle=shuffle, memory_mb=0.2):  # 1/7 a window
            model.partial_fit(batch["x"], batch["label"], range(10))
            seen.append(len(set(batch["label"])))
        return model.score(x, labels), min(seen)

    mixed, _ = train(rng.permutation(4000), False)
    accuracy, fewest_labels = train(np.arange(4000), True)
    assert fewest_labels == 10  # in the last batch too
    assert accuracy > mixed - 0.01 and train(np.arange(4000), False)[0] < mixed - 0.03


def test_row_groups_too_large_to_mix_cheaply_are_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "STREAMING_THRESHOLD", 100)
    with pytest.warns(UserWarning, match=r"each is read \d+ times an epoch. Pass memory_mb=1,"):
        Reader(numbered(tmp_path, [200]), shuffle=True, memory_mb=TINY)


@pytest.mark.parametrize(
    "settings",
    [{}, {"shuffle": True, "memory_mb": TINY, "rank": 1, "world_size": 2, "seed": 5}],
    ids=["plain", "shuffled"],
)
def test_resume_at_every_step(table, settings):
    settings = settings | {"batch_size": 8, "filter": pc.field("label") != 3}
    reader = Reader(table, **settings)
    reader.set_epoch(2)
    states, batches = [reader.state_dict()], []
    for batch in reader:
        batches.append(ids_of([batch]))
        states.append(reader.state_dict())
    for step, state in enumerate(states):
        resumed = Reader(table, **settings)
        resumed.load_state_dict(json.loads(json.dumps(state)))
        resumed.set_epoch(2)  # as a training loop does
        assert resumed.state_dict() == state
        assert [ids_of([batch]) for batch in resumed] == batches[step:]
        assert resumed.state_dict() == states[-1]
        assert [ids_of([batch]) for batch in resumed] == batches  # the next pass is whole
    resumed.load_state_dict(states[3])
    resumed.set_epoch(3)
    assert ids_of(resumed) == epoch_of(table, 3, **settings)


def test_resuming_does_not_read_what_is_done(tmp_path):
    reader = Reader(numbered(tmp_path, [10] * 3), batch_size=10)
    next(iter(reader))
    reader.load_state_dict(reader.state_dict())
    (tmp_path / "part-0000.parquet").unlink()
    assert ids_of(reader) == list(range(10, 30))


def test_one_ranks_state_resumes_all(table):
    first, second = (
        Reader(table, batch_size=5, shuffle=True, rank=r, world_size=2) for r in (0, 1)
    )
    expected = ids_of(second)[5:]
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert ids_of(second) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 8}, "seed=7, but this loader has seed=8"),
        ({"batch_size": 9}, "batch_size=256, .* batch_size=9"),
        ({"shuffle": False}, "shuffle=True, .* shuffle=False"),
        ({"memory_mb": 9}, "memory_mb=256, .* memory_mb=9"),
        ({"world_size": 3}, "world_size=2, .* world_size=3"),
        ({"rank": 1}, "rank=0, .* rank=1"),
        ({"columns": ["id"]}, r"columns=\['id'\]"),
        ({"filter": pc.field("id") > 3}, r"but this is .*filter \(id > 3\)"),
    ],
)
def test_a_state_of_other_settings_is_refused(table, change, message):
    settings = {"shuffle": True, "seed": 7, "world_size": 2, "remainder": "uneven"}
    with pytest.raises(UserError, match=message):
        Reader(table, **settings | change).load_state_dict(Reader(table, **settings).state_dict())


def test_a_state_fits_a_copy_but_not_a_lookalike(tmp_path):
    one = write(tmp_path / "one" / "a.parquet", {"id": [1, 2]}).parent
    other = write(tmp_path / "other" / "a.parquet", {"id": [2, 1]}).parent
    state = Reader(one).state_dict()
    Reader(shutil.copytree(one, tmp_path / "copy")).load_state_dict(state)
    with pytest.raises(UserError, match=rf"{one} \(fingerprint {state['table']}.*{other} \(finger"):
        Reader(other).load_state_dict(state)
    for bad, message in [
        ({}, "not a loader's state"),
        (state | {"version": 4}, "version 4.*Upgrade"),
        ({"version": 1}, "lacks"),
        (state | {"rows_done": 3}, "3 of 2 rows"),
        (state | {"worker": 0}, "its worker is 0"),
        (state | {"rank": 1}, "rank 1 of 1"),
        (state | {"left": [[1, 2], [0, 1]]}, "does not fit 2 rows"),
        (state | {"left": [[0, 3]]}, "does not fit 2 rows"),
        (state | {"left": 5}, "does not fit 2 rows"),
        (state | {"worker": [0, 2]}, "lacks the others"),
        ([state, state | {"rows_done": 1}], "not of one pass"),
        ([state, state | {"epoch": 1}], "not of one pass"),
        ([], "not a loader's state"),
    ]:
        with pytest.raises(UserError, match=message):
            Reader(one).load_state_dict(bad)


@pytest.mark.parametrize("case", json.loads((FROZEN / "states.json").read_text()))
def test_states_of_version_1_still_resume(case):
    reader = Reader(FROZEN / "table", filter=pc.field("label") != 3, **case["settings"])
    reader.load_state_dict(case["state"])
    assert ids_of(reader) == case["rest"]
