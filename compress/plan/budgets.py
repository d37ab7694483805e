"""Budgets: the things that `keep` can be a share of, which are parameters, bytes, MACs and latency.

A budget measures in two ways. The *cost* of a whole model is exact, but the model must be built.
The *price* of one layer or passage is quick, and lets the allocation compare thousands of plans.
Prices need only be roughly right, since the search corrects them by the costs.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import onnx

from ndspark.compress.analysis.cache import MeasurementCache
from ndspark.compress.evaluate.kernels import KernelTimer
from ndspark.compress.evaluate.latency import Stopwatch
from ndspark.compress.evaluate.lengths import WeightedRow
from ndspark.compress.graph import footprint, storage
from ndspark.compress.graph.costs import Costs, MeanCosts
from ndspark.compress.graph.footprint import Change, Overhead, Passage
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.graph.probing import probe_shapes
from ndspark.ml.graph.model.describe import count_parameters
from ndspark.ml.graph.model.linked import LinkedModel, saved_size

BUDGETS: dict[str, type["Budget"]] = {}  # by name. Defining a subclass adds it.

_FLOAT32_BYTES = 4
_NANOSECONDS = 1e9  # in a second


@dataclass(frozen=True)
class PlannedModel:
    """A network with a plan applied, for a budget to measure.

    Applying the precisions takes time, and some budgets need only the shapes. So `finish` is
    called only if `linked` or `model` is read.
    """

    shaped: Network  # cut and factorised, but still in float
    finish: Callable[[], Network]
    finished: onnx.ModelProto | None = None  # the final model, if it was made in another way

    @functools.cached_property
    def linked(self) -> LinkedModel:
        """The final model. If it is large, its weights stay in mapped files."""
        if self.finished is not None:
            return LinkedModel(self.finished)
        final = self.finish()
        if storage.is_large(final.model):
            return final.to_linked_model()
        return LinkedModel(final.to_model())

    @property
    def model(self) -> onnx.ModelProto:
        return self.linked.model


@dataclass(frozen=True)
class CostBaseline:
    """What the user's model costs, and what a budget needs to price changes to it."""

    parameters: int
    bytes: int
    macs: int | None  # for one row. It is None if the shapes of the inputs are unknown.
    original: Network  # the user's model as it was loaded, with all its layers whole
    network: Network  # the working model, which plans change
    row: Tensors  # a typical row of inputs
    counted_rows: Sequence[WeightedRow]  # the rows of several lengths that MACs are the mean of
    costs: MeanCosts | None  # of the working model, on those rows
    stopwatch: Stopwatch | None
    cache: MeasurementCache

    def count_macs(self, network: Network) -> int:
        """Return a network's MACs for a row, on average."""
        return mean_costs(network, self.counted_rows).total_macs


def mean_costs(network: Network, rows: Sequence[WeightedRow]) -> MeanCosts:
    """Run a network on rows of several lengths, and count its work on each."""
    shapes = probe_shapes(network, rows[0].feeds, [row.feeds for row in rows[1:]])
    if len(shapes) < len(rows):  # It failed on a later row, so run each alone to raise the error.
        shapes = [probe_shapes(network, row.feeds)[0] for row in rows]
    by_length = [Costs.from_shapes(network, one) for one in shapes]
    return MeanCosts(by_length, [row.weight for row in rows])


class Budget(ABC):
    """One way to measure a model's cost. A subclass is registered under its `name`."""

    name: ClassVar[str]
    """The value of the `budget` option that chooses it."""

    noun: ClassVar[str]
    """What it counts, as messages and reports say it."""

    needs_shapes: ClassVar[bool] = False
    """Whether the cost depends on the sizes of the model's inputs."""

    is_timed: ClassVar[bool] = False
    """Whether the cost is a timing, which is noisy, and favours widths that fill SIMD registers."""

    def __init_subclass__(cls) -> None:
        BUDGETS[cls.name] = cls

    def __init__(self, baseline: CostBaseline) -> None:
        self.baseline = baseline

    @property
    @abstractmethod
    def whole(self) -> float:
        """The cost of the original."""

    @abstractmethod
    def cost(self, planned: PlannedModel) -> float:
        """Measure a whole model."""

    @abstractmethod
    def layer(self, layer: Layer, change: Change) -> float:
        """Price one layer after a change, at its original number of positions."""

    @abstractmethod
    def passage(self, passage: Passage) -> float:
        """Price the nodes between a site's layers, at their original size."""

    def overhead(self, overhead: Overhead) -> float:
        """Price the nodes that a technique adds in order to compute fewer positions."""
        return 0.0


