"""The network and the rows that every measuring or fitting task works on."""

from dataclasses import dataclass, field

from ndspark.compress.analysis.score import ScoredTensor
from ndspark.compress.data.crops import with_crops
from ndspark.compress.data.rows import RowCounts, Sample
from ndspark.compress.data.spans import with_spans
from ndspark.compress.execution.broadcast import Broadcast
from ndspark.compress.graph.network import Network


@dataclass(frozen=True)
class Workspace:
    """A small value that travels with each task. The large things in it are broadcast once."""

    network: Broadcast[Network]  # the working model, before any change
    rows: Sample = field(default_factory=Sample)  # the rows to fit on
    scored_tensors: tuple[ScoredTensor, ...] = ()  # Their losses add up to the score.
    row_counts: RowCounts = field(default_factory=RowCounts)
    seed: int = 0
    crops: int = 0  # `rows_and_spans` has so many cropped copies of each picture.

    @property
    def has_rows(self) -> bool:
        return self.rows.count > 0

    @property
    def is_for_search(self) -> bool:
        """Whether the score is that of an embedding, which must keep its near neighbours."""
        return any(scored.loss.over_vectors for scored in self.scored_tensors)

    @property
    def rows_and_spans(self) -> Sample:
        """The rows to fit on, to which a search adds short spans that stand for its queries."""
        rows = with_spans(self.rows) if self.is_for_search else self.rows
        return with_crops(rows, self.crops) if self.crops else rows

    @property
    def scored_names(self) -> list[str]:
        return [scored.tensor for scored in self.scored_tensors]
