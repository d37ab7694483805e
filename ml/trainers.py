"""Recognise the trainer that is calling a loader, and adapt to what it expects.

Lightning tells an iterable dataset nothing of epochs, and Accelerate does not tell it that its
rows will be shared out. Neither has a hook for that, so this module inspects the call stack. None
of them is imported, so `Reader` can use it too. It was written against Lightning 2.6, Accelerate
1.16, transformers 5.27 and torchdata 0.11.

A forked worker inherits the stack of the call that started it. A spawned one has to be told.
"""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from ndspark.spark_ext.errors import UserError

# The names of modules on the stack, or their beginnings. Lightning is published under two.
_LIGHTNING_LOOPS = ("pytorch_lightning.loops.", "lightning.pytorch.loops.")
_FABRIC = ("lightning_fabric.wrappers", "lightning.fabric.wrappers")
ACCELERATE = "accelerate.data_loader"
_HUB_TRAINER = "transformers.trainer"
_DATA_LOADER = "torch.utils.data.dataloader"
_STATEFUL_LOADER = "torchdata.stateful_dataloader."


@dataclass(frozen=True, kw_only=True)
class CallingTrainer:
    """What a loader must know about its caller. The defaults describe a loop of the user's own."""

    # Whether it counts epochs but never calls `set_epoch`.
    counts_epochs: bool = False
    # The epoch that it is in, or is about to begin.
    epoch: int = 0
    is_mid_epoch: bool = False
    # Whether `epoch` is really a count of passes, of which some may have been peeks.
    counts_peeks: bool = False
    # Whether it validates, tests or predicts, and so must get every row.
    evaluates: bool = False
    # Whether it leaves the ranks of an evaluation to wait for each other if their steps differ.
    needs_equal_steps: bool = False
    # Whether it shares the rows out among processes itself.
    shards_rows: bool = False
    # Whether it does that by reading in one process, and cutting each tensor along its first axis.
    dispatches_batches: bool = False
    # How many of the dataset's items make one step. Trainers stop at the number of steps that `len`
    # implies. A loop of the user's own, which does not, has 0.
    items_per_step: int = 0

    def has_finished(self, epoch: int) -> bool:
        """Tell whether it has moved past an epoch, as Lightning has if it saved at the end."""
        return self.epoch > epoch and not self.is_mid_epoch


def calling_trainer() -> CallingTrainer:
    """Return the nearest trainer on the stack."""
    trainer = _nearest_trainer()
    # Hugging Face's Trainer reads through Accelerate, which does not know what the rows are for.
    for module, frame in call_stack():
        if module == _HUB_TRAINER and frame.f_code.co_name == "evaluation_loop":
            return replace(trainer, evaluates=True)
    return trainer


def _nearest_trainer() -> CallingTrainer:
    items_per_step = 1
    for module, frame in call_stack():
        if module.startswith((_DATA_LOADER, _STATEFUL_LOADER)):
            items_per_step = getattr(_self_of(frame), "batch_size", None) or items_per_step
        elif module == ACCELERATE:
            if trainer := _describe_accelerate(_self_of(frame)):
                return trainer
        elif module.startswith(_LIGHTNING_LOOPS) and hasattr(_self_of(frame), "trainer"):
            return _describe_lightning(_self_of(frame), items_per_step)
        elif module in _FABRIC and hasattr(_self_of(frame), "_num_iter_calls"):
            return CallingTrainer(
                counts_epochs=True,
                epoch=max(_self_of(frame)._num_iter_calls - 1, 0),
                is_mid_epoch=True,
                counts_peeks=True,
                items_per_step=items_per_step,
            )
    return CallingTrainer()


# Accelerate


def is_accelerate_setting_epoch() -> bool:
    """Tell whether `set_epoch` was called by a prepared loader, with its own count of passes."""
    return any(
        module == ACCELERATE and frame.f_code.co_name == "__iter__"
        for module, frame in call_stack()
    )


def _describe_accelerate(loader: Any) -> CallingTrainer | None:
    """Describe the object of one of Accelerate's frames, or return None if it is no loader."""
    accelerate: Any = sys.modules[ACCELERATE]
    # `isinstance` would mislead, since a prepared loader's `__class__` claims to be DataLoader.
    loader_type = type(loader)
    if issubclass(loader_type, accelerate.DataLoaderDispatcher):
        return CallingTrainer(
            shards_rows=True, dispatches_batches=True, items_per_step=loader.batch_size or 1
        )
    is_prepared_loader = issubclass(loader_type, accelerate.DataLoaderAdapter)
    dataset = loader.dataset if is_prepared_loader else loader
    if isinstance(dataset, accelerate.IterableDatasetShard):
        processes = 1 if dataset.split_batches else dataset.num_processes
        return CallingTrainer(
            shards_rows=True, items_per_step=(dataset.batch_size or 1) * processes
        )
    if is_prepared_loader:
        return CallingTrainer(items_per_step=loader.batch_size or 1)
    return None


# torchdata's StatefulDataLoader


def is_called_by_stateful_loader() -> bool:
    return any(module.startswith(_STATEFUL_LOADER) for module, _ in call_stack())


