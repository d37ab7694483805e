"""Prepare a model on the driver, and run it over Arrow batches on an executor."""

import functools
import hashlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import pyarrow as pa
import pyarrow.compute as pc
from onnx.external_data_helper import uses_external_data
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import types as T

from ml.graph import axes, binding, runtime
from ml.graph.describe import count_bytes, tensors
from ml.graph.rows import RowPlan, Rows
from ml.graph.weights import ONE_FILE_BYTES, Weights
from spark_ext import columns, convert, files, kinds, register, ship
from spark_ext.errors import UserError, unknown

_FILE_NAMES = ("model.onnx", "model.onnx.data")
_TINY_BYTES = 2**16  # with fewer bytes of weights, calls cost more than arithmetic
_CHUNK_BYTES = 2**24  # of decoded inputs and outputs at a time
_PLAIN = (T.NumericType, T.BooleanType, T.StringType)


class Model:
    """A model that has been read and analysed, and is ready to be sent."""

    def __init__(self, source: runtime.ModelSource) -> None:
        proto, path = runtime.parse_model(source)
        held = Weights()
        self.outline = held.outline(proto, path)
        self.inputs = binding.model_inputs(self.outline)
        if not self.inputs:
            raise UserError("the model has no input, so there is nothing to feed it.")
        self.outputs = axes.analyse(self.outline)
        size = count_bytes(proto)
        self._most_rows = 4096 if size < _TINY_BYTES else 64
        if size < ONE_FILE_BYTES and not any(map(uses_external_data, tensors(proto))):
            self._contents = [files.read_bytes(path) if path else proto.SerializeToString()]
        else:
            with tempfile.TemporaryDirectory() as folder:
                written = held.save(held.outline(self.outline), Path(folder, _FILE_NAMES[0]))
                self._contents = [Path(file).read_bytes() for file in written]

    @functools.cached_property
    def sha256(self) -> str:
        """The hash of the model's file. With external data, that of the model and its data."""
        digest = hashlib.sha256()
        for content in self._contents:
            digest.update(content)
        return digest.hexdigest()

    def output(self, name: str) -> axes.Output:
        if name not in self.outputs:
            raise unknown("model output", name, self.outputs)
        return self.outputs[name]

    def declared(self, name: str) -> onnx.TypeProto:
        return next(value.type for value in self.outline.graph.output if value.name == name)

    def plan(
        self, bound: Mapping[str, str], outputs: Iterable[str], batch_size: int | None
    ) -> RowPlan:
        if batch_size is not None and batch_size < 1:
            raise UserError(f"the batch size is {batch_size}, expected 1 or more.")
        inputs = {port: bound[port.name] for port in self.inputs}
        return RowPlan(inputs, list(map(self.output, outputs)), batch_size, self._most_rows)

    def send(self, spark: SparkSession, plan: RowPlan, provider: str | None) -> "Scorer":
        register(spark)
        shipments = tuple(ship.ship(spark, content) for content in self._contents)
        return Scorer(shipments, (provider,) if provider else (), plan)


@functools.lru_cache(maxsize=8)
def _session(
    shipments: tuple[ship.Shipment, ...], threads: int, providers: tuple[str, ...]
) -> ort.InferenceSession:
    """Open a model once in each worker process, however many tasks and jobs it serves."""
    with tempfile.TemporaryDirectory() as folder:
        for name, shipment in zip(_FILE_NAMES, shipments, strict=False):
            Path(folder, name).symlink_to(shipment.path().resolve())  # the names that it expects
        path = str(Path(folder, _FILE_NAMES[0]))
        return runtime.make_session(path, threads=threads, providers=providers)


@dataclass(frozen=True)
class Scorer:
    """What a task needs to run a model."""

    shipments: tuple[ship.Shipment, ...]
    providers: tuple[str, ...]
    plan: RowPlan

    def __call__(self, cells: Mapping[str, Rows]) -> list[Rows]:
        return self.plan.run(_session(self.shipments, ship.task_cores(), self.providers), cells)


def _holds_tensors(data_type: T.DataType) -> bool:
    if isinstance(data_type, T.ArrayType):
        return _holds_tensors(data_type.elementType)
    return isinstance(data_type, _PLAIN) or kinds.udt_of(data_type) is not None


def _without_decimals(data_type: T.DataType) -> T.DataType:
    if isinstance(data_type, T.ArrayType):
        return T.ArrayType(_without_decimals(data_type.elementType), data_type.containsNull)
    return T.DoubleType() if isinstance(data_type, T.DecimalType) else data_type


def feed(df: DataFrame, names: Iterable[str]) -> tuple[list[Column], dict[str, T.DataType]]:
    """Return the columns to send to Python, each once, and the types to decode them as."""
    selected: list[Column] = []
    types = {}
    for name in dict.fromkeys(names):
        data_type = df.schema[name].dataType
        if not _holds_tensors(data_type):
            raise UserError(
                f"column {name!r} is {kinds.describe(data_type)}, which a model cannot take. "
                "Expected arrays, images, numbers, text, or lists of them."
            )
        value = convert.column(name)  # a UDT reaches Arrow as its struct, with no conversion
        if (plain := _without_decimals(data_type)) != data_type:
            value = value.cast(plain)
        selected.append(value.alias(f"c{len(selected)}"))
        types[name] = kinds.restored(plain)
    return selected, types


def decode(
    arrays: Sequence[pa.Array], types: Mapping[str, T.DataType]
) -> tuple[dict[str, Rows], np.ndarray | None]:
    """Decode the rows that have no null. If some have one, also return which have none."""
    valid = None
    if any(array.null_count for array in arrays):
        mask = functools.reduce(pc.and_, (array.is_valid() for array in arrays))
        arrays, valid = [array.filter(mask) for array in arrays], np.asarray(mask)
    cells = {}
    for (name, data_type), array in zip(types.items(), arrays, strict=True):
        values = columns.to_numpy(array, data_type) if len(array) else []
        cells[name] = list(columns.rows(values)) if isinstance(values, dict) else values
    return cells, valid


def first_row(df: DataFrame, names: Iterable[str]) -> dict[str, Any] | None:
    """Read one row in which none of these columns is null."""
    selected, types = feed(df, names)
    table = convert.to_structs(df.select(*selected)).dropna().limit(1).toArrow()
    cells, _ = decode(table.columns, types)
    return {name: rows[0] for name, rows in cells.items()} if len(table) else None


class Chunks:
    """Cut batches into pieces that stay small when decoded: a short URI may be a large picture."""

    def __init__(self, plan: RowPlan) -> None:
        self._unit = binding.fixed_batch(plan.inputs) or plan.batch_size or 1
        self._rows = 16

    def of(self, arrays: Sequence[pa.Array]) -> Iterator[list[pa.Array]]:
        start = 0
        while start < len(arrays[0]):
            rows = max(self._rows // self._unit, 1) * self._unit
            yield [array.slice(start, rows) for array in arrays]
            start += rows

    def learn(self, decoded: Sequence[Rows]) -> None:
        """Size the next piece by what this one came to."""
        size = sum(
            rows.nbytes if isinstance(rows, np.ndarray) else sum(np.asarray(c).nbytes for c in rows)
            for rows in decoded
        )
        self._rows = min(32 * self._rows, 2**16, _CHUNK_BYTES * len(decoded[0]) // max(size, 1) + 1)
