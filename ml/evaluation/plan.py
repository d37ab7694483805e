"""Load the models, choose their metrics, and refuse what cannot work before Spark starts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pyspark.sql import types as T

from ndspark.ml import wording
from ndspark.ml.evaluation import search_plan, slices
from ndspark.ml.evaluation.labels import is_annotations
from ndspark.ml.evaluation.options import EvaluationOptions
from ndspark.ml.evaluation.partial_result import DOCUMENT_COUNTS
from ndspark.ml.evaluation.roles import BASELINE, naming_the_model
from ndspark.ml.evaluation.search_options import DEFAULT_RANKING_METRIC
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.graph.model.binding import Inputs
from ndspark.ml.graph.model.loading import ModelSource
from ndspark.ml.metrics import catalog
from ndspark.ml.metrics.binding import bind_metric
from ndspark.ml.metrics.bound_metric import BoundMetric
from ndspark.ml.metrics.catalog import MetricCategory
from ndspark.ml.metrics.kinds.classification import ClassificationMetric
from ndspark.ml.metrics.kinds.confusion import ConfusionMatrix
from ndspark.ml.metrics.metric import Metric, metrics_by_name
from ndspark.ml.metrics.model_info import ModelInfo
from ndspark.ml.metrics.reading.label_names import LabelNames
from ndspark.ml.scoring.scorer import Model
from ndspark.ml.tasks import Task
from ndspark.spark_ext import kinds
from ndspark.spark_ext.errors import UserError, unknown

BoundMetrics = Mapping[str, Sequence[BoundMetric]]  # Each metric is bound once for each model.

HIDDEN = "\0"  # A metric whose name starts with this is no user's, and is left out of the results.
# The HTML page shows a confusion matrix even if none was asked for.
PAGE_CONFUSION = f"{HIDDEN}confusion"
_MAX_PAGE_CONFUSION_CLASSES = 1000


class EvaluationPlan:
    """What to run on a table of this schema: one model, or a baseline and a candidate."""

    def __init__(
        self, sources: Sequence[ModelSource], schema: T.StructType, options: EvaluationOptions
    ) -> None:
        if options.label is not None and options.label not in schema.names:
            raise unknown("column", str(options.label), schema.names)
        if options.by is not None:
            slices.check_slice_column(schema, options.by)
        search_plan.check_search_columns(schema, options)
        self.options = options
        self.models = [Model(source, is_temporary=True) for source in sources]
        self.model_names = [
            wording.model_name(source, model.card.source if model.card else None)
            for source, model in zip(sources, self.models, strict=True)
        ]

        requested = {}
        if options.metrics is not None:
            requested = metrics_by_name(options.metrics, _reserved_names(options))
        self.feeders = self._make_feeders(schema, requested)
        # If only one of two models has a card, its task holds for both.
        task = next((feeder.task for feeder in self.feeders if feeder.has_task), None)
        self.model_infos = [
            ModelInfo(model.outline, feeder.results, task)
            for model, feeder in zip(self.models, self.feeders, strict=True)
        ]

        metrics = self._with_job_settings(requested or self._default_metrics(schema))
        self.metric_names = list(metrics)
        # A gate looks at every metric that the user named, but at only the first of the defaults.
        self.primary_metrics = list(requested) or self.metric_names[:1]
        self.search = search_plan.plan_search(
            metrics, self.model_infos, self._make_corpus_feeders(schema), schema, options
        )
        # From here on, `metrics` and `label` are those of single rows, and not of a search.
        of_search = self.search.metrics if self.search else {}
        self.metrics = {name: metric for name, metric in metrics.items() if name not in of_search}
        only_averages = self.categories() == {MetricCategory.MODEL_OUTPUT} and not self.search
        if options.output is not None and only_averages:
            raise UserError(f"no metric compares the output {options.output!r} with the labels.")
        self.label = self._label_column(schema)
        self._check_label_column(schema)
        if len(self.models) == 1:
            self._add_metrics_by_object_size()
        # Binding refuses a wrong setting or output. It is done again once the labels are known.
        self.bound_metrics = self.bind_metrics()

    def query_prefix(self, model_index: int) -> str | None:
        """Return what is put before each text of the table, or None for the default prompt."""
        card = self.models[model_index].card
        prompts = card.prompts if card else None
        return self.options.search.prefixes(self.options.scoring.prefix, prompts)[0]

    def gates(self, name: str) -> bool:
        """Say whether a metric's value is one number, which can decide a gate."""
        return name not in self.bound_metrics or self.bound_metrics[name][BASELINE].gates

    def interval_metrics(self, metrics: BoundMetrics) -> list[str]:
        """Return those of these metrics that need confidence intervals."""
        if len(self.models) > 1:
            return [name for name, by_model in metrics.items() if by_model[BASELINE].gates]
        # One model gets intervals only for its slices, and only of the metric that orders them.
        first = next(filter(self.gates, self.metric_names), None)
        return [name for name in metrics if name == first and self.options.by is not None]

    def unexplained_score_count(self) -> int | None:
        """Return how many scores a row has, if a similarity metric reads them and no card helps."""
        baseline = self.model_infos[BASELINE]
        for name, metric in self.metrics.items():
            if self._category(metric) is MetricCategory.SIMILARITY and not baseline.assumed_task:
                return baseline.score_count(self.bound_metrics[name][BASELINE].outputs[0])
        return None

    def assume_task(self, task: Task) -> None:
        """Give a task to the models that have no card, and bind the metrics again."""
        self.model_infos = [replace(info, assumed_task=task) for info in self.model_infos]
        self.bound_metrics = self.bind_metrics()

    def categories(self) -> set[MetricCategory]:
        """Return the categories of all the metrics."""
        return {self._category(metric) for metric in self.metrics.values()}

    def bind_metrics(
        self, label_names: LabelNames | None = None, label_example: Any = None
    ) -> BoundMetrics:
        """Bind each metric to each model, and add the page's confusion matrix if there is one."""
        first = self.model_infos[BASELINE]
        # An output that one metric averages, such as a loss, is no prediction for the others.
        averaged = [metric.name for metric in self.metrics.values() if metric.name in first.outputs]
        bound: dict[str, list[BoundMetric]] = {name: [] for name in self.metrics}
        for index, model in enumerate(self.model_infos):
            for name, metric in self.metrics.items():
                with naming_the_model(index, len(self.models)):
                    bound_metric = bind_metric(
                        metric,
                        model,
                        output=self.options.output,
                        excluded_outputs=averaged,
                        label_column=self.label or "label",
                        label_names=label_names,
                        label_example=label_example,
                        baseline=first if len(self.models) > 1 else None,
                    )
                bound[name].append(bound_metric)
        if confusion := self._page_confusion(bound):
            bound[PAGE_CONFUSION] = confusion
        return bound

    def _category(self, metric: Metric) -> MetricCategory:
        return catalog.category_of(metric, self.model_infos[BASELINE])

    def _make_feeders(self, schema: T.StructType, metrics: Mapping[str, Metric]) -> list[Feeder]:
        options = self.options
        columns = list(options.columns or schema.names)
        if options.label:
            columns.append(options.label)
        columns = list(dict.fromkeys(columns))
        feeders = []
        for index, model in enumerate(self.models):
            inputs = _inputs_with_label(model, columns, options, metrics)
            scoring = replace(options.scoring, inputs=inputs, prefix=self.query_prefix(index))
            with naming_the_model(index, len(self.models)):
                feeders.append(model.make_feeder(columns, scoring, label=options.label))
        return feeders

    def _make_corpus_feeders(self, schema: T.StructType) -> list[Feeder]:
        if self.options.search.corpus is None:
            return []
        feeders = []
        for index, (model, feeder) in enumerate(zip(self.models, self.feeders, strict=True)):
            with naming_the_model(index, len(self.models)):
                feeders.append(search_plan.make_corpus_feeder(model, feeder, schema, self.options))
        return feeders

    def _default_metrics(self, schema: T.StructType) -> dict[str, Metric]:
        """Return the metrics that the models' task calls for, where the user named none."""
        model, options = self.model_infos[BASELINE], self.options
        if len(self.models) > 1 and not options.label:
            return metrics_by_name(search_plan.unlabelled_metrics(self.model_infos, options))
        if options.search.is_given:
            return metrics_by_name(DEFAULT_RANKING_METRIC)
        annotated = options.label is not None and is_annotations(schema[options.label].dataType)
        finds_boxes = annotated or catalog.is_detector(model, options.settings)
        task = model.task_for(None, labelled=True, finds_boxes=finds_boxes)
        if options.label is not None and task.agrees_by_search:
            search_plan.check_labels_need_no_corpus(model, schema[options.label].dataType, options)
        with_task = next((info for info in self.model_infos if info.card.task), model)
        return metrics_by_name(task.default_metric(with_task.card.classes))

    def _with_job_settings(self, metrics: Mapping[str, Metric]) -> dict[str, Metric]:
        """Give each metric those of a job's settings that it has, and refuse any that none has."""
        model, job_settings = self.model_infos[BASELINE], self.options.settings
        configured = {}
        known: set[str] = set()
        for name, metric in metrics.items():
            if len(self.models) == 1:
                catalog.check_works_on_one_model(metric, model)
            # Which settings a metric has may depend on them: `boxes` shows that it reads boxes.
            settings = {**job_settings, **metric.settings}
            names = catalog.setting_names(Metric(metric.source, **settings), model)
            applicable = {key: value for key, value in job_settings.items() if key in names}
            configured[name] = Metric(metric.source, **applicable | metric.settings)
            known.update(names)
        unused = [key for key in job_settings if key not in known]
        if unused:
            raise unknown(f"setting of {' or '.join(metrics)}", unused[0], sorted(known))
        return configured

    def _label_column(self, schema: T.StructType) -> str | None:
        """Return the column of labels. A detector's is by default the one that ingest writes."""
        if self.options.search.corpus is not None:  # The labels name documents, for the search.
            return None
        is_detection = MetricCategory.DETECTION in self.categories()
        if self.options.label is None and is_detection and "annotations" in schema.names:
            return "annotations"
        return self.options.label

    def _check_label_column(self, schema: T.StructType) -> None:
        for name, metric in self.metrics.items():
            category = self._category(metric)
            if not category.needs_label:
                continue
            if self.label is None:
                raise UserError(f"{name} needs labels. Name their column, with --label or label=.")
            label_type = schema[self.label].dataType
            needs_annotations = category is MetricCategory.DETECTION
            if needs_annotations == is_annotations(label_type):
                continue
            expected = "classes or values. For boxes use map."
            if needs_annotations:
                expected = "annotations, as ingesting a COCO file writes them."
            actual = kinds.describe(label_type)
            raise UserError(f"column {self.label!r} is {actual}, but {name} needs {expected}")

    def _add_metrics_by_object_size(self) -> None:
        for name, metric in list(self.metrics.items()):
            by_size = catalog.metrics_by_object_size(name, metric, self.model_infos[BASELINE])
            for size_name, size_metric in by_size.items():
                self.metrics.setdefault(size_name, size_metric)
        self.metric_names = list(dict.fromkeys([*self.metric_names, *self.metrics]))

    def _page_confusion(self, bound: BoundMetrics) -> list[BoundMetric]:
        """Return a confusion matrix for each model, read as the first suitable metric reads it."""
        for by_model in bound.values():
            readers = [
                metric.reader for metric in by_model if isinstance(metric, ClassificationMetric)
            ]
            class_counts = [
                model.class_count(reader.output)
                for model, reader in zip(self.model_infos, readers, strict=False)
            ]
            if readers and max(class_counts) <= _MAX_PAGE_CONFUSION_CLASSES:
                return [ConfusionMatrix(reader) for reader in readers]
        return []


