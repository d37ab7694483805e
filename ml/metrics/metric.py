"""A metric as the user names it, before it is bound to a model."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import onnx

from ndspark.spark_ext.errors import UserError

# What a user may give as one metric: a name, a loss graph or its file, or a loss function.
MetricSource = str | os.PathLike[str] | onnx.ModelProto | Callable[..., Any]


class Metric:
    """A metric with settings, such as `Metric("miou", ignore=255)`.

    `name` is whatever `metrics` takes. docs/reference/metric-settings.md lists each metric's
    settings, and a loss's are its own keywords. One that the metric does not have is refused.
    """

    def __init__(self, name: MetricSource, /, **settings: Any) -> None:
        if not (isinstance(name, str | os.PathLike | onnx.ModelProto | bytes) or callable(name)):
            raise UserError(f"a metric is {name!r}, expected a name, a function or a loss graph.")
        self.source = os.fspath(name) if isinstance(name, os.PathLike) else name
        self.settings = settings

    @property
    def name(self) -> str:
        """Its key in a result."""
        if isinstance(self.source, str):
            return self.source
        return getattr(self.source, "__name__", "loss") if callable(self.source) else "loss"

    def __repr__(self) -> str:
        settings = (f", {key}={value!r}" for key, value in self.settings.items())
        return f"Metric({self.name!r}{''.join(settings)})"


# What the argument `metrics` takes: one metric, several, or a mapping that names them.
Metrics = (
    Iterable[MetricSource | Metric] | Mapping[str, MetricSource | Metric] | MetricSource | Metric
)


def metrics_by_name(metrics: Metrics, reserved_names: Collection[str] = ()) -> dict[str, Metric]:
    """Return the argument `metrics` as a `Metric` for each key of the result."""
    entries: Iterable[tuple[str | None, Any]]
    if isinstance(metrics, Mapping):
        entries = metrics.items()
    elif isinstance(metrics, str | bytes) or not isinstance(metrics, Iterable):
        entries = [(None, metrics)]
    else:
        entries = [(None, entry) for entry in metrics]

    by_name: dict[str, Metric] = {}
    for chosen_name, entry in entries:
        metric = entry if isinstance(entry, Metric) else Metric(entry)
        name = chosen_name or metric.name
        if name in by_name or name in reserved_names:
            raise UserError(f"two results would be named {name!r}. Pass {{name: metric}}.")
        by_name[name] = metric
    if not by_name:
        raise UserError("no metric was given. Name one, such as accuracy, or leave `metrics` out.")
    return by_name
