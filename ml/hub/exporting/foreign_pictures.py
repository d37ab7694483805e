"""Fit image preprocessing to ONNX that was exported elsewhere, with its channels first or last."""

from dataclasses import replace

import onnx
from onnx import helper

from ndspark.ml.graph.editing.traversal import model_nodes
from ndspark.ml.graph.model.binding import Port, list_ports, model_inputs, shape_text
from ndspark.ml.hub.pixels import ImagePrep
from ndspark.spark_ext.errors import UserError


def fit_image(prep: ImagePrep, model: onnx.ModelProto) -> ImagePrep:
    """Return the image preprocessing, pointed at the one input of this model that it fits.

    A model that takes its channels last, as Keras' do, is changed to take them first.
    """
    ports = model_inputs(model)
    sides: tuple[int | str, ...] = prep.shape or ("height", "width")
    shape: tuple[int | str, ...] = ("batch", len(prep.mean), *sides)
    fitting = [port for port in ports if _is_float(port) and port.takes(shape)]
    if not fitting:
        channels_last = (shape[0], *sides, shape[1])
        others = [port for port in ports if _is_float(port) and port.takes(channels_last)]
        if len(others) == 1 and (prep.shape or not _has_fixed_side(others[0], slice(1, 3))):
            _put_channels_first(model, others[0].name)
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


def _put_channels_first(model: onnx.ModelProto, name: str) -> None:
    """Make an input of (batch, height, width, channels) take (batch, channels, height, width)."""
    channels_last = f"{name}_channels_last"
    for node in model_nodes(model):
        node.input[:] = [channels_last if value == name else value for value in node.input]
    transpose = helper.make_node("Transpose", [name], [channels_last], perm=[0, 2, 3, 1])
    model.graph.node.insert(0, transpose)
    for value in (*model.graph.input, *model.graph.value_info):
        if value.name == name:
            dims = value.type.tensor_type.shape.dim
            dims.insert(1, dims.pop())
