"""Lightning and StatefulDataLoader in one process. test_training_examples.py has several ranks."""

import json
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from ndspark.ml.data import Reader
from ndspark.ml.data.sampling import shards
from ndspark.ml.torch import Dataset
from ndspark.spark_ext import UserError
from tests.ml.data.tables import ids_of, numbered

pytestmark = pytest.mark.filterwarnings("ignore")
FROZEN = Path(__file__).parent / "data" / "frozen"
EVERY_ROW = list(range(29))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("t"), [11, 18])


@pytest.fixture(scope="module")
def fit():
    """Train for three epochs, and return the ids of each. Lightning is slow to import."""
    import pytorch_lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), defaultdict(list)

        def training_step(self, batch, _):
            self.seen[self.current_epoch] += batch["id"].tolist()
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(loader, resume=None, **saving):
        saver = [pl.callbacks.ModelCheckpoint(filename="{step}", save_top_k=-1, **saving)]
        trainer = pl.Trainer(
            max_epochs=3,
            accelerator="cpu",
            logger=False,
            callbacks=saver if saving else [],
            enable_checkpointing=bool(saving),
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module := Module(), loader, ckpt_path=resume)
        return dict(module.seen)

    return fit


def orders(table):
    reader = Reader(table, shuffle=True)
    return {epoch: reader.set_epoch(epoch) or ids_of(reader) for epoch in range(3)}


def test_lightning_gets_each_epochs_own_order(table, fit):
    dataset, expected = Dataset(table, batch_size=6, shuffle=True), orders(table)
    assert fit(DataLoader(dataset, None)) == fit(dataset) == expected
    assert fit(Reader(table, batch_size=6, shuffle=True)) == expected
    assert ids_of(dataset) == ids_of(dataset) == expected[0]  # a plain loop sets its own epochs


@pytest.mark.parametrize(
    ("context", "persistent"), [("fork", False), ("fork", True), ("spawn", True)]
)
def test_lightning_stops_at_len_and_still_has_every_row(table, fit, context, persistent):
    options = {"multiprocessing_context": context, "persistent_workers": persistent}
    seen = fit(DataLoader(Dataset(table, shuffle=True), 5, num_workers=2, **options))
    for epoch, ids in orders(table).items():  # each worker has three batches, which they interleave
        assert seen[epoch] == [n for at in (0, 15, 5, 20, 10, 25) for n in ids[at : at + 5]]


@pytest.mark.parametrize("way", ["batches", "rows", "workers", "no loader"])
def test_lightning_resumes_from_any_kind_of_checkpoint(table, fit, tmp_path, way):
    def loader():
        dataset = Dataset(table, batch_size=None if way in ("rows", "workers") else 5, shuffle=True)
        if way == "no loader":
            return dataset
        size, workers = None if way == "batches" else 5, 2 * (way == "workers")
        return StatefulDataLoader(dataset, size, num_workers=workers)

    whole = fit(loader(), dirpath=tmp_path / "steps", every_n_train_steps=2)
    fit(loader(), dirpath=tmp_path / "epochs")
    assert all(sorted(ids) == EVERY_ROW for ids in whole.values())
    later = {1: whole[1], 2: whole[2]}
    assert fit(loader(), tmp_path / "epochs/step=6.ckpt") == later
    assert fit(loader(), tmp_path / "steps/step=6.ckpt") == later
    assert fit(loader(), tmp_path / "steps/step=8.ckpt") == later | {1: whole[1][10:]}


