"""Every metric's name, and the measure that it stands for with a given model."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ndspark.ml import losses
from ndspark.ml.metrics import settings
from ndspark.ml.metrics.kinds import alike, counts, detection, means, ranks, values
from ndspark.ml.metrics.kinds.confusion import Confusion
from ndspark.ml.metrics.kinds.loss import Loss, Target, is_graph
from ndspark.ml.metrics.measure import Measure
from ndspark.ml.metrics.metric import Metric
from ndspark.ml.metrics.reading.numbering import Numbering
from ndspark.ml.metrics.settings import Stored
from ndspark.ml.metrics.subject import Subject
from ndspark.ml.tasks import Detection
from ndspark.spark_ext.errors import UserError, unknown

_OVERLAP = re.compile(r"(f1|precision|recall)(?:_(macro|micro|weighted))?")
_TOP = re.compile(r"top[-_]?([1-9]\d*)(?:_accuracy)?")
_MAP = re.compile(r"(map|map50|map75)(?:_(small|medium|large))?")
_OF_CLASSES: dict[str, Any] = {
    "accuracy": counts.Accuracy,
    "confusion": Confusion,
    "auc": ranks.Auc,
    "average_precision": ranks.AveragePrecision,
    "pixel_accuracy": counts.Accuracy,
    "miou": lambda reader: counts.Overlap(reader, "iou", "macro"),
    "dice": lambda reader: counts.Overlap(reader, "f1", "macro"),
    "entity_f1": counts.EntityF1,
}
_BY_POSITION = ("pixel_accuracy", "miou", "dice", "entity_f1")
_BY_SCORE = ("auc", "average_precision", "ece")
_OF_VALUES = {"spearman": values.Spearman, "pearson": values.Pearson, "r2": values.R2}
_RELEASED = re.compile(rf"accuracy|auc|f1(_macro|_micro|_weighted)?|{_TOP.pattern}")

NAMES = (
    *("top5", "f1", "f1_macro", "f1_micro", "f1_weighted", "precision", "recall", "ece"),
    *(*_OF_CLASSES, *_OF_VALUES, *detection.LEVELS, "perplexity"),
)


def family(metric: Metric, subject: Subject, comparing: bool = False) -> str:
    """Say what a metric judges. An output of the model hides any name but the first release's."""
    name = metric.source
    if not isinstance(name, str) or is_graph(name):
        return "loss"
    if name in subject.outputs and not _RELEASED.fullmatch(name):
        return "output"
    if name in (*_OF_CLASSES, "ece") or _OVERLAP.fullmatch(name) or _TOP.fullmatch(name):
        return "classes"
    if name in alike.NAMES and not comparing:
        raise UserError(f"{name} holds two models against each other. Use compare.")
    known = {"values": _OF_VALUES, "alike": alike.NAMES, "language": ["perplexity"]}
    for kind, names in (known | {"loss": losses.NAMES}).items():
        if name.replace("-", "_") in names:
            return kind
    if _MAP.fullmatch(name):
        return "boxes"
    raise unknown("metric", name, [*NAMES, *losses.NAMES, *subject.outputs])


def needs_label(metric: Metric, subject: Subject) -> bool:
    return family(metric, subject, True) not in ("output", "alike", "language")


def keys(metric: Metric, subject: Subject) -> list[str]:
    """Return the settings that a metric has."""
    kind, name = family(metric, subject, True), metric.name
    if kind == "classes":
        more = (
            ["bins"]
            if name == "ece"
            else ["average"]
            if name in ("f1", "precision", "recall")
            else []
        )
        return ["output", *settings.CLASSES, *more]
    if kind == "boxes" or (name == "agreement" and is_detector(subject, metric.settings)):
        return list(settings.BOXES)
    if kind == "loss" and not is_graph(metric.source):
        keywords = list(losses.named(metric.source).signature.parameters)[2:]
        return ["output", *settings.NUMBERING, *sorted({*keywords} - {"weight", "reduction"})]
    return {"output": [], "loss": ["output", *settings.NUMBERING]}.get(kind, ["output"])


