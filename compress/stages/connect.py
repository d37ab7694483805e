"""Open the user's data, and start whatever runs the job's tasks: Spark, or this process."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from ndspark.compress.data.sources import ArraySource, RowSource
from ndspark.compress.execution.runner import TaskRunner
from ndspark.compress.execution.stage_timings import StageTimings
from ndspark.compress.options import CompressionOptions
from ndspark.compress.stages.load import SourceModel
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.feeding.options import ScoringOptions


class InputData(NamedTuple):
    """The user's rows, and how their columns feed the model."""

    source: RowSource
    feeder: Feeder


@contextmanager
def connect(
    loaded: SourceModel, options: CompressionOptions, timings: StageTimings
) -> Iterator[tuple[InputData | None, TaskRunner]]:
    """Yield the data, if there is any, and the runner. Columns are checked before Spark starts."""
    data = None
    if _is_table(options.data):
        from ndspark.compress.execution.table import UserTable

        table = UserTable(options.data, options.spark)
        feeder = _feeder(loaded, table.columns, options)
        with timings.stage("spark"):
            source = table.scan(_session(options))
            runner = _spark_runner(source.spark, timings)
        data = InputData(source, feeder)
    else:
        if options.data is not None:
            arrays = ArraySource(options.data)
            data = InputData(arrays, _feeder(loaded, arrays.columns, options))
        with timings.stage("spark"):
            runner = _runner_without_table(options, timings)
    with closing(runner):
        yield data, runner


def _feeder(loaded: SourceModel, columns: list[str], options: CompressionOptions) -> Feeder:
    outline, _ = loaded.network.outline()
    return Feeder(
        outline,
        columns,
        options.inputs,
        label=options.label,
        pre=loaded.pre,
        options=ScoringOptions(prefix=options.prefix),
        strict=True,
    )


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
