"""All that is settled about a distillation before the teacher has run on any row."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ndspark.compress.analysis.cache import MeasurementCache
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.data.rows import Sample
from ndspark.compress.execution.runner import Progress, TaskRunner
from ndspark.compress.execution.training import TrainingBackend
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.graph.probing import Shape
from ndspark.compress.recover.distill.torch_check import check_trainable, find_obstacle
from ndspark.compress.recover.distill.trainable import trainable_constants
from ndspark.ml.feeding.feeder import Feeder


class TrainingSource(NamedTuple):
    """A table to draw training rows from."""

    backend: TrainingBackend
    feeder: Feeder
    held_out: range  # the places, in the sample's random order, of the rows to leave out


@dataclass(frozen=True)
class TrainingSetup:
    """The teacher, the rows, and where the training runs."""

    network: Network  # The teacher. It is the working model, which equals the user's.
    workspace: Workspace
    sources: Sequence[TrainingSource]  # the data, or a corpus and then its queries
    row: Tensors  # a typical row of inputs
    shapes: Mapping[str, Shape]  # of the teacher's tensors, on that row
    macs: int  # of the teacher, on that row
    held_out: Sample
    fixed_constants: Collection[str]  # those of the layers that must stay as they are
    rows: int  # how many to train on, counting a row again each time that it is used
    cache: MeasurementCache  # It always has a folder, for the teacher's outputs and checkpoints.
    is_resumable: bool  # The folder outlasts the job, so the rows are hashed to recognise them.
    runner: TaskRunner
    progress: Progress

    @property
    def backend(self) -> TrainingBackend:
        """Where the training runs."""
        return self.sources[0].backend

    @property
    def scored(self) -> list[str]:
        """The tensors in which a student must match the teacher."""
        return [term.tensor for term in self.workspace.scored_tensors]

    def trainable(self, network: Network) -> list[str]:
        """Name the constants of a student that training may change."""
        return trainable_constants(network, self.fixed_constants, self.scored)

    def check(self, network: Network) -> None:
        """Refuse a network that cannot be trained."""
        check_trainable(network, self.trainable(network), self.scored, self.row)

    def obstacle(self, network: Network) -> str | None:
        """Return the reason why a network cannot be trained, or None if it can."""
        return find_obstacle(network, self.trainable(network), self.scored, self.row)
