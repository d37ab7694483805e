"""Count the texts that are longer than a model's limit, without running the model.

A job counts this way, and not in the tasks that score, so that its figure is exact even if Spark
runs a task twice, and on Spark Connect too.
"""

from collections.abc import Iterator

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.ml.answering.chunks import text_sizes
from ndspark.ml.answering.decoding import Types, decode
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.scoring.columns import feed
from ndspark.spark_ext.errors import UserError

_MAX_SPECIAL_TOKENS = 8
_MAX_TOKENS_PER_BYTE = 2  # A byte gives at most one token, but normalising can lengthen a text.
_MAX_TEXT_BYTES = 2**17  # No more text than this is tokenised at once, unless it is one row's.
_MAX_ROWS = 64


def count_cut_texts(df: DataFrame, feeder: Feeder) -> int:
    """Return how many rows have a text that is cut. Short rows are not even tokenised."""
    prep = feeder.routing.text
    if not prep or not feeder.text_room:
        return 0
    selected, types = feed(df, feeder.columns.values())
    names = [feeder.columns[name] for name in feeder.routing.text_inputs]
    if not all(_holds_text(types[name]) for name in names):
        return 0  # Token ids are never cut.

    def count_in_task(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        count = sum(_count_in_rows(batch, types, feeder) for batch in batches)
        yield pa.record_batch({"cut": [count]})

    rows = df.select(*selected)
    sent_names = dict(zip(types, rows.columns, strict=True))
    text_bytes = F.octet_length(F.concat_ws(" ", *(sent_names[name] for name in names)))
    prompt_bytes = len(prep.prompt.encode())
    max_tokens = _MAX_TOKENS_PER_BYTE * (text_bytes + prompt_bytes) + _MAX_SPECIAL_TOKENS
    counts = rows.where(max_tokens > feeder.text_room).mapInArrow(count_in_task, "cut long")
    return counts.agg(F.sum("cut")).collect()[0][0] or 0


def _holds_text(data_type: T.DataType) -> bool:
    """Say whether a column holds texts or lists of words."""
    if isinstance(data_type, T.ArrayType):
        data_type = data_type.elementType
    return isinstance(data_type, T.StringType)


def _count_in_rows(rows: pa.RecordBatch, types: Types, feeder: Feeder) -> int:
    """Count the rows that are cut. Rows that are too many, or include a bad one, are halved."""
    text_bytes = sum(text_sizes(column).sum() for column in rows.columns)
    if len(rows) <= 1 or (len(rows) <= _MAX_ROWS and text_bytes <= _MAX_TEXT_BYTES):
        try:
            cells, _ = decode(rows.columns, types, feeder.pictures)
            return sum(facts.cut for facts in feeder.facts(feeder.batches(cells)))
        except UserError:
            if len(rows) <= 1:
                return 0  # It gets no outputs, and scoring reports its error.
    halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    return sum(_count_in_rows(half, types, feeder) for half in halves)