@pytest.mark.parametrize("workers", [(0, 0), (2, 0), (0, 2), None], ids=str)
@pytest.mark.parametrize("ranks", [(1, 2), (2, 1)], ids=str)
def test_lightning_resumes_on_other_ranks_and_workers(table, fit, tmp_path, ranks, workers):
    def loader(run, rank):
        settings = {"shuffle": True, "rank": rank, "world_size": ranks[run]}
        if workers is None:
            return Dataset(table, batch_size=3, **settings)
        return StatefulDataLoader(Dataset(table, **settings), 3, num_workers=workers[run])

    saving = {"every_n_train_steps": 4}
    first = [fit(loader(0, r), dirpath=tmp_path / str(r), **saving) for r in range(ranks[0])]
    second = [fit(loader(1, r), tmp_path / "0/step=4.ckpt") for r in range(ranks[1])]
    rows = [n for seen in first for n in seen[0][:12]] + [n for seen in second for n in seen[0]]
    assert len(set(rows)) == len(rows) > 29 - ranks[1]
    assert {len(seen[epoch]) for seen in second for epoch in (1, 2)} == {29 // ranks[1]}


@pytest.mark.parametrize("way", ["batches", "rows", "workers", "Reader"])
@pytest.mark.parametrize(("ranks", "size"), [(4, 7), (2, 2), (3, 4), (4, 1)])
def test_lightning_evaluates_every_row_in_equal_steps(table, way, ranks, size):
    import pytorch_lightning as pl

    class Module(pl.LightningModule):
        def predict_step(self, batch):
            steps[-1].append(batch["id"].tolist())

        test_step = validation_step = predict_step

    def loader(**settings):
        if way == "Reader":
            return Reader(table, batch_size=size, **settings)
        if way == "batches":
            return DataLoader(Dataset(table, batch_size=size, **settings), None)
        return DataLoader(Dataset(table, **settings), size, num_workers=2 * (way == "workers"))

    trainer, steps = pl.Trainer(accelerator="cpu", barebones=True), []
    for rank, stage in zip(range(ranks), ["test", "validate", "predict", "predict"], strict=False):
        steps.append([])
        getattr(trainer, stage)(Module(), loader(rank=rank, world_size=ranks))
    batches = [batch for of_rank in steps for batch in of_rank]
    assert sorted(n for batch in batches for n in batch) == EVERY_ROW
    assert max(map(len, batches)) == size
    assert len(set(map(len, steps))) == 1 or size == 1  # A step of one row cannot be split.
    steps.append([])
    trainer.test(Module(), loader(world_size=ranks, remainder="always_drop"))
    assert sum(map(len, steps[-1])) == 29 // ranks


def test_a_peek_before_fit_leaves_no_workers_in_the_first_epoch(table, fit):
    dataset = Dataset(table, batch_size=6, shuffle=True)
    loader = DataLoader(dataset, None, num_workers=1, persistent_workers=True)
    next(iter(loader))
    assert fit(loader) == orders(table)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_peek_under_fabric_keeps_a_rank_in_step(table, workers):
    from lightning_fabric import Fabric

    def loader(rank):
        dataset = Dataset(table, shuffle=True, rank=rank, world_size=2)
        plain = DataLoader(dataset, 2, num_workers=workers, persistent_workers=bool(workers))
        return Fabric(accelerator="cpu").setup_dataloaders(plain)

    first, second = loader(0), loader(1)
    for order in orders(table).values():
        next(iter(first))
        assert ids_of(first) + ids_of(second) == order[:28]
    only_peeked = loader(0)
    with pytest.raises(UserError, match="Keep one iterator"):
        for _ in range(12):
            next(iter(only_peeked))


def test_fabric_counts_epochs(table):
    from lightning_fabric import Fabric

    loader = Fabric(accelerator="cpu").setup_dataloaders(
        DataLoader(Dataset(table, shuffle=True), 5)
    )
    assert {epoch: ids_of(loader) for epoch in range(3)} == orders(table)


def test_an_epoch_that_the_user_sets_outranks_accelerates_count(table):
    from accelerate.data_loader import prepare_data_loader

    dataset = Dataset(table, shuffle=True)
    loader = prepare_data_loader(DataLoader(dataset, 5))
    dataset.set_epoch(2)
    assert [ids_of(loader), ids_of(loader)] == [orders(table)[2], orders(table)[1]]


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("rows", [False, True], ids=["batches", "rows"])
def test_a_later_epoch_is_whole_after_any_state(table, workers, rows):
    def loader():
        dataset = Dataset(table, batch_size=None if rows else 8, shuffle=True)
        return StatefulDataLoader(dataset, 8 if rows else None, num_workers=workers)

    first = loader()
    states = [first.state_dict() for _ in first]
    for state in (states[0], states[-1]):
        resumed = loader()
        resumed.load_state_dict(state)
        resumed.dataset.set_epoch(1)
        assert sorted(ids_of(resumed)) == EVERY_ROW
    resumed.load_state_dict(states[-1])  # going back, with no new epoch set, gives what was left
    assert not ids_of(resumed)


def test_a_state_follows_a_pass_that_was_opened_before_its_epoch_was_set(table):
    first, second = (StatefulDataLoader(Dataset(table, batch_size=8), None) for _ in range(2))
    first.state_dict()
    first.dataset.set_epoch(0)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert ids_of(second) == EVERY_ROW[8:]


def test_round_robin_shares_end_on_the_only_short_unit():
    for rows, parts, unit in [(r, p, u) for r in range(30) for p in range(1, 6) for u in (1, 3, 4)]:
        shares = [shards.round_robin_share(range(rows), n, parts, unit) for n in range(parts)]
        assert sorted(n for share in shares for n in share) == list(range(rows))
        units = [len(share[at : at + unit]) for at in range(0, rows, unit) for share in shares]
        assert [n for n in units if n] == [min(unit, rows - at) for at in range(0, rows, unit)]


def test_states_of_version_2_still_resume():
    case = json.loads((FROZEN / "states-2.json").read_text())
    loader = StatefulDataLoader(Dataset(FROZEN / "table", shuffle=True), 5, num_workers=2)
    loader.load_state_dict(case["state"])
    assert ids_of(loader) == case["rest"]
