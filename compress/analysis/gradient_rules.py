"""The gradient rule of each ONNX operator. Gradients only weight errors, so one may be rough."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.special

from ndspark.compress.graph.network import NetworkNode
from ndspark.compress.graph.patches import SlidingWindow

Rule = Callable[["Step", int], np.ndarray]

_ELEMENTWISE = {
    *("Abs", "Celu", "Clip", "Cos", "Elu", "Erf", "Exp", "FastGelu", "Gelu", "HardSigmoid"),
    *("HardSwish", "LeakyRelu", "Mish", "Neg", "PRelu", "QuickGelu", "Selu", "Sigmoid", "Sin"),
    *("Softplus", "Softsign", "Swish", "Tanh", "BatchNormalization"),
}
_MOVES = {"Slice", "Gather", "Pad", "Expand", "Tile", "DepthToSpace", "SpaceToDepth", "Resize"}
_RESHAPES = ("Identity", "Dropout", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_UNCENTRED = ("RMSNormalization", "SimplifiedLayerNormalization")


@dataclass(frozen=True)
class Step:
    """One node: its inputs `x`, its first output `y`, and the gradients of `all` its outputs."""

    node: NetworkNode
    opset: int
    x: list[np.ndarray]
    y: np.ndarray
    all: list[np.ndarray]
    again: Callable[[np.ndarray], np.ndarray]  # runs the node with another first input

    @property
    def g(self) -> np.ndarray:
        return self.all[0]

    @property
    def options(self) -> Mapping[str, Any]:
        return self.node.attributes

    def axes(self) -> tuple[int, ...]:
        if self.node.op_type.startswith("Global"):
            return tuple(range(2, self.x[0].ndim))
        given = self.x[1].tolist() if self.x[1:] else self.options.get("axes")
        return tuple(axis % self.x[0].ndim for axis in given or range(self.x[0].ndim))


def _elementwise(s: Step, _: int) -> np.ndarray:
    step = np.float32(0.01)
    return s.g * (s.again(s.x[0] + step) - s.again(s.x[0] - step)) / (2 * step)


def _moved(s: Step, _: int) -> np.ndarray:
    """The node only copies values, so running it on their indices shows where each went."""
    size = s.x[0].size
    went = s.again(np.arange(1, size + 1, dtype=np.float32).reshape(s.x[0].shape))
    index = np.clip(went.ravel(), 0, size).astype(np.int64)
    return np.bincount(index, s.g.ravel(), size + 1)[1:].reshape(s.x[0].shape).astype(np.float32)


def _folded(s: Step, window: SlidingWindow, slopes: Iterator[np.ndarray]) -> np.ndarray:
    """Add up the gradient that each tap of a window sends to the input. Channels come last."""
    rows, channels, *sizes = s.x[0].shape
    padded = [size + sum(pad) for size, pad in zip(sizes, window.pads, strict=True)]
    total = np.zeros((rows, *padded, channels), np.float32)
    for tap, slope in zip(window.tap_slices(), slopes, strict=True):
        total[:, *tap] += slope
    inside = (slice(pad[0], pad[0] + size) for size, pad in zip(sizes, window.pads, strict=True))
    return np.ascontiguousarray(np.moveaxis(total[:, *inside], -1, 1))


def _conv(s: Step, _: int) -> np.ndarray:
    weight, groups = s.x[1], s.options.get("group", 1)
    window = SlidingWindow.from_node(s.node, weight.shape[2:], s.x[0].shape[2:])
    taps = np.moveaxis(weight.reshape(groups, len(weight) // groups, weight.shape[1], -1), -1, 0)
    slope = np.ascontiguousarray(np.moveaxis(s.g, 1, -1))
    if taps.shape[2:] == (1, 1):
        return _folded(s, window, (slope * tap.ravel() for tap in taps))
    grouped = slope.reshape(-1, groups, taps.shape[2]).swapaxes(0, 1)
    sent = ((grouped @ np.ascontiguousarray(tap)).swapaxes(0, 1) for tap in taps)
    return _folded(s, window, (part.reshape(*slope.shape[:-1], -1) for part in sent))


def _pool(s: Step, _: int) -> np.ndarray:
    window = SlidingWindow.from_node(s.node, s.options["kernel_shape"], s.x[0].shape[2:])
    x, y, slope = (np.moveaxis(array, 1, -1) for array in (s.x[0], s.y, s.g))
    window = SlidingWindow(
        window.kernel, window.strides, window.dilations, window.pads, y.shape[1:-1]
    )
    taps = window.tap_slices()
    if s.node.op_type == "AveragePool":
        return _folded(s, window, iter([slope / len(taps)] * len(taps)))
    x = np.pad(x, [(0, 0), *window.pads, (0, 0)], constant_values=-np.inf)
    return _folded(s, window, (slope * (x[:, *tap] == y) for tap in taps))


def _reduce(s: Step, _: int) -> np.ndarray:
    x, axes = s.x[0], s.axes()
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    slope, y = s.g.reshape(kept), s.y.reshape(kept)
    if "Max" in s.node.op_type:
        return slope * (x == y)
    if s.node.op_type == "ReduceL2":
        return slope * x / (y + 1e-20)
    return np.broadcast_to(
        slope * (1 if s.node.op_type == "ReduceSum" else y.size / x.size), x.shape
    )


def _matmul(s: Step, index: int) -> np.ndarray:
    a, b = np.atleast_2d(s.x[0]), s.x[1].reshape(-1, 1) if s.x[1].ndim == 1 else s.x[1]
    slope = s.g.reshape(*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if index == 0 and b.ndim == 2:
        return (slope.reshape(-1, b.shape[1]) @ b.T).reshape(s.x[0].shape)
    return a.mT @ slope if index else slope @ b.mT


def _gemm(s: Step, index: int) -> np.ndarray:
    if index == 2:
        return s.g * s.options.get("beta", 1.0)
    flips = [s.options.get("transA"), s.options.get("transB")]
    a, b = (x.T if flip else x for x, flip in zip(s.x, flips, strict=False))
    slope = (a.T @ s.g if index else s.g @ b.T) * s.options.get("alpha", 1.0)
    return slope.T if flips[index] else slope


def _softmax(s: Step, _: int) -> np.ndarray:
    axis = s.options.get("axis", -1 if s.opset >= 13 else 1) % s.y.ndim
    axes = (axis,) if s.opset >= 13 else tuple(range(axis, s.y.ndim))
    if s.node.op_type == "LogSoftmax":
        return s.g - np.exp(s.y) * s.g.sum(axis=axes, keepdims=True)
    return s.y * (s.g - (s.g * s.y).sum(axis=axes, keepdims=True))


def _normalise(s: Step, _: int) -> np.ndarray:
    x, gain, first = s.x[0], s.x[1], s.options.get("axis", -1) % s.x[0].ndim
    if s.node.op_type == "InstanceNormalization":
        first, gain = 2, gain.reshape(-1, *[1] * (x.ndim - 2))

    def mean(array: np.ndarray) -> np.ndarray:
        return array.mean(axis=tuple(range(first, x.ndim)), keepdims=True)

    slope = s.g * gain
    if s.node.op_type not in _UNCENTRED:
        x, slope = x - mean(x), slope - mean(slope)
    variance = mean(x * x) + s.options.get("epsilon", 1e-5)
    return (slope - x * mean(slope * x) / variance) / np.sqrt(variance)


def _attention(s: Step, index: int) -> np.ndarray:
    """Opset 23's operator, with no cache."""
    if index > 2:
        return np.zeros_like(s.x[index])
    q, k, v, g = *s.x[:3], s.g
    if q.ndim == 3:
        heads = [s.options[f"{side}_num_heads"] for side in ("q", "kv", "kv", "q")]
        split = zip((q, k, v, g), heads, strict=True)
        q, k, v, g = (a.reshape(*a.shape[:2], n, -1).swapaxes(1, 2) for a, n in split)
    shared, scale = q.shape[1] // k.shape[1], s.options.get("scale", q.shape[-1] ** -0.5)
    k, v = (np.repeat(a, shared, axis=1) for a in (k, v))
    scores = q @ k.mT * np.float32(scale)
    for mask in s.x[3:4]:
        scores = np.where(mask, scores, -1e30) if mask.dtype == bool else scores + mask
    if s.options.get("is_causal"):
        scores = np.where(np.tri(*scores.shape[2:]) > 0, scores, -1e30)
    chances = scipy.special.softmax(np.maximum(scores, -1e30), axis=-1)
    if index == 2:
        slope = chances.mT @ g
    else:
        inner = g @ v.mT
        inner = chances * (inner - np.vecdot(inner, chances)[..., None]) * np.float32(scale)
        slope = inner.mT @ q if index else inner @ k
    if index:
        slope = slope.reshape(len(slope), -1, shared, *slope.shape[2:]).sum(axis=2)
    return slope.swapaxes(1, 2).reshape(s.x[index].shape) if s.x[0].ndim == 3 else slope


