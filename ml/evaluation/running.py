"""Run an evaluation's Spark jobs, from the driver. The package's docstring lists the steps."""

from contextlib import ExitStack
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import types as T

from ndspark.ml import wording
from ndspark.ml.evaluation import label_scan, measuring, slices
from ndspark.ml.evaluation.label_scan import DistinctLabels
from ndspark.ml.evaluation.labels import declared_names
from ndspark.ml.evaluation.partial_result import PartialResult
from ndspark.ml.evaluation.partition import PartitionEvaluator, kept_rows
from ndspark.ml.evaluation.plan import BoundMetrics, EvaluationPlan
from ndspark.ml.evaluation.reducing import reduce_records
from ndspark.ml.evaluation.results import EvaluationResults
from ndspark.ml.evaluation.roles import BASELINE, naming_the_model
from ndspark.ml.evaluation.scoring_setup import prepare_scoring
from ndspark.ml.evaluation.search.running import CorpusRows, SearchRun
from ndspark.ml.graph.model.describe import count_parameters
from ndspark.ml.metrics.accumulator import ALL_ROWS
from ndspark.ml.metrics.catalog import MetricCategory
from ndspark.ml.metrics.kinds.entity_agreement import EntityAgreement
from ndspark.ml.metrics.reading.class_mapping import ClassMapping
from ndspark.ml.metrics.reading.numerals import stated_numbers
from ndspark.ml.scoring.peeking import first_row
from ndspark.ml.tasks.inference import task_from_labels
from ndspark.spark_ext.errors import UserError, explain_spark_errors


@explain_spark_errors()
def run_evaluation(
    plan: EvaluationPlan,
    df: DataFrame,
    *,
    unfiltered: DataFrame | None = None,
    repartitioned: DataFrame | None = None,
    table: str | None = None,
    corpus: CorpusRows | None = None,
) -> EvaluationResults:
    """Evaluate the plan's models on the rows of `df`.

    A job may also give the `unfiltered` table, to learn all its classes from, and the same rows
    `repartitioned` for scoring. The cheap queries then run on `df`, which needs no shuffle.
    `table` is what the reports call the rows. A job gives its `corpus` here, since its plan was
    made before Spark started.
    """
    by = plan.options.by
    slice_values = {} if by is None else slices.find_slices(df, by)
    metrics = _bind_to_labels(plan, df, unfiltered)

    search = None
    if plan.search is not None:
        search = SearchRun(plan, df, corpus or _given_corpus(plan), list(slice_values))

    carried = search.carried() if search else None
    columns, chunk_scorer = prepare_scoring(plan, df, metrics, list(slice_values), carried)
    interval_metrics = plan.interval_metrics(metrics)
    evaluator = PartitionEvaluator(
        chunk_scorer,
        metrics,
        interval_metrics,
        example_metric=None if search else _example_metric(metrics),
        keeper=search.keeper(chunk_scorer) if search else None,
    )
    records = evaluator.run((df if repartitioned is None else repartitioned).select(*columns))
    search_facts = None
    with ExitStack() as cached:
        if interval_metrics or search:  # The records are read twice, and the models must run once.
            records = measuring.cache(records, cached)
        totals = reduce_records(records, metrics)
        _check_some_rows(totals)
        measured = measuring.measure(records, totals, metrics, interval_metrics, len(slice_values))
        if search:
            of_queries, search_facts = search.measure(kept_rows(records), cached)
            measured = measured.joined(of_queries)

    names = dict.fromkeys([*plan.metric_names, *measured.metrics])
    return EvaluationResults(
        metrics={name: measured.metrics[name] for name in names},
        estimates=measured.estimates,
        totals=measured.totals,
        by=by,
        slice_values=list(slice_values.values()),
        count_names=_count_names(plan),
        models=_describe_models(plan),
        data=table or wording.data_name(df),
        label=plan.label or plan.options.label,
        prefix=plan.query_prefix(BASELINE),
        search=search_facts,
    )


def _given_corpus(plan: EvaluationPlan) -> CorpusRows | None:
    corpus = plan.options.search.corpus
    return None if corpus is None else CorpusRows(corpus, corpus, wording.data_name(corpus))


