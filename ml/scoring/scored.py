"""The result of scoring one chunk of rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ndspark.ml.feeding.batch import RowFacts
from ndspark.ml.graph.running.rows import Rows


@dataclass(frozen=True)
class ScoredChunk:
    """A chunk's inputs and outputs. `outputs`, `cells` and `facts` hold only its valid rows."""

    valid: np.ndarray  # It has a flag for each row, which is false if the row has a null or failed.
    outputs: Mapping[str, Rows]
    cells: Mapping[str, Rows]  # These are the decoded input columns.
    facts: list[RowFacts]
    errors: Mapping[int, str]  # It gives the reason for each failed row, by its index in the chunk.
    prepared: int = 0  # This is how many bytes the model was fed.

    @classmethod
    def empty(
        cls, count: int, outputs: Iterable[str], columns: Iterable[str], error: str | None = None
    ) -> "ScoredChunk":
        """Return the result for `count` rows that all have a null, or all failed with `error`."""
        return cls(
            valid=np.zeros(count, bool),
            outputs={name: [] for name in outputs},
            cells={name: [] for name in columns},
            facts=[],
            errors={} if error is None else dict.fromkeys(range(count), error),
        )

    def followed_by(self, other: "ScoredChunk") -> "ScoredChunk":
        """Return one result for this chunk's rows and then the other's."""
        offset = len(self.valid)
        other_errors = {offset + row: reason for row, reason in other.errors.items()}
        return ScoredChunk(
            valid=np.concatenate([self.valid, other.valid]),
            outputs={n: _concatenate(rows, other.outputs[n]) for n, rows in self.outputs.items()},
            cells={n: _concatenate(rows, other.cells[n]) for n, rows in self.cells.items()},
            facts=self.facts + other.facts,
            errors={**self.errors, **other_errors},
            prepared=self.prepared + other.prepared,
        )


def _concatenate(first: Rows, second: Rows) -> Rows:
    """Join two runs of rows, into one array if their shapes and dtypes allow, or else a list."""
    if not len(first):
        return second
    if not len(second):
        return first
    if (
        isinstance(first, np.ndarray)
        and isinstance(second, np.ndarray)
        and first.shape[1:] == second.shape[1:]
        and first.dtype == second.dtype
    ):
        return np.concatenate([first, second])
    return [*first, *second]
