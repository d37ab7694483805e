"""Build the graph of a loss for one output of a model.

Tracing needs example arrays, but a model gives only its output's type. So the types of the labels
and weights are derived from that, the loss is traced on zeros of those types, and the graph's
inputs then get the output's own sizes and axis names.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from ndspark.ml.graph import rename
from ndspark.ml.graph.model.binding import Dim, Port
from ndspark.ml.graph.model.scales import Scale, takes_logits
from ndspark.ml.graph.tracing.function import Traced
from ndspark.ml.graph.tracing.signature import DeclaredType, apply_declared_shapes
from ndspark.ml.losses.builtin import cross_entropy, focal, log_loss
from ndspark.ml.losses.names import LOGIT_LOSSES, Loss, as_traced_loss, is_builtin
from ndspark.spark_ext.errors import UserError, unknown

_DEFAULT_CLASS_AXIS = 1


def graph_for(loss: Loss, output: Port, **options: Any) -> onnx.ModelProto:
    """Return the loss as a graph for this output of a model. `options` are those of `attach`.

    A built-in loss has the inputs `prediction`, `label` and perhaps `weight`, and gives `loss`.
    """
    function = as_traced_loss(loss)
    opset = options.pop("opset", None)
    label = options.pop("label", None)
    weighted = options.pop("weighted", False)
    prediction = options.pop("prediction", None)
    settings = options  # The options that are left are keywords of the loss itself.

    input_types = _input_types(function, output, settings, prediction, label)
    if weighted:
        if "weight" not in function.signature.parameters:
            raise UserError(f"{function.name} has no parameter `weight` to take the weights.")
        input_types["weight"] = DeclaredType(_float_dtype(output), _prediction_dims(output)[:1])
    _check_settings(function, settings, input_types)

    model = _trace_on_zeros(function, input_types, settings, opset)
    apply_declared_shapes(model, input_types)
    if len(model.graph.output) == 1:
        return rename(model, {model.graph.output[0].name: "loss"})
    return model


def graph_for_scale(
    function: Traced, output: Port, scale: Scale, /, **options: Any
) -> onnx.ModelProto:
    """Do what `graph_for` does, but take no softmax or sigmoid of what is a probability already.

    The option `logits`, if it is given, overrides what the model's graph shows.
    """
    if function not in LOGIT_LOSSES or "logits" in options:
        return graph_for(function, output, **options)
    # Log-probabilities are logits to a softmax, but not to a sigmoid.
    needs_exp = scale is Scale.LOG_PROBABILITIES and function in (log_loss, focal)
    are_logits = scale is not Scale.PROBABILITIES and not needs_exp
    model = graph_for(function, output, logits=are_logits, **options)
    if needs_exp:
        prediction = model.graph.input[0].name
        for node in model.graph.node:
            node.input[:] = ["probabilities" if name == prediction else name for name in node.input]
        model.graph.node.insert(0, onnx.helper.make_node("Exp", [prediction], ["probabilities"]))
    return model


def check_takes_scale(loss: onnx.ModelProto, prediction: str, output: str, scale: Scale) -> None:
    """Refuse a finished loss graph that would take a softmax or a sigmoid of probabilities."""
    if scale is Scale.PROBABILITIES and takes_logits(loss, prediction):
        raise UserError(
            f"the output {output!r} holds probabilities, but the loss's graph takes logits. Give "
            "the loss by its name, or build its graph with logits=False or --set logits=false."
        )


def _input_types(
    function: Traced, output: Port, settings: Mapping[str, Any], prediction: str | None, label: Any
) -> dict[str, DeclaredType]:
    """Return the type of each array that the loss needs, by parameter.

    The parameter `prediction`, by default the first, takes the output. The others take labels.
    """
    if output.dtype is None or output.shape is None:
        raise UserError(f"the output {output.name!r} is {output}, expected a tensor of known rank.")
    array_names = [
        name
        for name, parameter in function.signature.parameters.items()
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        and parameter.default is parameter.empty
        and name not in settings
    ]
    if not prediction:
        prediction = array_names[0] if array_names else "prediction"
    if prediction not in array_names:
        raise unknown(f"array parameter of {function.name}", prediction, array_names)

    if label is None:
        label_names = [name for name in array_names if name != prediction]
        label = _default_label_dtype(function, label_names, output)
    dims = _prediction_dims(output)
    input_types = dict.fromkeys(
        array_names, _label_type(label, dims, _class_axis(function, settings))
    )
    input_types[prediction] = DeclaredType(output.dtype, dims)
    return input_types


def _prediction_dims(output: Port) -> tuple[Dim, ...]:
    """Return the output's shape with a name for each unnamed axis, which the labels then share."""
    dims = enumerate(output.shape or ())
    return tuple(dim if dim else f"prediction_{axis}" for axis, dim in dims)


