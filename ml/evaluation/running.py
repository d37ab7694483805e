"""Run an evaluation's Spark jobs, from the driver. The package's docstring lists the steps."""

from collections.abc import Sequence
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import types as T

from ndspark.ml import wording
from ndspark.ml.evaluation import label_scan, slices
from ndspark.ml.evaluation.chunk_scoring import ChunkScorer
from ndspark.ml.evaluation.influence_sums import Estimates, sum_influences
from ndspark.ml.evaluation.label_scan import DistinctLabels
from ndspark.ml.evaluation.labels import LabelDecoder, declared_names, select_label
from ndspark.ml.evaluation.partial_result import PartialResult
from ndspark.ml.evaluation.partition import PartitionEvaluator
from ndspark.ml.evaluation.plan import BASELINE, BoundMetrics, EvaluationPlan, naming_the_model
from ndspark.ml.evaluation.records import RECORD_SCHEMA
from ndspark.ml.evaluation.reducing import reduce_records
from ndspark.ml.evaluation.results import EvaluationResults
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.feeding.reading import main_output
from ndspark.ml.graph.model.describe import count_parameters
from ndspark.ml.metrics.accumulator import ALL_ROWS
from ndspark.ml.metrics.bound_metric import BoundMetric
from ndspark.ml.metrics.catalog import MetricCategory
from ndspark.ml.metrics.kinds.entity_agreement import EntityAgreement
from ndspark.ml.metrics.reading.class_mapping import ClassMapping
from ndspark.ml.metrics.reading.numerals import stated_numbers
from ndspark.ml.scoring.columns import feed
from ndspark.ml.scoring.peeking import first_row
from ndspark.ml.scoring.scorer import Scorer
from ndspark.ml.tasks.entities import WHOLE_TEXT
from ndspark.ml.tasks.inference import task_from_labels
from ndspark.spark_ext import convert
from ndspark.spark_ext.errors import UserError, explain_spark_errors
from ndspark.spark_ext.spark import traceless


@explain_spark_errors()
def run_evaluation(
    plan: EvaluationPlan,
    df: DataFrame,
    *,
    unfiltered: DataFrame | None = None,
    repartitioned: DataFrame | None = None,
    table: str | None = None,
) -> EvaluationResults:
    """Evaluate the plan's models on the rows of `df`.

    A job may also give the `unfiltered` table, to learn all its classes from, and the same rows
    `repartitioned` for scoring. The cheap queries then run on `df`, which needs no shuffle.
    `table` is what the reports call the rows.
    """
    by = plan.options.by
    slice_values = {} if by is None else slices.find_slices(df, by)
    metrics = _bind_to_labels(plan, df, unfiltered)

    interval_metrics = [name for name, by_model in metrics.items() if by_model[BASELINE].gates]
    if len(plan.models) == 1:
        # One model gets intervals only for its slices, and only of the metric that orders them.
        interval_metrics = interval_metrics[:1] if slice_values else []

    columns, chunk_scorer = _prepare_scoring(plan, df, metrics, list(slice_values))
    evaluator = PartitionEvaluator(
        chunk_scorer, metrics, interval_metrics, _example_metric(metrics)
    )
    rows = df if repartitioned is None else repartitioned
    records = rows.select(*columns).mapInArrow(evaluator.__call__, RECORD_SCHEMA)
    try:
        if interval_metrics:  # The records are read twice, and the models must run only once.
            records = traceless.persist(records)
        totals = reduce_records(records, metrics)
        estimates = _estimate(totals, metrics, len(slice_values))
        _check_estimates(estimates, metrics)
        if interval_metrics:
            with_intervals = {name: estimates[name] for name in interval_metrics}
            totals.influence_sums = sum_influences(records, metrics, with_intervals)
    finally:
        if interval_metrics:
            records.unpersist()

    totals.accumulators.clear()  # The estimates have all that is still needed of these.
    return EvaluationResults(
        metrics=metrics,
        estimates=estimates,
        totals=totals,
        by=by,
        slice_values=list(slice_values.values()),
        count_names=_count_names(plan),
        models=_describe_models(plan),
        data=table or wording.data_name(df),
        label=plan.label,
        prefix=plan.options.scoring.prefix,
    )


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


