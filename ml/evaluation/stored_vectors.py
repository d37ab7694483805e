"""Whether the vectors that a baseline has stored can serve a candidate's queries.

The *mixed* search looks for the candidate's vectors of the queries among the baseline's vectors of
the documents. Each metric of a search gets two hidden ones for it, whose drops are paired as any
other's: from the baseline's search to the mixed one, and from the candidate's to the mixed one. The
second is what embedding the corpus again would gain.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndspark.ml import wording
from ndspark.ml.evaluation.formatting import finite_or_none
from ndspark.ml.evaluation.plan import HIDDEN
from ndspark.ml.evaluation.results import EvaluationResults
from ndspark.ml.evaluation.roles import BASELINE, CANDIDATE, MODEL_ROLES
from ndspark.ml.metrics.intervals import Drop
from ndspark.ml.metrics.search.query_mean import QueryMean

_MIXED = 2  # The mixed search's values follow the two models'.
_DEFAULT_LIMIT = 1.0  # With no gate, a loss of so many points is taken to matter.
# Vectors of unrelated models find next to nothing, and those of related ones nearly everything.
_OTHER_SPACE_SHARE = 0.5

_AGAIN, _KEEP, _UNCERTAIN = "embed again", "keep", "uncertain"


def mixed_metrics(name: str, metric: QueryMean) -> dict[str, QueryMean]:
    """Return the hidden metrics that hold the mixed search against each model's own."""
    hidden = {_hidden_name(name, model): copy.copy(metric) for model in (BASELINE, CANDIDATE)}
    for hidden_name, hidden_metric in hidden.items():
        hidden_metric.name = hidden_name
    return hidden


def mixed_values(name: str, values: np.ndarray) -> dict[str, np.ndarray]:
    """Return those metrics' values as `(queries, 2)`, from the three searches' `(queries, 3)`."""
    return {
        _hidden_name(name, model): values[:, [model, _MIXED]] for model in (BASELINE, CANDIDATE)
    }


def _hidden_name(name: str, model: int) -> str:
    return f"{HIDDEN}{name} from the {MODEL_ROLES[model]}"


@dataclass(frozen=True)
class MixedSearch:
    """One metric of the mixed search."""

    value: float
    drop: Drop  # This is what it loses against the baseline's own search.
    gain: Drop  # This is what the candidate's own vectors of the documents would win back.


class StoredVectors:
    """Tells a team whether it must embed its corpus again. The search's first metric decides."""

    def __init__(self, results: EvaluationResults, max_drop: float | None) -> None:
        assert results.search is not None
        self.limit = _DEFAULT_LIMIT if max_drop is None else max_drop
        self.metrics = {
            name: MixedSearch(
                results.value(_hidden_name(name, BASELINE), CANDIDATE),
                results.drop(_hidden_name(name, BASELINE)),
                results.drop(_hidden_name(name, CANDIDATE)),
            )
            for name in results.metric_names
            if _hidden_name(name, BASELINE) in results.metrics
        }
        self.verdict, self.advice = self._decide(results, results.search.widths)

    @classmethod
    def of(cls, results: EvaluationResults, max_drop: float | None) -> "StoredVectors | None":
        """Return None unless two embedders were compared by a search."""
        return cls(results, max_drop) if results.search and results.search.widths else None

    def report(self) -> dict[str, Any]:
        metrics = {
            name: {
                "value": finite_or_none(mixed.value),
                **_drop_entries("drop", "", mixed.drop),
                **_drop_entries("gain", "gain_", mixed.gain),
            }
            for name, mixed in self.metrics.items()
        }
        return {"verdict": self.verdict, "advice": self.advice, "metrics": metrics}

    def _decide(self, results: EvaluationResults, widths: Sequence[int]) -> tuple[str, str]:
        if not self.metrics:
            return _AGAIN, (
                f"Embed the corpus again. The baseline's vectors have {widths[BASELINE]:,} values "
                f"and the candidate's {widths[CANDIDATE]:,}, so they cannot be compared."
            )
        name, mixed = next(iter(self.metrics.items()))
        drop = wording.describe_drop(mixed.drop.drop, mixed.drop.low, mixed.drop.high)
        finding = f"With the candidate's queries against the baseline's vectors, {name} is {drop}"
        limit = f"the limit of {self.limit:g}"
        if mixed.drop.high <= self.limit:
            return _KEEP, f"The corpus need not be embedded again. {finding}, within {limit}."
        surely_helps = mixed.gain.low > 0
        if surely_helps and mixed.value < _OTHER_SPACE_SHARE * results.value(name, CANDIDATE):
            return _AGAIN, f"Embed the corpus again. The models do not share a space. {finding}."
        if surely_helps and mixed.drop.low > self.limit:
            return _AGAIN, (
                f"Embed the corpus again, which wins back {mixed.gain.drop:.2f} points. {finding}, "
                f"past {limit}."
            )
        if mixed.gain.high <= self.limit:
            return _KEEP, (
                "The corpus need not be embedded again, since the candidate's own vectors would be "
                f"no better, within {limit}. {finding}."
            )
        if np.isnan(mixed.value):
            return _UNCERTAIN, "There are too few rows to tell whether to embed the corpus again."
        gain = wording.describe_drop(-mixed.gain.drop, -mixed.gain.high, -mixed.gain.low)
        return _UNCERTAIN, (
            "The queries are too few to tell whether embedding the corpus again would help. "
            f"{finding}. The candidate's own vectors would make that {gain}."
        )


def _drop_entries(name: str, prefix: str, drop: Drop) -> dict[str, float | None]:
    figures = {name: drop.drop, f"{prefix}low": drop.low, f"{prefix}high": drop.high}
    return {key: finite_or_none(figure) for key, figure in figures.items()}
