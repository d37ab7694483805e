"""`compress` and `sweep`: the whole job, from a model to results."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx

import ml.graph
from compress.html import render
from compress.report import report
from compress.search import Search
from compress.sensitivity import EvalFunc
from compress.settings import Settings, check_share
from compress.study import Study
from ml.graph import binding, runtime
from spark_ext import files
from spark_ext.errors import UserError


@dataclass(frozen=True)
class Result:
    """The compressed model, and a report of plain data that `json.dumps` takes."""

    model: onnx.ModelProto = field(repr=False)
    report: dict[str, Any] = field(repr=False)

    def __repr__(self) -> str:
        before, after = (self.report[side]["parameters"] for side in ("before", "after"))
        return f"<Result: {before:,} parameters to {after:,}>"

    def _repr_html_(self) -> str:
        return render(self.report)


def compress(
    model: runtime.ModelSource,
    *,
    keep: float | None = None,
    budget: str = "params",
    data: Any = None,
    inputs: binding.Inputs = None,
    label: str | None = None,
    eval_func: EvalFunc | None = None,
    only: Collection[str] | None = None,
    skip: Collection[str] = (),
    force: Mapping[str, float] | None = None,
    seed: int = 0,
    spark: Any = None,
    cache: files.Location | None = None,
    **options: Any,
) -> Result:
    """Return a model with at most `keep` of this one's parameters, MACs or latency.

    `data` is a table's URI or a DataFrame, which run on Spark, or arrays. With neither data nor
    an `eval_func`, ranks are chosen from the weights alone. `model` is not changed.

    The further `options` are `max_drop` (in place of `keep`), `int8`, `shape`, `rows`, `held_out`,
    `pre`, `include_pre`, `score`, `score_key` and `progress`.
    """
    options |= {"budget": budget, "data": data, "inputs": inputs, "label": label, "seed": seed}
    options |= {"eval_func": eval_func, "only": only, "skip": skip, "force": force}
    settings = Settings(spark=spark, cache=cache, **options)
    return run(model, [] if keep is None else [keep], settings)[0]


def sweep(model: runtime.ModelSource, keeps: Iterable[float], **options: Any) -> list[Result]:
    """Return a result for each of `keeps`, from one analysis. It takes `compress`'s options."""
    if not isinstance(keeps, Iterable) or not (keeps := list(keeps)):
        raise UserError(f"keeps is {keeps!r}, expected a list of one share or more.")
    return run(model, keeps, Settings(**options))


def run(
    model: runtime.ModelSource, keeps: list[float], settings: Settings, *, of_layers: bool = False
) -> list[Result]:
    keeps = [check_share("keep", keep) for keep in keeps]
    if keeps and settings.max_drop:
        raise UserError("both keep and max_drop were given. Choose one.")
    if not (keeps or settings.max_drop or settings.force) and (
        settings.data is not None or settings.eval_func
    ):
        raise UserError("give keep, the share of the model to keep, or else max_drop.")
    study = Study(model, settings)
    try:
        study.start()
        search = Search(study, keeps, of_layers)
        if settings.max_drop:
            trials = [search.for_drop(settings.max_drop)]
        else:
            trials = [search.for_keep(keep) for keep in keeps] or [search.largest()]
    finally:
        study.runner.close()
    results = []
    for trial, keep in zip(trials, keeps or [None], strict=True):  # type: ignore[list-item]
        found = trial.model
        if study.pre and settings.include_pre:
            found = ml.graph.merge(study.pre, found, study.pre_matches)
        results.append(Result(found, report(search, trial, keep)))
    return results
