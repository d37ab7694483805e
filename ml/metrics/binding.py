"""Bind a metric to a model: choose the outputs that it reads, and how it reads them."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from ndspark.ml.metrics import catalog, reader_setup, settings
from ndspark.ml.metrics.bound_metric import BoundMetric
from ndspark.ml.metrics.catalog import MetricCategory
from ndspark.ml.metrics.kinds import (
    classification,
    detection,
    means,
    ranking,
    regression,
    similarity,
)
from ndspark.ml.metrics.kinds.box_agreement import BoxAgreement
from ndspark.ml.metrics.kinds.confusion import ConfusionMatrix
from ndspark.ml.metrics.kinds.entities import EntityF1
from ndspark.ml.metrics.kinds.entity_agreement import EntityAgreement
from ndspark.ml.metrics.kinds.loss import LossOperands, MeanLoss
from ndspark.ml.metrics.kinds.value_agreement import ValueAgreement
from ndspark.ml.metrics.metric import Metric
from ndspark.ml.metrics.model_info import ModelInfo
from ndspark.ml.metrics.reading.box_matching import BoxMatcher
from ndspark.ml.metrics.reading.class_mapping import ClassMapping
from ndspark.ml.metrics.reading.classes import ClassReader
from ndspark.ml.metrics.reading.label_names import LabelNames
from ndspark.ml.metrics.search.query_mean import SearchAgreement
from ndspark.ml.metrics.search.relevance import RelevanceMetric
from ndspark.spark_ext.errors import UserError, unknown

_DEFAULT_CALIBRATION_BINS = 15

# The classification metrics that have no parameter, either in their name or as a setting.
_PLAIN_CLASSIFICATION: dict[str, Callable[[ClassReader], BoundMetric]] = {
    "accuracy": classification.Accuracy,
    "pixel_accuracy": classification.Accuracy,
    "miou": lambda reader: classification.ClassAverage(reader, "iou", "macro"),
    "dice": lambda reader: classification.ClassAverage(reader, "f1", "macro"),
    "auc": ranking.RocAuc,
    "average_precision": ranking.AveragePrecision,
    "confusion": ConfusionMatrix,
    "entity_f1": EntityF1,
}
_REGRESSION: dict[str, Callable[[str], BoundMetric]] = {
    "spearman": regression.Spearman,
    "pearson": regression.Pearson,
    "r2": regression.R2,
}


def bind_metric(
    metric: Metric,
    model: ModelInfo,
    *,
    output: str | None = None,
    excluded_outputs: Collection[str] = (),
    label_column: str = "label",
    label_names: LabelNames | None = None,
    label_example: Any = None,
    baseline: ModelInfo | None = None,
) -> BoundMetric:
    """Check a metric's settings, and bind it to a model.

    The metric reads the output that its own settings name, or else `output`, or else the only one
    that fits and is not among `excluded_outputs`. `label_names` are those that the table stores
    for its class numbers. `label_example` is one row's label, with which a loss is traced at once.
    `baseline` is the model that a similarity metric compares this one with.
    """
    if baseline is None:
        catalog.check_works_on_one_model(metric, model)
    _check_settings(metric, model)
    category = catalog.category_of(metric, model)
    label_names = label_names or {}

    if category is MetricCategory.MODEL_OUTPUT:
        averaged = model.choose_output(metric.name, needs_scores=True)
        return means.OutputMean(averaged, model.may_follow_tokens(averaged))
    if category is MetricCategory.RELEVANCE:
        return RelevanceMetric(metric.name)
    if catalog.reads_boxes(metric, model):
        return _bind_to_boxes(metric, model, output, label_names, baseline)

    requested = metric.settings.get("output", output)
    is_classification = category is MetricCategory.CLASSIFICATION
    needs_scores = not is_classification or catalog.needs_class_scores(metric.name)
    output = model.choose_output(requested, needs_scores=needs_scores, excluded=excluded_outputs)
    if is_classification:
        return _bind_classification(metric, model, output, label_names)
    if category is MetricCategory.REGRESSION:
        return _REGRESSION[metric.name](output)
    if category is MetricCategory.PERPLEXITY:
        return means.Perplexity(output, model.token_input(), model.gives_probabilities(output))
    if category is MetricCategory.SIMILARITY:
        assert baseline is not None
        baseline_output = baseline.choose_output(requested, needs_scores=True)
        return _bind_similarity(metric.name, model, output, baseline, baseline_output)

    loss = _bind_loss(metric, model, output, label_column, label_names)
    if label_example is not None:
        loss.build_graph(np.asarray(label_example))
    return loss


def _check_settings(metric: Metric, model: ModelInfo) -> None:
    known = catalog.setting_names(metric, model)
    is_loss = catalog.category_of(metric, model) is MetricCategory.LOSS
    for key, value in metric.settings.items():
        if key not in known:
            raise unknown(f"setting of {metric.name}", key, known)
        # A loss's own keyword may have the name of one of our settings, and another meaning.
        if not is_loss or key in settings.CLASS_MAPPING_SETTINGS:
            settings.check_setting(key, value)


def _bind_to_boxes(
    metric: Metric,
    model: ModelInfo,
    output: str | None,
    label_names: LabelNames,
    baseline: ModelInfo | None,
) -> BoundMetric:
    box_settings = {"boxes": output, **metric.settings} if output else metric.settings
    box_reader, annotation_reader = reader_setup.box_readers(model, box_settings, label_names)
    if metric.name == "agreement":
        assert baseline is not None
        baseline_reader, _ = reader_setup.box_readers(baseline, box_settings, {})
        return BoxAgreement(box_reader, baseline_reader, annotation_reader.mapping)
    name, _, size = metric.name.partition("_")
    matcher = BoxMatcher(box_reader, annotation_reader)
    return detection.MeanAveragePrecision(matcher, name, size or "all")


def _bind_classification(
    metric: Metric, model: ModelInfo, output: str, label_names: LabelNames
) -> BoundMetric:
    per_position = metric.name in catalog.PER_POSITION_NAMES
    reader = reader_setup.class_reader(model, output, metric.settings, label_names, per_position)
    if match := catalog.TOP_K_NAME.fullmatch(metric.name):
        return classification.TopKAccuracy(reader, int(match["k"]))
    if match := catalog.AVERAGED_NAME.fullmatch(metric.name):
        average = match["average"] or metric.settings.get("average")
        return classification.ClassAverage(reader, match["score"], average)
    if metric.name == "ece":
        bins = metric.settings.get("bins", _DEFAULT_CALIBRATION_BINS)
        return classification.CalibrationError(reader, bins)
    return _PLAIN_CLASSIFICATION[metric.name](reader)


def _bind_similarity(
    name: str, model: ModelInfo, output: str, baseline: ModelInfo, baseline_output: str
) -> BoundMetric:
    classes = model.classes(output)
    baseline_classes = baseline.classes(baseline_output)
    both_named = ClassMapping(classes).has_names and ClassMapping(baseline_classes).has_names
    if both_named and classes != baseline_classes:
        raise UserError("the two models name their classes differently. Give a label.")
    task = baseline.task_for(baseline_output, labelled=False)
    if name == "agreement" and baseline.is_searched(baseline_output):
        return SearchAgreement(own_rows=True)
    if name == "agreement" and baseline.embeds_each_position(baseline_output):
        raise UserError(
            "an embedder's agreement is that of a search, which needs one vector for each row, but "
            f"{baseline_output!r} is {baseline.output(baseline_output).port}. Use cosine."
        )
    # An embedder that is not searched gives a score for each pair of texts.
    if name == "agreement" and (task.agrees_on_values or task.agrees_by_search):
        return ValueAgreement(output, baseline_output)
    names = classes or baseline_classes
    if name == "agreement" and names and task.default_metric(names) == "entity_f1":
        return EntityAgreement(output, baseline_output, names)
    return similarity.Similarity(
        name,
        task,
        similarity.VectorReader(output, model.lists_top_classes(output)),
        similarity.VectorReader(baseline_output, baseline.lists_top_classes(baseline_output)),
        names,
    )


def _bind_loss(
    metric: Metric, model: ModelInfo, output: str, label_column: str, label_names: LabelNames
) -> MeanLoss:
    mapping = reader_setup.class_mapping(model, output, metric.settings, label_names)
    operands = LossOperands(
        model.output(output),
        model.scale(output),
        model.may_follow_tokens(output),
        label_column,
        mapping,
        reader_setup.absent_labels(label_names),
        reader_setup.reduces_labels(model, mapping),
    )
    keywords = {
        key: value
        for key, value in metric.settings.items()
        if key not in ("output", *settings.CLASS_MAPPING_SETTINGS)
    }
    is_over_classes = metric.name.replace("-", "_") in ("cross_entropy", "kl")
    if is_over_classes and _scores_each_token(model, output):
        keywords.setdefault("axis", -1)
    return MeanLoss(metric.name, metric.source, operands, keywords)


def _scores_each_token(model: ModelInfo, output: str) -> bool:
    """Say whether a row's output is `(tokens, classes)`, by its shape or by the model's task."""
    shape = model.row_shape(output)
    if len(shape) != 2:
        return False
    only_first_is_free = not isinstance(shape[0], int) and isinstance(shape[1], int)
    return only_first_is_free or model.task_for(output, labelled=True).labels_each_position