def reset_stateful_loader_progress() -> None:
    """Keep `StatefulDataLoader` from restoring its own flag that the saved pass has ended.

    It sets that flag on a short last batch, and would then ask for no row of the next epoch. The
    flag adds nothing to our own state, so the edited dict can still be resumed from later.
    """
    for module, frame in call_stack():
        if module.startswith(_STATEFUL_LOADER) and frame.f_code.co_name == "load_state_dict":
            fetcher_state = frame.f_locals.get("state_dict", {}).get("fetcher_state")
            if fetcher_state:
                fetcher_state["fetcher_ended"] = False
                _self_of(frame)._num_yielded = 0


def stateful_loader_state() -> Mapping[str, Any] | None:
    """Return the whole state that a `StatefulDataLoader` is handing to its workers in parts."""
    for module, frame in call_stack():
        if module.startswith(_STATEFUL_LOADER) and frame.f_locals.get("next_iter_state"):
            return frame.f_locals["next_iter_state"]
    return None


def dataset_states(state: Any) -> list[Any]:
    """Return the states of our dataset within a `StatefulDataLoader`'s, one for each worker.

    Any other state is returned as it is, in a list.
    """
    if not isinstance(state, Mapping) or "_iterator_finished" not in state:
        return [state]
    if "_snapshot" not in state:  # It had no workers.
        return [state.get("dataset_state")]
    if steps := state.get("_steps_since_snapshot"):
        raise UserError(
            f"the state knows its workers as they were {steps} steps before, so only the same "
            "ranks and workers can resume it. Save at a multiple of snapshot_every_n_steps."
        )
    workers = state["_snapshot"].get("_worker_snapshots")
    if not workers:
        return [None]  # The caller refuses this, as not being a loader's state.
    return [worker.get("dataset_state") for worker in workers.values()]


# Lightning


def intercept_lightning_state(world_size: int, batch_size: int | None) -> Mapping[str, Any] | None:
    """Take the state that Lightning is about to load, if it was saved with other ranks or workers.

    Lightning would give it to a `StatefulDataLoader`, which refuses another number of workers, and
    Lightning would miscount the steps. So the dataset must load it instead.
    """
    frame = _lightning_resume_frame()
    if frame is None:
        return None
    loader = frame.f_locals.get("dl")
    if not type(loader).__module__.startswith(_STATEFUL_LOADER):
        return None
    loop = _self_of(frame)
    loaders = [dl for dl in loop._combined_loader.flattened if hasattr(dl, "load_state_dict")]
    states = loop._combined_loader_states_to_load
    if len(states) != len(loaders):
        return None
    index = loaders.index(loader)
    state = states[index]
    if not state:
        return None
    ours = dataset_states({**state, "_steps_since_snapshot": 0})[0]
    if not isinstance(ours, Mapping) or not {"world_size", "batch_size", "worker"} <= ours.keys():
        return None
    saved_layout = ours["world_size"], ours["batch_size"], ours["worker"][1]
    if saved_layout == (world_size, batch_size, getattr(loader, "num_workers", 0)):
        return None
    states[index] = {}
    return dict(state)


def correct_lightning_progress(epoch_steps: int, steps_left: int | None) -> None:
    """Make a resuming Lightning take `steps_left` more steps in its epoch, unless that is None.

    Lightning ends an epoch by its count of steps, which is wrong once the rows are shared out anew.
    """
    frame = _lightning_resume_frame()
    if steps_left is None or frame is None:
        return
    loop = _self_of(frame)
    progress = loop.epoch_loop.batch_progress.current
    shift = epoch_steps - steps_left - progress.processed
    # With several loaders the epoch is only ever lengthened, since another may have more left.
    if shift < 0 or len(loop._combined_loader.flattened) == 1:
        for name in ("ready", "started", "processed", "completed"):
            setattr(progress, name, getattr(progress, name) + shift)


def _lightning_resume_frame() -> FrameType | None:
    """Return the frame in which Lightning sets up its training data from a checkpoint."""
    for module, frame in call_stack():
        if module.startswith(_LIGHTNING_LOOPS) and frame.f_code.co_name == "setup_data":
            loop = _self_of(frame)
            has_states = getattr(loop, "_combined_loader_states_to_load", None)
            return frame if has_states and loop.restarting else None
    return None


def _describe_lightning(loop: Any, items_per_step: int) -> CallingTrainer:
    fit_loop = loop.trainer.fit_loop
    if loop is not fit_loop and loop is not fit_loop.epoch_loop:
        return CallingTrainer(evaluates=True, needs_equal_steps=True, items_per_step=items_per_step)
    epochs = fit_loop.epoch_progress.current
    batches = fit_loop.epoch_loop.batch_progress
    epoch = epochs.processed
    is_epoch_open = epochs.started > epochs.processed
    if (
        is_epoch_open
        and batches.is_last_batch
        and batches.total.completed < batches.total.processed
    ):
        # The checkpoint was saved during an epoch's last batch. Lightning then makes its iterator
        # first, and closes that epoch afterwards, so the iterator belongs to the next one.
        epoch += 1
        is_epoch_open = False
    return CallingTrainer(
        counts_epochs=True,
        epoch=epoch,
        is_mid_epoch=is_epoch_open and batches.current.ready > 0,
        items_per_step=items_per_step,
    )


def call_stack() -> Iterator[tuple[str, FrameType]]:
    """Yield the module's name and the frame of each caller, the nearest first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield str(frame.f_globals.get("__name__")), frame
        frame = frame.f_back


def _self_of(frame: FrameType) -> Any:
    return frame.f_locals.get("self")
