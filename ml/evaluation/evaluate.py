"""`evaluate`: a model's metrics over a DataFrame."""

from typing import Any

from pyspark.sql import DataFrame

from ndspark.ml.evaluation import running
from ndspark.ml.evaluation.evaluation import Evaluation
from ndspark.ml.evaluation.options import EvaluationOptions
from ndspark.ml.evaluation.plan import EvaluationPlan
from ndspark.ml.graph.model.binding import Inputs
from ndspark.ml.graph.model.loading import ModelSource
from ndspark.ml.metrics.metric import Metrics
from ndspark.spark_ext.convert import check_frame


def evaluate(
    df: DataFrame,
    model: ModelSource,
    *,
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
) -> dict[str, Any]:
    """Return each metric by name, with "rows", and the rows "skipped" for a null input or label.

    A metric is a name such as "accuracy", "map" or "perplexity", a `Metric` with settings, a loss
    (its name, a NumPy function or an ONNX graph), or an output of the model to average. A mapping
    names them. By default it is that of an exported model's task, and else accuracy.

    `output` is the one to compare with the labels, if there are several. `inputs`, `pre`, `prefix`,
    `errors`, `batch_size` and `provider` are as in `predict`. `by` adds "slices": the same figures
    for each value of that column, the worst first. In a notebook the result shows as a page.

    With a `corpus`, each row is a query, and an embedder searches the corpus's `corpus_input` for
    it. `label` lists the relevant documents by their `corpus_key`, or maps those to grades.
    `prefix` is then for the queries, and `corpus_prefix` for the documents. With a `query_key`, a
    reranker's scores rank the rows that share that column's value, and `label` is each row's grade.
    The metrics of both are "ndcg@10", the default, "mrr@10" and "recall@100", at any depth.
    """
    check_frame(df)
    options = EvaluationOptions.from_arguments(locals())
    plan = EvaluationPlan([model], df.schema, options)
    return Evaluation(running.run_evaluation(plan, df))
