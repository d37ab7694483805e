"""Decide whether an evaluation is a search and of which kind, and refuse what cannot be one."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from pyspark.sql import types as T

from ndspark.ml.evaluation.options import EvaluationOptions
from ndspark.ml.evaluation.roles import BASELINE, naming_the_model
from ndspark.ml.evaluation.search_options import SEARCH_MEASURES
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.metrics import catalog
from ndspark.ml.metrics.catalog import MetricCategory
from ndspark.ml.metrics.metric import Metric
from ndspark.ml.metrics.model_info import ModelInfo
from ndspark.ml.metrics.search.query_mean import QueryMean, SearchAgreement
from ndspark.ml.metrics.search.relevance import RelevanceMetric
from ndspark.ml.scoring.scorer import Model
from ndspark.ml.tasks import Task
from ndspark.spark_ext import kinds
from ndspark.spark_ext.errors import UserError, unknown


class SearchKind(enum.Enum):
    """What a query is, and what is ranked for it."""

    CORPUS = "corpus"  # Each row is a query, and an embedder searches the corpus for it.
    OWN_ROWS = "own rows"  # An embedder searches for each row among the others.
    RERANKING = "reranking"  # The rows that share a query key are ranked by their scores.


@dataclass(frozen=True)
class SearchPlan:
    """The part of an evaluation that has a value for each query. Lists have an entry per model."""

    kind: SearchKind
    task: Task
    metrics: Mapping[str, QueryMean]
    outputs: Sequence[str]  # These hold the vectors, or the scores.
    measures: Sequence[str]  # These compare two vectors. A reranker has none.
    corpus_feeders: Sequence[Feeder]  # There are none without a corpus.


def unlabelled_metrics(models: Sequence[ModelInfo], options: EvaluationOptions) -> list[str]:
    """Return what `compare` measures by default where there is no label. The first one gates."""
    if not _agrees_by_search(models[BASELINE], options):
        return catalog.similarity_metrics(models[BASELINE], options.output, options.settings)
    can_search = all(model.card.similarity in SEARCH_MEASURES for model in models)
    if not can_search and not options.search.is_given:
        return ["cosine"]
    widths = {
        model.score_count(model.choose_output(_requested_output(options), needs_scores=True))
        for model in models
    }
    have_cosine = len(widths - {None}) <= 1  # A search needs no outputs of equal length.
    return ["agreement", "cosine"] if have_cosine else ["agreement"]


def _agrees_by_search(model: ModelInfo, options: EvaluationOptions) -> bool:
    """Say whether the model's "agreement" is that of a search, and not of each row's answer."""
    if options.search.is_given:
        return True
    if catalog.is_detector(model, options.settings):
        return False
    output = model.choose_output(_requested_output(options), needs_scores=True)
    return model.is_searched(output)


def plan_search(
    metrics: Mapping[str, Metric],
    models: Sequence[ModelInfo],
    corpus_feeders: Sequence[Feeder],
    schema: T.StructType,
    options: EvaluationOptions,
) -> SearchPlan | None:
    """Plan the search that some of these metrics judge, or return None if none does."""
    judged = _search_metrics(metrics, models[BASELINE], options)
    _check_mix(metrics, judged, options)
    if not judged:
        return None
    kind = SearchKind.OWN_ROWS
    if options.search.corpus is not None:
        kind = SearchKind.CORPUS
    elif options.search.query_key is not None:
        kind = SearchKind.RERANKING
        _check_reranking_columns(schema, options, judged)

    requested = _common_output([metrics[name] for name in judged], options)
    outputs, measures = [], []
    for index, model in enumerate(models):
        with naming_the_model(index, len(models)):
            outputs.append(model.choose_output(requested, needs_scores=True))
            if kind is SearchKind.RERANKING:
                _check_reranker(model, outputs[-1])
            else:
                _check_embedder(model, outputs[-1])
                measures.append(_measure(model))
    task = models[BASELINE].task_for(outputs[BASELINE], labelled=False)
    return SearchPlan(kind, task, judged, outputs, measures, corpus_feeders)


def make_corpus_feeder(
    model: Model, query_feeder: Feeder, schema: T.StructType, options: EvaluationOptions
) -> Feeder:
    """Feed the corpus to the input that takes the queries. Any other keeps its column's name."""
    if len(query_feeder.routing.text_inputs) > 1:
        raise UserError(
            "a corpus is searched with one text for each query, but a pair of texts was given. To "
            "rank pairs, leave the corpus out, and give --query-key or query_key=."
        )
    corpus_schema = options.search.corpus.schema
    model_input, query_column = next(iter(query_feeder.columns.items()))
    query_type = type(kinds.restored(schema[query_column].dataType))
    candidates = [
        field.name
        for field in corpus_schema
        if field.name in (model_input, query_column)
        or isinstance(kinds.restored(field.dataType), query_type)
    ]
    column = options.search.corpus_column(candidates, query_column, model_input)
    if model_input in query_feeder.routing.text_inputs:
        _check_holds_texts(corpus_schema[column])
    _, prefix = options.search.prefixes(None, model.card.prompts if model.card else None)
    inputs = {**query_feeder.columns, model_input: column}
    return model.make_feeder(
        corpus_schema.names, replace(options.scoring, inputs=inputs, prefix=prefix)
    )


