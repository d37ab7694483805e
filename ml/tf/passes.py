"""Which rows each pass over a `tf.data.Dataset` reads, and its state after so many steps.

tf.data reads ahead, so the loader cannot see how much of a pass has been used. The user says that.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ndspark.ml.data.loader import TableLoader
from ndspark.ml.data.options import whole_number
from ndspark.ml.data.sampling import peeks
from ndspark.ml.data.sampling.state_format import PassPosition, SavedState
from ndspark.ml.tf import callers
from ndspark.spark_ext.errors import UserError


class DatasetPass(NamedTuple):
    """One iteration over a dataset."""

    epoch: int
    is_evaluation: bool = False  # Keras's, in one of several processes


class PassSchedule:
    """Either whole epochs, one after another, or a single pass over the rest of a saved epoch.

    It is never both, since Keras would cut every later epoch to the length of the first.

    The number of steps is fixed before anyone can know whether the dataset is for training. So if
    Keras evaluates on it, a row that would be dropped joins a rank's last batch.
    """

    def __init__(
        self, loader: TableLoader, batch_size: int | None, epoch: int, state: SavedState | None
    ) -> None:
        self._loader = loader
        self._tracker = loader.new_tracker()
        self._batch_size = batch_size
        self._rows_per_step = batch_size or 1
        self._is_shared = loader.options.world_size > 1 or callers.is_one_of_several_workers()
        if self._is_shared:
            loader.check_copies()
        shard = loader.shard(batch_size)
        resumed = None
        # A state of an epoch before `epoch` is checked, but otherwise ignored.
        if state is not None and self._tracker.load_state(state, shard) >= epoch:
            resumed = self._tracker.resume_position(shard)
        self.is_resumed = resumed is not None
        self._start = resumed or PassPosition(epoch, shard)
        self._is_exhausted = False
        self._positions = self._start.share(loader.rows)[self._start.rows_done :]  # of each pass
        self.steps = len(self._positions[:: self._rows_per_step])
        self.first_row_that_counts = peeks.first_row_that_counts(len(self._positions), batch_size)
        self._next_epoch = self._latest_epoch = self._start.epoch
        self._counted_epochs: list[int] = []  # those of the passes that were more than a peek
        self._uncounted_passes = 0
        evaluation_shard = loader.shard(batch_size, evaluates=True)
        self._evaluation_positions = evaluation_shard.share(loader.rows)
        self.keeps_more_in_evaluation = not self.is_resumed and (
            evaluation_shard.dropped_rows(loader.rows) < shard.dropped_rows(loader.rows)
        )

    def begin_pass(self) -> DatasetPass:
        if self._is_exhausted:
            raise UserError(
                f"this dataset was the rest of epoch {self._start.epoch}, which it has given. "
                f"Go on with from_table(..., epoch={self._start.epoch + 1})."
            )
        if self.is_resumed:
            return DatasetPass(self._start.epoch)
        self._latest_epoch = self._next_epoch
        if not self._is_shared:  # A peek can do no harm here, so it gets a new order too.
            self._next_epoch += 1
        elif callers.is_keras_evaluating(self._owns):
            self._check_evaluation()
            self._uncounted_passes = 0
            return DatasetPass(self._latest_epoch, is_evaluation=True)
        elif self._loader.options.shuffle and self.steps and not self._counted_epochs:
            peeks.check_peeks_before_an_epoch(self._uncounted_passes)
            self._uncounted_passes += 1
        return DatasetPass(self._latest_epoch)

    def note_progress(self, begun: DatasetPass, row: int) -> None:
        """Note that a pass is giving out this row, by which it may be more than a peek."""
        if row == self.first_row_that_counts and not begun.is_evaluation:
            if begun.epoch not in self._counted_epochs:
                self._counted_epochs.append(begun.epoch)
            self._next_epoch = max(self._next_epoch, begun.epoch + 1)

    def mark_exhausted(self) -> None:
        """Refuse any further pass, since a resumed one has given its last element."""
        self._is_exhausted = True

    def positions(self, begun: DatasetPass) -> tuple[range, range]:
        """Return the positions that a pass cuts into batches, and any that form one more batch."""
        if not (begun.is_evaluation and self.keeps_more_in_evaluation):
            return self._positions, range(0)
        last_start = (self.steps - 1) * self._rows_per_step
        return self._evaluation_positions[:last_start], self._evaluation_positions[last_start:]

    def batches(self, begun: DatasetPass, positions: range, size: int) -> Iterator[dict[str, Any]]:
        return self._loader.batches(begun.epoch, positions, size, self._start.remaining)

    def state_dict(self, steps: int) -> dict[str, Any]:
        """Return the state after so many elements, counted through all passes but peeks."""
        steps = whole_number("steps", steps)
        if self.is_resumed and steps > self.steps:
            raise UserError(f"steps is {steps}, but this dataset has {self.steps}.")
        # A pass's last step gives the end of its epoch, and not the start of the next.
        earlier_passes = 0 if self.is_resumed else max(steps - 1, 0) // max(self.steps, 1)
        steps_in_pass = steps - earlier_passes * self.steps
        rows = min(steps_in_pass * self._rows_per_step, len(self._positions))
        position = replace(
            self._start,
            epoch=self._epoch_of_pass(earlier_passes),
            rows_done=self._start.rows_done + rows,
        )
        return self._tracker.state_at(position)

    def _epoch_of_pass(self, index: int) -> int:
        """Return the epoch of a past or future pass. Keras's own peeks may have used some up."""
        epochs = list(self._counted_epochs)
        if self._latest_epoch not in epochs:
            epochs.append(self._latest_epoch)
        return epochs[index] if index < len(epochs) else epochs[-1] + index + 1 - len(epochs)

    def _owns(self, dataset: Any) -> bool:
        return getattr(dataset, "state_dict", None) == self.state_dict

    def _check_evaluation(self) -> None:
        """Refuse to lose rows, if there is no last batch for them to join."""
        if self.keeps_more_in_evaluation and not (self._batch_size and self.steps):
            raise UserError(
                f"Keras is evaluating or predicting, but {self._loader.options.world_size} ranks "
                f"cannot share {self._loader.rows} rows evenly, and this dataset drops the rest. "
                "Pass remainder='uneven' to from_table."
            )
