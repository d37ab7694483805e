"""The training backend for arrays, which does all its work in this process.

`execution/training.py` describes what a backend does, and `execution/spark_training.py` has the one
for tables.
"""

import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from contextlib import closing

from ndspark.compress.data import sampling
from ndspark.compress.data.sources import Row, RowSource, row_digest
from ndspark.compress.execution.runner import TaskRunner, timed
from ndspark.compress.execution.training import PartTask, TrainingRows, TrainingRowsRequest
from ndspark.ml.feeding.feeder import Feeder


class LocalBackend:
    """A `TrainingBackend` for rows that are in memory. The caller trains by itself."""

    def __init__(self, source: RowSource) -> None:
        self._source = source

    def check(self, folder: str) -> None:
        """There is nothing to check, since no other machine needs torch or the folder."""

    def select_rows(self, feeder: Feeder, request: TrainingRowsRequest) -> TrainingRows:
        """Sample again with the job's seed, which repeats its order, and skip the held-out rows."""
        columns = list(feeder.columns.values())
        limit = request.limit + len(request.held_out)
        _, sampled = self._source.sample(
            columns, feeder.label, limit, request.seed, feeder.pictures
        )
        not_held_out = (row for place, row in enumerate(sampled) if place not in request.held_out)
        rows = [
            {column: row[column] for column in columns}
            for row in itertools.islice(not_held_out, request.limit)
        ]
        fingerprint = _fingerprint(rows if request.needs_fingerprint else [])
        return TrainingRows(len(rows), fingerprint, functools.partial(_run_on_parts, rows))

    def available_processes(self, limit: int) -> int:
        return 0

    def launch(self, job: Callable[[], None], processes: int) -> None:
        job()


def _fingerprint(rows: Sequence[Row]) -> str:
    """Return a hash of all the cells of these rows."""
    digest = hashlib.sha256()
    for row in rows:
        digest.update(row_digest(row, row.keys()))
    return digest.hexdigest()


def _run_on_parts(rows: Sequence[Row], task: PartTask, parts: int) -> list[float]:
    """Split the rows into parts and run the task on each. Return the seconds that each took."""

    def run_part(part: int) -> None:
        task(part, sampling.as_cells(rows[part::parts]))

    with closing(TaskRunner()) as runner:
        results = runner.run_all(
            [functools.partial(timed, run_part, part) for part in range(parts)]
        )
    return [seconds for _, seconds in results]
