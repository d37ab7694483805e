"""Compare a model with the original, on rows that were not used for fitting."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from ndspark.compress.analysis import likeness
from ndspark.compress.analysis.shards import MOST
from ndspark.compress.data.rows import Sample
from ndspark.compress.evaluate import collapse
from ndspark.compress.evaluate.head import Head, classes, with_rows
from ndspark.compress.execution.runner import Broadcast, Progress, Runner
from ndspark.compress.execution.spill_file import SpillFile
from ndspark.compress.execution.tree import Finish, Tree
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.graph.partial import TASK_CORES
from ndspark.compress.graph.patches import unpadded_positions
from ndspark.ml.feeding.feeder import Batch
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.model.linked import LinkedModel
from ndspark.ml.graph.running import runtime
from ndspark.ml.metrics.judge import Judge, Observed

Facts = dict[str, Any]

FIGURES = (
    "accuracy",
    "agreement",
    "drop",
    "drop_error",
    "cosine",
    "relative_error",
    "rmse",
    "value",
    "divergence",
)


@dataclass(frozen=True)
class Exam:
    """How models are compared. The original's answers are kept on tape if `run` names one."""

    original: Broadcast[Network]
    head: Head | None
    judge: Judge | None
    steady: Sequence[binding.Port]  # the float outputs whose entries correspond between models
    run: str | None
    drops: bool = True  # whether the judge's drop is one that the user asked to count in points

    @property
    def outputs(self) -> list[str]:
        judged = self.judge.outputs if self.judge else []
        names = [*(self.head[:1] if self.head else ()), *judged, *(p.name for p in self.steady)]
        return list(dict.fromkeys(names))


@dataclass
class _Marks:
    sums: Counter[str] = field(default_factory=Counter)
    parts: collapse.Sums = field(default_factory=dict)
    observed: tuple[list[Observed], list[Observed]] = field(default_factory=lambda: ([], []))

    def merged(self, other: "_Marks") -> "_Marks":
        self.sums.update(other.sums)
        for key, more in other.parts.items():
            if (known := self.parts.setdefault(key, 0 * more)).shape == more.shape:
                known += more
        for side, seen in zip(self.observed, other.observed, strict=True):
            side += seen
        return self


@dataclass(frozen=True)
class Verdict:
    """The figures of the original and of a model, and what has collapsed in its outputs."""

    before: Facts
    after: Facts
    collapsed: list[str]


def check(
    exam: Exam,
    model: onnx.ModelProto,
    rows: Sample,
    name: str,
    runner: Runner,
    progress: Progress,
) -> Verdict:
    """`name` tells these rows from others that the exam is used on."""
    if not (rows.count and exam.outputs):
        return _verdict(exam, {})
    progress("Evaluating", 0, 1)
    with runner.broadcast_scope():
        sent = runner.send(LinkedModel(model))
        shards = rows.shards(MOST)
        tree = Tree(len(shards), functools.partial(_mark, exam, sent, shards, name), _Marks.merged)
        (verdict,) = runner.fold(tree, [Finish([name], functools.partial(_verdict, exam))])
    progress("Evaluating", 1, 1)
    return verdict


def _verdict(exam: Exam, totals: Mapping[str, _Marks]) -> Verdict:
    total = next(iter(totals.values()), _Marks())
    return Verdict(*_figures(exam, total), list(collapse.collapsed(total.parts)))


def _answers(model: Any, names: Sequence[str], batches: Sequence[Batch]) -> Iterator[Tensors]:
    for batch in batches:
        found = zip(names, binding.run(model(), batch.feeds, names), strict=True)
        yield {n: with_rows(a, batch) if isinstance(a, np.ndarray) else a for n, a in found}


def _mark(
    exam: Exam, model: Broadcast[LinkedModel], shards: Sequence[Sample], name: str, numbers: range
) -> Iterator[tuple[int, str, _Marks]]:
    def opened(source: Any) -> Any:
        return functools.cache(
            lambda: runtime.low_memory_session(source().model, threads=TASK_CORES.get())
        )

    original, session = opened(exam.original.open().to_linked_model), opened(model.open)
    for number in numbers:
        tape = SpillFile(f"{exam.run}-{name}-{number}")
        yield number, name, _marks(exam, original, session, shards[number], tape)


