"""Run batches through a session, and their rows one by one where a batch cannot be trusted."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnxruntime as ort

from ndspark.ml.feeding.batch import Batch
from ndspark.ml.feeding.batching import no_batch_axis
from ndspark.ml.feeding.gathering import Result, split
from ndspark.ml.feeding.independence import Arithmetic, Comparison
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.running.axes import Output
from ndspark.spark_ext.errors import UserError

_CHECKED_ROWS = 4  # of the first batch. Later checks take one.
_ACCEPTED_NOISE = 0.1  # with a batch size that the user chose. The check allows three times this.


@dataclass
class Runner:
    """Runs one model for one task, and checks on the way that each row's outputs are its own."""

    ports: Sequence[binding.Port]
    outputs: Mapping[str, Output]  # those wanted
    arithmetic: Arithmetic
    batch_size: int | None = None
    subject: str = "the model"
    alone: bool = False  # rows leak into each other, so each has a run of its own
    _seen: int = 0  # batches of unlike rows
    _seen_alike: bool = False
    _seen_padding: bool = False

    def __post_init__(self) -> None:
        if not self.arithmetic.shares_scales or self.size == 1:
            return
        cause = f"{self.subject} is dynamically quantised, with one scale for a whole batch"
        if self.batch_size is None:
            self.alone = True
            _warn(f"{cause}, so each row runs alone. Give a batch size to accept the noise.")
        else:
            self.arithmetic = replace(self.arithmetic, noise=_ACCEPTED_NOISE)
            _warn(
                f"{cause}, so with this batch size a row's outputs depend a little on the others."
            )

    def allow_rounding(self) -> None:
        self.arithmetic = replace(self.arithmetic, rounds=True)

    @property
    def size(self) -> int | None:
        """The batch size to ask for."""
        lone = self.alone or any(output.alone for output in self.outputs.values())
        return 1 if lone or binding.fixed_batch(self.ports) == 1 else self.batch_size

    def run(
        self, session: ort.InferenceSession, batches: list[Batch]
    ) -> tuple[list[Batch], list[Result]]:
        """Return the batches as they were run, and the outputs of each."""
        names = list(self.outputs)

        def run(feeds: Mapping[str, np.ndarray]) -> Result:
            return dict(zip(names, binding.run(session, feeds, names), strict=True))

        fixed = max(batch.fixed for batch in batches)
        if fixed > 1 and any(output.alone for output in self.outputs.values()):
            raise no_batch_axis(fixed)
        results: list[Result] = []
        for batch in () if self.alone else batches:
            try:
                result = run(batch.feeds)
                if len(batch.rows) > 1:
                    self._check(Comparison(run, self.outputs, batch, result))
            except UserError:  # many exports name a batch axis and yet take only one row
                if fixed > 1 or len(batch.rows) == 1:
                    raise
                break
            if self.alone:
                break
            results.append(result)
        if len(results) == len(batches):
            return batches, results
        singles = [batch.only(row) for batch in batches for row in range(len(batch.rows))]
        return singles, [run(single.feeds) for single in singles]

    def _check(self, comparison: Comparison) -> None:
        for name, output in self.outputs.items():
            split(comparison.batch, output, comparison.result[name])  # refuses another first axis
        rows = self._rows_to_check(comparison.batch)
        if rows and not comparison.is_own(rows, self.arithmetic):
            self.alone = True
            _warn(
                f"{self.subject} gives a row other outputs in a batch than alone, so each row "
                "runs alone. Its first axis may not count rows, or it may not mask padding."
            )

    def _rows_to_check(self, batch: Batch) -> list[int]:
        """Choose rows of the 1st, 2nd, 4th, 8th ... batch, and the first row that was padded."""
        last = len(batch.rows) - 1
        rows: set[int] = set()
        if batch.padded and not self._seen_padding:
            self._seen_padding = True
            rows.add(0)  # the shortest
        if all(np.all(v[0] == v[last]) and np.all(v == v[:1]) for v in batch.feeds.values()):
            # Equal rows hide most leaks, so they do not count.
            rows.update(() if self._seen_alike else [last])
            self._seen_alike = True
            return sorted(rows)
        self._seen += 1
        if self._seen == 1:
            rows.update(np.linspace(0, last, _CHECKED_ROWS).round().astype(int).tolist())
        elif self._seen.bit_count() == 1:
            rows.add(last)
        return sorted(rows)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
