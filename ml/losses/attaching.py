"""`attach`: put a loss's graph after a model, so that one graph gives the loss of its output."""

from typing import Any

import onnx

from ndspark.ml.graph import merge
from ndspark.ml.graph.editing.traversal import declared_opset
from ndspark.ml.graph.model import binding, loading
from ndspark.ml.graph.model.binding import Port
from ndspark.ml.graph.model.scales import scale_of
from ndspark.ml.losses.loss_graph import check_takes_scale, graph_for_scale
from ndspark.ml.losses.names import Loss, as_traced_loss
from ndspark.spark_ext.errors import UserError, unknown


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
    scored = _output_to_score(model, output)
    scale = scale_of(model, scored.name)
    if isinstance(loss, onnx.ModelProto):
        if unused := options.keys() - {"prediction"}:
            raise UserError(f"the loss is a finished graph, so {min(unused)} cannot be set.")
        loss_graph = loss
    else:
        function = as_traced_loss(loss)
        # Tracing at the model's opset, if that is the later one, spares the merge a conversion.
        options.setdefault("opset", max(declared_opset(model), function.opset))
        loss_graph = graph_for_scale(function, scored, scale, **options)

    prediction = options.get("prediction")
    if not prediction:
        prediction = loss_graph.graph.input[0].name
    if loss_graph is loss:
        check_takes_scale(loss_graph, prediction, scored.name, scale)
    kept_outputs = [scored.name] if keep_output else []
    return merge(model, loss_graph, [(scored.name, prediction)], keep_outputs=kept_outputs)


def _output_to_score(model: onnx.ModelProto, name: str | None) -> Port:
    """Return the output of this name, or with no name the model's only output."""
    outputs = {port.name: port for port in binding.model_outputs(model)}
    if not outputs:
        raise UserError("the model has no output to score.")
    if name is None:
        if len(outputs) > 1:
            raise UserError(
                f"the model has the outputs {', '.join(outputs)}. "
                "Name one with output= or --output."
            )
        (name,) = outputs
    if name not in outputs:
        raise unknown("model output", name, outputs)
    return outputs[name]
