"""The arithmetic of judging a search, for `evaluate`, `compare` and `compress` alike.

A query's value depends on many rows, so it is not observed chunk by chunk as other metrics are. The
caller searches, on Spark or with `in_memory`, and gets *one value for each query*: from a
`relevance.RelevanceMetric` with the labels that `judgements` reads, or with no labels from the
model's task. NaN stands for a query that does not count. `query_mean` then gives the mean of those
values, and its intervals.
"""

__all__: list[str] = []
