"""What distillation needs of the place where it runs: this process, or a Spark cluster."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from ndspark.ml.feeding.feeder import Feeder

# A task is given the index of a part of the rows, and that part's cells by column.
PartTask = Callable[[int, Mapping[str, Any]], None]


class TrainingRowsRequest(NamedTuple):
    """Which rows to train on: the first in the sample's random order that are not held out."""

    limit: int
    held_out: range  # the places of the held-out rows in that order
    seed: int
    needs_fingerprint: bool  # A cache that outlasts the job must recognise the rows.


class TrainingRows(NamedTuple):
    """The rows that a backend selected. They stay where they are, and tasks go to them."""

    distinct_rows: int
    fingerprint: str
    # This splits the rows at random into so many parts, and runs the task on each. It returns the
    # seconds that each task took.
    run_on_parts: Callable[[PartTask, int], list[float]]


class TrainingBackend(Protocol):
    """Selects the rows to train on, and starts the processes that train."""

    def check(self, folder: str) -> None:
        """Refuse, before the long work, what would keep a training in `folder` from running."""

    def select_rows(self, feeder: Feeder, request: TrainingRowsRequest) -> TrainingRows:
        """Select the rows to train on, with the columns that the feeder reads."""

    def available_processes(self, limit: int) -> int:
        """Return how many processes can train together. With 0, the caller trains by itself."""

    def launch(self, job: Callable[[], None], processes: int) -> None:
        """Run the job in so many processes, as the ranks of one `torch.distributed` group."""
