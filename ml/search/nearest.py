"""`nearest` adds each row's nearest neighbours to a DataFrame, as a new column."""

from pyspark.sql import DataFrame

from ndspark.ml.scoring.provenance import check_related
from ndspark.ml.search.joining import add_neighbours
from ndspark.ml.search.options import NeighbourOptions
from ndspark.ml.search.sides import column_field
from ndspark.spark_ext.convert import check_frame

NEIGHBOURS_COLUMN = "neighbours"


def nearest(
    queries: DataFrame,
    corpus: DataFrame | None = None,
    *,
    corpus_key: str,
    column: str = "embedding",
    k: int = 10,
    min_score: float | None = None,
    measure: str = "cosine",
) -> DataFrame:
    """Return `queries` with `neighbours`: a list of the `key` and `score` of the nearest rows.

    The list holds the `k` best rows of `corpus`, the best first, and ties go to the smaller key.
    With no corpus, it holds each row's best among the other rows. `min_score` leaves out the rows
    that score less, which finds near-duplicates.

    `column` holds the vectors in both tables, as arrays, lists of numbers or MLlib vectors. A null
    or empty vector gets an empty list, and is nobody's neighbour. `corpus_key` is a column with a
    different value in each row. `measure` is "cosine", "dot", or "l2", whose score is minus the
    distance. Two columns that `predict` made with unrelated models are refused.

    The search is exact, and runs during the call, which computes each table once. The result stays
    on the executors' disks for as long as a DataFrame refers to it.
    """
    options = NeighbourOptions(k, measure, min_score)
    check_frame(queries)
    if corpus is not None:
        check_frame(corpus)
        check_related(
            column_field(queries.schema, column, "the queries"),
            column_field(corpus.schema, column, "the corpus"),
            way_out=f"drop the record, with queries.withMetadata({column!r}, {{}})",
        )
    return add_neighbours(
        queries,
        corpus,
        options,
        query_column=column,
        corpus_column=column,
        corpus_key=corpus_key,
        name=NEIGHBOURS_COLUMN,
    )