def check_search_columns(schema: T.StructType, options: EvaluationOptions) -> None:
    """Refuse columns that the tables lack, and keys of a type that labels cannot name."""
    search = options.search
    corpus_schema = T.StructType() if search.corpus is None else search.corpus.schema
    search.check_columns(schema.names, corpus_schema.names, options.label)
    if search.corpus_key is None:
        return
    key_type = corpus_schema[search.corpus_key].dataType
    if not isinstance(key_type, T.StringType | T.IntegralType):
        raise UserError(
            f"the corpus's column {search.corpus_key!r} is {kinds.describe(key_type)}, which "
            "cannot name documents. Expected text or whole numbers."
        )


def check_labels_need_no_corpus(
    model: ModelInfo, label_type: T.DataType, options: EvaluationOptions
) -> None:
    """Refuse an embedder's labels that can only be meant for a search, where none was asked for."""
    lists_keys = isinstance(label_type, T.ArrayType | T.MapType | T.StructType)
    if lists_keys and _agrees_by_search(model, options):
        raise UserError(
            f"the model is an embedder, and column {options.label!r} holds several values in a "
            "row. If they name the relevant documents, give those with --corpus and --corpus-key, "
            "or corpus= and corpus_key=. Otherwise name a metric, with --metric or metrics=."
        )


def _check_holds_texts(field: T.StructField) -> None:
    data_type = field.dataType
    value_type = data_type.elementType if isinstance(data_type, T.ArrayType) else data_type
    if not isinstance(value_type, T.StringType):
        raise UserError(
            f"the corpus's column {field.name!r} is {kinds.describe(field.dataType)}, but the "
            "model embeds texts. Name a column of those, with --corpus-input or corpus_input=."
        )


def _requested_output(options: EvaluationOptions) -> str | None:
    return options.settings.get("output", options.output)


def _search_metrics(
    metrics: Mapping[str, Metric], model: ModelInfo, options: EvaluationOptions
) -> dict[str, QueryMean]:
    """Bind those of the metrics that have a value for each query."""
    bound: dict[str, QueryMean] = {}
    for name, metric in metrics.items():
        category = catalog.category_of(metric, model)
        if category is MetricCategory.RELEVANCE:
            options.search.check_ranking_metric(metric.name)
            if options.label is None:
                raise UserError(f"{name} needs labels. Name their column, with --label or label=.")
            bound[name] = RelevanceMetric(metric.name)
        elif category is MetricCategory.SIMILARITY and metric.name == "agreement":
            own_options = replace(options, settings={**options.settings, **metric.settings})
            if _agrees_by_search(model, own_options):
                bound[name] = SearchAgreement(own_rows=not options.search.is_given)
    return bound


