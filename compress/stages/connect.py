"""Open the user's data, and start whatever runs the job's tasks: Spark, or this process."""

import functools
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from ndspark.compress.data.sources import ArraySource, FedTable, RowSource
from ndspark.compress.execution.runner import TaskRunner
from ndspark.compress.execution.stage_timings import StageTimings
from ndspark.compress.options import CompressionOptions
from ndspark.compress.stages.load import SourceModel
from ndspark.ml.evaluation.search_options import SearchOptions
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.spark_ext.errors import UserError

if TYPE_CHECKING:
    from ndspark.compress.execution.table import UserTable

OpenTable: TypeAlias = "ArraySource | UserTable"  # Its columns are known, and no row is read yet.


class InputData(NamedTuple):
    """The user's tables."""

    rows: FedTable  # With a corpus, these are the queries.
    corpus: FedTable | None


@contextmanager
def connect(
    loaded: SourceModel, options: CompressionOptions, timings: StageTimings
) -> Iterator[tuple[InputData | None, TaskRunner]]:
    """Yield the data, if there is any, and the runner. Columns are checked before Spark starts."""
    tables = [_open(one, options) for one in (options.data, options.corpus) if one is not None]
    feeders = _feeders(loaded, tables, options) if tables else []
    with timings.stage("spark"):
        sources, session = _scan(tables, options)
        if session is None:
            runner = _runner_without_table(options, timings)
        else:
            runner = _spark_runner(session, timings)
    with closing(runner):
        yield _input_data(sources, feeders, options), runner


def _open(data: Any, options: CompressionOptions) -> OpenTable:
    if not _is_table(data):
        return ArraySource(data)
    from ndspark.compress.execution.table import UserTable

    return UserTable(data, options.spark)


def _scan(tables: Sequence[OpenTable], options: CompressionOptions) -> tuple[list[RowSource], Any]:
    """Return the source of each table's rows, and the session of any that Spark reads."""
    on_spark = [table for table in tables if not isinstance(table, ArraySource)]
    session: Any = None
    if on_spark:
        from ndspark.compress.execution.table import session_for

        session = session_for(on_spark, lambda: _session(options))
    return [one if isinstance(one, ArraySource) else one.scan(session) for one in tables], session


def _input_data(
    sources: Sequence[RowSource], feeders: Sequence[Feeder], options: CompressionOptions
) -> InputData | None:
    if not sources:
        return None
    corpus = None if options.corpus is None else FedTable(sources[1], feeders[1])
    source, feeder = sources[0], feeders[0]
    has_queries = corpus is not None or (feeder.task.agrees_by_search and not options.query_key)
    if has_queries and isinstance(source, ArraySource):
        # Queries often repeat, and a copy of a held-out query must not be fitted on.
        source = source.without_copies()
    return InputData(FedTable(source, feeder), corpus)


def _feeders(
    loaded: SourceModel, tables: Sequence[OpenTable], options: CompressionOptions
) -> list[Feeder]:
    """Return the feeder of the data, and of any corpus, which is the second table."""
    outline, _ = loaded.network.outline()
    search = options.search
    search.check_columns(tables[0].columns, tables[-1].columns, options.label)
    feed = functools.partial(Feeder, outline, pre=loaded.pre, strict=True)
    own_columns = tables[0].columns
    if options.inputs is None:  # As with the label, the only other column is then the input.
        own_columns = [name for name in own_columns if name != options.query_key]
    of_data = ScoringOptions(prefix=options.prefix)
    feeder = feed(own_columns, options.inputs, label=options.label, options=of_data)
    if search.corpus is None:
        return [feeder]
    inputs = _corpus_inputs(feeder, tables[0], tables[1], search)
    of_corpus = ScoringOptions(prefix=options.corpus_prefix)
    return [feeder, feed(tables[1].columns, inputs, options=of_corpus)]


def _corpus_inputs(
    feeder: Feeder, queries: OpenTable, corpus: OpenTable, search: SearchOptions
) -> dict[str, str]:
    """Return the corpus's column for each input. All but the first have the queries' names."""
    if len(feeder.routing.text_inputs) == 2:
        raise UserError(
            "a corpus is searched by an embedder, one text at a time, and the model is fed pairs. "
            "Name only the queries' column as the input. For a reranker, give query_key instead."
        )
    name, column = next(iter(feeder.columns.items()))
    candidates = corpus.columns
    if not isinstance(queries, ArraySource) and not isinstance(corpus, ArraySource):
        candidates = [
            one
            for one in candidates
            if one in (name, column) or corpus.type_of(one) is queries.type_of(column)
        ]
    return {**feeder.columns, name: search.corpus_column(candidates, column, name)}


def _is_table(data: Any) -> bool:
    """Say whether the data is a table's location or a DataFrame, without importing pyspark."""
    sql = sys.modules.get("pyspark.sql")
    return isinstance(data, str | os.PathLike) or bool(sql and isinstance(data, sql.DataFrame))


def _runner_without_table(options: CompressionOptions, timings: StageTimings) -> TaskRunner:
    """Use Spark only if the user gave it, and the job has tasks to run."""
    has_tasks = options.data is not None or options.eval_func is not None
    if options.spark and has_tasks:
        return _spark_runner(_session(options), timings)
    # The user's `eval_func` need not be thread-safe, so it gets a single thread.
    return TaskRunner(1 if options.eval_func else None, timings)


def _session(options: CompressionOptions) -> Any:
    """Return the user's Spark session, starting it if they gave a function. It may be None."""
    return options.spark() if callable(options.spark) else options.spark


def _spark_runner(session: Any, timings: StageTimings) -> TaskRunner:
    from ndspark.compress.execution.spark import SparkRunner

    return SparkRunner(session, timings)
