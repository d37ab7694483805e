"""All the options of a run, checked before any work is spent."""

import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from compress.costs import Shapes
from compress.layers import Layer
from compress.score import SCORES
from compress.sensitivity import EvalFunc
from compress.workspace import Progress
from ml.graph import binding, runtime
from spark_ext import files
from spark_ext.errors import UserError, unknown

BUDGETS = ("params", "macs", "latency")


def check_share(what: str, share: Any) -> float:
    if not isinstance(share, numbers.Real) or not 0 < float(share) <= 1:
        raise UserError(f"{what} is {share!r}, expected a share in (0, 1], such as 0.25.")
    return float(share)


@dataclass(frozen=True)
class Settings:
    """`docs/compression.md` describes each."""

    budget: str = "params"
    max_drop: float | None = None
    int8: bool = False
    shape: Shapes = None
    data: Any = None
    inputs: binding.Inputs = None
    label: str | None = None
    rows: int | None = None
    held_out: int | None = None
    pre: runtime.ModelSource | None = None
    include_pre: bool = False
    score: str = "auto"
    eval_func: EvalFunc | None = None
    score_key: str | None = None
    only: Collection[str] | None = None
    skip: Collection[str] = ()
    force: Mapping[str, float] | None = None
    seed: int = 0
    spark: Any = None  # a session, or a function that starts one
    cache: files.Location | None = None
    progress: Progress | None = None

    def __post_init__(self) -> None:
        if self.budget not in BUDGETS:
            raise unknown("budget", self.budget, BUDGETS)
        if self.score not in SCORES:
            raise unknown("score", self.score, SCORES)
        if not isinstance(self.force, Mapping | None):
            raise UserError(f"force is {self.force!r}, expected {{layer: share}}.")
        for name, share in (self.force or {}).items():
            check_share(f"the forced share of {name!r}", share)
        for name, least in (("rows", 1), ("held_out", 1), ("seed", 0)):
            value = getattr(self, name)
            if (value is not None or name == "seed") and (
                not isinstance(value, numbers.Integral) or int(value) < least
            ):
                raise UserError(f"{name} is {value!r}, expected a whole number from {least}.")
        drop: Any = self.max_drop
        if drop is not None and not (isinstance(drop, numbers.Real) and 0 < float(drop) < 100):
            raise UserError(f"max_drop is {drop!r}, expected points between 0 and 100.")
        if self.label is not None and not isinstance(self.label, str):
            raise UserError("label must name a column. Give data as a dict of arrays that has it.")
        if self.eval_func is not None and not callable(self.eval_func):
            raise UserError(f"eval_func is {self.eval_func!r}, expected a function of a model.")
        for name in ("max_drop", "int8", "inputs", "label", "rows", "held_out"):
            self._needs(name, "data")
        self._needs("include_pre", "pre")
        self._needs("score_key", "eval_func")
        if not self.include_pre:
            self._needs("pre", "data")
        if self.score != "auto":
            self._needs("score", "data")

    def _needs(self, option: str, other: str) -> None:
        if getattr(self, option) and getattr(self, other) is None:
            raise UserError(f"{option} needs {other}, which was not given.")

    def reasons(self, layers: Sequence[Layer]) -> dict[str, str]:
        """Check the layer controls, and return why each layer that must stay as it is does."""
        only, skip = (_listed(names) for names in (self.only or (), self.skip or ()))
        force, known = self.force or {}, {layer.name: layer for layer in layers}
        for name in (*only, *skip, *force):
            if name not in known:
                raise unknown("layer", name, known)
        for name, share in force.items():
            if name in skip:
                raise UserError(f"the layer {name!r} is both skipped and forced. Choose one.")
            if known[name].reason and share < 1:
                raise UserError(f"the layer {name!r} cannot be forced: {known[name].reason}.")
        reasons = {}
        for name, layer in known.items():
            if layer.reason:
                reasons[name] = layer.reason
            elif name in skip:
                reasons[name] = "it was skipped"
            elif force.get(name) == 1:
                reasons[name] = "it was forced to keep its size"
            elif self.only is not None and name not in only and name not in force:
                reasons[name] = "only other layers were chosen"
        return reasons


def _listed(names: Collection[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
