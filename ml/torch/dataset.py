"""An `IterableDataset` over a table, which follows its process group, workers and trainer."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from ndspark.ml import trainers
from ndspark.ml.data.batches import padding
from ndspark.ml.data.dataframes import TableOrDataFrame
from ndspark.ml.data.loader import TableLoader
from ndspark.ml.data.options import LoaderOptions, whole_number
from ndspark.ml.data.sampling import peeks
from ndspark.ml.data.sampling.shards import EpochShard
from ndspark.ml.data.sampling.state_format import PassPosition, SavedState
from ndspark.ml.torch import data_loaders, tensors
from ndspark.ml.torch.ranks import RankChoice
from ndspark.ml.torch.shared import SharedPassState
from ndspark.ml.torch.transforms import SeededTransform
from ndspark.ml.trainers import CallingTrainer
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError

_state_ids = itertools.count(1)


class Dataset(torch.utils.data.IterableDataset):
    """A table as dicts of tensors: rows, or whole batches if `batch_size` is set.

    Batches are far faster. Give them to `DataLoader(dataset, batch_size=None)`. `transform` takes
    one row, before batching and padding. If it meets boxes and `image_size`, `scale_boxes` must say
    whether the loader scales them. The other settings are those of `Reader`, but `rank` and
    `world_size` default to those of `torch.distributed`, when it runs.

    The transform's draws from `random`, `np.random` and torch are decided by `seed`, the epoch and
    the row. They leave the training loop's own draws as they were.

    Under Lightning the dataset follows the trainer's epoch. Under Accelerate and Hugging Face's
    Trainer, which share rows out themselves, it gives the whole table.
    """

    def __init__(
        self,
        uri: TableOrDataFrame,
        *,
        batch_size: int | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        pad: padding.PadOption = None,
        verify: bool = True,
        part: tuple[float, float] | None = None,
        key: str | None = None,
        balance: str | None = None,
        image_size: tuple[int, int] | None = None,
        channels_first: bool = False,
        cache: files.Location | None = None,
        cache_mb: float | None = None,
        **settings: Any,
    ) -> None:
        arguments = dict(locals())
        self._batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        if pad and batch_size is None:
            raise UserError("pad needs a batch_size: single rows have nothing to be padded to.")
        if transform is not None and not callable(transform):
            raise UserError(f"transform is {transform!r}, expected a function of one row.")
        self._transform = transform
        self._ranks = RankChoice(settings)
        self._loader = TableLoader(
            uri, LoaderOptions.from_arguments(arguments, **self._ranks.ranks)
        )
        self._ranks.apply(self._loader, CallingTrainer())
        if transform is not None:
            self._loader.plan.scaler.check_transform()
        # A transform may add columns, so with one the names can only be checked in each batch.
        self._fills = padding.fill_values(pad, None if transform else self._loader.column_names)
        self._tracker = self._loader.new_tracker()
        self._shared = SharedPassState()
        self._trainer = CallingTrainer()  # that of the latest pass, or that spawned this worker
        self._was_unpickled = False
        self._passes_as_worker = 0
        self._loaded_state_id = 0  # of the tracker's loaded state, if a rank's process loaded it
        self._state_of_all_workers: Mapping[str, Any] | None = None  # is set in a spawned worker
        self._user_set_last_epoch = False

    @property
    def classes(self) -> list[str] | None:
        """The names of the classes in `label`, by number, or None if the table has no names.

        They are those of the whole table, whatever `columns`, `filter` and `part` choose.
        """
        return self._loader.classes.names()

    def __len__(self) -> int:
        """Return the number of rows, or of batches, in a whole epoch of this rank."""
        trainer = self._adapt_to_caller()
        data_loaders.restart_workers_under_lightning()
        # Lightning asks for the length just before it restores its loaders from a checkpoint.
        world_size = self._loader.options.world_size
        if state := trainers.intercept_lightning_state(world_size, self._batch_size):
            self.load_state_dict(state)
        return self._loader.epoch_length(self._batch_size, trainer)

    def __iter__(self) -> Iterator[Any]:
        self._trainer = self._adapt_to_caller()
        fresh = self._fresh_position(self._trainer)
        try:
            self._ranks.check_same_epoch(self._trainer)
            if self._discounts_peeks(self._trainer) and not fresh.epoch and torch.is_grad_enabled():
                peeks.check_peeks_before_an_epoch(self._trainer.epoch + self._passes_as_worker)
            self._claim_pending_state(fresh.shard)
        except UserError as error:
            return _raise_at_first_row(error)
        self._shared.is_read_by_workers = fresh.shard.workers > 0
        return self._run_pass(self._tracker.begin_pass(fresh), self._trainer)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the passes that follow, in persistent workers too."""
        epoch = whole_number("epoch", epoch)
        is_from_user = not trainers.is_accelerate_setting_epoch()
        data_loaders.correct_accelerate_remainder()
        # Accelerate counts from 0 again in a resumed run, so an epoch that the user just set stays.
        would_override_user = self._user_set_last_epoch and not is_from_user
        self._user_set_last_epoch = is_from_user
        if would_override_user:
            return
        self._shared.epoch = epoch
        self._shared.is_read_by_workers = False
        self._shared.is_epoch_unstarted = True
        self._shared.epoch_after_last_pass = 0
        self._tracker.set_epoch(epoch)
        if not self._tracker.has_loaded_state:
            self._shared.pending_state_id = 0

    def state_dict(self) -> dict[str, Any]:
        """Return this process's position. With workers, use torchdata's `StatefulDataLoader`."""
        fresh = self._fresh_position(self._adapt_to_caller(fallback=self._trainer))
        if not fresh.shard.workers:
            if self._shared.worker_slots.any():  # Workers have used the state that was loaded here.
                self._tracker.discard_loaded_state()
            if self._shared.is_read_by_workers and not self._tracker.has_loaded_state:
                raise UserError(
                    "workers are reading this dataset, and only they know how far they are. "
                    "Use torchdata's StatefulDataLoader, and save its state_dict()."
                )
        return self._tracker.state_dict(fresh)

    def load_state_dict(self, state: SavedState) -> None:
        """Make the next pass give the rest of the state's epoch, on any ranks and workers.

        It also takes the state of a `StatefulDataLoader`, which itself refuses other workers.
        With `remainder="uneven"`, other ranks or workers take a list of all the ranks' states.
        """
        trainer = self._adapt_to_caller()
        shard = self._fresh_position(trainer).shard
        all_workers = trainers.stateful_loader_state() or self._state_of_all_workers
        saved_epoch = self._tracker.load_state(state, shard, all_workers)
        chosen_epoch = self._shared.epoch
        # StatefulDataLoader holds a state back until a pass begins. By then the user may have set a
        # later epoch, which must win.
        is_superseded = (
            chosen_epoch > saved_epoch
            and self._shared.is_epoch_unstarted
            and trainers.is_called_by_stateful_loader()
        )
        if is_superseded or trainer.has_finished(saved_epoch):
            self._tracker.discard_loaded_state()
            trainers.reset_stateful_loader_progress()
        if shard.workers:  # A worker's own state replaces any that its rank's process has loaded.
            self._loaded_state_id = 0
            self._shared.pending_state_id = 0
        else:
            self._announce_loaded_state()
            rows_per_step = (trainer.items_per_step or 1) * (self._batch_size or 1)
            trainers.correct_lightning_progress(
                self._loader.epoch_length(rows_per_step, trainer),
                self._tracker.steps_after_resharding(shard, rows_per_step),
            )
        self._shared.epoch = max(saved_epoch, chosen_epoch)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker sees neither the caller's stack nor the process group, so look now.
        trainer = self._adapt_to_caller()
        all_workers = trainers.stateful_loader_state()
        return self.__dict__ | {"_trainer": trainer, "_state_of_all_workers": all_workers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _was_unpickled=True)

    def _adapt_to_caller(self, fallback: CallingTrainer | None = None) -> CallingTrainer:
        """Take the rank that suits the process group and the trainer, and return the trainer."""
        trainer = trainers.calling_trainer()
        if not trainer.items_per_step:  # There is no trainer on this stack.
            is_spawned_worker = self._was_unpickled and torch.utils.data.get_worker_info()
            if is_spawned_worker:
                trainer = self._trainer
            elif fallback is not None:
                trainer = fallback
        self._ranks.apply(self._loader, trainer)
        return trainer

    def _fresh_position(self, trainer: CallingTrainer) -> PassPosition:
        """Return where this process would start a pass if no state were loaded."""
        shard = self._loader.shard(self._batch_size, trainer.evaluates)
        if info := torch.utils.data.get_worker_info():
            shard = replace(shard, worker=info.id, workers=info.num_workers)
        if shard.workers > 1:
            shard = replace(shard, rows_per_step=trainer.items_per_step * (self._batch_size or 1))
        epoch = self._shared.epoch
        if trainer.counts_epochs:
            # A persistent worker sees the trainer only as it was at the first pass.
            count = trainer.epoch + self._passes_as_worker
            if self._discounts_peeks(trainer):
                count = self._shared.epochs_before(count)
            epoch = max(epoch, count)
        return PassPosition(epoch, shard)

    def _discounts_peeks(self, trainer: CallingTrainer) -> bool:
        """Tell whether a peek on this rank would give it another order than the others have."""
        options = self._loader.options
        return trainer.counts_peeks and options.shuffle and options.world_size > 1

    def _announce_loaded_state(self) -> None:
        """Tell the workers, present and future, which state their rank's process has loaded."""
        self._loaded_state_id = next(_state_ids)
        self._shared.worker_slots.zero_()
        is_pending = self._tracker.has_loaded_state
        self._shared.pending_state_id = self._loaded_state_id if is_pending else 0

    def _claim_pending_state(self, shard: EpochShard) -> None:
        """Make sure that a state which the rank's process has loaded decides only one pass.

        Workers get copies of the dataset, so that process never sees them use the state, and would
        hand it to the next pass's workers as well. So each worker notes its use in shared memory.
        """
        pending_id = self._shared.pending_state_id
        slots = self._shared.worker_slots
        was_used_by_other_workers = bool(set(slots.tolist()) - {0, shard.workers})
        if not pending_id or slots[shard.worker] or was_used_by_other_workers:
            if self._loaded_state_id:
                self._tracker.discard_loaded_state()
        elif pending_id != self._loaded_state_id:
            raise UserError(
                "a state was loaded after these persistent workers had started, so they lack it. "
                "Load it first, or make a new DataLoader."
            )
        elif shard.workers:
            slots[shard.worker] = shard.workers
        else:
            self._shared.pending_state_id = 0

    def _run_pass(self, position: PassPosition, trainer: CallingTrainer) -> Iterator[Any]:
        self._shared.is_epoch_unstarted = False
        pass_number = trainer.epoch + self._passes_as_worker
        if position.shard.workers:
            self._passes_as_worker += 1
        is_whole_epoch = position.rows_done == 0 and position.remaining is None
        items = self._items(position, trainer)
        if self._discounts_peeks(trainer):
            rows = len(position.share(self._loader.rows)) - position.rows_done
            first_row = peeks.first_row_that_counts(rows, self._batch_size)
            yield from itertools.islice(items, first_row // (self._batch_size or 1))
            if rows:
                self._shared.count_pass(pass_number)
        yield from items
        if is_whole_epoch:
            self._shared.note_end_of_epoch(position)

    def _items(self, position: PassPosition, trainer: CallingTrainer) -> Iterator[Any]:
        """Yield the batches or the rows of a pass."""
        batch_size = self._batch_size or self._loader.batch_size_for_rows()
        is_split = self._loader.splits_off_last_row(position, trainer)
        all_but_last = len(position.share(self._loader.rows)) - 1
        transform = self._seeded_transform(position, trainer)
        for batch, count in self._loader.pass_batches(position, batch_size, trainer):
            if self._batch_size:
                if transform:
                    rows = tensors.split_rows(batch, self._loader.column_specs())
                    batch = tensors.collate_rows(transform.all_rows(rows))
                batch = tensors.to_padded_tensors(batch, self._fills)
                data_loaders.check_dispatchable(self._trainer, batch)
                self._tracker.advance(position, count)
                yield batch
                continue
            rows = tensors.split_rows(batch, self._loader.column_specs())
            for row in transform.row_by_row(rows) if transform else rows:
                self._tracker.advance(position, 1)
                if is_split and position.rows_done == all_but_last:
                    data_loaders.end_batch_after_this_row()
                yield row

    def _seeded_transform(
        self, position: PassPosition, trainer: CallingTrainer
    ) -> SeededTransform | None:
        if self._transform is None:
            return None
        is_training = torch.is_grad_enabled() and not trainer.evaluates
        return SeededTransform(
            self._transform,
            self._loader.epoch_key(position.epoch),
            position.unread(self._loader.rows),
            repeats_epoch=is_training and self._shared.repeats_epoch(position),
        )


def _raise_at_first_row(error: UserError) -> Iterator[Any]:
    """Put off an error: one raised in `__iter__` would kill a persistent worker, and be lost."""
    raise error
    yield  # This makes the function a generator.
