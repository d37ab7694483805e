"""Fit the metrics to the models, and refuse what cannot work before Spark starts."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pyspark.sql import types as T

from ndspark.ml.evaluation import survey
from ndspark.ml.evaluation.observing import CONFUSION, blaming
from ndspark.ml.evaluation.state import Measures
from ndspark.ml.graph.model.binding import Inputs
from ndspark.ml.graph.model.loading import ModelSource
from ndspark.ml.metrics import catalog
from ndspark.ml.metrics.kinds.confusion import Confusion
from ndspark.ml.metrics.kinds.counts import OfClasses
from ndspark.ml.metrics.measure import Measure
from ndspark.ml.metrics.metric import Metric, Metrics, by_name
from ndspark.ml.metrics.subject import Subject
from ndspark.ml.scoring.scorer import Model, check_errors
from ndspark.spark_ext import kinds
from ndspark.spark_ext.errors import UserError, unknown

_MOST_CONFUSED = 1000  # classes, for the page's own confusion matrix


@dataclass(frozen=True)
class Request:
    """The arguments of `evaluate`. A job may add `settings`, and the `columns` that inputs take."""

    label: str | None = None
    inputs: Inputs = None
    metrics: Metrics | None = None
    output: str | None = None
    pre: ModelSource | None = None
    errors: str = "raise"
    by: str | None = None
    batch_size: int | None = None
    provider: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # for each metric that has them
    columns: Sequence[str] | None = None


class Trial:
    """One model, or a baseline and a candidate. Making it needs no Spark."""

    def __init__(
        self, sources: Sequence[ModelSource], schema: T.StructType, asked: Request
    ) -> None:
        check_errors(asked.errors)
        if asked.label is not None and asked.label not in schema.names:
            raise unknown("column", str(asked.label), schema.names)
        if asked.by is not None:
            survey.check_by(schema, asked.by)
        self.asked, self.label = asked, asked.label
        self.models = list(map(Model, sources))
        self.names = [os.fspath(s) if isinstance(s, str | os.PathLike) else None for s in sources]
        given = {} if asked.metrics is None else by_name(asked.metrics, self._taken())
        columns = list(
            dict.fromkeys([*(asked.columns or schema.names), *filter(None, [self.label])])
        )
        self.feeders = []
        for side, model in enumerate(self.models):
            inputs = self._inputs(model, columns, given)
            with blaming(side, len(sources)):
                self.feeders.append(model.feeder(columns, inputs, label=self.label, pre=asked.pre))
        # If only one of two models has a card, its task holds for both.
        task = next((feeder.task for feeder in self.feeders if feeder.has_task), None)
        self.subjects = [
            Subject(model.outline, feeder.results, task)
            for model, feeder in zip(self.models, self.feeders, strict=True)
        ]
        self.metrics = self._with_settings(given or self._defaults(schema))
        # With no labels and no metric, only the first likeness decides a gate.
        self.deciding = list(self.metrics)[: None if given else 1]
        self._check_label(schema)
        for name, metric in list(self.metrics.items()) if len(self.models) == 1 else ():
            more = catalog.companions(name, metric, self.subjects[0])
            self.metrics |= {key: own for key, own in more.items() if key not in self.metrics}
        self.measures = self.fit(survey.Labels(), None)

    def _taken(self) -> list[str]:
        sliced = ["slices", "value"] if self.asked.by else []
        return ["rows", "skipped", *sliced, *["errors"] * (self.asked.errors == "null")]

    def _inputs(self, model: Model, columns: Sequence[str], given: Mapping[str, Metric]) -> Inputs:
        """If a loss is attached to the model, one of its inputs takes the label."""
        inputs, label = self.asked.inputs, self.label
        named = dict(inputs) if isinstance(inputs, Mapping) else {}
        made = model.card.inputs if model.card else ()
        free = [port.name for port in model.inputs[1:] if port.name not in (*named, *made)]
        takers = [name for name in free if name in (label, "label")]
        if not takers and any(metric.name in model.outputs for metric in given.values()):
            takers = [name for name in free if name not in columns][-1:]
        if label is None or not takers or not isinstance(inputs, str | Mapping | None):
            return inputs
        others = [name for name in columns if name != label]
        if isinstance(inputs, str) or (not inputs and len(others) == 1):
            named = {model.inputs[0].name: inputs if isinstance(inputs, str) else others[0]}
        return named | dict.fromkeys(takers, label)

    def _defaults(self, schema: T.StructType) -> dict[str, Metric]:
        """Return the metrics that the models' task calls for, where the user named none."""
        subject, settings = self.subjects[0], self.asked.settings
        if len(self.models) > 1 and not self.label:
            return by_name(catalog.similarity_metrics(subject, self.asked.output, settings))
        annotated = self.label is not None and survey.is_annotations(schema[self.label].dataType)
        finds_boxes = annotated or catalog.is_detector(subject, settings)
        task = subject.task_for(None, labelled=True, finds_boxes=finds_boxes)
        with_card = next((one for one in self.subjects if one.card.task), subject)
        return by_name(task.default_metric(with_card.card.classes))

    def _with_settings(self, metrics: dict[str, Metric]) -> dict[str, Metric]:
        settings, known = self.asked.settings, set[str]()
        for name, metric in metrics.items():
            catalog.family(metric, self.subjects[0], len(self.models) > 1)
            offered = Metric(metric.source, **{**settings, **metric.settings})
            keys = catalog.keys(offered, self.subjects[0])
            own = {key: value for key, value in settings.items() if key in keys}
            metrics[name] = Metric(metric.source, **own | metric.settings)
            known.update(keys)
        for key in settings.keys() - known:
            raise unknown(f"setting of {' or '.join(metrics)}", key, sorted(known))
        return metrics

    def families(self) -> set[str]:
        return {catalog.family(m, self.subjects[0], True) for m in self.metrics.values()}

    def _check_label(self, schema: T.StructType) -> None:
        families = self.families()
        if self.asked.output is not None and families == {"output"}:
            raise UserError(f"no metric compares the output {self.asked.output!r} with the labels.")
        if self.label is None and "boxes" in families and "annotations" in schema.names:
            self.label = "annotations"
        for name, metric in self.metrics.items():
            if not catalog.needs_label(metric, self.subjects[0]):
                continue
            if self.label is None:
                raise UserError(f"{name} needs labels. Name their column, with --label or label=.")
            found = schema[self.label].dataType
            boxes = catalog.family(metric, self.subjects[0]) == "boxes"
            if boxes != survey.is_annotations(found):
                expected = "annotations, as ingesting a COCO file writes them"
                raise UserError(
                    f"column {self.label!r} is {kinds.describe(found)}, but {name} needs "
                    + (f"{expected}." if boxes else "classes or values. For boxes use map.")
                )

    def fit(self, labels: survey.Labels, example: Any) -> Measures:
        """Return each metric's measures, and a confusion matrix for the page if it can have one."""
        first = self.subjects[0]
        averaged = [m.name for m in self.metrics.values() if m.name in first.outputs]
        measures: dict[str, list[Measure]] = {name: [] for name in self.metrics}
        for side, subject in enumerate(self.subjects):
            for name, metric in self.metrics.items():
                with blaming(side, len(self.subjects)):
                    measure = catalog.measure_for(
                        metric,
                        subject,
                        output=self.asked.output,
                        stored=labels.stored,
                        example=example,
                        column=self.label or "label",
                        averaged=averaged,
                        baseline=first if len(self.subjects) > 1 else None,
                    )
                measures[name].append(measure)
        for each in measures.values():
            readers = [measure.reader for measure in each if isinstance(measure, OfClasses)]
            widths = (
                s.most_classes(r.output) for s, r in zip(self.subjects, readers, strict=False)
            )
            if readers and max(widths) <= _MOST_CONFUSED:
                return measures | {CONFUSION: list(map(Confusion, readers))}
        return measures