def _marks(exam: Exam, original: Any, session: Any, shard: Sample, tape: SpillFile) -> _Marks:
    marks = _Marks()
    saved = iter(tape) if tape.exists() else None
    with tape.recording() if exam.run and not saved else nullcontext() as record:
        for chunk in shard.chunks:
            batches, feeder = chunk.batches(), chunk.feeder.open()
            before = next(saved) if saved else list(_answers(original, exam.outputs, batches))
            after = list(_answers(session, exam.outputs, batches))
            if record:
                record(before)
            for batch, old, new in zip(batches, before, after, strict=True):
                for port in exam.steady:
                    collapse.add(marks.parts, port, old[port.name], new[port.name], batch.mask)
                if exam.head:
                    marks.sums.update(_likeness(exam.head, old, new, batch))
            labels = chunk.cells.open().get(feeder.label or "")
            for side, results in zip(marks.observed, (before, after), strict=True):
                side += [exam.judge.observe(feeder, batches, results, labels)] if exam.judge else []
    return marks


def _likeness(head: Head, before: Tensors, after: Tensors, batch: Batch) -> dict[str, float]:
    original, found = before[head.output], after[head.output]
    if found.shape != original.shape or len(found) != len(batch.mask):
        return {}
    real = np.isfinite(original)
    if original.ndim > 2:  # with two axes, the second counts features even if it fits the mask
        real &= unpadded_positions(original.shape, batch.mask)
    old, new = (
        np.where(real, a, 0).reshape(len(a), -1)[batch.real].astype(float)
        for a in (original, found)
    )
    sums = {
        "rows": len(old),
        "cosine": likeness.cosine(old, new).sum(),
        "error": ((new - old) ** 2).sum(),
        "energy": (old**2).sum(),
    }
    if head.task != "values":
        sums["changed"] = (classes(head.task, old) != classes(head.task, new)).sum()
    if head.task == "scores":
        sums["divergence"] = likeness.divergence(
            likeness.as_logits(old), likeness.as_logits(new)
        ).sum()
    return {name: float(value) for name, value in sums.items()}


def _figures(exam: Exam, marks: _Marks) -> tuple[Facts, Facts]:
    """Return the original's and the model's. A drop is paired: both saw the same rows."""
    before, after, sums = dict.fromkeys(FIGURES), dict.fromkeys(FIGURES), marks.sums
    if rows := sums["rows"]:
        before |= {"cosine": 1.0, "relative_error": 0.0}
        after["cosine"] = sums["cosine"] / rows
        after["relative_error"] = math.sqrt(sums["error"] / (sums["energy"] or 1))
    if "divergence" in sums:
        before["divergence"], after["divergence"] = 0.0, sums["divergence"] / rows
    if "changed" in sums:
        changed = sums["changed"]
        before |= {"agreement": 100.0, "drop": 0.0}
        after |= {"agreement": 100 - 100 * changed / rows, "drop": 100 * changed / rows}
        # Agresti and Min add one changed row, so that none changing is not taken for certainty.
        after["drop_error"] = 100 * math.sqrt(changed + 1 - changed**2 / (rows + 2)) / (rows + 2)
    if (judge := exam.judge) and marks.observed[0]:
        for facts, observed in zip((before, after), marks.observed, strict=True):
            facts["value"] = value = judge.points(judge.value(observed))
            facts["accuracy"] = value if judge.name == "accuracy" else None
            facts["rmse"] = None if exam.drops else value**0.5
        if exam.drops:
            found = judge.drop(*marks.observed)
            before["drop"], after["drop"] = 0.0, found.drop
            # With few changed rows, the interval is wider than the standard error says.
            after["drop_error"] = max(found.error, (found.high - found.drop) / 2.5)
    return _finite(before), _finite(after)


def _finite(facts: Facts) -> Facts:
    return {name: v if v is None or math.isfinite(v) else None for name, v in facts.items()}
