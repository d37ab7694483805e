"""Everything between a table's cells and a model's outputs, as one object to send to executors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnxruntime as ort

from ndspark.ml.feeding.batch import Batch, RowFacts
from ndspark.ml.feeding.batching import Batcher
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.feeding.independence import RoundingBehaviour
from ndspark.ml.feeding.running import BatchRunner
from ndspark.ml.feeding.whole_texts import WHOLE_TEXT, WHOLE_TEXT_OUTPUT
from ndspark.ml.graph.running.axes import Output
from ndspark.ml.graph.running.rows import Rows
from ndspark.spark_ext.errors import unknown


@dataclass
class RowPlan:
    """A feeder, the outputs that were chosen, and a runner for them. It can be pickled.

    It learns from the rows that it runs, for example that they must run one by one. `state` and
    `restore` carry that from the copy that did a dry run on an executor back to the driver's.
    """

    feeder: Feeder
    outputs: Sequence[Output]
    runner: BatchRunner
    stacked: bool = True  # It is false if a dry run showed that the model has no batch axis.

    @classmethod
    def of(
        cls,
        feeder: Feeder,
        outputs: Sequence[str],
        rounding: RoundingBehaviour,
        batch_size: int | None,
    ) -> "RowPlan":
        """Plan to compute these `outputs`, which must be among the feeder's `results`.

        If the feeder `can_read_whole_texts`, they may also include `WHOLE_TEXT`.
        """
        offered = dict(feeder.results)
        if WHOLE_TEXT in outputs and feeder.can_read_whole_texts:
            feeder.read_whole_texts()
            offered[WHOLE_TEXT] = WHOLE_TEXT_OUTPUT
        for name in outputs:
            if name not in offered:
                raise unknown("model output", name, feeder.results)
        runner = BatchRunner(
            feeder.ports, feeder.outputs_needed_for(outputs), rounding, feeder.retrial, batch_size
        )
        return cls(feeder, [offered[name] for name in outputs], runner)

    def use_accelerator(self) -> None:
        """Adapt to an execution provider other than the CPU."""
        self.runner.allow_rounding()  # An accelerator chooses its precision by a batch's shape.
        if self.runner.batch_size:
            self.feeder.allow_padding()  # Texts of one length would seldom fill such a batch.

    def run(
        self, session: ort.InferenceSession, cells: Mapping[str, Rows]
    ) -> tuple[dict[str, Rows], list[Batch]]:
        """Return each output for every row, and the batches that were run.

        There must be at least one row, and no cell may be null.
        """
        batches = self.feeder.batches(cells, self.runner.effective_batch_size)
        batches, results = self.runner.run(session, batches)
        return self.feeder.gather(batches, results), batches

    def facts(self, batches: Sequence[Batch]) -> list[RowFacts]:
        """Return each row's facts, in the order of the rows."""
        if self.feeder.card:
            return self.feeder.facts(batches)
        # With no card nothing is preprocessed, and sorting empty facts would slow a tiny model.
        return [RowFacts()] * sum(len(batch.rows) for batch in batches)

    def state(self) -> dict[str, Any]:
        """Return what the rows so far have shown about the model, ready for JSON."""
        graphs = [
            {
                "row_by_row": runner.row_by_row,
                "rows_stay_apart": runner.rows_stay_apart,
                "unbatched_inputs": sorted(batcher.unbatched_inputs),
            }
            for runner, batcher in self._graphs()
        ]
        return {"stacked": self.stacked, "graphs": graphs}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Take on the `state` of another copy of this plan."""
        self.stacked = state["stacked"]
        for (runner, batcher), graph in zip(self._graphs(), state["graphs"], strict=True):
            runner.row_by_row = graph["row_by_row"]
            runner.rows_stay_apart = graph["rows_stay_apart"]
            batcher.unbatched_inputs = set(graph["unbatched_inputs"])

    def _graphs(self) -> list[tuple[BatchRunner, Batcher]]:
        """Return the runner and the batcher of the model, and those of its `pre` graph if any."""
        graphs = [(self.runner, self.feeder.batcher)]
        if self.feeder.pre:
            graphs.append((self.feeder.pre.runner, self.feeder.pre.batcher))
        return graphs
