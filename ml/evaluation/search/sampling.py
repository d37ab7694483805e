"""Choose the rows by which an embedder's agreement is judged, so that its search stays bounded.

A row is chosen by its id alone, so the sample does not depend on partitioning or order. Small
slices get more than their share of the queries. Each query therefore has a *weight*, the number of
rows that it stands for, which keeps the mean of all the queries unbiased.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from ndspark.ml.evaluation import slices
from ndspark.ml.evaluation.search.keys import row_id
from ndspark.spark_ext import convert

MAX_QUERIES = 5_000
MIN_SLICE_QUERIES = 500  # So many can show that a slice is within one point.
MAX_SEARCHED_ROWS = 50_000  # With no corpus, the queries are searched for among so many rows.

_FRACTION_BITS = 53  # A float64 holds so many bits of an id exactly.


@dataclass(frozen=True)
class QuerySample:
    """The shares of a table's distinct rows that are chosen."""

    query_shares: np.ndarray  # There is one for each slice, or just one if there are no slices.
    searched_share: float

    @classmethod
    def of(
        cls,
        df: DataFrame,
        inputs: Sequence[str],
        label: str | None,
        by: str | None,
        slice_keys: Sequence[str | None],
    ) -> "QuerySample":
        """Count the distinct rows of each slice that have no null, and fit the shares to them."""
        for name in inputs if label is None else [*inputs, label]:
            df = df.where(convert.column(name).isNotNull())
        slice_key = F.lit("") if by is None else slices.key_column(by)
        distinct = df.select(slice_key.alias("slice"), row_id(inputs).alias("id")).distinct()
        by_key = {row.slice: row["count"] for row in distinct.groupBy("slice").count().collect()}
        counts = np.array([by_key.get(key, 1) for key in slice_keys or [""]])
        total = int(counts.sum())
        query_shares = np.maximum(MAX_QUERIES / total, MIN_SLICE_QUERIES / counts)
        return cls(np.minimum(query_shares, 1), min(MAX_SEARCHED_ROWS / total, 1))

    @property
    def is_whole(self) -> bool:
        """Whether every row is a query."""
        return bool((self.query_shares == 1).all())

    def weights(self, ids: np.ndarray, slice_ids: np.ndarray | None) -> np.ndarray:
        """Return each row's weight as a query, which is 0 if it is not chosen."""
        shares = self.query_shares[0 if slice_ids is None else slice_ids]
        return (_as_fractions(ids) < shares) / shares

    def is_searched(self, ids: np.ndarray) -> np.ndarray:
        """Say for each row whether a search among the table's own rows may find it."""
        return _as_fractions(ids) < self.searched_share


def _as_fractions(ids: np.ndarray) -> np.ndarray:
    return (ids % 2**_FRACTION_BITS) / 2**_FRACTION_BITS
