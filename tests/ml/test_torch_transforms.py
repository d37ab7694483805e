"""The random draws of a torch dataset's `transform`."""

import json
import random
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from ndspark.ml.torch import Dataset
from tests.ml.data.tables import numbered

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")
ROWS = 60
FORKED = {"batch_size": None, "num_workers": 2, "multiprocessing_context": "fork"}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("t"), [23, 37])


def draw():
    return [random.random(), np.random.randn(), torch.rand((), dtype=torch.float64).item()]


def with_draws(row):
    return {"id": row["id"], "draws": np.array(draw())}


def dataset(table, epoch=0, **options):
    result = Dataset(table, **{"transform": with_draws, "shuffle": True, "seed": 3} | options)
    result.set_epoch(epoch)
    return result


def draws_of(items):
    """Return each row's id and its three draws, sorted."""
    rows = []
    for item in items:
        ids, draws = item["id"].reshape(-1).tolist(), item["draws"].reshape(-1, 3).tolist()
        rows += zip(ids, map(tuple, draws), strict=True)
    return sorted(rows)


def test_draws_are_the_same_however_the_rows_are_shared_out(table):
    expected = draws_of(dataset(table, 2, batch_size=8))
    assert len(expected) == ROWS
    assert draws_of(dataset(table, 2)) == expected
    assert draws_of(DataLoader(dataset(table, 2, batch_size=5), **FORKED)) == expected
    ranks = [dataset(table, 2, batch_size=7, rank=rank, world_size=3) for rank in range(3)]
    assert draws_of(batch for rank in ranks for batch in rank) == expected


@pytest.mark.parametrize("options", [{"shuffle": False}, {"balance": "id"}, {"balance": "label"}])
def test_each_row_epoch_and_seed_has_draws_of_its_own(table, options):
    passes = [dataset(table, epoch, seed=seed, **options) for epoch in (0, 1) for seed in (0, 1)]
    values = [value for rows in passes for _, draws in draws_of(rows) for value in draws]
    assert len(set(values)) == 4 * ROWS * 3


@pytest.mark.parametrize("seed", range(5))
def test_a_resumed_epoch_makes_the_same_draws_on_any_ranks(table, seed):
    choices = np.random.default_rng(seed)
    items, states = [], None
    for rounds_left in (2, 1, 0):
        world_size = int(choices.integers(1, 4))
        batch_size = choices.choice([None, 2, 3])
        options = {"world_size": world_size, "batch_size": batch_size, "remainder": "uneven"}
        ranks = [dataset(table, 1, rank=rank, **options) for rank in range(world_size)]
        for rank in ranks:
            if states:
                rank.load_state_dict(states)
            steps = choices.integers(1, 4) if rounds_left else ROWS
            items += [item for _, item in zip(range(steps), rank, strict=False)]
        states = json.loads(json.dumps([rank.state_dict() for rank in ranks]))
    assert draws_of(items) == draws_of(dataset(table, 1))


def test_workers_resume_with_the_same_draws(table):
    first, second = (StatefulDataLoader(dataset(table, batch_size=4), **FORKED) for _ in range(2))
    items = [item for _, item in zip(range(5), first, strict=False)]
    second.load_state_dict(first.state_dict())
    assert draws_of([*items, *second]) == draws_of(dataset(table))


@pytest.mark.parametrize("batch_size", [None, 8])
def test_the_training_loops_own_draws_are_not_disturbed(table, batch_size):
    def loop(steps):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        return [draw() for _ in steps]

    def failing(row):
        raise KeyError(draw())

    rows = dataset(table, batch_size=batch_size)
    assert loop(rows) == loop(range(len(rows)))
    expected = loop([0])
    loop([])
    with pytest.raises(KeyError):
        list(dataset(table, batch_size=batch_size, transform=failing))
    assert [draw()] == expected


def test_datasets_on_several_threads_keep_their_own_draws(table):
    def yielding(row):
        time.sleep(1e-4)  # This lets the other thread run between the seeding and the draws.
        return with_draws(row)

    datasets = [dataset(table, epoch, transform=yielding) for epoch in range(2)]
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(draws_of, datasets))
    assert found == [draws_of(dataset(table, epoch)) for epoch in range(2)]


def test_a_forgotten_set_epoch_is_pointed_out_if_the_transform_is_random(table):
    rows, plain = dataset(table), dataset(table, transform=dict)
    with warnings.catch_warnings(action="error", category=UserWarning):
        first = draws_of(rows)
        rows.set_epoch(0)
        list(rows), list(plain), list(plain)
        with torch.no_grad():
            list(rows)
    with pytest.warns(UserWarning, match="Call dataset.set_epoch") as caught:
        assert draws_of(rows) == first
    assert len([warning for warning in caught if warning.category is UserWarning]) == 1
