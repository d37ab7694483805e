"""nDCG, reciprocal rank and recall of one query's results, as trec_eval defines them.

A document is relevant if its grade is above 0, and its gain is then the grade itself.
"""

import math
import re
from collections.abc import Callable

import numpy as np

from ndspark.ml.metrics.search.judgements import Judgements, key_text
from ndspark.ml.metrics.search.query_mean import QueryMean
from ndspark.ml.tasks.search_agreement import SearchResults, dcg, order_by_score
from ndspark.spark_ext.errors import UserError

_NAME = re.compile(r"(?P<kind>ndcg|mrr|recall)@(?P<k>[1-9][0-9]*)")
# These are other tools' spellings, such as "ndcg_cut_10", and names with no usable k.
_NEAR_NAME = re.compile(r"(?i)(?P<kind>ndcg|mrr|recall(?=@|_?(at_?)?\d))(@|_cut|_at|[_.\d]|$).*")


def _ndcg(found: np.ndarray, relevant: np.ndarray, k: int) -> float:
    return dcg(found) / dcg(np.sort(relevant)[::-1][:k])


def _reciprocal_rank(found: np.ndarray, relevant: np.ndarray, k: int) -> float:
    return 1 / (int(np.argmax(found > 0)) + 1) if found.any() else 0.0


def _recall(found: np.ndarray, relevant: np.ndarray, k: int) -> float:
    return np.count_nonzero(found) / len(relevant)


# Each takes the gains of the first k results, and those of all the relevant documents.
_FORMULAS: dict[str, Callable[[np.ndarray, np.ndarray, int], float]] = {
    "ndcg": _ndcg,
    "mrr": _reciprocal_rank,
    "recall": _recall,
}


class RelevanceMetric(QueryMean):
    """`ndcg@k`, `mrr@k` or `recall@k`. It needs the first `k` results of each query."""

    undefined = "no query has a label. Expected the keys of its relevant documents, or grades."

    def __init__(self, name: str) -> None:
        super().__init__(name)
        match = _NAME.fullmatch(name)
        assert match is not None, name
        self.kind, self.k = match["kind"], int(match["k"])

    def of_results(self, results: SearchResults, judgements: Judgements) -> float:
        """Return a query's value, or NaN if none of its documents is judged.

        Among equal scores the key that is last as text comes first, as in trec_eval.
        """
        if not judgements:
            return math.nan
        ranked = sorted(zip(results.scores, map(key_text, results.keys), strict=True), reverse=True)
        found = [judgements.get(key, 0.0) for _, key in ranked[: self.k]]
        return self._value(np.array(found), np.array(list(judgements.values())))

    def of_scores(self, scores: np.ndarray, grades: np.ndarray) -> float:
        """Return a query's value from the score and the grade of each of its rows."""
        return self._value(grades[order_by_score(scores, grades)[: self.k]], grades)

    def _value(self, found: np.ndarray, grades: np.ndarray) -> float:
        relevant = grades[grades > 0]
        if not len(relevant):
            return 0.0
        return _FORMULAS[self.kind](np.maximum(found, 0), relevant, self.k)


def is_relevance_metric(name: object) -> bool:
    """Say whether a `Metric.source` is the name of a `RelevanceMetric`."""
    return isinstance(name, str) and _NAME.fullmatch(name) is not None


def refuse_misspelt(name: str) -> None:
    """Refuse a name that is meant for a `RelevanceMetric` and is none, such as "ndcg"."""
    match = _NEAR_NAME.fullmatch(name)
    if match is None or is_relevance_metric(name):
        return
    k = re.search(r"(?<![-\d])[1-9][0-9]*$", name)
    raise UserError(
        f"the metric is {name!r}, expected {match['kind'].lower()}@{k[0] if k else 10}. The number "
        "after the @ is how many results count, from 1."
    )
