"""Prepare a model on the driver, and run it over Arrow batches on an executor."""

import functools
import hashlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pyarrow as pa
from onnx.external_data_helper import uses_external_data
from pyspark.sql import DataFrame, SparkSession

from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.feeding.independence import Arithmetic
from ndspark.ml.feeding.plan import RowPlan
from ndspark.ml.graph.model import binding, loading
from ndspark.ml.graph.model.binding import Inputs
from ndspark.ml.graph.model.describe import count_bytes, tensors
from ndspark.ml.graph.model.loading import ModelSource
from ndspark.ml.graph.model.weights import ONE_FILE_BYTES, Weights
from ndspark.ml.graph.running import axes, runtime
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.sources import resolve
from ndspark.ml.scoring import probe
from ndspark.ml.scoring.chunks import Chunks, Types, decode
from ndspark.ml.scoring.options import ScoringOptions
from ndspark.ml.scoring.scored import Scored
from ndspark.spark_ext import files, register
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import ship

FILE_NAMES = ("model.onnx", "model.onnx.data")


class Model:
    """A model that has been read and analysed, and is ready to be sent."""

    def __init__(self, source: ModelSource) -> None:
        proto, path = loading.parse_model(resolve(source))
        held = Weights()
        self.outline = held.outline(proto, path)
        self.inputs = binding.model_inputs(self.outline)
        if not self.inputs:
            raise UserError("the model has no input, so there is nothing to feed it.")
        self.card = Card.of(self.outline)
        folder = tempfile.mkdtemp(prefix="ndspark-")
        weakref.finalize(self, _remove, folder, os.getpid())
        self.files = [Path(folder, FILE_NAMES[0])]  # a copy that no one else changes
        if count_bytes(proto) < ONE_FILE_BYTES and not any(map(uses_external_data, tensors(proto))):
            self.files[0].write_bytes(files.read_bytes(path) if path else proto.SerializeToString())
        else:
            self.files = list(map(Path, held.save(held.outline(self.outline), self.files[0])))

    def pieces(self, size: int) -> Iterator[tuple[int, int, bytes]]:
        """Yield each file's number, with each piece of it and where that starts."""
        for number, path in enumerate(self.files):
            with path.open("rb") as file:
                while piece := file.read(size):
                    yield number, file.tell() - len(piece), piece

    @functools.cached_property
    def outputs(self) -> dict[str, axes.Output]:
        return axes.analyse(self.outline)

    @functools.cached_property
    def sha256(self) -> str:
        """The hash of the model's file. With external data, that of the model and its data."""
        digest = hashlib.sha256()
        for *_, piece in self.pieces(2**24):
            digest.update(piece)
        return digest.hexdigest()

    def make_feeder(
        self, columns: Sequence[str], options: ScoringOptions, *, label: str | None = None
    ) -> Feeder:
        """Decide which of a table's columns feed the model. `label` feeds it only if named."""
        pre = None if options.pre is None else loading.load_model(resolve(options.pre))
        return Feeder(self.outline, columns, options.inputs, label=label, pre=pre)

    def make_plan(self, feeder: Feeder, outputs: Iterable[str], options: ScoringOptions) -> RowPlan:
        """Plan how to compute these outputs, which must be among the feeder's `results`."""
        return RowPlan.of(feeder, list(outputs), Arithmetic.of(self.outline), options.batch_size)

    def make_scorer(self, df: DataFrame, plan: RowPlan, options: ScoringOptions) -> "Scorer":
        """Send the model to the executors, and adjust the plan by a dry run on the first rows."""
        return self.send_to_executors(df.sparkSession, plan, options).checked(df)

    def send_to_executors(
        self, spark: SparkSession, plan: RowPlan, options: ScoringOptions
    ) -> "Scorer":
        """Send the model's files to the executors, and return what a task needs to run them."""
        register(spark)
        if options.provider not in (None, "CPUExecutionProvider"):
            plan.runner.allow_rounding()  # an accelerator picks its precision by a batch's shape
        shipments = tuple(ship.ship_file(spark, path) for path in self.files)
        providers = (options.provider,) if options.provider else ()
        return Scorer(shipments, providers, plan, options.errors)

    # Evaluation still calls these three with separate keywords.

    def feeder(
        self,
        columns: Sequence[str],
        inputs: Inputs = None,
        *,
        label: str | None = None,
        pre: ModelSource | None = None,
    ) -> Feeder:
        return self.make_feeder(columns, ScoringOptions(inputs=inputs, pre=pre), label=label)

    def plan(self, feeder: Feeder, outputs: Iterable[str], batch_size: int | None) -> RowPlan:
        return self.make_plan(feeder, outputs, ScoringOptions(batch_size=batch_size))

    def send(
        self, spark: SparkSession, plan: RowPlan, provider: str | None, errors: str = "raise"
    ) -> "Scorer":
        return self.send_to_executors(spark, plan, ScoringOptions(provider=provider, errors=errors))


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked child
        shutil.rmtree(folder, ignore_errors=True)