def _float_dtype(output: Port) -> np.dtype:
    """Return the dtype in which a loss of this output is computed."""
    if output.dtype is not None and output.dtype.kind == "f":
        return output.dtype
    return np.dtype(np.float64)


def _default_label_dtype(function: Traced, label_names: list[str], output: Port) -> np.dtype:
    """Return the labels' dtype when the `label` option does not give it."""
    if function is cross_entropy:
        return np.dtype(np.int64)
    for name, declared in function.declared_types.items():
        if name in label_names:
            return declared.dtype
    return _float_dtype(output)


def _class_axis(function: Traced, settings: Mapping[str, Any]) -> int | None:
    """Return the axis whose classes an integer label numbers, or None if labels are never that.

    Of the built-in losses only `cross_entropy` takes class numbers. A user's function may.
    """
    if is_builtin(function) and function is not cross_entropy:
        return None
    return settings.get("axis", _DEFAULT_CLASS_AXIS)


def _label_type(label: Any, dims: tuple[Dim, ...], class_axis: int | None) -> DeclaredType:
    """Return the labels' type, from a dtype or an example array, and the prediction's `dims`.

    Labels have the prediction's shape, except that class numbers lack its axis of classes.
    """
    if isinstance(label, np.ndarray):
        if label.ndim != len(dims):
            axis = _DEFAULT_CLASS_AXIS if class_axis is None else class_axis
            return DeclaredType(label.dtype, _without_axis(dims, axis))
        # Past the batch axis, the example's size replaces each fixed size of the prediction.
        pairs = zip(dims[1:], label.shape[1:], strict=True)
        row_dims = [size if isinstance(dim, int) else dim for dim, size in pairs]
        return DeclaredType(label.dtype, (*dims[:1], *row_dims))

    try:
        dtype = np.dtype(label)
    except TypeError:
        raise UserError(f"label is {label!r}, expected a dtype or an example array.") from None
    if dtype.kind in "iu" and class_axis is not None and len(dims) > 1:
        return DeclaredType(dtype, _without_axis(dims, class_axis))
    return DeclaredType(dtype, dims)


def _without_axis(dims: tuple[Dim, ...], axis: int) -> tuple[Dim, ...]:
    if not -len(dims) <= axis < len(dims):
        raise UserError(f"axis is {axis}, but the prediction has {len(dims)} axes.")
    return tuple(dim for i, dim in enumerate(dims) if i != axis % len(dims))


def _check_settings(
    function: Traced, settings: Mapping[str, Any], input_types: Mapping[str, DeclaredType]
) -> None:
    """Raise a `UserError` for a setting that the loss has no parameter for."""
    parameters = function.signature.parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    choices = [name for name in parameters if name not in input_types]
    for name in settings:
        if name not in choices:
            raise unknown(f"setting of {function.name}", name, choices)


def _trace_on_zeros(
    function: Traced,
    input_types: Mapping[str, DeclaredType],
    settings: Mapping[str, Any],
    opset: int | None,
) -> onnx.ModelProto:
    examples = {name: declared.make_example(name) for name, declared in input_types.items()}
    try:
        return function.to_onnx(**examples, **settings, opset=opset)
    except UserError:
        raise
    except Exception as error:  # The function is the user's, and may raise anything.
        inputs = "; ".join(
            f"{name}: {Port(name, declared.dtype, declared.dims)}"
            for name, declared in input_types.items()
        )
        raise UserError(
            f"{function.name} failed on ({inputs}): {type(error).__name__}: {error}. "
            "If the labels are class numbers, pass label=np.int64 or --label-dtype int64."
        ) from error
