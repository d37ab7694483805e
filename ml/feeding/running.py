"""Run batches through a session, and fall back to one row at a time if rows affect each other."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnxruntime as ort

from ndspark.ml.feeding.batch import Batch
from ndspark.ml.feeding.batching import no_batch_axis_error
from ndspark.ml.feeding.gathering import RunResult, as_copies_of, split_rows
from ndspark.ml.feeding.independence import IndependenceCheck, RoundingBehaviour, RunFunction
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.running.axes import Output, Retrial
from ndspark.spark_ext.errors import UserError

_ROWS_IN_FIRST_CHECK = 4  # Each later check takes one row.


@dataclass
class BatchRunner:
    """Runs one graph's batches in one process, and checks that the rows are independent."""

    ports: Sequence[binding.Port]
    outputs: Mapping[str, Output]  # Only these outputs are computed.
    rounding: RoundingBehaviour
    retrial: Retrial | None
    batch_size: int | None = None  # This is the user's choice. See `effective_batch_size`.
    description: str = "the model"  # Warnings call the graph this.
    row_by_row: bool = False  # It is set once rows are known to affect each other.
    rows_stay_apart: bool = False  # It is set once the graph has shown that they do not.

    _varied_batches: int = 0  # How many batches so far had rows that differ.
    _checked_equal_rows: bool = False
    _checked_padding: bool = False
    _passed_first_check: bool = False  # Until then, each thread that runs a batch makes that check.

    def allow_rounding(self) -> None:
        """Tolerate as much difference between batch sizes as in a quantised model."""
        self.rounding = replace(self.rounding, rounds=True)

    @property
    def effective_batch_size(self) -> int | None:
        """The size to make batches in: 1 where rows must run alone, and else the user's choice."""
        if self.row_by_row or self._has_unbatched_output or binding.fixed_batch(self.ports) == 1:
            return 1
        return self.batch_size

    @property
    def _has_unbatched_output(self) -> bool:
        return any(output.alone for output in self.outputs.values())

    def run(
        self, session: ort.InferenceSession, batches: list[Batch]
    ) -> tuple[list[Batch], list[RunResult]]:
        """Return the batches that were really run, which may be single rows, and their outputs."""
        names = list(self.outputs)

        def run_once(feeds: Mapping[str, np.ndarray]) -> RunResult:
            return dict(zip(names, binding.run(session, feeds, names), strict=True))

        fixed_size = max(batch.fixed_size for batch in batches)
        if fixed_size > 1 and self._has_unbatched_output:
            raise no_batch_axis_error(fixed_size)
        shared = next((batch for batch in batches if len(batch.rows) > 1), None)
        if shared and not (self.row_by_row or self.rows_stay_apart):
            self._check_graph(shared)
        if not self.row_by_row:
            results = self._try_batches(run_once, batches, fixed_size)
            if results is not None:
                return batches, results
        singles = [batch.only(row) for batch in batches for row in range(len(batch.rows))]
        runs = (run_once(single.feeds) for single in singles)
        if fixed_size == 1:
            return singles, list(runs)
        # Each row has filled a batch, and the outputs of all those copies would fill the memory.
        return singles, [
            {name: as_copies_of(self.outputs[name], value, 0) for name, value in result.items()}
            for result in runs
        ]

    def _check_graph(self, batch: Batch) -> None:
        """Let rows share a batch such as this one only if the graph shows that they stay apart."""
        cause = next((output.mixed_by for output in self.outputs.values() if output.mixed_by), None)
        shapes = {name: tensor.shape for name, tensor in batch.feeds.items()}
        if not cause or (self.retrial and self.retrial.keeps_rows_apart(shapes, self.outputs)):
            self.rows_stay_apart = True
        else:
            self._run_rows_alone(f"may let rows affect each other at its {cause}")

    def _try_batches(
        self, run_once: RunFunction, batches: list[Batch], fixed_size: int
    ) -> list[RunResult] | None:
        """Return the outputs of each batch, or None if the rows must be run one by one instead."""
        results = []
        for batch in batches:
            try:
                result = run_once(batch.feeds)
                if len(batch.rows) > 1:
                    self._check_independence(run_once, batch, result)
            except UserError:
                if fixed_size > 1 or len(batch.rows) == 1:
                    raise
                return None  # Many exports declare a free batch axis, and yet take only one row.
            if self.row_by_row:
                return None
            results.append(result)
        return results

    def _check_independence(self, run_once: RunFunction, batch: Batch, result: RunResult) -> None:
        """Set `row_by_row`, with a warning, if some rows of a batch give other outputs alone."""
        for name, output in self.outputs.items():
            split_rows(batch, output, result[name])  # It raises unless the first axis counts rows.
        rows = self._choose_rows_to_check(batch)
        check = IndependenceCheck(run_once, self.outputs, batch, result)
        if rows and not check.are_independent(rows, self.rounding):
            self._run_rows_alone("gives a row other outputs in a batch than alone")
        elif rows and not _all_rows_equal(batch):
            self._passed_first_check = True

    def _run_rows_alone(self, reason: str) -> None:
        self.row_by_row = True
        message = f"{self.description} {reason}, so each row runs alone, which is slower."
        warnings.warn(message, stacklevel=1)

    def _choose_rows_to_check(self, batch: Batch) -> list[int]:
        """Choose rows of the 1st, 2nd, 4th, 8th ... batch, and the first row that was padded."""
        last = len(batch.rows) - 1
        rows: set[int] = set()
        if batch.trimmable_inputs and not self._checked_padding:
            self._checked_padding = True
            rows.add(0)  # Rows are sorted by length, so this one has the most padding.
        if _all_rows_equal(batch):
            # Equal rows hide most leaks. So check one such batch, and do not count any of them.
            if not self._checked_equal_rows:
                self._checked_equal_rows = True
                rows.add(last)
            return sorted(rows)
        self._varied_batches += 1
        if not self._passed_first_check:
            rows.update(np.linspace(0, last, _ROWS_IN_FIRST_CHECK).round().astype(int).tolist())
        elif self._varied_batches.bit_count() == 1:  # It is a power of two.
            rows.add(last)
        return sorted(rows)


def _all_rows_equal(batch: Batch) -> bool:
    last = len(batch.rows) - 1
    # Comparing two rows first is much cheaper, and nearly always settles it.
    return all(
        np.all(tensor[0] == tensor[last]) and np.all(tensor == tensor[:1])
        for tensor in map(batch.rows_first, batch.feeds)
    )
