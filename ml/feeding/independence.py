"""Check on real rows that a row gets the same outputs in a batch as it does alone.

A trial of the graph has shown by then that no row's data reaches another. What is left to find are
effects that every batch has: padding that a mask does not hide, or a row's place in a fixed batch.
Some difference is only rounding, and `RoundingBehaviour` says how much of it to expect.
"""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import onnx

from ndspark.ml.feeding.batch import Batch
from ndspark.ml.feeding.gathering import RunResult, as_copies_of, split_rows
from ndspark.ml.graph.editing.traversal import model_nodes, tensors
from ndspark.ml.graph.running.axes import Output
from ndspark.ml.graph.running.rows import Rows

NOISE_KEY = "ndspark.batch_noise"
"""The metadata key under which a model stores its `batch_noise`: {"version": 1, "relative": r}."""

# These tolerances are relative L2 differences.
_FLOAT32_TOLERANCE = 1e-4  # Float32 sums in another order stay far below this.
QUANTISED_TOLERANCE = 0.1  # One value that rounds the other way can move the outputs this far.

_NOISE_BATCH_SIZE = 16
_TYPICAL_NORM_ROWS = 64  # The rows of a batch from which an output's typical size is taken.
_ROUNDING_NAME_PARTS = ("Quant", "QLinear", "Integer", "NBits", "Round", "QAttention", "QGemm")
_HALF_FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)

RunFunction = Callable[[Mapping[str, np.ndarray]], RunResult]
"""Runs a model once: it takes the feeds, and returns the outputs by name."""


class _BatchSource(Protocol):
    """The part of `Feeder` that is needed here. Importing that class would make a cycle."""

    outputs: dict[str, Output]

    def batches(self, cells: Mapping[str, Rows], size: int | None = None) -> list[Batch]: ...


@dataclass(frozen=True)
class RoundingBehaviour:
    """How a model rounds, which decides how far a row in a batch may be from the row alone."""

    rounds: bool = False
    """Whether it rounds coarsely, as a quantised model or one in half floats does."""

    noise: float | None = None
    """The `batch_noise` that its metadata declares, for those who run it in batches elsewhere."""

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "RoundingBehaviour":
        operators = {node.op_type for node in model_nodes(model)}
        quantised = any(part in name for name in operators for part in _ROUNDING_NAME_PARTS)
        rounds = quantised or any(tensor.data_type in _HALF_FLOATS for tensor in tensors(model))
        return cls(rounds=rounds, noise=_declared_noise(model))


def _declared_noise(model: onnx.ModelProto) -> float | None:
    """Return the noise in a model's metadata, or None if it is absent or cannot be read."""
    text = next((entry.value for entry in model.metadata_props if entry.key == NOISE_KEY), "")
    try:
        record = json.loads(text)
        noise = float(record["relative"])
        return noise if record["version"] == 1 and 0 <= noise < math.inf else None
    except (ValueError, KeyError, TypeError):
        return None


@dataclass(frozen=True)
class IndependenceCheck:
    """Compares the `result` of a batch that has run with what its rows give when run again."""

    run: RunFunction
    outputs: Mapping[str, Output]
    batch: Batch
    result: RunResult

    def difference_from_alone(self, rows: Iterable[int]) -> float:
        """Run each of these rows alone, and return the largest relative difference."""
        return max(self._difference(row, self.batch.only(row)) for row in rows)

    def are_independent(self, rows: Sequence[int], rounding: RoundingBehaviour) -> bool:
        """Say whether these rows differ from their runs alone by no more than rounding explains."""
        difference = self.difference_from_alone(rows)
        if difference <= _FLOAT32_TOLERANCE:
            return True
        if not (rounding.rounds and difference <= QUANTISED_TOLERANCE):
            return False
        # onnxruntime chooses kernels by a batch's shape, and their last bit can flip a rounding.
        # A batch of the same shape gets the same kernels, so there only a leak changes a row.
        return all(self._difference_among_copies(row) <= _FLOAT32_TOLERANCE for row in rows)

    def _difference_among_copies(self, row: int) -> float:
        """Compare a row with itself in the same place of a batch that holds only copies of it."""
        copies = self.batch.only(row, len(self.batch.mask), trim=False)
        return self._difference(row, copies, position=row)

    def _difference(self, row: int, other: Batch, position: int = 0) -> float:
        """Run `other`, and return how far its row at `position` is from `row` of this batch."""
        other_result = self.run(other.feeds)
        differences = [0.0]
        for name, value in self.result.items():
            output = self.outputs[name]
            batch_rows = split_rows(self.batch, output, value)
            other_value = other_result[name]
            if position:  # Only the first row of `other` counts as real, so bring that one there.
                other_value = as_copies_of(output, other_value, position)
            other_row = split_rows(other, output, other_value)[0]
            neighbours = batch_rows[:_TYPICAL_NORM_ROWS]
            differences.append(relative_difference(batch_rows[row], other_row, neighbours))
        return max(differences)


def batch_noise(run: RunFunction, feeder: _BatchSource, cells: Mapping[str, Rows]) -> float:
    """Run every row both alone and in a batch, and return the largest relative L2 difference."""
    differences = [0.0]
    for batch in feeder.batches(cells, _NOISE_BATCH_SIZE):
        if len(batch.rows) == 1:
            continue
        # An output that always needs its rows run one by one is never taken from a batch.
        result = {
            name: value
            for name, value in run(batch.feeds).items()
            if not feeder.outputs[name].alone
        }
        check = IndependenceCheck(run, feeder.outputs, batch, result)
        differences.append(check.difference_from_alone(range(len(batch.rows))))
    return max(differences)


def _as_array(value: Any) -> np.ndarray:
    """Return a row's output, which may be a map, as an array. Numbers become float64."""
    array = np.asarray(list(value.values()) if isinstance(value, dict) else value)
    return array.astype(np.float64) if array.dtype.kind in "fiub" else array


def _finite_norm(array: np.ndarray) -> float:
    return float(np.linalg.norm(array[np.isfinite(array)]))


def relative_difference(value: Any, reference: Any, neighbours: Rows) -> float:
    """Return the L2 distance between two outputs for one row, over the norm of the reference.

    It is infinite if their shapes or their strings differ. NaN counts as equal to NaN.
    """
    value, reference = _as_array(value), _as_array(reference)
    if value.shape != reference.shape or value.dtype.kind != "f":
        return 0.0 if np.array_equal(value, reference) else math.inf
    differs = (value != reference) & ~(np.isnan(value) & np.isnan(reference))
    distance = float(np.linalg.norm(value[differs] - reference[differs]))
    if distance == 0:
        return 0.0
    if not math.isfinite(distance):
        return math.inf
    scale = _finite_norm(reference)
    if distance > _FLOAT32_TOLERANCE * scale:
        # An output near 0, such as a single logit, has a large relative error from rounding alone.
        # So measure against the typical size of the other rows' outputs, if that is larger.
        typical = float(np.median([_finite_norm(_as_array(row)) for row in neighbours]))
        scale = max(scale, typical)
    return distance / scale if scale else math.inf
