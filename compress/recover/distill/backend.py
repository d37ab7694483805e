"""Where lessons are made and learnt. This one is for arrays, and `execution` has Spark's."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from contextlib import closing

from ndspark.compress.data import sampling
from ndspark.compress.data.sources import Row, RowSource
from ndspark.compress.execution.runner import TaskRunner, timed
from ndspark.compress.execution.training import PartTask, TrainingRows, TrainingRowsRequest
from ndspark.ml.feeding.feeder import Feeder


class LocalBackend:
    def __init__(self, source: RowSource) -> None:
        self._source = source

    def check(self, folder: str) -> None:
        """This process has what it needs."""

    def select_rows(self, feeder: Feeder, request: TrainingRowsRequest) -> TrainingRows:
        inputs, held = list(feeder.columns.values()), request.held_out
        limit, digest = request.limit + len(held), hashlib.sha256()
        _, rows = self._source.sample(inputs, feeder.label, limit, request.seed, feeder.pictures)
        free = ({n: row[n] for n in inputs} for at, row in enumerate(rows) if at not in held)
        selected = list(itertools.islice(free, request.limit))
        for cell in (c for row in selected if request.needs_fingerprint for c in row.values()):
            digest.update(hashlib.sha256(sampling.cell_bytes(cell)).digest())
        run_on_parts = functools.partial(_run_on_parts, selected)
        return TrainingRows(len(selected), digest.hexdigest(), run_on_parts)

    def available_processes(self, limit: int) -> int:
        return 0

    def launch(self, job: Callable[[], None], processes: int) -> None:
        job()


def _run_on_parts(rows: Sequence[Row], task: PartTask, parts: int) -> list[float]:
    def run(index: int) -> None:
        task(index, sampling.as_cells(rows[index::parts]))

    with closing(TaskRunner()) as runner:
        found = runner.run_all([functools.partial(timed, run, index) for index in range(parts)])
    return [seconds for _, seconds in found]