def _reserved_names(options: EvaluationOptions) -> list[str]:
    """Return the keys of the result that are not metrics, and that no metric may take."""
    names = ["rows", "skipped"]
    if options.search.is_given:
        names += ["queries", *DOCUMENT_COUNTS.values()]
    if options.by:
        names += ["slices", "value"]
    if options.scoring.skips_bad_rows:
        names.append("errors")
    return names


def _inputs_with_label(
    model: Model, columns: Sequence[str], options: EvaluationOptions, metrics: Mapping[str, Metric]
) -> Inputs:
    """Return the user's `inputs`. If the model has a loss attached, add the input for its label."""
    inputs, label = options.scoring.inputs, options.label
    if label is None or not isinstance(inputs, str | Mapping | None):
        return inputs
    column_by_input = dict(inputs) if isinstance(inputs, Mapping) else {}
    preprocessed = model.card.inputs if model.card else ()
    unfed = [
        port.name
        for port in model.inputs[1:]
        if port.name not in column_by_input and port.name not in preprocessed
    ]
    label_inputs = [name for name in unfed if name in (label, "label")]
    if not label_inputs and any(metric.name in model.outputs for metric in metrics.values()):
        # A metric averages an output, which may be a loss. Take the last input with no column.
        label_inputs = [name for name in unfed if name not in columns][-1:]
    if not label_inputs:
        return inputs

    # The result is a mapping, so the short ways to give the first input's column are spelled out.
    other_columns = [name for name in columns if name != label]
    if isinstance(inputs, str):
        column_by_input = {model.inputs[0].name: inputs}
    elif not inputs and len(other_columns) == 1:
        column_by_input = {model.inputs[0].name: other_columns[0]}
    return column_by_input | dict.fromkeys(label_inputs, label)
