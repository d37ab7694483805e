"""`compress` and `sweep`: the whole job, from a model to results."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ndspark.compress import pipeline
from ndspark.compress.analysis.scorers import EvalFunc
from ndspark.compress.execution.runner import Progress
from ndspark.compress.graph.example import InputShapes
from ndspark.compress.options import CompressionOptions
from ndspark.compress.result import Result
from ndspark.ml.graph.model import binding, loading
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError


def compress(
    model: loading.ModelSource,
    *,
    keep: float | str | None = None,
    budget: str | None = None,
    max_drop: float | None = None,
    cascade: bool = False,
    metric: Any = None,
    methods: Collection[str] | None = None,
    precision: Collection[str] | None = None,
    int8: bool = False,
    vnni: bool = False,
    shape: InputShapes = None,
    data: Any = None,
    inputs: binding.Inputs = None,
    prefix: str | None = None,
    label: str | None = None,
    corpus: Any = None,
    corpus_key: str | None = None,
    corpus_input: str | None = None,
    corpus_prefix: str | None = None,
    query_key: str | None = None,
    rows: int | None = None,
    held_out: int | None = None,
    pre: loading.ModelSource | None = None,
    include_pre: bool = False,
    score: str = "auto",
    eval_func: EvalFunc | None = None,
    score_key: str | None = None,
    only: Collection[str] | None = None,
    skip: Collection[str] = (),
    force: Mapping[str, float] | None = None,
    distill: int = 0,
    seed: int = 0,
    spark: Any = None,
    cache: files.Location | None = None,
    progress: Progress | None = None,
    **unknown: None,
) -> Result:
    """Return a model with at most `keep` of this one's parameters, MACs, bytes or latency.

    `max_drop`, in place of `keep`, gives the cheapest model within that many points of `metric`.
    `methods` are "prune" and "factorise" by default, and under a budget of MACs or latency also
    "merge-tokens" and "resolution", where they apply. `precision` lists "int8", "int4" or
    "float16", and with nothing else to reach only quantises. Layers then stay in float where
    int8 or float16 would cost more than about a point. `vnni` allows full 8-bit weights.
    `distill` trains the result to match this model, on that many rows of `data`.

    With `cascade` and `max_drop`, a classifier becomes one file in which a deeply cut model answers
    the rows that it is sure of, and the original the others, in int8 if that is safe. `budget` is
    then "latency" by default, which implies `int8`. Otherwise it is "params" by default.

    If the result has collapsed or misses its latency, `CompressionFailed` is raised, and holds it.

    `data` is a table's URI or a DataFrame, which run on Spark, or arrays. With neither data nor
    an `eval_func`, ranks are chosen from the weights alone. `prefix` is put before each text of
    `data`, as in `predict`, and is not stored in the result. `model` is not changed. Any other
    keyword is refused, with its near matches.

    An embedder is judged by what a search finds. With a `corpus`, the rows of `data` are the
    queries, and `label` lists the relevant keys. With a `query_key`, a reranker is judged by its
    order of each query's rows, and `label` is a grade. Both are as in `evaluate`.
    """
    keywords = dict(locals())  # So far these are the arguments, and most are options by that name.
    del keywords["model"], keywords["keep"], keywords["unknown"]
    options = CompressionOptions.of(keywords | unknown)
    keeps = [] if keep is None else [keep]
    (result,) = pipeline.run(model, keeps, options)
    return result


def sweep(model: loading.ModelSource, keeps: Iterable[float | str], **options: Any) -> list[Result]:
    """Return a result for each of `keeps`, from one analysis. It takes `compress`'s options."""
    if isinstance(keeps, Iterable) and not isinstance(keeps, str):
        keeps = list(keeps)
    if not isinstance(keeps, list) or not keeps:
        raise UserError(f"keeps is {keeps!r}, expected a list of one share or more.")
    return pipeline.run(model, keeps, CompressionOptions.of(options))
