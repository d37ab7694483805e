"""Try a plan on a DataFrame's first rows, so that the driver learns how the model must be run.

Every Spark task checks its own batches as well, but its warnings reach only its executor's log.
The dry run lets the user see them. It also shows whether the model has a batch axis, which decides
the types of the new columns.
"""

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame

from ndspark.ml.answering.decoding import Types, decode
from ndspark.ml.scoring.executor import Scorer
from ndspark.ml.scoring.peeking import first_rows
from ndspark.spark_ext.errors import UserError, explain_spark_errors
from ndspark.spark_ext.spark import counting

_ROWS = 8
_BATCH_SIZE = 4
_MAX_BATCHES = 4  # A few long texts that are read in windows can fill thousands.


def adjust_plan(df: DataFrame, scorer: Scorer, cut_texts_message: str | None = None) -> None:
    """Score the first rows, repeat any warnings here, and change the scorer's plan to match.

    The rows run on an executor, which has the execution provider, and can open the images that
    they name. A stream has no rows to try. `cut_texts_message` is for a session whose tasks cannot
    report their own counts of cut texts.
    """
    if df.isStreaming:
        return
    with explain_spark_errors():
        arrays, types = first_rows(df, scorer.columns, _ROWS)
        if not len(arrays[0]):
            return

        def run_task(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for _ in batches:
                report = _try_rows_recording_warnings(scorer, arrays, types)
                yield pa.record_batch({"report": [json.dumps(report)]})

        one_task = df.sparkSession.range(1, numPartitions=1)
        report = json.loads(one_task.mapInArrow(run_task, "report string").collect()[0][0])
    if "failure" in report and scorer.options.skips_bad_rows:
        # The job would go on, and might fill the whole table with nulls.
        report["warnings"].append(f"each of the first rows failed: {report['failure']}")
    for message in report["warnings"]:
        warnings.warn(message, stacklevel=2)
    if report.get("cut") and cut_texts_message and not counting.reaches_driver(df.sparkSession):
        warnings.warn(
            f"{cut_texts_message.format(report['cut'])} That is among the first {len(arrays[0])} "
            "rows, since Spark Connect cannot report the rest. The output 'cut' flags each one.",
            stacklevel=2,
        )
    if "state" in report:
        scorer.plan.restore(report["state"])


def _try_rows_recording_warnings(
    scorer: Scorer, arrays: Sequence[pa.Array], types: Types
) -> dict[str, Any]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        report = _try_rows(scorer, arrays, types)
    messages = [str(warning.message) for warning in caught if warning.category is UserWarning]
    return {**report, "warnings": messages}


def _try_rows(scorer: Scorer, arrays: Sequence[pa.Array], types: Types) -> dict[str, Any]:
    """Return the plan's "state" after these rows, or the first "failure" if none can be prepared.

    A bad row raises no error here. The user may yet filter it out, and if not, its task reports it.
    """
    plan = scorer.plan
    feeder = plan.feeder
    good_rows = []
    failures = []
    for row in range(len(arrays[0])):
        try:
            cells, _ = decode([array[row : row + 1] for array in arrays], types, feeder.pictures)
            feeder.batches(cells)
            good_rows.append(row)
        except UserError as error:
            failures.append(str(error))
    if not good_rows:
        return {"failure": failures[0]}

    cells, _ = decode([array.take(good_rows) for array in arrays], types, feeder.pictures)
    batch_size = min(plan.runner.effective_batch_size or _BATCH_SIZE, _BATCH_SIZE)
    batches = feeder.batches(cells, batch_size)
    plan.stacked = any(batch.stacked for batch in batches)
    shared_batches = [batch for batch in batches if len(batch.rows) > 1][:_MAX_BATCHES]
    if shared_batches:
        session = scorer.session()  # A model that cannot load is an error, whatever the rows.
        with suppress(UserError):
            plan.runner.run(session, shared_batches)
    return {"state": plan.state(), "cut": sum(facts.cut for facts in plan.facts(batches))}
