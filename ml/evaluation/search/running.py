"""Run the Spark jobs of a search, from the driver. The package's docstring lists the steps."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.ml.evaluation import measuring, scoring_setup
from ndspark.ml.evaluation.chunk_scoring import ChunkScorer
from ndspark.ml.evaluation.examples import ExampleRow, QueryExample
from ndspark.ml.evaluation.measuring import Measured
from ndspark.ml.evaluation.partial_result import DOCUMENT_COUNTS, PartialResult
from ndspark.ml.evaluation.partition import OutputKeeper, PartitionEvaluator, kept_rows
from ndspark.ml.evaluation.plan import EvaluationPlan
from ndspark.ml.evaluation.reducing import reduce_records
from ndspark.ml.evaluation.results import SearchFacts
from ndspark.ml.evaluation.roles import BASELINE
from ndspark.ml.evaluation.search import kept_outputs, keys, query_examples, ranking
from ndspark.ml.evaluation.search.judging import QueryJudge, RerankingJudge, SearchJudge
from ndspark.ml.evaluation.search.kept_outputs import OwnRowKeeper, ScoreKeeper, VectorKeeper
from ndspark.ml.evaluation.search.sampling import QuerySample
from ndspark.ml.evaluation.search_plan import SearchKind, SearchPlan
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.metrics.accumulator import ALL_ROWS
from ndspark.ml.metrics.search.query_mean import QueryMean
from ndspark.ml.metrics.search.relevance import RelevanceMetric
from ndspark.spark_ext import convert
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import traceless


class CorpusRows(NamedTuple):
    """A corpus's rows, the same rows spread out for scoring, and what the reports call them."""

    df: DataFrame
    repartitioned: DataFrame
    name: str


class _Ranked(NamedTuple):
    """Queries with their results, ready for the metrics of one judge."""

    judge: QueryJudge
    queries: DataFrame
    documents: DataFrame | None  # It has the id for each key. A reranker's keys are ids already.