def _check_mix(
    metrics: Mapping[str, Metric], judged: Mapping[str, QueryMean], options: EvaluationOptions
) -> None:
    """Refuse a metric that a corpus's labels cannot serve, and a search that no metric judges."""
    if options.search.corpus is not None:
        for name, metric in metrics.items():
            if name not in judged and metric.source != "cosine":
                raise UserError(
                    f"{name} judges each row by itself, so it cannot be mixed with a search in a "
                    "corpus. Measure it in another run. With a corpus the metrics are ndcg@K, "
                    "mrr@K and recall@K, and in compare also agreement and cosine."
                )
    if options.search.is_given and not judged:
        option = "query_key" if options.search.corpus is None else "corpus"
        raise UserError(
            f"{option} has no effect on {' or '.join(metrics)}. Leave it out, or add a metric that "
            "judges a search: ndcg@K, mrr@K or recall@K, or in compare agreement."
        )


def _common_output(metrics: Sequence[Metric], options: EvaluationOptions) -> str | None:
    """Return the output that the metrics name, which is the only setting that they have."""
    for metric in metrics:
        for key in metric.settings.keys() - {"output"}:
            raise unknown(f"setting of {metric.name}", key, ["output"])
    first, *others = {metric.settings.get("output", options.output) for metric in metrics}
    if others:
        raise UserError(
            "the metrics of a search name different outputs. Measure each in its own run."
        )
    return first


def _check_reranking_columns(
    schema: T.StructType, options: EvaluationOptions, metrics: Mapping[str, QueryMean]
) -> None:
    key_type = schema[str(options.search.query_key)].dataType
    if not isinstance(key_type, T.AtomicType) or isinstance(key_type, T.BinaryType):
        raise UserError(
            f"column {options.search.query_key!r} is {kinds.describe(key_type)}, which cannot name "
            "queries. Expected text or numbers."
        )
    if options.label is None or not any(metric.needs_label for metric in metrics.values()):
        return
    label_type = schema[options.label].dataType
    if not isinstance(label_type, T.NumericType | T.BooleanType):
        raise UserError(
            f"column {options.label!r} is {kinds.describe(label_type)}, but with a query_key a "
            "label is the row's grade: a number, or true or false. Labels that list the keys of "
            "documents go with --corpus or corpus=."
        )


def _check_reranker(model: ModelInfo, output: str) -> None:
    width = model.score_count(output)
    if width is not None:  # The task refuses a number of scores that it cannot rank by.
        model.task_for(output, labelled=False).ranking_scores(np.zeros((1, width)))


def _check_embedder(model: ModelInfo, output: str) -> None:
    task = model.card.task
    has_axes = len([size for size in model.row_shape(output) if size != 1]) > 1
    is_vector = model.gives_floats(output) and not has_axes and model.score_count(output) != 1
    if is_vector and (task is None or task.agrees_by_search):
        return
    of_task = f"its task is {task.name}, and " if task else ""
    way_out = "For a reranker, give rows of a query and a document, with --query-key or query_key=."
    if has_axes:
        way_out = "Name a pooled output with --output or output=, or export it with --task embed."
    raise UserError(
        f"a corpus is searched by an embedder, which gives one vector for each row, but "
        f"{of_task}the output {output!r} is {model.output(output).port}. {way_out}"
    )


def _measure(model: ModelInfo) -> str:
    if model.card.similarity not in SEARCH_MEASURES:
        raise UserError(
            f"the model compares its vectors by {model.card.similarity!r}, and a search needs "
            "cosine, dot or euclidean. Export it with one of those as its similarity_fn_name."
        )
    return SEARCH_MEASURES[model.card.similarity]
