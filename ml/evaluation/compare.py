"""`compare`: what a candidate model loses against a baseline, and whether that is too much."""

from pyspark.sql import DataFrame

from ndspark.ml.evaluation import running
from ndspark.ml.evaluation.comparison import Comparison
from ndspark.ml.evaluation.gate import gating_metrics
from ndspark.ml.evaluation.options import EvaluationOptions
from ndspark.ml.evaluation.plan import EvaluationPlan
from ndspark.ml.graph.model.binding import Inputs
from ndspark.ml.graph.model.loading import ModelSource
from ndspark.ml.metrics.metric import Metrics
from ndspark.spark_ext.convert import check_frame


def compare(
    df: DataFrame,
    baseline: ModelSource,
    candidate: ModelSource,
    *,
    max_drop: float | None = None,
    label: str | None = None,
    inputs: Inputs = None,
    metrics: Metrics | None = None,
    output: str | None = None,
    batch_size: int | None = None,
    provider: str | None = None,
    pre: ModelSource | None = None,
    prefix: str | None = None,
    errors: str = "raise",
    by: str | None = None,
    corpus: DataFrame | None = None,
    corpus_key: str | None = None,
    corpus_input: str | None = None,
    corpus_prefix: str | None = None,
    query_key: str | None = None,
) -> Comparison:
    """Run both models in one pass, and return each metric's drop with a paired 95% interval.

    With no label, the metrics are the candidate's "agreement" with the baseline, their "cosine"
    and their "divergence". Embedders agree on what a search finds: in the `corpus`, or else among a
    sample of the table's own rows. With a `query_key`, rerankers agree on each query's order.

    `max_drop`, in points, makes it a gate: `passed` is true if each interval's upper end is within
    it, and no slice's lower end is beyond it. The other arguments are those of `evaluate`, and
    apply to both models.
    """
    check_frame(df)
    options = EvaluationOptions.from_arguments(locals())
    plan = EvaluationPlan([baseline, candidate], df.schema, options)
    gating = gating_metrics(plan, max_drop)
    results = running.run_evaluation(plan, df)
    return Comparison(results, gating, max_drop)