class SearchRun:
    """One search. Making it checks the keys and chooses the sample, and runs no model."""

    def __init__(
        self,
        plan: EvaluationPlan,
        df: DataFrame,
        corpus: CorpusRows | None,
        slice_keys: Sequence[str | None],
    ) -> None:
        assert plan.search is not None
        self.plan, self.df, self.corpus = plan, df, corpus
        self.search: SearchPlan = plan.search
        self.slice_count = len(slice_keys)
        self.inputs = _input_columns(plan.feeders)
        metrics = self.search.metrics.items()
        self.relevance = {name: one for name, one in metrics if isinstance(one, RelevanceMetric)}
        self.agreement = {name: one for name, one in metrics if name not in self.relevance}
        self._check_keys()
        self.sample = None
        if self.agreement and self.search.kind is not SearchKind.RERANKING:
            options = plan.options
            self.sample = QuerySample.of(df, self.inputs, options.label, options.by, slice_keys)

    def _check_keys(self) -> None:
        options = self.plan.options
        corpus_key, query_key = options.search.corpus_key, options.search.query_key
        if self.corpus is not None and corpus_key is not None:
            keys.check_corpus_keys(self.corpus.df, corpus_key)
            if options.label is not None:
                keys.check_labels_name_documents(self.df, options.label, self.corpus.df, corpus_key)
        if query_key is not None:
            keys.check_some_query_has_an_order(self.df, query_key, self.inputs)
            if options.by is not None:
                keys.check_one_slice_per_query(self.df, query_key, options.by)

    def carried(self) -> Column:
        """Return what the pass over the table must carry with each row, for the `keeper`."""
        options = self.plan.options
        if self.corpus is not None and options.label is not None:
            return kept_outputs.carried_with_label(self.df, self.inputs, options.label)
        return kept_outputs.carried_with_key(self.inputs, options.search.query_key)

    def keeper(self, chunk_scorer: ChunkScorer) -> OutputKeeper:
        """Return what keeps the outputs of the pass over the table."""
        search = self.search
        if search.kind is SearchKind.RERANKING:
            return ScoreKeeper(search.task, search.outputs, has_grades=bool(self.relevance))
        if search.kind is SearchKind.CORPUS:
            return VectorKeeper(search.outputs, self.sample)
        assert self.sample is not None
        return OwnRowKeeper(
            search.outputs,
            sample=self.sample,
            task=search.task,
            scorers=chunk_scorer.scorers,
            text_column=self._text_column(),
        )

    def _text_column(self) -> str | None:
        """Return the column of texts, if that is all that the models take."""
        is_text = isinstance(self.df.schema[self.inputs[0]].dataType, T.StringType)
        has_tokenisers = all(feeder.routing.text for feeder in self.plan.feeders)
        return self.inputs[0] if len(self.inputs) == 1 and is_text and has_tokenisers else None

    def measure(self, kept: DataFrame, cached: ExitStack) -> tuple[Measured, SearchFacts]:
        """Rank and judge, given the rows that the `keeper` kept. `cached` frees what is cached."""
        documents, measured = kept, Measured({}, {}, PartialResult())
        if self.corpus is not None:
            documents, corpus_totals = self._embed_corpus(self.corpus, cached)
            measured.totals.merge(corpus_totals)
        widths = self._widths(documents)
        searched = None
        first_name = next(iter(self.search.metrics))
        for ranked in self._rank(kept, documents, len(set(widths)) == 1):
            judged = self._judge(ranked)
            shows_examples = first_name in ranked.judge.metrics
            examples = judged.totals.examples if shows_examples else []
            judged.totals.examples = self._describe(examples, ranked)
            measured = measured.joined(judged)
            if ranked.documents is not None and ranked.judge.metrics == self.agreement:
                searched = ranked.documents.count()
        return measured, self._facts(widths, searched)

    def _embed_corpus(
        self, corpus: CorpusRows, cached: ExitStack
    ) -> tuple[DataFrame, PartialResult]:
        """Return the documents' vectors, and their counts and the models' times."""
        inputs = _input_columns(self.search.corpus_feeders)
        carried = kept_outputs.carried_with_key(inputs, self.plan.options.search.corpus_key)
        columns, chunk_scorer = scoring_setup.prepare_corpus(self.plan, corpus.df, carried)
        evaluator = PartitionEvaluator(chunk_scorer, {}, keeper=VectorKeeper(self.search.outputs))
        records = measuring.cache(evaluator.run(corpus.repartitioned.select(*columns)), cached)
        totals = reduce_records(records, {})
        if not totals.counts["rows", ALL_ROWS]:
            if totals.error_message:
                raise UserError(
                    f"no document could be scored. One failed so: {totals.error_message}"
                )
            raise UserError("the corpus has no rows, or each has a null input.")
        of_documents = PartialResult(seconds=totals.seconds)
        for of_rows, name in DOCUMENT_COUNTS.items():
            of_documents.counts[name, ALL_ROWS] = totals.counts[of_rows, ALL_ROWS]
        return kept_rows(records), of_documents

    def _widths(self, documents: DataFrame) -> list[int]:
        """Return the length of each of two embedders' vectors, which their graphs need not say."""
        if len(self.search.measures) < 2:
            return []
        return list(documents.select(F.size("vector_0"), F.size("vector_1")).first() or ())

    def _rank(self, kept: DataFrame, documents: DataFrame, mixes: bool) -> Iterator[_Ranked]:
        """Labels and agreement each get their own search, since only the latter drops copies."""
        search, models = self.search, len(self.plan.models)
        if search.kind is SearchKind.RERANKING:
            queries = ranking.grouped_by_query(kept, models)
            yield _Ranked(RerankingJudge(search.task, search.metrics, models), queries, None)
            return

        def ranked(
            metrics: Mapping[str, QueryMean],
            queries: DataFrame,
            among: DataFrame,
            depths: list[int],
        ) -> _Ranked:
            found = ranking.search_all(queries, among, depths, search.measures, mixes)
            return _Ranked(SearchJudge(search.task, metrics, models, mixes), found, among)

        if self.relevance:
            depth = max(metric.k for metric in self.relevance.values())
            yield ranked(self.relevance, kept.drop("weight"), documents, [depth] * models)
        if self.agreement:
            own_rows = search.kind is SearchKind.OWN_ROWS
            queries = ranking.sampled_queries(kept).drop("judgements")
            queries = ranking.as_own_queries(queries) if own_rows else queries
            distinct = traceless.checkpoint(ranking.distinct_documents(documents))
            depths = ranking.agreement_depths(distinct.count(), own_rows)
            yield ranked(self.agreement, queries, distinct, depths)

    def _judge(self, ranked: _Ranked) -> Measured:
        metrics = ranked.judge.bound_metrics
        with_intervals = self.plan.interval_metrics(metrics)
        records = PartitionEvaluator(ranked.judge, metrics, with_intervals).run(ranked.queries)
        if with_intervals:  # A cache would keep all of a shuffle's partitions, however small.
            records = traceless.checkpoint(records)
        totals = reduce_records(records, metrics)
        # Agreement may have no query that counts, which the gate reports as too few rows.
        return measuring.measure(records, totals, metrics, with_intervals, self.slice_count)

    def _describe(self, examples: Sequence[ExampleRow], ranked: _Ranked) -> list[ExampleRow]:
        """Give the examples their queries' and their documents' texts or photos."""
        queries = [example for example in examples if isinstance(example, QueryExample)]
        if not queries:
            return []
        shown_keys = {result.key for query in queries for result in query.results}
        documents = ranked.documents
        if documents is None:
            ids = {key: int(key) for key in shown_keys}
        else:
            chosen = documents.where(F.col("key").isin(list(shown_keys))).select("key", "id")
            ids = {row.key: row.id for row in chosen.collect()}
        wanted = [*(query.id for query in queries), *ids.values()]
        rows = query_examples.look_up(self.df, self.inputs, _name_column(self.df, None), wanted)
        of_documents = rows
        if self.corpus is not None:
            name = _name_column(self.corpus.df, self.plan.options.search.corpus_key)
            inputs = _input_columns(self.search.corpus_feeders)
            of_documents = query_examples.look_up(self.corpus.df, inputs, name, ids.values())
        by_key = {key: of_documents[id_] for key, id_ in ids.items() if id_ in of_documents}
        if documents is None:  # A reranker's row has the query's text, and then the document's.
            by_key = {key: replace(row, texts=row.texts[-1:]) for key, row in by_key.items()}
        elif ranked.judge.metrics == self.relevance:  # Copies share an id, but have their own keys.
            by_key = {key: replace(row, name=key) for key, row in by_key.items()}
        return [
            query_examples.with_documents(self._with_query(query, rows[query.id]), by_key)
            for query in queries
            if query.id in rows
        ]

    def _with_query(self, example: QueryExample, row: ExampleRow) -> QueryExample:
        if self.search.kind is SearchKind.RERANKING:
            name = f"{self.plan.options.search.query_key}: {example.name}"
            return replace(example, name=name, texts=row.texts[:-1])
        texts = row.texts
        if example.is_opening and self._text_column() is not None:
            texts = tuple(map(self.search.task.search_query, texts))
        return replace(example, name=row.name, texts=texts, photo=row.photo)

    def _facts(self, widths: Sequence[int], searched: int | None) -> SearchFacts:
        options, feeders = self.plan.options.search, self.search.corpus_feeders
        text = feeders[BASELINE].routing.text if feeders else None
        return SearchFacts(
            kind=self.search.kind.value,
            corpus=self.corpus.name if self.corpus else None,
            corpus_key=options.corpus_key,
            corpus_input=_input_columns(feeders)[0] if feeders else None,
            corpus_prefix=(text.prompt or None) if text else None,
            query_key=options.query_key,
            measures=list(self.search.measures),
            widths=list(widths),
            searched=searched,
            sampled=self.sample is not None and not self.sample.is_whole,
        )


def _input_columns(feeders: Sequence[Feeder]) -> list[str]:
    return list(dict.fromkeys(name for feeder in feeders for name in feeder.columns.values()))


def _name_column(df: DataFrame, key: str | None) -> Column:
    name = key or scoring_setup.name_column(df)
    return F.lit(None) if name is None else convert.column(name)
