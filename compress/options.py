"""All the options of a compression job, checked before any work is spent."""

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
from ndspark.compress.techniques import choosing
from ndspark.compress.techniques.options import TechniqueOptions
from ndspark.ml.evaluation.search_options import DEFAULT_RANKING_METRIC, SearchOptions
from ndspark.ml.graph.model import binding, loading
from ndspark.ml.metrics.metric import Metric
from ndspark.ml.metrics.search.relevance import (
    RelevanceMetric,
    is_relevance_metric,
    refuse_misspelt,
)
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError, unknown

Keep = float | str  # a share of the budget's measure, or a size such as "25MB"

_NEED_DATA = ("max_drop", "metric", "int8", "precision", "inputs", "label", "rows", "held_out")
# With so many held-out rows for a drop of one point, the margin takes about a third of that point.
_CASCADE_ROWS_FOR_A_POINT, _MOST_CASCADE_ROWS = 3072, 32768
_AGREEMENT = "agreement"
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmg])(i?))?b\s*", re.IGNORECASE)
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3}


def check_share(what: str, share: Any) -> float:
    """Return a share in (0, 1] as a float, or refuse it. `what` names it in the message."""
    if not isinstance(share, numbers.Real) or not 0 < float(share) <= 1:
        raise UserError(f"{what} is {share!r}, expected a share in (0, 1], such as 0.25.")
    return float(share)


def size_in_bytes(keep: Any) -> int | None:
    """Read a size such as "25MB" or "1.5GiB". Return None for anything else."""
    match = _SIZE.fullmatch(keep) if isinstance(keep, str) else None
    if match is None:
        return None
    number, prefix, binary = match.groups(default="")
    return int(float(number) * (1024 if binary else 1000) ** _POWERS[prefix.lower()])


def held_out_rows_for_cascade(points: float) -> int:
    """Return the rows that a cascade wants. With fewer, their margin sends more rows on."""
    return int(min(_CASCADE_ROWS_FOR_A_POINT / points, _MOST_CASCADE_ROWS))


