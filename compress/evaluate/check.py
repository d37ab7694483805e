"""What is measured of each model, as the `sample` stage settles it."""

from collections.abc import Sequence
from dataclasses import dataclass

from ndspark.compress.evaluate.answers import ClassScores
from ndspark.compress.evaluate.judged_output import JudgedOutput
from ndspark.compress.evaluate.measures.base import Measure
from ndspark.compress.evaluate.searches.held_out import SampleSearch
from ndspark.compress.execution.broadcast import Broadcast
from ndspark.ml.graph.model.binding import Port
from ndspark.ml.graph.model.linked import LinkedModel
from ndspark.ml.metrics.bound_metric import BoundMetric
from ndspark.ml.metrics.kinds.similarity import Similarity, VectorReader
from ndspark.ml.metrics.kinds.value_agreement import ValueAgreement
from ndspark.ml.metrics.local_evaluator import LocalEvaluator


@dataclass(frozen=True)
class QualityCheck:
    """What is measured of each model. It is small, and travels with the tasks."""

    reference: Broadcast[LinkedModel] | None  # It is not sent if there are no rows.
    output: JudgedOutput | None = None
    evaluator: LocalEvaluator | None = None  # It measures the user's metric, or the task's.
    evaluator_gives_rmse: bool = False  # The labels are values and no metric was named.
    stable_outputs: Sequence[Port] = ()  # the float outputs that can be compared entry by entry
    spill_prefix: str | None = None  # With this, the reference's outputs are kept for reuse.
    measures: Sequence[Measure] = ()  # These estimate the loss of every output, without labels.
    row_agreement: BoundMetric | None = None  # of a tagger's entities, or of a pair's score
    search: SampleSearch | None = None  # how the rows are searched or ranked among themselves
    class_scores: Sequence[ClassScores] = ()  # With these, each row's answers are kept too.

    @property
    def output_names(self) -> list[str]:
        names = [self.output.name] if self.output else []
        names += self.evaluator.outputs if self.evaluator else []
        names += [port.name for port in self.stable_outputs]
        names += [name for measure in self.measures for name in measure.outputs]
        return list(dict.fromkeys(names))

    @property
    def measures_a_drop(self) -> bool:
        """Whether the figures say how many points a model loses, which `max_drop` needs."""
        if self.evaluator is not None:
            return not self.evaluator_gives_rmse
        return self.search is not None or "agreement" in self.similarities

    @property
    def drop_metric(self) -> BoundMetric:
        """The metric that a classifier's drop is in."""
        return self.evaluator.bound_metric if self.evaluator else self.similarities["agreement"]

    @property
    def is_random(self) -> bool:
        """Whether the judged output differs between two runs of the reference."""
        name = self.output.name if self.output else None
        return any(measure.noise for measure in self.measures if measure.output == name)

    @property
    def similarities(self) -> dict[str, BoundMetric]:
        """The metrics of `compare` that hold the judged output against the reference's."""
        if self.row_agreement is not None:
            return {"agreement": self.row_agreement}
        output = self.output
        if output is None or self.search is not None:
            return {}
        if output.agrees_on_values:
            return {"agreement": ValueAgreement(output.name, output.name)}
        if not output.has_agreement:
            return {}
        reader = VectorReader(output.name, output.best_first)
        names = ["agreement", "divergence"] if output.holds_scores else ["agreement"]
        return {name: Similarity(name, output.task, reader, reader, None) for name in names}
