"""The names of the metrics, with what each one compares and which settings it has."""

import enum
import re
from collections.abc import Mapping
from typing import Any

from ndspark.ml import losses
from ndspark.ml.metrics import settings
from ndspark.ml.metrics.kinds import detection, similarity
from ndspark.ml.metrics.kinds.loss import is_loss_graph
from ndspark.ml.metrics.metric import Metric
from ndspark.ml.metrics.model_info import ModelInfo
from ndspark.ml.metrics.reading.box_matching import AREA_RANGES
from ndspark.ml.metrics.search.relevance import is_relevance_metric, refuse_misspelt
from ndspark.ml.tasks import Detection
from ndspark.spark_ext.errors import UserError, unknown

TOP_K_NAME = re.compile(r"top[-_]?(?P<k>[1-9]\d*)(?:_accuracy)?")
AVERAGED_NAME = re.compile(r"(?P<score>f1|precision|recall)(?:_(?P<average>macro|micro|weighted))?")
_DETECTION_NAME = re.compile(r"(map|map50|map75)(_small|_medium|_large)?")

PER_POSITION_NAMES = ("pixel_accuracy", "miou", "dice", "entity_f1")  # They take tokens or pixels.
_CLASS_SCORE_NAMES = ("auc", "average_precision", "ece")  # They take scores, and not just a class.
_CLASSIFICATION_NAMES = ("accuracy", "confusion", *_CLASS_SCORE_NAMES, *PER_POSITION_NAMES)
_REGRESSION_NAMES = ("spearman", "pearson", "r2")

# If a model has an output that is named like a metric, the name means that output. But these
# names always mean the metric.
_RESERVED_NAME = re.compile(rf"accuracy|auc|f1(_macro|_micro|_weighted)?|{TOP_K_NAME.pattern}")

# These are what the error for an unknown metric offers.
_SUGGESTED_NAMES = (
    *("top5", "f1", "f1_macro", "f1_micro", "f1_weighted", "precision", "recall", "ece"),
    *("accuracy", "confusion", "auc", "average_precision"),
    *PER_POSITION_NAMES,
    *_REGRESSION_NAMES,
    *detection.IOU_INDICES,
    *("perplexity", "ndcg@10", "mrr@10", "recall@100"),
)


class MetricCategory(enum.Enum):
    """What a metric compares with what."""

    CLASSIFICATION = "classes with their labels"
    REGRESSION = "numbers with their labels"
    DETECTION = "boxes with annotations"
    RELEVANCE = "a search's results with the documents that are relevant"
    LOSS = "an output with its label, by a loss function"
    PERPLEXITY = "each token's logits with the next token"
    SIMILARITY = "a candidate's outputs with the baseline's"
    MODEL_OUTPUT = "nothing, as it is the mean of one of the model's own outputs"

    @property
    def needs_label(self) -> bool:
        return self not in (
            MetricCategory.PERPLEXITY,
            MetricCategory.SIMILARITY,
            MetricCategory.MODEL_OUTPUT,
        )


def category_of(metric: Metric, model: ModelInfo) -> MetricCategory:
    """Return a metric's category, or refuse a name that is neither a metric's nor an output's."""
    name = metric.source
    if not isinstance(name, str) or is_loss_graph(name):
        return MetricCategory.LOSS
    if name in model.outputs and not _RESERVED_NAME.fullmatch(name):
        return MetricCategory.MODEL_OUTPUT
    if name in _CLASSIFICATION_NAMES or AVERAGED_NAME.fullmatch(name) or TOP_K_NAME.fullmatch(name):
        return MetricCategory.CLASSIFICATION
    if name in _REGRESSION_NAMES:
        return MetricCategory.REGRESSION
    if name in similarity.SIMILARITY_NAMES:
        return MetricCategory.SIMILARITY
    if name == "perplexity":
        return MetricCategory.PERPLEXITY
    if name.replace("-", "_") in losses.BUILTIN_NAMES:
        return MetricCategory.LOSS
    if _DETECTION_NAME.fullmatch(name):
        return MetricCategory.DETECTION
    if is_relevance_metric(name):
        return MetricCategory.RELEVANCE
    refuse_misspelt(name)
    raise unknown("metric", name, [*_SUGGESTED_NAMES, *losses.BUILTIN_NAMES, *model.outputs])


def check_works_on_one_model(metric: Metric, model: ModelInfo) -> None:
    """Refuse a metric that needs a baseline, where there is only one model."""
    if category_of(metric, model) is MetricCategory.SIMILARITY:
        raise UserError(f"{metric.name} holds two models against each other. Use compare.")


def needs_class_scores(name: str) -> bool:
    """Say whether a classification metric needs each class's score, and not just the best class."""
    return name in _CLASS_SCORE_NAMES or bool(TOP_K_NAME.fullmatch(name))


def is_detector(model: ModelInfo, user_settings: Mapping[str, Any]) -> bool:
    """Say whether the model finds boxes, by its task or by the settings that the user gave."""
    if "boxes" in user_settings or "form" in user_settings:
        return True
    return model.task_for(None, labelled=True).finds_boxes


def reads_boxes(metric: Metric, model: ModelInfo) -> bool:
    """Say whether a metric takes the model's outputs as boxes."""
    category = category_of(metric, model)
    if category is MetricCategory.SIMILARITY:
        return metric.name == "agreement" and is_detector(model, metric.settings)
    return category is MetricCategory.DETECTION


def setting_names(metric: Metric, model: ModelInfo) -> list[str]:
    """Return the settings that a metric has."""
    if reads_boxes(metric, model):
        return list(settings.BOX_SETTINGS)
    category = category_of(metric, model)
    if category is MetricCategory.MODEL_OUTPUT:
        return []
    names = ["output"]
    if category is MetricCategory.CLASSIFICATION:
        names += settings.CLASSIFICATION_SETTINGS
        if metric.name == "ece":
            names.append("bins")
        if metric.name in ("f1", "precision", "recall"):
            names.append("average")
    if category is MetricCategory.LOSS:
        names += [*settings.CLASS_MAPPING_SETTINGS, *_loss_keywords(metric)]
    return names


def _loss_keywords(metric: Metric) -> list[str]:
    """Return the parameters of a loss that a user may set. The first two are its operands."""
    if is_loss_graph(metric.source):
        return []
    keywords = list(losses.as_traced_loss(metric.source).signature.parameters)[2:]
    return sorted(set(keywords) - {"weight", "reduction"})


def metrics_by_object_size(name: str, metric: Metric, model: ModelInfo) -> dict[str, Metric]:
    """Return the metrics that `evaluate` adds to a mean average precision: one for each size."""
    is_detection = category_of(metric, model) is MetricCategory.DETECTION
    if not is_detection or metric.name not in detection.IOU_INDICES:
        return {}
    return {
        f"{name}_{size}": Metric(f"{metric.name}_{size}", **metric.settings)
        for size in AREA_RANGES
        if size != "all"
    }


def similarity_metrics(
    model: ModelInfo, output: str | None, user_settings: Mapping[str, Any]
) -> list[str]:
    """Return the metrics that compare this model with another where there are no labels."""
    if is_detector(model, user_settings):
        return list(Detection.similarity_metrics)
    output = model.choose_output(output, needs_scores=True)
    if not model.gives_floats(output):  # It is the class itself, so only agreement applies.
        return ["agreement"]
    if model.embeds_each_position(output):
        return ["cosine"]
    return list(model.task_for(output, labelled=False).similarity_metrics)