class ParameterBudget(Budget):
    """The number of weights, whatever their precision."""

    name = "params"
    noun = "parameters"

    @property
    def whole(self) -> float:
        return self.baseline.parameters

    def cost(self, planned: PlannedModel) -> float:
        return count_parameters(planned.shaped.outline()[0])

    def layer(self, layer: Layer, change: Change) -> float:
        return footprint.parameters(layer, change)

    def passage(self, passage: Passage) -> float:
        return passage.parameters


class ByteBudget(Budget):
    """The size of the saved model."""

    name = "bytes"
    noun = "bytes"

    @property
    def whole(self) -> float:
        return self.baseline.bytes

    def cost(self, planned: PlannedModel) -> float:
        return saved_size(planned.model)

    def layer(self, layer: Layer, change: Change) -> float:
        weights = footprint.parameters(layer, change)
        if change.weight_format is None:
            return weights * layer.itemsize
        # A quantised weight also stores scales, for each of its input or output channels.
        per_input, per_output = change.weight_format.channel_bytes
        scale_bytes = layer.groups * sum(
            factor.inputs * per_input + factor.outputs * per_output
            for factor in footprint.sized_factors(layer, change)
        )
        return weights * change.weight_format.weight_bytes + scale_bytes * change.share

    def passage(self, passage: Passage) -> float:
        return _FLOAT32_BYTES * passage.parameters


class MacBudget(Budget):
    """The multiply-accumulate operations for one row, on average."""

    name = "macs"
    noun = "MACs"
    needs_shapes = True

    def __init__(self, baseline: CostBaseline) -> None:
        super().__init__(baseline)
        assert baseline.costs
        self._costs = baseline.costs

    @property
    def whole(self) -> float:
        return self.baseline.macs or 0

    def cost(self, planned: PlannedModel) -> float:
        return self.baseline.count_macs(planned.shaped)

    def layer(self, layer: Layer, change: Change) -> float:
        return self._costs.layer_macs(layer, change)

    def passage(self, passage: Passage) -> float:
        return sum(self._costs.node_macs(name) for name in passage.results)

    def overhead(self, overhead: Overhead) -> float:
        return overhead.macs


class LatencyBudget(Budget):
    """The mean time for a batch's worth of rows, on one thread of the driver, in nanoseconds."""

    name = "latency"
    noun = "latency"
    needs_shapes = True
    is_timed = True

    def __init__(self, baseline: CostBaseline) -> None:
        super().__init__(baseline)
        assert baseline.stopwatch
        self._stopwatch = baseline.stopwatch
        feeds = baseline.stopwatch.feeds
        costs = Costs.measure(baseline.network, feeds)
        self._kernels = KernelTimer(baseline.network, feeds, costs, baseline.cache)
        # Kernels are timed on one batch, whose rows may be longer or shorter than the mean.
        self._kernel_scale = _NANOSECONDS * baseline.stopwatch.mean_over_middle

    @property
    def whole(self) -> float:
        return _NANOSECONDS * self._stopwatch.reference_seconds

    def cost(self, planned: PlannedModel) -> float:
        return self._stopwatch.relative_time(planned.model) * self.whole

    def layer(self, layer: Layer, change: Change) -> float:
        if not change.share:  # The layer is removed.
            return 0.0
        factors = footprint.sized_factors(layer, change)
        seconds = 0.0
        for use in layer.uses:
            # The first factor of an embedding table is a lookup, which takes almost no time.
            products = factors[1:] if use.is_lookup else factors
            for product in products:
                seconds += self._kernels.product_seconds(layer, use, product, change.weight_format)
        return self._kernel_scale * seconds * change.share

    def passage(self, passage: Passage) -> float:
        return self._kernel_scale * self._kernels.passage_seconds(passage)

    def overhead(self, overhead: Overhead) -> float:
        return _NANOSECONDS * self._stopwatch.rows * self._kernels.overhead_seconds(overhead)
