"""Plan a search and run its jobs: send one side to the tasks in pieces, and stream the other.

A side that is one piece is sent whole. Otherwise the side with fewer pieces is sent, and each
piece is a round of its own, so that the disk holds nothing that grows with the number of pairs.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.ml.search import tasks
from ndspark.ml.search.decoding import ID, KEY, VECTOR, VectorDecoder
from ndspark.ml.search.keys import check_keys, key_type
from ndspark.ml.search.options import NeighbourOptions
from ndspark.ml.search.results import in_key_order
from ndspark.ml.search.sides import Side
from ndspark.ml.search.tasks import LIST, PieceSearch
from ndspark.spark_ext import register
from ndspark.spark_ext.errors import UserError, explain_spark_errors
from ndspark.spark_ext.spark import sessions, traceless
from ndspark.spark_ext.spark.overrides import override_settings
from ndspark.spark_ext.versions import arrow_udf

_BROADCAST_RESULTS = 2**18  # Up to so many neighbours are joined to the queries with no shuffle.
_BATCH_SETTING = "spark.sql.execution.arrow.maxRecordsPerBatch"
_MIN_BATCH_ROWS = 16


def add_neighbours(
    queries: DataFrame,
    corpus: DataFrame | None,
    options: NeighbourOptions,
    *,
    query_column: str,
    corpus_column: str,
    corpus_key: str,
    name: str,
) -> DataFrame:
    """Do the work of `nearest`, but for the check of the models. The new column is `name`."""
    limits = options.limits
    if corpus is None:
        query_side = corpus_side = Side.of(queries, "the table", query_column, corpus_key, limits)
    else:
        query_side = Side.of(queries, "the queries", query_column, None, limits)
        corpus_side = Side.of(corpus, "the corpus", corpus_column, corpus_key, limits).narrowed()
    if name.lower() in map(str.lower, queries.columns):
        raise UserError(f"the queries already have a column {name!r}. Rename it or drop it.")
    keys = key_type(corpus_key, (queries if corpus is None else corpus).schema[corpus_key].dataType)

    register(queries.sparkSession)
    with explain_spark_errors():
        query_side = query_side.stored()
        search = _Search(query_side, corpus is None, corpus_key, keys, options, name)
        return search.run(query_side if corpus is None else corpus_side).drop(query_side.id_name)


@dataclass(frozen=True)
class _Search:
    """The jobs that add the column `name` to the stored queries."""

    queries: Side
    is_one_table: bool
    key_name: str
    key_type: T.DataType
    options: NeighbourOptions
    name: str

    def run(self, corpus: Side) -> DataFrame:
        if self.queries.widest is None:
            return self._with_no_neighbours()
        # For few queries, to store and measure the corpus would cost more than it could save.
        is_few = self.queries.rows <= self.options.limits.few_rows
        fits_memory = self._query_pieces == 1 and self.options.k <= self.options.limits.results
        if is_few and fits_memory and not self.is_one_table:
            with self._small_batches():
                return self._send_queries(corpus)

        corpus = corpus if self.is_one_table else corpus.stored()
        if corpus.widest is None:
            return self._with_no_neighbours()
        search = replace(self, options=replace(self.options, k=min(self.options.k, corpus.rows)))
        with search._small_batches():
            return search._send_smaller_side(corpus)

    def _send_smaller_side(self, corpus: Side) -> DataFrame:
        corpus_pieces = math.ceil(corpus.rows / corpus.piece_rows)
        if corpus_pieces == 1:
            return self._send_whole_corpus(corpus)
        if corpus_pieces < self._query_pieces:
            return self._send_corpus(corpus, corpus_pieces)
        piece_rows = self.queries.rows // self._query_pieces
        return self._send_queries(_streamed(corpus, piece_rows, self._query_pieces))

    def _send_queries(self, corpus: Side) -> DataFrame:
        """Let each task search its part of the corpus, and then merge the tasks' results."""
        results: list[DataFrame] = []
        for table in self.queries.pieces(self._query_pieces):
            if piece := self._decoder(self.queries).decode(table.to_batches()):
                search = PieceSearch(piece, self._decoder(corpus), self.options, self.is_one_table)
                task = functools.partial(search.search_corpus, lists_keys=not results)
                results.append(self._merged(corpus.frame.mapInArrow(task, self._list_rows_type)))
        return self._joined(functools.reduce(DataFrame.union, results))

    def _send_whole_corpus(self, corpus: Side) -> DataFrame:
        """Compute each query's neighbours where it lies. Its other columns stay in the JVM."""
        (table,) = corpus.pieces(1)
        check_keys(table[KEY].combine_chunks(), self.key_name)
        queries = self.queries.spread(corpus.rows, keeps_order=True)
        neighbours = self._neighbours_in(table, corpus, queries)
        return traceless.checkpoint(queries.frame.withColumn(self.name, neighbours))

    def _send_corpus(self, corpus: Side, piece_count: int) -> DataFrame:
        """Search one piece of the corpus after another, and merge each result with the last."""
        no_id, no_key, no_list = (F.lit(None).cast(f.dataType) for f in self._list_rows_type)
        best = corpus.frame.select(no_id.alias(ID), corpus.key.alias(KEY), no_list.alias(LIST))
        queries = _streamed(self.queries, corpus.rows // piece_count, piece_count)
        for table in corpus.pieces(piece_count):
            found = queries.frame.select(ID, no_key, self._neighbours_in(table, corpus, queries))
            best = self._merged(best.union(found))
        return self._joined(best)

    def _neighbours_in(self, table: pa.Table, corpus: Side, queries: Side) -> Column:
        """Return each query's neighbours among these rows of the corpus."""
        piece = self._decoder(corpus).decode(table.to_batches())
        if piece is None:
            return self._empty_list
        piece = in_key_order(piece, self.options)
        search = PieceSearch(piece, self._decoder(queries), self.options, self.is_one_table)

        def nearest(arguments: Iterator[pa.Array]) -> Iterator[pa.Array]:
            batches = (pa.record_batch(list(arrays), [ID, KEY, VECTOR]) for arrays in arguments)
            yield from search.search_piece(batches)

        return arrow_udf(nearest, self._list_type)(*queries.arguments)

    def _merged(self, list_rows: DataFrame) -> DataFrame:
        """Compute one list for each query that has neighbours, and refuse a key that repeats."""
        task = functools.partial(tasks.merge_sorted, options=self.options, key_name=self.key_name)
        shuffled = list_rows.repartition(sessions.cores(self._spark), ID, KEY)
        merged = shuffled.sortWithinPartitions(ID, KEY).mapInArrow(task, self._list_rows_type)
        return traceless.checkpoint(merged)

    def _joined(self, list_rows: DataFrame) -> DataFrame:
        id_name = self.queries.id_name
        lists = list_rows.select(F.col(ID).alias(id_name), F.col(LIST).alias(self.name))
        is_small = self.queries.rows * self.options.k <= _BROADCAST_RESULTS
        lists = lists.hint("broadcast" if is_small else "merge")
        joined = self.queries.frame.join(lists, id_name, "left")
        return joined.withColumn(self.name, F.coalesce(self.name, self._empty_list))

    def _with_no_neighbours(self) -> DataFrame:
        return self.queries.frame.withColumn(self.name, self._empty_list)

    def _decoder(self, side: Side) -> VectorDecoder:
        widest = self.queries.widest
        assert widest is not None
        example = self.queries.column.place(widest.widest_key)
        options = self.options
        return VectorDecoder(side.column, widest.width, example, options.measure, options.limits)

    def _small_batches(self) -> AbstractContextManager[None]:
        """Bound the batches that Spark sends to Python, which it sizes only by their rows."""
        rows = min(self._decoder(self.queries).block_rows // 4, self.options.queries_at_once)
        rows = max(rows, _MIN_BATCH_ROWS)
        configured = int(self._spark.conf.get(_BATCH_SETTING))  # type: ignore[arg-type]
        rows = min(rows, configured) if configured > 0 else rows
        return override_settings(self._spark, {_BATCH_SETTING: str(rows)})

    @property
    def _query_pieces(self) -> int:
        piece_rows = min(self.queries.piece_rows, self.options.queries_at_once)
        return math.ceil(self.queries.rows / piece_rows)

    @property
    def _spark(self) -> SparkSession:
        return self.queries.frame.sparkSession

    @property
    def _list_type(self) -> T.ArrayType:
        return T.ArrayType(T.StructType().add("key", self.key_type).add("score", T.DoubleType()))

    @property
    def _list_rows_type(self) -> T.StructType:
        ids_and_keys = T.StructType().add(ID, T.LongType()).add(KEY, self.key_type)
        return ids_and_keys.add(LIST, self._list_type)

    @property
    def _empty_list(self) -> Column:
        return F.array().cast(self._list_type)


def _streamed(side: Side, piece_rows: int, rounds: int) -> Side:
    """Return the columns of a stored side that its tasks read in each round, evenly spread."""
    streamed = side.spread(piece_rows * rounds, keeps_order=False).narrowed()
    return streamed.stored() if rounds > 1 else streamed
