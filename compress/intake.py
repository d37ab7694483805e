"""The first two stages: take in the model, and then the rows."""

import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

from ndspark.compress.analysis.cache import MeasurementCache, digest_of
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.data import sampling
from ndspark.compress.data.rows import RowCounts, Sample
from ndspark.compress.data.sampling import SampledRows
from ndspark.compress.data.sources import ArraySource
from ndspark.compress.evaluate import exam as exams
from ndspark.compress.evaluate.latency import Stopwatch
from ndspark.compress.evaluate.quality import Exam
from ndspark.compress.execution.runner import BroadcastItem, Runner
from ndspark.compress.graph import example, probing, storage, structure, tying
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.graph.prepare import prepare
from ndspark.compress.options import CompressionOptions
from ndspark.compress.plan.budgets import BUDGETS, CostBaseline
from ndspark.compress.techniques.base import Technique, WorkingModel
from ndspark.ml.feeding.feeder import Feeder, pre_matches
from ndspark.ml.graph.model import linked, loading
from ndspark.ml.graph.model.describe import count_parameters
from ndspark.ml.graph.running import runtime
from ndspark.ml.hub.sources import resolve
from ndspark.spark_ext.errors import UserError

_METHOD = 3  # raise it when a change to a technique or the score changes what is measured
_INT8_OPSET = 14  # a scale for each channel, and a Reshape that keeps an empty axis


@dataclass(frozen=True)
class Loaded:
    network: Network
    layers: Sequence[Layer]
    fixed: Mapping[str, str]
    parameters: int
    bytes: int
    pre: onnx.ModelProto | None
    pre_matches: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Ready:
    """A model with its rows, sent to where the tasks run."""

    working: WorkingModel
    baseline: CostBaseline
    work: Workspace
    exam: Exam
    held_out: Sample = field(default_factory=Sample)
    confirming: Sample = field(default_factory=Sample)


def load(model: loading.ModelSource, settings: CompressionOptions) -> Loaded:
    """Find the user's mistakes that need no rows."""
    original = loading.load_linked(resolve(model))
    network = prepare(
        original.model, *[_INT8_OPSET] * bool({"int8", "int4"} & {*settings.precisions})
    )
    network = tying.tie_embeddings(network) if "int4" in settings.precisions else network
    layers, pre = find_layers(network), settings.pre and loading.load_model(settings.pre)
    matches = pre_matches(pre, network.input_ports) if pre else []
    sizes = count_parameters(original.model), linked.saved_size(original.model)
    del original
    storage.spill(network.model)
    runtime.check_loads(network.to_linked_model().model)
    return Loaded(network, layers, settings.fixed(layers), *sizes, pre or None, matches)


@contextmanager
def connect(
    loaded: Loaded, settings: CompressionOptions
) -> Iterator[tuple[Any, Feeder | None, Callable[[], Runner]]]:
    """Yield the source, its feeder, and what starts the runner: the columns are checked first."""
    data, spark, sql, table = settings.data, settings.spark, sys.modules.get("pyspark.sql"), None
    if isinstance(data, (str, os.PathLike, *([sql.DataFrame] if sql else []))):
        from ndspark.compress.execution.table import TableSource

        table = TableSource(settings.data, spark)
    source, feeder = None if data is None else table or ArraySource(data), None
    started: list[Runner] = []
    if source:
        options: dict[str, Any] = {"label": settings.label, "pre": loaded.pre, "strict": True}
        feeder = Feeder(loaded.network.outline()[0], source.columns, settings.inputs, **options)

    def start() -> Runner:
        if table or (spark and (source or settings.eval_func)):
            from ndspark.compress.execution.spark import SparkRunner

            session = spark() if callable(spark) else spark
            started.append(SparkRunner(table.start(session) if table else session))
        else:
            started.append(Runner(1 if settings.eval_func else None))  # it need not be thread-safe
        return started[0]

    try:
        yield source, feeder, start
    finally:
        for runner in started:
            runner.close()


