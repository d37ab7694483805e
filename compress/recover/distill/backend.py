"""Where lessons are made and learnt. This one is for arrays, and `execution` has Spark's."""

import functools
import hashlib
import itertools
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple, Protocol

from ndspark.compress.data import sampling
from ndspark.compress.data.sources import Row, RowSource
from ndspark.compress.execution.runner import Runner, timed
from ndspark.ml.feeding.feeder import Feeder


class TrainingRows(NamedTuple):
    """Up to `most` rows, in the order of the sample, less those at its `held_out` places."""

    most: int
    held_out: range
    seed: int
    hashed: bool


class TrainingBackend(Protocol):
    def check(self, folder: str) -> None:
        """Refuse, before the long work, what would keep a training from running."""

    def choose(self, feeder: Feeder, wanted: Any) -> tuple[int, str]:
        """Settle on the rows, and return their count and a fingerprint."""

    def deal(self, task: Callable[..., None], tasks: int) -> list[float]:
        """Run `task(index, cells)` on so many random parts of the rows. Return their seconds."""

    def ranks(self, most: int) -> int:
        """Return how many processes can train together. With 0, this one trains."""

    def launch(self, job: Callable[[], None], ranks: int) -> None: ...


class LocalBackend:
    def __init__(self, source: RowSource) -> None:
        self._source, self._rows = source, list[Row]()

    def check(self, folder: str) -> None:
        """This process has what it needs."""

    def choose(self, feeder: Feeder, wanted: TrainingRows) -> tuple[int, str]:
        inputs, held = list(feeder.columns.values()), wanted.held_out
        limit, digest = wanted.most + len(held), hashlib.sha256()
        _, rows = self._source.sample(inputs, feeder.label, limit, wanted.seed, feeder.pictures)
        free = ({n: row[n] for n in inputs} for at, row in enumerate(rows) if at not in held)
        self._rows = list(itertools.islice(free, wanted.most))
        for cell in (cell for row in self._rows if wanted.hashed for cell in row.values()):
            digest.update(hashlib.sha256(sampling.content(cell)).digest())
        return len(self._rows), digest.hexdigest()

    def deal(self, task: Callable[..., None], tasks: int) -> list[float]:
        def run(index: int) -> None:
            task(index, sampling.as_cells(self._rows[index::tasks]))

        with closing(Runner()) as runner:
            found = runner.all([functools.partial(timed, run, index) for index in range(tasks)])
        return [seconds for _, seconds in found]

    def ranks(self, most: int) -> int:
        return 0

    def launch(self, job: Callable[[], None], ranks: int) -> None:
        job()