def _check_some_rows(totals: PartialResult) -> None:
    if totals.counts["rows", ALL_ROWS]:
        return
    if totals.error_message:
        raise UserError(f"no row could be scored. One failed so: {totals.error_message}")
    raise UserError(label_scan.NO_ROWS_MESSAGE)


def _bind_to_labels(
    plan: EvaluationPlan, df: DataFrame, unfiltered: DataFrame | None
) -> BoundMetrics:
    """Bind the metrics to the labels that the table has, and refuse any that a model lacks."""
    categories = plan.categories()
    # Similarity metrics read no labels, but the labels may be all that shows the models' task.
    if plan.label is not None and (width := plan.unexplained_score_count()):
        task = task_from_labels(label_scan.first_list_labels(df, plan.label), width)
        if task is not None:
            plan.assume_task(task)
    if plan.label is None or not any(category.needs_label for category in categories):
        return plan.bound_metrics
    labels = _scan_labels(plan, plan.label, df, unfiltered)
    example = (
        label_scan.example_label(df, plan.label) if MetricCategory.LOSS in categories else None
    )
    metrics = plan.bind_metrics(labels.stored, example)
    try:
        for name in plan.metrics:
            for index, metric in enumerate(metrics[name]):
                with naming_the_model(index, len(plan.models)):
                    metric.check_labels(labels.values)
    except UserError:
        # If the inputs do not fit either, it is the wrong model or table, so say that instead.
        _check_first_row_fits(plan, df)
        raise
    return metrics


def _scan_labels(
    plan: EvaluationPlan, label: str, df: DataFrame, unfiltered: DataFrame | None
) -> DistinctLabels:
    """Return the distinct labels, or none if they are values and not classes."""
    if not _labels_may_be_classes(plan, label, df):
        return DistinctLabels()
    labels = label_scan.distinct_labels(df, label)
    if unfiltered is None or not labels.stored:
        return labels
    model_has_names = any(ClassMapping(model.card.classes).has_names for model in plan.model_infos)
    user_gave_names = any("classes" in metric.settings for metric in plan.metrics.values())
    if (model_has_names or user_gave_names) and stated_numbers(labels.stored) is None:
        return labels
    # With no names to match, only all the table's classes together can show how the model numbers
    # them, and a filter may hide some.
    return DistinctLabels(labels.values, label_scan.stored_names(unfiltered, label))


def _labels_may_be_classes(plan: EvaluationPlan, label: str, df: DataFrame) -> bool:
    categories = plan.categories()
    if categories & {MetricCategory.CLASSIFICATION, MetricCategory.DETECTION}:
        return True
    if isinstance(df.schema[label].dataType, T.StringType):
        return True
    has_cross_entropy = any("cross" in metric.name for metric in plan.metrics.values())
    has_names = "category" in df.columns or bool(declared_names(df.schema[label]))
    return MetricCategory.LOSS in categories and (has_cross_entropy or has_names)


def _check_first_row_fits(plan: EvaluationPlan, df: DataFrame) -> None:
    """Raise the error, if there is one, that feeding the first row to each model gives."""
    for feeder in plan.feeders:
        if feeder.pictures:
            continue
        if row := first_row(df, feeder.columns.values()):
            feeder.batches({name: [cell] for name, cell in row.items()})


def _example_metric(metrics: BoundMetrics) -> str:
    """Return the metric that chooses and captions the rows of the page.

    Divergence ranks changed rows more finely than agreement does, but cannot name their entities.
    """
    first = next(iter(metrics))
    names_entities = isinstance(metrics[first][BASELINE], EntityAgreement)
    return "divergence" if "divergence" in metrics and not names_entities else first


def _count_names(plan: EvaluationPlan) -> list[str]:
    """Return the counts of rows that the result has: those that could be other than 0."""
    names = ["rows", "skipped"]
    if plan.options.scoring.skips_bad_rows:
        names.append("errors")
    if any(feeder.routing.text for feeder in plan.feeders):
        names.append("cut")
    return names


def _describe_models(plan: EvaluationPlan) -> list[dict[str, Any]]:
    return [
        {
            "model": name,
            "sha256": model.sha256,
            "bytes": sum(path.stat().st_size for path in model.files),
            "parameters": count_parameters(model.outline),
        }
        for name, model in zip(plan.model_names, plan.models, strict=True)
    ]
