"""What a search shows of a model, and how that joins the model's other figures."""

from dataclasses import dataclass, replace

import numpy as np

from ndspark.compress.evaluate import collapse
from ndspark.compress.evaluate.measures.base import OutputLoss
from ndspark.compress.evaluate.quality import Figures, Quality, drop_figures, finite
from ndspark.ml.metrics.intervals import MIN_ROWS
from ndspark.ml.metrics.search.query_mean import SearchAgreement
from ndspark.ml.metrics.search.relevance import RelevanceMetric

SEARCH_MEASURE = "search agreement"

_LIMIT = 2.0  # A loss of so many points of agreement stands for about one point of nDCG.
_COLLAPSE_POINTS = 50.0
# A search among some of the documents may show a smaller drop than one among all. The drop's
# standard error is taken to be at least this share of it, which leaves a margin of a fifth.
_PARTIAL_SEARCH_ERROR = 0.15


@dataclass(frozen=True)
class SearchValues:
    """Each array has a value from 0 to 1 for each query, or NaN if the query does not count."""

    output: str
    agreement: np.ndarray
    own_rows: bool = False  # The queries stand for the very rows that were searched.
    is_partial: bool = False  # The model searched only some of the user's documents.
    overlap: np.ndarray | None = None  # the share of the reference's top ten that is kept
    metric: RelevanceMetric | None = None
    before: np.ndarray | None = None  # the metric, for the reference
    after: np.ndarray | None = None
    # These two are for the model's queries among the reference's vectors of the documents.
    mixed_agreement: np.ndarray | None = None
    mixed_after: np.ndarray | None = None


def with_search(quality: Quality, values: SearchValues, *, is_random: bool = False) -> Quality:
    """Add a search's figures, and its loss. Its drop counts, unless another metric has a value.

    A model that `is_random` disagrees even with itself, so it is not blamed for what it loses.
    """
    before, after = dict(quality.before), dict(quality.after)
    means = {
        "agreement": values.agreement,
        "overlap": values.overlap,
        "mixed_agreement": values.mixed_agreement,
    }
    for name, by_query in means.items():
        after[name] = _percent(by_query)
        before[name] = None if after[name] is None else 100.0
    before["queries"] = after["queries"] = int(np.count_nonzero(~np.isnan(values.agreement)))

    if values.metric is not None:
        assert values.before is not None and values.after is not None
        before["value"], after["value"] = _percent(values.before), _percent(values.after)
        after["mixed_value"] = _percent(values.mixed_after)
        before["mixed_value"] = None if after["mixed_value"] is None else before["value"]
        before["queries"] = after["queries"] = int(np.count_nonzero(~np.isnan(values.before)))
        drop = drop_figures(values.metric.drop(values.before, values.after))
        before["drop"], after = 0.0, after | _allow_for_partial(drop, values)
    elif before["value"] is None and after["agreement"] is not None:
        drop = drop_figures(SearchAgreement(own_rows=values.own_rows).drop_of(values.agreement))
        before["drop"], after = 0.0, after | _allow_for_partial(drop, values)

    quality = replace(quality, before=finite(before), after=finite(after))
    if is_random or np.count_nonzero(~np.isnan(values.agreement)) < MIN_ROWS:
        return quality
    return _with_loss(quality, values.output, max(100 - after["agreement"], 0.0))


def _with_loss(quality: Quality, output: str, points: float) -> Quality:
    """Put the search's loss first, since it says more than the output's other measures."""
    has_collapsed = points >= _COLLAPSE_POINTS
    loss = OutputLoss(output, SEARCH_MEASURE, points, _LIMIT, points, False, has_collapsed)
    collapsed = quality.collapsed
    if has_collapsed and not collapsed:
        collapsed = [collapse.describe_lost_results(output, points)]
    return replace(quality, collapsed=collapsed, losses=[loss, *quality.losses])


def _allow_for_partial(drop: Figures, values: SearchValues) -> Figures:
    if not values.is_partial:
        return drop
    return drop | {"drop_error": max(drop["drop_error"], _PARTIAL_SEARCH_ERROR * drop["drop"])}


def _percent(by_query: np.ndarray | None) -> float | None:
    if by_query is None or np.isnan(by_query).all():
        return None
    return 100 * float(np.nanmean(by_query))
