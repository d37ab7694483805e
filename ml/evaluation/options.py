"""The options that `evaluate` and `compare` share, as functions and as jobs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ndspark.ml.evaluation.search_options import SearchOptions
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.metrics.metric import Metrics
from ndspark.spark_ext.convert import check_frame


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions:
    """What to measure, and how to run the models. `evaluate` documents the first six fields."""

    scoring: ScoringOptions
    search: SearchOptions = field(default_factory=SearchOptions)
    label: str | None = None
    metrics: Metrics | None = None
    output: str | None = None
    by: str | None = None

    settings: Mapping[str, Any] = field(default_factory=dict)
    """A job's `--set`. Each setting goes to every metric that has one of that name."""

    columns: Sequence[str] | None = None
    """A job's `--columns`: those that the models' inputs may take. By default they may take any."""

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "EvaluationOptions":
        """Pick the options out of the `locals()` of `evaluate` or `compare`."""
        if arguments["corpus"] is not None:
            check_frame(arguments["corpus"])
        return cls(
            scoring=ScoringOptions.from_arguments(arguments),
            search=SearchOptions.from_arguments(arguments),
            label=arguments["label"],
            metrics=arguments["metrics"],
            output=arguments["output"],
            by=arguments["by"],
        )