def take_rows(
    loaded: Loaded,
    settings: CompressionOptions,
    source: Any,
    feeder: Feeder | None,
    runner: Runner,
    techniques: Collection[Technique],
) -> Ready:
    original = loaded.network
    if feeder is None:
        working = WorkingModel(original, loaded.layers, loaded.fixed, None, ())
        baseline = _baseline(loaded, settings, working, None, "")
        work = Workspace(runner.send(original), seed=settings.seed)
        return Ready(
            replace(working, costs=baseline.costs),
            baseline,
            work,
            Exam(work.network, None, None, (), None),
        )
    asked = (settings.rows, settings.held_out, settings.seed, bool(settings.max_drop))
    masks = feeder.task.labels_each_pixel or settings.metric is not None
    amounts = sampling.SampleOptions(*asked, hashed=settings.cache is not None, masks=masks)
    drawn = sampling.draw(original, loaded.layers, source, feeder, runner, amounts)
    terms, head = exams.choose_score(
        original, loaded.layers, drawn, settings.score, settings.metric
    )
    narrow = any(t.needs_rows for t in techniques) and terms and not settings.eval_func
    working = _subject(loaded, drawn, narrow, [term.tensor for term in terms], settings)
    for technique in techniques:
        network = technique.prepare(working, [batch.feeds for batch in drawn.batches])
        working = replace(working, network=network)
    both = runner.send((original, working.network))  # so that they share their weights
    work = Workspace(BroadcastItem(both, 1), drawn.fit, tuple(terms), drawn.sizes, settings.seed)
    names = source.class_names(settings.label) if settings.label else None
    exam = exams.set_exam(original, BroadcastItem(both, 0), drawn, head, settings.metric, names)
    if settings.max_drop and not (exam.drops if exam.judge else head and head.task != "values"):
        raise UserError(
            "max_drop counts points of accuracy, and no output is known to give one class for "
            "each row. If one does, give class numbers as label. Or name another metric, with "
            "its label, or use keep. For a language model's perplexity, first run "
            "`ndspark export MODEL --task language`."
        )
    key = [drawn.fingerprint, feeder.columns, str(terms), str(replace(drawn.sizes, held_out=0))]
    baseline = _baseline(loaded, settings, working, drawn, key)
    return Ready(working, baseline, work, exam, drawn.held_out, drawn.confirming)


def _subject(
    loaded: Loaded,
    drawn: SampledRows,
    narrow: Any,
    scored: Sequence[str],
    settings: CompressionOptions,
) -> WorkingModel:
    """`narrow` allows the exact rewrite that computes only the positions that are read."""
    network, layers, probes = loaded.network, loaded.layers, drawn.probes
    if narrow and structure.narrow_sequences(
        model := network.model.clone(), probing.shapes_by_tensor(probes)
    ):
        narrowed = replace(network, model=model)
        found = probing.probe_shapes(
            narrowed, drawn.row, example.varied_batches(drawn.row, network.input_ports)
        )
        if all(found[0].get(name) == probes[0][name] for name in scored):
            network, layers, probes = narrowed, find_layers(narrowed), found
    seen = {name for node in network.nodes_between((), scored) for name in node.output}
    unseen = (x for x in layers if seen.isdisjoint(use.result for use in x.uses))
    fixed = {
        x.name: "the score cannot see it: give an eval_func"
        for x in unseen
        if not settings.eval_func
    }
    return WorkingModel(
        network, layers, fixed | dict(loaded.fixed), Costs.from_shapes(network, probes[0]), probes
    )


def _baseline(
    loaded: Loaded,
    settings: CompressionOptions,
    working: WorkingModel,
    drawn: SampledRows | None,
    key: Any,
) -> CostBaseline:
    """Count MACs, and make the batch that is timed. With no rows, that may be impossible."""
    original, ports = loaded.network, loaded.network.input_ports
    if settings.cache is not None:
        key = [_METHOD, digest_of(*working.network.outline(), loaded.pre), key, settings.seed]
    cache = MeasurementCache(settings.cache, key)
    found = CostBaseline(
        loaded.parameters, loaded.bytes, None, original, working.network, {}, None, None, cache
    )
    budget = BUDGETS[settings.budget]
    optional = not (budget.needs_shapes or settings.shape or drawn)
    with suppress(*[UserError] * optional):  # made-up inputs need not suit the model
        row, batch = example.example_row(ports, settings.shape, drawn.row if drawn else None)
        _check_made(row, ports)
        if drawn and not settings.shape:
            macs, costs = Costs.from_shapes(original, drawn.probes[0]).total_macs, working.costs
        else:
            costs = Costs.measure(working.network, row)
            macs = (
                costs if working.network is original else Costs.measure(original, row)
            ).total_macs
        found = replace(found, macs=macs, row=row, costs=costs)
        batch = (
            batch
            or (drawn.sizes if drawn and not settings.shape else RowCounts.affordable(macs)).batch
        )
        found = replace(found, stopwatch=Stopwatch(original, example.repeat_row(row, ports, batch)))
    return found


def _check_made(row: Tensors, ports: Sequence[Any]) -> None:
    if not row:
        listed = ", ".join(f"{port.name} ({port})" for port in ports)
        raise UserError(
            f"MACs and latency depend on the sizes of the inputs: {listed}. "
            "Give them with --shape, or give data."
        )
