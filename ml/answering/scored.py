"""Score one chunk of rows, some of which may be null or bad."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime as ort

from ndspark.ml.feeding.batch import RowFacts
from ndspark.ml.feeding.plan import RowPlan
from ndspark.ml.graph.running.rows import Rows
from ndspark.spark_ext.errors import UserError

Decoder = Callable[[Sequence[Any]], tuple[Mapping[str, Rows], np.ndarray | None]]
"""Turns a chunk's columns into cells by the column's name, as `decoding.decode` does for Arrow.

It leaves out the rows that have a null, and also returns a flag for each row that says whether it
was kept, or None if all were.
"""


@dataclass(frozen=True)
class ScoredChunk:
    """A chunk's inputs and outputs. `outputs`, `cells` and `facts` hold only its valid rows."""

    valid: np.ndarray  # It has a flag for each row, which is false if the row has a null or failed.
    outputs: Mapping[str, Rows]
    cells: Mapping[str, Rows]  # These are the decoded input columns.
    facts: list[RowFacts]
    errors: Mapping[int, str]  # It gives the reason for each failed row, by its index in the chunk.
    prepared: int = 0  # This is how many bytes the model was fed.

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


def score_chunk(
    plan: RowPlan,
    session: ort.InferenceSession,
    columns: Sequence[Any],
    decode: Decoder,
    *,
    skips_bad_rows: bool,
) -> ScoredChunk:
    """Score one chunk, which has an Arrow array or another sequence of cells for each column.

    If bad rows are skipped, a chunk that fails is halved until each bad row stands alone.
    """
    count = len(columns[0])
    try:
        return _score_or_raise(plan, session, columns, decode)
    except UserError as error:
        if not skips_bad_rows:
            raise
        if count == 1:
            return _unscored(plan, 1, str(error))
    first_half, second_half = (
        score_chunk(plan, session, [cells[half] for cells in columns], decode, skips_bad_rows=True)
        for half in (slice(count // 2), slice(count // 2, count))
    )
    return first_half.followed_by(second_half)


def _score_or_raise(
    plan: RowPlan, session: ort.InferenceSession, columns: Sequence[Any], decode: Decoder
) -> ScoredChunk:
    count = len(columns[0])
    cells, valid = decode(columns)
    if valid is None:
        valid = np.ones(count, bool)
    if not valid.any():
        return _unscored(plan, count)
    outputs, batches = plan.run(session, cells)
    return ScoredChunk(
        valid=valid,
        outputs={output.port.name: outputs[output.port.name] for output in plan.outputs},
        cells=cells,
        facts=plan.facts(batches),
        errors={},
        prepared=sum(tensor.nbytes for batch in batches for tensor in batch.feeds.values()),
    )


def _unscored(plan: RowPlan, count: int, error: str | None = None) -> ScoredChunk:
    """Return the result for `count` rows that all have a null, or all failed with `error`."""
    return ScoredChunk(
        valid=np.zeros(count, bool),
        outputs={output.port.name: [] for output in plan.outputs},
        cells={name: [] for name in plan.feeder.columns.values()},
        facts=[],
        errors={} if error is None else dict.fromkeys(range(count), error),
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
