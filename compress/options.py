"""All the options of a run, checked before any work is spent."""

import dataclasses
import numbers
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ndspark.compress.analysis.score import SCORES
from ndspark.compress.analysis.scorers import EvalFunc
from ndspark.compress.execution.runner import Progress
from ndspark.compress.graph.example import InputShapes
from ndspark.compress.graph.layers import Layer
from ndspark.compress.plan.budgets import BUDGETS
from ndspark.compress.techniques import TECHNIQUES
from ndspark.compress.techniques.base import TechniqueOptions
from ndspark.ml.graph.model import binding, loading
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError, unknown

PRECISIONS = ("int8", "int4", "float16")

_NEED_DATA = ("max_drop", "metric", "int8", "precision", "inputs", "label", "rows", "held_out")
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmg])(i?))?b\s*", re.IGNORECASE)


def check_share(what: str, share: Any) -> float:
    if not isinstance(share, numbers.Real) or not 0 < float(share) <= 1:
        raise UserError(f"{what} is {share!r}, expected a share in (0, 1], such as 0.25.")
    return float(share)


def size_in_bytes(keep: Any) -> int | None:
    """Read a size such as "25MB" or "1.5GiB", or return None if it is none."""
    if not isinstance(keep, str) or not (found := _SIZE.fullmatch(keep)):
        return None
    power = " kmg".index((found[2] or " ").lower())
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


@dataclass(frozen=True)
class CompressionOptions:
    """`docs/compression.md` describes each."""

    budget: str = "params"
    max_drop: float | None = None
    metric: Any = None
    methods: Collection[str] | None = None
    precision: Collection[str] | None = None
    int8: bool = False
    vnni: bool = False
    shape: InputShapes = None
    data: Any = None
    inputs: binding.Inputs = None
    label: str | None = None
    rows: int | None = None
    held_out: int | None = None
    pre: loading.ModelSource | None = None
    include_pre: bool = False
    score: str = "auto"
    eval_func: EvalFunc | None = None
    score_key: str | None = None
    only: Collection[str] | None = None
    skip: Collection[str] = ()
    force: Mapping[str, float] | None = None
    distill: int = 0
    seed: int = 0
    spark: Any = None  # a session, or a function that starts one
    cache: files.Location | None = None
    progress: Progress | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "CompressionOptions":
        known = [field.name for field in dataclasses.fields(cls)]
        for name in options.keys() - known:
            raise unknown("option", name, ["keep", *known])
        return cls(**options)

    def __post_init__(self) -> None:
        methods = [technique.name for technique in TECHNIQUES if technique.refits]
        for what, names, known in (
            ("budget", [self.budget], BUDGETS),
            ("score", [self.score], SCORES),
            ("method", _listed(self.methods or ()), methods),
            ("precision", _listed(self.precision or ()), PRECISIONS),
        ):
            for name in (name for name in names if name not in known):
                raise unknown(what, str(name), known)
        self._check_values()
        for name in _NEED_DATA:
            self._needs(name, "data")
        for technique in (t for t in TECHNIQUES if t.needs_rows and self.data is None):
            if technique.name in _listed(self.methods or ()):
                raise UserError(f"{technique.name} needs data, which was not given.")
        if self.force and "factorise" not in _listed(self.methods or ["factorise"]):
            raise UserError("force gives a layer's share to factorise. Add factorise to methods.")
        if self.vnni and "int8" not in self.precisions:
            raise UserError("vnni needs int8, which was not given.")
        self._needs("distill", "data")
        self._needs("include_pre", "pre")
        self._needs("score_key", "eval_func")
        if not self.include_pre:
            self._needs("pre", "data")
        if self.score != "auto":
            self._needs("score", "data")

    def _check_values(self) -> None:
        if not isinstance(self.force, Mapping | None):
            raise UserError(f"force is {self.force!r}, expected {{layer: share}}.")
        for name, share in (self.force or {}).items():
            check_share(f"the forced share of {name!r}", share)
        for name, least in (("rows", 1), ("held_out", 1), ("seed", 0), ("distill", 0)):
            value = getattr(self, name)
            if (value is not None or not least) and (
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

    def _needs(self, option: str, other: str) -> None:
        if getattr(self, option) and getattr(self, other) is None:
            raise UserError(f"{option} needs {other}, which was not given.")

    @property
    def precisions(self) -> tuple[str, ...]:
        asked = _listed(self.precision or ()) + ["int8"] * bool(self.int8)
        return tuple(name for name in PRECISIONS if name in asked)

    def check_keeps(self, keeps: Sequence[Any]) -> list[float | str]:
        """A size is a ceiling on the file, so it needs the budget that counts bytes."""
        if keeps and self.max_drop:
            raise UserError("both keep and max_drop were given. Choose one.")
        aimed = keeps or self.max_drop or self.force or (self.precisions and not self.methods)
        if not aimed and (self.data is not None or self.eval_func):
            raise UserError("give keep, the share of the model to keep, or else max_drop.")
        if self.distill and not (self.wishes(bool(keeps)).methods or "int8" in self.precisions):
            raise UserError("distill trains what is cut or in int8. Give keep, max_drop or int8.")
        for keep in keeps:
            if size_in_bytes(keep) and self.budget != "bytes":
                raise UserError(
                    f"keep is {keep!r}, but the budget is {self.budget}. Give --budget bytes."
                )
        return [keep if size_in_bytes(keep) else check_share("keep", keep) for keep in keeps]

    def wishes(self, has_keep: bool) -> TechniqueOptions:
        """A precision with nothing else to reach only quantises."""
        if self.methods is not None:
            methods = _listed(self.methods)
        elif self.precisions and not (has_keep or self.max_drop or self.force):
            methods = []
        elif self.force or self.only is not None or self.data is None:
            methods = ["factorise"]
        else:
            methods = [technique.name for technique in TECHNIQUES if technique.refits]
        timed = BUDGETS[self.budget].is_timed
        return TechniqueOptions(methods, self.force or {}, self.precisions, self.vnni, timed)

    def fixed(self, layers: Sequence[Layer]) -> dict[str, str]:
        """Check the layer controls, and return why each layer that must stay as it is does."""
        only, skip = (_listed(names) for names in (self.only or (), self.skip or ()))
        force, known = self.force or {}, {layer.name: layer for layer in layers}
        for name in (*only, *skip, *force):
            if name not in known:
                raise unknown("layer", name, known)
        for name, share in force.items():
            if name in skip:
                raise UserError(f"the layer {name!r} is both skipped and forced. Choose one.")
            if known[name].skip_reason and share < 1:
                raise UserError(f"the layer {name!r} cannot be forced: {known[name].skip_reason}.")
        reasons = {}
        for name, layer in known.items():
            if layer.skip_reason:
                reasons[name] = layer.skip_reason
            elif name in skip:
                reasons[name] = "it was skipped"
            elif force.get(name) == 1:
                reasons[name] = "it was forced to keep its size"
            elif self.only is not None and name not in only and name not in force:
                reasons[name] = "only other layers were chosen"
        return reasons


def _listed(names: Collection[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
