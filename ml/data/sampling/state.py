"""Track a loader's position, and resume from saved states, on the same processes or on others."""

from dataclasses import replace
from typing import Any

from ndspark.ml import trainers
from ndspark.ml.data.options import LoaderOptions
from ndspark.ml.data.sampling.shards import EpochShard, unread_positions
from ndspark.ml.data.sampling.state_format import (
    PassPosition,
    SavedState,
    TableIdentity,
    from_state,
    to_state,
)
from ndspark.spark_ext.errors import UserError

_NOT_ONE_PASS = "the states are not of one pass. Save them all at the same step."


class PassTracker:
    """Knows where the current pass is, and where the next will start.

    A loaded state decides the next pass only. Where a method takes `fresh`, that is the position at
    which a pass would start with no loaded state.
    """

    def __init__(self, table: TableIdentity, options: LoaderOptions) -> None:
        self._table = table
        self._options = options
        self._current: PassPosition | None = None
        self._loaded: list[PassPosition] = []  # one for each process whose state was loaded

    @property
    def has_loaded_state(self) -> bool:
        return bool(self._loaded)

    def discard_loaded_state(self) -> None:
        self._loaded = []

    def set_epoch(self, epoch: int) -> None:
        """Forget the current pass, and any loaded state of another epoch."""
        self._current = None
        if self._loaded and self._loaded[0].epoch != epoch:
            self.discard_loaded_state()

    def begin_pass(self, fresh: PassPosition) -> PassPosition:
        position = self.resume_position(fresh.shard) or fresh
        self.discard_loaded_state()
        self.advance(position, 0)
        return position

    def advance(self, position: PassPosition, rows: int) -> None:
        """Count rows as given out.

        Their pass becomes the current one again, since a trainer may call `set_epoch` after it has
        made its iterator. But an evaluation that keeps the remainder never replaces a pass of
        training, which is the one that a checkpoint must resume.
        """
        position.rows_done += rows
        current = self._current
        if position.shard.drops_remainder or current is None or not current.shard.drops_remainder:
            self._current = position

    def state_dict(self, fresh: PassPosition) -> dict[str, Any]:
        """Return the loaded position as a state, or else the current pass's, or else `fresh`."""
        return self.state_at(self.resume_position(fresh.shard) or self._current or fresh)

    def state_at(self, position: PassPosition) -> dict[str, Any]:
        return to_state(position, self._table, self._options)

    def load_state(
        self, saved: SavedState, shard: EpochShard, all_workers: SavedState | None = None
    ) -> int:
        """Check a state, keep it for the next pass, and return its epoch.

        If `saved` is one worker's state, `all_workers` may have the states of all of them. They are
        needed if `shard` cannot simply continue.
        """
        loaded = self._parse(saved)
        if all_workers and not loaded[0].shard.can_continue(shard):
            loaded = self._parse(all_workers)
        self._resume(loaded, shard)  # This refuses now what could not be resumed later.
        self._loaded = loaded
        return loaded[0].epoch

    def resume_position(self, shard: EpochShard) -> PassPosition | None:
        """Return where a shard goes on from the loaded state, or None if none is loaded."""
        return self._resume(self._loaded, shard) if self._loaded else None

    def steps_after_resharding(self, shard: EpochShard, rows_per_step: int) -> int | None:
        """Return a shard's steps if the loaded epoch had to be shared out anew, and else None."""
        if not self._loaded or _continues_unchanged(self._loaded, shard):
            return None
        share = self._resume(self._loaded, shard).share(self._table.rows)
        return len(share[::rows_per_step])

    def _resume(self, loaded: list[PassPosition], shard: EpochShard) -> PassPosition:
        """Continue the saved shard if possible, or else share out anew all that is left."""
        first = loaded[0]
        if _continues_unchanged(loaded, shard):
            return replace(first, shard=replace(shard, rows_per_step=first.shard.rows_per_step))
        if any(
            (other.epoch, other.remaining) != (first.epoch, first.remaining) for other in loaded
        ):
            raise UserError(_NOT_ONE_PASS)
        progress = _progress_of_all_shards(loaded, shard)
        remaining = unread_positions(first.spans(self._table.rows), progress)
        is_whole_epoch = remaining == (range(self._table.rows),)
        return PassPosition(first.epoch, shard, None if is_whole_epoch else remaining)

    def _parse(self, saved: SavedState) -> list[PassPosition]:
        by_rank = saved if isinstance(saved, list | tuple) and saved else [saved]
        return [
            from_state(state, self._table, self._options)
            for rank_state in by_rank
            for state in trainers.dataset_states(rank_state)
        ]


def _continues_unchanged(loaded: list[PassPosition], shard: EpochShard) -> bool:
    return len(loaded) == 1 and shard.can_continue(loaded[0].shard)


def _progress_of_all_shards(
    loaded: list[PassPosition], new_shard: EpochShard
) -> list[tuple[EpochShard, int]]:
    """Return every shard of the saved pass with its rows done, or refuse if any is unknown."""
    first = loaded[0].shard
    by_rank: dict[int, dict[int, PassPosition]] = {}  # and then by worker
    for position in loaded:
        by_worker = by_rank.setdefault(position.shard.rank, {})
        earlier = by_worker.setdefault(position.shard.worker, position)
        if earlier != position or position.shard.world_size != first.world_size:
            raise UserError(_NOT_ONE_PASS)
    for by_worker in by_rank.values():
        _check_all_workers_present(by_worker)
    positions = [position for by_worker in by_rank.values() for position in by_worker.values()]
    if len(by_rank) == first.world_size:
        return [(position.shard, position.rows_done) for position in positions]
    if len(by_rank) == 1 and first.drops_remainder:  # The other ranks were just as far.
        return [
            (replace(position.shard, rank=rank), position.rows_done)
            for rank in range(first.world_size)
            for position in positions
        ]
    raise UserError(
        f"the state has {_describe(first)}, but this loader has {_describe(new_shard)}. That takes "
        f"a list of the states of all {first.world_size} ranks, or with remainder='drop' the state "
        "of one."
    )


def _check_all_workers_present(by_worker: dict[int, PassPosition]) -> None:
    shard = next(iter(by_worker.values())).shard
    expected = {worker: replace(shard, worker=worker) for worker in range(max(shard.workers, 1))}
    if {worker: position.shard for worker, position in by_worker.items()} != expected:
        raise UserError(
            f"the state is of worker {shard.worker} with num_workers={shard.workers}, and lacks "
            "the others. Pass the whole state_dict() of torchdata's StatefulDataLoader."
        )


def _describe(shard: EpochShard) -> str:
    return (
        f"rank={shard.rank}, world_size={shard.world_size}, "
        f"batch_size={shard.batch_size}, num_workers={shard.workers}"
    )
