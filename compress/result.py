"""What a job returns, and the error for a job whose results are not what was asked for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from ndspark.compress.report.html import render
from ndspark.spark_ext.errors import UserError


@dataclass(frozen=True)
class Result:
    """The compressed model, and a report of plain data that `json.dumps` takes."""

    model: onnx.ModelProto = field(repr=False)
    report: dict[str, Any] = field(repr=False)

    def __repr__(self) -> str:
        before = self.report["before"]["parameters"]
        after = self.report["after"]["parameters"]
        return f"<Result: {before:,} parameters to {after:,}. {self.report['headline']}>"

    def _repr_html_(self) -> str:
        return render(self.report)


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
    """The result is sound, but larger or slower than was asked for. The report says so too."""
