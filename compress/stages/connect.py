"""Open the user's data, and start whatever runs the job's tasks: Spark, or this process."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from ndspark.compress.data.sources import ArraySource, RowSource
from ndspark.compress.execution.runner import Runner
from ndspark.compress.execution.stage_timings import StageTimings
from ndspark.compress.options import CompressionOptions
from ndspark.compress.stages.load import LoadedModel
from ndspark.ml.feeding.feeder import Feeder


class InputData(NamedTuple):
    """The user's rows, and how their columns feed the model."""

    source: RowSource
    feeder: Feeder


@contextmanager
def connect(
    loaded: LoadedModel, options: CompressionOptions, timings: StageTimings
) -> Iterator[tuple[InputData | None, Runner]]:
    """Yield the data, if there is any, and the runner. Columns are checked before Spark starts."""
    data = None
    if options.data is not None:
        source = _open_source(options)
        outline, _ = loaded.network.outline()
        feeder = Feeder(
            outline,
            source.columns,
            options.inputs,
            label=options.label,
            pre=loaded.pre,
            strict=True,
        )
        data = InputData(source, feeder)
    with timings.stage("spark"):
        runner = _start_runner(data.source if data else None, options, timings)
    with closing(runner):
        yield data, runner


def _open_source(options: CompressionOptions) -> RowSource:
    if not _is_table(options.data):
        return ArraySource(options.data)
    from ndspark.compress.execution.table import TableSource

    return TableSource(options.data, options.spark)


def _is_table(data: Any) -> bool:
    """Say whether the data is a table's location or a DataFrame, without importing pyspark."""
    sql = sys.modules.get("pyspark.sql")
    return isinstance(data, str | os.PathLike) or bool(sql and isinstance(data, sql.DataFrame))


def _start_runner(source: Any, options: CompressionOptions, timings: StageTimings) -> Runner:
    is_table = _is_table(options.data)
    has_tasks = source is not None or options.eval_func is not None
    if not is_table and not (options.spark and has_tasks):
        # The user's `eval_func` need not be thread-safe, so it gets a single thread.
        return Runner(1 if options.eval_func else None, timings)
    from ndspark.compress.execution.spark import SparkRunner

    session = options.spark() if callable(options.spark) else options.spark
    return SparkRunner(source.start(session) if is_table else session, timings)
