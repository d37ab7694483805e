"""The keys of rows, documents and queries, and their checks before any model runs."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from ndspark.ml.evaluation import slices
from ndspark.ml.metrics.search.judgements import no_key_found, read_judgements
from ndspark.spark_ext import convert
from ndspark.spark_ext.errors import UserError


def row_id(input_columns: Iterable[str]) -> Column:
    """Return the hash of a row's inputs, which is the same in any partition and at any place."""
    return F.xxhash64(*map(convert.column, input_columns))


def as_text(key: str) -> Column:
    return convert.column(key).cast("string")


def check_corpus_keys(corpus: DataFrame, key: str) -> None:
    """Refuse a key that is null, or that several documents have."""
    counts = corpus.groupBy(as_text(key).alias("key")).count()
    bad = counts.where(F.col("key").isNull() | (F.col("count") > 1)).orderBy("key").first()
    if bad is not None:
        found = "is null" if bad.key is None else f"has the key {bad.key!r:.60}"
        raise UserError(
            f"the corpus's column {key!r} {found} in {bad['count']:,} of its rows. Expected a "
            "different key for each document. Drop those rows, or choose another column."
        )


def check_labels_name_documents(df: DataFrame, label: str, corpus: DataFrame, key: str) -> None:
    """Refuse labels of which not one names a document. Some may well name none."""
    labelled = df.select(convert.column(label)).mapInArrow(_labelled_keys, "key string")
    documents = corpus.select(as_text(key).alias("key"))
    if not labelled.join(documents, "key", "semi").isEmpty():
        return
    label_key, corpus_key = (
        keys.agg(F.min("key")).collect()[0][0] for keys in (labelled, documents)
    )
    if corpus_key is None:
        raise UserError("the corpus has no rows, so there is nothing to search.")
    if label_key is None:
        raise UserError(f"there are no queries, or each has a null or empty label in {label!r}.")
    raise no_key_found(label_key, corpus_key)


def _labelled_keys(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        keys = {key for label in batch.column(0).to_pylist() for key in read_judgements(label)}
        yield pa.record_batch({"key": pa.array(list(keys), pa.string())})


def check_one_slice_per_query(df: DataFrame, query_key: str, by: str) -> None:
    """Refuse a column of slices that has several values in the rows of one query."""
    pairs = df.select(as_text(query_key).alias("key"), slices.key_column(by).alias("slice"))
    counts = pairs.dropna(subset="key").distinct().groupBy("key").count()
    bad = counts.where(F.col("count") > 1).orderBy("key").first()
    if bad is not None:
        raise UserError(
            f"column {by!r} has {bad['count']:,} values in the rows where {query_key} is "
            f"{bad.key!r:.60}. A slice holds whole queries, so slice by a column that describes "
            "the query, and not its documents."
        )
