"""Image preprocessing as graphs to merge before a model. Each agrees with torchvision.

`preprocess` is the whole chain. The others are its steps, on float32 batch × channel × height ×
width unless they say otherwise. Every graph maps `image` to `pixels`, for images of any size.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from ndspark.ml.graph.authoring.builder import build_model, check_model
from ndspark.ml.graph.authoring.expression import DEFAULT_OPSET, tensor_type
from ndspark.ml.graph.authoring.operators import op
from ndspark.spark_ext.errors import UserError, unknown

__all__ = ["center_crop", "normalize", "preprocess", "reorder", "resize", "to_tensor"]

Size = int | Sequence[int]
PerChannel = float | Sequence[float]

# The channels of a colour image that each format reads. Grey ("L") is then computed from them.
_CHANNEL_INDICES = {"RGB": [0, 1, 2], "BGR": [2, 1, 0], "L": [0, 1, 2]}
# The weights of red, green and blue in grey, from ITU-R BT.601. They add up to 1, so an image
# that is grey already stays as it is.
_LUMA_WEIGHTS = [0.299, 0.587, 0.114]
_RESIZE_MODES = {"bilinear": "linear", "bicubic": "cubic"}
# The coefficient of the cubic filter. torchvision uses Pillow's when it antialiases.
PILLOW_CUBIC_COEFFICIENT = -0.5
_TORCH_CUBIC_COEFFICIENT = -0.75


class _ImageBatch(NamedTuple):
    """A batch of images at some step of a graph that is being written.

    `value` is a result of `op`, or the name of the graph's input. `sizes` gives each of the axes
    N, C, H and W its size, or a name if the size is dynamic.
    """

    value: Any
    sizes: dict[str, int | str]


def preprocess(
    resize: Size | None = None,
    crop: Size | None = None,
    *,
    mean: PerChannel = 0.0,
    std: PerChannel = 1.0,
    channels: str = "RGB",
    layout: str = "NHWC",
    interpolation: str = "bilinear",
) -> onnx.ModelProto:
    """Turn uint8 images into a classifier's input: `to_tensor`, resize, crop and normalise."""
    images = _to_tensor(channels, layout)
    if resize is not None:
        images = _resize(images, resize, interpolation, antialias=True)
        if interpolation == "bicubic":
            # The cubic filter overshoots at edges. Pillow's 8-bit result cannot, so clip to match.
            images = images._replace(value=op.Clip(images.value, 0, 1))
    if crop is not None:
        images = _center_crop(images, crop)
    images = _normalize(images, mean, std)
    return _to_model("preprocess", images, input_dtype=np.uint8, input_dims=list(layout))


def to_tensor(channels: str = "RGB", *, layout: str = "NHWC") -> onnx.ModelProto:
    """Scale uint8 images to [0, 1], with `channels` "RGB", "BGR" or "L" (grey).

    They may be grey or RGB, with or without alpha, which is dropped. `layout` is "NHWC", "NCHW",
    or "NHW" for grey images that have no channel axis.
    """
    images = _to_tensor(channels, layout)
    return _to_model("to_tensor", images, input_dtype=np.uint8, input_dims=list(layout))


def resize(
    size: Size, *, interpolation: str = "bilinear", antialias: bool = True
) -> onnx.ModelProto:
    """Resize to `(height, width)`, or the shorter side to `size` with the proportions kept."""
    return _to_model("resize", _resize(_graph_input(), size, interpolation, antialias))


def center_crop(size: Size) -> onnx.ModelProto:
    """Cut out the central square, or `(height, width)`. A smaller image is padded with zeros."""
    return _to_model("center_crop", _center_crop(_graph_input(), size))


def normalize(mean: PerChannel, std: PerChannel) -> onnx.ModelProto:
    """Compute `(x - mean) / std`, with one value for all channels or one for each."""
    value_count = max(np.size(mean), np.size(std))
    channels: int | str = value_count if value_count > 1 else "C"
    images = _normalize(_graph_input(channels), mean, std)
    return _to_model("normalize", images, input_dims=["N", channels, "H", "W"])


def reorder(order: Sequence[int] | None = None, *, layout: str = "NCHW") -> onnx.ModelProto:
    """Pick channels (`[2, 1, 0]` swaps RGB and BGR), and give them in `layout`, such as "NHWC"."""
    if sorted(layout) != sorted("NCHW"):
        raise unknown("layout", layout, ["NCHW", "NHWC"])
    images = _graph_input()
    if order is not None:
        images = _ImageBatch(op.Gather(images.value, list(order), axis=1), _sizes(len(order)))
    transposed = op.Transpose(images.value, perm=["NCHW".index(axis) for axis in layout])
    return _to_model("reorder", images._replace(value=transposed), output_layout=layout)


def _sizes(channels: int | str) -> dict[str, int | str]:
    """Return the sizes of a batch of any number of images of any height and width."""
    return {"N": "N", "C": channels, "H": "H", "W": "W"}


def _graph_input(channels: int | str = "C") -> _ImageBatch:
    return _ImageBatch("image", _sizes(channels))


def _to_model(
    name: str,
    images: _ImageBatch,
    *,
    input_dtype: Any = np.float32,
    input_dims: Sequence[int | str] = ("N", "C", "H", "W"),
    output_layout: str = "NCHW",
) -> onnx.ModelProto:
    """Return the model that computes `images` as its output `pixels` from its input `image`."""
    inputs = {"image": tensor_type(input_dtype, input_dims)}
    model = build_model(inputs, {"pixels": images.value}, DEFAULT_OPSET, name)
    # ONNX cannot infer sizes that the graph computes, such as a crop's, so they are stated here.
    output_dims = [images.sizes[axis] for axis in output_layout]
    model.graph.output[0].type.CopyFrom(tensor_type(np.float32, output_dims))
    return check_model(model)