def check_errors(errors: str) -> None:
    ScoringOptions(errors=errors)


@functools.lru_cache(maxsize=8)
def _session(
    shipments: tuple[ship.Shipment, ...], threads: int, providers: tuple[str, ...]
) -> ort.InferenceSession:
    """Open a model once in each worker process, however many tasks and jobs it serves."""
    with tempfile.TemporaryDirectory() as folder:
        for name, shipment in zip(FILE_NAMES, shipments, strict=False):
            Path(folder, name).symlink_to(shipment.path().resolve())  # the names that it expects
        path = str(Path(folder, FILE_NAMES[0]))
        return runtime.make_session(path, threads=threads, providers=providers)


@dataclass(frozen=True)
class Scorer:
    """What a task needs to run a model."""

    shipments: tuple[ship.Shipment, ...]
    providers: tuple[str, ...]
    plan: RowPlan
    errors: str = "raise"

    @property
    def columns(self) -> list[str]:
        """The columns that it reads, each once."""
        return list(dict.fromkeys(self.plan.feeder.columns.values()))

    def session(self) -> ort.InferenceSession:
        return _session(self.shipments, ship.task_cores(), self.providers)

    def __call__(self, cells: Mapping[str, Rows]) -> list[Rows]:
        """Return each output for decoded rows. There must be a row, and none may be null."""
        found, _ = self.plan.run(self.session(), cells)
        return [found[output.port.name] for output in self.plan.outputs]

    def checked(self, df: DataFrame) -> "Scorer":
        """Try a few of these rows in a batch and alone, warn of what that shows, and act on it."""
        probe.check(df, self.plan, self.session, self.errors)
        return self

    def stream(self, batches: Iterable[Sequence[pa.Array]], types: Types) -> Iterator[Scored]:
        """Score a task's batches, in chunks. `types` is from `feed`, and may have more columns."""
        chunks = Chunks(self.plan)
        for arrays in (chunk for batch in batches for chunk in chunks.of(batch)):
            scored = self.score(arrays, types)
            if scored.valid.any():
                chunks.learn([*scored.outputs.values(), *scored.cells.values()], scored.prepared)
            yield scored

    def score(self, arrays: Sequence[pa.Array], types: Types) -> Scored:
        """Score one chunk. With `errors` "null", halve it until each failing row stands alone."""
        session, count = self.session(), len(arrays[0])  # a model that cannot load is no bad row
        names = [output.port.name for output in self.plan.outputs]
        try:
            cells, valid = decode(arrays, types, self.plan.feeder.pictures)
            if valid is not None and not valid.any():
                return Scored.empty(count, names, types)
            found, batches = self.plan.run(session, cells)
        except UserError as error:
            if self.errors == "raise":
                raise
            if count == 1:
                return Scored.empty(1, names, types, str(error))
        else:
            valid = np.ones(count, bool) if valid is None else valid
            prepared = sum(rows.nbytes for batch in batches for rows in batch.feeds.values())
            outputs = {name: found[name] for name in names}
            return Scored(valid, outputs, cells, self.plan.facts(batches), {}, prepared)
        first = self.score([array[: count // 2] for array in arrays], types)
        return first.followed_by(self.score([array[count // 2 :] for array in arrays], types))