def _prepare_scoring(
    plan: EvaluationPlan, df: DataFrame, metrics: BoundMetrics, slice_keys: Sequence[str | None]
) -> tuple[list[Column], ChunkScorer]:
    """Send the models to the executors. Return the columns to select, and what scores them."""
    scorers = []
    cuts_texts = False
    for index, feeder in enumerate(plan.feeders):
        own_metrics = [by_model[index] for by_model in metrics.values()]
        in_windows = [_reads_windows(metric, feeder, df) for metric in own_metrics]
        cuts_texts |= not all(in_windows)
        # Each scorer computes just the outputs that its model's metrics read.
        outputs = [name for metric in own_metrics for name in metric.outputs]
        if any(in_windows):
            outputs.append(WHOLE_TEXT)
        scorers.append(_make_scorer(plan, index, df, outputs))
    columns, input_types = feed(df, [name for scorer in scorers for name in scorer.columns])
    extras = _extra_columns(plan, df)
    label_type = None
    if plan.label is not None:
        extras["label"], label_type = select_label(df, plan.label)
    decoder = LabelDecoder(
        label_type,
        images_hold_classes=MetricCategory.CLASSIFICATION in plan.categories(),
        skips_bad_rows=plan.options.scoring.skips_bad_rows,
    )
    columns += [column.alias(name) for name, column in extras.items()]
    return columns, ChunkScorer(scorers, input_types, list(extras), decoder, slice_keys, cuts_texts)


def _reads_windows(metric: BoundMetric, feeder: Feeder, df: DataFrame) -> bool:
    """Say whether a metric looks at all of a long text, which the model then reads in windows."""
    if not (metric.reads_whole_texts and feeder.can_read_whole_texts):
        return False
    if main_output(feeder.task, feeder.outputs) not in metric.outputs:
        return False
    data_type = df.schema[feeder.columns[feeder.routing.text_inputs[0]]].dataType
    if isinstance(data_type, T.ArrayType):
        return isinstance(data_type.elementType, T.StringType)
    # Beside a text that is not a list of words, the labels are those of the tokens that fit.
    return isinstance(data_type, T.StringType) and not metric.needs_label


def _make_scorer(plan: EvaluationPlan, index: int, df: DataFrame, outputs: Sequence[str]) -> Scorer:
    model, options = plan.models[index], plan.options.scoring
    row_plan = model.make_plan(plan.feeders[index], dict.fromkeys(outputs), options)
    return model.make_scorer(df, row_plan, options, as_stored=True)


def _extra_columns(plan: EvaluationPlan, df: DataFrame) -> dict[str, Column]:
    """Return the columns, apart from the label, that `ChunkScorer` takes after the inputs."""
    types = {field.name: field.dataType for field in df.schema}
    extras = {}
    if plan.options.by is not None:
        extras["slice"] = slices.key_column(plan.options.by)
    for name in ("id", "image_id", "path"):
        if isinstance(types.get(name), T.StringType | T.IntegralType):
            extras["name"] = convert.column(name)
            break
    may_read_boxes = plan.categories() & {MetricCategory.DETECTION, MetricCategory.SIMILARITY}
    if may_read_boxes:
        integers = {name for name, type_ in types.items() if isinstance(type_, T.IntegralType)}
        if "image_id" in integers:
            extras["order"] = convert.column("image_id")
        if {"height", "width"} <= integers:
            extras["height"] = convert.column("height")
            extras["width"] = convert.column("width")
    return extras


def _estimate(totals: PartialResult, metrics: BoundMetrics, slice_count: int) -> Estimates:
    """Compute each metric from its sums, for each model and group."""
    if not totals.counts["rows", ALL_ROWS]:
        if totals.error_message:
            raise UserError(f"no row could be scored. One failed so: {totals.error_message}")
        raise UserError(label_scan.NO_ROWS_MESSAGE)
    groups = [ALL_ROWS, *range(slice_count)]
    return {
        name: [
            {group: totals.accumulator(name, index).estimate(metric, group) for group in groups}
            for index, metric in enumerate(by_model)
        ]
        for name, by_model in metrics.items()
    }


def _example_metric(metrics: BoundMetrics) -> str:
    """Return the metric that chooses and captions the rows of the page.

    Divergence ranks changed rows more finely than agreement does, but cannot name their entities.
    """
    first = next(iter(metrics))
    names_entities = isinstance(metrics[first][BASELINE], EntityAgreement)
    return "divergence" if "divergence" in metrics and not names_entities else first


def _check_estimates(estimates: Estimates, metrics: BoundMetrics) -> None:
    """Refuse a metric that has no value for the first model, or that has misread the labels."""
    for name, by_model in metrics.items():
        reason = by_model[BASELINE].undefined
        if reason and not estimates[name][BASELINE][ALL_ROWS].weight:
            raise UserError(reason)
        for index, metric in enumerate(by_model):
            with naming_the_model(index, len(by_model)):
                metric.check_totals(estimates[name][index][ALL_ROWS].totals)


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
