"""How well a candidate keeps the results of a baseline's search, for one query and with no labels.

Agreement is the nDCG of the candidate's first `TOP` results, with the baseline in the place of the
labels. A document's gain grows with how far the baseline scores it above its own result at a
certain `depth`, and is 0 below that. So swapping two documents that the baseline thinks nearly
equal costs nearly nothing, and losing one that stands out costs much. The scores' offset cancels in
each gain, and their scale in the division by the baseline's own DCG.
"""

import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ndspark.spark_ext.numeric.vectors import l2_normalize

TOP = 10
"""How many of the candidate's results are judged."""

MAX_DEPTH = 100

QUERY_CHARACTERS = 100
"""How much of a text's start serves as its query. It is about the length of a question."""

_FINGERPRINT_STEP = 1e-3  # It is far above float32's rounding, and far below any change of a word.
_FINGERPRINT_DIRECTIONS = 8


class SearchResults(NamedTuple):
    """What a search found for one query, the best first."""

    keys: Sequence[Hashable]
    scores: Sequence[float] | np.ndarray


def opening(text: str) -> str:
    """Return the first words of a long text, or all of a short one."""
    if len(text) <= QUERY_CHARACTERS:
        return text
    start = text.lstrip()[: QUERY_CHARACTERS + 1]
    # A cut word is dropped, unless it is so long that the language must have no spaces.
    whole_words = re.sub(r"\s\S{0,30}\Z", "", start) if len(start) > QUERY_CHARACTERS else start
    return whole_words[:QUERY_CHARACTERS]


def depth(documents: int) -> int:
    """Return how many of the baseline's results are needed, out of so many that it could find.

    The last of them stands for a document that is no longer relevant, though still on the subject.
    Among few documents the hundredth is just any, and measuring from it would hide losses. Of a
    reranker's short list, only the better half gains anything, or else any order would do well.
    """
    return min(max(documents // 5, 3 * TOP), MAX_DEPTH, documents // 2 + 1, documents)


def dcg(gains: Sequence[float] | np.ndarray) -> float:
    """Return the discounted cumulative gain of results with these gains, in this order."""
    return float(np.sum(np.asarray(gains, np.float64) / np.log2(np.arange(len(gains)) + 2)))


def order_by_score(scores: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Return the indices of one query's rows, the highest score first, and any NaN last.

    Among equal scores the lower gain comes first. So the order of the rows does not matter, and a
    model earns nothing for rows that it cannot tell apart.
    """
    return np.lexsort((gains, -np.asarray(scores, np.float64)))


def of_results(baseline: SearchResults, candidate_keys: Sequence[Hashable]) -> float:
    """Return the agreement from 0 to 1, or NaN if the baseline prefers no result to another.

    `baseline` has as many results as `depth` asks for.
    """
    gains = _gains(baseline.scores, len(baseline.scores))
    gain_by_key = dict(zip(baseline.keys, gains.tolist(), strict=True))
    return _ndcg([gain_by_key.get(key, 0.0) for key in candidate_keys[:TOP]], gains)


def of_scores(baseline: np.ndarray, candidate: np.ndarray) -> float:
    """Return the same, from each model's scores of all of one query's rows."""
    gains = _gains(baseline, depth(len(baseline)))
    return _ndcg(gains[order_by_score(candidate, gains)[:TOP]], gains)


def overlap(baseline_keys: Sequence[Hashable], candidate_keys: Sequence[Hashable]) -> float:
    """Return the share of the baseline's first `TOP` results that are among the candidate's."""
    expected = set(baseline_keys[:TOP])
    return len(expected & set(candidate_keys[:TOP])) / len(expected) if expected else np.nan


def fingerprints(vectors: np.ndarray) -> np.ndarray:
    """Return an int64 for each of `(rows, features)`, which is equal in copies of one row.

    Any model finds a row's copies, so they must be dropped before rows are searched. Their vectors
    differ in the last digits if they were in different batches, and so cannot be hashed directly.
    """
    random = np.random.default_rng(0)
    directions = random.normal(size=(vectors.shape[1], _FINGERPRINT_DIRECTIONS))
    multipliers = random.integers(2**62, size=_FINGERPRINT_DIRECTIONS) | 1
    projections = l2_normalize(vectors) @ directions
    return np.rint(projections / _FINGERPRINT_STEP).astype(np.int64) @ multipliers


def _gains(scores: Sequence[float] | np.ndarray, rank: int) -> np.ndarray:
    """Return the square root of each score's excess over the one at this rank, counted from 1.

    Relevance levels off as a score grows. Without the root, a near-duplicate that any model finds
    would outweigh the other results, and mere reordering of the best would cost too much.
    """
    scores = np.asarray(scores, np.float64)
    if not len(scores):
        return scores
    return np.sqrt(np.maximum(scores - np.sort(scores)[-rank], 0))


def _ndcg(found: Sequence[float] | np.ndarray, gains: np.ndarray) -> float:
    ideal = dcg(np.sort(gains)[::-1][:TOP])
    return dcg(found) / ideal if ideal > 0 else np.nan