def is_detector(subject: Subject, given: Mapping[str, Any]) -> bool:
    """Say whether the model finds boxes, by its task or by the settings that the user gave."""
    if {"boxes", "form"} & given.keys():
        return True
    return subject.task_for(None, labelled=True).finds_boxes


def measure_for(
    metric: Metric,
    subject: Subject,
    *,
    output: str | None = None,
    stored: Stored | None = None,
    example: Any = None,
    column: str = "label",
    averaged: Collection[str] = (),
    baseline: Subject | None = None,
) -> Measure:
    """Fit a metric to a model.

    `stored` names the table's class numbers, and `example` is a label from `column`.
    `averaged` are the outputs that other metrics average. `baseline` is the model to agree with.
    """
    kind, name, given = family(metric, subject, baseline is not None), metric.name, metric.settings
    known, stored = keys(metric, subject), stored or {}
    for key, value in given.items():
        if key not in known:
            raise unknown(f"setting of {name}", key, known)
        if kind != "loss" or key in settings.NUMBERING:
            settings.check(key, value)
    if kind == "output":
        return means.Averaged(subject.chosen(name, True))
    if "boxes" in known:
        given = {"boxes": output} | given if output else given
        found, truth = settings.box_readers(subject, given, stored)
        if baseline and kind == "alike":
            other, _ = settings.box_readers(baseline, given, {})
            return alike.AlikeBoxes(found, other, truth.numbering)
        level, _, size = name.partition("_")
        return detection.MeanAveragePrecision(detection.Matcher(found, truth), level, size)
    scores = kind != "classes" or name in _BY_SCORE or bool(_TOP.fullmatch(name))
    asked = given.get("output", output)
    output = subject.chosen(asked, scores, averaged)
    if kind == "classes":
        reader = settings.class_reader(subject, output, given, stored, name in _BY_POSITION)
        if top := _TOP.fullmatch(name):
            return counts.TopK(reader, int(top[1]))
        if overlap := _OVERLAP.fullmatch(name):
            return counts.Overlap(reader, overlap[1], overlap[2] or given.get("average"))
        if name == "ece":
            return counts.Calibration(reader, given.get("bins", 15))
        return _OF_CLASSES[name](reader)
    if kind == "values":
        return _OF_VALUES[name](output)
    if kind == "language":
        return means.Perplexity(output, subject.token_input())
    if baseline and kind == "alike":
        first = baseline.chosen(asked, True)
        names = [side.classes(own) for side, own in ((baseline, first), (subject, output))]
        if all(Numbering(own).named for own in names) and names[0] != names[1]:
            raise UserError("the two models name their classes differently. Give a label.")
        readers = (
            alike.VectorReader(output, subject.lists_top_classes(output)),
            alike.VectorReader(first, baseline.lists_top_classes(first)),
        )
        task = baseline.task_for(first, labelled=False)
        return alike.Alike(name, task, *readers, names[1] or names[0])
    numbering = settings.numbering(subject, output, given, stored)
    target = Target(subject.output(output), subject.probabilities(output), numbering, column)
    keywords = {k: v for k, v in given.items() if k not in ("output", *settings.NUMBERING)}
    loss = Loss(name, metric.source, target, keywords)
    if example is not None:
        loss.build(np.asarray(example))
    return loss


def companions(name: str, metric: Metric, subject: Subject) -> dict[str, Metric]:
    """Return what `evaluate` gives beside a metric: mean average precision for each size."""
    if family(metric, subject) != "boxes" or metric.name not in detection.LEVELS:
        return {}
    sizes = filter(None, detection.SIZES)
    return {f"{name}_{size}": Metric(f"{metric.name}_{size}", **metric.settings) for size in sizes}


def similarity_metrics(subject: Subject, output: str | None, given: Mapping[str, Any]) -> list[str]:
    """Return the metrics that compare this model with another where there are no labels."""
    if is_detector(subject, given):
        return list(Detection.similarity_metrics)
    output = subject.chosen(output, True)
    if not subject.gives(output, "f"):  # It is the class itself, so only agreement applies.
        return ["agreement"]
    return list(subject.task_for(output, labelled=False).similarity_metrics)
