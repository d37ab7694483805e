"""Make a loss the graph that scores a model's output, and put it after the model."""

import warnings
from typing import Any

import numpy as np
import onnx

from ndspark.ml.graph import merge
from ndspark.ml.graph.model import binding, loading
from ndspark.ml.graph.model.binding import Port
from ndspark.ml.graph.model.describe import gives_probabilities
from ndspark.ml.losses import shaping
from ndspark.ml.losses.builtin import cross_entropy
from ndspark.ml.losses.names import NAMES, OF_LOGITS, Loss, named
from ndspark.spark_ext.errors import UserError, unknown


def graph_for(loss: Loss, output: Port, **options: Any) -> onnx.ModelProto:
    """Return the loss as a graph for this output of a model. `options` are those of `attach`.

    A built-in loss has the inputs `prediction`, `label` and perhaps `weight`, and gives `loss`.
    """
    function = named(loss)
    if function is cross_entropy and options.get("label") is None:
        options["label"] = np.int64
    by_element = function is not cross_entropy and any(function is named(name) for name in NAMES)
    return shaping.build(function, output, None if by_element else options.get("axis", 1), options)


def attach(
    model: loading.ModelSource,
    loss: Loss | onnx.ModelProto,
    *,
    output: str | None = None,
    keep_output: bool = False,
    **options: Any,
) -> onnx.ModelProto:
    """Return one graph from the model's inputs and the labels to the output `loss`.

    `loss` is a built-in one, its name, a NumPy function, or a graph. `output` is the model's output
    to score. `options` are the loss's keywords, and these:

    - `label`: the labels' dtype, or an example array.
    - `weighted`: add the input `weight`, with one number for each row.
    - `prediction`: the function's parameter that takes the output, by default its first.
    """
    model = loading.load_model(model)
    ports = {port.name: port for port in binding.model_outputs(model)}
    if output is None and len(ports) > 1:
        raise UserError(
            f"the model has the outputs {', '.join(ports)}. Name one with output= or --output."
        )
    if not ports:
        raise UserError("the model has no output to score.")
    output = next(iter(ports)) if output is None else output
    if output not in ports:
        raise unknown("model output", output, ports)
    if isinstance(loss, onnx.ModelProto):
        if unused := options.keys() - {"prediction"}:
            raise UserError(f"the loss is a finished graph, so {min(unused)} cannot be set.")
        graph = loss
    else:
        function = named(loss)
        own = max((entry.version for entry in model.opset_import if not entry.domain), default=0)
        options.setdefault("opset", max(own, function.opset))
        takes_logits = function in OF_LOGITS and "logits" not in options
        if takes_logits and gives_probabilities(model.graph, output):
            warnings.warn(
                f"the output {output!r} holds probabilities, but {function.name} takes logits. "
                "Pass logits=False, or --set logits=false.",
                stacklevel=2,
            )
        graph = graph_for(function, ports[output], **options)
    match = [(output, options.get("prediction") or graph.graph.input[0].name)]
    return merge(model, graph, match, keep_outputs=[output] if keep_output else [])