def _concat(s: Step, index: int) -> np.ndarray:
    axis = s.options["axis"]
    return np.split(s.g, np.cumsum([x.shape[axis] for x in s.x]), axis)[index]


def _transpose(s: Step, _: int) -> np.ndarray:
    return s.g.transpose(np.argsort(s.options["perm"]) if "perm" in s.options else None)


FIRST_INPUT: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(_MOVES, _moved),
    **dict.fromkeys(_RESHAPES, lambda s, _: s.g.reshape(s.x[0].shape)),
    **dict.fromkeys(("MaxPool", "AveragePool"), _pool),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _reduce),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2"), _reduce),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("LayerNormalization", "InstanceNormalization", *_UNCENTRED), _normalise),
    "Conv": _conv,
    "Transpose": _transpose,
    "Relu": lambda s, _: s.g * (s.y > 0),
    "Sqrt": lambda s, _: s.g / (2 * s.y + 1e-20),
    "Log": lambda s, _: s.g / s.x[0],
    "Reciprocal": lambda s, _: -s.g * s.y**2,
    "Pow": lambda s, _: s.g * s.x[1] * s.x[0] ** (s.x[1] - 1).astype(np.float32),
    "Split": lambda s, _: np.concatenate(s.all, s.options.get("axis", 0)),
}
ANY_INPUT: dict[str, Rule] = {
    **dict.fromkeys(("Add", "Sum"), lambda s, _: s.g),
    **dict.fromkeys(("Max", "Min"), lambda s, i: s.g * (s.x[i] == s.y)),
    "Sub": lambda s, i: -s.g if i else s.g,
    "Mul": lambda s, i: s.g * s.x[1 - i],
    "Div": lambda s, i: (-s.g * s.y if i else s.g) / s.x[1],
    "Where": lambda s, i: s.g * (s.x[0] == (i == 1)),
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Concat": _concat,
    "Attention": _attention,
}
RULES = {**FIRST_INPUT, **ANY_INPUT}
