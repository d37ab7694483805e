"""What every task that measures is given."""

from dataclasses import dataclass, field

from ndspark.compress.analysis.score import ScoredTensor
from ndspark.compress.data.rows import RowCounts, Sample
from ndspark.compress.execution.runner import Broadcast
from ndspark.compress.graph.network import Network


@dataclass(frozen=True)
class Workspace:
    network: Broadcast[Network]
    rows: Sample = field(default_factory=Sample)  # to fit on
    terms: tuple[ScoredTensor, ...] = ()
    sizes: RowCounts = field(default_factory=RowCounts)
    seed: int = 0