@dataclass(frozen=True)
class CompressionOptions:
    """The keywords of `compress`, other than the model and `keep`. The manual describes each."""

    budget: str = "params"
    max_drop: float | None = None
    cascade: bool = False
    metric: Any = None
    methods: Collection[str] | None = None
    precision: Collection[str] | None = None
    int8: bool = False
    vnni: bool = False
    shape: InputShapes = None
    data: Any = None
    inputs: binding.Inputs = None
    prefix: str | None = None
    label: str | None = None
    corpus: Any = None
    corpus_key: str | None = None
    corpus_input: str | None = None
    corpus_prefix: str | None = None
    query_key: str | None = None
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
    def of(cls, keywords: Mapping[str, Any]) -> "CompressionOptions":
        """Return the options, or refuse an unknown keyword and suggest its near matches."""
        known = [field.name for field in dataclasses.fields(cls)]
        for name in keywords:
            if name not in known:
                raise unknown("option", name, ["keep", *known])
        settings = dict(keywords)
        if settings.get("budget") is None:
            settings["budget"] = "latency" if settings.get("cascade") else cls.budget
        wants_speed = settings.get("cascade") and settings["budget"] == "latency"
        if wants_speed and not settings.get("precision"):
            settings["int8"] = True
        return cls(**settings)

    def __post_init__(self) -> None:
        if self.budget not in BUDGETS:
            raise unknown("budget", str(self.budget), BUDGETS)
        if self.score not in SCORES:
            raise unknown("score", str(self.score), SCORES)
        choosing.check_names(_listed(self.methods))
        self._check_values()
        self._check_cascade()
        named = self._technique_options(_listed(self.methods))
        for name in _NEED_DATA:
            self._check_needs(name, "data")
        choosing.check_combination(named, has_data=self.data is not None)
        choosing.check_budget(named.methods, self.budget, counts_work=self._counts_work)
        self._check_needs("distill", "data")
        self._check_needs("prefix", "data")
        self._check_needs("include_pre", "pre")
        self._check_needs("score_key", "eval_func")
        if not self.include_pre:
            self._check_needs("pre", "data")
        if self.score != "auto":
            self._check_needs("score", "data")
        self._check_search()

    @property
    def search(self) -> SearchOptions:
        return SearchOptions.from_arguments(vars(self))

    def with_prompts(self, prompts: Mapping[str, str] | None) -> "CompressionOptions":
        """Return the options with a model's own prompts, where a search was given no prefixes."""
        prefix, corpus_prefix = self.search.prefixes(self.prefix, prompts)
        return dataclasses.replace(self, prefix=prefix, corpus_prefix=corpus_prefix)

    @property
    def relevance_metric(self) -> RelevanceMetric | None:
        """The ranking metric that the user named, or the default for a search with labels."""
        if is_relevance_metric(self._metric_source):
            return RelevanceMetric(self._metric_source)
        if self.metric is None and self.label is not None and self.search.is_given:
            return RelevanceMetric(DEFAULT_RANKING_METRIC)
        return None

    @property
    def judges_row_by_row(self) -> bool:
        """Whether any metric or labels are of single rows, and not of a search or of agreement."""
        return self.relevance_metric is None and not self._names_agreement

    @property
    def chosen_output(self) -> str | None:
        """The output that a ranking metric or agreement is set to judge, if any."""
        return None if self.judges_row_by_row else self._metric_settings.get("output")

    @property
    def _metric_settings(self) -> Mapping[str, Any]:
        return self.metric.settings if isinstance(self.metric, Metric) else {}

    @property
    def _metric_source(self) -> Any:
        return self.metric.source if isinstance(self.metric, Metric) else self.metric

    @property
    def _names_agreement(self) -> bool:
        return isinstance(self._metric_source, str) and self._metric_source == _AGREEMENT

    def _check_search(self) -> None:
        """Refuse a metric that does not go with the labels, the corpus or the query key."""
        search, source = self.search, self._metric_source
        if search.is_given and self.data is None:
            given = "query_key" if search.corpus is None else "corpus"
            raise UserError(f"{given} needs data, which was not given. Its rows hold the queries.")
        if isinstance(source, str) and search.is_given:
            refuse_misspelt(source)
        if self.judges_row_by_row:
            if self.corpus is not None and self.metric is not None:
                raise UserError(
                    f"with a corpus the metric judges a search, and it is {source!r:.60}. Expected "
                    "ndcg@k, mrr@k or recall@k with a label, or agreement without one."
                )
            return
        for key in self._metric_settings.keys() - {"output"}:
            raise unknown(f"setting of {source}", key, ["output"])
        if self._names_agreement and self.label is not None:
            raise UserError("agreement needs no labels. Leave out label, or name another metric.")
        if self.relevance_metric is not None:
            search.check_ranking_metric(self.relevance_metric.name)
            if self.label is None:
                raise UserError(
                    f"{source} needs labels. Name their column, with --label or label=. Or leave "
                    "the metric out, to judge by agreement with the original."
                )

    def _check_values(self) -> None:
        if not isinstance(self.force, Mapping | None):
            raise UserError(f"force is {self.force!r}, expected {{layer: share}}.")
        for name, share in (self.force or {}).items():
            check_share(f"the forced share of {name!r}", share)
        if self.rows is not None:
            _check_whole_number("rows", self.rows, least=1)
        if self.held_out is not None:
            _check_whole_number("held_out", self.held_out, least=1)
        _check_whole_number("seed", self.seed, least=0)
        _check_whole_number("distill", self.distill, least=0)
        drop: Any = self.max_drop
        if drop is not None and not (isinstance(drop, numbers.Real) and 0 < float(drop) < 100):
            raise UserError(f"max_drop is {drop!r}, expected points between 0 and 100.")
        if self.label is not None and not isinstance(self.label, str):
            raise UserError("label must name a column. Give data as a dict of arrays that has it.")
        if self.eval_func is not None and not callable(self.eval_func):
            raise UserError(f"eval_func is {self.eval_func!r}, expected a function of a model.")

    def _check_cascade(self) -> None:
        if not isinstance(self.cascade, bool):
            raise UserError(f"cascade is {self.cascade!r}, expected True or False.")
        if not self.cascade:
            return
        if self.max_drop is None:
            raise UserError(
                "cascade needs max_drop, and takes no keep: it finds the fastest model within that "
                "many points. For 99% of the original's answers, give max_drop 1 and no label."
            )
        if not BUDGETS[self.budget].needs_shapes:
            raise UserError(
                f"a cascade holds two models, so it saves no {BUDGETS[self.budget].noun}. "
                "Leave out budget, or give latency or macs."
            )
        if self.force:
            raise UserError("a cascade chooses the depth of its own cut. Leave out force.")
        if self.search.is_given:
            raise UserError("cascade is for classifiers, and takes no corpus and no query_key.")

    @property
    def least_held_out(self) -> int:
        return held_out_rows_for_cascade(self.max_drop) if self.cascade and self.max_drop else 0

    def _check_needs(self, option: str, needed: str) -> None:
        if getattr(self, option) and getattr(self, needed) is None:
            raise UserError(f"{option} needs {needed}, which was not given.")

    def check_keeps(self, keeps: Sequence[Any]) -> list[Keep]:
        """Return the shares or sizes to reach, once they are known to suit the other options."""
        if keeps and self.max_drop:
            raise UserError("both keep and max_drop were given. Choose one.")
        asked = self.for_techniques(has_keep=bool(keeps))
        only_quantises = bool(asked.precision) and not self.methods
        has_goal = keeps or self.max_drop or self.force or only_quantises
        if not has_goal and (self.data is not None or self.eval_func):
            raise UserError("give keep, the share of the model to keep, or else max_drop.")
        if self.distill:
            choosing.check_trainable(asked)
        for keep in keeps:
            if size_in_bytes(keep) and self.budget != "bytes":
                raise UserError(
                    f"keep is {keep!r}, but the budget is {self.budget}. Give --budget bytes."
                )
        return [keep if size_in_bytes(keep) else check_share("keep", keep) for keep in keeps]

    def for_techniques(self, *, has_keep: bool) -> TechniqueOptions:
        """Return what the techniques are asked to do, with the default methods filled in."""
        if self.methods is not None:
            return self._technique_options(_listed(self.methods))
        without_methods = self._technique_options([])
        if without_methods.precision and not (has_keep or self.max_drop or self.force):
            return without_methods  # With nothing else to reach, the job only quantises.
        names_layers = bool(self.force) or self.only is not None
        return self._technique_options(
            choosing.default_methods(
                has_data=self.data is not None,
                names_layers=names_layers,
                counts_work=self._counts_work,
            )
        )

    @property
    def _counts_work(self) -> bool:
        return BUDGETS[self.budget].needs_shapes

    def _technique_options(self, methods: Sequence[str]) -> TechniqueOptions:
        return TechniqueOptions(
            methods=methods,
            force=self.force or {},
            precision=choosing.precisions(_listed(self.precision), int8=self.int8),
            vnni=self.vnni,
            prefers_fast_widths=BUDGETS[self.budget].is_timed,
            names_methods=self.methods is not None,
            distill=self.distill,
        )

    @property
    def controls_layers(self) -> bool:
        """Whether `only`, `skip` or `force` says what becomes of some layers."""
        return bool(self.skip or self.force) or self.only is not None

    def fixed_layers(self, layers: Sequence[Layer]) -> dict[str, str]:
        """Check `only`, `skip` and `force`. Return the layers that must stay, with the reasons."""
        only, skip, force = _listed(self.only), _listed(self.skip), self.force or {}
        known = {layer.name: layer for layer in layers}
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


def _check_whole_number(name: str, value: Any, *, least: int) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise UserError(f"{name} is {value!r}, expected a whole number from {least}.")


def _listed(names: Collection[str] | None) -> list[str]:
    """Return the names as a list. A single name may be given on its own."""
    if not names:
        return []
    return [names] if isinstance(names, str) else list(names)
