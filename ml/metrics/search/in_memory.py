"""Judge a search whose vectors or scores are all in this process. Each query gets one value."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ndspark.ml.metrics.arrays import indices_by_value
from ndspark.ml.metrics.search.judgements import Judgements, key_text, no_key_found
from ndspark.ml.metrics.search.relevance import RelevanceMetric
from ndspark.ml.tasks import Task, search_agreement
from ndspark.ml.tasks.search_agreement import SearchResults
from ndspark.spark_ext.numeric.neighbours import top_k


class Embedded(NamedTuple):
    """One model's vectors, each `(rows, features)`. They must be finite."""

    queries: np.ndarray
    documents: np.ndarray


def relevance(
    metric: RelevanceMetric,
    vectors: Embedded,
    keys: Sequence[Any],
    judgements: Sequence[Judgements],
    measure: str = "cosine",
) -> np.ndarray:
    """Search the documents, which have these keys, and return the metric for each query."""
    texts = [key_text(key) for key in keys]
    judged = [key for of_query in judgements for key in of_query]
    if judged and texts and set(texts).isdisjoint(judged):
        raise no_key_found(judged[0], keys[0])
    # Of equal scores the search keeps the earlier document, and trec_eval the later key.
    order = sorted(range(len(texts)), key=texts.__getitem__, reverse=True)
    found = _search(vectors.queries, vectors.documents[order], metric.k, measure)
    key_by_row: dict[Hashable, str] = {row: texts[index] for row, index in enumerate(order)}
    named = (SearchResults([key_by_row[row] for row in rows], scores) for rows, scores in found)
    return np.array([metric.of_results(*pair) for pair in zip(named, judgements, strict=True)])


def agreement(
    task: Task,
    baseline: Embedded,
    candidate: Embedded,
    *,
    own_rows: bool,
    measure: str = "cosine",
    mixed: bool = False,
) -> np.ndarray:
    """Return each query's agreement. The two models may differ in width.

    With `own_rows`, each query may not find the document at its own position. It is that row's
    `task.search_query`, or the row itself if it is no text. Copies of a document are searched
    once, and all but the first copy of a query get NaN. With `mixed`, the candidate's queries
    search the baseline's documents.
    """
    queries, searches = _search_with_both(baseline, candidate, own_rows, measure, mixed)
    values = np.full(len(baseline.queries), np.nan)
    values[queries] = [task.search_agreement(before, after.keys) for before, after in searches]
    return values


def overlap(
    baseline: Embedded, candidate: Embedded, *, own_rows: bool, measure: str = "cosine"
) -> np.ndarray:
    """Return the share of each query's top ten that is kept, from the searches of `agreement`."""
    queries, searches = _search_with_both(baseline, candidate, own_rows, measure)
    values = np.full(len(baseline.queries), np.nan)
    values[queries] = [search_agreement.overlap(old.keys, new.keys) for old, new in searches]
    return values


def for_each_query(
    judge: Callable[..., float], query_keys: Sequence[Any] | np.ndarray, *columns: np.ndarray
) -> np.ndarray:
    """Call `judge` with each query's rows of the columns, in the order of the queries' first rows.

    For a reranker it is `metric.of_scores` with scores and grades, or `task.order_agreement` with
    both models' scores.
    """
    number_by_key: dict[Any, int] = {}
    numbers = [number_by_key.setdefault(key, len(number_by_key)) for key in query_keys]
    groups = indices_by_value(np.array(numbers)) if numbers else []
    return np.array([judge(*(column[rows] for column in columns)) for rows in groups])


def _search_with_both(
    baseline: Embedded, candidate: Embedded, own_rows: bool, measure: str, mixed: bool = False
) -> tuple[np.ndarray, list[tuple[SearchResults, SearchResults]]]:
    """Return the positions of the distinct queries, and both models' results for each."""
    documents = _distinct(baseline.documents)
    if own_rows:
        queries, exclude = documents, np.arange(len(documents))
        shared = queries[_is_repeated(baseline.queries[queries])]
        baseline, candidate = _as_own_queries(baseline, shared), _as_own_queries(candidate, shared)
    else:
        queries, exclude = _distinct(baseline.queries), None
    if mixed:
        candidate = Embedded(candidate.queries, baseline.documents)
    depth = search_agreement.depth(len(documents) - own_rows)
    before, after = (
        _search(model.queries[queries], model.documents[documents], k, measure, exclude)
        for model, k in ((baseline, depth), (candidate, search_agreement.TOP))
    )
    return queries, list(zip(before, after, strict=True))


def _distinct(vectors: np.ndarray) -> np.ndarray:
    """Return the position of each distinct vector's first copy, in order."""
    _, firsts = np.unique(search_agreement.fingerprints(vectors), return_index=True)
    return np.sort(firsts)


def _is_repeated(vectors: np.ndarray) -> np.ndarray:
    _, copy_of, counts = np.unique(
        search_agreement.fingerprints(vectors), return_inverse=True, return_counts=True
    )
    return counts[copy_of] > 1


def _as_own_queries(vectors: Embedded, rows: np.ndarray) -> Embedded:
    queries = vectors.queries.copy()
    queries[rows] = vectors.documents[rows]
    return Embedded(queries, vectors.documents)


def _search(
    queries: np.ndarray,
    documents: np.ndarray,
    k: int,
    measure: str,
    exclude: np.ndarray | None = None,
) -> list[SearchResults]:
    """Return each query's results, with the documents' positions as keys."""
    k = max(min(k, len(documents)), 1)
    found = top_k(queries, documents, k, measure=measure, exclude=exclude)
    return [
        SearchResults(positions[positions >= 0].tolist(), scores[positions >= 0])
        for positions, scores in zip(*found, strict=True)
    ]
