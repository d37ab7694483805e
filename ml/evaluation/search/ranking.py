"""From the kept vectors or scores, make a DataFrame that has a row for each query.

After a search, a query's row has a column `found_N` of keys and scores for each model, and
`found_mixed` for the candidate's query among the baseline's documents.
"""

from collections.abc import Sequence

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from ndspark.ml.evaluation.roles import BASELINE, CANDIDATE
from ndspark.ml.search.joining import add_neighbours
from ndspark.ml.search.options import NeighbourOptions
from ndspark.ml.tasks import search_agreement

MIXED = "found_mixed"


def search_all(
    queries: DataFrame,
    documents: DataFrame,
    depths: Sequence[int],
    measures: Sequence[str],
    mixes: bool,
) -> DataFrame:
    """Search with each model, to its depth. With `mixes`, search with the two together as well."""
    searches = {f"found_{index}": (index, index) for index in range(len(measures))}
    if mixes:
        searches[MIXED] = CANDIDATE, BASELINE
    for name, (of_queries, of_documents) in searches.items():
        options = NeighbourOptions(
            k=depths[of_queries], measure=measures[of_documents], larger_keys_first=True
        )
        queries = add_neighbours(
            queries,
            documents,
            options,
            query_column=f"vector_{of_queries}",
            corpus_column=f"vector_{of_documents}",
            corpus_key="key",
            name=name,
        )
    return queries.drop(*(f"vector_{index}" for index in range(len(measures))))


def agreement_depths(documents: int, own_rows: bool) -> list[int]:
    """Return how many results each model must find. Among its own rows, one is the query's row."""
    depths = search_agreement.depth(documents - own_rows), search_agreement.TOP
    return [max(depth + own_rows, 1) for depth in depths]


def distinct_documents(vectors: DataFrame) -> DataFrame:
    """Keep one of the documents that the baseline cannot tell apart, under their fingerprint."""
    rows = _first_copies(vectors.select("id", "vector_fingerprint", "vector_0", "vector_1"))
    return rows.withColumn("key", F.col("vector_fingerprint").cast("string"))


def sampled_queries(vectors: DataFrame) -> DataFrame:
    """Return the queries of the sample, with one of each set of copies in a slice."""
    return _first_copies(vectors.where(F.col("weight") > 0), "slice")


def as_own_queries(rows: DataFrame) -> DataFrame:
    """Give each sampled row its query's vectors, and as `own_key` the key that it may not find.

    Rows that differ but have the same query, as under a standard heading, keep their own vectors.
    """
    same_query = Window.partitionBy("query_fingerprint")
    fingerprint = F.col("vector_fingerprint")
    is_shared = F.min(fingerprint).over(same_query) != F.max(fingerprint).over(same_query)
    vectors = [
        F.when(is_shared, F.col(f"vector_{index}"))
        .otherwise(F.col(f"query_{index}"))
        .alias(f"vector_{index}")
        for index in (BASELINE, CANDIDATE)
    ]
    own_key = fingerprint.cast("string").alias("own_key")
    return rows.select("id", "slice", "weight", own_key, is_shared.alias("is_whole"), *vectors)


def grouped_by_query(scores: DataFrame, models: int) -> DataFrame:
    """Gather a reranker's rows of each query into the list `rows`, in an order of their own."""
    row = F.struct("id", "grade", *(f"score_{index}" for index in range(models)))
    return scores.groupBy("key", "slice").agg(F.array_sort(F.collect_list(row)).alias("rows"))


def _first_copies(rows: DataFrame, *within: str) -> DataFrame:
    """Of the rows that share a fingerprint, keep the one with the lowest id."""
    first = F.min_by(F.struct(*rows.columns), "id").alias("first")
    return rows.groupBy("vector_fingerprint", *within).agg(first).select("first.*")
