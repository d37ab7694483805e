"""Fit image preprocessing to ONNX that was exported elsewhere, with its channels first or last."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ndspark.ml.graph.editing.traversal import model_nodes
from ndspark.ml.graph.model.binding import Port, list_ports, model_inputs, shape_text
from ndspark.ml.hub.pixels import ImagePrep
from ndspark.spark_ext.errors import UserError


def fit_image(prep: ImagePrep, model: onnx.ModelProto) -> ImagePrep:
    """Return the image preprocessing, pointed at the one input of this model that it fits.

    A model that takes its channels last, as Keras' do, is changed to take them first. So is one
    that takes grey pictures with no axis for their channel.
    """
    ports = model_inputs(model)
    sides: tuple[int | str, ...] = prep.shape or ("height", "width")
    shape: tuple[int | str, ...] = ("batch", len(prep.mean), *sides)
    fitting = [port for port in ports if _is_float(port) and port.takes(shape)]
    if not fitting:
        layouts = [(shape[0], *sides, shape[1])]
        if len(prep.mean) == 1:
            layouts.append((shape[0], *sides))
        others = [port for port in ports if _is_float(port) and any(map(port.takes, layouts))]
        if len(others) == 1 and (prep.shape or not _has_fixed_side(others[0], slice(1, 3))):
            _put_channels_first(model, others[0])
            return fit_image(prep, model)
    with_usual_name = [port for port in fitting if port.name == prep.input]
    if with_usual_name:
        fitting = with_usual_name
    # Where the prepared size depends on the picture, the input must take any size.
    if len(fitting) != 1 or (prep.shape is None and _has_fixed_side(fitting[0], slice(2, 4))):
        raise UserError(
            f"the preprocessor gives float32 {shape_text(shape)}, which must fit one input. "
            f"Its inputs are: {list_ports(ports)}."
        )
    has_mask = any(port.name == "pixel_mask" for port in ports)
    return replace(prep, input=fitting[0].name, mask="pixel_mask" if has_mask else None)


def _is_float(port: Port) -> bool:
    return port.dtype is not None and port.dtype.kind == "f"


def _has_fixed_side(port: Port, sides: slice) -> bool:
    """Say whether an input fixes its height or its width, which lie on the axes `sides`."""
    return port.shape is not None and any(isinstance(dim, int) for dim in port.shape[sides])


def _put_channels_first(model: onnx.ModelProto, port: Port) -> None:
    """Make an input of (batch, height, width[, channels]) take (batch, channels, height, width)."""
    name, channels_last = port.name, f"{port.name}_channels_last"
    for node in model_nodes(model):
        node.input[:] = [channels_last if value == name else value for value in node.input]
    has_channels = len(port.shape or ()) == 4
    if has_channels:
        first = helper.make_node("Transpose", [name], [channels_last], perm=[0, 2, 3, 1])
    else:  # Unlike Squeeze, Gather has one form in every opset.
        channel = numpy_helper.from_array(np.array(0, np.int64), f"{name}_channel")
        model.graph.initializer.append(channel)
        first = helper.make_node("Gather", [name, channel.name], [channels_last], axis=1)
    model.graph.node.insert(0, first)
    for value in (*model.graph.input, *model.graph.value_info):
        if value.name == name:
            dims = value.type.tensor_type.shape.dim
            dims.insert(
                1, dims.pop() if has_channels else onnx.TensorShapeProto.Dimension(dim_value=1)
            )
