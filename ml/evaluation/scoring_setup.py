"""Send the models to the executors, and choose the columns that go there with each row."""

from collections.abc import Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import types as T

from ndspark.ml.evaluation import slices
from ndspark.ml.evaluation.chunk_scoring import ChunkScorer
from ndspark.ml.evaluation.labels import LabelDecoder, select_label
from ndspark.ml.evaluation.plan import BoundMetrics, EvaluationPlan
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.feeding.reading import main_output
from ndspark.ml.metrics.bound_metric import BoundMetric
from ndspark.ml.metrics.catalog import MetricCategory
from ndspark.ml.scoring.columns import feed
from ndspark.ml.scoring.scorer import Scorer
from ndspark.ml.tasks.entities import WHOLE_TEXT
from ndspark.spark_ext import convert


def prepare_scoring(
    plan: EvaluationPlan,
    df: DataFrame,
    metrics: BoundMetrics,
    slice_keys: Sequence[str | None],
    carried: Column | None,
) -> tuple[list[Column], ChunkScorer]:
    """Return the table's columns to select, and what scores them. A search has a `carried` one."""
    scorers = []
    cuts_texts = plan.search is not None
    for index, feeder in enumerate(plan.feeders):
        own_metrics = [by_model[index] for by_model in metrics.values()]
        in_windows = [_reads_windows(metric, feeder, df) for metric in own_metrics]
        cuts_texts |= not all(in_windows)
        # Each scorer computes just the outputs that its model's metrics read.
        outputs = [name for metric in own_metrics for name in metric.outputs]
        if any(in_windows):
            outputs.append(WHOLE_TEXT)
        if plan.search is not None:
            outputs.append(plan.search.outputs[index])
        scorers.append(_make_scorer(plan, index, feeder, df, outputs))
    columns, input_types = feed(df, [name for scorer in scorers for name in scorer.columns])
    extras = _extra_columns(plan, df)
    if carried is not None:
        extras["carried"] = carried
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


def prepare_corpus(
    plan: EvaluationPlan, corpus: DataFrame, carried: Column
) -> tuple[list[Column], ChunkScorer]:
    """Return the corpus's columns to select, and what embeds them."""
    assert plan.search is not None
    scorers = [
        _make_scorer(plan, index, feeder, corpus, [plan.search.outputs[index]])
        for index, feeder in enumerate(plan.search.corpus_feeders)
    ]
    columns, input_types = feed(corpus, [name for scorer in scorers for name in scorer.columns])
    no_labels = LabelDecoder(None, images_hold_classes=False, skips_bad_rows=False)
    chunk_scorer = ChunkScorer(scorers, input_types, ["carried"], no_labels, [], cuts_texts=True)
    return [*columns, carried.alias("carried")], chunk_scorer


def name_column(df: DataFrame) -> str | None:
    """Return the column that names a row on the page, if there is one."""
    types = {field.name: field.dataType for field in df.schema}
    names = ("id", "image_id", "query_id", "path")
    fits = (name for name in names if isinstance(types.get(name), T.StringType | T.IntegralType))
    return next(fits, None)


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


def _make_scorer(
    plan: EvaluationPlan, index: int, feeder: Feeder, df: DataFrame, outputs: Sequence[str]
) -> Scorer:
    model, options = plan.models[index], plan.options.scoring
    row_plan = model.make_plan(feeder, dict.fromkeys(outputs), options)
    return model.make_scorer(df, row_plan, options, as_stored=True)


def _extra_columns(plan: EvaluationPlan, df: DataFrame) -> dict[str, Column]:
    """Return the columns, apart from the label, that `ChunkScorer` takes after the inputs."""
    types = {field.name: field.dataType for field in df.schema}
    extras = {}
    if plan.options.by is not None:
        extras["slice"] = slices.key_column(plan.options.by)
    if name := name_column(df):
        extras["name"] = convert.column(name)
    may_read_boxes = plan.categories() & {MetricCategory.DETECTION, MetricCategory.SIMILARITY}
    if may_read_boxes:
        integers = {name for name, type_ in types.items() if isinstance(type_, T.IntegralType)}
        if "image_id" in integers:
            extras["order"] = convert.column("image_id")
        if {"height", "width"} <= integers:
            extras["height"] = convert.column("height")
            extras["width"] = convert.column("width")
    return extras
