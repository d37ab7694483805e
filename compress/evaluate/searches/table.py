"""Judge an embedder by searching all the rows that were sampled, with the held-out ones as queries.

Neighbours lie closer together among more rows, and are easier to lose. So `max_drop` searches as
much of the table as it has, to get the figure that `compare` gives for the whole table.
"""

from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from ndspark.compress.data.rows import Chunk, Sample
from ndspark.compress.evaluate.searches.embedding import embed_with_queries
from ndspark.compress.evaluate.searches.held_out import OwnRowsSearch, SearchRows
from ndspark.compress.evaluate.searches.outcome import SearchValues
from ndspark.compress.execution.runner import TaskRunner
from ndspark.ml.graph.model.linked import LinkedModel


@dataclass(frozen=True)
class TableSearch:
    """The reference's vectors of all the rows. It stays on the driver, where the searches run."""

    search: OwnRowsSearch
    chunks: tuple[Chunk, ...]  # The held-out rows come first.
    reference: SearchRows
    is_whole_table: bool
    # A model that is confirmed on other queries need not embed the rows again.
    _judged: WeakKeyDictionary[LinkedModel, SearchValues] = field(default_factory=WeakKeyDictionary)

    @property
    def searched(self) -> int:
        return len(self.reference["documents"])

    def judge(
        self, model: LinkedModel, rows: Sample, places: slice, runner: TaskRunner
    ) -> SearchValues:
        """Search with a model, for the held-out `rows` that have these `places`."""
        if model not in self._judged:
            with runner.broadcast_scope():
                own = embed_with_queries(runner.broadcast(model), self.search, self.chunks, runner)
            self._judged[model] = self.search.judge(self.reference, own)
        values = self._judged[model]
        assert values.overlap is not None and values.mixed_agreement is not None
        return replace(
            values,
            agreement=values.agreement[places],
            is_partial=not self.is_whole_table,
            overlap=values.overlap[places],
            mixed_agreement=values.mixed_agreement[places],
        )
