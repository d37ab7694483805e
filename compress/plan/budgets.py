"""What can be counted. A budget gives the cost of a model, and the price of each of its pieces."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import onnx

from ndspark.compress.analysis.cache import MeasurementCache
from ndspark.compress.evaluate.kernels import KernelTimer
from ndspark.compress.evaluate.latency import Stopwatch
from ndspark.compress.graph import footprint, storage
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.footprint import Change, Passage
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, Tensors
from ndspark.ml.graph.model.describe import count_parameters
from ndspark.ml.graph.model.linked import LinkedModel, saved_size

BUDGETS: dict[str, type["Budget"]] = {}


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
        if self.finished:
            return LinkedModel(self.finished)
        final = self.finish()
        return (
            final.to_linked_model()
            if storage.is_large(final.model)
            else LinkedModel(final.to_model())
        )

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
    costs: Costs | None  # of the working model, on that row
    stopwatch: Stopwatch | None
    cache: MeasurementCache


class Budget(ABC):
    """A subclass is found by its `name`. Prices need only be near: the cost has the last word."""

    name: ClassVar[str]
    noun: ClassVar[str]
    needs_shapes: ClassVar[bool] = False
    is_timed: ClassVar[bool] = False  # so it is noisy, and favours the sizes that kernels like

    def __init_subclass__(cls) -> None:
        BUDGETS[cls.name] = cls

    def __init__(self, baseline: CostBaseline) -> None:
        self.baseline = baseline

    @property
    @abstractmethod
    def whole(self) -> float:
        """The cost of the original."""

    @abstractmethod
    def cost(self, draft: PlannedModel) -> float: ...

    @abstractmethod
    def layer(self, layer: Layer, change: Change) -> float: ...

    @abstractmethod
    def passage(self, passage: Passage) -> float: ...


class Parameters(Budget):
    name, noun = "params", "parameters"

    @property
    def whole(self) -> float:
        return self.baseline.parameters

    def cost(self, draft: PlannedModel) -> float:
        return count_parameters(draft.shaped.outline()[0])

    def layer(self, layer: Layer, change: Change) -> float:
        return footprint.parameters(layer, change)

    def passage(self, passage: Passage) -> float:
        return passage.parameters


class Bytes(Budget):
    name, noun = "bytes", "bytes"

    @property
    def whole(self) -> float:
        return self.baseline.bytes

    def cost(self, draft: PlannedModel) -> float:
        return saved_size(draft.model)

    def layer(self, layer: Layer, change: Change) -> float:
        if change.weight_format is None:
            return footprint.parameters(layer, change) * layer.itemsize
        each_input, each_output = change.weight_format.channel_bytes
        found = footprint.sized_factors(layer, change)
        beside = sum(p.inputs * each_input + p.outputs * each_output for p in found) * layer.groups
        return (
            footprint.parameters(layer, change) * change.weight_format.weight_bytes
            + beside * change.share
        )

    def passage(self, passage: Passage) -> float:
        return 4 * passage.parameters


class Macs(Budget):
    name, noun, needs_shapes = "macs", "MACs", True

    def __init__(self, baseline: CostBaseline) -> None:
        super().__init__(baseline)
        assert baseline.costs
        self._costs = baseline.costs

    @property
    def whole(self) -> float:
        return self.baseline.macs or 0

    def cost(self, draft: PlannedModel) -> float:
        return Costs.measure(draft.shaped, self.baseline.row).total_macs

    def layer(self, layer: Layer, change: Change) -> float:
        return self._costs.layer_macs(layer, change)

    def passage(self, passage: Passage) -> float:
        return sum(self._costs.node_macs.get(name, 0) for name in passage.results)


class Latency(Budget):
    """In nanoseconds for the timed batch."""

    name, noun, needs_shapes, is_timed = "latency", "latency", True, True

    def __init__(self, baseline: CostBaseline) -> None:
        super().__init__(baseline)
        assert baseline.stopwatch
        self._stopwatch, feeds = baseline.stopwatch, baseline.stopwatch.feeds
        costs = Costs.measure(baseline.network, feeds)
        self._kernels = KernelTimer(baseline.network, feeds, costs, baseline.cache)

    @property
    def whole(self) -> float:
        return 1e9 * self._stopwatch.reference_seconds

    def cost(self, draft: PlannedModel) -> float:
        return self._stopwatch.relative_time(draft.model) * self.whole

    def layer(self, layer: Layer, change: Change) -> float:
        found = footprint.sized_factors(layer, change) if change.share else []
        seconds = sum(
            self._kernels.product(layer, use, product, change.weight_format)
            for use in layer.uses
            for product in found[use.is_lookup :]
        )
        return 1e9 * seconds * change.share

    def passage(self, passage: Passage) -> float:
        return 1e9 * self._kernels.passage(passage)
