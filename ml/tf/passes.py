"""Which epoch each pass over a `tf.data.Dataset` reads, and its state after so many steps.

tf.data reads ahead, so the loader cannot see how much of a pass has been used. The user says that.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ndspark.ml.data.loader import TableLoader
from ndspark.ml.data.options import whole_number
from ndspark.ml.data.sampling.state_format import PassPosition, SavedState
from ndspark.spark_ext.errors import UserError


class PassSchedule:
    """Either whole epochs, one after another, or a single pass over the rest of a saved epoch.

    It is never both, since Keras would cut every later epoch to the length of the first.
    """

    def __init__(
        self, loader: TableLoader, batch_size: int | None, epoch: int, state: SavedState | None
    ) -> None:
        self._loader = loader
        self._tracker = loader.new_tracker()
        self._rows_per_step = batch_size or 1
        shard = loader.shard(batch_size)
        resumed = None
        # A state of an epoch before `epoch` is checked, but otherwise ignored.
        if state is not None and self._tracker.load_state(state, shard) >= epoch:
            resumed = self._tracker.resume_position(shard)
        self.is_resumed = resumed is not None
        self._start = resumed or PassPosition(epoch, shard)
        self._epochs: Iterator[int]
        if self.is_resumed:
            self._epochs = itertools.repeat(self._start.epoch)
        else:
            self._epochs = itertools.count(self._start.epoch)
        self._is_exhausted = False
        self.positions = self._start.share(loader.rows)[self._start.rows_done :]  # of each pass
        self.steps = len(self.positions[:: self._rows_per_step])

    def begin_pass(self) -> int:
        """Return the epoch of a new pass."""
        if self._is_exhausted:
            raise UserError(
                f"this dataset was the rest of epoch {self._start.epoch}, which it has given. "
                f"Go on with from_table(..., epoch={self._start.epoch + 1})."
            )
        return next(self._epochs)

    def mark_exhausted(self) -> None:
        """Refuse any further pass, since a resumed one has given its last element."""
        self._is_exhausted = True

    def batches(self, epoch: int, first_row: int, batch_size: int) -> Iterator[dict[str, Any]]:
        positions = self.positions[first_row:]
        return self._loader.batches(epoch, positions, batch_size, self._start.remaining)

    def state_dict(self, steps: int) -> dict[str, Any]:
        """Return the state after so many elements, counted through all passes."""
        steps = whole_number("steps", steps)
        if self.is_resumed and steps > self.steps:
            raise UserError(f"steps is {steps}, but this dataset has {self.steps}.")
        # A pass's last step gives the end of its epoch, and not the start of the next.
        earlier_passes = 0 if self.is_resumed else max(steps - 1, 0) // max(self.steps, 1)
        steps_in_pass = steps - earlier_passes * self.steps
        rows = min(steps_in_pass * self._rows_per_step, len(self.positions))
        position = replace(
            self._start,
            epoch=self._start.epoch + earlier_passes,
            rows_done=self._start.rows_done + rows,
        )
        return self._tracker.state_at(position)
