"""What a model's graph and card say about how to run it. None of it needs the weights."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import onnx

from ndspark.ml.feeding.feeder import Feeder, required_inputs
from ndspark.ml.feeding.independence import RoundingBehaviour
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.feeding.plan import RowPlan
from ndspark.ml.feeding.routing import InputRouting
from ndspark.ml.graph.model import loading
from ndspark.ml.graph.running import axes
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.sources import resolve


class ModelOutline:
    """Plans how to feed a model. `outline` is its graph without the large weights."""

    def __init__(self, outline: onnx.ModelProto) -> None:
        self.outline = outline
        self.inputs = required_inputs(outline)
        self.card = Card.of(outline)

    @functools.cached_property
    def outputs(self) -> dict[str, axes.Output]:
        return axes.analyse(self.outline)

    def make_feeder(
        self, columns: Sequence[str], options: ScoringOptions, *, label: str | None = None
    ) -> Feeder:
        """Decide which of a table's columns feed the model.

        The `label` column feeds it only if `options.inputs` names it. `options.pre` is a graph that
        runs before the model.
        """
        pre = None if options.pre is None else loading.load_model(resolve(options.pre))
        return Feeder.of(self.outline, columns, options, label=label, pre=pre)

    def make_argument_feeder(self, options: ScoringOptions) -> tuple[Feeder, list[str]]:
        """Return a feeder whose columns are a function's arguments, and their names in order.

        Each argument is named after the input that it feeds. Those in `options.inputs` come first.
        """
        if isinstance(options.inputs, str):  # As in `predict`, this is the one input, by any name.
            arguments = [options.inputs]
            return self.make_feeder(arguments, options), arguments
        pre = None if options.pre is None else loading.load_model(resolve(options.pre))
        named = {name: name for name in options.inputs or ()}
        routing = InputRouting.of(self.inputs, self.card, pre, columns=[], inputs=named)
        exposed = [port.name for port in routing.exposed_inputs]
        arguments = list(dict.fromkeys([*named, *exposed]))
        return self.make_feeder(arguments, replace(options, inputs=named, pre=pre)), arguments

    def make_plan(self, feeder: Feeder, outputs: Iterable[str], options: ScoringOptions) -> RowPlan:
        """Plan how to compute these outputs, which must be among the feeder's `results`."""
        return RowPlan.of(
            feeder, list(outputs), RoundingBehaviour.of(self.outline), options.batch_size
        )