def _height_and_width(size: Size, description: str) -> list[int]:
    """Return `[height, width]` from one side or two. `description` names the size in an error."""
    sides = np.atleast_1d(size)
    if sides.shape not in ((1,), (2,)) or sides.dtype.kind not in "iu" or sides.min() < 1:
        raise UserError(
            f"{description} is {size!r}, expected a positive integer or (height, width)."
        )
    return [int(side) for side in np.broadcast_to(sides, 2)]


def _to_tensor(channels: str, layout: str) -> _ImageBatch:
    """Convert the graph's uint8 input to float32 from 0 to 1, with its channels first."""
    if channels not in _CHANNEL_INDICES:
        raise unknown("channel order", channels, _CHANNEL_INDICES)
    if layout == "NHWC":
        pixels = op.Transpose("image", perm=[0, 3, 1, 2])
    elif layout == "NCHW":
        pixels = "image"
    elif layout == "NHW":
        pixels = op.Unsqueeze("image", [1])
    else:
        raise unknown("layout", layout, ["NHWC", "NCHW", "NHW"])
    if layout == "NHW" and channels == "L":
        return _ImageBatch(_scale_to_unit_range(pixels), _sizes(channels=1))

    # The number of channels is known only when the graph runs. An image with one or two is grey,
    # perhaps with alpha, and its first channel is taken three times.
    is_colour = op.Greater(op.Shape(pixels, start=1, end=2), 2)
    indices = op.Where(is_colour, np.array(_CHANNEL_INDICES[channels]), 0)
    pixels = _scale_to_unit_range(op.Gather(pixels, indices, axis=1))
    if channels == "L":
        weights = np.reshape(_LUMA_WEIGHTS, (3, 1, 1)).tolist()
        return _ImageBatch(op.ReduceSum(op.Mul(pixels, weights), [1]), _sizes(channels=1))
    return _ImageBatch(pixels, _sizes(channels=3))


def _scale_to_unit_range(pixels: Any) -> Any:
    return op.Div(op.Cast(pixels, to=np.float32), 255)


def _resize(images: _ImageBatch, size: Size, interpolation: str, antialias: bool) -> _ImageBatch:
    if interpolation not in _RESIZE_MODES:
        raise unknown("interpolation", interpolation, _RESIZE_MODES)
    height, width = _height_and_width(size, "the size to resize to")
    if np.size(size) == 1:
        # One number is the new length of the shorter side, so both sides depend on the image.
        sides = op.Shape(images.value, start=2)
        new_sides = op.Div(op.Mul(sides, height), op.ReduceMin(sides))
        sizes = {**images.sizes, "H": "resized_H", "W": "resized_W"}
    else:
        new_sides = [height, width]
        sizes = {**images.sizes, "H": height, "W": width}
    resized = op.Resize(
        images.value,
        sizes=op.Concat(op.Shape(images.value, end=2), new_sides, axis=0),
        mode=_RESIZE_MODES[interpolation],
        antialias=int(antialias),
        exclude_outside=int(antialias),
        cubic_coeff_a=PILLOW_CUBIC_COEFFICIENT if antialias else _TORCH_CUBIC_COEFFICIENT,
    )
    return _ImageBatch(resized, sizes)


def _center_crop(images: _ImageBatch, size: Size) -> _ImageBatch:
    """Pad each side that is too short, and cut each that is too long, evenly at both ends."""
    height, width = _height_and_width(size, "the size to crop to")
    excess = op.Sub(op.Shape(images.value, start=2), [height, width])

    padding = op.Max(op.Neg(excess), 0)
    padding_before = op.Div(padding, 2)
    padding_after = op.Sub(padding, padding_before)
    padded = op.Pad(images.value, op.Concat(padding_before, padding_after, axis=0), axes=[2, 3])

    # Round takes a half to the even neighbour, as the round() in torchvision does.
    half_excess = op.Div(op.Cast(op.Max(excess, 0), to=np.float32), 2)
    start = op.Cast(op.Round(half_excess), to=np.int64)
    cropped = op.Slice(padded, start, op.Add(start, [height, width]), [2, 3])
    return _ImageBatch(cropped, {**images.sizes, "H": height, "W": width})


def _normalize(images: _ImageBatch, mean: PerChannel, std: PerChannel) -> _ImageBatch:
    means = _per_channel_array("mean", mean, images.sizes["C"], allow_zero=True)
    deviations = _per_channel_array("std", std, images.sizes["C"], allow_zero=False)
    return images._replace(value=op.Div(op.Sub(images.value, means), deviations))


def _per_channel_array(
    name: str, numbers: PerChannel, channels: int | str, *, allow_zero: bool
) -> np.ndarray:
    """Check the argument `name`, and shape it to broadcast over channel × height × width."""
    array = np.asarray(numbers, np.float32).reshape(-1, 1, 1)
    if len(array) not in (1, channels):
        raise UserError(f"{name} has {len(array)} values, but there are {channels} channels.")
    if not np.isfinite(array).all() or (not allow_zero and (array == 0).any()):
        raise UserError(f"{name} is {numbers!r}, expected finite numbers, and no std of 0.")
    return array
