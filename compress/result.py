"""What a job returns, and the error for a job whose results are not what was asked for."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from ndspark.compress.report.html import render
from ndspark.ml.publishing.destination import Destination
from ndspark.ml.publishing.registry import RunRecord
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError


@dataclass(frozen=True)
class Result:
    """The compressed model, and a report of plain data that `json.dumps` takes."""

    model: onnx.ModelProto = field(repr=False)
    report: dict[str, Any] = field(repr=False)

    def save(
        self, out: files.Location, *, format: str | None = None, overwrite: bool = False
    ) -> str:
        """Write the model as `ndspark.save` does, and return where it now is.

        With `out="models:/NAME"`, the report and its figures are logged in the model's run. A
        result that has failed is logged too, but it is not registered.
        """
        destination = Destination.checked(out, format, overwrite)
        written = destination.write(self.model, run_record(self.report))[0]
        if destination.is_registry and self.report["failures"]:
            warnings.warn(describe_unregistered(written), ResultWarning, stacklevel=2)
        return written

    def __repr__(self) -> str:
        before = self.report["before"]["parameters"]
        after = self.report["after"]["parameters"]
        return f"<Result: {before:,} parameters to {after:,}. {self.report['headline']}>"

    def _repr_html_(self) -> str:
        return render(self.report)


def run_record(report: dict[str, Any]) -> RunRecord:
    """Return what MLflow keeps of a report: its page, its JSON and the figures of both models."""
    metrics = {
        f"{prefix}{name}": value
        for prefix, side in (("original_", "before"), ("", "after"))
        for name, value in report[side].items()
        if isinstance(value, int | float)
    }
    texts = {"report.html": render(report), "report.json": json.dumps(report, indent=1)}
    return RunRecord(texts, metrics, has_failed=bool(report["failures"]))


def describe_unregistered(uri: str) -> str:
    return f"The result has failed, so it was not registered. It is logged as {uri}"


class CompressionFailed(UserError):
    """A result has collapsed, or misses its latency.

    `results` has every result of the job, good or bad. Each report lists its own `failures`.
    """

    def __init__(self, results: Sequence[Result]) -> None:
        self.results = list(results)
        sentences = []
        for result in self.results:
            if failures := result.report["failures"]:
                keep = result.report["keep"]
                subject = "the result" if keep is None else f"the result for keep {keep}"
                sentences += [f"{subject} has failed.", *failures]
        super().__init__(" ".join(sentences))

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle from the results. By default, `__init__` would be given the message."""
        return type(self), (self.results,), self.__dict__


class ResultWarning(UserWarning):
    """The result is larger or slower than was asked for, as its report says, or is unregistered."""
