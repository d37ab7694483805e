"""The keys of rows, documents and queries, and their checks before any model runs."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.ml.evaluation import slices
from ndspark.ml.evaluation.search_options import equal_rows_in_each_query, one_row_per_query
from ndspark.ml.metrics.search.judgements import no_key_found, read_judgements
from ndspark.spark_ext import convert
from ndspark.spark_ext.errors import UserError


def row_id(input_columns: Iterable[str]) -> Column:
    """Return the hash of a row's inputs, which is the same in any partition and at any place."""
    return F.xxhash64(*map(convert.column, input_columns))


def as_text(key: str) -> Column:
    return convert.column(key).cast("string")


def relevance_labels(df: DataFrame, label: str) -> Column:
    """Return the labels that name documents, with a struct of grades as a map of those not null.

    Such a struct has a field for the documents of every query, which may be thousands.
    """
    column, data_type = convert.column(label), df.schema[label].dataType
    fields = data_type.fields if isinstance(data_type, T.StructType) else []
    if fields and all(isinstance(field.dataType, T.NumericType) for field in fields):
        return F.from_json(F.to_json(column, {"ignoreNullFields": "true"}), "map<string,double>")
    return column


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
    labelled = df.select(relevance_labels(df, label)).mapInArrow(_labelled_keys, "key string")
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


def check_some_query_has_an_order(df: DataFrame, query_key: str, inputs: Sequence[str]) -> None:
    """Refuse a table in which the model could not tell any two rows of a query apart."""
    rows = df.select(as_text(query_key).alias("key"), row_id(inputs).alias("id")).dropna()
    differs = (F.min("id") != F.max("id")).alias("differs")
    queries = rows.groupBy("key").agg(differs, F.count("id").alias("rows"))
    some_differ, most_rows = queries.agg(F.max("differs"), F.max("rows")).collect()[0]
    if most_rows == 1:
        raise one_row_per_query(query_key)
    if some_differ is False:  # It is None for a table with no queries, which is refused later.
        raise equal_rows_in_each_query(inputs)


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
