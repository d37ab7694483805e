"""The rows that no fitting sees, and how a model is measured on them or on others."""

from dataclasses import dataclass, field, replace

from ndspark.compress.data.rows import Sample
from ndspark.compress.data.sampling import TrainingSample
from ndspark.compress.evaluate.check import QualityCheck
from ndspark.compress.evaluate.measuring import measure_quality
from ndspark.compress.evaluate.quality import Quality
from ndspark.compress.evaluate.searches.corpus import CorpusSearch
from ndspark.compress.evaluate.searches.held_out import RankedRows
from ndspark.compress.evaluate.searches.outcome import with_search
from ndspark.compress.evaluate.searches.table import TableSearch
from ndspark.compress.execution.runner import TaskRunner
from ndspark.ml.graph.model.linked import LinkedModel
from ndspark.ml.metrics.bound_metric import BoundMetric
from ndspark.ml.metrics.search.query_mean import SearchAgreement
from ndspark.ml.metrics.search.relevance import RelevanceMetric

_ROWS_BESIDE_A_SEARCH = 256  # So many are enough for a cosine, and to notice a collapse.


@dataclass(frozen=True)
class EvaluationSet:
    """The held-out rows, and what is measured on them. With a corpus they are queries."""

    check: QualityCheck
    held_out: Sample = field(default_factory=Sample)  # These choose among the models.
    confirming: Sample = field(default_factory=Sample)  # These confirm a choice, for `max_drop`.
    chunk_rows: int = 1  # in each chunk of those two
    wide_search: CorpusSearch | TableSearch | None = None  # of more than the held-out rows
    fitted_queries: int = 0  # With a corpus, so many other queries are fitted on.
    training: TrainingSample = field(default_factory=TrainingSample)  # It leaves these rows out.

    @property
    def relevance_metric(self) -> RelevanceMetric | None:
        if isinstance(self.wide_search, CorpusSearch):
            return self.wide_search.metric
        return self.check.search.metric if isinstance(self.check.search, RankedRows) else None

    @property
    def unseen_change(self) -> float:
        """How far the drop's interval takes a row or query that the sample missed to differ."""
        check = self.check
        if check.evaluator is not None or self.relevance_metric is not None:
            return BoundMetric.unseen_change
        return check.similarities.get("agreement", SearchAgreement()).unseen_change

    def measure(self, model: LinkedModel, runner: TaskRunner, *, confirming: bool) -> Quality:
        """Compare a model with the reference, on the rows that confirm or on those that choose."""
        rows, name = (self.confirming, "confirming") if confirming else (self.held_out, "held")
        if self.wide_search is None or not rows.count:
            return measure_quality(self.check, model, rows, name, runner)
        # The search runs the model on these rows too, and only its drop is confirmed.
        few = Sample() if confirming else rows.first(_ROWS_BESIDE_A_SEARCH, self.chunk_rows)
        quality = measure_quality(replace(self.check, search=None), model, few, name, runner)
        start = self.held_out.count if confirming else 0
        values = self.wide_search.judge(model, rows, slice(start, start + rows.count), runner)
        return with_search(quality, values, is_random=self.check.is_random)

    def measure_on_fitted(
        self, model: LinkedModel, rows: Sample, rows_name: str, runner: TaskRunner
    ) -> Quality:
        """Do so on some of the rows to fit on. One name must always stand for the same rows."""
        check = self.check
        if isinstance(check.search, RankedRows):  # Those rows do not make up whole queries.
            check = replace(check, search=None)
        return measure_quality(check, model, rows, rows_name, runner)
