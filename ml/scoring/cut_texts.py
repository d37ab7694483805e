"""Count the texts that are longer than a model's limit, without running the model."""

from collections.abc import Iterator

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.ml.answering.decoding import Types, decode
from ndspark.ml.feeding import raw
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.hub.text import TextPrep
from ndspark.ml.scoring.columns import feed
from ndspark.spark_ext.errors import UserError

_MAX_SPECIAL_TOKENS = 8
_MAX_TOKENS_PER_BYTE = 2  # A byte gives at most one token, but normalising can lengthen a text.


def count_cut_texts(df: DataFrame, feeder: Feeder) -> int:
    """Return how many rows have a text that is cut. Short rows are not even tokenised."""
    prep = feeder.routing.text
    if not prep or not prep.limit:
        return 0
    names = [feeder.columns[name] for name in feeder.routing.text_inputs]
    selected, types = feed(df, names)
    if not all(map(_holds_text, types.values())):
        return 0  # Token ids are never cut.
    # Each group of columns is tokenised as one text, and has the limit to itself.
    groups = [[name] for name in names] if feeder.task.compares_text_pairs else [names]

    def count_in_task(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        count = 0
        for batch in batches:
            for row in range(len(batch)):
                if _is_cut(batch.slice(row, 1), types, prep, groups):
                    count += 1
        yield pa.record_batch({"cut": [count]})

    texts = df.select(*selected)
    repeats = len(names) // len(types)  # It is 2 if one column is both texts of a pair.
    text_bytes = F.octet_length(F.concat_ws(" ", *texts.columns)) * repeats
    prompt_bytes = len(prep.prompt.encode())
    max_tokens = _MAX_TOKENS_PER_BYTE * (text_bytes + prompt_bytes) + _MAX_SPECIAL_TOKENS
    counts = texts.where(max_tokens > prep.limit).mapInArrow(count_in_task, "cut long")
    return counts.agg(F.sum("cut")).collect()[0][0] or 0


def _holds_text(data_type: T.DataType) -> bool:
    """Say whether a column holds texts or lists of words."""
    if isinstance(data_type, T.ArrayType):
        data_type = data_type.elementType
    return isinstance(data_type, T.StringType)


def _is_cut(row: pa.RecordBatch, types: Types, prep: TextPrep, groups: list[list[str]]) -> bool:
    """Say whether any text of one row is cut. A row that gets no outputs does not count."""
    try:
        cells, valid = decode(row.columns, types)
        if valid is not None:  # The row has a null.
            return False
        for group in groups:
            columns = [raw.RawColumn(name, cells[name]) for name in group]
            if raw.tokenize(prep, columns).facts[0].cut:
                return True
    except UserError:
        pass  # Scoring reports the row's error.
    return False
