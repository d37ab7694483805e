"""A model and its sampled rows, checked and sent to where the tasks run."""

import functools
import hashlib
import itertools
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from compress import costs, quality
from compress.layers import Layer, find_layers
from compress.network import Part, Tensors
from compress.prepare import prepare
from compress.rows import ArraySource, Feeder, Row, Source, pre_matches
from compress.score import choose_terms
from compress.settings import Settings
from compress.workspace import Batch, Parcel, Runner, Sizes, Workspace
from ml.graph import binding, runtime
from spark_ext.errors import UserError

_PROBE_ROWS = 32
_LEAST_ROWS = 1024
_CONFIRMING = 3  # with max_drop, this many times the usual rows are held out


class Study:
    """Making one finds the user's mistakes that need no rows. `start` reads the rows."""

    def __init__(self, model: runtime.ModelSource, settings: Settings) -> None:
        self.settings, self.seconds = settings, dict[str, float]()
        self.progress = settings.progress or (lambda stage, done, total: None)
        with self.stage("load"):
            self.original = runtime.load_model(model)
            self.network = prepare(self.original)
            self.ports = binding.model_inputs(self.original)
            self.layers = find_layers(self.network)
            self.reasons = settings.reasons(self.layers)
            self.pre = None if settings.pre is None else runtime.load_model(settings.pre)
            self.pre_matches = pre_matches(self.pre, self.ports) if self.pre else []
            runtime.make_session(self.network.to_model(), threads=1)
        self.runner = Runner(1 if settings.eval_func else None)  # it need not be thread-safe
        self.held_out: list[Parcel[list[Batch]]] = []
        self.output, self.task = "", "values"
        self._hash = hashlib.sha256(self.original.SerializeToString(deterministic=True))

    @property
    def free(self) -> list[Layer]:
        """The layers that may change."""
        return [layer for layer in self.layers if layer.name not in self.reasons]

    @property
    def fingerprint(self) -> str:
        """A hash of the model and of the rows to fit on."""
        return self._hash.hexdigest()

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start

    def start(self) -> None:
        """Check the columns, and only then start Spark, if the data or the user calls for it."""
        settings, data, spark = self.settings, self.settings.data, self.settings.spark
        sql, table = sys.modules.get("pyspark.sql"), None
        if isinstance(data, (str, os.PathLike, *([sql.DataFrame] if sql else []))):
            from compress.distribute import TableSource

            table = TableSource(settings.data)
        source = None if data is None else table or ArraySource(data)
        if source:
            feeder = Feeder(self.ports, source.columns, settings.inputs, settings.label, self.pre)
        if table or (spark and (source or settings.eval_func)):
            from compress.distribute import SparkRunner

            self.runner.close()
            with self.stage("spark"):
                spark = spark() if callable(spark) else spark
                self.runner = SparkRunner(table.start(spark) if table else spark)
        with self.stage("sample"):
            self.work = Workspace(self.runner.send(self.network), seed=settings.seed)
            self._sample(source, feeder) if source else self._count(None)

    def _count(self, row: Tensors | None) -> None:
        """Count MACs, and make the batch that is timed. With no rows, that may be impossible."""
        feeds, batch = costs.example(self.ports, self.settings.shape, row)
        self.costs: costs.Costs | None = None
        self.timed: Tensors = {}
        optional = self.settings.budget == "params" and not self.settings.shape and row is None
        with suppress(*[UserError] * optional):  # made-up inputs need not suit the model
            if not feeds:
                listed = ", ".join(f"{port.name} ({port})" for port in self.ports)
                raise UserError(
                    f"MACs and latency depend on the sizes of the inputs: {listed}. "
                    "Give them with --shape, or give data."
                )
            self.costs = costs.Costs.measure(self.network, self.layers, feeds)
            batch = batch or Sizes.affordable(self.costs.total).batch
            timed = costs.repeated(feeds, self.ports, batch)
            if optional:
                Part(self.network, self.network.outputs)(timed)
            self.timed = timed

    def _sample(self, source: Source, feeder: Feeder) -> None:
        settings, more = self.settings, _CONFIRMING if self.settings.max_drop else 1
        most = Sizes.affordable(0)
        limit = (settings.rows or most.fit) + (settings.held_out or more * most.held_out)
        self.progress("Sampling", 0, 1)
        count, rows = source.sample(
            list(feeder.columns.values()), feeder.label, limit, settings.seed
        )
        if count < 2:
            found = "one distinct row" if count else "no rows"
            raise UserError(
                f"the data is empty or too small: it has {found} without nulls. "
                "At least one is needed to fit on, and one to measure on."
            )
        if (settings.held_out or 0) >= count:
            raise UserError(
                f"held_out is {settings.held_out} and the data has {count} usable rows, which "
                "leaves none to fit on."
            )
        first = list(itertools.islice(rows, _PROBE_ROWS))
        singles = sorted(feeder.batches(first, 1), key=lambda batch: batch.mask.sum())
        typical = singles[len(singles) // 2].feeds
        self._count(typical)
        self.row_costs = self.costs
        if settings.shape:
            self.row_costs = costs.Costs.measure(self.network, self.layers, typical)
        assert self.row_costs
        sizes = Sizes.affordable(self.row_costs.total)
        # Enough rows for 32 patches to each dimension of every layer of some weight.
        slight = sum(layer.stored for layer in self.layers) / 200
        usable = [layer for layer in self.layers if not layer.reason and layer.stored > slight]
        needed = [32 * layer.width // self.row_costs.positions(layer) for layer in usable]
        fit = settings.rows or min(max([_LEAST_ROWS, *needed]), sizes.fit)
        held_out = settings.held_out or more * sizes.held_out
        if fit + held_out > count:
            held_out = min(settings.held_out or max(count // 3, count - fit, 1), count - 1)
            fit = min(fit, count - held_out)
        sizes = replace(sizes, fit=fit, held_out=held_out)
        self._judge(feeder.batches(first, sizes.batch), sizes)
        rows = itertools.chain(first, rows)
        chunks = tuple(self._chunks(rows, fit, feeder, hashed=True))
        self.work = replace(self.work, chunks=chunks)
        self.held_out = list(self._chunks(rows, held_out, feeder, hashed=False))
        self.progress("Sampling", 1, 1)

    def _judge(self, batches: list[Batch], sizes: Sizes) -> None:
        """Decide what is scored, and how the labels are compared."""
        network, score, batch = self.network, self.settings.score, batches[0]
        choose = functools.partial(choose_terms, network, self.layers, batch.feeds, batch.mask)
        terms = choose(score)
        if judged := quality.head(network, terms, batches):
            self.output, self.task = judged
            if self.task == "scores" and batch.labels is not None:
                terms = choose("kl") if score == "auto" and len(terms) == 1 else terms
        elif batch.labels is not None:
            raise UserError("no output of the model has a row for each label. Leave out label.")
        if self.settings.max_drop and self.task == "values":
            raise UserError(
                "max_drop counts points of accuracy, and no output is known to give one class for "
                "each row. If one does, give class numbers as label. Or else use keep."
            )
        seen = {
            name for node in network.between((), [t.tensor for t in terms]) for name in node.output
        }
        for layer in self.free:
            if not self.settings.eval_func and seen.isdisjoint(use.result for use in layer.uses):
                self.reasons[layer.name] = "the score cannot see it: give an eval_func"
        self.work = replace(self.work, terms=tuple(terms), sizes=sizes)

    def _chunks(
        self, rows: Iterator[Row], count: int, feeder: Feeder, *, hashed: bool
    ) -> Iterator[Parcel[list[Batch]]]:
        sizes = self.work.sizes
        for start in range(0, count, sizes.chunk):
            taken = list(itertools.islice(rows, min(sizes.chunk, count - start)))
            batches = feeder.batches(taken, sizes.batch)
            for array in (a for b in batches if hashed for a in (*b.feeds.values(), b.mask)):
                data = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
                self._hash.update(repr(array.shape).encode() + data)
            yield self.runner.send(batches)
